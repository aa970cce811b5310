//! From nothing to one Ready node.

use std::time::Duration;

use anyhow::ensure;

use super::hosts::{ready_host, write_config};
use super::readings::{Readings, seconds};
use crate::client::Client;
use crate::host::{Host, Init};
use crate::kubeadm;
use crate::lab::Lab;
use crate::wait::until;

const WORK: &str = "`init` to a Ready node (s)";
pub(super) const INIT: &str = "env -u BARQUE_IMAGES_DIR barque init --config /root/cluster.yaml --upload-certs -o json";
pub(super) const OWN_KUBECONFIG: &str = "/var/lib/barque/super-admin.conf";

/// Starts the stock programs by hand, each as soon as the one before it answers, with the keys made beforehand.
const FLOOR: &str = r#"
cd /etc/kubernetes/pki
launch() { setsid -f "$@" &>"/var/log/$1.log"; }
launch etcd --data-dir /var/lib/etcd
until curl -sf 127.0.0.1:2379/health >/dev/null; do sleep 0.02; done
launch kube-apiserver --etcd-servers http://127.0.0.1:2379 --authorization-mode Node,RBAC --client-ca-file ca.crt \
  --tls-cert-file apiserver.crt --tls-private-key-file apiserver.key --service-cluster-ip-range 10.96.0.0/12 \
  --service-account-issuer https://kubernetes --service-account-key-file sa.pub \
  --service-account-signing-key-file sa.key
until curl -skf https://127.0.0.1:6443/readyz >/dev/null; do sleep 0.1; done
launch kubelet --kubeconfig ../kubelet.conf --config /root/kubelet.yaml
launch kube-controller-manager --kubeconfig ../super-admin.conf --service-account-private-key-file sa.key
launch kube-scheduler --kubeconfig ../scheduler.conf
"#;

/// Unpacks the bundle without checking it. Then containerd starts and takes the images, beside the control plane.
const UNPACK: &str = r#"
mkdir /root/bundle; cd /root/bundle; tar --zstd -xf ../site.bundle
PATH=$(find "$PWD" -name kubelet -printf '%h:' -o -name etcd -printf '%h:')$PATH
{
  systemctl start containerd
  for archive in images/*; do zcat -f "$archive" | ctr -n k8s.io images import -; done
} &
"#;

pub(super) fn client(master: &Host<'_>, kubeconfig: &str) -> Client {
    let text = until("there is a kubeconfig", || {
        let text = std::fs::read_to_string(master.path(kubeconfig))?;
        ensure!(text.contains("client-key-data") && text.ends_with('\n'));
        Ok(text)
    });
    Client::new(master, &text, &format!("{}:6443", master.address))
}

/// Polls at the same pace for every tool, because polling competes for the same cores.
pub(super) fn await_ready(client: &Client, count: usize) {
    let is_ready = |node: &&serde_json::Value| {
        node["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|found| found["type"] == "Ready" && found["status"] == "True")
    };
    let ready = || {
        client
            .get("/api/v1/nodes")
            .map_or(0, |list| list["items"].as_array().into_iter().flatten().filter(is_ready).count())
    };
    assert!((0..3000).any(|_| {
        let is_done = ready() >= count;
        std::thread::sleep(Duration::from_millis(if is_done { 0 } else { 100 }));
        is_done
    }));
}

fn time_to_ready(host: &Host<'_>, command: &str, kubeconfig: &str) -> f64 {
    let mut running = None;
    let taken = seconds(|| {
        running = Some(host.start(command));
        await_ready(&client(host, kubeconfig), 1);
    });
    if let Some(running) = running {
        running.wait().ok();
    }
    taken
}

pub(super) fn measure(readings: &mut Readings) {
    let lab = Lab::alone();
    readings.note(WORK, "barque", time_to_ready(&ready_host(&lab, "m1", 1), INIT, OWN_KUBECONFIG));

    let (host, balancer) = (lab.host_with("m2", 2, Init::Systemd), lab.host("balancer", 100));
    let [init, _] = kubeadm::prepare_masters(&[&host], &balancer, kubeadm::USUAL);
    readings.note(WORK, "kubeadm", time_to_ready(&host, &init, "/etc/kubernetes/super-admin.conf"));
    drop((host, balancer));

    let host = ready_host(&lab, "m3", 3);
    prepare_floor(&host);
    readings.note(WORK, "the floor", time_to_ready(&host, FLOOR, "/etc/kubernetes/super-admin.conf"));
}

fn prepare_floor(host: &Host<'_>) {
    kubeadm::install_network(host);
    host.write(
        "/root/keys.yaml",
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v1.34.3\n\
         encryptionAlgorithm: ECDSA-P256\n",
    );
    host.write(
        "/root/kubelet.yaml",
        format!(
            "# YAML\n{{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, \
             cgroupDriver: systemd, {}}}",
            kubeadm::LAB_KUBELET
        ),
    );
    host.sh("for phase in certs kubeconfig; do kubeadm init phase $phase all --config /root/keys.yaml; done").ok();
}

pub(super) fn from_a_bundle(readings: &mut Readings) {
    const WORK: &str = "`init` from a bundle, with nothing running (s)";
    let lab = Lab::alone();
    let host = lab.host_with("m1", 1, Init::Systemd);
    host.sh("barque bundle create /root/site.bundle").ok();
    let bundle = std::fs::read(host.path("/root/site.bundle")).unwrap();
    write_config(&host);
    host.sh("sync").ok();
    let init = format!("env -u BARQUE_BIN_DIR {INIT} --bundle /root/site.bundle");
    readings.note(WORK, "barque", time_to_ready(&host, &init, OWN_KUBECONFIG));
    drop(host);

    let host = lab.host_with("m2", 2, Init::Systemd);
    host.write("/root/site.bundle", bundle);
    prepare_floor(&host);
    kubeadm::configure_runtime(&host, true);
    host.sh("sync").ok();
    let floor = format!("{UNPACK}{}", FLOOR.replace("launch kubelet", "wait $!; launch kubelet"));
    readings.note(WORK, "the floor", time_to_ready(&host, &floor, "/etc/kubernetes/super-admin.conf"));
}
