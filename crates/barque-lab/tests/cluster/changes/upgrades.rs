//! Other releases of Kubernetes and of barque, and reboots.

use barque_lab::{step, until};
use serde_json::json;

use super::callers::CALLS;
use super::cluster::Cluster;
use super::skew::within_the_skew_policy;
use crate::support::*;

fn assert_runs<const MASTERS: usize>(cluster: &Cluster<MASTERS>, version: &str) {
    let m1 = cluster.masters[0];
    let nodes = "barque kubectl get nodes -o \
                 jsonpath='{.items[*].status.nodeInfo.kubeletVersion}{.items[*].spec.unschedulable}'";
    await_output(m1, nodes, &cluster.on_each_node(|_| version).join(" "));
    for master in cluster.masters {
        assert!(kubectl(m1, &format!("--server https://{} get --raw /version", api_of(master))).contains(version));
    }
    kubectl(m1, "rollout status deployment/caller --timeout 120s");
    kubectl(m1, "-n kube-system get configmap coredns -o yaml | grep corp.example:53");
}

pub fn go_up<const MASTERS: usize>(cluster: &Cluster<MASTERS>) {
    let m1 = cluster.masters[0];
    kubectl(
        m1,
        r#"-n kube-system create configmap kube-dns --from-literal 'stubDomains={"corp.example": ["10.77.0.53"]}'"#,
    );
    m1.sh("barque upgrade 1.35.0").fails(2, &["cannot skip a minor version"]);
    m1.sh("barque upgrade 1.34.99 --timeout 100s").fails(1, &["cannot get kube", "back on its earlier settings"]);
    assert!(m1.sh("barque upgrade 1.34.3 --dry-run").ok().contains("2. take a backup"));

    cluster.seamless("upgrade to 1.34.3", || {
        within_the_skew_policy(cluster, 33, 34, || cluster.roll_out("barque upgrade 1.34.3"))
    });
    assert_runs(cluster, "v1.34.3");
    assert!(cluster.masters.iter().any(|master| master.sh(&format!("ls {DATA}/backups/*.backup")).result().is_ok()));
}

pub fn a_broken_binary_is_rolled_back(cluster: &Cluster) {
    let masters @ [m1, ..] = cluster.masters;
    let program = "/opt/kit/bin/v1.34.3/kube-apiserver";
    for master in masters {
        master.write(
            "/tmp/broken",
            "#!/bin/sh\n[ \"$1\" != --version ] || exec echo Kubernetes v1.34.3\n\
             echo 'Error: this build is broken'; exit 1\n",
        );
        master.sh(&format!("chmod +x /tmp/broken; mount --bind /tmp/broken {program}")).ok();
    }
    let before = masters.map(pids);
    let outcome = cluster.seamless("a new binary that exits at once stops at the first control-plane node", || {
        m1.sh("barque upgrade 1.34.3 --timeout 100s")
    });
    for master in masters {
        master.sh(&format!("umount {program}")).ok();
    }
    outcome.fails(1, &["this build is broken", "back on its earlier settings"]);
    assert_eq!(masters.iter().zip(&before).filter(|(master, before)| pids(master) != **before).count(), 1);
}

/// Uses the feature gate `HostnameOverride`, because both it and the field that it guards are new in 1.34.
pub fn the_way_back_is_checked(cluster: &Cluster) {
    let [m1, ..] = cluster.masters;
    step("going back, in the middle of an upgrade or after it, is refused while that would drop a field", || {
        let gate = concat!(
            r#".spec.version = "1.34.3" | "#,
            r#".spec.apiServer.extraArgs += [{name: "feature-gates", value: "HostnameOverride=true"}]"#
        );
        let before = m1.sh("barque config show -o json | jq -c .spec").ok();
        let upgrade =
            m1.start(&format!("barque config show -o json | jq '{gate}' | barque apply -f - --yes --timeout 100s"));
        await_output(m1, "barque kubectl get clusters.barque.dev barque -o jsonpath={.status.change.at}", "2");
        // A worker that does not answer holds the upgrade up before its end.
        signal(cluster.w1, "STOP", "barque agent");
        await_output(m1, "barque kubectl get clusters.barque.dev barque -o jsonpath={.status.change.at}", "3");
        let spec = json!({"hostnameOverride": "new", "containers": [{"name": "a", "image": IMAGE}]});
        apply(
            m1,
            &json!({
                "apiVersion": "v1",
                "kind": "PodTemplate",
                "metadata": {"name": "new"},
                "template": {"spec": spec},
            }),
        );
        let backups =
            || cluster.masters.map(|master| master.sh(&format!("ls {DATA}/backups | grep -c upgrade || true")).ok());
        let backups_before = backups();
        // If the spec kept the gate, the downgrade would be queued behind this upgrade and not revert it.
        let without_gate = "del(.status, (.spec.apiServer.extraArgs[] | select(.name == \"feature-gates\")))";
        until("the gate is taken out", || {
            m1.sh(&format!(
                "barque kubectl get clusters.barque.dev barque -o json | jq '{without_gate}' | \
                 barque kubectl replace -f -"
            ))
            .result()
        });
        let refused = m1.sh("barque upgrade 1.33.4 --timeout 100s");
        signal(cluster.w1, "CONT", "barque agent");
        refused.fails(1, &["podtemplates default/new (its field template.spec.hostnameOverride)", "not taken back"]);
        assert_ne!(backups(), backups_before);
        let _ = upgrade.wait();
        m1.sh("barque upgrade 1.34.3 --timeout 100s").ok();
        m1.sh("barque config show -o json | jq 'del(.spec.apiServer.extraArgs[] | \
               select(.name == \"feature-gates\"))' | barque apply -f - --yes")
            .ok();
        m1.sh("barque upgrade 1.33.4 --timeout 100s").fails(1, &["template.spec.hostnameOverride"]);
        kubectl(m1, "delete podtemplate new");
        m1.sh("barque upgrade 1.33.4 --timeout 100s").ok();
        assert_eq!(m1.sh("barque config show -o json | jq -c .spec").ok(), before);
    });
}

pub fn go_down<const MASTERS: usize>(cluster: &Cluster<MASTERS>) {
    let m1 = cluster.masters[0];
    step("what the older version cannot read stops a downgrade before anything restarts", || {
        let before = cluster.on_each_node(pids);
        apply(
            m1,
            &json!({
                "apiVersion": "resource.k8s.io/v1",
                "kind": "DeviceClass",
                "metadata": {"name": "new"},
                "spec": {},
            }),
        );
        let refused = m1.sh("barque upgrade 1.33.4 --timeout 100s");
        kubectl(m1, "delete deviceclass new");
        refused.fails(1, &["cannot read these", "deviceclasses.resource.k8s.io"]);

        assert_eq!(cluster.on_each_node(pids), before);
    });
    cluster.seamless("downgrade to 1.33.4", || {
        within_the_skew_policy(cluster, 34, 33, || m1.sh("barque upgrade 1.33.4 --timeout 100s").ok())
    });
    assert_runs(cluster, "v1.33.4");
}

pub fn maintenance_holds_the_disruption_lock(cluster: &Cluster) {
    let [m1, m2, m3] = cluster.masters;
    cluster.seamless("m2 is rebooted, and m3 may not follow meanwhile", || {
        m2.sh("barque node maintenance begin m2 --timeout 100s").ok();
        assert_eq!(kubectl(m1, "get pods -A --field-selector spec.nodeName=m2 -o name"), "");
        m3.sh("barque node maintenance begin m3 --timeout 2s")
            .fails(1, &["m3 must not go down", "m2: it is in maintenance"]);
        assert_eq!(status(m1).unwrap()["faults"], json!([]));
        await_status(m1, "Planned work:\n  m2: it is in maintenance");
        let calls = m2.read(&format!("{CALLS}/log"));
        m2.power_off();
        boot(m2);
        assert_eq!(m2.read(&format!("{CALLS}/log")), calls);
        m2.sh("barque node maintenance end m2 --timeout 100s").ok();
    });
    assert_eq!(kubectl(m1, "get nodes -o jsonpath='{.items[*].spec.unschedulable}'"), "");
}

pub fn a_node_whose_api_server_runs_is_not_skipped(cluster: &Cluster) {
    let [m1, _, m3] = cluster.masters;
    kill(m3, "barque agent");
    await_status(m1, "m3: its agent is not reporting");
    await_output(
        m1,
        "barque kubectl get clusters.barque.dev -o json | jq '.items[0].status.masters[2].report'",
        "null",
    );
    let refused = m1.sh("barque upgrade 1.34.3 --skip m3 --dry-run");
    m3.sh("barque agent --detach").ok();
    refused.fails(2, &["m3 cannot be skipped"]);
    cluster.await_rest();
}

pub fn a_new_barque_restarts_nothing(cluster: &Cluster) {
    let before = cluster.on_each_node(pids);
    cluster.seamless("every agent is replaced by another binary", || {
        for node in cluster.nodes() {
            node.sh("cp /usr/local/bin/barque /root/barque; echo newer >>/root/barque").ok();
            kill(node, "barque agent");
            node.sh("/root/barque agent --detach").ok();
            until("it is healthy", || node.sh("barque status -o json | jq -e .healthy").result());
        }
        cluster.await_rest();
    });
    assert_eq!(cluster.on_each_node(pids), before);
}
