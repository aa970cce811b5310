//! `apply --adopt` and `hand-back --file`: switching every listed host between kubeadm and barque, over SSH.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, ensure};
use barque_core::Invalid;
use barque_core::config::Config;
use barque_core::node::Role;
use barque_host::files;
use barque_plan::objects::nodes::items;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::binaries::Binaries;
use super::host::run_on;
use super::{cluster, survey};
use crate::cluster::saved_cluster;
use crate::commands::apply::Args;
use crate::context::Context;
use crate::host::request::Request;
use crate::host::ssh::{AT_ONCE, INSTALLED, Remote, STAGED};
use crate::terminal::ui;

struct Listed {
    remote: Remote,
    role: Role,
    /// What the command's dry run said there.
    plan: Value,
}

pub(in crate::commands::apply) async fn adopt_hosts(context: &Context, config: &Config, args: &Args) -> Result<()> {
    let binaries = Binaries::find(args.binary.as_deref(), None)?;
    let Some(hosts) = switch_all(context, config, &binaries, &["adopt"], args.change.dry_run).await? else {
        return Ok(());
    };
    run_on(context, &hosts[0].remote, ["adopt", "--wait"], None).await?;
    let document = report(&hosts);
    drop(hosts);
    cluster::save_cluster(context, config, &survey::all(config, &binaries).await?, 0).await?;
    let text = format!(
        "barque runs the listed hosts. The cluster has the settings that it had under kubeadm, and not the file's. \
         Copy them into the file before you apply it again, or they go back to their defaults:\n  {}\n  {}",
        context.command("config show"),
        context.command("status"),
    );
    context.print(&document, &text);
    Ok(())
}

pub async fn hand_back_hosts(
    context: &Context,
    config: &Config,
    keeps_encryption: bool,
    is_dry_run: bool,
) -> Result<()> {
    let words: Vec<&str> = ["hand-back"].into_iter().chain(keeps_encryption.then_some("--keep-encryption")).collect();
    let Some(hosts) = switch_all(context, config, &Binaries::find(None, None)?, &words, is_dry_run).await? else {
        return Ok(());
    };
    let pins = hosts.iter().flat_map(pins_of).collect();
    if !saved_cluster::hosts(&context.layout, &pins).is_empty() {
        files::remove_tree(&context.layout.remembered_cluster())?;
        files::remove_tree(&context.layout.remembered_kubeconfig())?;
    }
    let document = report(&hosts);
    drop(hosts);
    let text = format!(
        "kubeadm runs the listed hosts. Each still has {INSTALLED}, and the control-plane nodes keep barque's backups, \
         which hold the cluster's keys. Delete those once you no longer need them."
    );
    context.print(&document, &text);
    Ok(())
}

fn pins_of(host: &Listed) -> BTreeSet<String> {
    items(&host.plan["caCertHashes"]).filter_map(Value::as_str).map(str::to_owned).collect()
}

fn report(hosts: &[Listed]) -> Value {
    let entry = |host: &Listed| json!({"host": host.remote.destination, "result": host.plan});
    json!({"hosts": hosts.iter().map(entry).collect::<Value>()})
}

/// Runs the command on every host, once all have passed its dry run. Returns `None` if that is all that was asked for.
async fn switch_all(
    context: &Context,
    config: &Config,
    binaries: &Binaries,
    words: &[&str],
    is_dry_run: bool,
) -> Result<Option<Vec<Listed>>> {
    let inventory = &config.inventory;
    ensure!(
        !inventory.masters.is_empty(),
        Invalid("the file must list the hosts, under spec.masters and spec.workers".into())
    );
    let roles = inventory.masters.iter().map(|_| Role::Master).chain(std::iter::repeat(Role::Worker));
    let listed = |(entry, role): (&barque_core::config::inventory::Entry, Role)| Listed {
        remote: Remote::new(entry.destination(), &inventory.ssh),
        role,
        plan: Value::Null,
    };
    let mut hosts: Vec<Listed> = inventory.entries().zip(roles).map(listed).collect();

    let agreed = agree(context, &mut hosts, binaries, words, is_dry_run).await;
    if is_dry_run || agreed.is_err() {
        stream::iter(&hosts).for_each_concurrent(AT_ONCE, |host| host.remote.remove_staged()).await;
        return agreed.map(|()| None);
    }
    let switch = async |host: &mut Listed| {
        if host.remote.program == STAGED {
            host.remote.ask(&Request::Install).await?;
            host.remote.program = INSTALLED;
        }
        let result = run_on(context, &host.remote, words.iter().copied().chain(["--yes"]), None).await?;
        // A host is compared with the cluster's settings only once the first has been adopted.
        for difference in
            items(&result["differences"]).filter(|&line| items(&host.plan["differences"]).all(|shown| shown != line))
        {
            ui::warn(&format!("{}: {}", host.remote.destination, difference.as_str().unwrap_or_default()));
        }
        barque_core::merge(&mut host.plan, &result);
        Ok(())
    };
    // The control-plane nodes go one at a time, and so does the first worker.
    let alone = hosts.len().min(inventory.masters.len() + 1);
    let (first, rest) = hosts.split_at_mut(alone);
    for batch in first.chunks_mut(1).chain(rest.chunks_mut(AT_ONCE)) {
        on_each(batch, &switch).await.context("the other hosts were left as they are. Run this again to carry on")?;
    }
    Ok(Some(hosts))
}

async fn on_each(hosts: &mut [Listed], work: &impl AsyncFn(&mut Listed) -> Result<()>) -> Result<()> {
    let attempt = async |host: &mut Listed| {
        let outcome = work(host).await;
        host.remote.line.end_step(outcome.is_ok());
        outcome.err().map(|error| format!("\n{}: {}", host.remote.destination, barque_core::causes(error.as_ref())))
    };
    let failures: Vec<Option<String>> = stream::iter(hosts).map(attempt).buffered(AT_ONCE).collect().await;
    let failures: String = failures.into_iter().flatten().collect();
    ensure!(failures.is_empty(), failures);
    Ok(())
}

/// Collects every host's dry run, and prints them or asks.
async fn agree(
    context: &Context,
    hosts: &mut [Listed],
    binaries: &Binaries,
    words: &[&str],
    is_dry_run: bool,
) -> Result<()> {
    let check = async |host: &mut Listed| {
        survey::stage_binary(&mut host.remote, binaries).await?;
        host.plan = run_on(context, &host.remote, words.iter().copied().chain(["--dry-run"]), None).await?;
        let has_other_role = host.plan.get("role").is_some_and(|role| *role != json!(host.role));
        ensure!(!has_other_role, "the file lists it under the wrong one of spec.masters and spec.workers");
        Ok(())
    };
    on_each(hosts, &check).await.context("not every host is ready, so none was changed")?;
    let clusters: Vec<BTreeSet<String>> = hosts.iter().map(pins_of).filter(|pins| !pins.is_empty()).collect();
    ensure!(
        clusters.iter().all(|pins| !pins.is_disjoint(&clusters[0])),
        Invalid("the listed hosts belong to different clusters".into())
    );
    // Only the first control-plane node's settings count.
    let part = |(at, host): (usize, &Listed)| {
        let plan =
            host.plan[if at == 0 { "plan" } else { "planWithoutSettings" }].as_str().or(host.plan["plan"].as_str());
        format!("{}:{}", host.remote.destination, ui::indented(plan.unwrap_or("Nothing is left to do.").lines()))
    };
    let text = hosts.iter().enumerate().map(part).collect::<Vec<_>>().join("\n\n");
    if is_dry_run {
        context.print(&report(hosts), &format!("{text}\n\nNothing was changed."));
        return Ok(());
    }
    ui::confirm(&text, context.agreed())
}
