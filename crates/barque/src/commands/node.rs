//! `barque node`.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use barque_agent::records::Records;
use barque_cluster::wait::{self, Attempt};
use barque_core::Invalid;
use barque_core::names::Name;
use barque_core::node::Id;
use barque_core::state::Phase;
use barque_plan::membership::{self, Edit};
use serde_json::json;

use crate::context::Context;
use crate::ui::{self, Waiting};

const DEADLINE: Duration = Duration::from_secs(90);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Remove a master, alive or dead, from etcd, the balancers and the certificates
    Remove {
        name: Name,
        /// Check that it is safe, but change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

pub async fn run(context: &Context, Command::Remove { name, dry_run }: Command) -> Result<()> {
    let records = context.required_master()?;
    if records.host().is_local() {
        bail!(Invalid(
            "a cluster made by `up` keeps its masters. For another number, make a new one with `up --masters N`".into()
        ));
    }
    let snapshot = records.store().await?.snapshot().await?;
    let Some(target) = snapshot.state.masters.iter().find(|master| master.host.name == name) else {
        let names = barque_core::list(snapshot.state.masters.iter().map(|master| &master.host.name));
        context.print(
            &json!({"name": name, "removed": false}),
            &format!("The cluster has no master named {name}, so there is nothing to remove. It has {names}."),
        );
        return Ok(());
    };
    membership::may_remove(&target.host.id, &snapshot).with_context(|| format!("{name} cannot be removed"))?;
    let left = snapshot.state.active().filter(|host| host.name != name).count();
    let risk = if left < 3 { ", and the loss of any one of those stops it" } else { "" };
    let consequence = format!("Without {name} the cluster has {left} of its masters left{risk}.");
    if dry_run {
        context.print(
            &json!({"dryRun": true, "name": name, "mastersLeft": left}),
            &format!("{name} can be removed. {consequence} Nothing was changed."),
        );
        return Ok(());
    }
    ui::confirm(&consequence, context.agreed())?;
    remove_master(&records, &target.host.id).await?;
    context.print(
        &json!({"name": name, "removed": true}),
        &format!("{name} is removed. If the host still exists, run `barque reset` on it."),
    );
    Ok(())
}

/// Marks the master as leaving, and waits while the other masters' agents do the rest.
pub async fn remove_master(records: &Records, id: &Id) -> Result<()> {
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
