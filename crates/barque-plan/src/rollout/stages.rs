//! Takes a rollout through its stages. Only the rollout [`leader`] does this, because some stages have tasks to run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use barque_core::component::Component;
use barque_core::node::Host;
use barque_core::spec::ClusterSpec;
use barque_core::state::rollout::{Change, Course, Kind, Stage};
use barque_core::state::{ClusterState, Snapshot};
use barque_core::types::names::Name;

use super::edit::{self, Edit};
use super::progress::{self, NodeAgent};
use super::{kinds, reboot, settings};
use crate::objects::nodes::Nodes;
use crate::rollout::adoption;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RolloutStep {
    Idle,
    Edit(Edit),
    /// The leader runs this, and then writes [`Task::done`]. A task is safe to repeat.
    Task(Task),
    Wait(Wait),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Task {
    Backup,
    Trial,
    EtcdCheck,
    AwaitDns,
    PublishCa,
    RewriteSecrets,
    RestartPods,
    ForgetOld,
    Drain(BTreeSet<Name>),
    Uncordon(BTreeSet<Name>),
    /// Takes a backup and tries the downgrade, before withdrawing an upgrade that has reached an API server.
    CheckWayBack,
    DrainForReboot(Name),
    UncordonAfterReboot(Name),
    /// Uncordons a node whose reboot was given up before it began.
    UndoDrain(Name),
}

impl Task {
    pub fn done(&self) -> Edit {
        match self {
            Self::Backup
            | Self::Trial
            | Self::EtcdCheck
            | Self::AwaitDns
            | Self::PublishCa
            | Self::RewriteSecrets
            | Self::RestartPods
            | Self::ForgetOld
            | Self::DrainForReboot(_)
            | Self::UncordonAfterReboot(_) => Edit::Advance,
            Self::UndoDrain(_) => Edit::Retreat(BTreeSet::new()),
            Self::Drain(_) => Edit::Switch,
            Self::Uncordon(_) => Edit::Deselect,
            Self::CheckWayBack => withdrawal(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Wait {
    #[error("waiting for {node}: {doing}")]
    For { node: String, doing: String },
    #[error("waiting for `--continue`")]
    Consent,
    #[error("stopped after a failure")]
    Halted,
}

/// The rollout leader: the first control-plane node by name whose API server is ready. The holder of the disruption
/// lock comes last, because it is about to restart.
pub fn leader(snapshot: &Snapshot) -> Option<&Host> {
    let has_api =
        |host: &&Host| snapshot.reports.get(&host.id).is_some_and(|report| report.is_ready(Component::API_SERVER));
    snapshot
        .state
        .active()
        .filter(has_api)
        .min_by_key(|host| (snapshot.state.disruption_lock.as_ref() == Some(&host.id), &host.name))
}

/// How a stage gets done.
enum Work {
    /// The leader does it.
    Task(Task),
    /// Each agent does its part once the state names the stage. The leader waits for the control-plane nodes, and for
    /// the kubelets too if this says so.
    Agents { involves_kubelets: bool },
    /// The operator must agree to go on.
    Consent,
    /// The operator must agree to go on, but only if the cluster has unmanaged nodes.
    ConsentForUnmanagedNodes,
}

fn work_of(stage: Stage, kind: Kind) -> Work {
    match stage {
        Stage::Backup => Work::Task(Task::Backup),
        Stage::Trial => Work::Task(Task::Trial),
        Stage::EtcdCheck => Work::Task(Task::EtcdCheck),
        Stage::Dns => Work::Task(Task::AwaitDns),
        Stage::PublishCa => Work::Task(Task::PublishCa),
        Stage::RewriteSecrets => Work::Task(Task::RewriteSecrets),
        Stage::RestartPods => Work::Task(Task::RestartPods),
        Stage::ForgetOld => Work::Task(Task::ForgetOld),
        Stage::Pause => Work::Consent,
        Stage::PauseForUnmanagedNodes => Work::ConsentForUnmanagedNodes,
        Stage::ApiServers | Stage::Controllers => Work::Agents { involves_kubelets: false },
        Stage::EncryptNew | Stage::RequireEncryption | Stage::AcceptPlain | Stage::WritePlain | Stage::KubeletTrust => {
            Work::Agents { involves_kubelets: false }
        }
        Stage::Fetch | Stage::Nodes | Stage::Renew | Stage::RefreshTokens => Work::Agents { involves_kubelets: true },
        // `reboot::step` takes these, and waits for its one node itself.
        Stage::Drain | Stage::LeaveService | Stage::Reboot | Stage::ProveHealthy | Stage::Uncordon => {
            Work::Agents { involves_kubelets: false }
        }
        Stage::TrustNew | Stage::UseNew | Stage::DropOld => {
            Work::Agents { involves_kubelets: kinds::kubelets_hold_the_key(kind) }
        }
    }
}

/// What the leader does next.
pub fn step(snapshot: &Snapshot, nodes: &Nodes) -> RolloutStep {
    let changes = &snapshot.state.changes;
    let Some(change) = &changes.current else {
        let next = match adoption::next_rollout(&snapshot.state, nodes) {
            adoption::Next::Own(kind) => Some(kind),
            adoption::Next::Requested => changes.queued().first().copied(),
            adoption::Next::Nothing => None,
        };
        return next.map_or(RolloutStep::Idle, |kind| RolloutStep::Edit(Edit::Begin(kind)));
    };
    let agents = progress::node_agents(snapshot, nodes);
    if let Some(node) = &change.node {
        return reboot::step(change, node, snapshot, nodes, &agents);
    }
    let rollout = Rollout { change, snapshot, nodes, agents };

    if is_withdrawn(change, &snapshot.state) {
        return if has_run_a_newer_api_server(change, &snapshot.state) {
            RolloutStep::Task(Task::CheckWayBack)
        } else {
            RolloutStep::Edit(withdrawal())
        };
    }
    if adoption::may_verify_with(change, &snapshot.state, nodes) {
        return RolloutStep::Edit(Edit::VerifyKubelets);
    }
    if let Some(failure) = rollout.failure() {
        return RolloutStep::Edit(failure);
    }
    let Some(stage) = change.stage() else { return RolloutStep::Edit(Edit::Advance) };
    // A batch is always finished, even in a halt, so that no node stays drained.
    if !change.moving.is_empty() {
        return rollout.continue_batch();
    }
    match change.course {
        Course::Halted(_) if rollout.has_consent() => RolloutStep::Edit(Edit::Resume),
        Course::Halted(_) => rollout.wait_for_a_node().unwrap_or(RolloutStep::Wait(Wait::Halted)),
        // This stage changed no node's settings, so there is nothing to undo in it.
        Course::Back(_) if !kinds::switches_settings(stage) => rollout.leave_stage(),
        Course::Forward | Course::Back(_) => rollout.work_on(stage),
    }
}

/// The current rollout, with everything that the leader has observed.
struct Rollout<'a> {
    change: &'a Change,
    snapshot: &'a Snapshot,
    nodes: &'a Nodes,
    agents: Vec<NodeAgent<'a>>,
}

impl Rollout<'_> {
    fn work_on(&self, stage: Stage) -> RolloutStep {
        match work_of(stage, self.change.kind) {
            Work::Task(task) => RolloutStep::Task(task),
            Work::ConsentForUnmanagedNodes if self.nodes.values().all(|node| node.has_agent) => self.leave_stage(),
            Work::Consent | Work::ConsentForUnmanagedNodes if self.has_consent() => self.leave_stage(),
            Work::Consent | Work::ConsentForUnmanagedNodes => RolloutStep::Wait(Wait::Consent),
            Work::Agents { .. } => {
                self.select_batch().or_else(|| self.wait_for_a_node()).unwrap_or_else(|| self.leave_stage())
            }
        }
    }

    fn leave_stage(&self) -> RolloutStep {
        RolloutStep::Edit(if self.change.course == Course::Forward {
            Edit::Advance
        } else {
            Edit::Retreat(self.agents.iter().map(|agent| agent.name.clone()).collect())
        })
    }

    fn has_consent(&self) -> bool {
        self.snapshot.state.changes.requests.consent.is_some_and(|consent| consent.mark == self.change.mark)
    }

    /// Waits for the node that most likely holds the stage up, if any node is unfinished.
    fn wait_for_a_node(&self) -> Option<RolloutStep> {
        let (node, doing) = unfinished(self.change, self.snapshot, &self.agents).into_iter().next()?;
        Some(RolloutStep::Wait(Wait::For { node, doing }))
    }

    /// Fails a rollout of settings if a node cannot take them. The control plane's failures are found by
    /// `disruption_lock`, which works without an API server.
    fn failure(&self) -> Option<Edit> {
        let change = self.change;
        let to = change.to.as_ref().filter(|_| change.course == Course::Forward)?;
        let is_fetching = change.stage() == Some(Stage::Fetch);
        if is_fetching && let Some(reason) = self.objection_to(to) {
            return Some(Edit::Fail { node: None, reason });
        }
        let has_just_switched = |name: &Name| change.moving.contains(name) && change.moved.contains(name);
        self.agents.iter().filter(|agent| is_fetching || has_just_switched(&agent.name)).find_map(|agent| {
            let reason = agent.progress_in(change)?.failure.as_ref()?;
            Some(Edit::Fail { node: Some(agent.name.clone()), reason: format!("on {}, {reason}", agent.name) })
        })
    }

    /// Why some node cannot take a new version of Kubernetes.
    fn objection_to(&self, to: &ClusterSpec) -> Option<String> {
        let Snapshot { state, reports, .. } = self.snapshot;
        let of_masters = state.active().filter_map(|host| Some((host.name.as_str(), &reports.get(&host.id)?.agent)));
        let of_workers = self.nodes.values().map(|node| (node.name.as_str(), &node.agent));
        let upgraded = self.nodes.values().map(Arc::as_ref).filter(|_| to.version != state.spec.version);
        settings::unmanaged_node_objection(upgraded, to.version)
            .or_else(|| settings::host_objection(&state.spec, to, of_masters.chain(of_workers)))
    }

    /// Chooses the next nodes to restart. The first goes alone as a canary, and then up to a tenth go together.
    fn select_batch(&self) -> Option<RolloutStep> {
        let change = self.change;
        if change.stage() != Some(Stage::Nodes) || !progress::is_control_plane_settled(self.snapshot) {
            return None;
        }
        let concerned = concerned(change, &self.snapshot.state, &self.agents);
        let size = if change.moved.is_empty() { 1 } else { (concerned.len() / 10).max(1) };
        // A node that does not answer is not drained until it is back.
        let is_due = |agent: &&NodeAgent| edit::must_move(change, &agent.name) && agent.progress_in(change).is_some();
        let batch: BTreeSet<Name> =
            concerned.iter().filter(is_due).map(|agent| agent.name.clone()).take(size).collect();
        (!batch.is_empty()).then_some(RolloutStep::Edit(Edit::Select(batch)))
    }

    /// A batch is drained if need be, switched to the other settings, waited for, and then uncordoned.
    fn continue_batch(&self) -> RolloutStep {
        let change = self.change;
        let is_drained = |node: &Name| {
            change.to.as_ref().is_some_and(|to| settings::drains(&self.snapshot.state.spec, to, node.as_str()))
        };
        let drains = change.moving.iter().any(is_drained);
        let batch = || self.agents.iter().filter(|agent| change.moving.contains(&agent.name));
        if change.moving.iter().any(|node| edit::must_move(change, node)) {
            let to_drain = batch().map(|agent| agent.name.clone()).filter(is_drained).collect();
            return if drains { RolloutStep::Task(Task::Drain(to_drain)) } else { RolloutStep::Edit(Edit::Switch) };
        }
        match batch().find_map(|agent| Some((agent, agent.pending(change)?))) {
            Some((agent, doing)) => RolloutStep::Wait(Wait::For { node: agent.name.to_string(), doing }),
            None if drains => RolloutStep::Task(Task::Uncordon(change.moving.clone())),
            None => RolloutStep::Edit(Edit::Deselect),
        }
    }
}

/// Whether the operator has asked for the old settings again. A halted upgrade needs only the old version.
fn is_withdrawn(change: &Change, state: &ClusterState) -> bool {
    let wanted = state.changes.wanted.as_ref().unwrap_or(&state.spec);
    change.to.is_some()
        && match change.course {
            Course::Forward => *wanted == state.spec,
            Course::Halted(_) => wanted.version == state.spec.version,
            Course::Back(_) => false,
        }
}

fn withdrawal() -> Edit {
    Edit::Fail { node: None, reason: "the settings were set back".into() }
}

/// Whether an API server of a later minor version may have written to etcd, which makes going back a downgrade.
fn has_run_a_newer_api_server(change: &Change, state: &ClusterState) -> bool {
    // A halt takes the failed control-plane node off the list of those that have moved.
    let has_moved = !change.moved.is_empty() || matches!(change.course, Course::Halted(_));
    let has_begun = change.stage() == Some(Stage::ApiServers) && has_moved;
    change.to.as_ref().is_some_and(|to| to.version.series() > state.spec.version.series())
        && (has_begun || change.has_passed(Stage::ApiServers))
}

/// Each node that has something left to do in this stage, and what that is. The likeliest cause of a wait is first.
fn unfinished(change: &Change, snapshot: &Snapshot, agents: &[NodeAgent<'_>]) -> Vec<(String, String)> {
    let work = change.stage().map(|stage| work_of(stage, change.kind));
    let involves_kubelets = matches!(work, Some(Work::Agents { involves_kubelets: true }));
    progress::unfinished(
        change,
        snapshot,
        &concerned(change, &snapshot.state, if involves_kubelets { agents } else { &[] }),
    )
}

/// The agents that have something to do in this stage. A change to a node group neither restarts nor waits for others.
fn concerned<'a>(change: &Change, state: &ClusterState, agents: &[NodeAgent<'a>]) -> Vec<NodeAgent<'a>> {
    let to = change.to.as_ref().filter(|_| change.stage() == Some(Stage::Nodes));
    let is_concerned =
        |agent: &&NodeAgent| to.is_none_or(|to| settings::concerns_node(&state.spec, to, agent.name.as_str()));
    agents.iter().filter(is_concerned).cloned().collect()
}

/// How many entries [`node_steps`] looks at, which keeps a large cluster's status small.
const NODES_SHOWN: usize = 50;

/// What each node is doing, for `status`.
pub fn node_steps(snapshot: &Snapshot, nodes: &Nodes) -> BTreeMap<String, String> {
    let mut steps = BTreeMap::new();
    let Some(change) = snapshot.state.changes.current.as_ref().filter(|change| change.node.is_none()) else {
        return steps;
    };
    let agents = concerned(change, &snapshot.state, &progress::node_agents(snapshot, nodes));
    let restarts_nodes = change.stage() == Some(Stage::Nodes);
    let others = agents.iter().map(|agent| {
        let doing = if restarts_nodes && change.moving.contains(&agent.name) {
            "draining, or returning"
        } else if restarts_nodes && edit::must_move(change, &agent.name) {
            "waiting for other nodes to go first"
        } else {
            "nothing left in this step"
        };
        (agent.name.to_string(), doing.to_owned())
    });
    for (node, doing) in unfinished(change, snapshot, &agents).into_iter().chain(others).take(NODES_SHOWN) {
        steps.entry(node).or_insert(doing);
    }
    steps
}

#[cfg(test)]
mod tests {
    use barque_core::spec::ClusterSpec;
    use barque_core::types::version::Version;
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn withdrawing_an_upgrade_is_checked_like_a_downgrade_once_an_api_server_has_moved() {
        let mut state = crate::samples::state(3);
        let old = state.spec.clone();
        state.changes.wanted = Some(ClusterSpec { version: Version::new(1, 35, 0), ..old.clone() });
        for edit in [Edit::Begin(Kind::Settings), Edit::Advance, Edit::Advance] {
            state = edit.apply(&state, Timestamp::UNIX_EPOCH);
        }
        state.changes.wanted = Some(old);
        let next = |state: &ClusterState| {
            let (reports, reachability_checks) = Default::default();
            step(&Snapshot { state: state.clone(), state_revision: 1, reports, reachability_checks }, &Nodes::new())
        };
        assert_eq!(next(&state), RolloutStep::Edit(withdrawal()));

        state = Edit::GrantLock { to: crate::samples::host(1).id, moves: true }.apply(&state, Timestamp::UNIX_EPOCH);
        assert_eq!(next(&state), RolloutStep::Task(Task::CheckWayBack));
        let mut halted = state.clone();
        let change = halted.changes.current.as_mut().unwrap();
        change.moved.clear();
        change.course = Course::Halted("it broke".into());
        assert_eq!(next(&halted), RolloutStep::Task(Task::CheckWayBack));

        state = Edit::RefuseWayBack("a field".into()).apply(&state, Timestamp::UNIX_EPOCH);
        assert!(matches!(next(&state), RolloutStep::Wait(_)));
        assert_eq!(state.changes.wanted.unwrap().version, Version::new(1, 35, 0));
    }
}
