//! Where things are in a node's data directory.

use std::path::{Path, PathBuf};

use crate::component::Component;
use crate::pki::certs::Ca;

/// The places outside the data directory that runtimes, CSI drivers and CNI installers expect.
pub mod system {
    pub const KUBELET: &str = "/var/lib/kubelet";
    /// The usual directory first, then those in which distributions' runtimes look.
    pub const CNI_PROGRAMS: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];
    pub const CNI_CONFIG: &str = "/etc/cni/net.d/10-barque.conflist";
    /// A reboot empties this directory, as it ends the containers that it describes.
    pub const RUN: &str = "/run/barque";
    pub const CONTAINERD_SOCKET: &str = "/run/barque/containerd.sock";
    /// Where other tools look for containerd. It becomes a link to ours, if the host has no containerd of its own.
    pub const USUAL_CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
    /// The TOML files in this directory are merged into containerd's config.
    pub const CONTAINERD_DROP_INS: &str = "/etc/containerd/conf.d";
    /// The nftables script that is in force for the pod network.
    pub const FIREWALL: &str = "/run/barque/firewall.nft";
    /// The nftables script that is in force for NetworkPolicy. It is empty if the cluster has no policies.
    pub const NETWORK_POLICY: &str = "/run/barque/network-policy.nft";
    /// The user id and group id of etcd. It has no name, and lies in a range that neither useradd nor systemd hands
    /// out.
    pub const ETCD_USER: u32 = 61_000;
}

/// Where kubeadm keeps its files on a host.
pub mod kubeadm {
    pub const DIRECTORY: &str = "/etc/kubernetes";
    pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
    pub const CA: &str = "/etc/kubernetes/pki/ca.crt";
    pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
    pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
    pub const ETCD_DATA: &str = "/var/lib/etcd";
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    root: PathBuf,
    pki: PathBuf,
}

impl Layout {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        let root = root.into();
        Self { pki: root.join("pki"), root }
    }

    #[must_use]
    pub fn with_cert_dir(self, cert_dir: Option<&Path>) -> Self {
        Self { pki: cert_dir.map_or(self.pki, Path::to_owned), root: self.root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn pki(&self) -> &Path {
        &self.pki
    }

    pub fn certificate(&self, stem: &str) -> PathBuf {
        self.pki.join(format!("{stem}.crt"))
    }

    pub fn key(&self, stem: &str) -> PathBuf {
        self.pki.join(format!("{stem}.key"))
    }

    pub fn service_account_public_keys(&self) -> PathBuf {
        self.pki.join("sa.pub")
    }

    pub fn node_record(&self) -> PathBuf {
        self.root.join("node.json")
    }

    pub fn state_copy(&self) -> PathBuf {
        self.root.join("state.json")
    }

    pub fn worker_copy(&self) -> PathBuf {
        self.root.join("worker.json")
    }

    pub fn switch_journal(&self) -> PathBuf {
        self.root.join("switch.json")
    }

    pub fn repair_log(&self) -> PathBuf {
        self.root.join("repairs.json")
    }

    /// `user` is `admin`, `super-admin`, `controller-manager`, `scheduler` or `kubelet`, as with kubeadm.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.root.join(format!("{user}.conf"))
    }

    pub fn config_dir(&self) -> PathBuf {
        self.root.join("config")
    }

    pub fn encryption_config(&self) -> PathBuf {
        self.config_dir().join("encryption.yaml")
    }

    /// The controller-manager takes exactly one signing certificate, and `ca.crt` may hold more.
    pub fn signing_certificate(&self) -> PathBuf {
        self.config_dir().join("signing-ca.crt")
    }

    /// The CAs that may sign client certificates. The file exists only if the trusted bundle also holds other CAs.
    pub fn client_ca(&self, ca: Ca) -> PathBuf {
        self.config_dir().join("client-cas").join(format!("{}.crt", ca.stem()))
    }

    /// Records the kubelet's settings at the time that its checkpoints were written.
    pub fn checkpoint_settings(&self) -> PathBuf {
        self.config_dir().join("kubelet-checkpoints.json")
    }

    /// Records the latest order to reboot, and the boot in which it came.
    pub fn reboot_order(&self) -> PathBuf {
        self.config_dir().join("reboot-order")
    }

    /// Holds what `reset` has set aside, in one directory for each run. Nothing deletes these.
    pub fn archives(&self) -> PathBuf {
        self.root.join("archives")
    }

    pub fn user_directory(&self) -> PathBuf {
        self.config_dir().join("users.json")
    }

    pub fn users_webhook(&self) -> PathBuf {
        self.config_dir().join("users-webhook.conf")
    }

    pub fn shared_files(&self) -> PathBuf {
        self.config_dir().join("files")
    }

    pub fn backups(&self) -> PathBuf {
        self.root.join("backups")
    }

    pub fn backends(&self) -> PathBuf {
        self.config_dir().join("backends.json")
    }

    /// A component's own configuration file.
    pub fn config_of(&self, component: Component) -> PathBuf {
        self.config_dir()
            .join(format!("{component}.{}", if component == Component::CONTAINERD { "toml" } else { "yaml" }))
    }

    /// Where a worker's kubelet keeps the certificates that it renews by itself.
    pub fn kubelet_pki(&self) -> PathBuf {
        self.pki.join("kubelet")
    }

    /// `kind` is `client` or `server`.
    pub fn kubelet_pair(&self, kind: &str) -> PathBuf {
        self.kubelet_pki().join(format!("kubelet-{kind}-current.pem"))
    }

    /// Links to the programs that others look up by name.
    pub fn bin(&self) -> PathBuf {
        self.root.join("bin")
    }

    pub fn containerd_data(&self) -> PathBuf {
        self.root.join("containerd")
    }

    /// Copies of the certificates and keys that etcd needs, where its own user can read them.
    pub fn etcd_tls(&self) -> PathBuf {
        self.root.join("etcd-tls")
    }

    pub fn audit_policy(&self) -> PathBuf {
        self.config_dir().join("audit-policy.yaml")
    }

    pub fn audit_log(&self) -> PathBuf {
        self.logs().join("audit").join("audit.log")
    }

    pub fn admission_config(&self) -> PathBuf {
        self.config_dir().join("admission.yaml")
    }

    pub fn etcd_data(&self) -> PathBuf {
        self.root.join("etcd")
    }

    /// Where `restore` and `recover` put etcd's data for a new epoch, until the agent takes it into use.
    pub fn staged_etcd_data(&self, epoch: u64) -> PathBuf {
        self.etcd_data().join(format!("epoch-{epoch}"))
    }

    pub fn balancer_health(&self) -> PathBuf {
        self.run().join("balancer.json")
    }

    pub fn logs(&self) -> PathBuf {
        self.root.join("logs")
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.logs().join(format!("{name}.log"))
    }

    pub fn set_aside(&self) -> PathBuf {
        self.root.join("set-aside")
    }

    pub fn run(&self) -> PathBuf {
        self.root.join("run")
    }

    /// The record of a control-plane node that is about to found a cluster with others, until it gets their state.
    pub fn founder_record(&self) -> PathBuf {
        self.run().join("founder.json")
    }

    pub fn programs(&self) -> PathBuf {
        self.root.join("programs")
    }

    /// Where `up` keeps one data directory for each of its control-plane nodes.
    pub fn local_masters(&self) -> PathBuf {
        self.root.join("masters")
    }

    /// Everything that barque makes in a data directory. The records come last, so that a removal
    /// that is cut short can be run again.
    pub fn contents(&self) -> Vec<PathBuf> {
        let directories = [
            "containerd",
            "bin",
            "etcd",
            "etcd-tls",
            "pki",
            "config",
            "logs",
            "set-aside",
            "programs",
            "kubectl-cache",
            "proxy",
            "restoring",
            "run",
        ];
        let kubeconfigs =
            ["admin", "super-admin", "controller-manager", "scheduler", "kubelet"].map(|user| self.kubeconfig(user));
        let records = [
            "repairs.json",
            "node.json",
            "node.json.spare",
            "state.json",
            "state.json.spare",
            "worker.json",
            "worker.json.spare",
            "switch.json",
        ];
        let within = |name: &str| self.root.join(name);
        directories.map(within).into_iter().chain(kubeconfigs).chain(records.map(within)).collect()
    }

    pub fn remembered_cluster(&self) -> PathBuf {
        self.root.join("cluster.json")
    }

    /// The kubeconfig for kubectl, on a machine that has built a cluster over SSH.
    pub fn remembered_kubeconfig(&self) -> PathBuf {
        self.root.join("cluster.conf")
    }

    pub fn registries(&self) -> PathBuf {
        self.config_dir().join("registries")
    }

    /// `name` is `ca.crt`, `client.crt` or `client.key`.
    pub fn external_etcd(&self, name: &str) -> PathBuf {
        self.config_dir().join("external-etcd").join(name)
    }

    pub fn kubectl_cache(&self) -> PathBuf {
        self.root.join("kubectl-cache")
    }

    /// Where `barque proxy`, run by hand, saves a list for each cluster.
    pub fn proxy_lists(&self) -> PathBuf {
        self.root.join("proxy")
    }
}
