//! Discovery, by token and by file.

use barque_lab::{scenario, until};

use super::cluster::Cluster;
use crate::support::*;

pub const DISCOVERY_FILE: &str = "-n kube-public get configmap cluster-info -o jsonpath='{.data.kubeconfig}'";

pub fn refusals_write_nothing(&Cluster { m1, w1, command, .. }: &Cluster) {
    scenario("each wrong credential ends with its own message and nothing written", || {
        let short_lived = m1.sh("barque token create --ttl 1s").ok();
        let file = kubectl(m1, DISCOVERY_FILE);
        let token = value_of(command, "--token");
        let own_ca = file.split_whitespace().find(|word| word.starts_with("LS0t")).unwrap();
        w1.write("/tmp/right", &file);
        w1.write("/tmp/wrong", file.replace(own_ca, &m1.sh(&format!("base64 -w0 {DATA}/pki/etcd/ca.crt")).ok()));
        await_output(m1, &format!("barque token list | grep -c '^{short_lived} *[0-9]' || true"), "0");
        let attempts = [
            (with(command, "--token", |token| format!("{}0123456789abcdef", &token[..7])), "with another secret"),
            (with(command, "--token", |_| "nosuch.0123456789abcdef".into()), "knows no token with the id nosuch"),
            (with(command, "--token", |_| short_lived.clone()), "expired"),
            (
                with(command, "--discovery-token-ca-cert-hash", |_| format!("sha256:{}", "0".repeat(64))),
                "not the one given",
            ),
            (
                format!("barque join --discovery-file /tmp/wrong --tls-bootstrap-token {token}"),
                "does not belong to the CA in the discovery file",
            ),
            (
                format!("barque join --discovery-file /tmp/right --tls-bootstrap-token {short_lived}"),
                "refuses the token",
            ),
            (format!("{command} --node-name m1"), "already has a node named m1"),
        ];
        for (attempt, message) in attempts.map(|(attempt, message)| (w1.start(&attempt), message)) {
            attempt.wait().fails(1, &[message]);
        }
        w1.sh(&format!("[ ! -e {DATA} ] && [ ! -e /var/lib/kubelet ]")).ok();
    });
}

pub fn private_cluster_info_needs_a_file(&Cluster { m1, w1, w2, command, .. }: &Cluster) {
    scenario("cluster-info stays private, and a file over HTTPS with a token made a moment ago still joins", || {
        let binding = "-n kube-public rolebinding kubeadm:bootstrap-signer-clusterinfo";
        m1.sh(&format!("barque kubectl get {binding} -o yaml >/tmp/binding; barque kubectl delete {binding}")).ok();
        kill(m1, "barque agent");
        m1.sh("barque agent --detach").ok();
        await_healthy(m1, 3);
        w2.sh(command).fails(1, &["does not let anonymous clients read cluster-info", "--discovery-file"]);

        w1.write("/srv/cluster", kubectl(m1, DISCOVERY_FILE));
        w1.sh("cd /srv; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=web \
               -keyout /tmp/key -out /tmp/certificate -addext subjectAltName=IP:10.77.0.11 \
               -addext basicConstraints=CA:false
            setsid -f openssl s_server -WWW -accept 8443 -key /tmp/key -cert /tmp/certificate &>/dev/null")
            .ok();
        w2.write("/tmp/roots", w1.read("/tmp/certificate"));
        until("the file is served", || w2.sh("curl -sS --cacert /tmp/roots https://10.77.0.11:8443/cluster").result());
        let by_file = |token: &str| {
            format!("barque join --discovery-file https://10.77.0.11:8443/cluster --tls-bootstrap-token {token}")
        };
        w2.sh(&by_file(value_of(command, "--token"))).fails(1, &["cannot fetch the discovery file"]);
        join(w2, &format!("SSL_CERT_FILE=/tmp/roots {}", by_file(&m1.sh("barque token create").ok())));
        m1.sh(&format!("not barque kubectl get {binding}; barque kubectl create -f /tmp/binding")).ok();
    });
}
