//! The state that the control-plane nodes share, which etcd holds under `/barque/`.

pub mod adoption;
pub mod history;
mod phase;
pub mod reboots;
pub mod report;
pub mod rollout;
pub mod users;

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::node::{Host, Id};
use crate::pki::identity::{Identity, Sealed};
use crate::spec::ClusterSpec;
use crate::state::adoption::{Adoption, AdoptionProgress};
use crate::state::report::Report;
use crate::state::rollout::{Change, Changes, Stage};
use crate::state::users::User;
use crate::stored::{Format, Stored};
use crate::types::names::{Endpoint, Name};
use crate::types::version::Version;

pub use crate::state::phase::Phase;

/// The cluster state is one document, which is replaced whole by compare-and-swap.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterState {
    pub id: Id,
    pub name: Name,
    pub epoch: u64,
    /// Every write raises this. It is zero only in the first node's local copy, before etcd has held the state.
    pub generation: u64,
    /// The settings in force since the last rollout ended.
    pub spec: ClusterSpec,
    /// The latest version of the Cluster resource that was accepted.
    pub accepted: Option<RecordVersion>,
    /// The version of etcd that the cluster was created with or last moved to. Every member runs this minor version,
    /// except during a rollout of the next.
    pub etcd_version: Version,
    /// The SHA-256 of the identity. Each node's sealed `identity` must decrypt to something with this digest.
    pub identity_digest: String,
    pub masters: Vec<Master>,
    /// Whether anonymous clients have once been allowed to read `cluster-info`. That is done only
    /// once, so that an operator can take it back.
    pub has_published_cluster_info: bool,
    /// Names the one control-plane node that may be disrupted, or may change etcd's membership. It does not expire.
    #[serde(rename = "turn")]
    pub disruption_lock: Option<Id>,
    pub changes: Changes,
    pub users: Vec<User>,
    /// The control-plane nodes of the previous epoch, until they have been told that it has ended.
    pub former: Vec<Host>,
    /// Whether `restore` or `recover` has begun a later epoch, so that these control-plane nodes must not serve.
    pub is_superseded: bool,
    /// The fields below are written only in format 2, since an agent that does not know them would drop them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Format,
    /// When each node was removed. Such a node still holds a valid certificate, so it is refused by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub removed_nodes: BTreeMap<Name, Timestamp>,
    /// Whether `restore --rehearsal` made this cluster from another cluster's data.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_rehearsal: bool,
    /// Set if kubeadm built this cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adoption: Option<Adoption>,
}

impl ClusterState {
    pub fn is_founding(&self) -> bool {
        self.generation == 0
    }

    /// Whether this is a new, empty cluster. A later epoch always starts from restored data.
    pub fn is_founding_from_nothing(&self) -> bool {
        self.is_founding() && self.former.is_empty()
    }

    /// Whether no API server of this new cluster has been ready yet, so that it holds nothing of a user's.
    pub fn has_never_served(&self) -> bool {
        !self.has_published_cluster_info && self.former.is_empty()
    }

    /// Whether this is the first state of the same new cluster, with other settings. Once a cluster has served, nothing
    /// corrects it, however late a founder arrives with such a state.
    pub fn corrects(&self, held: &Self) -> bool {
        self.id == held.id && self.has_never_served() && held.has_never_served() && self.spec != held.spec
    }

    /// The settings for the components that `stage` restarts on `node`. If `node` is `None`, these are the settings of
    /// a node that the rollout has not yet reached in that stage.
    pub fn spec_for(&self, stage: Stage, node: Option<&Name>) -> &ClusterSpec {
        let is_moved =
            |change: &&Change| change.has_passed(stage) || node.is_some_and(|node| change.has_moved(stage, node));
        self.changes.current.as_ref().filter(is_moved).and_then(|change| change.to.as_ref()).unwrap_or(&self.spec)
    }

    /// The virtual IP, with the port of the API servers.
    pub fn virtual_endpoint(&self) -> Option<Endpoint> {
        Some(Endpoint { host: self.spec.virtual_ip?.into(), port: self.masters.first()?.host.ports.api })
    }

    /// The address that leads to all control-plane nodes, if there is one.
    pub fn endpoint(&self) -> Option<Endpoint> {
        self.spec.endpoint.clone().or_else(|| self.virtual_endpoint())
    }

    pub fn has_own_etcd(&self) -> bool {
        self.spec.etcd.external.is_none()
    }

    /// The settings in force, those being rolled out, and those that wait for a rollout.
    pub fn specs(&self) -> impl Iterator<Item = &ClusterSpec> {
        self.changes.current.iter().flat_map(|change| &change.to).chain(&self.changes.wanted).chain([&self.spec])
    }

    pub fn specs_mut(&mut self) -> impl Iterator<Item = &mut ClusterSpec> {
        let changes = &mut self.changes;
        changes.current.iter_mut().flat_map(|change| &mut change.to).chain(&mut changes.wanted).chain([&mut self.spec])
    }

    pub fn master(&self, id: &Id) -> Option<&Master> {
        self.masters.iter().find(|master| master.host.id == *id)
    }

    pub fn host_named(&self, name: &Name) -> Option<&Host> {
        self.masters.iter().map(|master| &master.host).find(|host| host.name == *name)
    }

    pub fn phase_of(&self, id: &Id) -> Option<Phase> {
        self.master(id).map(|master| master.phase)
    }

    /// The control-plane nodes that serve clients and vote in etcd, whether barque runs them or kubeadm does.
    pub fn in_service(&self) -> impl Iterator<Item = &Host> {
        self.masters.iter().filter(|master| master.phase.is_in_service()).map(|master| &master.host)
    }

    pub fn on_kubeadm(&self) -> impl Iterator<Item = &Host> {
        self.masters.iter().filter(|master| master.phase == Phase::Kubeadm).map(|master| &master.host)
    }

    pub fn adoption_progress(&self) -> Option<&AdoptionProgress> {
        self.adoption.as_ref().map(|adoption| &adoption.progress)
    }

    pub fn is_switching(&self, name: &Name) -> bool {
        self.adoption_progress().is_some_and(|progress| progress.switching.as_ref() == Some(name))
    }

    pub fn active(&self) -> impl Iterator<Item = &Host> {
        self.masters.iter().filter(|master| master.phase == Phase::Active).map(|master| &master.host)
    }
}

impl Stored for ClusterState {
    const KIND: &'static str = "cluster state";
    const FORMAT: u32 = Format::NEWEST.0;

    fn format(&self) -> u32 {
        self.format.0
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Master {
    pub host: Host,
    pub phase: Phase,
    /// The identity, sealed to this control-plane node's key.
    pub identity: Sealed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecordVersion {
    pub uid: String,
    pub generation: i64,
    /// The resource's `resourceVersion`, which orders versions even if the resource was deleted and created again.
    pub revision: u64,
}

/// A node that wants to join the control plane asks the members to dial it, before it changes anything.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReachabilityCheck {
    pub address: IpAddr,
    pub ports: Vec<u16>,
}

impl Stored for ReachabilityCheck {
    const KIND: &'static str = "reachability request";
    const FORMAT: u32 = 1;
}

/// Everything under `/barque/` at one revision.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snapshot {
    pub state: ClusterState,
    /// The revision at which the state was last written, for compare-and-swap.
    pub state_revision: i64,
    /// A report lives as long as its agent's lease, so a missing one means an absent agent.
    pub reports: BTreeMap<Id, Report>,
    pub reachability_checks: BTreeMap<Id, ReachabilityCheck>,
}

/// One entry of etcd's own member list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EtcdMember {
    pub id: u64,
    pub peer_urls: Vec<String>,
    pub is_learner: bool,
}

impl EtcdMember {
    /// Compares peer URLs, because a member has no name until it has started.
    pub fn is(&self, host: &Host) -> bool {
        self.peer_urls.contains(&host.peer_url())
    }
}

/// What a certificate key decrypts: everything that a new control-plane node needs to reach etcd.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinTicket {
    pub identity: Identity,
    pub masters: Vec<Host>,
    pub external_etcd: Option<crate::spec::site::ExternalEtcd>,
}

impl Stored for JoinTicket {
    const KIND: &'static str = "join ticket";
    const FORMAT: u32 = Format::NEWEST.0;

    fn format(&self) -> u32 {
        self.identity.format()
    }
}

/// A control-plane node's copy of the state on disk, from which it boots before etcd can be read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StateCopy {
    pub state: ClusterState,
    /// The identity, sealed to this node's key. A joining node needs it before `state` lists the node.
    pub identity: Sealed,
    /// Once this is true, a state that lacks this node means that it was removed, and not that its join is unfinished.
    pub has_joined: bool,
}

impl Stored for StateCopy {
    const KIND: &'static str = "copy of the cluster state";
    const FORMAT: u32 = Format::NEWEST.0;

    fn format(&self) -> u32 {
        self.state.format()
    }
}
