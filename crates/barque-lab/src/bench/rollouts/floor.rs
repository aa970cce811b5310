//! What one restart of each component costs when a script does it.

use std::collections::BTreeMap;

use crate::bench::readings::seconds;
use crate::host::Host;

/// Each component, with curl's arguments for its health check.
pub(super) const COMPONENTS: [(&str, &str); 6] = [
    ("kube-controller-manager", "https://127.0.0.1:10257/healthz"),
    ("kube-scheduler", "https://127.0.0.1:10259/healthz"),
    ("kube-proxy", "127.0.0.1:10256/healthz"),
    ("kubelet", "127.0.0.1:10248/healthz"),
    ("kube-apiserver", "https://127.0.0.1:6443/readyz"),
    ("etcd", "--cert pki/etcd/peer.crt --key pki/etcd/peer.key https://127.0.0.1:2379/health"),
];

/// A drain moves CoreDNS's pods, and a rotation restarts them.
pub(super) const DNS_POD: &str = "a pod of CoreDNS";
const REPLACE_DNS_POD: &str = "export KUBECONFIG=/var/lib/barque/admin.conf; k='kubectl -n kube-system'; \
                               $k delete $($k get pods -l k8s-app=kube-dns -o name | sed -n 1p); \
                               $k rollout status deployment coredns --timeout 100s";

/// `halt NAME` stops a component, and `launch NAME CHECK...` starts it as it ran before.
const FUNCTIONS: &str = r#"
cd /var/lib/barque
halt() {
  pid=$(pgrep -f "^[^ ]*/$1 ")
  cat /proc/$pid/environ /proc/$pid/cmdline >/tmp/$1.command
  kill $pid
  # Its port is free only once its last thread has ended.
  for _ in $(seq 5000); do compgen -G "/proc/$pid/task/*/fd/*" >/dev/null || break; sleep 0.02; done
}
launch() {
  mapfile -d '' command </tmp/$1.command
  setsid -f env -i "${command[@]}" &>/tmp/$1.log
  timeout 60 sh -c 'until curl -skf -o /dev/null "$@"; do sleep 0.1; done' "$@" || { tail /tmp/$1.log; exit 1; }
}
"#;

/// The seconds from each component's stop until it is ready again. This freezes the node's agent.
pub(super) fn restart_each(master: &Host<'_>) -> BTreeMap<&'static str, f64> {
    let of_dns = seconds(|| master.sh(REPLACE_DNS_POD).ok());
    master.sh("systemctl kill --kill-whom main --signal STOP barque").ok();
    let restart = |(name, check): (&'static str, &str)| {
        // etcd would wait for the API server's streams.
        let first = if name == "etcd" { "halt kube-apiserver" } else { ":" };
        let script = format!(
            "{FUNCTIONS}{first}; began=$(date +%s%3N); halt {name}; launch {name} {check}; echo $(($(date +%s%3N) - began))"
        );
        (name, master.sh(&script).ok().parse::<f64>().unwrap() / 1000.0)
    };
    COMPONENTS.map(restart).into_iter().chain([(DNS_POD, of_dns)]).collect()
}
