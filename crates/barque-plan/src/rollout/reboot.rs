//! Rolling reboots. Each node's reboot is a rollout of its own, so the cluster carries on whichever host goes down.

use std::collections::BTreeSet;

use barque_core::component::Component;
use barque_core::node::Host;
use barque_core::state::reboots::{RebootFailure, Reboots};
use barque_core::state::report::ClusterStatus;
use barque_core::state::rollout::{Change, ChangeStatus, Changes, Course, Kind, Position, Stage};
use barque_core::state::{ClusterState, Snapshot};
use barque_core::types::names::Name;
use barque_core::{Invalid, list};
use jiff::Timestamp;

use super::progress::{self, NodeAgent};
use super::stages::{RolloutStep, Task, Wait};
use super::{Edit, disruption_lock, kinds};
use crate::objects::nodes::{NodeSummary, Nodes};

pub(super) fn stages(state: &ClusterState, node: &Name) -> Vec<Stage> {
    let is_needed = |stage: &Stage| *stage != Stage::LeaveService || state.host_named(node).is_some();
    kinds::stages(Kind::Reboot).into_iter().filter(is_needed).collect()
}

/// Every node that runs barque's agent, in the order for rebooting: control-plane nodes first, with etcd's leader last
/// among them, and `own` at the very end, since the command ends with it.
pub fn order(cluster: &ClusterStatus, nodes: &[NodeSummary], own: Option<&Name>) -> Vec<Name> {
    let leads = |name: &Name| {
        let master = cluster.masters.iter().find(|master| master.name == *name);
        master.map(|master| master.report.as_ref().is_some_and(|report| report.leads_etcd))
    };
    let workers = nodes.iter().filter(|node| node.has_agent).filter_map(|node| node.name.parse().ok());
    let all: BTreeSet<Name> = cluster.masters.iter().map(|master| master.name.clone()).chain(workers).collect();
    let mut ordered = Vec::from_iter(all);
    ordered.sort_by_key(|name| (Some(name) == own, leads(name).is_none(), leads(name)));
    ordered
}

/// Refuses to reboot a node that would not come back, that is down already, or that would wait without end.
pub fn check(cluster: &ClusterStatus, nodes: &[NodeSummary], chosen: &[Name]) -> Result<(), Invalid> {
    let is_stopped = |change: &&ChangeStatus| {
        matches!(change.course, Course::Halted(_)) || change.rollout_details.dependents.is_some()
    };
    if let Some(change) = cluster.change.as_ref().filter(is_stopped) {
        return Err(Invalid(format!(
            "{} is waiting for you, and the reboots would come only after it. `barque status` says how to go on",
            change.title()
        )));
    }
    let mut without_unit = Vec::new();
    for name in chosen {
        if cluster.maintenance.contains(name) {
            return Err(Invalid(format!(
                "{name} is in maintenance. Reboot it by hand, or first run `barque node maintenance end {name}`"
            )));
        }
        let agent = match cluster.masters.iter().find(|master| master.name == *name) {
            Some(master) => master.report.as_ref().map(|report| &report.agent),
            None => nodes.iter().find(|node| node.name == name.as_str() && !node.is_silent).map(|node| &node.agent),
        };
        let agent = agent.ok_or_else(|| {
            Invalid(format!("{name} is off, or its agent is not running. Bring it back, or leave it out"))
        })?;
        if agent.ignores_settings {
            return Err(Invalid(format!("the agent on {name} takes no orders from this cluster. Leave it out")));
        }
        without_unit.extend((!agent.starts_at_boot).then_some(name));
    }
    if without_unit.is_empty() {
        return Ok(());
    }
    Err(Invalid(format!(
        "systemd does not run barque's agent on {}, so nothing would start it after a reboot. Use `barque node \
         maintenance begin`, and reboot by hand",
        list(without_unit)
    )))
}

/// Takes in a new request. A node that is rebooting already finishes either way.
pub(crate) fn take_request(changes: &mut Changes) {
    if let Some(request) = changes.requests.reboot.take().filter(|request| request.number > changes.reboots.number) {
        let timeout = Some(request.timeout);
        changes.reboots = Reboots { number: request.number, timeout, left: request.nodes, ..Reboots::default() };
    }
}

fn is_ordered(change: &Change) -> bool {
    change.stage() == Some(Stage::Reboot) || change.has_passed(Stage::Reboot)
}

/// Whether this control-plane node must hold the disruption lock, and keep its API server stopped.
pub(super) fn keeps_out_of_service(state: &ClusterState, node: &Name) -> bool {
    state.changes.current.as_ref().is_some_and(|change| {
        change.node.as_ref() == Some(node)
            && change.course == Course::Forward
            && matches!(change.stage(), Some(Stage::LeaveService | Stage::Reboot))
    })
}

/// What the rollout asks of a node. It asks nothing of the others, so that they have nothing to report.
pub(crate) fn position(change: &Change, node: Option<&Name>) -> Position {
    let Some(stage) = change.stage().filter(|_| change.node.as_ref() == node && change.course == Course::Forward)
    else {
        return Position::default();
    };
    Position {
        mark: change.mark,
        reboot: (stage == Stage::Reboot).then_some(change.since),
        tries_pod: stage == Stage::ProveHealthy,
        ..Position::default()
    }
}

pub(super) fn step(
    change: &Change,
    node: &Name,
    snapshot: &Snapshot,
    nodes: &Nodes,
    agents: &[NodeAgent<'_>],
) -> RolloutStep {
    let fail = |reason: &str| RolloutStep::Edit(Edit::Fail { node: None, reason: reason.into() });
    if change.course != Course::Forward {
        return match is_ordered(change) {
            true => RolloutStep::Edit(Edit::Retreat(BTreeSet::new())),
            false => RolloutStep::Task(Task::UndoDrain(node.clone())),
        };
    }
    if !is_ordered(change) && !snapshot.state.changes.reboots.left.contains(node) {
        return fail("it was cancelled");
    }
    let Some(agent) = agents.iter().find(|agent| agent.name == *node) else {
        return fail("it is no longer a node with barque's agent");
    };
    let progress = agent.progress_in(change);
    if let Some(reason) = progress.and_then(|progress| progress.failure.as_ref()) {
        return fail(reason);
    }
    let host = snapshot.state.host_named(node);
    let of = |node: &Name, doing: String| Wait::For { node: node.to_string(), doing };
    let of_others = || {
        let mut others = snapshot.state.active().filter(|other| host.is_some() && other.name != *node);
        others.find_map(|other| Some(of(&other.name, progress::master_pending(other, snapshot)?)))
    };
    let of_own = |pending: Option<String>| pending.map(|doing| of(node, doing));
    let (wait, next) = match change.stage() {
        Some(Stage::Drain) => {
            let silence = progress.is_none().then(|| "its agent has not answered yet".into());
            (of_others().or(of_own(silence)), RolloutStep::Task(Task::DrainForReboot(node.clone())))
        }
        Some(Stage::LeaveService) => {
            let own = host.and_then(|host| still_serves(host, snapshot));
            (own.map(|own| of_others().unwrap_or(of(node, own.into()))), RolloutStep::Edit(Edit::Advance))
        }
        Some(Stage::Reboot) => {
            let is_back = progress.is_some_and(|progress| progress.pending.is_none());
            (
                of_own((!is_back).then(|| "it has not come back from the reboot".into())),
                RolloutStep::Edit(Edit::Advance),
            )
        }
        Some(Stage::ProveHealthy) => {
            let unready = nodes.get(node.as_str()).filter(|own| !own.is_ready).map(|own| own.condition.clone());
            let pending = host.and_then(|host| progress::master_pending(host, snapshot));
            (of_own(pending.or(agent.pending(change)).or(unready)), RolloutStep::Edit(Edit::Advance))
        }
        _ => (None, RolloutStep::Task(Task::UncordonAfterReboot(node.clone()))),
    };
    wait.map_or(next, RolloutStep::Wait)
}

/// Why this control-plane node may not go down yet.
fn still_serves(host: &Host, snapshot: &Snapshot) -> Option<&'static str> {
    if !disruption_lock::may_disrupt(host, snapshot) {
        return Some("it needs the disruption lock");
    }
    let has_left = snapshot.reports.get(&host.id).is_some_and(|report| {
        report.generation >= snapshot.state.changes.lock_since
            && !report.is_running(Component::API_SERVER)
            && !report.leads_etcd
    });
    (!has_left && snapshot.state.active().count() > 1).then_some("it is handing its clients over")
}

/// Gives the reboot up if its step has taken too long. `activity` is what the leader last said that it waits for.
pub fn with_deadline(step: RolloutStep, changes: &Changes, activity: &str, now: Timestamp) -> RolloutStep {
    let change =
        changes.current.as_ref().filter(|change| change.kind == Kind::Reboot && change.course == Course::Forward);
    let overdue =
        changes.reboots.timeout.filter(|limit| change.is_some_and(|change| now.duration_since(change.since) > limit.0));
    let (limit, cause) = match (overdue, &step) {
        (Some(limit), RolloutStep::Wait(wait)) => (limit, wait.to_string()),
        (Some(limit), RolloutStep::Task(Task::DrainForReboot(_))) => (limit, activity.to_owned()),
        _ => return step,
    };
    RolloutStep::Edit(Edit::Fail { node: None, reason: format!("after {limit}, it was still {cause}") })
}

/// The first failure ends the whole request.
pub(super) fn end(reboots: &mut Reboots, change: &Change) {
    let Some(node) = change.node.clone() else { return };
    let was_wanted = reboots.left.contains(&node);
    reboots.left.retain(|other| *other != node);
    match &change.course {
        Course::Forward => reboots.done.push(node),
        _ if !was_wanted && !is_ordered(change) => {}
        Course::Halted(reason) | Course::Back(reason) => {
            let untouched = std::mem::take(&mut reboots.left);
            reboots.failure =
                Some(RebootFailure { node, reason: reason.clone(), is_cordoned: is_ordered(change), untouched });
        }
    }
}

/// Ends the reboots when a new epoch begins, and notes the node that they may have left cordoned.
pub(crate) fn abandon(changes: &mut Changes) {
    let mut untouched = std::mem::take(&mut changes.reboots.left);
    if let Some(node) = changes.current.take_if(|change| change.node.is_some()).and_then(|change| change.node) {
        untouched.retain(|other| *other != node);
        let reason = "the cluster was restored or recovered".into();
        changes.reboots.failure = Some(RebootFailure { node, reason, is_cordoned: true, untouched });
    }
}

/// Says where the latest reboots stopped, if they did.
pub fn failure(reboots: &Reboots) -> Option<String> {
    let RebootFailure { node, reason, is_cordoned, untouched } = reboots.failure.as_ref()?;
    let state = match is_cordoned {
        true => format!("Once {node} is healthy, `barque node maintenance end {node}` uncordons it"),
        false => format!("{node} was not rebooted, and stays in service"),
    };
    let others = if untouched.is_empty() { String::new() } else { format!(". Not rebooted: {}", list(untouched)) };
    Some(format!("the reboots stopped at {node}: {reason}. {state}{others}"))
}

#[cfg(test)]
mod tests;
