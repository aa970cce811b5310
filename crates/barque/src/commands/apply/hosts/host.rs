//! One host that the config file lists, and running work on many of them at once.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use barque_core::config::Config;
use barque_core::config::inventory::Entry;
use barque_core::node::Role;
use barque_core::types::names::Name;
use barque_plan::provision::hosts::HostStep;
use barque_plan::provision::prune::ListedHost;
use futures_util::stream::{self, StreamExt};
use serde_json::Value;

use crate::context::Context;
use crate::host::request::{ConfigPayload, Description, Request};
use crate::host::ssh::AT_ONCE;
use crate::host::ssh::Remote;

/// Work on one host, as the plan and the report name it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    InstallBarque,
    ImportBundle,
    FoundCluster,
    Join,
    Resume,
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // These words also appear in the JSON output.
        formatter.write_str(match self {
            Self::InstallBarque => "install barque",
            Self::ImportBundle => "import the bundle",
            Self::FoundCluster => "found the cluster",
            Self::Join => "join",
            Self::Resume => "resume",
        })
    }
}

pub struct Host {
    pub entry: Entry,
    pub role: Role,
    pub remote: Remote,
    /// What the host says about itself, or why it cannot be reached.
    pub description: Result<Description, String>,
    pub step: HostStep,
    /// What was done to it, or would be.
    pub actions: Vec<Action>,
    pub failure: Option<String>,
}

impl Host {
    pub fn name(&self) -> Option<&Name> {
        self.description.as_ref().ok().map(|description| &description.seen.name).or(self.entry.name.as_ref())
    }

    /// The pins of the CAs that its node trusts. Empty if it is not a node yet.
    pub fn pins(&self) -> BTreeSet<String> {
        self.description
            .iter()
            .flat_map(|description| &description.seen.node)
            .flat_map(|node| node.pins.clone())
            .collect()
    }

    /// The host as the planner sees it.
    pub fn listed(&self) -> ListedHost {
        ListedHost {
            destination: self.remote.destination.clone(),
            name: self.name().cloned(),
            address: self.entry.address.clone(),
            found_address: self.description.as_ref().ok().map(|description| description.seen.api.host.to_string()),
            role: self.role,
            step: self.step,
            has_node: !self.pins().is_empty(),
            failure: self.failure.clone(),
        }
    }

    /// The flags that `init` and `join` share.
    pub fn flags(&self) -> Vec<String> {
        let name = self.name().map(|name| format!("--node-name={name}"));
        name.into_iter()
            .chain(self.entry.own_address().map(|address| format!("--apiserver-advertise-address={address}")))
            .collect()
    }

    pub fn settle(&mut self, outcome: Result<()>) {
        self.failure = self.failure.take().or(outcome.err().map(|error| barque_core::causes(error.as_ref())));
        self.remote.line.end_step(self.failure.is_none());
    }

    /// A line to append to a message, if the work on this host has failed.
    pub fn failure_line(&self) -> Option<String> {
        Some(format!("\n{}: {}", self.remote.destination, self.failure.as_ref()?))
    }
}

pub async fn run_on(
    context: &Context,
    remote: &Remote,
    words: impl IntoIterator<Item = impl Into<String>>,
    config: Option<&Config>,
) -> Result<Value> {
    let words = words.into_iter().map(|word| word.into().into()).collect();
    let (config, origin) = (config.map(ConfigPayload::of), Some(context.origin.clone()));
    remote.ask(&Request::Run { words, config, sources: context.sources(), origin }).await
}

/// Runs `work` concurrently on the hosts that are due, and records each failure. Hosts that failed earlier are skipped.
pub async fn on_each(hosts: &mut [Host], is_due: impl Fn(&Host) -> bool, work: impl AsyncFn(&mut Host) -> Result<()>) {
    let due = hosts.iter_mut().filter(|host| host.failure.is_none() && is_due(host));
    let attempt = async |host: &mut Host| {
        let outcome = work(host).await;
        host.settle(outcome);
    };
    stream::iter(due).for_each_concurrent(AT_ONCE, attempt).await;
}

pub fn failures(hosts: &[Host]) -> String {
    hosts.iter().filter_map(Host::failure_line).collect()
}
