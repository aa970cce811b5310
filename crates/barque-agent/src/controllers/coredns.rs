//! Keeps CoreDNS's configuration in step with the `kube-dns` ConfigMap, which barque only reads.

use anyhow::{Context, Result};
use barque_cluster::api::Api;
use barque_core::api::{Manifest, Object, ObjectRef, config_map_text};
use barque_core::node::Host;
use barque_core::state::ClusterState;
use barque_plan::addons::coredns;
use barque_plan::objects::nodes::Nodes;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use crate::recorder::Recorder;

pub(super) async fn sync(
    api: &Api,
    recorder: &Recorder,
    host: &Host,
    state: &ClusterState,
    nodes: Option<&Nodes>,
) -> Result<()> {
    if !state.spec.dns.enabled || host.is_local() {
        return Ok(());
    }
    // Ours is read first, so that a write that passes its version check is never from older settings.
    let current = api.get(&ObjectRef::<ConfigMap>::in_system("coredns")).await?;
    let settings = api.get(&ObjectRef::<ConfigMap>::in_system("kube-dns")).await?.unwrap_or_default();
    let rendered = coredns::corefile(&state.spec, &settings);
    recorder.note("DNS", rendered.clone().map(drop).context("the ConfigMap kube-dns is not in force"));
    match (current, rendered) {
        (None, rendered) => {
            let corefile = rendered.or_else(|_| coredns::corefile(&state.spec, &ConfigMap::default()))?;
            api.create(&Manifest::config_map(&ObjectRef::in_system("coredns"), json!({"Corefile": corefile}))).await?;
        }
        (Some(map), Ok(corefile)) if config_map_text(&map, "Corefile") != Some(&corefile) => {
            let written = api.update(&map, json!({"data": {"Corefile": corefile}})).await?;
            nudge_pods(api, &written.resource_version.unwrap_or_default()).await?;
        }
        _ => {}
    }
    let wanted = nodes
        .map_or(1, |nodes| nodes.values().filter(|node| node.has_agent).count().clamp(1, coredns::REPLICAS))
        as u64;
    // On a lone node a second pod could never start, and their budget would then protect the first for ever.
    let is_alone = nodes.is_some_and(|nodes| nodes.len() == 1);
    let is_off = |replicas: u64| replicas < wanted || (is_alone && replicas == coredns::REPLICAS as u64);
    let Some(deployment) = api.get(&coredns::deployment()).await? else { return Ok(()) };
    let replicas = deployment.spec.as_ref().and_then(|spec| spec.replicas?.try_into().ok()).unwrap_or(0);
    if is_off(replicas) {
        api.update_subresource(&deployment, "scale", json!({"spec": {"replicas": wanted}})).await?;
    }
    Ok(())
}

/// A kubelet refreshes a pod's ConfigMap about once a minute, or at once when the pod changes.
async fn nudge_pods(api: &Api, version: &str) -> Result<()> {
    for pod in api.list(&coredns::pods()).await? {
        api.merge(&pod.reference(), json!({"metadata": {"annotations": {"barque.dev/corefile": version}}})).await?;
    }
    Ok(())
}
