//! `barque init`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use barque_agent::records::{Node, Records};
use barque_artifacts::{EtcdWanted, Program, Shelf, Wanted};
use barque_cluster::api::Api;
use barque_core::Invalid;
use barque_core::config::{Config, TokenConfig};
use barque_core::identity::Identity;
use barque_core::names::Name;
use barque_core::spec::ClusterSpec;
use barque_core::token::{BootstrapToken, OpeningKey};
use barque_core::version::Version;
use barque_pki::{identity, random};
use barque_plan::{node_settings, preflight};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::bundle;
use crate::commands::token::{self, Invitation};
use crate::commands::{config, doctor};
use crate::context::Context;
use crate::enrol::{self, Enrolment};
use crate::options::{CheckOptions, ClusterOptions, HostOptions, confidential};
use crate::{cert_dir, node_health, this_host, ui};

#[derive(clap::Args)]
#[command(
    after_help = "CAs and a service-account key that are already in --cert-dir are imported.\nIf init is interrupted, run it again: it carries on."
)]
pub struct Args {
    /// barque's own config file, or kubeadm's; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The cluster's name, in kubeconfigs and on its record [default: barque]
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<Name>,
    /// The version of Kubernetes [default: the one in --bin-dir, else barque's own default]
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<Version>,
    /// Take the programs and images from this bundle
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// For `apply`, which makes its own
    #[arg(long, hide = true)]
    no_tokens: bool,
    /// Accept etcd 3.4, which is all that conda-forge has
    #[arg(long)]
    allow_old_etcd: bool,
    /// The first bootstrap token [default: generated]
    #[arg(long, env = "BARQUE_TOKEN", hide_env_values = true, value_parser = confidential::<BootstrapToken>())]
    token: Option<BootstrapToken>,
    /// How long the first token lasts; 0 is for ever [default: 24h, or 2h if it admits masters]
    #[arg(long, value_name = "TIME", value_parser = barque_core::config::duration)]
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

pub async fn run(context: &Context, mut args: Args) -> Result<()> {
    let config = args.config.as_deref().map(|path| context.config(path)).transpose()?.unwrap_or_default();
    if !config.inventory.masters.is_empty() {
        ui::warn("init sets up this host alone. `barque apply -f` is what acts on spec.masters and spec.workers");
    }
    args.host.fill(&config.founder, &mut args.checks);
    args.host.cert_dir = args.host.cert_dir.or_else(|| config.cert_dir.clone());
    args.cluster_name = args.cluster_name.or_else(|| config.name.clone());
    args.certificate_key = args.certificate_key.or_else(|| config.founder.certificate_key.clone());
    args.kubernetes_version = args.kubernetes_version.or(config::version(&config)?);
    if let Some(path) = &args.bundle {
        let index = if args.checks.dry_run { bundle::read_index(path)? } else { bundle::import(context, path)? };
        args.kubernetes_version = args.kubernetes_version.or(context.own_node()?.is_none().then_some(index.kubernetes));
    }
    let (enrolment, subject) = match context.own_node()? {
        Some(Node::Master(records)) => resume(context, &args, &config, *records)?,
        Some(Node::Worker(_)) => bail!(Invalid(format!(
            "this host is a worker of another cluster. Run `{}` first",
            context.command("reset")
        ))),
        None => found(context, &args, &config).await?,
    };
    if args.checks.dry_run {
        enrolment.print_plan(context, &subject);
        return Ok(());
    }
    ui::say(&format!("Going to {subject}"));
    enrolment.execute(context).await?;

    let (api, records) = (context.api().await?, context.required_master()?);
    super::apply::settings::store_manifests(&api, &config.manifests).await?;
    let invitations = if args.no_tokens { None } else { Some(invite(&api, &args, &config).await?) };
    let state = node_health::await_node(&Node::Master(Box::new(records.clone()))).await?;
    let spec = &records.copy.state.spec;
    super::apply::settings::apply_manifests(&api, &spec.manifests).await?;
    let Some((for_workers, for_masters)) = invitations else {
        context.print(&json!({"name": records.host().name}), &state);
        return Ok(());
    };
    let expects_dns = records.node.kubelet.is_some() && spec.network.is_complete() && spec.dns.enabled;
    let dns_fault = if expects_dns { node_health::await_dns(&api).await } else { None };
    dns_fault.iter().for_each(|fault| ui::warn(fault));
    let text = format!(
        "{} is a master of a running cluster. {state}\n\nTo add a worker, run this on it {}:\n\n  {}\n\nA cluster needs three masters to survive the loss of one. To add one, run this on it {}.\nIt gives full control of the cluster, so keep it secret:\n\n  {}\n\nOn this host:\n  {}\n  {}",
        records.host().name,
        for_workers.validity(),
        for_workers.command(),
        for_masters.validity(),
        for_masters.command(),
        context.command("status"),
        context.command("kubeconfig > cluster.conf"),
    );
    let (host, kubeconfig) = (records.host(), records.layout.kubeconfig("admin"));
    let verdict = doctor::verdict(context).await;
    let text = format!("{text}\n\n{verdict}");
    context.print(&json!({"doctor": verdict, "name": host.name, "address": host.address, "kubeconfig": kubeconfig, "dnsFault": dns_fault, "workerJoin": for_workers.json(), "controlPlaneJoin": for_masters.json()}), &text);
    Ok(())
}

/// The tokens for workers and for masters. They are one token only if the operator asks for that.
async fn invite(api: &Api, args: &Args, config: &Config) -> Result<(Invitation, Invitation)> {
    let plain = TokenConfig { description: Some("made by barque init".into()), ..TokenConfig::default() };
    let first = config.tokens.first().unwrap_or(&plain).clone();
    let first = TokenConfig { token: args.token.clone().or(first.token), ttl: args.token_ttl.or(first.ttl), ..first };
    for further in config.tokens.iter().skip(1) {
        token::create(api, further.clone(), None).await?;
    }
    let (for_workers, for_masters) =
        if args.upload_certs || args.certificate_key.is_some() { (plain, first) } else { (first, plain) };
    let key = args.certificate_key.clone().unwrap_or_else(random::opening_key);
    tokio::try_join!(token::create(api, for_workers, None), token::create(api, for_masters, Some(key)))
}

fn resume<'a>(context: &Context, args: &Args, config: &Config, records: Records) -> Result<(Enrolment<'a>, String)> {
    let (state, host, reset) = (&records.copy.state, records.host(), context.command("reset"));
    if !records.copy.has_joined {
        bail!(
            "this host is joining another cluster. Run `barque join` again to finish that, or `{reset}` to give it up"
        );
    }
    let mut wanted = args.cluster.over(config.over(&state.spec)?)?;
    wanted.version = args.kubernetes_version.unwrap_or(state.spec.version);
    if wanted.api_server.cert_sans.is_subset(&state.spec.api_server.cert_sans) {
        wanted.api_server.cert_sans = state.spec.api_server.cert_sans.clone();
    }
    let (wanted, held) = (json!(wanted), json!(state.spec));
    let mut stored = this_host::contradictions(&args.host, &records.layout, host);
    stored.extend(
        args.cluster_name
            .as_ref()
            .filter(|name| **name != state.name)
            .map(|_| format!("the cluster name {}", state.name)),
    );
    stored.extend(
        wanted
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, value)| held[key] != **value)
            .map(|(key, _)| format!("spec.{key} set to {}", held[key])),
    );
    if !stored.is_empty() {
        bail!(Invalid(format!(
            "this host is already a master, with {}. Repeat the earlier settings to carry on, change them with `barque apply -f`, or start over with `{reset}`",
            stored.join(" and ")
        )));
    }
    let subject = format!("carry on with {}, which is already a master of the cluster {}", host.name, state.name);
    Ok((Enrolment::resuming(context, &[Node::Master(Box::new(records))], this_host::launcher())?, subject))
}

async fn found<'a>(context: &'a Context, args: &Args, config: &Config) -> Result<(Enrolment<'a>, String)> {
    let programs = context.node_programs()?;
    let ipv4 =
        args.cluster.services.or(args.cluster.pods).or(config.ranges()).map(|ranges| ranges.primary.addr().is_ipv4());
    let (name, address) = (this_host::name(&args.host)?, this_host::address(&args.host, None, ipv4)?);
    let mut node = this_host::describe(&args.host, name, address, programs.clone());
    node.kubelet = this_host::kubelet(&args.host, context.images_dir()?).await?;
    let layout = context.layout.clone().with_cert_dir(node.cert_dir.as_deref());
    let cluster_name = args.cluster_name.clone().map_or_else(|| "barque".parse(), Ok)?;
    let mut spec = args.cluster.over(config.over(&ClusterSpec::new(Version::default(), address))?)?;

    let mut findings = this_host::check(&layout, &node, &node_settings::planned(&cluster_name, &spec))?;
    let (version, rival) = tokio::join!(
        enrol::kubernetes_version(args.kubernetes_version, &programs),
        this_host::check_for_existing_cluster(&node.host, spec.endpoint.as_ref())
    );
    spec.version = version?;
    findings.extend(rival.into_iter().chain(preflight::check_network(&spec.network, address)));
    this_host::enforce(findings, &args.checks)?;
    let existing = cert_dir::existing(&layout)?;
    let shelf = Shelf::new(
        programs,
        Wanted {
            kubernetes: spec.version,
            etcd: if args.allow_old_etcd { EtcdWanted::Any } else { EtcdWanted::Supported },
        },
    );
    let shelf = Shelf { proxy: config::proxy(config, &spec), ..shelf };
    config::check_scheduler(&spec, shelf.clone(), !args.checks.dry_run).await?;

    let imported = cert_dir::imported(&existing);
    let keys = if imported.is_empty() {
        String::new()
    } else {
        format!(", with the {} found in {}", barque_core::list(imported), layout.pki().display())
    };
    let subject = format!("found a cluster of Kubernetes {} on {} ({address}){keys}", spec.version, node.host.name);
    let programs = Program::of_node(&node, spec.network.kube_proxy);
    let files = config.contents.clone();
    if let Some((name, _)) = spec.sealed_files().find(|(_, digest)| !files.contains_key(*digest)) {
        bail!(Invalid(format!("spec.{name} is a digest, and a new cluster needs the file itself: give its path")));
    }
    let writer = enrol::writer(async move |etcd| {
        let keys = Identity { files, ..identity::complete(existing, spec.key_algorithm, Timestamp::now())? };
        if let Some(etcd) = &spec.etcd.external {
            let held = barque_agent::records::connect(&keys, Some(etcd), []).await?.snapshot().await;
            anyhow::ensure!(
                held.is_err(),
                "that etcd holds a cluster of barque's already. Join that one, or give this one an etcd of its own"
            );
        }
        let copy = enrol::founding_copies(cluster_name, spec, etcd, &keys, std::slice::from_ref(&node))?.remove(0);
        Records::new(&context.layout, node, copy).write()
    });
    Ok((Enrolment { layouts: vec![layout], shelf, programs, launcher: this_host::launcher(), writer }, subject))
}
