//! The cluster's status, and what it means.

use std::collections::BTreeMap;

use barque_core::component::Component;
use barque_core::node::Id;
use barque_core::state::adoption::Serving;
use barque_core::state::report::{ClusterStatus, MasterStatus, Report};
use barque_core::state::rollout::{Change, ChangeStatus, Course, Progress, RolloutDetails, Stage};
use barque_core::state::{ClusterState, Phase};
use barque_core::stored::Format;
use jiff::{SignedDuration, Timestamp};

use crate::components;
use crate::components::definition::Definition;
use crate::objects::nodes::NodeSummary;
use crate::render::certificates::explained_api_names;

/// The cluster's status. It depends only on the snapshot, so any control-plane node may publish it.
pub fn of(state: &ClusterState, reports: &BTreeMap<Id, Report>) -> ClusterStatus {
    let names = explained_api_names(&state.spec, state.masters.iter().map(|master| &master.host));
    let mut masters: Vec<MasterStatus> = state
        .masters
        .iter()
        .map(|master| {
            // The report of a node that was handed back lingers for seconds.
            let report = reports.get(&master.host.id).filter(|_| master.phase != Phase::Kubeadm);
            let sightings = reports.values().filter_map(|report| report.kubeadm_masters.get(&master.host.name));
            let served = report.and_then(|report| report.served.as_ref());
            MasterStatus {
                name: master.host.name.clone(),
                api: master.host.api().into(),
                phase: master.phase,
                serves_all_names: served.is_some_and(|served| served.names.iter().eq(names.keys())),
                report: report.cloned(),
                serving: sightings.copied().min_by_key(|seen| seen.fault().is_none()),
            }
        })
        .collect();
    masters.sort_by(|one, other| one.name.cmp(&other.name));
    ClusterStatus {
        name: state.name.clone(),
        id: Some(state.id.clone()),
        format: state.format,
        written_at: None,
        is_rehearsal: state.is_rehearsal,
        adoption: state.adoption_progress().cloned(),
        version: state.spec.version,
        etcd_version: (state.format != Format::FIRST).then_some(state.etcd_version),
        endpoint: state.endpoint(),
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
        disruption_lock: state
            .disruption_lock
            .as_ref()
            .and_then(|holder| state.master(holder))
            .map(|master| master.host.name.clone()),
        maintenance: state.changes.requests.maintenance.clone(),
        reboots: state.changes.reboots.clone(),
        history: state.changes.history.clone(),
        has_former_groups: !state.changes.former_groups.is_empty(),
    }
}

/// An unchanged status is written again after this long, as a sign of life.
const REWRITE_AFTER: SignedDuration = SignedDuration::from_secs(30);
const STALE_AFTER: SignedDuration = SignedDuration::from_secs(90);

/// The status to write in place of the published one, if any. Only one node (`is_auditor`) rewrites an unchanged
/// status.
pub fn to_publish(
    mut wanted: ClusterStatus,
    published: Option<&ClusterStatus>,
    is_auditor: bool,
    now: Timestamp,
) -> Option<ClusterStatus> {
    // In the first format there is no timestamp, because an older agent would not refresh it.
    let stamp = (wanted.format != Format::FIRST).then_some(now);
    wanted.written_at = published.and_then(|published| published.written_at);
    // An older agent words a rejection differently. If each wrote its own words, they would take turns without end.
    if let Some(published) = published
        && wanted.format == Format::FIRST
        && wanted.observed_generation == published.observed_generation
        && wanted.rejected.is_some()
        && published.rejected.is_some()
    {
        wanted.rejected.clone_from(&published.rejected);
    }
    let is_old = wanted.written_at.is_none_or(|written| now.duration_since(written).abs() > REWRITE_AFTER);
    let is_due = published != Some(&wanted) || (is_auditor && is_old && stamp.is_some());
    is_due.then_some(ClusterStatus { written_at: stamp, ..wanted })
}

/// Says so if the published status is too old to be trusted. `now` is by a control-plane node's clock.
pub fn staleness(cluster: &ClusterStatus, now: Timestamp) -> Option<String> {
    let written = cluster.written_at.filter(|&written| now.duration_since(written) > STALE_AFTER)?;
    Some(format!(
        "no control-plane node has written the cluster's status since {written:.0}, so their health is not known. \
         Their agents may have stopped; run `barque status` on a control-plane node"
    ))
}

fn of_change(change: &Change, state: &ClusterState, reports: &BTreeMap<Id, Report>) -> ChangeStatus {
    let rollout_details = reports
        .values()
        .filter_map(|report| report.rollout_details.as_ref())
        .find(|rollout_details| rollout_details.mark == change.mark);
    ChangeStatus {
        number: change.number,
        kind: change.kind,
        version: change.to.as_ref().map(|to| to.version).filter(|&version| version != state.spec.version),
        node: change.node.clone(),
        stages: change.stages.clone(),
        at: change.at,
        course: change.course.clone(),
        since: change.since,
        rollout_details: rollout_details
            .cloned()
            .unwrap_or_else(|| RolloutDetails { mark: change.mark, ..RolloutDetails::default() }),
    }
}

/// Why a control-plane node is not fully in service, if it is not. The reason may be [`planned`] work.
pub fn fault(master: &MasterStatus, cluster: &ClusterStatus) -> Option<String> {
    if cluster.disruption_lock.as_ref() == Some(&master.name) && cluster.maintenance.contains(&master.name) {
        return Some(format!("it is in maintenance, until `barque node maintenance end {}`", master.name));
    }
    if let Some(progress) =
        cluster.adoption.as_ref().filter(|progress| progress.switching.as_ref() == Some(&master.name))
    {
        return Some(format!(
            "`barque {}` is at work on it. If that was interrupted, run it there again",
            progress.direction.command()
        ));
    }
    if master.phase == Phase::Kubeadm {
        return master.serving.map_or(Some("no agent has probed it yet"), Serving::fault).map(str::to_owned);
    }
    let Some(report) = &master.report else {
        return Some("its agent is not reporting".into());
    };
    match master.phase {
        Phase::Kubeadm => None,
        Phase::Joining => Some("it is joining".into()),
        Phase::Leaving => Some("it is being removed".into()),
        Phase::Active if report.identity_digest != cluster.identity_digest => Some("it holds another identity".into()),
        Phase::Active => (report.blocking_problem().cloned())
            .or_else(|| components::first_unready(report))
            .or_else(|| (!master.serves_all_names).then(|| "its certificate is not up to date".into())),
    }
}

/// Says why the current rollout has halted, if it has.
pub fn halt(cluster: &ClusterStatus) -> Option<String> {
    let change = cluster.change.as_ref()?;
    let Course::Halted(reason) = &change.course else { return None };
    Some(format!(
        "{} has stopped: {reason}. That node is back on its old settings. Fix the cause and run the command again, \
         or go back with `barque upgrade {}`",
        change.title(),
        cluster.version
    ))
}

/// Why the latest rollout was rolled back, if it was. No command may have been there to say so.
pub fn latest_rollback(cluster: &ClusterStatus) -> Option<&str> {
    let failed = cluster.last_failed.as_ref()?;
    (cluster.change.is_none() && failed.number == cluster.changes_begun).then_some(&failed.reason)
}

const REBOOTING: &str = "it is being rebooted";

fn is_being_rebooted(node: &str, cluster: &ClusterStatus) -> bool {
    let has_drained = |change: &&ChangeStatus| change.stages.get(change.at) != Some(&Stage::Drain);
    cluster.change.iter().filter(has_drained).flat_map(|change| &change.node).any(|own| own.as_str() == node)
}

/// The planned work that keeps a control-plane node out of service, if that is all that does.
pub fn planned(master: &MasterStatus, cluster: &ClusterStatus) -> Option<String> {
    let reason = fault(master, cluster)?;
    if is_being_rebooted(master.name.as_str(), cluster) {
        return Some(REBOOTING.into());
    }
    let has_lock = cluster.disruption_lock.as_ref() == Some(&master.name);
    let is_switching = cluster.adoption.iter().any(|progress| progress.switching.as_ref() == Some(&master.name));
    let is_unprobed = master.phase == Phase::Kubeadm && master.serving.is_none();
    if is_switching
        || is_unprobed
        || master.phase == Phase::Leaving
        || (has_lock && cluster.maintenance.contains(&master.name))
    {
        return Some(reason);
    }
    let report = master.report.as_ref()?;
    let is_failing = report.components.values().any(|component| component.failures > 1 && !component.ready);
    let is_loading = report.generation < cluster.state_generation && components::first_unready(report).is_none();
    match master.phase {
        _ if is_failing || report.blocking_problem().is_some() => None,
        Phase::Joining | Phase::Leaving => Some(reason),
        Phase::Kubeadm => None,
        Phase::Active if report.is_starting => Some("it is starting".into()),
        Phase::Active if has_lock => Some("it is restarting".into()),
        Phase::Active if is_restarting_for_a_change(report) => Some("its node components are restarting".into()),
        Phase::Active => is_loading.then(|| "it is loading a change".into()),
    }
}

/// Whether the only unready components are those that run pods, and a rollout is restarting them.
pub fn is_restarting_for_a_change(report: &Report) -> bool {
    let is_excused = |definition: &Definition| {
        report
            .component(definition.component)
            .is_none_or(|state| state.ready || (definition.stage == Stage::Nodes && state.failures == 0))
    };
    is_at_work(&report.progress)
        && components::first_unready(report).is_some()
        && components::ALL.iter().all(is_excused)
}

fn is_at_work(progress: &Progress) -> bool {
    progress.position.mark != 0 && progress.pending.is_some() && progress.failure.is_none()
}

pub fn planned_work(cluster: &ClusterStatus) -> Vec<String> {
    let of_master = |master: &MasterStatus| Some(format!("{}: {}", master.name, planned(master, cluster)?));
    cluster.masters.iter().filter_map(of_master).collect()
}

/// Everything that is wrong with the cluster. Planned work does not count.
pub fn faults(cluster: &ClusterStatus) -> Vec<String> {
    let mut faults: Vec<String> =
        cluster.rejected.iter().map(|reason| format!("the Cluster resource was rejected: {reason}")).collect();
    faults.extend(halt(cluster));
    for master in cluster.masters.iter().filter(|master| planned(master, cluster).is_none()) {
        let first = fault(master, cluster);
        let problems = master.report.iter().flat_map(|report| &report.problems);
        let others = problems.filter(|&problem| Some(problem) != first.as_ref()).cloned();
        let all = first.clone().into_iter().chain(others).chain(crate::health::reachability::fault(master, cluster));
        faults.extend(all.map(|fault| format!("{}: {fault}", master.name)));
    }
    faults.extend(crate::virtual_ip::faults(cluster));
    faults
}

/// A node this young that is not Ready is still being set up.
const NODE_START: SignedDuration = SignedDuration::from_mins(2);

/// The planned work that explains why this node is not Ready, if there is any.
pub fn planned_for_node(node: &NodeSummary, cluster: Option<&ClusterStatus>, now: Timestamp) -> Option<&'static str> {
    let master = cluster
        .and_then(|cluster| Some((cluster.masters.iter().find(|master| master.name.as_str() == node.name)?, cluster)));
    let progress =
        master.and_then(|(master, _)| master.report.as_ref()).map(|report| &report.progress).or(node.progress.as_ref());
    let is_new = !node.is_silent && node.created.is_some_and(|created| now.duration_since(created) < NODE_START);
    if node.is_in_maintenance {
        Some("it is in maintenance")
    } else if cluster.is_some_and(|cluster| is_being_rebooted(&node.name, cluster)) {
        Some(REBOOTING)
    } else if master.is_some_and(|(master, _)| master.phase == Phase::Leaving) {
        Some("it is being removed")
    } else if !node.is_silent && progress.is_some_and(is_at_work) {
        Some("it is restarting")
    } else {
        is_new.then_some("it is starting")
    }
}

/// Whether a control-plane node that is known to be up could still present an outdated certificate.
pub fn lags_in_names(master: &MasterStatus) -> bool {
    !master.serves_all_names && master.report.as_ref().is_some_and(|report| report.is_running(Component::API_SERVER))
}

#[cfg(test)]
mod tests {
    use barque_core::state::rollout::Kind;

    use super::*;
    use crate::rollout::Edit;

    #[test]
    fn planned_work_raises_no_alarm_and_a_failure_within_it_does() {
        let mut cluster = crate::samples::status(3);
        let api = cluster.masters[1].report.as_mut().unwrap().components.get_mut("kube-apiserver").unwrap();
        api.ready = false;
        assert_eq!(faults(&cluster), ["m2: kube-apiserver: starting"]);

        cluster.disruption_lock = Some(cluster.masters[1].name.clone());
        assert_eq!((faults(&cluster), planned_work(&cluster)), (vec![], vec!["m2: it is restarting".to_owned()]));

        cluster.masters[1].report.as_mut().unwrap().components.get_mut("kube-apiserver").unwrap().failures = 2;
        assert_eq!(faults(&cluster).len(), 1);

        cluster.masters[1].report = None;
        assert_eq!(faults(&cluster), ["m2: its agent is not reporting"]);
        cluster.maintenance.extend(cluster.disruption_lock.clone());
        assert!(faults(&cluster).is_empty() && planned_work(&cluster)[0].contains("in maintenance"));
        assert_eq!(crate::health::reachability::can_lose(&cluster), Some(0));
    }

    #[test]
    fn a_rollback_is_shown_until_the_next_rollout_but_a_refused_one_never() {
        let run = |mut state: ClusterState, midway: Edit, onward: Edit| {
            let mut wanted = state.spec.clone();
            wanted.version.minor += 1;
            state.changes.wanted = Some(wanted);
            for edit in [Edit::Begin(Kind::Settings), midway] {
                state = edit.apply(&state, Timestamp::UNIX_EPOCH);
            }
            while state.changes.current.is_some() {
                state = onward.apply(&state, Timestamp::UNIX_EPOCH);
            }
            state
        };
        let shown = |state: &ClusterState| latest_rollback(&of(state, &BTreeMap::new())).map(str::to_owned);

        let fail = Edit::Fail { node: None, reason: "it broke".into() };
        let failed = run(crate::samples::state(3), fail, Edit::Retreat([].into()));
        assert_eq!(shown(&failed).as_deref(), Some("it broke"));
        assert_eq!(shown(&run(failed.clone(), Edit::ReleaseLock, Edit::Advance)), None);
        assert_eq!(shown(&run(failed, Edit::RefuseWayBack("too late".into()), Edit::Advance)), None);
    }

    #[test]
    fn a_kubelet_that_a_change_restarts_is_no_fault_unless_it_crashes() {
        let mut cluster = crate::samples::status(3);
        let report = cluster.masters[1].report.as_mut().unwrap();
        report.components.insert("kubelet".into(), Default::default());
        report.progress.pending = Some("restarting kubelet".into());
        assert_eq!(faults(&cluster), ["m2: kubelet: starting"]);

        cluster.masters[1].report.as_mut().unwrap().progress.position.mark = 7;
        assert!(faults(&cluster).is_empty());
        cluster.masters[1].report.as_mut().unwrap().components.get_mut("kubelet").unwrap().failures = 1;
        assert_eq!(faults(&cluster).len(), 1);
    }

    #[test]
    fn a_status_that_nobody_keeps_fresh_is_no_evidence() {
        let at = |seconds| Timestamp::from_second(seconds).unwrap();
        let wanted = || crate::samples::status(3);
        let published = to_publish(wanted(), None, false, at(0)).unwrap();
        assert_eq!(to_publish(wanted(), Some(&published), true, at(20)), None);
        assert_eq!(to_publish(wanted(), Some(&published), false, at(40)), None);
        assert_eq!(to_publish(wanted(), Some(&published), true, at(40)).unwrap().written_at, Some(at(40)));
        assert_eq!(staleness(&published, at(60)), None);
        assert!(staleness(&published, at(100)).is_some());

        let mixed = ClusterStatus { format: Format::FIRST, ..wanted() };
        assert_eq!(to_publish(mixed.clone(), Some(&mixed), true, at(100)), None);
    }

    #[test]
    fn mixed_releases_do_not_overwrite_each_others_wording_of_a_rejection() {
        let rejected =
            |format, reason: &str| ClusterStatus { format, rejected: Some(reason.into()), ..crate::samples::status(3) };
        let is_written =
            |wanted, published| to_publish(wanted, Some(&published), false, Timestamp::UNIX_EPOCH).is_some();
        assert!(!is_written(rejected(Format::FIRST, "new words"), rejected(Format::FIRST, "old words")));
        let next = ClusterStatus { observed_generation: 99, ..rejected(Format::FIRST, "another fault") };
        assert!(is_written(next, rejected(Format::FIRST, "old words")));
        assert!(is_written(rejected(Format::SECOND, "new words"), rejected(Format::SECOND, "old words")));
    }
}
