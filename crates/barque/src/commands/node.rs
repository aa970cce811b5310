//! `barque node`.

mod drain;
mod maintenance;

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use barque_agent::drain::Purpose;
use barque_agent::records::Records;
use barque_cluster::api::Api;
use barque_cluster::wait::{self, Attempt};
use barque_core::Invalid;
use barque_core::names::Name;
use barque_core::node::Id;
use barque_core::state::{Phase, Snapshot};
use barque_plan::membership::{self, Edit};
use barque_plan::nodes::{self, Node};
use jiff::SignedDuration;
use serde_json::json;

use crate::context::{Context, find_record, persist};
use crate::ui::{self, Waiting};

const DEADLINE: Duration = Duration::from_secs(90);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Drain a node, alive or dead, and delete it; a master also leaves etcd and the certificates
    Remove {
        /// The node, as `status` names it
        name: Name,
        /// How long to wait for pods to be evicted
        #[arg(long, value_name = "TIME", default_value = "5m", value_parser = barque_core::config::duration)]
        timeout: SignedDuration,
        /// Delete pods even if a disruption budget forbids it
        #[arg(long)]
        force: bool,
        /// Check that it is safe, but change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Take a node out of service for a reboot, and bring it back
    #[command(subcommand)]
    Maintenance(maintenance::Command),
}

/// What removing this master leads to, if it is safe.
fn master_consequence(name: &Name, id: &Id, snapshot: &Snapshot) -> Result<String> {
    membership::may_remove(id, snapshot).with_context(|| format!("{name} cannot be removed"))?;
    let left = snapshot.state.active().filter(|host| host.id != *id).count();
    let risk = if left < 3 { ", and the loss of any one of those stops it" } else { "" };
    Ok(format!("Without {name} the cluster has {left} of its masters left{risk}."))
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    match command {
        Command::Remove { name, timeout, force, dry_run } => remove(context, name, timeout, force, dry_run).await,
        Command::Maintenance(command) => maintenance::run(context, command).await,
    }
}

async fn remove(context: &Context, name: Name, timeout: SignedDuration, force: bool, dry_run: bool) -> Result<()> {
    let (api, local) = (context.api().await?, context.local_master()?);
    if local.as_ref().is_some_and(|records| records.host().is_local()) {
        bail!(Invalid(
            "a cluster made by `up` keeps its masters. For another number, make a new one with `up --masters N`".into()
        ));
    }
    let node = persist(async || Ok(api.get(&nodes::path(name.as_str())).await?)).await?.as_ref().and_then(Node::read);
    let mut master = None;
    if let Some(records) = &local {
        let snapshot = records.store().await?.snapshot().await?;
        if let Some(id) =
            snapshot.state.masters.iter().find(|master| master.host.name == name).map(|master| master.host.id.clone())
        {
            master = Some((records, master_consequence(&name, &id, &snapshot)?, id));
        }
    } else if node.as_ref().is_some_and(|node| node.is_master)
        || find_record(&api).await?.is_some_and(|(_, cluster)| cluster.masters.iter().any(|master| master.name == name))
    {
        bail!(Invalid(format!(
            "{name} is a master, and must leave etcd. Run this on another of barque's masters, without --kubeconfig"
        )));
    }
    if node.is_none() && master.is_none() {
        context.print(
            &json!({"name": name, "removed": false}),
            &format!("The cluster has no node named {name}, so there is nothing to remove."),
        );
        return Ok(());
    }
    let of_pods = node.as_ref().map(|_| format!("The pods on {name} end, and their emptyDir volumes with them."));
    let consequence =
        of_pods.into_iter().chain(master.as_ref().map(|(_, text, _)| text.clone())).collect::<Vec<_>>().join(" ");
    if dry_run {
        context.print(
            &json!({"dryRun": true, "name": name, "isMaster": master.is_some()}),
            &format!("{name} can be removed. {consequence} Nothing was changed."),
        );
        return Ok(());
    }
    ui::confirm(&consequence, context.agreed())?;
    drain::drain(&api, &name, timeout.unsigned_abs(), Purpose::Removal { overrules_budgets: force }).await?;
    if let Some((records, _, id)) = &master {
        remove_master(records, id).await?;
    }
    delete(&master.map_or(Ok(api), |(records, ..)| other_master(records, &name))?, &name).await?;
    context.print(
        &json!({"name": name, "removed": true}),
        &format!("{name} is removed. If the host still exists, run `barque reset` on it."),
    );
    Ok(())
}

/// A master that removes itself stops its own balancer, and must finish through another.
fn other_master(records: &Records, leaver: &Name) -> Result<Api> {
    let api = barque_agent::records::Node::Master(Box::new(records.clone())).api()?;
    match records.copy.state.active().find(|host| host.name != *leaver).filter(|_| records.host().name == *leaver) {
        Some(other) => Ok(api.rerouted(&other.api().into())?),
        None => Ok(api),
    }
}

async fn delete(api: &Api, name: &Name) -> Result<()> {
    persist(async || Ok(api.delete(&nodes::path(name.as_str())).await?)).await.map(drop)
}

/// Takes this very master out, for `reset`. Its pods are about to end whether or not they can move.
pub async fn retire(context: &Context, records: &Records) -> Result<()> {
    let host = records.host();
    membership::may_remove(&host.id, &records.store().await?.snapshot().await?)?;
    if let Err(error) = async {
        drain::drain(&context.api().await?, &host.name, DEADLINE, Purpose::Removal { overrules_budgets: false }).await
    }
    .await
    {
        ui::warn(&format!("its pods were not all moved: {error}"));
    }
    remove_master(records, &host.id).await?;
    delete(&other_master(records, &host.name)?, &host.name).await
}

/// Marks the master as leaving, and waits while the other masters' agents do the rest.
async fn remove_master(records: &Records, id: &Id) -> Result<()> {
    let mut store = Some(records.store().await?);
    let mut waiting = Waiting::new();
    wait::until(DEADLINE, async || {
        // The member that this command talks to may be the one that is leaving.
        let read = async {
            let held = match store.take() {
                Some(held) => held,
                None => records.store().await?,
            };
            anyhow::Ok((held.snapshot().await?, held))
        };
        let (snapshot, held) = match read.await {
            Ok(read) => read,
            Err(error) => return Ok(waiting.on(error.to_string())),
        };
        let held = store.insert(held);
        let Some(target) = snapshot.state.master(id) else { return Ok(Attempt::Done(())) };
        if target.phase != Phase::Leaving {
            membership::may_remove(id, &snapshot)?;
            if let Err(error) = held.replace(&snapshot, Edit::MarkLeaving(id.clone()).apply(&snapshot.state)).await {
                return Ok(waiting.on(error.to_string()));
            }
        }
        let obstacle =
            membership::may_remove(id, &snapshot).err().map(|reason| format!(": {reason}")).unwrap_or_default();
        anyhow::Ok(waiting.on(format!("waiting for {} to stop serving and leave etcd{obstacle}", target.host.name)))
    })
    .await
}
