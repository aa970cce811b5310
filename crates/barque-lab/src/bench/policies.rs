//! What NetworkPolicy costs: the delay of a change, throughput, and the agents' memory.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::cluster::idle;
use super::growth::create;
use super::readings::Readings;
use super::start::{OWN_KUBECONFIG, client};
use crate::client::Client;
use crate::host::Host;
use crate::kubeadm::LAB_KUBELET;
use crate::lab::Lab;
use crate::pod_network::{PodNetwork, Transport};
use crate::wait::until;

const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";
const SAVED_RULES: &str = "/run/barque/network-policy.nft";
const MANY_POLICIES: usize = 1000;
const PODS: usize = 10_000;
const PODS_PER_NODE: usize = 100;
const TURN: Duration = Duration::from_secs(1);
const TURNS: usize = 5;
/// The further nodes and their pods are only objects, so no controller may act on their silence.
const CONFIG: &str = "apiVersion: barque.dev/v1
kind: Cluster
spec:
  controllerManager: {extraArgs: {node-monitor-grace-period: 10h}}
";

fn pod(name: &str, node: &str, labels: Value) -> Value {
    let container =
        json!({"name": "main", "image": "docker.io/library/busybox:1.37", "command": ["busybox", "sleep", "1d"]});
    json!({"metadata": {"name": name, "labels": labels}, "spec": {"nodeName": node, "containers": [container]}})
}

/// Each selects the server, and allows one application on one port.
fn policy(number: usize) -> Value {
    let from = json!([{"podSelector": {"matchLabels": {"app": format!("app-{number}")}}}]);
    let rule = json!({"from": from, "ports": [{"port": 1000 + number}]});
    let spec = json!({"podSelector": {"matchLabels": {"app": "server"}}, "ingress": [rule]});
    json!({"metadata": {"name": format!("p{number}")}, "spec": spec})
}

struct Pair<'a> {
    admin: &'a Client,
    sender: PodNetwork,
    server: PodNetwork,
}

impl Pair<'_> {
    fn is_open(&self) -> bool {
        self.sender.reaches(&[(Transport::Tcp, (self.server.addresses[0], 80).into())], Duration::from_millis(10))[0]
    }

    /// One probe may be late on a busy machine.
    fn await_closed(&self) {
        until("the server is isolated", || {
            ensure!((0..30).all(|_| !self.is_open()));
            Ok(())
        });
    }

    /// Opens the isolated server to the sender, and returns the seconds from the request until a connection works.
    fn open(&self) -> f64 {
        let rule = json!({"from": [{"podSelector": {"matchLabels": {"app": "sender"}}}]});
        let spec = json!({"podSelector": {"matchLabels": {"app": "server"}}, "ingress": [rule]});
        let began = Instant::now();
        self.admin.post(POLICIES, &json!({"metadata": {"name": "zz-open"}, "spec": spec})).unwrap();
        while !self.is_open() {
            assert!(began.elapsed() < Duration::from_secs(120), "the policy has no effect");
        }
        began.elapsed().as_secs_f64()
    }

    fn note_delays(&self, readings: &mut Readings, by: &str) {
        for _ in 0..TURNS {
            self.await_closed();
            readings.note("Policies: a change is in force after (s)", by, self.open());
            self.admin.delete(&format!("{POLICIES}/zz-open")).unwrap();
        }
    }

    fn note_throughput(&self, readings: &mut Readings, by: &str) {
        for _ in 0..TURNS {
            readings.note(
                "Policies: throughput between pods (MiB/s)",
                by,
                self.sender.throughput_to(&self.server, TURN),
            );
        }
    }
}

pub(super) fn measure(readings: &mut Readings) {
    let lab = Lab::alone();
    let [m1, w1] = &[("m1", 1), ("w1", 11)].map(|(name, number)| lab.host(name, number));
    m1.write("/root/cluster.yaml", format!("{CONFIG}  kubelet: {{{LAB_KUBELET}}}\n"));
    let founded = m1.sh("barque init --config /root/cluster.yaml -o json").json();
    w1.sh(founded["workerJoin"]["joinCommand"].as_str().unwrap()).ok();
    let admin = &client(m1, OWN_KUBECONFIG);
    let [sender, mut server] = ["sender", "server"].map(|name| {
        until("the pod is accepted", || {
            admin.post("/api/v1/namespaces/default/pods", &pod(name, "w1", json!({"app": name})))
        });
        until("it has a network", || PodNetwork::find(w1, "default", name).context("it has none"))
    });
    server.serve(80);
    let pair = Pair { admin, sender, server };

    create(admin, POLICIES, 0..1, policy);
    pair.note_delays(readings, "1 policy");
    create(admin, POLICIES, 1..MANY_POLICIES, policy);
    pair.note_delays(readings, "1,000 policies");
    pair.await_closed();
    let closed = w1.read(SAVED_RULES);
    pair.open();
    until("the agent has saved the rules that are in force", || {
        ensure!(w1.read(SAVED_RULES) != closed);
        Ok(())
    });
    // The two take turns, so that a drift in the machine's speed falls on both. Without a policy there are no tables.
    w1.sh("kill -STOP $(pgrep -f '^[^ ]*barque agent')").ok();
    for _ in 0..2 {
        pair.note_throughput(readings, "barque");
        w1.sh("nft 'delete table inet barque-policy; delete table bridge barque-policy'").ok();
        pair.note_throughput(readings, "no policy");
        w1.sh(&format!("nft --file {SAVED_RULES}")).ok();
    }
    w1.sh("kill -CONT $(pgrep -f '^[^ ]*barque agent')").ok();
    admin.delete(&format!("{POLICIES}/zz-open")).unwrap();

    add_pods(m1, admin);
    for (host, by) in [(m1, "the control-plane node"), (w1, "the worker")] {
        let (memory, percent, _) = idle(host, || 0);
        readings.note("Policies: idle agent and balancer with 10,000 pods (MiB)", by, memory);
        readings.note("Policies: the same (% of a core)", by, percent);
    }
    pair.note_delays(readings, "1,000 policies and 10,000 pods");
}

/// Each pod has a label of its own, as a StatefulSet's do, so that no two share a line of the index.
fn add_pods(m1: &Host<'_>, admin: &Client) {
    let nodes = PODS / PODS_PER_NODE;
    let range_of = |node: usize| format!("10.244.{}", 100 + node);
    let node = |number: usize| {
        let range = format!("{}.0/24", range_of(number));
        json!({"metadata": {"name": format!("n{number}")}, "spec": {"podCIDRs": [range]}})
    };
    create(admin, "/api/v1/nodes", 0..nodes, node);
    std::thread::scope(|scope| {
        for lane in 0..4 {
            scope.spawn(move || {
                for number in (lane..PODS).step_by(4) {
                    let name = format!("pod-{number}");
                    let app = format!("app-{}", number % MANY_POLICIES);
                    let labels = json!({"app": app, "controller-revision-hash": "5d8f7c9b64", "pod-name": name});
                    let path = "/api/v1/namespaces/default/pods";
                    admin.post(path, &pod(&name, &format!("n{}", number % nodes), labels)).unwrap();
                    let address = format!("{}.{}", range_of(number % nodes), 2 + number / nodes);
                    let status = json!({"status": {"podIP": address, "podIPs": [{"ip": address}]}});
                    admin.patch(&format!("{path}/{name}/status"), &status).unwrap();
                }
            });
        }
    });
    let indexed =
        "barque kubectl -n barque-network-policy get configmaps -o json | jq -r '.items[].data[]' | grep -c pod-name";
    until("every pod is in the index", || m1.sh(&format!("[ $({indexed}) = {PODS} ]")).result());
}
