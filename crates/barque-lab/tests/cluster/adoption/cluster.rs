//! A kubeadm cluster as people run it, with both classic faults, and what the tests ask of it.

use anyhow::ensure;
use barque_lab::kubeadm::{self, CHECKS, Setup, TOKEN};
use barque_lab::{Client, Host, Lab, Writer, step, until};
use serde_json::json;

use crate::changes::callers;
use crate::support::*;

pub const OLD: &str = "1.33.4";
/// Put before a command, this takes away the kit's programs and images.
pub const OFFLINE: &str = "env -u BARQUE_BIN_DIR -u BARQUE_IMAGES_DIR";
pub const AUDIT_LOG: &str = "/var/log/audit-logs/audit.log";

/// The policy is mounted at another path than it has on the host.
const AUDIT: &str = "apiServer: {
    extraArgs: [{name: audit-policy-file, value: /policy/audit.yaml}, {name: audit-log-path, value: /logs/audit.log}],
    extraVolumes: [{name: policy, hostPath: /etc/audit-policy, mountPath: /policy, readOnly: true},
                   {name: logs, hostPath: /var/log/audit-logs, mountPath: /logs, pathType: DirectoryOrCreate}]}";
const POLICY: &str = "apiVersion: audit.k8s.io/v1\nkind: Policy\n\
                      rules: [{level: Metadata, resources: [{group: '', resources: [secrets]}]}]\n";
/// The kit's CoreDNS is older than kubeadm's Corefile.
const COREFILE: &str = ".:53 {\n health\n ready\n kubernetes cluster.local\n}\n";

pub struct Cluster<'a> {
    pub lab: &'a Lab,
    pub masters: [&'a Host<'a>; 3],
    pub w1: &'a Host<'a>,
    pub balancer: &'a Host<'a>,
    pub laptop: &'a Host<'a>,
    /// The admin.conf that `kubeadm init` wrote.
    pub kubeconfig: String,
}

impl<'a> Cluster<'a> {
    pub fn build(
        lab: &'a Lab,
        masters: [&'a Host<'a>; 3],
        w1: &'a Host<'a>,
        balancer: &'a Host<'a>,
        laptop: &'a Host<'a>,
    ) -> Self {
        let [m1, _, m3] = masters;
        for master in masters {
            master.write("/etc/audit-policy/audit.yaml", POLICY);
        }
        let fields = format!(
            "{}, dns: {{imageTag: v1.12.1}}, networking: {{podSubnet: 10.245.0.0/16}}, {AUDIT}",
            kubeadm::STACKED_ETCD
        );
        kubeadm::form(&masters, balancer, Setup { version: OLD, has_addons: true, fields: &fields });
        let cluster = Self { lab, masters, w1, balancer, laptop, kubeconfig: m1.read("/etc/kubernetes/admin.conf") };
        laptop.write("/root/.kube/config", &cluster.kubeconfig);
        laptop.write("/tmp/patch.json", json!({"data": {"Corefile": COREFILE}}).to_string());
        laptop
            .sh("kubectl -n kube-system patch configmap coredns --patch-file /tmp/patch.json; \
                   kubectl -n kube-system delete pods -l k8s-app=kube-dns --wait=false; \
                   kubectl create secret generic old --from-literal k=plain-marker")
            .ok();
        cluster.join_worker(w1, OLD);
        w1.sh("echo 'maxPods: 77' >>/var/lib/kubelet/config.yaml; systemctl restart kubelet").ok();
        let command = ["busybox", "sh", "-c", "echo serving; exec busybox sleep 1d"];
        let container = json!({"name": "main", "image": IMAGE, "command": command});
        let spec = json!({"hostNetwork": true, "terminationGracePeriodSeconds": 0, "containers": [container]});
        let metadata = json!({"name": "vip", "namespace": "kube-system"});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        for host in [m1, w1] {
            host.write("/etc/kubernetes/manifests/vip.yaml", pod.to_string());
        }
        callers::start(laptop);
        await_output(laptop, "kubectl get pods -A --no-headers | grep -c ' 1/1 *Running'", "22");
        step("another service-account key on m3", || {
            m3.sh(&format!("cd /etc/kubernetes/pki; {STRAY_KEY}")).ok();
            kill(m3, "kube-apiserver");
            kubeadm::await_masters(&masters);
        });
        cluster
    }

    pub fn join_worker(&self, host: &Host, version: &str) {
        kubeadm::prepare(host);
        kubeadm::install_packages(host, version);
        kubeadm::import_images(host, version, false);
        let flags = format!("--token {TOKEN} --discovery-token-unsafe-skip-ca-verification {CHECKS}");
        step("kubeadm join", || host.sh(&format!("kubeadm join {} {flags}", api_of(self.balancer))).ok());
        let ready = format!("kubectl wait --for condition=Ready node/{}", host.name);
        until("the Node is registered and Ready", || self.laptop.sh(&ready).result());
    }

    pub fn nodes(&self) -> [&Host<'a>; 4] {
        let [m1, m2, m3] = self.masters;
        [m1, m2, m3, self.w1]
    }

    /// A steady client with the old admin.conf, through the old endpoint.
    pub fn writer(&self) -> Writer {
        Writer::start(Client::new(self.laptop, &self.kubeconfig, &api_of(self.balancer)))
    }

    /// The containers of every pod but the control plane's, and their processes.
    pub fn workloads(&self) -> Vec<String> {
        let columns = "custom-columns=:.metadata.name,:.metadata.uid,:.status.containerStatuses[*].containerID";
        let listed = self.laptop.sh(&format!("kubectl get pods -A -l tier!=control-plane -o '{columns}'")).ok();
        let processes =
            |host: &Host| host.sh("pgrep -af '^([^ ]*/)?(coredns|kube-proxy|busybox sleep 1d)' || true").ok();
        self.nodes().into_iter().map(processes).chain([listed]).collect()
    }

    /// What users hold, and what must stay theirs.
    pub fn possessions(&self) -> Vec<String> {
        let nodes = "kubectl get nodes -o json | jq -c '.items[] | [.metadata.uid, .spec, .status.addresses, \
                     .status.capacity.pods, (.metadata.labels | del(.[\"barque.dev/agent\"]))]'";
        let addons = "kubectl -n kube-system get configmap/coredns configmap/kube-proxy daemonset/kube-proxy \
                      deployment/coredns service/kube-dns -o json | jq -c '.items[] | [.metadata.uid, .spec, .data]'";
        let members = self.masters[0].sh(&format!("{ETCDCTL} member list")).ok();
        let ca = self.masters.map(|master| master.read("/etc/kubernetes/pki/ca.crt")).concat();
        vec![self.laptop.sh(nodes).ok(), self.laptop.sh(addons).ok(), members, ca]
    }

    /// Of 30 connections through the balancer that ask for m1's address, how many trust the server.
    pub fn trusted_connections(&self) -> usize {
        let script = format!(
            "for _ in $(seq 30); do curl -s -o /dev/null --cacert /etc/kubernetes/pki/ca.crt --connect-to ::{} \
             https://{}/version && echo ok; done | grep -c ok || true",
            api_of(self.balancer),
            api_of(self.masters[0])
        );
        self.w1.sh(&script).ok().parse().unwrap()
    }

    /// The audit policy is in force on every control-plane node.
    pub fn assert_audited(&self, marker: &str) {
        for master in self.masters {
            let request = format!("kubectl --server https://{} get secret {marker} --ignore-not-found", api_of(master));
            // A kubelet of a new minor version restarts its static pods a moment after its own start.
            until("the API server answers", || self.laptop.sh(&request).result());
            until("the request is in the audit log", || master.sh(&format!("grep -q {marker} {AUDIT_LOG}")).result());
        }
    }
}

const ETCDCTL: &str = "etcdctl --endpoints https://127.0.0.1:2379 --cacert /etc/kubernetes/pki/etcd/ca.crt --cert \
                       /etc/kubernetes/pki/etcd/peer.crt --key /etc/kubernetes/pki/etcd/peer.key";

/// How a Secret begins in etcd.
pub fn stored(master: &Host, secret: &str) -> String {
    master
        .sh(&format!(
            "{ETCDCTL} get /registry/secrets/default/{secret} --print-value-only | tr -cd '[:print:]' | cut -c1-60"
        ))
        .ok()
}

/// `kubeadm upgrade` keeps copies of etcd's data in /etc/kubernetes/tmp, and their history names barque.
pub fn assert_no_trace(laptop: &Host, hosts: &[&Host]) {
    for host in hosts {
        host.sh(&format!(
            "not pgrep -f '^[^ ]*barque (agent|proxy)'; [ ! -e /run/barque ]; \
             not grep -rli --exclude-dir tmp barque /etc/kubernetes /etc/systemd/system; \
             not grep -li barque /var/lib/kubelet/*.{{yaml,env}}; \
             find /etc/kubernetes /etc/systemd/system -name '.*.??????' | not grep .; \
             not grep -vx 'backups\\|set-aside' <(ls {DATA} 2>/dev/null)"
        ))
        .ok();
    }
    until("no key and no object of barque's is left", || {
        let keys = hosts[0]
            .sh(&format!("{ETCDCTL} get / --prefix --keys-only | grep barque | grep -v ^/registry/events/ || true"))
            .result()?;
        let marks = laptop.sh("kubectl get nodes -o yaml | grep barque.dev || true").result()?;
        ensure!(keys.is_empty() && marks.is_empty(), "{keys} {marks}");
        Ok(())
    });
}

/// Starts an etcd, and gives the control-plane node its files where kubeadm's guide has them. Returns kubeadm's field.
pub fn start_external_etcd(etcd: &Host, master: &Host) -> String {
    let address = &etcd.address;
    etcd.sh(&format!(
        "cd /root; key='-nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
         openssl req -x509 $key -subj /CN=etcd-ca -keyout ca.key -out ca.crt
         openssl req -x509 $key -subj /CN=etcd -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:{address} \
             -addext basicConstraints=CA:false -keyout etcd.key -out etcd.crt
         setsid etcd --data-dir /var/lib/etcd --cert-file etcd.crt --key-file etcd.key --trusted-ca-file ca.crt \
             --client-cert-auth --{{listen,advertise}}-client-urls=https://{address}:2379 &>etcd.log &"
    ))
    .ok();
    let mut field = json!({"endpoints": [format!("https://{address}:2379")]});
    let files = [
        ("caFile", "ca.crt", "etcd/ca.crt"),
        ("certFile", "etcd.crt", "apiserver-etcd-client.crt"),
        ("keyFile", "etcd.key", "apiserver-etcd-client.key"),
    ];
    for (name, from, to) in files {
        let path = format!("/etc/kubernetes/pki/{to}");
        master.write(&path, etcd.read(&format!("/root/{from}")));
        field[name] = path.into();
    }
    format!("etcd: {{external: {field}}}")
}
