//! The cluster's status, and what it means.

use std::collections::BTreeMap;

use barque_core::node::Id;
use barque_core::process::Component;
use barque_core::report::{ClusterStatus, MasterStatus, Report};
use barque_core::state::{ClusterState, Phase};

use crate::certificates::explained_api_names;

/// The same on every master that holds the same snapshot, so any of them may publish it.
pub fn of(state: &ClusterState, reports: &BTreeMap<Id, Report>) -> ClusterStatus {
    let names = explained_api_names(&state.spec, state.masters.iter().map(|master| &master.host));
    let mut masters: Vec<MasterStatus> = state
        .masters
        .iter()
        .map(|master| {
            let report = reports.get(&master.host.id);
            let served = report.and_then(|report| report.served.as_ref());
            MasterStatus {
                name: master.host.name.clone(),
                api: master.host.api().into(),
                phase: master.phase,
                serves_all_names: served.is_some_and(|served| served.names.iter().eq(names.keys())),
                report: report.cloned(),
            }
        })
        .collect();
    masters.sort_by(|one, other| one.name.cmp(&other.name));
    ClusterStatus {
        name: state.name.clone(),
        version: state.spec.version,
        endpoint: state.spec.endpoint.clone(),
        observed_generation: state.accepted.as_ref().map_or(0, |accepted| accepted.generation),
        rejected: None,
        state_generation: state.generation,
        identity_digest: state.identity_digest.clone(),
        names,
        masters,
    }
}

/// What is wrong with a master, if anything.
pub fn fault(master: &MasterStatus, cluster: &ClusterStatus) -> Option<String> {
    let Some(report) = &master.report else {
        return Some("its agent is not reporting".into());
    };
    match master.phase {
        Phase::Joining => Some("it is joining".into()),
        Phase::Leaving => Some("it is being removed".into()),
        Phase::Active if report.identity_digest != cluster.identity_digest => Some("it holds another identity".into()),
        Phase::Active => (report.problems.first().cloned())
            .or_else(|| report.first_unready())
            .or_else(|| (!master.serves_all_names).then(|| "its certificate is not up to date".into())),
    }
}

pub fn faults(cluster: &ClusterStatus) -> Vec<String> {
    let of_masters =
        cluster.masters.iter().filter_map(|master| Some(format!("{}: {}", master.name, fault(master, cluster)?)));
    cluster
        .rejected
        .iter()
        .map(|reason| format!("the Cluster record was rejected: {reason}"))
        .chain(of_masters)
        .collect()
}

/// Whether a master that is known to be up could still present an outdated certificate.
pub fn lags_in_names(master: &MasterStatus) -> bool {
    !master.serves_all_names && master.report.as_ref().is_some_and(|report| report.is_running(Component::ApiServer))
}
