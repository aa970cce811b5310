//! Releases the Lease of this node's controller-manager once that has exited, so that another leads at once.

use anyhow::Result;
use barque_cluster::api::Api;
use barque_core::component::Component;
use barque_core::node::Host;
use barque_core::node::layout::Layout;
use barque_host::facts;
use barque_host::process::Process;
use barque_plan::components::leader_election::{self, OwnControllerManager};
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::watch::Receiver;

use crate::channel::until;
use crate::outputs::ControlPlane;

/// Its output is the Lease.
pub(super) struct LeaseReleaser<'a> {
    pub layout: &'a Layout,
    pub host: &'a Host,
    pub api: &'a Api,
    pub control_plane: Receiver<ControlPlane>,
}

impl LeaseReleaser<'_> {
    pub async fn run(mut self) -> ! {
        let pid = |seen: &ControlPlane| seen.processes.pid(Component::CONTROLLER_MANAGER);
        loop {
            let before = pid(&self.control_plane.borrow_and_update());
            if let Err(error) = self.release().await {
                tracing::info!("the controller-manager's Lease is left to expire: {error}");
            }
            until(&mut self.control_plane, |seen| pid(seen) != before).await;
        }
    }

    async fn release(&self) -> Result<()> {
        let Some(lease) = self.api.get(&leader_election::controller_manager_lease()).await? else { return Ok(()) };
        // The process is looked up after the Lease was read, so none that renewed it is overlooked.
        let process = Process::find(self.layout.root(), Component::CONTROLLER_MANAGER.name());
        let now = Timestamp::now();
        let started = now.checked_sub(process.map(|process| process.age()).unwrap_or_default())?;
        let own = OwnControllerManager { host: self.host, hostname: &facts::hostname(), started };
        if leader_election::is_abandoned(&lease, &own, self.control_plane.borrow().state(), now) {
            self.api.update(&lease, json!({"spec": {"holderIdentity": ""}})).await?;
            tracing::info!("released the Lease of the controller-manager that has exited");
        }
        Ok(())
    }
}
