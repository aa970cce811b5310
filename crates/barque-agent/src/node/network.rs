//! Wires up the loops that keep a node's network as it should be, whatever else changes the host.

mod host_ports;
mod kernel;
mod registration;
mod router;
mod rules;

use barque_cluster::api::{Api, WatchCache};
use barque_core::node::layout::Layout;
use barque_core::node::{KubeletHost, NodeRecord};
use barque_host::files;
use barque_plan::objects::nodes;
use barque_plan::pod_network::cni::ConnectedPod;
use barque_plan::render::files::File;
use tokio::sync::watch::{Receiver, Sender};

use self::registration::Registration;
use self::router::Router;
use self::rules::RuleKeeper;
use crate::api_session;
use crate::outputs::{NodeConfig, NodeProcesses};
use crate::recorder::Recorder;

pub(super) struct PodNetwork<'a> {
    pub layout: &'a Layout,
    pub node: &'a NodeRecord,
    pub kubelet: &'a KubeletHost,
    pub recorder: &'a Recorder,
    pub config: Receiver<NodeConfig>,
    pub processes: Receiver<NodeProcesses>,
    /// The output of the router.
    pub cni_config: Sender<Option<File>>,
    /// The output of the registration loop.
    pub kubelet_restarts: Sender<u32>,
    /// The output of the rule keeper.
    pub kube_proxy_restarts: Sender<u32>,
}

impl PodNetwork<'_> {
    pub async fn run(self) -> ! {
        let Self { layout, node, kubelet, recorder, config, processes, .. } = self;
        // A node may watch itself from the start, and the others only once the control-plane nodes have granted that.
        let own = WatchCache::default();
        let all = WatchCache::default();
        let own_node = nodes::named(&node.host.name).alone();
        let all_nodes = nodes::all();
        let follow = async |api: &Api| {
            tokio::select! {
                never = api.follow(&own_node, nodes::shared_summary, &own) => never,
                never = api.follow(&all_nodes, nodes::shared_summary, &all) => never,
            }
        };
        let watch = api_session::as_kubelet("watching the nodes", &node.host, config.clone(), recorder, follow);
        // In kubeadm's clusters a node may not list the others, and has no need to.
        let may_watch = !config.borrow().settings.is_foreign;
        let pods = || connected_pods(kubelet);
        let router = Router {
            host: &node.host,
            recorder,
            pods: &pods,
            config: config.clone(),
            own: own.subscribe(),
            all: all.subscribe(),
            output: self.cni_config,
        };
        let rules = RuleKeeper {
            layout,
            node,
            recorder,
            pods: &pods,
            config: config.clone(),
            nodes: all.subscribe(),
            processes: processes.clone(),
            output: self.kube_proxy_restarts,
        };
        let registration = Registration {
            node,
            kubelet,
            recorder,
            pods: &pods,
            config,
            own: own.subscribe(),
            processes,
            output: self.kubelet_restarts,
        };
        tokio::select! {
            never = watch, if may_watch => never,
            never = Box::pin(router.run()) => never,
            never = Box::pin(rules.run()) => never,
            never = Box::pin(registration.run()) => never,
        }
    }
}

/// The pods on the bridge. Their records outlive a reboot, and their interfaces do not. A record that cannot be read is
/// reported by the loops that enforce NetworkPolicy.
fn connected_pods(kubelet: &KubeletHost) -> Vec<ConnectedPod> {
    let records =
        files::list(barque_plan::network_policy::cache_directory(kubelet.runtime_socket())).unwrap_or_default();
    let pods = records.iter().filter_map(|path| ConnectedPod::read(&files::read(path).ok()??));
    pods.filter(|pod| std::path::Path::new("/sys/class/net").join(&pod.attachment.interface).exists()).collect()
}
