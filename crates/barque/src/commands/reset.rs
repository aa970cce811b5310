//! `barque reset`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use barque_agent::records::{Node, Records};
use barque_agent::{control, teardown};
use barque_artifacts::Program;
use barque_core::layout::Layout;
use barque_host::{files, systemd};
use barque_plan::membership::Unsafe;
use serde_json::json;

use crate::commands::node;
use crate::context::Context;
use crate::{enrol, remembered, ui};

#[derive(clap::Args)]
pub struct Args {
    /// The same as --yes, as kubeadm spells it
    #[arg(short, long)]
    force: bool,
    /// Say what would be deleted, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// For `apply --prune`, which knows the host only by an address
    #[arg(long, hide = true)]
    only_if_named: Option<barque_core::names::Name>,
    /// And only if it trusts one of these CAs
    #[arg(long, hide = true, requires = "only_if_named")]
    only_if_pinned: Vec<String>,
}

/// Deletes these paths, and the data folder too if that leaves it empty.
pub fn delete(paths: impl IntoIterator<Item = PathBuf>, layout: &Layout) -> Result<()> {
    for path in paths {
        for mount in files::remove_tree(&path)? {
            ui::warn(&format!("{} is a mount point, so it was left as it is", mount.display()));
        }
    }
    // It fails if the folder holds anything of anyone else's, which then stays.
    let _ = std::fs::remove_dir(layout.root());
    Ok(())
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let layout = &context.layout;
    // Damaged records are a reason to reset, not an obstacle.
    let own =
        if context.up_layouts()?.is_empty() { Node::load(layout).unwrap_or_default() } else { context.own_node()? };
    let records = if let Some(Node::Master(records)) = &own { Some(records) } else { None };
    if let Some(name) = &args.only_if_named {
        let node = own.as_ref().filter(|node| node.record().host.name == *name);
        let pins = node.map(|node| remembered::pins(&node.settings()?.ca)).transpose()?.unwrap_or_default();
        anyhow::ensure!(
            args.only_if_pinned.iter().any(|pin| pins.contains(pin)),
            "the host at that address is another one"
        );
    }
    let has_unit = systemd::unit_is_for(layout.root()) == Some(true);
    let present: Vec<PathBuf> = layout.contents().into_iter().filter(|path| path.symlink_metadata().is_ok()).collect();
    let folder = layout.root().display();
    // Names such as `logs` and `config` prove nothing: --data-dir may have been mistyped.
    let marks = [
        layout.node_record(),
        layout.state_copy(),
        layout.etcd_data().join("member"),
        layout.backends(),
        layout.worker_copy(),
        layout.programs().join("bundle"),
        layout.programs().join("official"),
        layout.programs().join("conda-forge"),
    ];
    if !has_unit && !marks.iter().any(|mark| mark.exists()) {
        context.print(&json!({"deleted": []}), &format!("{folder} holds no node, so there is nothing to reset."));
        return Ok(());
    }
    if args.dry_run {
        let lines: String = present.iter().map(|path| format!("  {}\n", path.display())).collect();
        context.print(
            &json!({"dryRun": true, "deleted": present}),
            &format!("barque would leave the cluster, stop its processes and pods, undo its network settings, and delete:\n{lines}Nothing was changed."),
        );
        return Ok(());
    }
    let is_last =
        records.is_some_and(|records| records.copy.state.active().all(|master| master.id == records.host().id));
    let loss = if is_last {
        "This is the only master: the cluster and everything stored in it will be gone."
    } else {
        "This takes the host out of its cluster."
    };
    ui::confirm(
        &format!("{loss} Its pods end, and barque's data in {folder} is deleted."),
        args.force || context.agreed(),
    )?;

    let _lock = enrol::lock(layout)?;
    if let Some(records) = records.filter(|_| !is_last) {
        leave(context, records).await?;
    }
    if has_unit {
        systemd::stop_and_remove().await?;
    }
    stop_and_clear(layout, own.as_ref()).await?;
    if let Some(Node::Worker(records)) = &own {
        ui::say(&format!(
            "A worker cannot delete its own Node. If you have not yet, run `barque node remove {}` on a master",
            records.node.host.name
        ));
    }
    if let Some(cert_dir) =
        own.as_ref().and_then(|node| node.record().cert_dir.as_ref()).filter(|folder| folder.exists())
    {
        ui::warn(&format!("{} is your folder, so it was left. It still holds the cluster's keys", cert_dir.display()));
    }
    if layout.backups().exists() {
        ui::warn(&format!("{} was left, with its backups. They hold the cluster's keys", layout.backups().display()));
    }
    context.print(&json!({"deleted": present}), "This host is clean. `barque init` or `barque join` can use it again.");
    Ok(())
}

async fn stop_and_clear(layout: &Layout, own: Option<&Node>) -> Result<()> {
    let ran_pods = teardown::ran_pods(layout);
    let end_pods = async {
        let host_runtime = own.and_then(|node| node.record().kubelet.as_ref()?.host_runtime.as_deref());
        if ran_pods && let Err(error) = teardown::remove_pods(layout, host_runtime).await {
            ui::warn(&format!("some pods may still run ({error}); a reboot ends them"));
        }
    };
    control::stop(std::slice::from_ref(layout), end_pods).await?;
    if ran_pods {
        let network = own.and_then(|node| node.settings().ok()).map(|settings| settings.network);
        let mut kube_proxy = None;
        if let Some(mut shelf) = own.map(Node::shelf) {
            shelf.settings.sources.0.clear();
            kube_proxy = shelf.get(Program::KubeProxy, &ui::Downloads::default()).await.ok().map(|found| found.path);
        }
        delete(teardown::clear_host(layout, network.as_ref(), kube_proxy.as_deref()).await?, layout)?;
    }
    delete(layout.contents(), layout)
}

async fn leave(context: &Context, records: &Records) -> Result<()> {
    let host = records.host();
    if records.copy.state.master(&host.id).is_none() || records.copy.state.is_superseded {
        return Ok(());
    }
    match node::retire(context, records).await {
        Err(error) if matches!(error.downcast_ref(), Some(Unsafe::Quorum(_))) => {
            bail!("this master cannot leave: {error}")
        }
        Err(error) => ui::warn(&format!(
            "could not leave the cluster ({error}). If it still exists, run `barque node remove {}` on another master",
            host.name
        )),
        Ok(()) => ui::say(&format!("{} has left the cluster", host.name)),
    }
    Ok(())
}
