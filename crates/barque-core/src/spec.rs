//! The settings of a cluster: the `spec` of its Cluster resource.
//!
//! Each setting is declared once, as a field of [`ClusterSpec`] or of a struct within it. The config file's reader,
//! `docs/cluster.schema.json` and the CRD are derived from these structs, and a field's doc comment is the description
//! that users read. After a change, run `scripts/generate`. The module `schema` explains the `x-` attributes.

pub mod backup;
mod backup_settings;
mod components;
pub mod extra_args;
mod network;
pub mod node_groups;
pub(crate) mod schema;
pub mod security;
pub mod site;
pub mod versions;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::component::Component;
use crate::pki::certs::{KeyAlgorithm, LEAF_LIFETIME};
use crate::spec::backup_settings::BackupSpec;
pub use crate::spec::components::{ApiServerSpec, ContainerdSpec, EtcdSpec, FlagsOnly, Passthrough, parse_toml};
use crate::spec::extra_args::{Arg, ExtraArgs};
pub use crate::spec::network::{Cni, NetworkSpec, Routing, virtual_ip};
use crate::spec::node_groups::NodeGroups;
use crate::spec::schema::Syntax;
use crate::spec::security::{PodSecurity, SecuritySpec};
use crate::spec::site::{Proxy, Registry};
use crate::spec::versions::Versions;
use crate::types::names::{Endpoint, Name};
use crate::types::period::Period;
use crate::types::version::Version;
use crate::{Invalid, is_default};

/// Go's TLS client refuses a certificate message over 256 KiB; this many names stay well below.
pub const MAX_EXTRA_NAMES: usize = 256;
pub const DEFAULT_IMAGE_REPOSITORY: &str = "registry.k8s.io";
const LARGEST_SPEC: usize = 256 << 10;

/// The settings of a cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ClusterSpec {
    /// The version of Kubernetes.
    pub version: Version,
    /// A name or address that leads to all control-plane nodes, as `HOST[:PORT]`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<Endpoint>,
    /// A free address on the control-plane nodes' network. One of them answers for it, and another takes over when
    /// that one fails.
    #[serde(default, rename = "virtualIP", skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-syntax" = Syntax::VirtualIp))]
    pub virtual_ip: Option<IpAddr>,
    /// Address ranges, and what carries the traffic.
    pub network: NetworkSpec,
    /// Settings for kube-apiserver.
    #[serde(default)]
    #[schemars(extend("x-component" = Component::API_SERVER.name()))]
    pub api_server: ApiServerSpec,
    /// ECDSA-P256, ECDSA-P384, RSA-2048, RSA-3072 or RSA-4096.
    #[serde(default)]
    pub key_algorithm: KeyAlgorithm,
    /// Settings for etcd.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-component" = Component::ETCD.name()))]
    pub etcd: EtcdSpec,
    /// Settings for kube-controller-manager.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-component" = Component::CONTROLLER_MANAGER.name()))]
    pub controller_manager: FlagsOnly,
    /// Any field of KubeSchedulerConfiguration, and extraArgs.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-component" = Component::SCHEDULER.name()))]
    pub scheduler: Passthrough,
    /// Any field of KubeletConfiguration, and extraArgs.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-component" = Component::KUBELET.name()))]
    pub kubelet: Passthrough,
    /// Labels, taints and kubelet settings for some of the nodes, by the group's name.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-key-syntax" = Syntax::Name))]
    pub node_groups: NodeGroups,
    /// Any field of KubeProxyConfiguration, and extraArgs.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-component" = Component::KUBE_PROXY.name()))]
    pub kube_proxy: Passthrough,
    /// Where the pause, CoreDNS and kube-proxy images come from.
    #[schemars(extend("x-syntax" = Syntax::ImageName))]
    pub image_repository: String,
    /// The cluster's DNS.
    pub dns: DnsSpec,
    /// The certificates of the cluster's own components.
    #[serde(default)]
    pub certificates: CertificatesSpec,
    /// Files for every control-plane node, by name. A flag refers to one as `{file: NAME}`. The Cluster resource holds
    /// their digests.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-key-syntax" = Syntax::Name))]
    pub files: BTreeMap<Name, String>,
    /// Scheduled backups, which every control-plane node keeps in its data directory.
    #[serde(default)]
    pub backup: BackupSpec,
    /// Monitoring.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metrics: MetricsSpec,
    /// The address of each control-plane node outside a NAT, as `HOST[:PORT]`, by the node's name.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-key-syntax" = Syntax::Name))]
    pub public_addresses: BTreeMap<Name, Endpoint>,
    /// Files or directories of Kubernetes objects, which are applied and kept. The Cluster resource holds their
    /// digests, and a Secret named after each digest holds the objects.
    #[serde(default, skip_serializing_if = "is_default")]
    pub manifests: Vec<String>,
    /// How nodes pull from each registry, or from `*`.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-key-syntax" = Syntax::RegistryName))]
    pub registries: BTreeMap<String, Registry>,
    /// The proxy for downloads and pulls.
    #[serde(default, skip_serializing_if = "is_default")]
    pub proxy: Option<Proxy>,
    /// Hardened defaults and Pod Security. What a config file leaves out keeps its value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub security: Option<SecuritySpec>,
    /// The versions of the programs other than Kubernetes. What a config file leaves out keeps its value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub versions: Versions,
    /// Settings for the containerd that barque runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub containerd: ContainerdSpec,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsSpec {
    /// Where every agent serves Prometheus metrics over plain HTTP, such as 0.0.0.0:6447.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-syntax" = Syntax::ListenAddress))]
    pub listen: Option<SocketAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CertificatesSpec {
    /// How long each certificate lasts. It is renewed after two thirds of that.
    pub lifetime: Period,
}

impl Default for CertificatesSpec {
    fn default() -> Self {
        Self { lifetime: Period(LEAF_LIFETIME) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DnsSpec {
    /// Whether barque runs CoreDNS.
    pub enabled: bool,
    /// CoreDNS's image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-syntax" = Syntax::ImageName))]
    pub image: Option<String>,
}

/// What a cluster runs whose settings name no version of CoreDNS.
pub const UNSET_COREDNS: Version = Version::new(1, 12, 1);

/// The image has the name that kubeadm gives it, so that a mirror made for kubeadm serves barque too.
pub fn coredns_image(repository: &str, tag: Option<&str>) -> String {
    let directory = if repository == DEFAULT_IMAGE_REPOSITORY { "/coredns" } else { "" };
    format!("{repository}{directory}/coredns:{}", tag.map_or_else(|| format!("v{UNSET_COREDNS}"), str::to_owned))
}

impl ClusterSpec {
    /// The kubelet's settings on this node: the cluster's, with those of its groups on top.
    pub fn kubelet_of(&self, node: &str) -> Passthrough {
        node_groups::overlay(&self.kubelet, &node_groups::of_node(self.node_groups.values(), node).kubelet)
    }

    /// The defaults, for control-plane nodes whose addresses are of this family.
    pub fn new(version: Version, address: IpAddr) -> Self {
        Self {
            version,
            endpoint: None,
            virtual_ip: None,
            network: NetworkSpec::default_for(address),
            api_server: ApiServerSpec::default(),
            key_algorithm: KeyAlgorithm::default(),
            etcd: EtcdSpec::default(),
            controller_manager: FlagsOnly::default(),
            scheduler: Passthrough::default(),
            kubelet: Passthrough::default(),
            node_groups: NodeGroups::new(),
            kube_proxy: Passthrough::default(),
            image_repository: DEFAULT_IMAGE_REPOSITORY.into(),
            dns: DnsSpec { enabled: true, image: None },
            certificates: CertificatesSpec::default(),
            files: BTreeMap::new(),
            backup: BackupSpec::default(),
            metrics: MetricsSpec::default(),
            public_addresses: BTreeMap::new(),
            manifests: Vec::new(),
            registries: BTreeMap::new(),
            proxy: None,
            security: Some(SecuritySpec::FULL),
            versions: Versions::default(),
            containerd: ContainerdSpec::default(),
        }
    }

    pub fn security(&self) -> SecuritySpec {
        self.security.unwrap_or(SecuritySpec::NONE)
    }

    /// The default outlasts kube-proxy's `minSyncPeriod` of 1 s, by which its rules may lag behind the `kubernetes`
    /// Service's endpoints. Format 1 has no `security`, and keeps its 1 s so that replacing barque restarts nothing.
    pub fn drain_seconds(&self) -> i64 {
        let default = if self.security.is_some() { 2 } else { 1 };
        self.api_server.drain_delay.map_or(default, |delay| delay.0.as_secs())
    }

    pub fn coredns_image(&self) -> String {
        let tag = self.versions.core_dns.map(|version| format!("v{version}"));
        self.dns.image.clone().unwrap_or_else(|| coredns_image(&self.image_repository, tag.as_deref()))
    }

    /// Copies the settings that take effect without a restart.
    pub fn take_live(&mut self, from: &Self) {
        self.endpoint.clone_from(&from.endpoint);
        self.virtual_ip = from.virtual_ip;
        self.api_server.cert_sans.clone_from(&from.api_server.cert_sans);
        self.dns.image.clone_from(&from.dns.image);
        self.backup.clone_from(&from.backup);
        self.metrics = from.metrics;
        self.network.routing = from.network.routing;
        self.public_addresses.clone_from(&from.public_addresses);
        self.manifests.clone_from(&from.manifests);
    }

    /// The digest of every file that is sealed with the identity, and the setting that names it.
    pub fn sealed_files(&self) -> impl Iterator<Item = (String, &String)> {
        let external = self.etcd.external.iter().flat_map(|etcd| [&etcd.ca_file, &etcd.cert_file, &etcd.key_file]);
        let of_backups = self.backup.passphrase_file.iter().chain(&self.backup.s3.credentials_file);
        let named = |setting: &'static str| move |digest| (setting.to_owned(), digest);
        let shared = self.files.iter().map(|(name, digest)| (format!("files.{name}"), digest));
        let for_nodes = site::secret_digests(&self.registries, self.proxy.as_ref());
        shared
            .chain(of_backups.map(named("backup")))
            .chain(external.map(named("etcd.external")))
            .chain(for_nodes.map(named("registries or spec.proxy")))
    }

    pub fn sealed_files_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let external =
            self.etcd.external.iter_mut().flat_map(|etcd| [&mut etcd.ca_file, &mut etcd.cert_file, &mut etcd.key_file]);
        let of_backups = self.backup.passphrase_file.iter_mut().chain(&mut self.backup.s3.credentials_file);
        let for_nodes = site::secret_digests_mut(&mut self.registries, self.proxy.as_mut());
        self.files.values_mut().chain(of_backups).chain(external).chain(for_nodes)
    }

    /// The components that take flags from the settings, and those flags.
    fn all_extra_args(&self) -> [(Component, &ExtraArgs); 6] {
        [
            (Component::ETCD, &self.etcd.extra_args),
            (Component::API_SERVER, &self.api_server.extra_args),
            (Component::CONTROLLER_MANAGER, &self.controller_manager.extra_args),
            (Component::SCHEDULER, &self.scheduler.extra_args),
            (Component::KUBELET, &self.kubelet.extra_args),
            (Component::KUBE_PROXY, &self.kube_proxy.extra_args),
        ]
    }

    pub fn extra_args(&self, component: Component) -> Option<&ExtraArgs> {
        self.all_extra_args().into_iter().find_map(|(owner, args)| (owner == component).then_some(args))
    }

    fn validate_args(&self, component: Component, args: &ExtraArgs) -> Result<(), Invalid> {
        for arg in &args.0 {
            // A Cluster resource that was edited by hand has not been through the config reader.
            if Arg::new(component, &arg.name, &arg.value)?.name != arg.name {
                return Err(Invalid(format!(
                    "write {component}'s flag {:?} without leading dashes or underscores",
                    arg.name
                )));
            }
            let problem = match &arg.file {
                Some(_) if matches!(component, Component::KUBELET | Component::KUBE_PROXY) => {
                    "and shared files reach only the control-plane nodes"
                }
                Some(file) if !self.files.contains_key(file) => "which spec.files lacks",
                _ => continue,
            };
            return Err(Invalid(format!(
                "{component}'s --{} names the file {}, {problem}",
                arg.name,
                crate::list(&arg.file)
            )));
        }
        Ok(())
    }

    /// etcd's quota in bytes. Like etcd, this takes zero to mean the default.
    pub fn etcd_quota(&self) -> u64 {
        let set = self.etcd.extra_args.0.iter().rfind(|arg| arg.name == "quota-backend-bytes");
        set.and_then(|arg| arg.value.parse().ok()).filter(|&bytes| bytes > 0).unwrap_or(2 << 30)
    }

    /// Checks the rules that span several fields.
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.api_server.cert_sans.len() > MAX_EXTRA_NAMES {
            return Err(Invalid(format!(
                "there can be at most {MAX_EXTRA_NAMES} extra names; a wildcard may cover several"
            )));
        }
        if serde_json::json!(self).to_string().len() > LARGEST_SPEC {
            return Err(Invalid(
                "the settings are larger than 256 KiB, which is more than every node can be sent".into(),
            ));
        }
        if self.certificates.lifetime.0.as_secs() < 60 {
            return Err(Invalid("certificates.lifetime must be at least 1m".into()));
        }
        if !(1..=25).contains(&self.drain_seconds()) {
            return Err(Invalid("apiServer.drainDelay must be between 1s and 25s".into()));
        }
        if self
            .etcd
            .external
            .as_ref()
            .is_some_and(|etcd| etcd.endpoints.is_empty() || !self.etcd.extra_args.0.is_empty())
        {
            return Err(Invalid("etcd.external needs endpoints, and takes no etcd.extraArgs".into()));
        }
        self.registries.iter().try_for_each(|(name, registry)| registry.validate(name))?;
        if let Some(proxy) = &self.proxy {
            proxy.validate()?;
        }
        let flags = &self.api_server.extra_args;
        let is_overruled =
            flags.has("admission-control-config-file") || flags.lists("disable-admission-plugins", "PodSecurity");
        if is_overruled && self.security().pod_security > PodSecurity::Warn {
            return Err(Invalid(
                "security.podSecurity would have no effect, because apiServer.extraArgs has its own \
                 admission-control-config-file or disables PodSecurity. Remove that flag, or set podSecurity to warn"
                    .into(),
            ));
        }
        if let Some(address) = self.virtual_ip {
            virtual_ip(&address.to_string())?;
            if let Some(range) = self.network.pods.containing(address).or(self.network.services.containing(address)) {
                return Err(Invalid(format!(
                    "the virtual IP {address} lies in {range}, which is for pods or Services. Choose a free address \
                     on the control-plane nodes' subnet"
                )));
            }
        }
        self.backup.validate()?;
        self.containerd.table()?;
        if self.etcd.external.is_some() && self.versions.etcd.is_some() {
            return Err(Invalid("versions.etcd has no effect on an external etcd, so leave it out".into()));
        }
        for (component, args) in self.all_extra_args() {
            self.validate_args(component, args)?;
        }
        for (name, group) in &self.node_groups {
            let checked =
                group.validate().and_then(|()| self.validate_args(Component::KUBELET, &group.kubelet.extra_args));
            checked.map_err(|reason| Invalid(format!("nodeGroups.{name}: {reason}")))?;
        }
        node_groups::check_agreement(&self.node_groups, node_groups::named_nodes(&self.node_groups))?;
        self.network.validate()
    }
}
