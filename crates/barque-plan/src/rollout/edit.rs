//! Every write that a rollout makes to the state. Keys change in the same write, according to the stage entered.
//!
//! A node has *moved* when it has the new settings in the current stage.

use std::collections::BTreeSet;

use barque_core::node::Id;
use barque_core::state::ClusterState;
use barque_core::state::rollout::{Change, Course, Failed, Kind, Stage};
use barque_core::types::names::Name;
use jiff::Timestamp;

use super::{kinds, reboot, settings};
use crate::objects::node_groups;
use crate::rollout::adoption;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Edit {
    /// Gives a control-plane node the disruption lock. With `moves`, it also switches to the stage's settings.
    GrantLock {
        to: Id,
        moves: bool,
    },
    ReleaseLock,
    Begin(Kind),
    /// Enters the next stage, or ends the rollout after the last.
    Advance,
    /// Rolls back into the previous stage, in which all these nodes have the new settings.
    Retreat(BTreeSet<Name>),
    /// The node that failed returns to its old settings at once. The others follow, unless the rollout halts.
    Fail {
        node: Option<Name>,
        reason: String,
    },
    /// After a failure, returns a control-plane node that is down to its old settings, without the lock.
    Unmove(Name),
    /// Continues a halted rollout.
    Resume,
    /// Refuses to withdraw an upgrade, because the older release would lose data. The upgrade is wanted again.
    RefuseWayBack(String),
    /// Chooses the next batch of nodes to restart.
    Select(BTreeSet<Name>),
    /// The batch switches to the new settings, or to the old ones in a rollback.
    Switch,
    /// The batch is finished.
    Deselect,
    /// In an adopted cluster, has the API servers verify the kubelets from their next restart on.
    VerifyKubelets,
}

/// Whether this node has yet to switch: to the new settings going forward, and to the old ones going back.
pub(super) fn must_move(change: &Change, node: &Name) -> bool {
    match change.course {
        Course::Forward => !change.moved.contains(node),
        Course::Halted(_) => false,
        Course::Back(_) => change.moved.contains(node),
    }
}

fn switch(change: &mut Change, node: &Name) {
    if change.course == Course::Forward {
        change.moved.insert(node.clone());
    } else {
        change.moved.remove(node);
    }
}

/// Whether a failure may be rolled back automatically. Once an API server has run successfully on a new release, going
/// back is a downgrade, and only the operator may decide on that.
fn may_go_back_unasked(change: &Change, state: &ClusterState) -> bool {
    let keeps_version = change.to.as_ref().is_none_or(|to| to.version == state.spec.version);
    let has_switched_a_stage = change.stages.iter().take(change.at).copied().any(kinds::switches_settings);
    keeps_version || (!has_switched_a_stage && change.moved.is_empty())
}

fn begin(state: &mut ClusterState, kind: Kind, now: Timestamp) {
    let stages = adoption::begin(state, kind).unwrap_or_else(|| kinds::stages(kind));
    let node = state.changes.reboots.left.first().filter(|_| kind == Kind::Reboot).cloned();
    let stages = node.as_ref().map_or(stages, |node| reboot::stages(state, node));
    let changes = &mut state.changes;
    let to = changes.wanted.clone().filter(|_| kind == Kind::Settings);
    changes.begun.extend(changes.requests.counts.get(&kind).map(|&count| (kind, count)));
    changes.count += 1;
    changes.current = Some(Change {
        number: changes.count,
        kind,
        stages: to.as_ref().map_or(stages, |to| settings::stages(&state.spec, to)),
        to,
        at: 0,
        course: Course::Forward,
        mark: state.generation + 1,
        since: now,
        moved: BTreeSet::new(),
        moving: BTreeSet::new(),
        paused_at: None,
        restarts_pods: false,
        node,
    });
}

fn end(state: &mut ClusterState, change: Change) {
    if change.kind == Kind::Reboot {
        return reboot::end(&mut state.changes.reboots, &change);
    }
    state.changes.wanted.take_if(|wanted| Some(&*wanted) == change.to.as_ref());
    match change.course {
        Course::Forward => {
            // A refused request to go back left this note, but the rollout has now succeeded.
            state.changes.last_failed.take_if(|failed| failed.number == change.number);
            adoption::end(state, change.kind);
            if let Some(to) = change.to {
                state.etcd_version = to.versions.etcd.unwrap_or(state.etcd_version);
                state.changes.former_groups.extend(node_groups::outdated_groups(&state.spec, &to));
                state.spec = to;
            }
        }
        Course::Halted(reason) | Course::Back(reason) => {
            state.changes.last_failed = Some(Failed { number: change.number, reason })
        }
    }
    state.changes.wanted.take_if(|wanted| *wanted == state.spec);
}

impl Edit {
    #[must_use]
    pub fn apply(&self, state: &ClusterState, now: Timestamp) -> ClusterState {
        let mut next = state.clone();
        match self {
            Self::GrantLock { to, .. } => {
                next.disruption_lock = Some(to.clone());
                next.changes.lock_since = state.generation + 1;
            }
            Self::ReleaseLock => next.disruption_lock = None,
            Self::Begin(kind) => begin(&mut next, *kind, now),
            Self::VerifyKubelets => _ = adoption::begin(&mut next, Kind::VerifyKubelets),
            Self::RefuseWayBack(reason) => {
                if let Some(change) = &state.changes.current {
                    next.changes.wanted.clone_from(&change.to);
                    next.changes.last_failed = Some(Failed { number: change.number, reason: reason.clone() });
                }
            }
            _ => {}
        }
        let Some(mut change) = next.changes.current.take() else { return next };
        if let (Self::Advance, Some(Stage::Nodes), Some(to)) = (self, change.stage(), &change.to) {
            // An older containerd may not manage the pods that this one starts, so no later failure takes it back.
            next.spec.versions.containerd = to.versions.containerd;
        }
        let is_over = self.apply_to(&mut change, state, now);
        if matches!(self, Self::Advance | Self::Retreat(_) | Self::Fail { .. } | Self::Resume) {
            change.mark = state.generation + 1;
            change.since = now;
        }
        if is_over || change.stage().is_none() {
            end(&mut next, change);
        } else {
            next.changes.current = Some(change);
        }
        next
    }

    /// Applies the edit to the current rollout. Returns true if that has rolled it back completely.
    fn apply_to(&self, change: &mut Change, state: &ClusterState, now: Timestamp) -> bool {
        match self {
            Self::GrantLock { to, moves: true } => {
                if let Some(master) = state.master(to) {
                    switch(change, &master.host.name);
                }
            }
            Self::GrantLock { .. }
            | Self::ReleaseLock
            | Self::Begin(_)
            | Self::RefuseWayBack(_)
            | Self::VerifyKubelets => {}
            Self::Advance => {
                if change.stage() == Some(Stage::Pause) {
                    change.restarts_pods = state.changes.requests.consent.is_some_and(|consent| consent.restart_pods);
                }
                change.at += 1;
                change.moved.clear();
                if change.stage() == Some(Stage::Pause) {
                    change.paused_at.get_or_insert(now);
                }
            }
            Self::Retreat(moved) => {
                let previous = change.stages[..change.at].last().copied();
                if !previous.is_some_and(kinds::switches_settings) {
                    return true;
                }
                change.at -= 1;
                change.moved.clone_from(moved);
            }
            Self::Fail { node, reason } => {
                change.moved.retain(|moved| Some(moved) != node.as_ref());
                // Only a request for the old version asks for a rollback. Other queued settings do not.
                let is_asked = state.changes.wanted.as_ref().is_none_or(|wanted| wanted.version == state.spec.version);
                change.course = match &change.course {
                    Course::Halted(first) => Course::Back(first.clone()),
                    _ if (is_asked && node.is_none()) || may_go_back_unasked(change, state) => {
                        Course::Back(reason.clone())
                    }
                    _ => Course::Halted(reason.clone()),
                };
            }
            Self::Unmove(master) => {
                change.moved.remove(master);
            }
            Self::Resume => change.course = Course::Forward,
            Self::Select(nodes) => change.moving.clone_from(nodes),
            Self::Switch => {
                for node in change.moving.clone() {
                    switch(change, &node);
                }
            }
            Self::Deselect => change.moving.clear(),
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_failure_halts_an_upgrade_even_when_other_settings_are_queued() {
        let mut state = crate::samples::state(3);
        let now = Timestamp::UNIX_EPOCH;
        let mut wanted = state.spec.clone();
        wanted.version.minor += 1;
        state.changes.wanted = Some(wanted.clone());
        state = Edit::Begin(Kind::Settings).apply(&state, now);
        while state.changes.current.as_ref().unwrap().stage() != Some(Stage::Nodes) {
            state = Edit::Advance.apply(&state, now);
        }
        let course = |state: &ClusterState| {
            Edit::Fail { node: None, reason: "it broke".into() }.apply(state, now).changes.current.unwrap().course
        };
        wanted.api_server.cert_sans.insert("later.example".parse().unwrap());
        state.changes.wanted = Some(wanted);
        assert_eq!(course(&state), Course::Halted("it broke".into()));
        state.changes.wanted = Some(state.spec.clone());
        assert_eq!(course(&state), Course::Back("it broke".into()));
    }
}
