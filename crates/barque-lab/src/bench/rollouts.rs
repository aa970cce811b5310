//! An upgrade and two rotations, against the time that their restarts take with nothing between them.

mod floor;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::ensure;
use serde_json::json;

use super::cluster::SETTLING;
use super::hosts::ready_host;
use super::readings::{Readings, seconds};
use super::start::INIT;
use crate::client::Client;
use crate::host::Host;
use crate::lab::Lab;
use crate::wait::until;

const REPLICA_SETS: &str = "/apis/apps/v1/namespaces/default/replicasets";
const BETWEEN_PODS: Duration = Duration::from_secs(2);
const MOST_PODS: usize = 200;
const ROLLOUTS: [(&str, &str); 3] = [
    ("upgrade", "barque upgrade 1.34.3 --yes"),
    ("rotate service-account-key", "barque rotate service-account-key --yes"),
    ("rotate ca", "barque rotate ca --yes"),
];

/// How often each component has been started so far.
fn starts(nodes: &[&Host<'_>], admin: &Client) -> BTreeMap<&'static str, usize> {
    let logs: String = nodes.iter().map(|node| node.read("/var/lib/barque/logs/agent.log")).collect();
    let of_agents = floor::COMPONENTS.map(|(name, _)| (name, logs.matches(&format!("started {name},")).count()));
    // CoreDNS has the only pods in this namespace.
    let scheduled = admin.get("/api/v1/namespaces/kube-system/events?fieldSelector=reason%3DScheduled").unwrap();
    of_agents.into_iter().chain([(floor::DNS_POD, scheduled["items"].as_array().unwrap().len())]).collect()
}

/// Creates a ReplicaSet, which needs the controller-manager, the scheduler and a kubelet, and times its pod's start.
fn start_a_pod(admin: &Client, name: &str) -> f64 {
    let labels = json!({"probe": name});
    let container = json!({"name": "pause", "image": "registry.k8s.io/pause:3.10.1"});
    // With a token, the rotation would count it among the pods to restart.
    let pod = json!({"containers": [container], "automountServiceAccountToken": false});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let taken = seconds(|| {
        until("the ReplicaSet exists", || {
            let created = admin.post(REPLICA_SETS, &json!({"metadata": {"name": name}, "spec": spec}));
            created.or_else(|_| admin.get(&format!("{REPLICA_SETS}/{name}")))
        });
        until("its pod runs", || {
            let pods = admin.get(&format!("/api/v1/namespaces/default/pods?labelSelector=probe%3D{name}"))?;
            ensure!(pods["items"][0]["status"]["phase"] == "Running", "{pods}");
            Ok(())
        });
    });
    // A ReplicaSet that stays does no harm.
    let _ = admin.delete(&format!("{REPLICA_SETS}/{name}"));
    taken
}

/// Runs `work` while pods are started one after another. Returns its time, and that of the slowest pod.
fn with_new_pods(admin: &Client, prefix: &str, work: impl FnOnce()) -> (f64, f64) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let slowest = scope.spawn(|| {
            let start = |number: usize| {
                std::thread::sleep(BETWEEN_PODS);
                start_a_pod(admin, &format!("{prefix}-{number}"))
            };
            (0..MOST_PODS).take_while(|_| !is_done.load(Ordering::Relaxed)).map(start).fold(0.0, f64::max)
        });
        let taken = seconds(work);
        is_done.store(true, Ordering::Relaxed);
        (taken, slowest.join().unwrap())
    })
}

pub(super) fn measure(readings: &mut Readings) {
    let lab = Lab::alone();
    let hosts = [("m1", 1), ("m2", 2), ("m3", 3), ("w1", 11)].map(|(name, number)| ready_host(&lab, name, number));
    let nodes @ [m1, m2, m3, w1] = hosts.each_ref();
    m1.sh(&format!("{INIT} --kubernetes-version 1.33.4")).ok();
    for (node, flag) in [(m2, "--control-plane"), (m3, "--control-plane"), (w1, "--print-join-command")] {
        node.sh(&format!("env -u BARQUE_IMAGES_DIR {}", m1.sh(&format!("barque token create {flag}")).ok())).ok();
    }
    let token = m1.sh("barque user add bench --group system:masters").ok();
    let admin = Client::unverified(w1, "127.0.0.1:6445", &token);

    let mut restarts = Vec::new();
    for (name, command) in ROLLOUTS {
        std::thread::sleep(SETTLING);
        let before = starts(&nodes, &admin);
        let roll_out = || drop(m1.sh(command).ok());
        // An upgrade drains the only worker, so pods have to wait.
        let taken = if let Some(key) = name.strip_prefix("rotate ") {
            let (taken, slowest) = with_new_pods(&admin, key, roll_out);
            readings.note(&format!("`{name}`: the slowest new pod (s)"), "barque", slowest);
            taken
        } else {
            seconds(roll_out)
        };
        readings.note(&format!("`{name}` (s)"), "barque", taken);
        let counts =
            starts(&nodes, &admin).into_iter().map(|(component, count)| (component, count - before[component]));
        restarts.push((name, counts.filter(|(_, count)| *count > 0).collect::<Vec<_>>()));
    }

    std::thread::sleep(SETTLING);
    let costs = floor::restart_each(m2);
    for (component, cost) in &costs {
        readings.note("A bare restart (s)", *component, *cost);
    }
    for (name, counts) in restarts {
        let floor = counts.iter().map(|(component, count)| costs[component] * *count as f64).sum();
        readings.note(&format!("`{name}` (s)"), "the floor", floor);
        for (component, count) in counts {
            readings.note(&format!("`{name}`: restarts"), component, count as f64);
        }
    }
}
