//! Keeps `cluster-info` pointing at a server that answers.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use barque_cluster::api::Api;
use barque_cluster::discovery::ClusterInfo;
use barque_cluster::etcd::store::Store;
use barque_core::api::{Manifest, config_map_text, data_patch};
use barque_core::node::NodeRecord;
use barque_core::types::names::Endpoint;
use barque_core::yaml;
use barque_node::state_writer;
use barque_pki::jws;
use barque_plan::addons::foundation;
use barque_plan::objects::tokens::Token;
use barque_plan::objects::{nodes, tokens};
use barque_plan::pod_network::founders;
use barque_plan::render::kubeconfig;
use barque_plan::state_edit::StateEdit;
use jiff::Timestamp;
use serde_json::json;

/// Returns the server that it names.
pub(super) async fn sync(api: &Api, store: &Store, node: &NodeRecord) -> Result<Endpoint> {
    let found = api.get(&tokens::cluster_info()).await?;
    let snapshot = store.snapshot().await?;
    if !snapshot.state.has_published_cluster_info {
        // If this fails, as for a founder that has not registered yet, the controller-manager does it.
        for (name, ranges) in founders::pod_range_patches(&snapshot.state) {
            let _ = api.merge(&nodes::named(name), ranges).await;
        }
        for object in foundation::public_cluster_info() {
            api.apply(&object).await?;
        }
        state_writer::commit(store, &snapshot, &StateEdit::MarkClusterInfoPublished).await?;
    }
    let current = found.as_ref().and_then(|map| ClusterInfo::parse(config_map_text(map, "kubeconfig")?).ok());
    let server = foundation::advertised_server(&snapshot, current.as_ref().map(|info| &info.server))
        .context("no control-plane node is active")?;
    let wanted = ClusterInfo { server, ca: state_writer::open_identity(&snapshot.state, node)?.cluster_ca.trusted };
    if current.as_ref() == Some(&wanted) {
        return Ok(wanted.server);
    }
    let text = yaml::to_string(&kubeconfig::for_discovery(&wanted.server, &wanted.ca));
    let mut data = BTreeMap::from([("kubeconfig".to_owned(), text.clone())]);
    // Signed in the same write: the controller that would do it may have died with the old server.
    let secrets = api.list(&tokens::all_tokens()).await?;
    for Token { token, .. } in
        secrets.iter().filter_map(Token::from_secret).filter(|token| token.may_sign(Timestamp::now()))
    {
        data.insert(tokens::signature_key(&token.id), jws::sign(&token, &text));
    }
    match found {
        Some(map) => api.update(&map, data_patch(&map, &data)).await?,
        None => api.create(&Manifest::config_map(&tokens::cluster_info(), json!(data))).await?,
    };
    tracing::info!("cluster-info now names {}", wanted.server);
    Ok(wanted.server)
}
