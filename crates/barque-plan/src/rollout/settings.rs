//! Changing the cluster's settings: which may change, what differs, and which stages the rollout needs.

mod diff;

use barque_core::spec::versions::Versions;
use barque_core::spec::{ClusterSpec, Passthrough};
use barque_core::state::report::AgentInfo;
use barque_core::state::rollout::Stage;
use barque_core::types::version::Version;
use barque_core::{Invalid, list};
pub(crate) use diff::compare;
pub use diff::{Difference, differences};
use serde_json::{Value, json};

use crate::objects::nodes::NodeSummary;
use crate::versions;

/// These settings cannot change, because every pod, certificate or stored object depends on them.
const FIXED: [&str; 4] = ["/network", "/keyAlgorithm", "/dns/enabled", "/kubelet/cgroupDriver"];

/// The defaults, plus the settings that keep their value when a Cluster resource or a config file omits them.
pub fn kept(spec: &ClusterSpec) -> ClusterSpec {
    let mut base = ClusterSpec::new(spec.version, spec.network.dns_address());
    base.network = spec.network.clone();
    base.key_algorithm = spec.key_algorithm;
    base.dns.enabled = spec.dns.enabled;
    base.security = spec.security;
    base.versions = spec.versions;
    base.etcd.external.clone_from(&spec.etcd.external);
    if let Some(driver) = spec.kubelet.config.get("cgroupDriver") {
        base.kubelet.config.insert("cgroupDriver".into(), driver.clone());
    }
    base
}

/// Refuses a change that a running cluster cannot make.
pub fn check(from: &ClusterSpec, to: &ClusterSpec) -> Result<(), Invalid> {
    to.validate()?;
    let is_fixed = |difference: &Difference| {
        difference.field != "network.routing"
            && FIXED
                .iter()
                .any(|fixed| format!("/{}/", difference.field.replace('.', "/")).starts_with(&format!("{fixed}/")))
    };
    if let Some(Difference { field, from, .. }) = differences(from, to).into_iter().find(is_fixed) {
        let back = if from.is_null() { "leave it out".into() } else { format!("set it back to {from}") };
        return Err(Invalid(format!("spec.{field} cannot change on a running cluster; {back}")));
    }
    if from.etcd.external.is_some() != to.etcd.external.is_some() {
        return Err(Invalid(
            "a running cluster cannot move between its own etcd and an external one; keep spec.etcd.external as it was"
                .into(),
        ));
    }
    check_token_flags(from, to)?;
    versions::change::check(from, to)?;
    versions::change::check_images(from, to)?;
    if let Some(reason) = versions::minors::removed_setting(to).filter(|_| to.version > from.version) {
        return Err(Invalid(reason));
    }
    barque_core::config::fields::check_change(from, to)?;
    let (from, to) = (from.version, to.version);
    if from.major != to.major || from.minor.abs_diff(to.minor) > 1 {
        let next = if to > from { from.minor + 1 } else { from.minor.saturating_sub(1) };
        return Err(Invalid(format!(
            "Kubernetes cannot skip a minor version: go from {from} to a release of {}.{next} first",
            from.major
        )));
    }
    Ok(())
}

/// The stages that roll out these settings. There are none if nothing has to restart.
///
/// A setting that needs a restart must be compared here, under the stage of the components that read it.
pub fn stages(from: &ClusterSpec, to: &ClusterSpec) -> Vec<Stage> {
    let version_differs = from.version != to.version;
    let hardening_differs = from.security().hardening != to.security().hardening;
    let new_versions = to.versions.changed_from(from.versions);
    let api_servers_differ = api_server_settings_differ(from, to) || new_versions.etcd.or(new_versions.proxy).is_some();
    let controllers_differ = from.controller_manager != to.controller_manager
        || from.scheduler != to.scheduler
        || from.certificates != to.certificates
        || hardening_differs;
    let nodes_differ = all_nodes_differ(from, to) || kubelets_of_groups(from) != kubelets_of_groups(to);

    let mut stages = Vec::new();
    let first = [
        (Stage::Fetch, version_differs || new_versions != Versions::default()),
        (Stage::Backup, version_differs || new_versions.etcd.is_some()),
        (Stage::Trial, to.version.series() < from.version.series()),
        (Stage::EtcdCheck, versions::change::needs_v2_check(from, to)),
        (Stage::Dns, replaces_coredns(from, to)),
    ];
    stages.extend(first.into_iter().filter_map(|(stage, is_needed)| is_needed.then_some(stage)));
    let mut restarts = [
        (Stage::ApiServers, api_servers_differ),
        (Stage::Controllers, controllers_differ),
        (Stage::Nodes, nodes_differ),
    ];
    // No component may be newer than an API server that it talks to, so a downgrade does the API servers last.
    if to.version < from.version {
        restarts.reverse();
    } else if new_versions.etcd.is_some() && !version_differs && !api_server_settings_differ(from, to) {
        // A new etcd may be impossible to roll back, so nothing that can fail comes after it.
        restarts.rotate_left(1);
    }
    for (stage, differs) in restarts {
        if differs || version_differs {
            stages.push(stage);
        }
    }
    stages
}

fn all_nodes_differ(from: &ClusterSpec, to: &ClusterSpec) -> bool {
    let new_versions = to.versions.changed_from(from.versions);
    from.version != to.version
        || from.kubelet != to.kubelet
        || from.kube_proxy != to.kube_proxy
        || from.image_repository != to.image_repository
        || from.registries != to.registries
        || from.proxy != to.proxy
        || from.containerd != to.containerd
        || new_versions.concern_pods()
        || new_versions.proxy.is_some()
        || from.security().hardening != to.security().hardening
}

fn kubelets_of_groups(spec: &ClusterSpec) -> Vec<(&[String], &Passthrough)> {
    let with_settings = spec.node_groups.values().filter(|group| group.kubelet != Passthrough::default());
    with_settings.map(|group| (group.nodes.as_slice(), &group.kubelet)).collect()
}

/// Whether the stage `Nodes` has anything to do on this node. A change to a group concerns only its members.
pub fn concerns_node(from: &ClusterSpec, to: &ClusterSpec, node: &str) -> bool {
    all_nodes_differ(from, to) || from.kubelet_of(node) != to.kubelet_of(node)
}

pub(crate) fn api_server_settings_differ(from: &ClusterSpec, to: &ClusterSpec) -> bool {
    from.etcd != to.etcd
        || from.api_server.extra_args != to.api_server.extra_args
        || from.drain_seconds() != to.drain_seconds()
        || from.files != to.files
        || from.security() != to.security()
}

pub(crate) fn replaces_coredns(from: &ClusterSpec, to: &ClusterSpec) -> bool {
    to.dns.enabled && to.coredns_image() != ClusterSpec { versions: from.versions, ..to.clone() }.coredns_image()
}

/// Names the first node that cannot run a newer minor version of Kubernetes, if that is what `to` asks for.
pub fn host_objection<'a>(
    from: &ClusterSpec,
    to: &ClusterSpec,
    agents: impl IntoIterator<Item = (&'a str, &'a AgentInfo)>,
) -> Option<String> {
    let mut concerned = agents.into_iter().filter(|_| to.version.series() > from.version.series());
    concerned.find_map(|(name, agent)| Some(format!("{name} {}", versions::minors::host_objection(to, name, agent)?)))
}

/// Whether the node is drained first. Kubernetes supports an in-place kubelet upgrade only within a minor version.
pub fn drains(from: &ClusterSpec, to: &ClusterSpec, node: &str) -> bool {
    from.version.series() != to.version.series()
        || checkpoint_settings(&from.kubelet_of(node)) != checkpoint_settings(&to.kubelet_of(node))
}

/// The files in the kubelet's directory that say which CPUs and memory each pod holds.
pub const CHECKPOINTS: [&str; 2] = ["cpu_manager_state", "memory_manager_state"];

/// The settings that those checkpoints depend on. A kubelet refuses to start on checkpoints made under others.
pub fn checkpoint_settings(kubelet: &Passthrough) -> Value {
    let setting = |field: &str, flag: &str| {
        let by_flag = kubelet.extra_args.0.iter().rfind(|arg| arg.name == flag).map(|arg| json!(arg.value));
        by_flag.or_else(|| kubelet.config.get(field).cloned()).unwrap_or_default()
    };
    let is_static = |policy: Value| policy.as_str().is_some_and(|policy| policy.eq_ignore_ascii_case("static"));
    let reserved = [setting("kubeReserved", "kube-reserved"), setting("systemReserved", "system-reserved")];
    let of_cpus = is_static(setting("cpuManagerPolicy", "cpu-manager-policy")).then(|| {
        let options = setting("cpuManagerPolicyOptions", "cpu-manager-policy-options");
        json!([setting("reservedSystemCPUs", "reserved-cpus"), options, reserved])
    });
    let of_memory = is_static(setting("memoryManagerPolicy", "memory-manager-policy"))
        .then(|| json!([setting("reservedMemory", "reserved-memory")]));
    json!({"cpu": of_cpus, "memory": of_memory})
}

pub fn voids_checkpoints(from: &ClusterSpec, to: &ClusterSpec) -> bool {
    checkpoint_settings(&from.kubelet) != checkpoint_settings(&to.kubelet)
}

/// Control-plane nodes restart one at a time and pods keep their tokens, so API servers with the old flags and with the
/// new must accept each other's tokens.
fn check_token_flags(from: &ClusterSpec, to: &ClusterSpec) -> Result<(), Invalid> {
    let values = |spec: &ClusterSpec, flag: &str| -> Option<Vec<String>> {
        let given = spec.api_server.extra_args.0.iter().filter(|arg| arg.name == flag);
        let values: Vec<String> = given.flat_map(|arg| arg.value.split(',')).map(str::to_owned).collect();
        (!values.is_empty()).then_some(values)
    };
    let issuers = |spec: &ClusterSpec| {
        values(spec, "service-account-issuer").unwrap_or_else(|| vec![spec.network.token_issuer()])
    };
    let audiences = |spec: &ClusterSpec| values(spec, "api-audiences").unwrap_or_else(|| issuers(spec));
    let old = issuers(from);
    let new = issuers(to);
    if !new.contains(&old[0]) || !old.contains(&new[0]) {
        return Err(Invalid(format!(
            "control-plane nodes would refuse pods' tokens. Change service-account-issuer in three steps: list {0} \
             and then the new issuer; put the new one first; and drop {0} once pods have renewed their tokens",
            old[0]
        )));
    }
    if !audiences(from).iter().any(|audience| audiences(to).contains(audience)) {
        return Err(Invalid(format!(
            "control-plane nodes would refuse pods' tokens. Keep one of {} in api-audiences until pods have renewed \
             their tokens",
            list(audiences(from))
        )));
    }
    Ok(())
}

/// Names an unmanaged node whose kubelet would break the version skew policy at this version, if there is one.
pub fn unmanaged_node_objection<'a>(
    nodes: impl IntoIterator<Item = &'a NodeSummary>,
    version: Version,
) -> Option<String> {
    let is_skewed = |own: Version| own.minor > version.minor || own.minor.saturating_add(3) < version.minor;
    let unmanaged =
        nodes.into_iter().find(|node| !node.has_agent && Version::find_in(&node.version).is_some_and(is_skewed))?;
    Some(format!(
        "{} runs the kubelet {} without barque's agent, and API servers of {version} do not support that. Change or \
         remove that node first",
        unmanaged.name, unmanaged.version
    ))
}

#[cfg(test)]
mod tests {
    use barque_core::component::Component;

    use super::*;

    #[test]
    fn a_change_that_voids_the_kubelets_checkpoints_drains() {
        let from = crate::samples::state(1).spec;
        let with = |fields: Value| {
            let kubelet = Passthrough { config: fields.as_object().unwrap().clone(), ..Passthrough::default() };
            ClusterSpec { kubelet, ..from.clone() }
        };
        let drains = |from: &ClusterSpec, to: &ClusterSpec| drains(from, to, "w1");
        let pinned = with(json!({"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"}));
        assert!(drains(&from, &pinned) && drains(&pinned, &from));
        assert!(drains(&pinned, &with(json!({"cpuManagerPolicy": "static", "reservedSystemCPUs": "1"}))));
        assert!(!drains(&from, &with(json!({"cpuManagerPolicy": "none", "systemReserved": {"cpu": "1"}}))));
    }

    #[test]
    fn a_group_restarts_and_drains_only_its_own_nodes_and_only_for_kubelet_settings() {
        let from = crate::samples::state(1).spec;
        let with = |group: Value| ClusterSpec {
            node_groups: serde_json::from_value(json!({"g": group})).unwrap(),
            ..from.clone()
        };
        assert_eq!(stages(&from, &with(json!({"nodes": ["w*"], "labels": {"a": "b"}}))), []);
        let to = with(json!({"nodes": ["w*"], "kubelet": {"cpuManagerPolicy": "static"}}));
        assert_eq!(stages(&from, &to), [Stage::Nodes]);
        let effects = |node| (concerns_node(&from, &to, node), drains(&from, &to, node));
        assert_eq!([effects("w1"), effects("m1")], [(true, true), (false, false)]);
    }

    #[test]
    fn the_token_issuer_changes_only_in_steps_that_keep_tokens_valid() {
        let start = crate::samples::state(1).spec;
        let old = start.network.token_issuer();
        let with = |issuers: &[&str]| {
            let mut spec = start.clone();
            let flag = |issuer: &&str| {
                barque_core::spec::extra_args::Arg::new(Component::API_SERVER, "service-account-issuer", issuer)
                    .unwrap()
            };
            spec.api_server.extra_args.0 = issuers.iter().map(flag).collect();
            spec
        };
        let steps = [start.clone(), with(&[&old, "https://new"]), with(&["https://new", &old]), with(&["https://new"])];
        assert!(steps.windows(2).all(|pair| check(&pair[0], &pair[1]).is_ok()));
        assert!(steps[2..].iter().all(|later| check(&start, later).is_err()));
    }
}
