//! Keeps `cluster-info` pointing at a server that answers.

use anyhow::Result;
use barque_cluster::api::Api;
use barque_cluster::discovery::{CLUSTER_INFO, ClusterInfo};
use barque_cluster::store::Store;
use barque_core::identity::Identity;
use barque_core::yaml;
use barque_pki::jws;
use barque_plan::tokens::{self, Token};
use barque_plan::{kubeconfig, objects};
use jiff::Timestamp;
use serde_json::json;

pub(super) async fn keep(api: &Api, store: &Store, identity: &Identity) -> Result<()> {
    let found = api.get(CLUSTER_INFO).await?;
    let current = found.as_ref().and_then(|map| ClusterInfo::parse(map["data"]["kubeconfig"].as_str()?).ok());
    let Some(server) = objects::advertised_server(&store.snapshot().await?, current.as_ref().map(|info| &info.server))
    else {
        return Ok(());
    };
    let wanted = ClusterInfo { server, ca: identity.cluster_ca.trusted.clone() };
    if current.as_ref() == Some(&wanted) {
        return Ok(());
    }
    let text = yaml::to_string(&kubeconfig::for_discovery(&wanted.server, &wanted.ca));
    let mut data = json!({"kubeconfig": text});
    // Signed in the same write: the controller that would do it may have died with the old server.
    let secrets = api.list(&format!("{}?{}", tokens::SECRETS, tokens::TOKEN_SELECTOR)).await?;
    for Token { token, .. } in
        secrets.iter().filter_map(Token::from_secret).filter(|token| token.may_sign(Timestamp::now()))
    {
        data[tokens::signature_key(&token.id)] = jws::sign(&token, &text).into();
    }
    match found {
        Some(mut map) => {
            map["data"] = data;
            api.replace(CLUSTER_INFO, &map).await?
        }
        None => api.create(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cluster-info", "namespace": "kube-public"}, "data": data})).await?,
    };
    tracing::info!("cluster-info now names {}", wanted.server);
    Ok(())
}
