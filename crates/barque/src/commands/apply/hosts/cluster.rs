//! The steps of `apply` that go through the lead, the control-plane node chosen to change the cluster: creating it,
//! settings, joins and removals.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use barque_core::config::Config;
use barque_core::config::inventory::{SavedCluster, SavedMaster};
use barque_core::node::Role;
use barque_core::state::report::{ClusterStatus, MasterStatus};
use barque_core::types::names::{Endpoint, Name};
use barque_plan::objects::nodes::items;
use barque_plan::provision::hosts::HostStep;
use barque_plan::provision::prune::{Comparison, Member, Step};
use serde::Deserialize;
use serde_json::{Value, json};

use super::host::{Host, on_each, run_on};
use crate::cluster::saved_cluster;
use crate::commands::apply::args::Args;
use crate::context::Context;
use crate::host::request::Request;
use crate::host::ssh::Remote;
use crate::terminal::ui;

#[derive(Default)]
pub(super) struct Changes {
    pub differences: Vec<Value>,
    /// The plan for the settings and the removals, in words.
    pub plan: Option<String>,
    /// The nodes that the settings do not reach, and why.
    pub exceptions: Vec<String>,
    pub deleted_objects: Vec<String>,
    pub pruned: Vec<Name>,
    pub unlisted: Vec<Name>,
    /// The dead nodes whose names empty hosts take over.
    pub replaced: Vec<Name>,
}

pub(super) async fn status(lead: &Remote) -> Result<(ClusterStatus, Vec<Member>)> {
    let document = lead.ask(&Request::Status).await?;
    let cluster = ClusterStatus::deserialize(&document)?;
    let masters = cluster.masters.iter().map(|master| Member {
        name: master.name.clone(),
        address: master.api.host.to_string(),
        is_up: master.report.is_some(),
    });
    let worker = |node: &Value| {
        let name = node["name"]
            .as_str()?
            .parse()
            .ok()
            .filter(|name| node["hasAgent"] == true && cluster.masters.iter().all(|master| master.name != *name))?;
        Some(Member {
            name,
            address: node["addresses"][0].as_str().unwrap_or_default().into(),
            is_up: node["isReady"] == true,
        })
    };
    let members = masters.chain(items(&document["nodes"]).filter_map(worker)).collect();
    Ok((cluster, members))
}

pub(super) fn compare<'a>(members: &'a [Member], hosts: &[Host], args: &Args) -> Comparison<'a> {
    Comparison { members, hosts: hosts.iter().map(Host::listed).collect(), prune: args.prune }
}

/// Adds the listed control-plane nodes' public addresses to the config. The cluster's current ones, `held`, are kept
/// unless the file sets `publicAddresses`.
pub(super) fn with_public_addresses(config: &Config, hosts: &[Host], held: &BTreeMap<Name, Endpoint>) -> Config {
    let masters = hosts.iter().filter(|host| host.role == Role::Master);
    let listed =
        masters.filter_map(|host| Some((host.name()?.to_string(), json!(host.entry.public_address.as_ref()?))));
    let mut addresses = config.get("publicAddresses").cloned().unwrap_or_else(|| json!(held));
    let mut config = config.clone();
    barque_core::merge(&mut addresses, &listed.collect());
    config.set("publicAddresses", addresses);
    config
}

pub(super) async fn apply_settings(
    context: &Context,
    config: &Config,
    args: &Args,
    lead: &Remote,
    mut flags: Vec<String>,
) -> Result<Value> {
    flags.extend(args.prune.then(|| "--prune".into()));
    run_on(context, lead, ["apply".to_owned(), "--file=-".to_owned()].into_iter().chain(flags), Some(config)).await
}

impl Changes {
    /// Records the result of `barque apply` on the lead.
    pub fn note_settings(&mut self, answer: &Value) {
        self.differences = items(&answer["differences"]).cloned().collect();
        let texts = |key: &str| items(&answer[key]).filter_map(Value::as_str).map(str::to_owned).collect();
        (self.exceptions, self.deleted_objects) = (texts("exceptions"), texts("deletedObjects"));
    }
}

/// Carries out the planner's steps. `plan` is the id of the settings plan that was agreed to; a new cluster has none.
pub(super) async fn change(
    context: &Context,
    config: &Config,
    args: &Args,
    hosts: &mut [Host],
    lead: usize,
    plan: Option<&str>,
    changes: &mut Changes,
) -> Result<()> {
    if hosts[lead].step == HostStep::Found {
        super::founding::found(context, config, hosts, lead).await?;
    }
    let (cluster, members) = status(&hosts[lead].remote).await?;
    let config = &with_public_addresses(config, hosts, &cluster.settings.public_addresses);
    let comparison = compare(&members, hosts, args);
    for step in comparison.steps(&[changes.unlisted.as_slice(), &changes.replaced].concat())? {
        match step {
            Step::RemoveDown(down) => remove(context, config, &hosts[lead], &down, changes).await?,
            Step::ApplySettings { skip } => {
                let mut flags: Vec<String> =
                    skip.iter().chain(&args.change.skip).map(|name| format!("--skip={name}")).collect();
                flags.push(plan.map_or("--yes".into(), |id| format!("--plan={id}")));
                flags.push(format!("--timeout={}s", args.change.timeout.as_secs()));
                changes.note_settings(&apply_settings(context, config, args, &hosts[lead].remote, flags).await?);
            }
            Step::JoinNewHosts => join(context, hosts, lead).await?,
            Step::RemoveRunning(running) => {
                // Compare again, since a join may have failed.
                if compare(&members, hosts, args).are_replacements_ready() {
                    remove(context, config, &hosts[lead], &running, changes).await?;
                }
            }
        }
    }
    changes.unlisted = comparison
        .unlisted()
        .iter()
        .map(|member| member.name.clone())
        .filter(|name| !changes.pruned.contains(name))
        .collect();
    save_cluster(context, config, hosts, lead).await?;
    hosts[lead].remote.line.end_step(true);
    Ok(())
}

async fn join(context: &Context, hosts: &mut [Host], lead: usize) -> Result<()> {
    let server = hosts[lead].description.as_ref().ok().context("it did not answer")?.seen.api.to_string();
    let mut invitations = Vec::new();
    for role in [Role::Master, Role::Worker] {
        if !hosts.iter().any(|host| host.role == role && host.step == HostStep::Join) {
            continue;
        }
        let words = ["token", "create", "--ttl=2h", "--description=made by barque apply"]
            .into_iter()
            .chain((role == Role::Master).then_some("--control-plane"));
        invitations.push((role, run_on(context, &hosts[lead].remote, words, None).await?));
    }
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    on_each(
        hosts,
        |host| host.step == HostStep::Join,
        async |host| {
            let (_, invitation) = invitations.iter().find(|(role, _)| *role == host.role).context("it has no token")?;
            let mut words = vec!["join".into(), server.clone(), format!("--token={}", text(&invitation["token"]))];
            words.push(format!("--discovery-ca={}", text(&invitation["ca"])));
            words.extend(
                items(&invitation["caCertHashes"]).map(|pin| format!("--discovery-token-ca-cert-hash={}", text(pin))),
            );
            if let Some(key) = invitation["certificateKey"].as_str() {
                words.extend(["--control-plane".into(), format!("--certificate-key={key}")]);
            }
            run_on(context, &host.remote, words.into_iter().chain(host.flags()), None).await.map(drop)
        },
    )
    .await;
    for (_, invitation) in &invitations {
        run_on(context, &hosts[lead].remote, ["token".into(), "delete".into(), text(&invitation["token"])], None)
            .await?;
    }
    Ok(())
}

/// Removes each node from the cluster, then resets its host if that can be reached.
async fn remove(
    context: &Context,
    config: &Config,
    lead: &Host,
    members: &[Member],
    changes: &mut Changes,
) -> Result<()> {
    let known = saved_cluster::hosts(&context.layout, &lead.pins());
    for member in members {
        run_on(context, &lead.remote, ["node", "remove", "--yes", member.name.as_str()], None).await?;
        if changes.replaced.contains(&member.name) {
            continue;
        }
        changes.pruned.push(member.name.clone());
        let destination =
            known.iter().find(|(name, _)| *name == member.name).map_or(&member.address, |(_, destination)| destination);
        let remote = Remote::new(destination.clone(), &config.inventory.ssh);
        // The address may belong to another host by now, so `reset` must check the node's name and CA.
        let words = ["reset".into(), "--yes".into(), format!("--only-if-named={}", member.name)].into_iter();
        let pins = lead.pins().into_iter().map(|pin| format!("--only-if-pinned={pin}"));
        match run_on(context, &remote, words.chain(pins), None).await {
            Ok(answer) => {
                for path in items(&answer["kept"]).filter_map(Value::as_str) {
                    ui::warn(&format!("{path} on {} still holds backups, keys or data of a cluster", member.name));
                }
            }
            Err(error) => ui::warn(&format!(
                "{} is out of the cluster, but was not reset ({error}). Run `barque reset` on it",
                member.name
            )),
        }
    }
    Ok(())
}

/// Saves the cluster's address and credentials on this machine, so that later commands here act on it.
pub(super) async fn save_cluster(context: &Context, config: &Config, hosts: &[Host], lead: usize) -> Result<()> {
    let (cluster, members) = status(&hosts[lead].remote).await?;
    let kubeconfig = run_on(context, &hosts[lead].remote, ["kubeconfig"], None).await?;
    let (ca, credentials) = saved_cluster::read_kubeconfig(&kubeconfig)?;
    let earlier = saved_cluster::hosts(&context.layout, &hosts[lead].pins());
    let mut named: Vec<(Name, String)> =
        hosts.iter().filter_map(|host| Some((host.name()?.clone(), host.remote.destination.clone()))).collect();
    named.extend(earlier.into_iter().filter(|(name, _)| {
        hosts.iter().all(|host| host.name() != Some(name)) && members.iter().any(|member| member.name == *name)
    }));
    let saved_master = |master: &MasterStatus| SavedMaster {
        name: master.name.clone(),
        api: master.api.clone(),
        public: cluster.settings.public_addresses.get(&master.name).cloned(),
    };
    let saved = SavedCluster {
        ca,
        certificate: credentials.certificate,
        key: credentials.key,
        id: cluster.id.clone(),
        masters: cluster.masters.iter().map(saved_master).collect(),
        servers: cluster.endpoint.iter().chain(cluster.masters.iter().map(|master| &master.api)).cloned().collect(),
        public: cluster
            .masters
            .iter()
            .filter_map(|master| cluster.settings.public_addresses.get(&master.name))
            .cloned()
            .collect(),
        name: cluster.name,
        ssh: config.inventory.ssh.clone(),
        hosts: named,
    };
    saved_cluster::save(&context.layout, &saved)
}
