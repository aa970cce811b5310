//! The rollouts of an adopted cluster that no command asks for: they follow once the last node of a kind is in.

use std::collections::BTreeSet;

use barque_core::list;
use barque_core::state::ClusterState;
use barque_core::state::adoption::{AdoptionProgress, Direction};
use barque_core::state::rollout::{Change, Kind, Stage};
use barque_core::stored::Format;
use barque_core::types::names::Name;

use crate::objects::nodes::{NodeSummary, Nodes};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    Own(Kind),
    /// Whichever rollout a command has asked for.
    Requested,
    Nothing,
}

/// Whether the node's kubelet runs on barque's settings, and so has a serving certificate from the cluster's CA.
pub fn follows_settings(node: &NodeSummary, is_master: bool) -> bool {
    node.has_agent && (is_master || (node.agent.reads >= Format::SECOND && !node.agent.ignores_settings))
}

fn is_listed(state: &ClusterState, node: &NodeSummary) -> bool {
    state.masters.iter().any(|master| master.host.name.as_str() == node.name)
}

fn may_verify_kubelets(state: &ClusterState, nodes: &Nodes) -> bool {
    state
        .adoption_progress()
        .is_some_and(|progress| progress.direction == Direction::Adopt && !progress.verifies_kubelets)
        && nodes.values().all(|node| follows_settings(node, is_listed(state, node)))
}

/// Whether the restarts of a stage that has only just been entered can switch the verification on too.
pub(super) fn may_verify_with(change: &Change, state: &ClusterState, nodes: &Nodes) -> bool {
    let restarts_api_servers = matches!(change.stage(), Some(Stage::EncryptNew | Stage::RequireEncryption));
    restarts_api_servers && change.mark == state.generation && may_verify_kubelets(state, nodes)
}

/// Which rollout may begin now.
pub fn next_rollout(state: &ClusterState, nodes: &Nodes) -> Next {
    let Some(progress) = state.adoption_progress() else { return Next::Requested };
    if progress.switching.is_some() || state.on_kubeadm().next().is_some() {
        return Next::Nothing;
    }

    match progress.direction {
        Direction::HandBack if progress.is_ready_for_kubeadm => Next::Nothing,
        Direction::HandBack => Next::Own(Kind::PrepareHandBack),
        Direction::Adopt if !progress.has_encrypted_secrets => {
            // kubeadm may have joined another control-plane node meanwhile, which could not read an encrypted Secret.
            let has_stranger = nodes.values().any(|node| node.is_master && !is_listed(state, node));
            if has_stranger { Next::Nothing } else { Next::Own(Kind::EncryptSecrets) }
        }
        Direction::Adopt if may_verify_kubelets(state, nodes) => Next::Own(Kind::VerifyKubelets),
        Direction::Adopt => Next::Requested,
    }
}

/// Makes the change with which one of these rollouts begins. Returns its stages, if they are not the usual ones.
pub(super) fn begin(state: &mut ClusterState, kind: Kind) -> Option<Vec<Stage>> {
    let adoption = state.adoption.as_mut()?;
    let progress = &mut adoption.progress;
    progress.verifies_kubelets |= kind == Kind::VerifyKubelets;
    if kind != Kind::PrepareHandBack {
        return None;
    }
    progress.verifies_kubelets = adoption.original.verified_kubelets;
    let decrypts = progress.has_encrypted_secrets && !adoption.keeps_encryption;
    (!decrypts).then(|| vec![Stage::KubeletTrust])
}

pub(super) fn end(state: &mut ClusterState, kind: Kind) {
    if let Some(adoption) = &mut state.adoption {
        let progress = &mut adoption.progress;
        progress.is_ready_for_kubeadm |= kind == Kind::PrepareHandBack && progress.direction == Direction::HandBack;
    }
}

/// Why nothing may be changed now, if kubeadm runs part of the control plane or is about to. The nodes that it runs
/// would miss the change.
pub fn objection<'a>(
    progress: Option<&'a AdoptionProgress>,
    on_kubeadm: impl Iterator<Item = &'a Name>,
) -> Option<String> {
    let progress = progress?;
    let names = list(on_kubeadm.chain(&progress.switching).collect::<BTreeSet<_>>());
    match progress.direction {
        Direction::HandBack => Some(
            "the cluster is being handed back to kubeadm. Finish that with `barque hand-back`, or call it off with \
             `barque adopt`"
                .into(),
        ),
        Direction::Adopt if names.is_empty() => None,
        Direction::Adopt => Some(format!("the cluster is half adopted. Run `barque adopt` on {names} first")),
    }
}

pub fn objection_in(state: &ClusterState) -> Option<String> {
    objection(state.adoption_progress(), state.on_kubeadm().map(|host| &host.name))
}
