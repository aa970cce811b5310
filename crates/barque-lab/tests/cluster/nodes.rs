//! Three control-plane nodes and two workers with real pods. The parts of this test share that cluster.

mod bootstrap;
mod cluster;
mod dns;
mod leaving;
mod owned;
mod security;
mod unmanaged;
mod upstream;

use barque_lab::{Lab, long_scenario, scenario, until};
use serde_json::json;

use self::cluster::Cluster;
use crate::support::*;

#[test]
fn nodes_run_pods() {
    let lab = &Lab::start();
    let [m1, m2, m3, w1] = &[("m1", 1), ("m2", 2), ("m3", 3), ("w1", 11)].map(|(name, number)| lab.host(name, number));
    let w2 = &lab.distant_host("w2", 12);
    let kubelet = "qosReserved: {memory: 50%}, nodeStatusUpdateFrequency: 2s, nodeLeaseDurationSeconds: 12";
    let spec = "kubeProxy: {mode: nftables, conntrack: {maxPerCore: 0}}, controllerManager: {extraArgs: \
                {node-monitor-grace-period: 20s}}";
    let [command, for_masters] = &init_node(m1, config(m1, kubelet, spec));
    let taints = "barque kubectl get nodes -o jsonpath='{.items[*].spec.taints[*].key}'";

    scenario("a lone control-plane node is Ready, takes pods and has DNS", || {
        assert_eq!(status(m1).unwrap()["faults"], json!([]));
        assert_eq!(m1.sh(taints).ok(), "");
        kubectl(m1, "get node m1 --show-labels | grep ' Ready .*node-role.kubernetes.io/control-plane='");
    });
    let cluster = &Cluster { lab, m1, m3, w1, w2, command };
    bootstrap::refusals_write_nothing(cluster);
    for master in [m2, m3] {
        join(master, for_masters);
    }
    join(w1, command);
    bootstrap::private_cluster_info_needs_a_file(cluster);
    await_output(m1, taints, &["node-role.kubernetes.io/control-plane"; 3].join(" "));

    scenario("doctor finds nothing", || {
        let report = m1.sh("barque doctor -o json").json();
        assert_eq!((&report["findings"], &report["serversSeen"]), (&json!([]), &json!(3)), "{report:#}");
    });
    scenario("verify passes, with one worker behind a router", || {
        let verified = m1.sh("barque verify").ok();
        assert!(verified.contains("20 paths between nodes") && verified.matches("passed").count() == 7, "{verified}");
        assert_eq!(kubectl(m1, "get namespaces -o name | grep -c verify || true"), "0");
        let ways = w1.sh("ip route show proto 77").ok();
        assert_eq!((ways.matches("dev eth0").count(), ways.matches("dev barque.vx").count()), (0, 4), "{ways}");
    });
    long_scenario("verify fails when the tunnel is blocked", || {
        w2.set_packet_filter("input", "udp dport 8472 drop");
        let failed = m1.sh("barque verify");
        assert!(failed.stdout.contains("8 of 20 failed"), "{failed:?}");
        failed.fails(1, &["pod-to-pod"]);
        w2.remove_packet_filter();
    });
    scenario("a pod survives the death of the agent, the kubelet and containerd", || {
        run_pod(m1, "steady", w1, json!({}));
        let process = "barque kubectl exec steady -- busybox cut -d' ' -f22 /proc/1/stat";
        let started = m1.sh(process).ok();
        for program in ["barque agent", "kubelet", "containerd"] {
            kill(w1, program);
        }
        w1.sh("barque agent --detach").ok();
        assert_eq!(until("exec works again", || m1.sh(process).result()), started);
        until("the worker is healthy", || w1.sh("barque status -o json | jq -e .healthy").result());
    });
    scenario("owned objects", || owned::deleted_objects_return(cluster));
    scenario("kubelet TLS", || security::kubelets_are_verified_and_verify(cluster));
    scenario("a worker's rights", || security::a_worker_gains_nothing(cluster));
    scenario("DNS", || dns::the_config_map_takes_effect(cluster));
    scenario("the kubelet", || upstream::the_kubelet_behaves(cluster));
    scenario("the API", || upstream::the_api_behaves(cluster));
    scenario("unmanaged nodes", || unmanaged::kubeadm_joins_workers(cluster));
    scenario("removed nodes", || leaving::a_removed_node_stays_out(cluster));
    scenario("leaving", || leaving::nodes_leave(cluster));
}
