//! Everything that `apply` can check, and must show, before it changes a host or the cluster.

use anyhow::Result;
use barque_core::config::Config;
use barque_core::list;
use barque_core::spec::{ClusterSpec, node_groups};
use barque_core::state::report::ClusterStatus;
use barque_core::stored::Format;
use barque_core::types::names::{Name, San};
use barque_plan::provision::hosts;
use barque_plan::provision::hosts::HostStep;
use barque_plan::provision::prune::Member;
use serde_json::Value;

use super::cluster::{self, Changes};
use super::host::{Host, on_each, run_on};
use crate::cluster::local_data;
use crate::cluster::resource::title;
use crate::commands::apply::args::Args;
use crate::config_spec;
use crate::context::Context;
use crate::host::request::{ConfigPayload, Programs, Request};

const NEW_FORMAT: &str = "Once every node has this release, the built-in pod network enforces NetworkPolicies, and the \
                          control plane and the kubelets restart with hardened defaults, one node at a time.";

pub(super) struct Preview {
    /// The version and the address ranges in it are those that the cluster will have.
    pub spec: ClusterSpec,
    /// The id of the settings plan. A new cluster has none.
    pub id: Option<String>,
    /// The output of `barque apply --dry-run` on the lead.
    settings: Value,
    is_upgrade: bool,
    /// This run updates the last agent of barque 0.1.
    raises_format: bool,
    unlisted: Vec<Name>,
    replaced: Vec<Name>,
    /// The nodes that are removed or replaced, in words.
    removal: Option<String>,
}

impl Preview {
    pub async fn make(context: &Context, config: &Config, args: &Args, hosts: &[Host], lead: usize) -> Result<Self> {
        let spec = config_spec::spec_of(config)?;
        let mut preview = Self {
            spec,
            id: None,
            settings: Value::Null,
            is_upgrade: false,
            raises_format: false,
            unlisted: Vec::new(),
            replaced: Vec::new(),
            removal: None,
        };
        if hosts[lead].step != HostStep::Found {
            preview.ask_the_cluster(context, config, args, hosts, &hosts[lead]).await?;
        }
        let joiners = hosts.iter().filter(|host| host.step.makes_a_node());
        let addresses = joiners.filter_map(|host| match host.description.as_ref().ok()?.seen.api.host {
            San::Ip(address) => Some(address),
            San::Dns(_) => None,
        });
        let staying = if args.prune { 0 } else { preview.unlisted.len() };
        hosts::check_ranges(&preview.spec, addresses, hosts.len() + staying)?;
        node_groups::check_agreement(&preview.spec.node_groups, hosts.iter().filter_map(Host::name).map(Name::as_str))?;
        Ok(preview)
    }

    async fn ask_the_cluster(
        &mut self,
        context: &Context,
        config: &Config,
        args: &Args,
        hosts: &[Host],
        lead: &Host,
    ) -> Result<()> {
        let (cluster, members) = cluster::status(&lead.remote).await?;
        let config = cluster::with_public_addresses(config, hosts, &cluster.settings.public_addresses);
        self.settings = cluster::apply_settings(context, &config, args, &lead.remote, vec!["--dry-run".into()]).await?;
        self.id = self.settings["planId"].as_str().map(str::to_owned);
        self.spec.version = config.version().unwrap_or(cluster.version);
        self.spec.network = cluster.settings.network.clone();
        self.is_upgrade = self.spec.version != cluster.version;
        let comparison = cluster::compare(&members, hosts, args);
        self.unlisted = comparison.unlisted().iter().map(|member| member.name.clone()).collect();
        self.replaced = comparison.replaced().iter().map(|member| member.name.clone()).collect();
        comparison.check_joins(&cluster)?;
        comparison.check_format(&cluster, &self.spec)?;
        comparison.check_hosts_are_identified()?;
        let removed = comparison.to_remove();
        let will_have_newest_format = comparison.left_behind(cluster.format).is_empty();
        self.raises_format = cluster.format == Format::FIRST && will_have_newest_format;
        if !removed.is_empty() {
            self.removal = Some(
                describe_removal(context, &cluster, &removed, &self.replaced, lead, will_have_newest_format).await?,
            );
        }
        Ok(())
    }

    /// Fetches the programs on each host that is to join, and on the lead for an upgrade. A missing program is then
    /// found before any node is removed.
    pub async fn get_programs(
        &self,
        context: &Context,
        config: &Config,
        hosts: &mut [Host],
        lead: usize,
        is_dry_run: bool,
    ) {
        let etcd = hosts[lead].description.as_ref().ok().and_then(|description| description.etcd);
        let lead = hosts[lead].remote.destination.clone();
        let is_due = |host: &Host| host.step.makes_a_node() || (self.is_upgrade && host.remote.destination == lead);
        on_each(hosts, is_due, async |host| {
            let spec = self.spec.clone();
            let config = ConfigPayload::of(config);
            let sources = context.sources();
            let wanted = Programs { role: host.role, spec, etcd, config, sources, is_dry_run };
            host.remote.ask(&Request::Programs(Box::new(wanted))).await.map(drop)
        })
        .await;
    }

    fn plan(&self) -> Option<String> {
        let parts = [self.raises_format.then_some(NEW_FORMAT), self.settings["plan"].as_str(), self.removal.as_deref()];
        let parts: Vec<&str> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| parts.join("\n"))
    }

    /// The whole plan, if it removes or restarts anything.
    pub fn question(&self, hosts: &[Host]) -> Option<String> {
        let needs_consent = self.settings["needsConsent"] == true || self.removal.is_some() || self.raises_format;
        let plan = self.plan().filter(|_| needs_consent)?;
        let busy = hosts.iter().filter(|host| !host.actions.is_empty());
        let work: String =
            busy.map(|host| format!("On {}: {}.\n", host.remote.destination, list(&host.actions))).collect();
        Some(format!("{work}{plan}"))
    }

    pub fn changes(&self) -> Changes {
        let mut changes = Changes {
            plan: self.plan(),
            unlisted: self.unlisted.clone(),
            replaced: self.replaced.clone(),
            ..Changes::default()
        };
        changes.note_settings(&self.settings);
        changes
    }
}

async fn describe_removal(
    context: &Context,
    cluster: &ClusterStatus,
    removed: &[&Member],
    replaced: &[Name],
    lead: &Host,
    will_have_newest_format: bool,
) -> Result<String> {
    let mut pods: Vec<String> = Vec::new();
    for member in removed {
        // Running nodes are removed after the joins, so it does not matter whether that would be safe now.
        if !member.is_up {
            let words = ["node", "remove", "--dry-run", member.name.as_str()];
            run_on(context, &lead.remote, words.into_iter().chain(will_have_newest_format.then_some("--force")), None)
                .await?;
        }
        let answer = lead.remote.ask(&Request::LocalData(member.name.clone())).await?;
        pods.extend(serde_json::from_value::<Vec<String>>(answer["pods"].clone())?);
    }
    let pruned = list(removed.iter().map(|member| &member.name).filter(|name| !replaced.contains(name)));
    let title = title(&cluster.name, cluster.id.as_ref());
    let of_pruned =
        (!pruned.is_empty()).then(|| format!("This removes {pruned} from {title}, and resets those hosts."));
    let of_replaced = replaced.iter().map(|name| {
        format!("{name} is down, and the host of that name is empty. This removes the node from {title}, and joins the host in its place.")
    });
    Ok(of_pruned.into_iter().chain(of_replaced).chain(local_data::describe(&pods)).collect::<Vec<_>>().join("\n"))
}
