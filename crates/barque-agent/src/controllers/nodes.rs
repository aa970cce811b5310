//! What the control-plane nodes do for nodes: deciding on their certificates, and marking their own.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use barque_cluster::api::Api;
use barque_core::api::ObjectRef;
use barque_core::node::NodeRecord;
use barque_core::state::{ClusterState, Snapshot};
use barque_core::stored::Format;
use barque_core::types::names::Name;
use barque_node::state_writer;
use barque_plan::objects::csr::{Request, Verdict};
use barque_plan::objects::nodes::{AddressCheck, NodeSummary, Nodes};
use barque_plan::objects::{csr, nodes};
use barque_plan::rollout::formats;
use barque_plan::state_edit::{SealedEdit, StateEdit};
use k8s_openapi::api::core::v1::Node;
use serde_json::json;

use crate::outputs::LiveState;

const DIAL_DEADLINE: std::time::Duration = std::time::Duration::from_secs(2);

pub(super) async fn decide_requests(
    api: &Api,
    live: &LiveState,
    pending: &BTreeMap<String, Request>,
    known: &Nodes,
) -> Result<()> {
    for name in pending.keys() {
        // Read again, so that what is judged is the very version that the verdict is written to.
        let Some((request, object)) =
            api.get(&ObjectRef::named(name)).await?.and_then(|object| Some((Request::read(&object)?, object)))
        else {
            continue;
        };
        let verdict = match barque_pki::csr::read(&request.pem) {
            Ok(asked) => {
                let mut nodes = known.clone();
                // The mirror may lag, and whether this name is taken must not.
                if let Some(subject) = csr::subject(&asked) {
                    nodes.remove(subject.as_str());
                    nodes.extend(
                        api.get(&nodes::named(&subject))
                            .await?
                            .as_ref()
                            .and_then(nodes::shared_summary)
                            .map(|node| (node.name.clone(), node)),
                    );
                }
                let verdict = csr::judge(&request, &asked, &live.snapshot.state, &nodes);
                if let Some(subject) =
                    csr::subject(&asked).filter(|_| verdict == Verdict::Approve && request.is_by_token())
                {
                    readmit(live, &subject).await?;
                }
                verdict
            }
            Err(error) => Verdict::Deny(error.to_string()),
        };
        if let Some(condition) = verdict.condition() {
            api.update_subresource(&object, "approval", json!({"status": {"conditions": [condition]}})).await?;
            tracing::info!("certificate request {name} from {}: {verdict:?}", object.spec.username.unwrap_or_default());
        }
    }
    Ok(())
}

/// A removed node has come back with a token.
async fn readmit(live: &LiveState, name: &Name) -> Result<()> {
    let snapshot = live.store.snapshot().await?;
    if snapshot.state.removed_nodes.contains_key(name) {
        let is_written = state_writer::commit(&live.store, &snapshot, &StateEdit::Readmit(name.clone())).await?;
        ensure!(is_written, "the cluster's state changed meanwhile");
    }
    Ok(())
}

/// A removed node's Node comes back with a restored backup, or if the admission policy is turned off.
pub(super) async fn delete_removed(api: &Api, live: &LiveState, known: &Nodes) -> Result<()> {
    for name in live.snapshot.state.removed_nodes.keys().filter(|name| known.contains_key(name.as_str())) {
        // It may have joined again since this control-plane node last heard.
        if live.store.snapshot().await?.state.removed_nodes.contains_key(name) {
            api.delete(&nodes::named(name)).await?;
        }
    }
    Ok(())
}

/// Takes the cluster to the newest format, once every agent reads it.
pub(super) async fn raise_format(node: &NodeRecord, live: &LiveState, known: &Nodes) -> Result<()> {
    let Snapshot { state, reports, .. } = &live.snapshot;
    if state.format == Format::NEWEST
        || !formats::is_to_be_raised(
            &barque_plan::health::status::of(state, reports),
            known.values().map(AsRef::as_ref),
        )
    {
        return Ok(());
    }
    if state_writer::commit_sealed(&live.store, &live.snapshot, &SealedEdit::RaiseFormat, node).await? {
        tracing::info!("every agent reads format {}, so the cluster now uses it", Format::NEWEST.0);
    }
    Ok(())
}

pub(super) async fn mark_own(api: &Api, node: &NodeRecord, state: &ClusterState, known: &Nodes) -> Result<()> {
    let is_alone = known.len() == 1 && state.active().count() == 1;
    let needs_marking = known.get(node.host.name.as_str()).is_some_and(|own| own.needs_marking(is_alone));
    let Some(kubelet) = node.kubelet.as_ref().filter(|kubelet| needs_marking && kubelet.adopted.is_none()) else {
        return Ok(());
    };
    if let Some(object) = api.get(&nodes::named(&node.host.name)).await? {
        api.update(&object, nodes::master_marks(&object, is_alone, kubelet.taints.is_some())).await?;
    }
    Ok(())
}

/// After `restore` or `recover`, the old control-plane nodes' names must be free for them to join again.
pub(super) async fn forget_former(api: &Api, state: &ClusterState, known: &Nodes) -> Result<()> {
    let is_gone = |name: &Name| {
        state.masters.iter().all(|master| master.host.name != *name)
            && known.get(name.as_str()).is_some_and(|node| node.is_master)
    };
    for former in state.former.iter().filter(|former| is_gone(&former.name)) {
        api.delete(&nodes::named(&former.name)).await?;
    }
    Ok(())
}

/// Dials each worker that asks whether it can be reached at a new address.
pub(super) async fn answer_address_checks(api: &Api, known: &Nodes) -> Result<()> {
    let answer = async |(name, check): (&String, AddressCheck)| {
        let dial = tokio::net::TcpStream::connect((check.address, barque_plan::components::kubelet::PORT));
        let is_reached = Some(matches!(tokio::time::timeout(DIAL_DEADLINE, dial).await, Ok(Ok(_))));
        // The worker may have had another control-plane node's answer, and gone on.
        let object = api.get(&ObjectRef::<Node>::named(name)).await?;
        let is_waiting =
            |object: &Node| NodeSummary::read(object).is_some_and(|node| node.address_check == Some(check));
        if let Some(object) = object.filter(is_waiting) {
            api.update(&object, AddressCheck::patch(Some(AddressCheck { is_reached, ..check }))).await?;
        }
        anyhow::Ok(())
    };
    let checks = known.iter().filter_map(|(name, node)| Some((name, node.address_check?)));
    futures_util::future::try_join_all(checks.filter(|(_, check)| check.is_reached.is_none()).map(answer))
        .await
        .map(drop)
}
