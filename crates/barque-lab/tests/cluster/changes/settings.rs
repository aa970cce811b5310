//! Reconfiguration.

use barque_lab::{Host, step, until};

use super::cluster::Cluster;
use crate::support::*;

const AUDIT: &str = "version: 1.33.4, files: {audit: audit.yaml}, apiServer: {extraArgs: {audit-policy-file: {file: \
                     audit}, audit-log-path: /var/log/audit.log}}";

fn apply_file(host: &Host, spec: &str) -> String {
    format!("barque apply {} --yes --timeout 100s", config(host, "", spec))
}

pub fn are_applied(cluster: &Cluster) {
    let masters @ [m1, ..] = cluster.masters;
    m1.write(
        "/root/audit.yaml",
        "# A policy\n{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Metadata, \
         resources: [{resources: [namespaces]}]}]}",
    );
    let plan = m1.sh(&format!("{} --dry-run", apply_file(m1, AUDIT))).ok();
    assert!(
        plan.contains("apiServer.extraArgs.audit-log-path: (not set) -> \"/var/log/audit.log\"")
            && plan.contains("1. restart the API servers"),
        "{plan}"
    );
    m1.sh(&apply_file(m1, "network: {dnsDomain: other.example}")).fails(2, &["spec.network.dnsDomain cannot change"]);

    let others = cluster.on_each_node(|node| pids_except(node, "kube-apiserver"));
    cluster.seamless("apply gives every API server an audit policy", || m1.sh(&apply_file(m1, AUDIT)).ok());
    assert_eq!(cluster.on_each_node(|node| pids_except(node, "kube-apiserver")), others);
    for master in masters {
        assert_eq!(master.read(&format!("{DATA}/config/files/audit")), m1.read("/root/audit.yaml"));
        assert!(master.read("/var/log/audit.log").contains("/api/v1/namespaces"));
    }
    assert_eq!(m1.sh(&format!("{} -o json", apply_file(m1, AUDIT))).json()["changed"], false);
    assert_eq!(m1.sh("barque config show | barque apply -f - -o json").json()["changed"], false);

    let others = cluster.on_each_node(|node| pids_except(node, "kubelet"));
    cluster.seamless("an edit of the record reaches every kubelet", || {
        kubectl(m1, r#"patch clusters.barque.dev barque --type merge -p '{"spec": {"kubelet": {"maxPods": 42}}}'"#);
        until("status shows each node's step", || {
            m1.sh("{ barque status || true; } | grep -A 8 'In progress: the change of settings' | grep '^    w1: '")
                .result()
        });
        await_output(m1, "barque kubectl get nodes -o jsonpath='{.items[*].status.capacity.pods}'", "42 42 42 42");
        await_output(m1, "barque status -o json | jq .change", "null");
    });
    assert_eq!(cluster.on_each_node(|node| pids_except(node, "kubelet")), others);
}

pub fn are_rolled_back(cluster: &Cluster) {
    let masters @ [m1, ..] = cluster.masters;
    let before = masters.map(pids);
    let settings = m1.sh("barque config show").ok();
    cluster.seamless("a flag that stops the API server is rolled back on the first control-plane node", || {
        m1.sh("barque config show -o json | jq '.spec.apiServer.extraArgs += [{name: \"nonesuch\", value: \"1\"}]' | \
               barque apply -f - --yes --timeout 100s")
            .fails(1, &["kube-apiserver fails", "unknown flag: --nonesuch", "back on its earlier settings"]);
    });
    assert_eq!(masters.iter().zip(&before).filter(|(master, before)| pids(master) != **before).count(), 1);
    assert_eq!(m1.sh("barque config show").ok(), settings);
    let shown = m1.sh("barque status").stdout;
    assert!(shown.contains("The latest rollout was rolled back") && shown.contains("--nonesuch"), "{shown}");
    await_output(
        m1,
        "barque kubectl get clusters.barque.dev barque -o json | jq '.spec | tostring | contains(\"nonesuch\")'",
        "false",
    );
}

pub fn a_server_that_refuses_nodes_is_rolled_back(cluster: &Cluster) {
    let m1 = cluster.masters[0];
    let settings = m1.sh("barque config show").ok();
    cluster.seamless("a flag on which the API server is ready, but refuses nodes, is rolled back", || {
        m1.sh(&edited(r#".apiServer.extraArgs += [{name: "authorization-mode", value: "RBAC"}]"#, "--yes"))
            .fails(1, &["kube-apiserver is ready, but it refuses nodes", "back on its earlier settings"]);
    });
    assert_eq!(m1.sh("barque config show").ok(), settings);
}

/// Applies the settings in force, as changed by a jq filter.
fn edited(filter: &str, flags: &str) -> String {
    format!("barque config show -o json | jq '.spec |= ({filter})' | barque apply -f - --timeout 100s {flags}")
}

pub fn are_never_lost_unasked<const MASTERS: usize>(cluster: &Cluster<MASTERS>) {
    let m1 = cluster.masters[0];
    let last = cluster.masters[MASTERS - 1];
    let names = || m1.sh("barque config show -o json | jq -r '.spec.apiServer.certSANs | join(\" \")'").ok();
    step("an older file asks first, keeps the names of `san add`, and never lowers the version", || {
        m1.sh(&edited(r#".apiServer.certSANs = ["by-file.example"]"#, "")).ok();
        m1.sh("barque san add by-hand.example").ok();
        m1.sh(&edited(".apiServer.certSANs = []", ""))
            .fails(2, &["In the cluster barque (id ", "by-file.example", "--yes"]);
        assert_eq!(names(), "by-file.example by-hand.example");
        m1.sh(&edited(".apiServer.certSANs = []", "--yes")).ok();
        assert_eq!(names(), "by-hand.example");
        m1.sh(&edited(".kubelet.maxPods = 30", "")).fails(2, &["restart the nodes' components", "--yes"]);
        m1.sh(&edited(r#".version = "1.33.1""#, "--yes")).fails(2, &["never lowers the version"]);
    });
    step("no digest of a password can be tested without the cluster's key, and none outlives its use", || {
        m1.write("/root/password", "hunter2");
        let login = r#".registries = {"registry.example": {username: "puller", passwordFile: "/root/password"}}"#;
        let first = m1.start(&edited(login, "--yes"));
        await_output(
            m1,
            "barque kubectl -n kube-system get secret barque-node-secrets -o name",
            "secret/barque-node-secrets",
        );
        let published = kubectl(m1, "get clusters.barque.dev -o yaml")
            + &kubectl(m1, "-n kube-system get configmap barque-nodes -o yaml");
        assert!(
            published.contains("hmac-sha256:")
                && !published.contains(&m1.sh("sha256sum </root/password | head -c 16").ok())
        );
        step("of two applies at once, the one that is overtaken fails", || {
            last.sh(&edited("del(.registries) | .backup.keep = 27", "--yes")).ok();
            first.wait().fails(1, &["overtaken", "registries"]);
        });
        await_output(m1, "barque kubectl -n kube-system get secret barque-node-secrets --ignore-not-found", "");
    });
}
