//! How barque's work grows with the nodes and the Secrets, on one control-plane node.

use std::time::Duration;

use serde_json::{Value, json};

use super::cluster::idle;
use super::readings::{Readings, seconds};
use super::start::{OWN_KUBECONFIG, client};
use crate::client::Client;
use crate::host::Host;
use crate::kubeadm::LAB_KUBELET;
use crate::lab::Lab;
use crate::wait::until;

const AT_ONCE: usize = 8;
/// How many Nodes are watched for the controllers' edits.
const SAMPLED: usize = 200;
const QUIET: Duration = Duration::from_secs(2);
const AUDIT: &str = "apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, verbs: [list]}]
";
/// The nodes are only objects, so no controller may mark them as dead.
const CONFIG: &str = "apiVersion: barque.dev/v1
kind: Cluster
spec:
  network: {pods: 10.128.0.0/11}
  files: {audit: audit.yaml}
  controllerManager: {extraArgs: {node-monitor-grace-period: 10h}}
  apiServer: {extraArgs: {audit-policy-file: {file: audit}, audit-log-path: /tmp/audit.log}}
";
/// The agent's two logins. Its kubelet and kube-proxy share the second, so theirs count too.
const OWN_USERS: [&str; 2] = ["\"username\":\"kubernetes-super-admin\"", "\"username\":\"system:node:m1\""];

pub(super) fn create(
    admin: &Client,
    path: &str,
    numbers: std::ops::Range<usize>,
    object: impl Fn(usize) -> Value + Sync,
) {
    std::thread::scope(|scope| {
        for lane in 0..AT_ONCE {
            let numbers = numbers.clone();
            let object = &object;
            scope.spawn(move || {
                for number in numbers.skip(lane).step_by(AT_ONCE) {
                    admin.post(path, &object(number)).unwrap();
                }
            });
        }
    });
}

/// The object is as large as a busy node's, which lists 50 images.
fn node(number: usize) -> Value {
    let image = |image: usize| {
        let names = [format!("registry.test/app{image}@sha256:{image:064}"), format!("registry.test/app{image}:v1")];
        json!({"names": names, "sizeBytes": 1 << 26})
    };
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": format!("10.78.{}.{}", number / 250, number % 250 + 1)}],
        "conditions": [{"type": "Ready", "status": "True"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        "images": (0..50).map(image).collect::<Vec<_>>(),
        "nodeInfo": {"kubeletVersion": "v1.34.3"},
    });
    let metadata = json!({"name": format!("n{number}"), "labels": {"barque.dev/agent": "true"}});
    json!({"metadata": metadata, "spec": {"unschedulable": true}, "status": status})
}

/// The stock controllers edit each new Node several times, at 20 requests a second.
fn await_quiet(admin: &Client, nodes: usize) {
    let version =
        |number| admin.get(&format!("/api/v1/nodes/n{number}")).unwrap()["metadata"]["resourceVersion"].clone();
    let versions = || (0..nodes).rev().step_by(nodes.div_ceil(SAMPLED)).map(version).collect::<Vec<_>>();
    until("the controllers have done with the new nodes", || {
        let before = versions();
        std::thread::sleep(QUIET);
        anyhow::ensure!(versions() == before, "some still change");
        Ok(())
    });
}

/// Seconds, and peak resident MiB. `doctor` may find faults, and still counts.
fn cost(host: &Host<'_>, command: &str) -> (f64, f64) {
    let timed = format!("/usr/bin/time -q -f '%e %M' -o /tmp/cost barque {command} >/tmp/output || [ -s /tmp/output ]");
    let text = host.sh(&format!("{timed}; cat /tmp/cost")).ok();
    let (seconds, peak) = text.split_once(' ').unwrap();
    (seconds.parse().unwrap(), peak.parse::<f64>().unwrap() / 1024.0)
}

pub(super) fn measure(readings: &mut Readings) {
    let lab = Lab::alone();
    let m1 = &lab.host("m1", 1);
    // The simulated nodes' kubelets refuse connections, where they would otherwise be waited for.
    lab.refuse("10.78.0.0/16");
    m1.write("/root/audit.yaml", AUDIT);
    m1.write("/root/cluster.yaml", format!("{CONFIG}  kubelet: {{{LAB_KUBELET}}}\n"));
    m1.sh("barque init --config /root/cluster.yaml").ok();
    let admin = client(m1, OWN_KUBECONFIG);
    with_nodes(readings, m1, &admin);
    with_secrets(readings, m1, &admin);
}

fn with_nodes(readings: &mut Readings, m1: &Host<'_>, admin: &Client) {
    let is_own = |line: &&str| OWN_USERS.iter().any(|user| line.contains(user));
    let lists = || m1.read("/tmp/audit.log").lines().filter(is_own).count();
    assert!(lists() > 0, "the audit log misses barque's lists");
    for (from, to) in [(0, 10), (10, 100), (100, 1000), (1000, 5000)] {
        create(admin, "/api/v1/nodes", from..to, node);
        until("every node has a route", || {
            m1.sh(&format!("[ $(ip route | grep -c ' via 10\\.1[2-5]') -ge {to} ]")).result()
        });
        await_quiet(admin, to);
        let by = format!("{to:4} nodes");
        let (memory, percent, lists) = idle(m1, lists);
        readings.note("Growth: idle memory (MiB)", &by, memory);
        readings.note("Growth: idle processor (% of a core)", &by, percent);
        readings.note("Growth: lists by the idle agent", &by, lists as f64);
        let status = cost(m1, "status");
        let doctor = cost(m1, "doctor");
        readings.note("Growth: `status` (s)", &by, status.0);
        readings.note("Growth: `status` (MiB)", &by, status.1);
        readings.note("Growth: `doctor` (s)", &by, doctor.0);
        readings.note("Growth: `doctor` (MiB)", by, doctor.1);
    }
}

fn with_secrets(readings: &mut Readings, m1: &Host<'_>, admin: &Client) {
    let secret = |number| json!({"metadata": {"name": format!("s{number}")}, "stringData": {"k": "x".repeat(1000)}});
    for (from, to) in [(0, 1000), (1000, 10_000)] {
        create(admin, "/api/v1/namespaces/default/secrets", from..to, secret);
        let by = format!("{to:5} Secrets");
        let rotation = seconds(|| m1.sh("barque rotate encryption-key").ok());
        readings.note("Growth: `rotate encryption-key` (s)", &by, rotation);
        readings.note("Growth: `backup create` (MiB)", by, cost(m1, "backup create").1);
    }
}
