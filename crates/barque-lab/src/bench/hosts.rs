//! The host on which the benchmarks start.

use crate::host::{Host, Init};
use crate::kubeadm;
use crate::lab::Lab;

/// A host with systemd, a running containerd, and the images already in it.
pub fn ready_host<'a>(lab: &'a Lab, name: &str, number: u8) -> Host<'a> {
    let host = lab.host_with(name, number, Init::Systemd);
    kubeadm::start_runtime(&host, true);
    kubeadm::import(&host, "/opt/kit/images/coredns.tar");
    write_config(&host);
    host
}

pub fn write_config(host: &Host<'_>) {
    host.write(
        "/root/cluster.yaml",
        format!("apiVersion: barque.dev/v1\nkind: Cluster\nspec: {{kubelet: {{{}}}}}\n", kubeadm::LAB_KUBELET),
    );
}
