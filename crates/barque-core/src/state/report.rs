//! What each agent reports about its node, and the status of the whole cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::component::Component;
use crate::node::Id;
use crate::pki::certs::CertificateInfo;
use crate::spec::ClusterSpec;
use crate::state::adoption::{AdoptionProgress, Serving};
use crate::state::history::Revision;
use crate::state::phase::Phase;
use crate::state::reboots::Reboots;
use crate::state::rollout::{ChangeStatus, Failed, Kind, Progress, RolloutDetails};
use crate::stored::{Format, Stored};
use crate::types::names::{Endpoint, Name, San};
use crate::types::version::Version;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    pub barque_version: String,
    pub agent: AgentInfo,
    /// For each other control-plane node that has been dialled from here, the ports that did not answer.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub links: BTreeMap<Name, BTreeSet<u16>>,
    /// The control-plane nodes that kubeadm runs, as seen from here.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub kubeadm_masters: BTreeMap<Name, Serving>,
    /// Whether this node is new to the cluster and has not served yet, though nothing has failed.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub is_starting: bool,
    /// The generation of the state from which this node's files were rendered.
    pub generation: u64,
    pub identity_digest: String,
    /// The key is a plain string, so that a report from a release with more components can still be read.
    pub components: BTreeMap<String, ComponentReport>,
    /// The certificate that the API server presented on the latest handshake.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served: Option<CertificateInfo>,
    /// How much of its quota this member's database takes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_percent_used: Option<u8>,
    /// The control-plane components that still run with old settings or keys.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub outdated: BTreeSet<String>,
    /// Whether this generation's files are written, every control-plane component has stayed ready for a moment,
    /// and the API server shows the certificate that it should.
    pub is_settled: bool,
    pub leads_etcd: bool,
    /// How often this agent has handed etcd's leadership over.
    pub handovers: u32,
    /// The mark of a rollout whose settings this node has rolled back, and the reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<(u64, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backups: Option<BackupReport>,
    /// Set while the cluster has a virtual IP.
    #[serde(rename = "virtualIP", skip_serializing_if = "Option::is_none")]
    pub virtual_ip: Option<VirtualIpReport>,
    /// The rollout's progress on the components that run pods, such as the kubelet.
    pub progress: Progress,
    /// Only the rollout leader sets this.
    #[serde(rename = "outlook", skip_serializing_if = "Option::is_none")]
    pub rollout_details: Option<RolloutDetails>,
    /// The most recent repairs, oldest first.
    pub repairs: Vec<Repair>,
    /// Whatever keeps the agent from doing its work.
    pub problems: Vec<String>,
    /// For each reachability request, what failed; empty if every port answered.
    #[serde(rename = "knocks", skip_serializing_if = "BTreeMap::is_empty")]
    pub reachability_checks: BTreeMap<Id, Vec<String>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VirtualIpReport {
    pub address: IpAddr,
    /// Whether this node answers for the address now.
    pub is_held: bool,
    /// What would keep this node from taking the address, even with a ready API server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
}

/// What every agent reports about itself, on workers too.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AgentInfo {
    /// The newest format that it reads.
    pub reads: Format,
    /// Whether the host has a container runtime of its own, which barque's settings do not affect.
    pub has_own_runtime: bool,
    /// Whether it runs pods on a host that has only cgroup v1.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub has_cgroup_v1: bool,
    /// Whether it joined while kubeadm managed the cluster, and so does not follow barque's settings.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub ignores_settings: bool,
    /// Whether systemd starts this agent at boot, so that the node would come back from a reboot.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub starts_at_boot: bool,
    /// The versions that run on this node, by their keys in `spec.versions`. `None` is a program that does not say.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub runs: BTreeMap<String, Option<Version>>,
}

/// The topic of the problems that do not keep a control-plane node from serving.
pub const BACKUP_TOPIC: &str = "backup";

/// A problem is stored as `TOPIC: TEXT`.
pub fn is_about_backups(problem: &str) -> bool {
    problem.split_once(": ").is_some_and(|(topic, _)| topic == BACKUP_TOPIC)
}

/// How the topic of a failing watch of the API begins.
const WATCH_TOPICS: &str = "watching ";

impl Report {
    /// The first problem that may keep this node from working. Watches fail until the node's API server is ready, so
    /// until then the API server is the fault to name.
    pub fn blocking_problem(&self) -> Option<&String> {
        let is_api_starting = self.is_running(Component::API_SERVER) && !self.is_ready(Component::API_SERVER);
        let is_symptom = |problem: &str| is_api_starting && problem.starts_with(WATCH_TOPICS);
        self.problems.iter().find(|problem| !is_about_backups(problem) && !is_symptom(problem))
    }

    pub fn component(&self, component: Component) -> Option<&ComponentReport> {
        self.components.get(component.name())
    }

    pub fn is_ready(&self, component: Component) -> bool {
        self.component(component).is_some_and(|report| report.ready)
    }

    pub fn is_running(&self, component: Component) -> bool {
        self.component(component).is_some_and(|report| report.pid.is_some())
    }

    /// Whether this node serves clients, so that another control-plane node may be stopped.
    pub fn serves(&self) -> bool {
        self.is_ready(Component::ETCD) && self.is_ready(Component::API_SERVER)
    }
}

impl Stored for Report {
    const KIND: &'static str = "report";
    const FORMAT: u32 = 1;
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ComponentReport {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    pub ready: bool,
    /// How often it has exited unexpectedly since this agent started.
    pub restarts: u32,
    /// How many such exits came in a row, with no steady run between them.
    pub failures: u32,
    /// Why it is not ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

/// Something that an agent found broken and repaired.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Repair {
    pub time: Timestamp,
    pub kind: RepairKind,
    pub summary: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set_aside: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RepairKind {
    File,
    Address,
    EtcdData,
    EtcdSpace,
    Record,
    Process,
}

impl std::fmt::Display for Repair {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.summary)?;
        match &self.set_aside {
            Some(kept) => write!(f, "; what was there is in {}", kept.display()),
            None => Ok(()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupReport {
    /// When the newest backup on this node's disk was taken.
    pub latest: Option<Timestamp>,
    /// When the next backup is due. Missing while the schedule is off.
    pub due: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RepairLog(pub Vec<Repair>);

impl Stored for RepairLog {
    const KIND: &'static str = "repair log";
    const FORMAT: u32 = 1;
}

/// The `status` of the Cluster resource.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    pub name: Name,
    /// Missing if a control-plane node of barque 0.1 wrote this status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<Id>,
    #[serde(default)]
    pub format: Format,
    /// When a control-plane node wrote this. Missing in format 1, and in what an agent answers on its socket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub is_rehearsal: bool,
    /// Set if kubeadm built the cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adoption: Option<AdoptionProgress>,
    pub version: Version,
    /// The version of etcd that the cluster was created with or last moved to. Missing in format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etcd_version: Option<Version>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<Endpoint>,
    /// The latest generation of the Cluster resource that was accepted or rejected.
    pub observed_generation: i64,
    /// Why that generation was rejected. The settings accepted before it stay in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejected: Option<String>,
    pub state_generation: u64,
    /// The settings that are in force on every node.
    pub settings: ClusterSpec,
    /// Settings that were accepted, and are not yet in force everywhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wanted: Option<ClusterSpec>,
    pub identity_digest: String,
    /// Every name that the API certificates must hold, and why.
    pub names: BTreeMap<San, String>,
    pub masters: Vec<MasterStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<ChangeStatus>,
    /// The rollouts that wait for the current one to end.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queued: Vec<Kind>,
    /// How many rollouts have begun.
    pub changes_begun: u64,
    /// For each kind, the requested count when its latest rollout began.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub begun: BTreeMap<Kind, u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_failed: Option<Failed>,
    /// The control-plane node that holds the disruption lock.
    #[serde(rename = "turn", default, skip_serializing_if = "Option::is_none")]
    pub disruption_lock: Option<Name>,
    /// The control-plane nodes for which maintenance was requested.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub maintenance: BTreeSet<Name>,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub reboots: Reboots,
    /// Whether labels or taints that no group sets any more are still being removed.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub has_former_groups: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Revision>,
}

impl ClusterStatus {
    /// Uses the nodes' public addresses for a client outside the NAT, which cannot reach their internal ones. A client
    /// whose `entry` is a public address counts as outside.
    #[must_use]
    pub fn as_seen_from(mut self, entry: &Endpoint, is_outside: bool) -> Self {
        let public = &self.settings.public_addresses;
        if is_outside || public.values().any(|address| address == entry) {
            for master in &mut self.masters {
                if let Some(address) = public.get(&master.name) {
                    master.api = address.clone();
                }
            }
        }
        self
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MasterStatus {
    pub name: Name,
    pub api: Endpoint,
    pub phase: Phase,
    /// Whether its API server presents exactly the names that the state asks for.
    pub serves_all_names: bool,
    /// Missing while its agent is absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<Report>,
    /// How the agents see a node that kubeadm runs. Missing if none has looked yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serving: Option<Serving>,
}

impl MasterStatus {
    pub fn is_etcd_up(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.is_ready(Component::ETCD))
            || self.serving.is_some_and(|seen| seen.etcd)
    }
}

/// What an agent answers on its socket. It needs neither quorum nor an API server.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentStatus {
    pub report: Report,
    pub standing: Standing,
    /// The status according to the latest state that the agent has seen. Workers have none.
    pub cluster: Option<ClusterStatus>,
    /// Why etcd cannot be read, if it cannot. The other control-plane nodes' reports are then missing.
    pub store_error: Option<String>,
    /// Whether etcd answers, but holds a state that this agent cannot decode.
    #[serde(default)]
    pub is_state_unreadable: bool,
}

impl Stored for AgentStatus {
    const KIND: &'static str = "agent status";
    const FORMAT: u32 = 1;
}

/// Whether this node is a working member of the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Standing {
    /// The text says what the node is doing or waiting for.
    Joining(String),
    Member,
    /// The agent has stopped its components and needs an operator. The text says why.
    Halted(String),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failing_watch_blocks_unless_the_api_server_is_still_starting() {
        let blocks = |problem: &str, pid, ready| {
            let api_server = ComponentReport { pid, ready, ..Default::default() };
            let components = [(Component::API_SERVER.name().into(), api_server)].into();
            Report { problems: vec![problem.into()], components, ..Default::default() }.blocking_problem().is_some()
        };
        let watch = "watching network policies: cannot follow networkpolicies: the API server answered 403";
        assert!(!blocks(watch, Some(7), false));
        assert!(blocks(watch, Some(7), true));
        assert!(blocks(watch, None, false));
        assert!(blocks("certificates: no space left on device", Some(7), false));
    }
}
