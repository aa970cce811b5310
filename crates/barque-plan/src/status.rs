//! The cluster's status, and what it means.

use std::collections::BTreeMap;

use barque_core::change::{Change, ChangeStatus, Course, Outlook};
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
        settings: state.spec.clone(),
        wanted: state.changes.wanted.clone(),
        identity_digest: state.identity_digest.clone(),
        names,
        masters,
        change: state.changes.current.as_ref().map(|change| of_change(change, state, reports)),
        queued: state.changes.queued(),
        changes_begun: state.changes.count,
        begun: state.changes.begun.clone(),
        last_failed: state.changes.last_failed.clone(),
        turn: state.turn.as_ref().and_then(|holder| state.master(holder)).map(|master| master.host.name.clone()),
        maintenance: state.changes.requests.maintenance.clone(),
    }
}

fn of_change(change: &Change, state: &ClusterState, reports: &BTreeMap<Id, Report>) -> ChangeStatus {
    let outlook =
        reports.values().filter_map(|report| report.outlook.as_ref()).find(|outlook| outlook.mark == change.mark);
    ChangeStatus {
        number: change.number,
        kind: change.kind,
        version: change.to.as_ref().map(|to| to.version).filter(|&version| version != state.spec.version),
        stages: change.stages.clone(),
        at: change.at,
        course: change.course.clone(),
        since: change.since,
        outlook: outlook.cloned().unwrap_or_else(|| Outlook { mark: change.mark, ..Outlook::default() }),
    }
}

/// What is wrong with a master, if anything.
pub fn fault(master: &MasterStatus, cluster: &ClusterStatus) -> Option<String> {
    if cluster.turn.as_ref() == Some(&master.name) && cluster.maintenance.contains(&master.name) {
        return Some(format!("it is in maintenance, until `barque node maintenance end {}`", master.name));
    }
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

pub fn halt(cluster: &ClusterStatus) -> Option<String> {
    let change = cluster.change.as_ref()?;
    let Course::Halted(reason) = &change.course else { return None };
    Some(format!(
        "{} has stopped: {reason}. That node is back on its old settings. Mend the cause and run the command again, or go back with `barque upgrade {}`",
        change.title(),
        cluster.version
    ))
}

pub fn faults(cluster: &ClusterStatus) -> Vec<String> {
    let of_master = |master: &MasterStatus| {
        let first = fault(master, cluster);
        let problems = master
            .report
            .iter()
            .flat_map(|report| report.problems.clone())
            .filter(|problem| Some(problem) != first.as_ref());
        first.clone().into_iter().chain(problems).map(|fault| format!("{}: {fault}", master.name)).collect::<Vec<_>>()
    };
    let of_masters = cluster.masters.iter().flat_map(of_master);
    cluster
        .rejected
        .iter()
        .map(|reason| format!("the Cluster record was rejected: {reason}"))
        .chain(halt(cluster))
        .chain(of_masters)
        .collect()
}

/// Whether a master that is known to be up could still present an outdated certificate.
pub fn lags_in_names(master: &MasterStatus) -> bool {
    !master.serves_all_names && master.report.as_ref().is_some_and(|report| report.is_running(Component::ApiServer))
}
