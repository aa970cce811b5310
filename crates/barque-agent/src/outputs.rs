//! What the loops publish. Each type has one loop that writes it, and any loop may take it as an input.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::Result;
use barque_cluster::etcd::Credentials;
use barque_cluster::etcd::store::Store;
use barque_core::component::Component;
use barque_core::node::settings::{NodeSettings, Renewed};
use barque_core::node::{Host, NodeRecord};
use barque_core::pki::certs::CertificateInfo;
use barque_core::pki::identity::{Identity, KeyedCertificate};
use barque_core::spec::versions::Software;
use barque_core::state::report::{ComponentReport, Standing};
use barque_core::state::rollout::Progress;
use barque_core::state::{ClusterState, Snapshot, StateCopy};
use barque_core::types::version::Version;
use barque_node::state_writer;
use barque_plan::render::certificates::ETCD_HEALTH_CLIENT;
use barque_plan::render::files::Leaves;
use barque_plan::rollout::stages;
use barque_plan::state_edit::SealedEdit;
use barque_plan::supervise::Exit;

/// The cluster's keys, and the certificates that this control-plane node has issued to itself.
#[derive(Clone, PartialEq)]
pub(crate) struct Keys {
    pub identity: Identity,
    pub leaves: Leaves,
}

impl Keys {
    pub fn etcd_credentials(&self) -> Result<Credentials> {
        Ok(Credentials::new(&self.identity.etcd_ca.trusted, &self.leaves[ETCD_HEALTH_CLIENT])?)
    }
}

/// From `control_plane::reconcile`: the state that this control-plane node runs on, and how far it has got with it.
#[derive(Clone, PartialEq)]
pub(crate) struct ControlPlane {
    pub copy: Rc<StateCopy>,
    pub keys: Rc<Keys>,
    pub standing: Standing,
    pub processes: Processes,
    /// The generation and the identity digest of the state whose files are on disk.
    pub rendered: (u64, String),
    /// The certificate that the running API server presents.
    pub served: Option<CertificateInfo>,
    /// The components that run on other settings or keys than they now should.
    pub outdated: BTreeSet<String>,
    pub is_settled: bool,
    pub is_starting: bool,
    pub leads_etcd: bool,
    /// etcd is about to stop, so its leadership must go to another control-plane node.
    pub must_hand_over: bool,
    /// The mark of a rollout whose settings this control-plane node has rolled back, and why.
    pub failure: Option<(u64, String)>,
}

impl ControlPlane {
    pub fn new(copy: StateCopy, keys: Keys, standing: Standing) -> Self {
        Self {
            copy: Rc::new(copy),
            keys: Rc::new(keys),
            standing,
            processes: Processes::default(),
            rendered: Default::default(),
            served: None,
            outdated: BTreeSet::new(),
            is_settled: false,
            is_starting: false,
            leads_etcd: false,
            must_hand_over: false,
            failure: None,
        }
    }

    pub fn state(&self) -> &ClusterState {
        &self.copy.state
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Processes(pub BTreeMap<Component, ProcessStatus>);

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ProcessStatus {
    pub report: ComponentReport,
    pub last_exit: Option<Exit>,
    /// It was asked to stop, and has not exited yet.
    pub is_stopping: bool,
    /// What runs, for the components that `spec.versions` lists.
    pub version: Option<Version>,
}

impl Processes {
    pub fn get(&self, component: Component) -> ProcessStatus {
        self.0.get(&component).cloned().unwrap_or_default()
    }

    pub fn pid(&self, component: Component) -> Option<u32> {
        self.0.get(&component)?.report.pid
    }

    pub fn is_ready(&self, component: Component) -> bool {
        self.0.get(&component).is_some_and(|status| status.report.ready)
    }
}

/// From `etcd::state_watch`.
#[derive(Clone)]
pub(crate) struct EtcdWatch {
    /// An error says why etcd cannot be read.
    pub live: Result<LiveState, String>,
    /// etcd answers, but with a state that this release cannot decode.
    pub is_state_unreadable: bool,
    /// etcd has shown that a restore or a recovery has replaced this cluster.
    pub is_superseded: bool,
}

/// What etcd holds now, and the connection over which it was read.
#[derive(Clone)]
pub(crate) struct LiveState {
    pub store: Store,
    pub snapshot: Snapshot,
}

impl LiveState {
    pub async fn commit_rollout(&self, edit: barque_plan::rollout::Edit, node: &NodeRecord) -> Result<()> {
        let description = format!("{edit:?}");
        if state_writer::commit_sealed(&self.store, &self.snapshot, &SealedEdit::Rollout(edit), node).await? {
            tracing::info!("rollout: {description}");
        }
        Ok(())
    }
}

impl Default for EtcdWatch {
    fn default() -> Self {
        Self { live: Err("connecting to etcd".into()), is_state_unreadable: false, is_superseded: false }
    }
}

impl EtcdWatch {
    pub fn current(&self) -> Option<LiveState> {
        self.live.as_ref().ok().cloned()
    }

    /// Whether this control-plane node leads rollouts, and does the other work that only one control-plane node should
    /// do.
    pub fn is_led_by(&self, host: &Host) -> bool {
        self.live.as_ref().is_ok_and(|live| stages::leader(&live.snapshot) == Some(host))
    }
}

/// From `etcd::membership`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Membership {
    /// What a joining control-plane node is doing.
    pub progress: String,
    /// etcd's members, once the joining control-plane node is among them.
    pub admitted: Option<Vec<Host>>,
    pub failure: Option<String>,
    /// How often it has taken etcd's leadership from a control-plane node that was leaving.
    pub handovers: u32,
}

impl Default for Membership {
    fn default() -> Self {
        Self { progress: "connecting to etcd".into(), admitted: None, failure: None, handovers: 0 }
    }
}

/// From `etcd::reseed`.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Reseeding {
    /// etcd's members, once this control-plane node's empty member may start.
    pub admitted: Option<Vec<Host>>,
    /// This control-plane node has left etcd, so its etcd must not run.
    pub is_unlisted: bool,
}

/// From `supervisor::probes`: the latest result for each component.
pub(crate) type Probes = BTreeMap<Component, Health>;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Health {
    /// The process that was probed.
    pub pid: u32,
    pub fault: Option<Fault>,
    pub served: Option<CertificateInfo>,
    /// The API server publishes service-account keys other than the cluster's.
    pub has_foreign_keys: bool,
    /// On new settings, the API server refuses one of the cluster's own clients. Waiting will not fix that.
    pub refusal: Option<String>,
    pub etcd: Option<EtcdHealth>,
    /// What etcd or containerd says of itself.
    pub version: Option<Version>,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it does not answer")]
    Silent,
    #[error("{0}")]
    Failing(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct EtcdHealth {
    pub percent_used: u8,
    pub leads: bool,
    pub is_learner: bool,
    pub is_full: bool,
}

/// From `control_plane::node_config` or `worker::files`: what running pods takes from the cluster.
#[derive(Clone, PartialEq)]
pub(crate) struct NodeConfig {
    pub settings: NodeSettings,
    /// The kubelet's client certificate.
    pub credentials: KeyedCertificate,
    pub renewed: Renewed,
    /// On a control-plane node. A kubelet reloads this only for clients that send a host name, and an API server sends
    /// none.
    pub serving_certificate: Option<String>,
    pub is_member: bool,
    /// On a control-plane node, its API server has been ready. On a worker, the settings are recent, or were waited
    /// for.
    pub has_api: bool,
    /// A control-plane node's API server listens. It lets kubelets in seconds before it is ready.
    pub admits_kubelets: bool,
}

impl NodeConfig {
    /// Whether a worker's agent has to get it new certificates. A restore takes the count of renewals back.
    pub fn must_renew(&self) -> bool {
        let is_signed = || barque_pki::inspect::leaf_of_any(&self.credentials, &self.settings.signer).is_ok();
        !self.settings.is_foreign && (self.renewed.up_to != self.settings.renewals || !is_signed())
    }
}

/// From `node::runtime`.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct NodeProcesses {
    pub processes: Processes,
    pub progress: Progress,
    /// The versions of runc and the CNI plugins, and of a containerd that is the host's own.
    pub other_versions: BTreeMap<Software, Option<Version>>,
    pub uses_systemd_cgroups: bool,
}

/// From `node::network_policy::compiler`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum PolicyScript {
    /// The policies have not been read since the agent started.
    Unknown,
    NoPolicies,
    Rules(String),
}

/// From `worker::settings`.
#[derive(Clone, PartialEq)]
pub(crate) struct WorkerSettings {
    pub settings: NodeSettings,
    /// The control-plane nodes have answered since the agent started.
    pub is_confirmed: bool,
}

/// From `worker::credentials`.
#[derive(Clone, PartialEq)]
pub(crate) struct Renewal {
    pub credentials: KeyedCertificate,
    pub renewed: Renewed,
}
