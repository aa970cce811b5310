//! `barque recover`.

use std::fs::File;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use barque_agent::backups;
use barque_agent::records::{self, Node, Records};
use barque_artifacts::Program;
use barque_cluster::etcd::Client;
use barque_cluster::store::Store;
use barque_cluster::wait::{self, Attempt};
use barque_core::Invalid;
use barque_core::identity::Identity;
use barque_core::node::Host;
use barque_core::state::ClusterState;
use barque_host::process::{Process, marked_command};
use barque_host::{facts, files, logs};
use barque_pki::seal;
use barque_plan::{certificates, epoch};
use jiff::Timestamp;
use serde_json::json;

use crate::context::Context;
use crate::options::HostOptions;
use crate::rebirth::{self, Workbench};
use crate::{this_host, ui};

const NAME: &str = "recovery-etcd";
const START_DEADLINE: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[command(
    after_help = "Use it only when most masters are gone for good: masters that are merely off rejoin by themselves.\nWith several survivors, run it with --dry-run on each, and choose the highest revision."
)]
pub struct Args {
    /// This host's address, if that has changed [default: detected]
    #[arg(long = "apiserver-advertise-address", value_name = "IP")]
    address: Option<IpAddr>,
    /// Show this master's revision, but change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let Some(Node::Master(own)) = context.own_node()? else {
        bail!(Invalid(
            "this host is not a master. Run this on one that survived; if none did, use `barque restore`".into()
        ));
    };
    if own.copy.state.is_founding() && !own.copy.state.former.is_empty() && !args.dry_run {
        return rebirth::start(context, *own, "recovered").await;
    }
    if !own.copy.state.has_own_etcd() {
        bail!(Invalid("this cluster's etcd is external, and is recovered with its own tools. `barque restore` rebuilds the cluster on an etcd of barque's".into()));
    }
    if own.copy.state.is_superseded {
        bail!("the cluster was already restored or recovered elsewhere. Run `barque reset` here, then `barque join`");
    }
    if own.store().await.is_ok() {
        let text = "The cluster has a quorum, so there is nothing to recover. A master that is gone for good is taken out with `barque node remove`.";
        context.print(&json!({"changed": false}), text);
        return Ok(());
    }
    let node = this_host::moved(&own.node, &HostOptions { address: args.address, ..HostOptions::default() })?;
    let bench = Workbench::new(&own.layout)?;
    let (data, revision) = replay(context, &own, &bench).await.context(
        "this master's data is of no use. Try another survivor, or `barque restore` with one of `barque backup list`",
    )?;
    // The data may be a write ahead of the agent's copy, or behind it.
    let newest = if data.generation > own.copy.state.generation { &data } else { &own.copy.state };
    let sealed = &newest.master(&node.host.id).context("this host was removed from the cluster")?.identity;
    let identity = seal::open_identity(sealed, &node.opening_key, &newest.identity_digest)?;

    let others = others(&own, &identity).await?;
    let lines: String = others
        .iter()
        .map(|(host, seen)| {
            format!("\n  {}: {}", host.name, seen.map_or("no answer".into(), |seen| format!("revision {seen}")))
        })
        .collect();
    let loss = format!(
        "{} holds the cluster up to revision {revision}. Any later write, which only other masters had, is lost:{lines}\nThose masters are stopped for good, and must be reset and joined again.",
        node.host.name
    );
    if args.dry_run {
        let seen: serde_json::Value = others.iter().map(|(host, seen)| (host.name.to_string(), json!(seen))).collect();
        context.print(
            &json!({"dryRun": true, "revision": revision, "others": seen}),
            &format!("{loss} Nothing was changed."),
        );
        return Ok(());
    }
    if context.agreed() {
        ui::say(&loss);
    }
    ui::confirm(&loss, context.agreed())?;
    if own.store().await.is_ok() {
        bail!("the cluster has a quorum again, so nothing was changed");
    }
    let state = epoch::next(newest, &node.host, 0, Timestamp::now());
    let records = rebirth::install(context, node, state, &identity, bench).await?;
    rebirth::start(context, records, "recovered").await
}

/// The revision of each other master whose etcd answers.
async fn others<'a>(own: &'a Records, identity: &Identity) -> Result<Vec<(&'a Host, Option<i64>)>> {
    let credentials = records::etcd_credentials(identity)?;
    let ask = async |host: &'a Host| {
        (host, Client::new(host.etcd_client(), &credentials).status().await.ok().map(|status| status.revision))
    };
    Ok(futures_util::future::join_all(own.copy.state.active().filter(|host| host.id != own.host().id).map(ask)).await)
}

/// Lets etcd replay its log on a copy of the data, alone, and leaves a snapshot of the result on the bench.
async fn replay(context: &Context, own: &Records, bench: &Workbench) -> Result<(ClusterState, i64)> {
    let (layout, identity, mut shelf) = (&own.layout, own.identity()?, own.shelf());
    anyhow::ensure!(barque_agent::has_etcd_data(layout), "there is none");
    shelf.settings = context.programs_over(shelf.settings)?;
    let program = shelf.get(Program::Etcd, &ui::Downloads::default()).await?.path;
    Process::find(layout.root(), NAME).inspect(Process::kill);
    files::copy_tree(&layout.etcd_data().join("member"), &bench.folder.join("data/member"))?;

    // The files on disk may have expired, or lack this host's new address.
    let table = certificates::leaves(own.host(), Default::default());
    let claims =
        &table.iter().find(|leaf| leaf.stem == certificates::ETCD_SERVER).context("etcd has no certificate")?.claims;
    let leaf = barque_pki::issue::fresh_leaf(
        &identity.etcd_ca,
        claims,
        Default::default(),
        Timestamp::now(),
        jiff::SignedDuration::from_hours(24),
    )?;
    let pem = bench.folder.join("etcd.pem");
    files::write(&pem, format!("{}{}", leaf.certificate, leaf.key.expose()).as_bytes(), 0o600)?;
    files::write(&bench.folder.join("ca.crt"), identity.etcd_ca.trusted.as_bytes(), 0o600)?;

    let free = facts::free_ports(2, std::process::id().into())?
        .iter()
        .map(std::net::TcpListener::local_addr)
        .collect::<Result<Vec<_>, _>>()?;
    let mut command = marked_command(&program, layout.root(), NAME);
    command.args(["--force-new-cluster", "--logger=zap", "--client-cert-auth", "--peer-client-cert-auth"]);
    command.arg(format!("--data-dir={}", bench.folder.join("data").display()));
    command
        .args(["listen-client", "advertise-client"].map(|flag| format!("--{flag}-urls=https://{}", free[0])))
        .arg(format!("--listen-peer-urls=https://{}", free[1]));
    for prefix in ["", "peer-"] {
        command.args(["cert", "key"].map(|flag| format!("--{prefix}{flag}-file={}", pem.display())));
        command.arg(format!("--{prefix}trusted-ca-file={}", bench.folder.join("ca.crt").display()));
    }
    let log = bench.folder.join("etcd.log");
    let (process, credentials) = (Process::spawn(command, &log)?, records::etcd_credentials(&identity)?);
    let read = async {
        let store = wait::until(START_DEADLINE, async || match Store::connect(&free[..1], &credentials).await {
            Ok(store) => Ok(Attempt::Done(store)),
            Err(error) if process.is_alive() => Ok(Attempt::NotYet(error.to_string())),
            Err(_) => bail!("etcd ends on it: {}", logs::last_words(&log, 0).unwrap_or_default()),
        })
        .await?;
        let (snapshot, revision) = store.read().await?;
        backups::snapshot(store.etcd(), File::create_new(bench.snapshot())?).await?;
        Ok((snapshot.state, revision))
    };
    let outcome = read.await;
    process.stop(Duration::ZERO).await;
    outcome
}
