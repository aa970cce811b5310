//! `barque restore`.

use std::fs::File;

use anyhow::{Result, bail};
use barque_agent::records::{self, Node};
use barque_core::Invalid;
use barque_core::backup::Manifest;
use barque_core::names::Endpoint;
use barque_core::node::NodeRecord;
use barque_core::state::ClusterState;
use barque_host::facts;
use barque_plan::preflight::Finding;
use barque_plan::{epoch, node_settings, preflight};
use futures_util::future::join_all;
use jiff::Timestamp;

use super::backup::{self, Source};
use crate::context::Context;
use crate::options::{CheckOptions, HostOptions};
use crate::rebirth::{self, Workbench};
use crate::{this_host, ui};

#[derive(clap::Args)]
#[command(
    after_help = "Any host will do, under any name and address. It becomes the cluster's only master, and old masters\nthat return are stopped. Whatever data this host had is set aside, not deleted."
)]
pub struct Args {
    /// Make a separate cluster, to try the backup out. The real one is left alone, and so are its backups
    #[arg(long)]
    rehearsal: bool,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    host: HostOptions,
    #[command(flatten)]
    checks: CheckOptions,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let own = match context.own_node()? {
        Some(Node::Worker(_)) => {
            bail!(Invalid(format!("this host is a worker. Run `{}` first", context.command("reset"))))
        }
        Some(Node::Master(_)) if args.rehearsal => {
            bail!(Invalid("this host is a master, and a rehearsal would replace its data. Use another host".into()))
        }
        Some(Node::Master(records)) => Some(*records),
        None => None,
    };
    let bench = Workbench::new(&context.layout)?;
    let manifest = args.source.read(own.as_ref(), Some(File::create_new(bench.snapshot())?)).await?;
    ui::say(&format!("The backup holds {}", backup::describe(&manifest).1));
    let Manifest { state: saved, identity, .. } = &manifest;
    if own.as_ref().is_some_and(|own| own.copy.state.id != saved.id) {
        bail!(Invalid(format!("this host is a master of another cluster. Run `{}` first", context.command("reset"))));
    }
    let node = match &own {
        Some(own) => this_host::moved(&own.node, &args.host)?,
        None => new_node(context, &args, saved).await?,
    };
    let mut state =
        epoch::next(saved, &node.host, own.as_ref().map_or(0, |own| own.copy.state.epoch), Timestamp::now());
    let mut identity = identity.clone();
    let age = |state: &ClusterState| (state.epoch, state.generation);
    if let Some(own) = own.as_ref().filter(|own| age(&own.copy.state) > age(saved)) {
        identity = epoch::with_newer_keys(&mut state.changes, &identity, (&own.copy.state.changes, own.identity()?));
        state.former = own.copy.state.masters.iter().map(|master| master.host.clone()).collect();
    }
    let others: Vec<_> = state.former.iter().filter(|former| former.id != node.host.id).collect();
    if args.rehearsal {
        epoch::set_apart(&mut state, barque_pki::random::id());
    } else if own.is_none()
        && records::connect(&identity, saved.spec.etcd.external.as_ref(), others.iter().copied()).await.is_ok()
    {
        bail!(
            "this cluster still runs, and a restore here would stop it. To try the backup out, pass --rehearsal. To go back in time, run this on one of its masters"
        );
    } else if own.is_none() {
        // If its CAs were rotated since the backup, it cannot be told from a stranger, or be stopped from here.
        let apis: Vec<Endpoint> = others.iter().map(|former| former.api().into()).collect();
        let answering =
            join_all(apis.iter().map(|api| this_host::api_answers_at(Some(api)))).await.into_iter().flatten().next();
        let finding = answering.map(|api| {
            Finding::fatal(
                "existing-cluster",
                format!("a Kubernetes API answers at {api}, where a master of this cluster was. If it is this cluster, stop it first or pass --rehearsal"),
            )
        });
        this_host::enforce(finding.into_iter().collect(), &args.checks)?;
    }
    let loss = match args.rehearsal {
        true => {
            "This starts a separate cluster with the same keys and workloads; keep it away from whatever they write to."
        }
        false => "Every write since then is lost, and every other master of this cluster is stopped for good.",
    };
    if args.checks.dry_run {
        context.print(
            &serde_json::json!({"dryRun": true, "cluster": state.name, "name": node.host.name}),
            &format!("It can be restored here. {loss} Nothing was changed."),
        );
        return Ok(());
    }
    ui::confirm(loss, context.agreed())?;
    let records = rebirth::install(context, node, state, &identity, bench).await?;
    rebirth::start(context, records, "restored").await
}

async fn new_node(context: &Context, args: &Args, saved: &ClusterState) -> Result<NodeRecord> {
    let peer = saved.active().next().map(|master| master.address);
    let address = this_host::address(
        &args.host,
        peer.and_then(facts::source_towards),
        Some(saved.spec.network.services.primary.addr().is_ipv4()),
    )?;
    let mut node = this_host::describe(&args.host, this_host::name(&args.host)?, address, context.node_programs()?);
    node.kubelet = this_host::kubelet(&args.host, context.images_dir()?).await?;
    let mut findings = this_host::check(&context.layout, &node, &node_settings::planned(&saved.name, &saved.spec))?;
    findings.extend(preflight::check_network(&saved.spec.network, address));
    this_host::enforce(findings, &args.checks)?;
    Ok(node)
}
