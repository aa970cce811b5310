//! `apply` over SSH: turning the hosts that a config file lists into its cluster.

mod binaries;
mod cluster;
mod founding;
mod host;
mod preview;
mod report;
mod survey;
pub mod switch;

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, bail, ensure};
use barque_core::Invalid;
use barque_core::config::Config;
use barque_core::types::names::Name;
use barque_plan::provision::hosts;
use barque_plan::provision::hosts::HostStep;
use host::{Action, Host, failures, on_each};
use serde_json::json;

use super::args::Args;
use crate::cluster::saved_cluster;
use crate::commands::bundle;
use crate::config_spec;
use crate::context::Context;
use crate::host::request::Request;
use crate::host::ssh::STAGED;
use crate::terminal::ui;

pub(super) async fn apply(context: &Context, mut config: Config, args: &Args) -> Result<()> {
    let bundle = args.bundle.as_deref().map(bundle::read_index).transpose()?;
    let own = context.own_node()?.map(|node| saved_cluster::pins(&node.settings()?.ca)).transpose()?;
    let mut hosts =
        survey::all(&config, &binaries::Binaries::find(args.binary.as_deref(), args.bundle.as_deref())?).await?;
    let asked: Vec<_> = hosts
        .iter()
        .map(|host| (host.role, host.description.as_ref().ok().map(|description| description.seen.clone())))
        .collect();
    let runs_etcd = config_spec::spec_of(&config)?.etcd.external.is_none();
    let checked = async {
        let plan = hosts::plan(&asked, runs_etcd)?;
        check_cluster(context, &config, &hosts[plan.lead], own.as_ref()).await.map(|()| plan)
    };
    let plan = match checked.await {
        Ok(plan) => plan,
        Err(reason) => {
            survey::remove_staged_binaries(&hosts).await;
            bail!(Invalid(format!("{reason}. Nothing was changed{}", failures(&hosts))));
        }
    };
    let bundle_id = bundle.as_ref().map(bundle::id);
    for (host, &step) in hosts.iter_mut().zip(&plan.steps) {
        host.step = step;
        host.actions = actions(host, bundle_id.as_ref());
    }
    let is_new = hosts[plan.lead].step == HostStep::Found;
    let version = config_spec::version(&config)?.or(bundle.as_ref().filter(|_| is_new).map(|index| index.kubernetes));
    if let Some(version) = version {
        config.set("version", json!(version));
    }

    let bundled = bundle.map(|index| index.kubernetes);
    let resumed_first = (hosts[plan.lead].step == HostStep::Resume && !args.change.dry_run)
        .then(|| hosts[plan.lead].remote.destination.clone());
    let agreed = async {
        // The preview needs a running cluster, so finish an interrupted `init` first.
        if let Some(destination) = &resumed_first {
            prepare(&mut hosts[plan.lead], args).await.with_context(|| format!("cannot resume {destination}"))?;
        }
        let preview = preview::Preview::make(context, &config, args, &hosts, plan.lead).await?;
        if args.change.dry_run {
            // The bundle is not there yet, and holds every program of its version.
            if bundled != Some(preview.spec.version) {
                preview.get_programs(context, &config, &mut hosts, plan.lead, true).await;
            }
        } else if let Some(question) = preview.question(&hosts) {
            ui::confirm(&question, context.agreed())?;
        }
        anyhow::Ok(preview)
    };
    let agreed = agreed.await;
    if args.change.dry_run || agreed.is_err() {
        survey::remove_staged_binaries(&hosts).await;
    }
    let preview = agreed?;
    let mut changes = preview.changes();
    if !args.change.dry_run {
        let is_due = |host: &Host| !host.actions.is_empty() && resumed_first.as_ref() != Some(&host.remote.destination);
        on_each(&mut hosts, is_due, async |host| prepare(host, args).await).await;
        preview.get_programs(context, &config, &mut hosts, plan.lead, false).await;
        let lead = &hosts[plan.lead];
        ensure!(
            lead.failure.is_none(),
            "the cluster cannot be changed without {}{}",
            lead.remote.destination,
            failures(&hosts)
        );
        let outcome =
            cluster::change(context, &config, args, &mut hosts, plan.lead, preview.id.as_deref(), &mut changes).await;
        outcome.with_context(|| format!("through {}", hosts[plan.lead].remote.destination))?;
    }
    report::print(context, args, hosts, &changes)
}

/// Refuses to act on the wrong cluster, or to create a duplicate. `own` holds the CA pins of this machine's own node.
async fn check_cluster(
    context: &Context,
    config: &Config,
    lead: &Host,
    own: Option<&BTreeSet<String>>,
) -> Result<(), Invalid> {
    if own.is_some_and(|own| own.is_disjoint(&lead.pins())) {
        return Err(Invalid(
            "this machine is a node of another cluster, which commands here act on. Choose another --data-dir".into(),
        ));
    }
    let running =
        lead.description.as_ref().ok().and_then(|description| description.seen.node.as_ref()).map(|node| &node.cluster);
    if let Some((wanted, running)) = config.name.as_ref().zip(running).filter(|(wanted, running)| wanted != running) {
        return Err(Invalid(format!(
            "the file is for the cluster {wanted}, and {} is a control-plane node of {running}",
            lead.remote.destination
        )));
    }
    let name = config.name.as_ref().map_or("barque", Name::as_str);
    let namesake = saved_cluster::load(&context.layout)
        .unwrap_or_default()
        .filter(|known| running.is_none() && known.name.as_str() == name);
    if let Some(known) = namesake
        && let Some(server) = saved_cluster::answering(&known, false).await
    {
        return Err(Invalid(format!(
            "the cluster {name} still answers at {server}, and none of the listed control-plane nodes is in it, so \
             this would found a rival. To move it, list one of its control-plane nodes too for one run. For a second \
             cluster, give it another metadata.name"
        )));
    }
    Ok(())
}

/// What must be done on a host whose step has been planned.
fn actions(host: &Host, bundle_id: Option<&String>) -> Vec<Action> {
    let mut actions = Vec::new();
    if host.remote.program == STAGED {
        actions.push(Action::InstallBarque);
    }
    if let (Some(id), Ok(description)) = (bundle_id, &host.description)
        && !description.bundles.contains(id)
    {
        actions.push(Action::ImportBundle);
    }
    match host.step {
        HostStep::Found => actions.push(Action::FoundCluster),
        HostStep::CoFound | HostStep::Join => actions.push(Action::Join),
        HostStep::Resume => actions.push(Action::Resume),
        HostStep::Keep | HostStep::Unreachable => {}
    }
    actions
}

/// Installs barque and the bundle, and starts the agent if it is new or not running as it should.
async fn prepare(host: &mut Host, args: &Args) -> Result<()> {
    if host.remote.program == STAGED {
        host.remote.ask(&Request::Install).await?;
        host.remote.program = crate::host::ssh::INSTALLED;
    }
    if let Some(bundle) = args.bundle.as_ref().filter(|_| host.actions.contains(&Action::ImportBundle)) {
        host.remote.send_bundle(bundle).await?;
    }
    let has_new_agent = host.step == HostStep::Keep && host.actions.contains(&Action::InstallBarque);
    if host.step == HostStep::Resume || has_new_agent {
        host.remote.ask(&Request::Resume).await?;
    }
    Ok(())
}
