//! Where things are in a node's data folder.

use std::path::{Path, PathBuf};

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

    pub fn repair_log(&self) -> PathBuf {
        self.root.join("repairs.json")
    }

    /// `user` is `admin`, `super-admin`, `controller-manager` or `scheduler`, as with kubeadm.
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

    pub fn backends(&self) -> PathBuf {
        self.config_dir().join("backends.json")
    }

    pub fn etcd_data(&self) -> PathBuf {
        self.root.join("etcd")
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

    pub fn programs(&self) -> PathBuf {
        self.root.join("programs")
    }

    /// Where `up` keeps one data folder for each of its masters.
    pub fn local_masters(&self) -> PathBuf {
        self.root.join("masters")
    }

    /// Everything that barque makes in a data folder. The records come last, so that a removal
    /// that is cut short can be run again.
    pub fn contents(&self) -> Vec<PathBuf> {
        let folders = ["etcd", "pki", "config", "logs", "set-aside", "programs", "kubectl-cache", "proxy", "run"];
        let kubeconfigs = ["admin", "super-admin", "controller-manager", "scheduler"].map(|user| self.kubeconfig(user));
        let records = ["repairs.json", "node.json", "node.json.spare", "state.json", "state.json.spare"];
        let within = |name: &str| self.root.join(name);
        folders.map(within).into_iter().chain(kubeconfigs).chain(records.map(within)).collect()
    }

    pub fn kubectl_cache(&self) -> PathBuf {
        self.root.join("kubectl-cache")
    }

    /// Where `barque proxy`, run by hand, saves a list for each cluster.
    pub fn proxy_lists(&self) -> PathBuf {
        self.root.join("proxy")
    }
}
