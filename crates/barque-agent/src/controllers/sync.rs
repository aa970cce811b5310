//! Keeps the Cluster resource, and every other object that barque owns, in step with the state in etcd.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use barque_cluster::api::{Api, WatchCache};
use barque_core::api::Manifest;
use barque_core::component::Component;
use barque_core::node::layout::Layout;
use barque_core::node::{Id, NodeRecord};
use barque_core::pki::certs::Ca;
use barque_core::state::Snapshot;
use barque_plan::addons::foundation;
use barque_plan::objects::csr::Request;
use barque_plan::objects::nodes::{NodeSummary, Nodes};
use barque_plan::rollout::stages;
use tokio::sync::Notify;
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::{Instant, sleep_until};

use super::cluster_resource::{self, ResourceSync};
use super::{addons, cluster_info, coredns, history, join_secrets, node_config, node_groups, nodes};
use crate::channel::changed;
use crate::outputs::{EtcdWatch, Keys, LiveState};
use crate::recorder::Recorder;

/// Conflicts and start-up errors pass sooner than this, so they are not reported.
const PATIENCE: Duration = Duration::from_secs(20);
/// How soon an object of barque's that somebody deleted or changed is put back.
const AUDIT_EVERY: Duration = Duration::from_secs(20);
/// The rollout leader keeps the Cluster resource current. The others look this much later, in case it could not.
const BACKSTOP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Caches {
    pub nodes: WatchCache<Arc<NodeSummary>>,
    pub requests: WatchCache<Request>,
    /// Whether the Cluster resource's definition is intact.
    pub definition: WatchCache<bool>,
    pub other_objects: Notify,
    pub cluster_resource: Notify,
}

/// What a pass looks at. In a large cluster some node always has news, and the rest does not depend on that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Nodes,
    /// The nodes and the Cluster resource, whose status changes with every report.
    Status,
    Everything,
    /// Everything, and whether what was applied is still there.
    Audit,
}

pub(super) struct SyncController<'a> {
    pub topic: &'static str,
    pub layout: &'a Layout,
    pub node: &'a NodeRecord,
    pub keys: &'a Keys,
    pub api: &'a Api,
    pub caches: &'a Caches,
    pub recorder: &'a Recorder,
    pub etcd: Receiver<EtcdWatch>,
    /// Why the Cluster resource is rejected, while it is.
    pub output: &'a Sender<Option<String>>,
}

/// What one pass leaves for the next.
#[derive(Default)]
struct Memory {
    applied: Vec<Manifest>,
    rejected: Option<cluster_resource::Rejected>,
    announced_change: u64,
}

impl SyncController<'_> {
    pub async fn run(self) -> ! {
        let mut etcd = self.etcd.clone();
        let mut nodes = self.caches.nodes.subscribe();
        let mut requests = self.caches.requests.subscribe();
        let mut definition = self.caches.definition.subscribe();
        let mut audit = tokio::time::interval_at(Instant::now() + AUDIT_EVERY, AUDIT_EVERY);
        audit.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut memory = Memory::default();
        let mut failing_since: Option<Instant> = None;
        let mut scope = Scope::Everything;
        let mut backstop: Option<Instant> = None;
        loop {
            let inputs = self.inputs();
            backstop.take_if(|_| scope >= Scope::Status);
            let outcome = Box::pin(self.pass(scope, &mut memory)).await;
            // Only a pass as wide as the one that failed can clear the failure.
            let least_scope = if outcome.is_err() { scope.max(Scope::Everything) } else { Scope::Nodes };
            failing_since = outcome.is_err().then(|| failing_since.unwrap_or_else(Instant::now));
            if failing_since.is_none_or(|since| since.elapsed() > PATIENCE) {
                self.recorder.note(self.topic, outcome);
            }
            let after_failure = failing_since
                .map(|since| (since.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(5)));
            let retry =
                after_failure.or(memory.rejected.map(|rejected| rejected.time_left().max(Duration::from_secs(1))));
            let asked = loop {
                let asked = tokio::select! {
                    () = self.next_audit(&mut audit) => Scope::Audit,
                    () = self.caches.other_objects.notified() => Scope::Everything,
                    () = changed(&mut definition) => Scope::Everything,
                    () = tokio::time::sleep(retry.unwrap_or_default()), if retry.is_some() => Scope::Everything,
                    () = changed(&mut etcd) => Scope::Status,
                    () = self.caches.cluster_resource.notified() => Scope::Status,
                    () = sleep_until(backstop.unwrap_or_else(Instant::now)), if backstop.is_some() => Scope::Status,
                    () = changed(&mut nodes) => Scope::Nodes,
                    () = changed(&mut requests) => Scope::Nodes,
                };
                if asked != Scope::Status {
                    break asked;
                }
                if self.inputs() != inputs {
                    break Scope::Everything;
                }
                let is_leader = self.etcd.borrow().is_led_by(&self.node.host);
                if is_leader || retry.is_some() || Instant::now() >= *backstop.get_or_insert(Instant::now() + BACKSTOP)
                {
                    break Scope::Status;
                }
            };
            scope = asked.max(least_scope).max(if retry.is_some() { Scope::Everything } else { Scope::Nodes });
        }
    }

    /// What the other objects depend on: the version of the state, and which API servers are ready.
    fn inputs(&self) -> Option<(i64, Vec<Id>)> {
        let snapshot = self.etcd.borrow().current()?.snapshot;
        let ready = snapshot.reports.into_iter().filter(|(_, report)| report.is_ready(Component::API_SERVER));
        Some((snapshot.state_revision, ready.map(|(id, _)| id).collect()))
    }

    /// One control-plane node is enough for an audit, and the others stay idle.
    async fn next_audit(&self, audit: &mut tokio::time::Interval) {
        loop {
            audit.tick().await;
            if self.etcd.borrow().is_led_by(&self.node.host) {
                return;
            }
        }
    }

    async fn pass(&self, scope: Scope, memory: &mut Memory) -> Result<()> {
        let Some(live) = self.etcd.borrow().current() else { return Ok(()) };
        let state = &live.snapshot.state;
        // The reconciler is about to take the new keys in, which starts this controller afresh.
        if barque_pki::identity::digest(&self.keys.identity) != state.identity_digest {
            return Ok(());
        }
        let known_nodes = self.caches.nodes.borrow().clone();
        if scope == Scope::Status && state.accepted.is_some() {
            let (of_nodes, resource) = tokio::join!(
                self.sync_nodes(&live, known_nodes.as_ref()),
                self.sync_resource(&live, known_nodes.as_ref(), memory)
            );

            return of_nodes.and(resource);
        }
        let dns = async {
            coredns::sync(self.api, self.recorder, &self.node.host, state, known_nodes.as_ref()).await.context("DNS")
        };
        let of_nodes = self.sync_nodes(&live, known_nodes.as_ref());
        if scope == Scope::Nodes {
            let (of_nodes, dns) = tokio::join!(of_nodes, dns);
            return of_nodes.and(dns);
        }
        let foundation = async {
            self.sync_foundation(&live, scope, known_nodes.as_ref(), memory).await?;
            dns.await
        };
        let tickets = join_secrets::sync(self.api, state, &self.keys.identity);
        let (foundation, of_nodes, tickets) = tokio::join!(foundation, of_nodes, tickets);
        foundation.and(of_nodes).and(tickets.context("a join ticket"))
    }

    async fn sync_foundation(
        &self,
        live: &LiveState,
        scope: Scope,
        nodes: Option<&Nodes>,
        memory: &mut Memory,
    ) -> Result<()> {
        let addons = self.sync_addons(live, scope, &mut memory.applied).await;
        let settings = node_config::sync(self.api, &live.store, self.node).await.context("the nodes' settings");
        let objects = addons.and(settings);
        // Commands take a new cluster's resource as the sign that everything else is there. Later it must be kept up
        // in spite of a failure, since its status is what tells of that.
        if live.snapshot.state.accepted.is_none() && objects.is_err() {
            return objects;
        }
        let resource = self.sync_resource(live, nodes, memory).await;
        let events = history::raise_events(self.api, &live.snapshot.state, &mut memory.announced_change).await;
        resource.and(objects).and(events.context("the Event of a change"))
    }

    async fn sync_resource(&self, live: &LiveState, nodes: Option<&Nodes>, memory: &mut Memory) -> Result<()> {
        let resource = ResourceSync {
            layout: self.layout,
            node: self.node,
            api: self.api,
            recorder: self.recorder,
            live,
            rejection: self.output,
        };
        let is_definition_damaged = self.caches.definition.borrow().iter().flatten().any(|(_, &is_intact)| !is_intact);
        if is_definition_damaged {
            resource.repair_definition().await.context("the Cluster resource's definition")?;
        }
        resource.sync(nodes, &mut memory.rejected).await.context("the Cluster resource")
    }

    async fn sync_addons(&self, live: &LiveState, scope: Scope, applied: &mut Vec<Manifest>) -> Result<()> {
        let Snapshot { state, reports, .. } = &live.snapshot;
        let identity = &self.keys.identity;
        let server = cluster_info::sync(self.api, &live.store, self.node).await.context("cluster-info")?;
        let mut wanted = foundation::objects(state, &server);
        wanted.extend(identity.digest_key.as_ref().map(foundation::digest_key));
        addons::apply_new(self.api, &wanted, applied).await?;
        if scope == Scope::Audit {
            addons::put_back(self.api, self.recorder, applied).await?;
            let is_calm = state.changes.current.is_none() && reports.values().all(|report| report.is_settled);
            if is_calm && Ca::ALL.iter().any(|&ca| identity.client_cas(ca).is_some()) {
                addons::publish_client_cas(self.api, identity).await?;
            }
        }
        Ok(())
    }

    async fn sync_nodes(&self, live: &LiveState, known: Option<&Nodes>) -> Result<()> {
        let Some(known) = known else { return Ok(()) };
        let api = self.api;
        let requests = self.caches.requests.borrow().clone().unwrap_or_default();
        nodes::decide_requests(api, live, &requests, known).await.context("a kubelet's certificate")?;
        nodes::answer_address_checks(api, known).await.context("a worker's new address")?;
        nodes::forget_former(api, &live.snapshot.state, known).await.context("a former control-plane node's Node")?;
        nodes::delete_removed(api, live, known).await.context("a removed node's Node")?;
        nodes::raise_format(self.node, live, known).await.context("the cluster's format")?;
        nodes::mark_own(api, self.node, &live.snapshot.state, known).await.context("this control-plane node's Node")?;
        if stages::leader(&live.snapshot) == Some(&self.node.host) {
            node_groups::sync(api, live, known).await.context("a node group's labels and taints")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[tokio::test(start_paused = true)]
    async fn an_api_server_that_refuses_is_retried_and_reported_only_once_that_lasts() {
        let fixture = Fixture::new(1);
        let (api, requests) = fixture.api(|_| refusal(500));
        let controller = SyncController {
            topic: "objects",
            layout: &fixture.local.layout,
            node: &fixture.local.node,
            keys: &fixture.control_plane.keys,
            api: &api,
            caches: &Caches::default(),
            recorder: &fixture.recorder,
            etcd: constant(fixture.live(|_| {})),
            output: &Sender::default(),
        };
        let script = async {
            pass(19).await;
            assert!(requests.count("cluster-info") > 5);
            assert_eq!(fixture.problem("objects"), None);
            pass(10).await;
            assert!(fixture.problem("objects").unwrap().contains("500"));
        };
        while_running(controller.run(), script).await;
    }
}
