//! The requests that are sent over SSH to `barque remote`, and their answers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use barque_core::config::Config;
use barque_core::node::sources::Sources;
use barque_core::node::{Id, Role};
use barque_core::pki::identity::Authority;
use barque_core::spec::ClusterSpec;
use barque_core::state::ClusterState;
use barque_core::state::history::Origin;
use barque_core::types::names::Name;
use barque_core::types::secret::Secret;
use barque_core::types::version::Version;
use barque_plan::provision::hosts::Seen;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::co_founder::Meeting;

/// A config file, with the files that it names.
#[derive(Clone, Serialize, Deserialize)]
pub struct ConfigPayload {
    document: String,
    contents: BTreeMap<String, Secret>,
    manifests: BTreeMap<String, Secret>,
}

impl ConfigPayload {
    pub fn of(config: &Config) -> Self {
        Self {
            document: config.document().to_string(),
            contents: config.contents.clone(),
            manifests: config.manifests.clone(),
        }
    }

    pub fn open(self) -> Result<Config> {
        let mut config = Config::parse("the config", self.document.as_bytes())?;
        config.contents = self.contents;
        config.manifests = self.manifests;
        Ok(config)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Describes the host without changing it. One that is not a node yet must pass the preflight checks.
    Describe {
        role: Role,
        name: Option<Name>,
        address: Option<IpAddr>,
        spec: Box<ClusterSpec>,
        now: Timestamp,
    },
    /// Makes the staged copy the installed one.
    Install,
    Resume,
    /// The JSON of `barque status`, even if it lists faults.
    Status,
    /// The pods on this node whose emptyDir volumes its removal deletes.
    LocalData(Name),
    Programs(Box<Programs>),
    /// The answer is the `Host` that this control-plane node will be.
    MeetFounders(Box<Meeting>),
    StartAsFounder(Box<ClusterState>),
    Run {
        words: Vec<Secret>,
        config: Option<ConfigPayload>,
        sources: Option<Sources>,
        #[serde(default)]
        origin: Option<Origin>,
    },
    /// Runs a command that was typed on another machine. The answer is a [`Printed`].
    Forward {
        words: Vec<Secret>,
        origin: Origin,
        caller: Caller,
    },
    /// Which node of which cluster this host is. The answer is a [`NodeIdentity`].
    Identify,
    /// These two answer with a stream of bytes.
    Logs(LogRequest),
    ReadBackup(String),
}

/// What a forwarded command needs from the machine on which it was typed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Caller {
    /// How barque is called there, for the commands that the result suggests.
    pub program: String,
    /// The CAs in the directory that `rotate ca --cert-dir` names, by file stem.
    pub successors: Vec<(String, Authority)>,
}

/// A command's result in both formats.
#[derive(Serialize, Deserialize)]
pub struct Printed {
    pub json: Value,
    pub text: String,
}

#[derive(Serialize, Deserialize)]
pub struct NodeIdentity {
    pub name: Name,
    pub role: Role,
    pub cluster_id: Option<Id>,
    pub pins: BTreeSet<String>,
    /// Whether its agent runs, and can read etcd.
    pub is_in_touch: bool,
}

#[derive(Serialize, Deserialize)]
pub struct LogRequest {
    pub component: String,
    pub tail: usize,
    pub follow: bool,
}

/// Gets the programs that this host is to run. A dry run keeps none of them.
#[derive(Serialize, Deserialize)]
pub struct Programs {
    pub role: Role,
    pub spec: ClusterSpec,
    /// The cluster's version of etcd, if the cluster exists already.
    pub etcd: Option<Version>,
    pub config: ConfigPayload,
    pub sources: Option<Sources>,
    pub is_dry_run: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub seen: Seen,
    /// The cluster's version of etcd, if the host is a control-plane node.
    pub etcd: Option<Version>,
    pub bundles: Vec<String>,
}
