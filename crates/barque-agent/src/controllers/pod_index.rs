//! Publishes the pods' addresses and labels for the nodes, while the cluster has a NetworkPolicy.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use barque_cluster::api::{Api, WatchCache};
use barque_core::api::Collection;
use barque_core::node::Host;
use barque_core::spec::Cni;
use barque_plan::network_policy::pod_index::{self, Index, IndexedPod};
use barque_plan::objects::nodes::Nodes;
use barque_plan::objects::pods;
use futures_util::stream::{self, StreamExt};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use tokio::sync::watch::Receiver;
use tokio::time::Instant;

use crate::channel::{changed, until};
use crate::outputs::EtcdWatch;
use crate::recorder::Recorder;

const TOPIC: &str = "the pod index for network policies";
/// Changes that come within this time are published together.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);
/// An API server that restarts fails for less than this, so that is not reported.
const PATIENCE: Duration = Duration::from_secs(20);
const WRITES_AT_ONCE: usize = 8;

/// Its output is the index's ConfigMaps. Only the leading control-plane node writes them.
pub(super) struct PodIndexController<'a> {
    pub host: &'a Host,
    pub api: &'a Api,
    pub recorder: &'a Recorder,
    pub etcd: Receiver<EtcdWatch>,
    pub nodes: Receiver<Option<Nodes>>,
}

impl PodIndexController<'_> {
    pub async fn run(self) -> ! {
        let mut etcd = self.etcd.clone();
        // Also in format 1, so that the index is there at the moment when enforcement begins.
        let is_publisher = |etcd: &EtcdWatch| {
            let is_builtin = etcd.live.as_ref().is_ok_and(|live| live.snapshot.state.spec.network.cni == Cni::Builtin);
            is_builtin && !self.host.is_local() && etcd.is_led_by(self.host)
        };
        loop {
            until(&mut etcd, is_publisher).await;
            let policies = WatchCache::default();
            let published = WatchCache::default();
            let all_policies = Collection::<NetworkPolicy>::all();
            let index = pod_index::all();
            tokio::select! {
                () = until(&mut etcd, |etcd| !is_publisher(etcd)) => self.recorder.note(TOPIC, Ok(())),
                never = self.api.follow(&all_policies, |_| Some(()), &policies) => never,
                never = self.api.follow(&index, pod_index::text, &published) => never,
                never = self.follow_pods_if_needed(&policies, &published) => never,
            }
        }
    }

    async fn follow_pods_if_needed(&self, policies: &WatchCache<()>, published: &WatchCache<String>) -> ! {
        let mut policies = policies.subscribe();
        let has_any = |policies: &Option<BTreeMap<String, ()>>| policies.iter().flatten().next().is_some();
        let unfinished = pods::unfinished();
        until(&mut policies, Option::is_some).await;
        loop {
            let is_needed = has_any(&policies.borrow());
            // An empty list of pods deletes the index.
            let pods = WatchCache::new((!is_needed).then(BTreeMap::new));
            tokio::select! {
                () = until(&mut policies, |policies| has_any(policies) != is_needed) => {}
                never = self.api.follow(&unfinished, IndexedPod::read, &pods), if is_needed => never,
                never = self.publish_on_change(&pods, published) => never,
            }
        }
    }

    async fn publish_on_change(&self, pods: &WatchCache<IndexedPod>, published: &WatchCache<String>) -> ! {
        let mut pods = pods.subscribe();
        let mut published = published.subscribe();
        let mut nodes = self.nodes.clone();
        let mut failing_since: Option<Instant> = None;
        loop {
            let began = Instant::now();
            let wanted = match (pods.borrow_and_update().as_ref(), nodes.borrow_and_update().as_ref()) {
                (Some(pods), Some(nodes)) => Some(pod_index::build(pods.values(), nodes)),
                _ => None,
            };
            let time_to_build = began.elapsed();
            let outcome = match wanted {
                Some(wanted) => self.publish(wanted, &mut published).await,
                None => Ok(()),
            };
            failing_since = outcome.is_err().then(|| failing_since.unwrap_or(began));
            if failing_since.is_none_or(|since| since.elapsed() > PATIENCE) {
                self.recorder.note(TOPIC, outcome);
            }
            tokio::time::sleep(PAUSE.max(time_to_build * 3)).await;
            tokio::select! {
                () = changed(&mut pods) => {}
                () = changed(&mut nodes) => {}
                () = changed(&mut published) => {}
                () = tokio::time::sleep(RETRY), if failing_since.is_some() => {}
            }
        }
    }

    async fn publish(&self, wanted: Index, published: &mut Receiver<Option<BTreeMap<String, String>>>) -> Result<()> {
        let outdated: Vec<String> = {
            let published = published.borrow_and_update();
            let Some(published) = published.as_ref() else { return Ok(()) };
            let gone = published.keys().filter(|node| !wanted.texts.contains_key(*node));
            let differing = wanted.texts.iter().filter(|(node, text)| published.get(*node) != Some(text));
            gone.chain(differing.map(|(node, _)| node)).cloned().collect()
        };
        let write = async |node: &String| {
            let written = match wanted.texts.get(node) {
                Some(text) => self.api.apply(&pod_index::manifest(node, text)).await.map(drop),
                None => self.api.delete(&pod_index::of_node(node)).await.map(drop),
            };
            written.with_context(|| format!("cannot publish the pods of {node}"))
        };
        let outcomes: Vec<Result<()>> =
            stream::iter(&outdated).map(write).buffer_unordered(WRITES_AT_ONCE).collect().await;
        outcomes.into_iter().collect::<Result<()>>()?;
        ensure!(
            wanted.overfull.is_empty(),
            "the labels of the pods on {} exceed 1 MB, so other nodes' policies do not allow the pods with the most. \
             Remove some labels",
            barque_core::list(&wanted.overfull)
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[tokio::test(start_paused = true)]
    async fn without_a_policy_no_pod_is_read_and_the_index_is_deleted() {
        let fixture = Fixture::new(1);
        let (api, requests) = fixture.api(|request| {
            let items = if request.contains("/configmaps") { json!([{"metadata": {"name": "w1"}}]) } else { json!([]) };
            (!request.contains("watch=true"))
                .then(|| (200, json!({"metadata": {"resourceVersion": "1"}, "items": items})))
        });
        let host = Host { address: "10.0.0.1".parse().unwrap(), ..fixture.host().clone() };
        let controller = PodIndexController {
            host: &host,
            api: &api,
            recorder: &fixture.recorder,
            etcd: constant(fixture.live(|snapshot| snapshot.state.masters[0].host = host.clone())),
            nodes: constant(Some(BTreeMap::new())),
        };
        while_running(controller.run(), pass(10)).await;
        assert_eq!(requests.count("DELETE /api/v1/namespaces/barque-network-policy/configmaps/w1"), 1);
        assert_eq!(requests.count("/pods"), 0);
    }
}
