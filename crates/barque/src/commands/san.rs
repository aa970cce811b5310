//! `barque san`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use barque_cluster::api::Api;
use barque_cluster::wait::{self, Attempt};
use barque_core::names::{Name, San};
use barque_core::report::{ClusterStatus, MasterStatus};
use barque_core::spec::{ApiServerSpec, MAX_EXTRA_NAMES};
use barque_core::state::Phase;
use barque_core::{Invalid, list};
use barque_plan::{record, status};
use serde_json::{Value, json};

use crate::commands::certs;
use crate::context::{Context, cluster_record, persist};
use crate::ui::{self, Waiting};

const DEADLINE: Duration = Duration::from_secs(45);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add names or addresses to every master's certificate, with no restart
    Add(Names),
    /// Remove names that were added
    Remove(Names),
    /// List every name, why it is there, and which masters serve it
    List,
}

#[derive(clap::Args)]
pub struct Names {
    /// DNS names, wildcards or IP addresses
    #[arg(required = true, value_name = "NAME", value_delimiter = ',')]
    names: Vec<San>,
    /// Print the extra names that would result, but change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let api = context.api().await?;
    let (args, adding) = match command {
        Command::Add(args) => (args, true),
        Command::Remove(args) => (args, false),
        Command::List => {
            show(context, &cluster_record(&api).await?.1);
            return Ok(());
        }
    };
    let (extra, changed, generation) = persist(async || edit(&api, &args, adding).await).await?;
    if args.dry_run {
        context.print(
            &json!({"dryRun": true, "extra": extra, "changed": changed}),
            &format!("The extra names would be: {}. Nothing was changed.", list(&extra)),
        );
        return Ok(());
    }
    let away = await_served(&api, generation).await?;
    let mut text = format!(
        "{} {} serves {}.",
        if adding { "Every" } else { "No" },
        if away.is_empty() { "master" } else { "running master" },
        list(&args.names)
    );
    away.iter().for_each(|name| text += &format!("\n{name} is away, and will catch up before it serves again."));
    context.print(&json!({"extra": extra, "changed": changed, "away": away}), &text);
    Ok(())
}

/// One attempt. A write that another has overtaken fails with a conflict, and is made again.
async fn edit(api: &Api, args: &Names, adding: bool) -> Result<(BTreeSet<San>, bool, i64)> {
    let (mut found, status) = cluster_record(api).await?;
    let spec: Option<ApiServerSpec> = serde_json::from_value(found["spec"]["apiServer"].clone())
        .context("the Cluster record's spec.apiServer is invalid; mend it with `kubectl edit clusters.barque.dev`")?;
    let before = spec.unwrap_or_default().cert_sans;
    let mut extra = before.clone();
    for name in &args.names {
        match status.names.get(name).filter(|reason| *reason != "extra") {
            _ if adding => drop(extra.insert(name.clone())),
            Some(reason) if !before.contains(name) => {
                bail!(Invalid(format!("{name} is not an extra name ({reason}), so every certificate keeps it")))
            }
            Some(reason) => {
                ui::warn(&format!("{name} stays in the certificates ({reason})"));
                extra.remove(name);
            }
            None => drop(extra.remove(name)),
        }
    }
    if extra.len() > MAX_EXTRA_NAMES {
        bail!(Invalid(format!("there can be at most {MAX_EXTRA_NAMES} extra names; a wildcard may cover several")));
    }
    let changed = extra != before;
    if changed && !args.dry_run {
        let patch = json!({"metadata": {"resourceVersion": found["metadata"]["resourceVersion"]}, "spec": {"apiServer": {"certSANs": extra}}});
        found = api.merge(&record::path(&status.name), &patch).await?;
    }
    Ok((extra, changed, record::version(&found).generation))
}

/// Returns the masters that are off. They render the latest state before they serve again.
async fn await_served(api: &Api, generation: i64) -> Result<Vec<Name>> {
    let mut waiting = Waiting::new();
    wait::until(DEADLINE, async || {
        let (_, cluster) = cluster_record(api).await?;
        if cluster.observed_generation < generation {
            return Ok(waiting.on("waiting for a master to accept the change".into()));
        }
        if let Some(reason) = &cluster.rejected {
            bail!("the masters reject the Cluster record: {reason}. Mend it with `kubectl edit clusters.barque.dev`, and the change takes effect");
        }
        let active = || cluster.masters.iter().filter(|master| master.phase == Phase::Active);
        if let Some(master) = active().find(|master| status::lags_in_names(master)) {
            return Ok(waiting.on(format!("waiting for {} to serve the new certificate", master.name)));
        }
        let away: Vec<&MasterStatus> = active().filter(|master| master.report.is_none()).collect();
        for master in &away {
            if certs::served_at(&master.api).await.is_ok_and(|served| !served.names.iter().eq(cluster.names.keys())) {
                return Ok(waiting.on(format!(
                    "{} still serves its old certificate, because its agent is not running. The change is saved: start that agent",
                    master.name
                )));
            }
        }
        Ok(Attempt::Done(away.iter().map(|master| master.name.clone()).collect()))
    })
    .await
}

fn show(context: &Context, cluster: &ClusterStatus) {
    let served_by = |name: &San| -> Vec<&Name> {
        let serves = |master: &&MasterStatus| {
            master
                .report
                .as_ref()
                .and_then(|report| report.served.as_ref())
                .is_some_and(|served| served.names.contains(name))
        };
        cluster.masters.iter().filter(serves).map(|master| &master.name).collect()
    };
    let entries: Vec<Value> = cluster
        .names
        .iter()
        .map(|(name, reason)| json!({"name": name, "reason": reason, "servedBy": served_by(name)}))
        .collect();
    let rows = cluster.names.iter().map(|(name, reason)| vec![name.to_string(), reason.clone(), list(served_by(name))]);
    context.print(&json!({"names": entries}), &ui::table(&["NAME", "REASON", "SERVED BY"], rows));
}
