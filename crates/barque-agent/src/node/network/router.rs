//! Keeps the bridge, the tunnel and the routes to the other nodes' pods, and says when this node's own can start.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use barque_core::node::Host;
use barque_core::node::layout::system;
use barque_core::state::report::RepairKind;
use barque_host::{files, netlink};
use barque_plan::objects::nodes::Nodes;
use barque_plan::pod_network::cni::{self, ConnectedPod};
use barque_plan::pod_network::routes;
use barque_plan::render::files::File;
use tokio::sync::watch::{Receiver, Sender};

use crate::channel::{changed, publish, until};
use crate::outputs::NodeConfig;
use crate::recorder::Recorder;

/// How soon a link or a route that somebody removed is put back.
const RECHECK: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub(super) struct Router<'a> {
    pub host: &'a Host,
    pub recorder: &'a Recorder,
    pub pods: &'a dyn Fn() -> Vec<ConnectedPod>,
    pub config: Receiver<NodeConfig>,
    pub own: Receiver<Option<Nodes>>,
    pub all: Receiver<Option<Nodes>>,
    /// The CNI configuration, once this node has a range for its pods.
    pub output: Sender<Option<File>>,
}

impl Router<'_> {
    pub async fn run(mut self) -> ! {
        let mut has_failed = false;
        loop {
            let network = self.config.borrow_and_update().settings.network.clone();
            let outcome = self.reconcile().await;
            // A change can collide with a pod that is just being removed, so one failure is not reported.
            let had_failed = std::mem::replace(&mut has_failed, outcome.is_err());
            if had_failed || !has_failed {
                self.recorder.note("pod network", outcome);
            }
            tokio::select! {
                () = tokio::time::sleep(if has_failed { RETRY } else { RECHECK }) => {}
                () = changed(&mut self.own) => {}
                () = changed(&mut self.all) => {}
                () = until(&mut self.config, |config| config.settings.network != network) => {}
            }
        }
    }

    async fn reconcile(&self) -> Result<()> {
        let Some(own) = self.own.borrow().iter().flat_map(|found| found.values()).next().cloned() else {
            return Ok(());
        };
        let mut own = Arc::unwrap_or_clone(own);
        // The Node lags behind a change of address.
        if let Some(first) = own.addresses.first_mut().filter(|first| first.is_ipv4() == self.host.address.is_ipv4()) {
            *first = self.host.address;
        }
        // Pods are listed first, since each of them is on the bridge by the time that it has a record.
        let pods = (self.pods)();
        let links = netlink::observe().await.context("cannot list this host's interfaces and routes")?;
        let settings = self.config.borrow().settings.clone();
        let file = cni::config(&settings, &own.pod_ranges, routes::pod_mtu(&links, self.host.address));
        if let Some(directory) = Path::new(system::CNI_CONFIG).parent().filter(|_| file.is_some()) {
            files::create_shared_dir(directory)?;
        }
        publish(&self.output, file);

        let of_bridge = routes::bridge_changes(&own, &pods, &links);
        let plan =
            |nodes: &Nodes| routes::route_changes(&settings.network, &own, nodes.values().map(AsRef::as_ref), &links);
        let of_routes = self.all.borrow().as_ref().map(plan).unwrap_or_default();
        let is_repair = !of_bridge.is_empty();
        let changes = [of_bridge, of_routes].concat();
        if !changes.is_empty() {
            netlink::apply(&changes).await?;
        }
        if is_repair {
            self.recorder.repaired(RepairKind::Record, "the pods' bridge was changed, and was put back".into(), None);
        }
        Ok(())
    }
}
