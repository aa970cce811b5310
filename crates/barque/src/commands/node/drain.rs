//! Moving a node's pods off it.

use std::time::Duration;

use anyhow::{Context, Result};
use barque_cluster::api::{self, Api, path_of};
use barque_cluster::wait::{self, Attempt};
use barque_core::names::Name;
use barque_plan::nodes::{self, Node};
use serde_json::{Value, json};

use crate::ui::Waiting;

/// Cordons the node and evicts its pods, within their disruption budgets unless `force` is set.
pub async fn drain(api: &Api, name: &Name, limit: Duration, force: bool) -> Result<()> {
    let mut waiting = Waiting::new();
    let drained = wait::until(limit.max(Duration::from_secs(1)), async || match round(api, name, force).await {
        Ok(None) => Ok(Attempt::Done(())),
        Ok(Some(cause)) => Ok(waiting.on(cause)),
        Err(error) if error.is_transient() => Ok(waiting.on(error.to_string())),
        Err(error) => Err(anyhow::Error::from(error)),
    });
    drained.await.with_context(|| format!("{name} is cordoned but not drained (--force overrules disruption budgets)"))
}

/// What is still being waited for.
async fn round(api: &Api, name: &Name, force: bool) -> Result<Option<String>, api::Error> {
    let path = nodes::path(name.as_str());
    let Some(node) = api.get(&path).await?.as_ref().and_then(Node::read) else { return Ok(None) };
    if !node.is_cordoned {
        api.merge(&path, &json!({"spec": {"unschedulable": true}})).await?;
    }
    let mut causes = Vec::new();
    let pods = api.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{name}")).await?;
    for mut pod in pods.into_iter().filter(nodes::is_movable) {
        // The items of a list do not say what they are.
        barque_core::merge(&mut pod, &json!({"apiVersion": "v1", "kind": "Pod"}));
        causes.push(move_pod(api, &pod, node.is_ready, force).await?);
    }
    // A budget that blocks matters more than a pod that is on its way out.
    Ok(causes.into_iter().max_by_key(|cause| cause.contains("budget")))
}

async fn move_pod(api: &Api, pod: &Value, node_is_ready: bool, force: bool) -> Result<String, api::Error> {
    let (path, metadata) = (path_of(pod), &pod["metadata"]);
    let label = format!(
        "{}/{}",
        metadata["namespace"].as_str().unwrap_or_default(),
        metadata["name"].as_str().unwrap_or_default()
    );
    let is_leaving = metadata.get("deletionTimestamp").is_some();
    if is_leaving && !node_is_ready {
        // No kubelet is there to confirm that it has stopped.
        api.delete(&format!("{path}?gracePeriodSeconds=0")).await?;
    } else if force && !is_leaving {
        api.delete(&path).await?;
    } else if !is_leaving {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": metadata["name"], "namespace": metadata["namespace"]}});
        match api.post(&format!("{path}/eviction"), &eviction).await {
            Err(error) if error.code() == Some(429) => {
                return Ok(format!("a disruption budget protects the pod {label}"));
            }
            Err(error) if error.code() != Some(404) => return Err(error),
            _ => {}
        }
    }
    Ok(format!("waiting for the pod {label} to stop"))
}
