//! The loops that connect the state in etcd with what users see through the Kubernetes API.
//!
//! Every control-plane node runs them against its own API server. Their writes are conditional and follow from a fresh
//! snapshot, so they need no leader election, and the loss of a control-plane node interrupts none of them.

mod abandoned_lease;
mod addons;
mod cluster_info;
mod cluster_resource;
mod coredns;
mod history;
mod join_secrets;
mod manifests;
mod node_config;
mod node_groups;
mod nodes;
mod pod_index;
mod rollout;
mod sync;

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use abandoned_lease::LeaseReleaser;
use anyhow::Result;
use barque_artifacts::ProgramResolver;
use barque_cluster::api::{Api, Login};
use barque_core::api::{Collection, ObjectRef};
use barque_core::component::Component;
use barque_core::node::layout::Layout;
use barque_core::node::{NodeRecord, loopback};
use barque_core::state::rollout::RolloutDetails;
use barque_plan::objects;
use barque_plan::objects::csr::Request;
use barque_plan::render::certificates::SUPER_ADMIN;
use manifests::ManifestController;
use pod_index::PodIndexController;
use rollout::RolloutController;
use sync::{Caches, SyncController};
use tokio::sync::watch::{Receiver, Sender};

use crate::api_session;
use crate::channel::until;
use crate::host::events::EventPublisher;
use crate::outputs::{ControlPlane, EtcdWatch, Keys};
use crate::recorder::Recorder;

const TOPIC: &str = "Kubernetes objects";
const RETRY: Duration = Duration::from_secs(20);

/// Runs the controllers while this control-plane node's API server is up, and starts them afresh with each new
/// credential.
pub(crate) struct Controllers<'a> {
    pub layout: &'a Layout,
    pub node: &'a NodeRecord,
    pub program_resolver: &'a ProgramResolver,
    pub recorder: &'a Recorder,
    pub control_plane: Receiver<ControlPlane>,
    pub etcd: Receiver<EtcdWatch>,
    /// The output of the sync controller.
    pub rejection: Sender<Option<String>>,
    /// The output of the rollout controller.
    pub rollout: Sender<Option<RolloutDetails>>,
}

impl Controllers<'_> {
    pub async fn run(self) -> ! {
        let mut control_plane = self.control_plane.clone();
        loop {
            until(&mut control_plane, |seen| seen.processes.is_ready(Component::API_SERVER)).await;
            let keys = Rc::clone(&control_plane.borrow().keys);
            let must_end = |seen: &ControlPlane| {
                seen.processes.pid(Component::API_SERVER).is_none()
                    || seen.keys.identity != keys.identity
                    || seen.keys.leaves[SUPER_ADMIN] != keys.leaves[SUPER_ADMIN]
            };
            tokio::select! {
                Err(error) = Box::pin(self.session(&keys)) => {
                    self.recorder.note(TOPIC, Err(error));
                    tokio::time::sleep(RETRY).await;
                }
                () = until(&mut control_plane, must_end) => self.recorder.note(TOPIC, Ok(())),
            }
        }
    }

    async fn session(&self, keys: &Keys) -> Result<Infallible> {
        let Self { layout, node, program_resolver, recorder, .. } = *self;
        let login = Login::Certificate(&keys.leaves[SUPER_ADMIN]);
        let api = &Api::direct(&loopback(node.host.ports.api).into(), &keys.identity.cluster_ca.trusted, &login)?
            .patient()?;
        let caches = &Caches::default();
        let sync = SyncController {
            topic: TOPIC,
            layout,
            node,
            keys,
            api,
            caches,
            recorder,
            etcd: self.etcd.clone(),
            output: &self.rejection,
        };
        let rollout = RolloutController {
            layout,
            node,
            keys,
            program_resolver,
            api,
            etcd: self.etcd.clone(),
            nodes: caches.nodes.subscribe(),
            output: &self.rollout,
        };
        let manifests = ManifestController {
            host: &node.host,
            api,
            recorder,
            control_plane: self.control_plane.clone(),
            etcd: self.etcd.clone(),
        };
        let pod_index = PodIndexController {
            host: &node.host,
            api,
            recorder,
            etcd: self.etcd.clone(),
            nodes: caches.nodes.subscribe(),
        };
        let lease = LeaseReleaser { layout, host: &node.host, api, control_plane: self.control_plane.clone() };
        let events = EventPublisher { node_name: &node.host.name, recorded: recorder.subscribe() };
        tokio::select! {
            never = Box::pin(fill(caches, api)) => never,
            never = events.run(api) => never,
            never = Box::pin(lease.run()) => never,
            never = manifests.run() => never,
            never = Box::pin(pod_index.run()) => never,
            never = api_session::report_watches("watching the cluster", api, recorder) => never,
            never = Box::pin(rollout.run()) => never,
            never = sync.run() => never,
        }
    }
}

/// Keeps the caches up to date, and signals a change to any other object that the sync controller acts on.
async fn fill(caches: &Caches, api: &Api) -> ! {
    let wake = || caches.other_objects.notify_one();
    let clusters = objects::cluster_resource::all();
    let tickets = objects::tokens::all_tickets();
    let config_maps = [
        objects::tokens::cluster_info(),
        ObjectRef::in_system("kube-dns"),
        ObjectRef::in_system(objects::node_settings::CONFIG_MAP),
    ]
    .map(|map| map.alone());
    let config_map_watches = config_maps.iter().map(|map| Box::pin(api.watch(map, wake)));
    let nodes = objects::nodes::all();
    let requests = Collection::all();
    let definition = objects::cluster_resource::definition_object().alone();
    let is_intact = |found: &_| Some(objects::cluster_resource::is_intact(found));
    tokio::select! {
        never = api.watch(&clusters, || caches.cluster_resource.notify_one()) => never,
        never = api.watch(&tickets, wake) => never,
        (never, ..) = futures_util::future::select_all(config_map_watches) => never,
        never = api.follow(&nodes, objects::nodes::shared_summary, &caches.nodes) => never,
        never = api.follow(&requests, Request::read, &caches.requests) => never,
        never = api.follow(&definition, is_intact, &caches.definition) => never,
    }
}
