//! What keeps the controller-manager and the scheduler at work while control-plane nodes restart.

use barque_core::api::ObjectRef;
use barque_core::node::Host;
use barque_core::state::adoption::{AdoptionProgress, Direction};
use barque_core::state::{ClusterState, Phase};
use barque_core::stored::Format;
use barque_core::types::names::San;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;

/// The default of `--leader-elect-lease-duration`. After this long, the others take an abandoned Lease by themselves.
const LEASE_DURATION: SignedDuration = SignedDuration::from_secs(15);

/// Whether the two connect through the node's balancer, and so go on working while its API server restarts.
///
/// kubeadm's API servers may have other keys, so a cluster that has any keeps to the local one. So does a cluster of
/// the first format, where a new agent must restart nothing.
pub fn controllers_use_balancer(state: &ClusterState) -> bool {
    let is_between_tools =
        |progress: &AdoptionProgress| progress.direction == Direction::HandBack || progress.switching.is_some();
    state.format > Format::FIRST
        && state.masters.iter().all(|master| master.phase != Phase::Kubeadm)
        && !state.adoption_progress().is_some_and(is_between_tools)
}

pub fn controller_manager_lease() -> ObjectRef<Lease> {
    ObjectRef::in_system("kube-controller-manager")
}

/// What a node knows about its own controller-manager.
pub struct OwnControllerManager<'a> {
    pub host: &'a Host,
    pub hostname: &'a str,
    /// When the current process started, or now if none runs.
    pub started: Timestamp,
}

/// Whether the Lease is held by an earlier controller-manager of this node, which has exited. Unlike the scheduler, it
/// does not release its Lease, and no controller would run until that expires.
pub fn is_abandoned(lease: &Lease, own: &OwnControllerManager<'_>, state: &ClusterState, now: Timestamp) -> bool {
    let Some(spec) = &lease.spec else { return false };
    // The holder's identity is its hostname, an underscore and a UUID.
    let holder = spec.holder_identity.as_deref().and_then(|identity| identity.rsplit_once('_'));
    holder.is_some_and(|(hostname, _)| hostname.eq_ignore_ascii_case(own.hostname))
        && spec.renew_time.as_ref().is_some_and(|renewed| renewed.0 < own.started)
        && now.duration_since(own.started) < LEASE_DURATION
        && is_hostname_unique(own, state)
        && controllers_use_balancer(state)
}

fn is_hostname_unique(own: &OwnControllerManager<'_>, state: &ClusterState) -> bool {
    let Ok(hostname) = own.hostname.parse::<San>() else { return false };
    let has_it = |host: &&Host| host.names().contains(&hostname);
    let owners = state.masters.iter().map(|master| &master.host).filter(has_it);
    !own.host.is_local() && owners.map(|host| &host.id).eq([&own.host.id])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::samples;

    #[test]
    fn only_a_lease_of_this_nodes_earlier_process_is_released() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let host = samples::host(1);
        let own = OwnControllerManager { host: &host, hostname: host.name.as_str(), started: at(100) };
        let judge = |holder: &str, renewed, now, state: &ClusterState| {
            let spec = json!({"holderIdentity": format!("{holder}_0f3a"), "renewTime": at(renewed)});
            is_abandoned(&samples::object(json!({"spec": spec})), &own, state, at(now))
        };
        let mut state = samples::state(3);
        assert!(judge(own.hostname, 99, 101, &state));
        assert!(!judge(own.hostname, 101, 102, &state), "the new process leads");
        assert!(!judge(own.hostname, 99, 200, &state), "the clock may have jumped");
        assert!(!judge(samples::host(2).name.as_str(), 99, 101, &state));
        state.masters[2].phase = Phase::Kubeadm;
        assert!(!judge(own.hostname, 99, 101, &state), "a static pod may hold it");
        state.masters[2].phase = Phase::Active;
        state.masters[2].host.aliases.insert(own.hostname.parse().unwrap());
        assert!(!judge(own.hostname, 99, 101, &state), "two hosts have this hostname");
    }
}
