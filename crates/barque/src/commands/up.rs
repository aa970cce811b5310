//! `barque up`: several control-plane nodes on this machine's loopback.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use anyhow::{Context as _, Result, bail};
use barque_artifacts::{EtcdWanted, ProgramResolver, Wanted};
use barque_core::Invalid;
use barque_core::node::layout::Layout;
use barque_core::node::sources::ProgramSettings;
use barque_core::node::{NodeRecord, Ports, loopback};
use barque_core::types::version::Version;
use barque_core::types::version::VersionChoice;
use barque_host::{facts, files};
use barque_node::agent_client;
use barque_node::local_state::{LocalMaster, LocalNode};
use barque_pki::identity::{self, Existing};
use barque_plan::components;
use barque_plan::provision::enrol::Launcher;
use barque_plan::provision::preflight;
use serde_json::json;

use crate::commands::doctor;
use crate::context::Context;
use crate::host::enrol::Enrolment;
use crate::host::{enrol, this_host};
use crate::terminal::{shell, ui};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(clap::Args)]
pub struct Args {
    /// How many control-plane nodes to run [default: 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=7))]
    masters: Option<u8>,
    /// The version of Kubernetes; 1.34 is its newest patch [default: the one in --bin-dir, else barque's own default]
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<VersionChoice>,
    /// Print the plan, but change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    if LocalNode::load(&context.layout)?.is_some() {
        bail!(Invalid(format!(
            "{} belongs to this host's own node. Choose another --data-dir",
            context.layout.root().display()
        )));
    }
    if let Some(cluster) = crate::cluster::saved_cluster::load(&context.layout)? {
        bail!(Invalid(format!(
            "commands on {} act on the cluster {}, which `apply` built. Choose another --data-dir",
            context.layout.root().display(),
            cluster.name
        )));
    }
    let load = |layout: &Layout| {
        LocalMaster::load(layout)?.with_context(|| {
            format!(
                "{} has lost its records. Start over with `{}`",
                layout.root().display(),
                context.command("down --purge")
            )
        })
    };
    let existing = context.up_layouts()?.iter().map(load).collect::<Result<Vec<_>>>()?;
    let enrolment = if existing.is_empty() { found(context, &args).await? } else { resume(context, &args, &existing)? };
    let count = enrolment.layouts.len();
    let subject = format!(
        "{count} control-plane node{} of Kubernetes {}",
        if count == 1 { "" } else { "s" },
        enrolment.program_resolver.wanted.kubernetes
    );
    if args.dry_run {
        enrolment.print_plan(context, &format!("run {subject} in {}", context.layout.root().display()));
        return Ok(());
    }
    let began = Instant::now();
    ui::say(&format!(
        "{} {subject} in {}",
        if existing.is_empty() { "Starting" } else { "Resuming" },
        context.layout.root().display()
    ));
    enrolment.execute(context).await?;
    doctor::await_account(context).await;

    let first = context.required_master()?;
    let kubeconfig = first.layout.kubeconfig("admin");
    let text = format!(
        "The control plane is ready, after {:.1} s. It has no nodes, so it runs no pods.\n\nNext:\n  {}\n  {}\n  \
         {}\n\nFor other tools (your ~/.kube/config is untouched):\n  export KUBECONFIG={}",
        began.elapsed().as_secs_f32(),
        context.command("kubectl create namespace demo"),
        context.command("status"),
        context.command("down"),
        shell::quote_path(&kubeconfig)
    );
    let server = format!("https://{}", loopback(first.host().ports.balancer));
    let verdict = doctor::verdict(context).await;
    let text = format!("{text}\n\n{verdict}");
    let document = json!({
        "doctor": verdict,
        "masters": count,
        "version": first.copy.state.spec.version,
        "server": server,
        "kubeconfig": kubeconfig,
        "resumed": !existing.is_empty(),
    });
    context.print(&document, &text);
    Ok(())
}

fn resume<'a>(context: &Context, args: &Args, existing: &[LocalMaster]) -> Result<Enrolment<'a>> {
    let version = existing[0].copy.state.spec.version;
    if args.masters.is_some_and(|count| usize::from(count) != existing.len())
        || args.kubernetes_version.is_some_and(|asked| asked.given(version) != version)
    {
        bail!(Invalid(format!(
            "{} holds a cluster with {} control-plane nodes of Kubernetes {version}. Run `up` without flags to resume \
             it, delete it with `{}`, or choose another --data-dir",
            context.layout.root().display(),
            existing.len(),
            context.command("down --purge")
        )));
    }
    let is_stopped = |records: &&LocalMaster| {
        !agent_client::agent_runs(&records.layout) && agent_client::running_components(&records.layout).is_empty()
    };
    for records in existing.iter().filter(is_stopped) {
        if let Some((port, purpose)) = preflight::ports(&records.node, &records.copy.state.spec.network)
            .into_iter()
            .find(|(port, _)| facts::is_port_busy(loopback(*port)))
        {
            bail!(
                "{} needs port {port} for {purpose}, and another program has it. Stop the one that `ss -ltnp sport = \
                 :{port}` shows",
                records.host().name
            );
        }
    }
    Enrolment::resuming(
        context,
        &existing.iter().map(|records| LocalNode::Master(Box::new(records.clone()))).collect::<Vec<_>>(),
        Launcher::Detached,
    )
}

async fn found<'a>(context: &'a Context, args: &Args) -> Result<Enrolment<'a>> {
    let programs = context.user_programs()?;
    let kubernetes = enrol::kubernetes_version(args.kubernetes_version, &programs, None).await?;
    let names: Vec<String> = (1..=args.masters.unwrap_or(3)).map(|number| format!("m{number}")).collect();
    Ok(Enrolment {
        layouts: names.iter().map(|name| Layout::new(context.layout.local_masters().join(name))).collect(),
        program_resolver: ProgramResolver::new(
            programs.clone(),
            Wanted::for_new_cluster(kubernetes, EtcdWanted::Any, Default::default()),
        ),
        launcher: Launcher::Detached,
        programs: components::programs_of_control_plane(),
        writer: enrol::writer(async move |fetched| {
            write_masters(&context.layout, &local_nodes(&names, &programs)?, kubernetes, &fetched)
        }),
    })
}

fn local_nodes(names: &[String], programs: &ProgramSettings) -> Result<Vec<NodeRecord>> {
    let listeners = facts::free_ports(7 * names.len(), u64::from_str_radix(&barque_pki::random::id().0, 16)?)?;
    let ports = listeners.iter().map(|listener| Ok(listener.local_addr()?.port())).collect::<Result<Vec<u16>>>()?;
    let mut nodes = Vec::new();
    for (name, chunk) in names.iter().zip(ports.as_chunks().0) {
        let [balancer, api, etcd_client, etcd_peer, controller_manager, scheduler, users] = *chunk;
        let ports = Ports { api, etcd_client, etcd_peer, controller_manager, scheduler, balancer, users };
        nodes.push(this_host::new_node(name.parse()?, LOOPBACK, ports, programs.clone()));
    }
    Ok(nodes)
}

/// Writes all nodes' directories and publishes them with one rename, because each node's state lists the others' keys.
fn write_masters(root: &Layout, nodes: &[NodeRecord], kubernetes: Version, fetched: &enrol::Fetched) -> Result<()> {
    let spec = barque_core::spec::ClusterSpec::new(kubernetes, LOOPBACK);
    let keys = identity::complete(Existing::default(), spec.key_algorithm, jiff::Timestamp::now())?;
    let staging = root.run().join("masters");
    files::remove_tree(&staging)?;
    files::create_dir(&staging)?;
    let hosts: Vec<_> = nodes.iter().map(|node| node.host.clone()).collect();
    for (node, copy) in nodes.iter().zip(enrol::founding_copies("barque".parse()?, spec, fetched, &keys, &hosts)?) {
        LocalMaster::new(&Layout::new(staging.join(node.host.name.as_str())), node.clone(), copy).write()?;
    }
    std::fs::rename(&staging, root.local_masters())
        .with_context(|| format!("cannot create {}", root.local_masters().display()))
}
