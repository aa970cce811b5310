//! Real kubeadm against barque's cluster.

use barque_lab::kubeadm::{self, CHECKS};
use barque_lab::{Init, long_scenario, scenario, until};

use super::bootstrap::DISCOVERY_FILE;
use super::cluster::Cluster;
use crate::support::*;

pub fn kubeadm_joins_workers(&Cluster { lab, m1, .. }: &Cluster) {
    let [k1, k2] = &[("k1", 21), ("k2", 22)].map(|(name, number)| lab.host_with(name, number, Init::Systemd));
    for host in [k1, k2] {
        kubeadm::prepare(host);
        kubeadm::import(host, "/opt/kit/kubeadm-images/v1.34.3/kube-proxy.tar");
    }
    let own_kubeadm = |arguments: &str| m1.sh(&format!("kubeadm token {arguments} --kubeconfig /tmp/admin")).ok();
    m1.sh("barque kubeconfig >/tmp/admin").ok();
    let command = own_kubeadm("create --print-join-command");
    let token = value_of(&command, "--token");

    long_scenario("kubeadm join --control-plane fails, and harms nothing", || {
        let for_masters = m1.sh("barque token create --control-plane").ok().replace("barque join", "kubeadm join");
        k1.sh(&format!("{for_masters} {CHECKS}")).fails(1, &["stable controlPlaneEndpoint"]);
        kubectl(m1, r#"patch clusters.barque.dev barque --type merge -p '{"spec": {"endpoint": "10.77.0.1"}}'"#);
        until("kubeadm sees the endpoint", || {
            m1.sh("barque kubectl -n kube-system get configmap kubeadm-config -o yaml | grep controlPlaneEndpoint")
                .result()
        });
        kubeadm::import(k1, "/opt/kit/kubeadm-images/v1.34.3/master/*");
        k1.sh(&format!("{for_masters} --ignore-preflight-errors all")).fails(1, &["kubeadm-certs"]);
        kubectl(m1, r#"patch clusters.barque.dev barque --type merge -p '{"spec": {"endpoint": null}}'"#);
        assert_eq!(members(m1).unwrap(), (3, 0));
        m1.sh("barque kubectl get node k1").fails(1, &["not found"]);
        k1.sh("rm -rf /etc/kubernetes").ok();
    });
    scenario("kubeadm join, by token", || k1.sh(&format!("{command} {CHECKS}")).ok());
    scenario("kubeadm join, by discovery file", || {
        k2.write("/tmp/cluster", kubectl(m1, DISCOVERY_FILE));
        k2.sh(&format!("kubeadm join --discovery-file /tmp/cluster --tls-bootstrap-token {token} {CHECKS}")).ok()
    });
    scenario("they are Ready, only they get kube-proxy's pods, and status says what they bring", || {
        // kubeadm's join can end before the kubelet has registered its Node.
        until("both are Ready", || m1.sh("barque kubectl wait --for condition=Ready node/k1 node/k2").result());
        await_output(
            m1,
            "barque kubectl -n kube-system get pods -l k8s-app=kube-proxy -o jsonpath='{.items[*].spec.nodeName}' | \
             xargs -n1 | sort | xargs",
            "k1 k2",
        );
        until("a Service answers there", || {
            k1.sh("curl -sS -m 2 --cacert /etc/kubernetes/pki/ca.crt https://10.96.0.1/version").result()
        });
        until("their logs can be read", || m1.sh("barque kubectl -n kube-system logs daemonset/kube-proxy").result());
        assert!(m1.sh("barque status").stdout.contains("Without barque's agent: k1, k2. They bring their own CNI"));
    });
    scenario("kubeadm token list and delete", || {
        assert!(own_kubeadm("list").contains(token));
        own_kubeadm(&format!("delete {token}"));
        assert!(!m1.sh("barque token list").ok().contains(token));
    });
    for host in [k1, k2] {
        host.power_off();
    }
    kubectl(m1, "delete nodes k1 k2");
}
