//! Which nodes a rollout waits for, and what each has left to do. These are the reasons that `status` shows.

use barque_core::node::Host;
use barque_core::state::report::Report;
use barque_core::state::rollout::{Change, Progress, Stage};
use barque_core::state::{ClusterState, Phase, Snapshot};
use barque_core::types::names::Name;

use super::edit;
use super::kinds::{self, Effect};
use crate::components;
use crate::health::reachability;
use crate::objects::nodes::Nodes;

/// The control-plane nodes that a rollout waits for, with their reports. It does not wait for one that is absent and
/// that the operator has skipped.
pub(super) fn required_masters(snapshot: &Snapshot) -> impl Iterator<Item = (&Host, Option<&Report>)> {
    let changes = &snapshot.state.changes;
    let may_skip = changes.current.as_ref().is_some_and(|change| kinds::may_skip_masters(change.kind));
    let masters = snapshot.state.masters.iter().map(|master| (&master.host, snapshot.reports.get(&master.host.id)));
    masters.filter(move |(host, report)| report.is_some() || !may_skip || !changes.skips(&host.name))
}

/// Whether the current stage has yet to switch this control-plane node's settings.
pub(super) fn awaits_new_settings(state: &ClusterState, host: &Host) -> bool {
    state.changes.current.as_ref().is_some_and(|change| {
        change.stage().map(kinds::effect_of) == Some(Effect::ControlPlaneSettings)
            && edit::must_move(change, &host.name)
    })
}

/// What an agent says of its kubelet, kube-proxy and container runtime. Control-plane nodes run those too.
#[derive(Clone)]
pub(super) struct NodeAgent<'a> {
    pub name: Name,
    progress: Option<&'a Progress>,
}

impl NodeAgent<'_> {
    /// The agent's progress, unless that still answers an earlier step of the rollout.
    pub fn progress_in(&self, change: &Change) -> Option<&Progress> {
        let is_moved = change.has_moved(Stage::Nodes, &self.name);
        self.progress.filter(|progress| progress.position.mark == change.mark && progress.position.is_moved == is_moved)
    }

    pub fn pending(&self, change: &Change) -> Option<String> {
        match self.progress_in(change) {
            Some(progress) => progress.failure.clone().or_else(|| progress.pending.clone()),
            None => Some("its agent has not answered yet".into()),
        }
    }
}

/// The agents that a rollout waits for: the control-plane nodes first, and then the workers that are not skipped.
pub(super) fn node_agents<'a>(snapshot: &'a Snapshot, nodes: &'a Nodes) -> Vec<NodeAgent<'a>> {
    let state = &snapshot.state;
    let is_worker = |name: &Name| state.masters.iter().all(|master| master.host.name != *name);
    let masters = required_masters(snapshot)
        .map(|(host, report)| NodeAgent { name: host.name.clone(), progress: report.map(|report| &report.progress) });
    let workers = nodes
        .values()
        .filter(|node| node.has_agent)
        .filter_map(|node| Some(NodeAgent { name: node.name.parse().ok()?, progress: node.progress.as_ref() }))
        .filter(|agent| is_worker(&agent.name) && !state.changes.skips(&agent.name));
    masters.chain(workers).collect()
}

/// Why a node is unfinished. The earlier the variant, the likelier it is what holds the rollout up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Absent,
    OutOfService,
    Unhealthy,
    RestartingOrCutOff,
    Loading,
    WaitingForLock,
    NodeComponents,
}

/// What a node's control plane has left to do, if anything.
fn control_plane_pending(host: &Host, report: Option<&Report>, state: &ClusterState) -> Option<(Cause, String)> {
    let has_lock = state.disruption_lock.as_ref() == Some(&host.id);
    if state.phase_of(&host.id) == Some(Phase::Kubeadm) {
        return Some((Cause::OutOfService, "kubeadm runs it".into()));
    }
    let Some(report) = report else {
        return Some((Cause::Absent, "it is off, or its agent is not running".into()));
    };
    if state.phase_of(&host.id) != Some(Phase::Active) {
        return Some((Cause::OutOfService, "it is joining or leaving".into()));
    }
    if has_lock && state.changes.requests.maintenance.contains(&host.name) {
        return Some((Cause::OutOfService, "it is in maintenance".into()));
    }
    if let Some(fault) = report.blocking_problem().cloned().or_else(|| components::first_unready(report)) {
        if has_lock {
            return Some((Cause::Unhealthy, format!("restarting ({fault})")));
        }
        if !report.is_settled || !report.serves() {
            return Some((Cause::Unhealthy, fault));
        }
    }
    if has_lock {
        Some((Cause::RestartingOrCutOff, "restarting".into()))
    } else if awaits_new_settings(state, host) || !report.outdated.is_empty() {
        Some((Cause::WaitingForLock, "waiting for other nodes to go first".into()))
    } else if report.generation < state.generation {
        Some((Cause::Loading, "its agent has not written the new files yet".into()))
    } else if !report.is_settled {
        Some((Cause::Loading, "its components are loading the new files, or have only just become ready".into()))
    } else {
        None
    }
}

/// What one control-plane node has left to do, if anything.
pub(super) fn master_pending(host: &Host, snapshot: &Snapshot) -> Option<String> {
    control_plane_pending(host, snapshot.reports.get(&host.id), &snapshot.state).map(|(_, doing)| doing)
}

pub(super) fn is_control_plane_settled(snapshot: &Snapshot) -> bool {
    required_masters(snapshot).all(|(host, report)| control_plane_pending(host, report, &snapshot.state).is_none())
}

/// Which of the control-plane nodes and of these agents are unfinished, and why. The likeliest cause comes first.
pub(super) fn unfinished(change: &Change, snapshot: &Snapshot, agents: &[NodeAgent<'_>]) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for (host, report) in required_masters(snapshot) {
        if let Some((cause, doing)) = control_plane_pending(host, report, &snapshot.state) {
            found.push((cause, &host.name, doing));
        }
    }
    for agent in agents {
        if let Some(doing) = agent.pending(change) {
            found.push((Cause::NodeComponents, &agent.name, doing));
        }
    }
    // A broken link between control-plane nodes keeps the others from getting the lock, so it explains a wait.
    let masters = required_masters(snapshot).map(|(host, _)| host);
    if !found.is_empty()
        && let Some((from, to)) = reachability::first_cut(snapshot, masters)
    {
        found.push((Cause::RestartingOrCutOff, to, format!("{from} cannot reach it; see `barque status`")));
    }
    found.sort_by_key(|(cause, ..)| *cause);
    found.into_iter().map(|(_, name, doing)| (name.to_string(), doing)).collect()
}
