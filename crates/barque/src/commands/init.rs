//! `barque init`.

use anyhow::{Result, bail};
use barque_agent::records::Records;
use barque_artifacts::{EtcdWanted, Shelf, Wanted};
use barque_core::Invalid;
use barque_core::names::Name;
use barque_core::token::{BootstrapToken, OpeningKey};
use barque_core::version::Version;
use barque_pki::{identity, random};
use barque_plan::preflight;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::commands::token::{self, Request};
use crate::context::Context;
use crate::enrol::{self, Enrolment};
use crate::options::{self, CheckOptions, ClusterOptions, HostOptions, confidential};
use crate::{cert_dir, this_host, ui};

#[derive(clap::Args)]
#[command(
    after_help = "CAs and a service-account key that are already in --cert-dir are imported.\nIf init is interrupted, run it again: it carries on."
)]
pub struct Args {
    /// The cluster's name, in kubeconfigs and on its record [default: barque]
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<Name>,
    /// The version of Kubernetes [default: the one in --bin-dir, else barque's own default]
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<Version>,
    /// Accept etcd 3.4, which is all that conda-forge has
    #[arg(long)]
    allow_old_etcd: bool,
    /// The first bootstrap token [default: generated]
    #[arg(long, env = "BARQUE_TOKEN", hide_env_values = true, value_parser = confidential::<BootstrapToken>())]
    token: Option<BootstrapToken>,
    /// How long the first token lasts; 0 is for ever [default: 24h, or 2h if it admits masters]
    #[arg(long, value_name = "TIME", value_parser = options::duration)]
    token_ttl: Option<SignedDuration>,
    /// Let --token admit masters too, with this key of 64 hex digits
    #[arg(long, env = "BARQUE_CERTIFICATE_KEY", hide_env_values = true, value_name = "KEY", value_parser = confidential::<OpeningKey>())]
    certificate_key: Option<OpeningKey>,
    /// Let --token admit masters too, with a generated certificate key
    #[arg(long)]
    upload_certs: bool,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    host: HostOptions,
    #[command(flatten)]
    checks: CheckOptions,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let (enrolment, subject) = match context.own_node()? {
        Some(records) => resume(context, &args, records)?,
        None => found(context, &args).await?,
    };
    if args.checks.dry_run {
        enrolment.print_plan(context, &subject);
        return Ok(());
    }
    ui::say(&format!("Going to {subject}"));
    enrolment.execute(context).await?;

    let api = context.api().await?;
    let admits_masters = args.upload_certs || args.certificate_key.is_some();
    let request = |token, certificate_key| Request {
        token,
        ttl: args.token_ttl,
        description: "made by barque init".into(),
        certificate_key,
    };
    if !admits_masters && args.token.is_some() {
        token::create(&api, request(args.token.clone(), None)).await?;
    }
    let key = args.certificate_key.clone().unwrap_or_else(random::opening_key);
    let invitation = token::create(&api, request(args.token.clone().filter(|_| admits_masters), Some(key))).await?;
    let records = context.required_master()?;
    let text = format!(
        "{} is a master of a running cluster. It has no nodes, so it runs no pods.\n\nA cluster needs three masters to survive the loss of one. On each further master, {}, run:\n\n  {}\n\nThat command gives full control of the cluster: keep it secret.\nOn this host:\n  {}\n  {}",
        records.host().name,
        invitation.validity(),
        invitation.command(),
        context.command("status"),
        context.command("kubeconfig > cluster.conf"),
    );
    context.print(&json!({"name": records.host().name, "address": records.host().address, "kubeconfig": records.layout.kubeconfig("admin"), "controlPlaneJoin": invitation.json()}), &text);
    Ok(())
}

fn resume<'a>(context: &Context, args: &Args, records: Records) -> Result<(Enrolment<'a>, String)> {
    let (state, host, reset) = (&records.copy.state, records.host(), context.command("reset"));
    if !records.copy.has_joined {
        bail!(
            "this host is joining another cluster. Run `barque join` again to finish that, or `{reset}` to give it up"
        );
    }
    let mut stored = this_host::contradictions(&args.host, &records.layout, host);
    stored.extend(
        args.cluster_name
            .as_ref()
            .filter(|name| **name != state.name)
            .map(|_| format!("the cluster name {}", state.name)),
    );
    stored.extend(
        args.kubernetes_version
            .filter(|version| *version != state.spec.version)
            .map(|_| format!("Kubernetes {}", state.spec.version)),
    );
    stored.extend(
        (args.cluster.over(state.spec.clone())? != state.spec).then(|| format!("the settings {}", json!(state.spec))),
    );
    if !stored.is_empty() {
        bail!(Invalid(format!(
            "this host is already a master, with {}. Repeat the earlier flags to carry on, use `barque san add` for further names, or start over with `{reset}`",
            stored.join(" and ")
        )));
    }
    let subject = format!("carry on with {}, which is already a master of the cluster {}", host.name, state.name);
    Ok((Enrolment::resuming(context, &[records], this_host::launcher())?, subject))
}

async fn found<'a>(context: &'a Context, args: &Args) -> Result<(Enrolment<'a>, String)> {
    let programs = context.node_programs()?;
    let ipv4 = args.cluster.services.or(args.cluster.pods).map(|ranges| ranges.primary.addr().is_ipv4());
    let (name, address) = (this_host::name(&args.host)?, this_host::address(&args.host, None, ipv4)?);
    let node = this_host::describe(&args.host, name, address, programs.clone());
    let layout = context.layout.clone().with_cert_dir(node.cert_dir.as_deref());
    let mut findings = this_host::check(&layout, &node.host)?;
    let (version, rival) = tokio::join!(
        enrol::kubernetes_version(args.kubernetes_version, &programs),
        this_host::check_for_existing_cluster(&node.host, args.cluster.endpoint.as_ref())
    );
    let spec = args.cluster.over(options::default_spec(version?, address))?;
    findings.extend(rival.into_iter().chain(preflight::check_network(&spec.network, address)));
    this_host::enforce(findings, &args.checks)?;

    let existing = cert_dir::existing(&layout)?;
    let imported = cert_dir::imported(&existing);
    let keys = if imported.is_empty() {
        String::new()
    } else {
        format!(", with the {} found in {}", barque_core::list(imported), layout.pki().display())
    };
    let subject = format!("found a cluster of Kubernetes {} on {} ({address}){keys}", spec.version, node.host.name);
    let cluster_name = args.cluster_name.clone().map_or_else(|| "barque".parse(), Ok)?;
    let wanted = Wanted {
        kubernetes: spec.version,
        etcd: if args.allow_old_etcd { EtcdWanted::Any } else { EtcdWanted::Supported },
    };
    let write = move |etcd| {
        let keys = identity::complete(existing, spec.key_algorithm, Timestamp::now())?;
        let copy = enrol::founding_copies(cluster_name, spec, etcd, &keys, std::slice::from_ref(&node))?.remove(0);
        Records::new(&context.layout, node, copy).write()
    };
    Ok((
        Enrolment {
            layouts: vec![layout],
            shelf: Shelf::new(programs, wanted),
            launcher: this_host::launcher(),
            writer: Some(Box::new(write)),
        },
        subject,
    ))
}
