//! Makes the kubelet register again when its Node is deleted, which it otherwise does only when it starts.

use std::time::Duration;

use anyhow::{Result, ensure};
use barque_cluster::cri::Runtime;
use barque_core::component::Component;
use barque_core::node::{KubeletHost, NodeRecord};
use barque_core::state::report::RepairKind;
use barque_node::duplicate;
use barque_plan::objects::nodes::{NodeSummary, Nodes};
use barque_plan::pod_network::cni::ConnectedPod;
use tokio::sync::watch::{Receiver, Sender};

use crate::channel::changed;
use crate::outputs::{NodeConfig, NodeProcesses};
use crate::recorder::Recorder;

const RECHECK: Duration = Duration::from_secs(10);

pub(super) struct Registration<'a> {
    pub node: &'a NodeRecord,
    pub kubelet: &'a KubeletHost,
    pub recorder: &'a Recorder,
    pub pods: &'a dyn Fn() -> Vec<ConnectedPod>,
    pub config: Receiver<NodeConfig>,
    pub own: Receiver<Option<Nodes>>,
    pub processes: Receiver<NodeProcesses>,
    /// How often the kubelet has had to be restarted.
    pub output: Sender<u32>,
}

impl Registration<'_> {
    pub async fn run(mut self) -> ! {
        // A kubelet that was running before this agent may have lost its Node meanwhile.
        let mut adopted_kubelet = self.processes.borrow().processes.pid(Component::KUBELET);
        let mut was_registered = false;
        loop {
            let listed = self.own.borrow_and_update().clone();
            match listed.map(|listed| listed.into_values().next()) {
                Some(Some(own)) => {
                    was_registered = true;
                    self.recorder.note("the node's identity", self.check_is_alone(&own).await);
                    self.recorder.note("pods' addresses", self.stop_misplaced_pods(&own).await);
                }
                Some(None) if std::mem::take(&mut was_registered) | adopted_kubelet.take().is_some() => {
                    self.restart_kubelet()
                }
                Some(None) | None => {}
            }
            tokio::select! {
                () = changed(&mut self.own) => {}
                () = tokio::time::sleep(RECHECK) => {}
            }
        }
    }

    /// In format 1, deleting the Node is how a node is removed. Later formats refuse a removed node by name.
    fn restart_kubelet(&self) {
        let config = self.config.borrow();
        if config.is_member && config.settings.cluster_id.is_some() {
            let summary = "this node's Node object was deleted, so the kubelet was restarted to register it again";
            self.recorder.repaired(RepairKind::Process, summary.into(), None);
            self.output.send_modify(|count| *count += 1);
        }
    }

    /// A copy of this host's disk that booted while this host was off has taken the node over.
    async fn check_is_alone(&self, own: &NodeSummary) -> Result<()> {
        for &address in own.addresses.iter().take(1) {
            ensure!(
                !duplicate::answers_at(address, self.node).await,
                "the hosts at {} and {address} both act as this node, so one is a copy of the other. Run `barque \
                 reset` on the copy",
                self.node.host.address
            );
        }
        Ok(())
    }

    /// A Node that is registered again gets another range. The kubelet starts these pods afresh, within that.
    async fn stop_misplaced_pods(&self, own: &NodeSummary) -> Result<()> {
        for pod in (self.pods)().into_iter().filter(|pod| pod.is_outside(&own.pod_ranges)) {
            Runtime::at(self.kubelet.runtime_socket()).stop_sandbox(pod.sandbox).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[tokio::test(start_paused = true)]
    async fn the_kubelet_is_restarted_once_for_a_deleted_node_and_never_for_a_new_one() {
        let fixture = Fixture::new(1);
        let (own_out, own) = channel(Some(Nodes::new()));
        let (output, restarts) = channel(0);
        let registration = Registration {
            node: &fixture.local.node,
            kubelet: &KubeletHost::default(),
            recorder: &fixture.recorder,
            pods: &Vec::new,
            config: constant(fixture.node_config()),
            own,
            processes: constant(NodeProcesses::default()),
            output,
        };
        let node = NodeSummary::read(&serde_json::from_value(serde_json::json!({"metadata": {"name": "m1"}})).unwrap());
        let script = async {
            for (listed, expected) in [(None, 0), (node, 0), (None, 1)] {
                own_out.send_replace(Some(listed.into_iter().map(|node| (node.name.clone(), node.into())).collect()));
                pass(60).await;
                assert_eq!(*restarts.borrow(), expected);
            }
        };
        while_running(registration.run(), script).await;
    }
}
