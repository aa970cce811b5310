//! Gives Node objects the labels and taints of their groups. Only the rollout leader does this.

use anyhow::Result;
use barque_cluster::api::Api;
use barque_core::api::ObjectRef;
use barque_core::state::ClusterState;
use barque_node::state_writer;
use barque_plan::objects::node_groups::{self, Drift};
use barque_plan::objects::nodes::{NodeSummary, Nodes};
use barque_plan::state_edit::StateEdit;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Node;

use crate::outputs::LiveState;

const AT_ONCE: usize = 8;

fn drift(node: &NodeSummary, state: &ClusterState) -> Option<Drift> {
    node_groups::drift(node, &state.spec.node_groups, &state.changes.former_groups)
}

pub(super) async fn sync(api: &Api, live: &LiveState, known: &Nodes) -> Result<()> {
    let state = &live.snapshot.state;
    let drifted: Vec<_> = known.values().filter(|node| drift(node, state).is_some()).collect();
    if drifted.is_empty() && !state.changes.former_groups.is_empty() {
        state_writer::commit(&live.store, &live.snapshot, &StateEdit::ForgetFormerGroups).await?;
    }
    let patches = futures_util::stream::iter(drifted).map(|node| patch(api, live, &node.name));
    // A Node that cannot be patched must not keep the others from their taints.
    patches.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
}

async fn patch(api: &Api, live: &LiveState, name: &str) -> Result<()> {
    let Some(object) = api.get(&ObjectRef::<Node>::named(name)).await? else { return Ok(()) };
    // The state is read after the Node, so that a leader that lags cannot put back what its successor has removed.
    let state = live.store.snapshot().await?.state;
    if let Some(drift) = NodeSummary::read(&object).and_then(|node| drift(&node, &state)) {
        api.update(&object, drift.patch(&object)).await?;
        tracing::info!("gave {name} the labels and taints of its node groups");
    }
    Ok(())
}
