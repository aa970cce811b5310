//! What the masters do for nodes: deciding on their certificates, and marking their own.

use std::collections::BTreeMap;

use anyhow::Result;
use barque_cluster::api::Api;
use barque_core::names::Name;
use barque_core::state::ClusterState;
use barque_plan::approval::{self, Request, Verdict};
use barque_plan::nodes::{self, Node};
use serde_json::json;

use crate::agent::Agent;

pub(super) async fn decide_requests(
    api: &Api,
    state: &ClusterState,
    pending: &BTreeMap<String, Request>,
    known: &BTreeMap<String, Node>,
) -> Result<()> {
    for name in pending.keys() {
        // Read again, so that what is judged is the very version that the verdict is written to.
        let path = format!("{}/{name}", approval::COLLECTION);
        let Some((request, mut object)) =
            api.get(&path).await?.and_then(|object| Some((Request::read(&object)?, object)))
        else {
            continue;
        };
        let verdict = match barque_pki::csr::read(&request.pem) {
            Ok(asked) => {
                let mut nodes = known.clone();
                // The mirror may lag, and whether this name is taken must not.
                if let Some(subject) = approval::subject(&asked) {
                    nodes.remove(subject.as_str());
                    nodes.extend(
                        api.get(&nodes::path(subject.as_str()))
                            .await?
                            .as_ref()
                            .and_then(Node::read)
                            .map(|node| (node.name.clone(), node)),
                    );
                }
                approval::judge(&request, &asked, state, &nodes)
            }
            Err(error) => Verdict::Deny(error.to_string()),
        };
        if let Some(condition) = verdict.condition() {
            object["status"]["conditions"] = json!([condition]);
            api.replace(&format!("{path}/approval"), &object).await?;
            tracing::info!("certificate request {name} from {}: {verdict:?}", object["spec"]["username"]);
        }
    }
    Ok(())
}

pub(super) async fn mark_own(agent: &Agent, api: &Api, known: &BTreeMap<String, Node>) -> Result<()> {
    let (name, is_alone) =
        (agent.host().name.as_str(), known.len() == 1 && agent.copy.borrow().state.active().count() == 1);
    let Some(kubelet) =
        agent.node.kubelet.as_ref().filter(|_| known.get(name).is_some_and(|own| own.needs_marking(is_alone)))
    else {
        return Ok(());
    };
    if let Some(object) = api.get(&nodes::path(name)).await? {
        api.merge(&nodes::path(name), &nodes::master_marks(&object, is_alone, kubelet.taints.is_some())).await?;
    }
    Ok(())
}

/// After `restore` or `recover`, the old masters' names must be free for them to join again.
pub(super) async fn forget_former(api: &Api, state: &ClusterState, known: &BTreeMap<String, Node>) -> Result<()> {
    let is_gone = |name: &Name| {
        state.masters.iter().all(|master| master.host.name != *name)
            && known.get(name.as_str()).is_some_and(|node| node.is_master)
    };
    for former in state.former.iter().filter(|former| is_gone(&former.name)) {
        api.delete(&nodes::path(former.name.as_str())).await?;
    }
    Ok(())
}
