//! `barque init`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use barque_artifacts::{EtcdWanted, ProgramResolver, Wanted};
use barque_cluster::api::Api;
use barque_cluster::wait::{self, Attempt};
use barque_core::Invalid;
use barque_core::api::cluster::Cluster;
use barque_core::config::{Config, TokenConfig};
use barque_core::node::Host;
use barque_core::pki::identity::Identity;
use barque_core::pki::token::{BootstrapToken, OpeningKey};
use barque_core::spec::ClusterSpec;
use barque_core::state::ClusterState;
use barque_core::state::report::ClusterStatus;
use barque_core::types::names::Name;
use barque_core::types::secret::Secret;
use barque_core::types::version::Version;
use barque_core::types::version::VersionChoice;
use barque_node::local_state::{LocalMaster, LocalNode};
use barque_pki::{identity, random};
use barque_plan::objects::node_settings;
use barque_plan::provision::preflight;
use barque_plan::versions::minors;
use barque_plan::{components, deletion};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::bundle;
use crate::cluster::client::ClusterClient;
use crate::cluster::{node_health, virtual_ip};
use crate::commands::doctor;
use crate::commands::token::{self, Invitation};
use crate::context::Context;
use crate::host::checks;
use crate::host::enrol::Enrolment;
use crate::host::{cert_dir, co_founder, enrol, this_host};
use crate::options::{CheckOptions, ClusterOptions, HostOptions, confidential};
use crate::terminal::ui;
use crate::{config_file, config_spec};

const SLOWEST_START: Duration = Duration::from_secs(240);
const PROMPT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "CAs and a service-account key that are already in --cert-dir are imported.\nIf init is \
                        interrupted, run it again: it carries on.")]
pub struct Args {
    /// barque's own config file, or kubeadm's; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The cluster's name, in kubeconfigs and on its Cluster resource [default: barque]
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<Name>,
    /// The version of Kubernetes; 1.34 is its newest patch [default: the one in --bin-dir, else barque's own default]
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<VersionChoice>,
    /// Take the programs and images from this bundle
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Create no tokens; `apply` creates its own
    #[arg(long, hide = true)]
    no_tokens: bool,
    /// For `apply`: the other founders, as a list in JSON. Prints the cluster's first state, and starts nothing
    #[arg(long, hide = true, value_parser = |text: &str| serde_json::from_str::<CoFounders>(text))]
    co_founders: Option<CoFounders>,
    /// Accept etcd 3.4, which is all that conda-forge has
    #[arg(long)]
    allow_old_etcd: bool,
    /// The first bootstrap token [default: generated]
    #[arg(long, env = "BARQUE_TOKEN", hide_env_values = true, value_parser = confidential::<BootstrapToken>())]
    token: Option<BootstrapToken>,
    /// How long the first token lasts; 0 is for ever [default: 24h, or 2h if it admits control-plane nodes]
    #[arg(long, value_name = "TIME", value_parser = barque_core::config::duration)]
    token_ttl: Option<SignedDuration>,
    /// Let --token admit control-plane nodes too, with this key of 64 hex digits
    #[arg(
        long,
        env = "BARQUE_CERTIFICATE_KEY",
        hide_env_values = true,
        value_name = "KEY",
        value_parser = confidential::<OpeningKey>()
    )]
    certificate_key: Option<OpeningKey>,
    /// Let --token admit control-plane nodes too, with a generated certificate key, and print their join command
    #[arg(long)]
    upload_certs: bool,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    host: HostOptions,
    #[command(flatten)]
    checks: CheckOptions,
}

#[derive(Clone, serde::Deserialize)]
struct CoFounders(Vec<Host>);

pub async fn run(context: &Context, mut args: Args) -> Result<()> {
    let config = match &args.config {
        Some(path) => config_file::load(context, path).await?,
        None => Config::default(),
    };
    if !config.inventory.masters.is_empty() {
        ui::warn("init sets up this host alone. `barque apply -f` is what acts on spec.masters and spec.workers");
    }
    args.host.fill(&config.founder, &mut args.checks);
    args.host.cert_dir = args.host.cert_dir.or_else(|| config.cert_dir.clone());
    args.cluster_name = args.cluster_name.or_else(|| config.name.clone());
    args.certificate_key = args.certificate_key.or_else(|| config.founder.certificate_key.clone());
    args.kubernetes_version = args.kubernetes_version.or(config_spec::version_choice(&config));
    if let Some(path) = &args.bundle {
        let index = if args.checks.dry_run { bundle::read_index(path)? } else { bundle::import(context, path)? };
        args.kubernetes_version =
            args.kubernetes_version.or(context.own_node()?.is_none().then_some(VersionChoice::Exact(index.kubernetes)));
    }
    let (enrolment, subject) = match context.own_node()? {
        Some(LocalNode::Master(records)) => {
            let records = take_new_settings(&args, &config, *records).await?;
            resume(context, &args, &config, records)?
        }
        Some(LocalNode::Worker(_)) => bail!(Invalid(format!(
            "this host is a worker of another cluster. Run `{}` first",
            context.command("reset")
        ))),
        None => found(context, &args, &config).await?,
    };
    if args.checks.dry_run {
        enrolment.print_plan(context, &subject);
        return Ok(());
    }
    // `apply` runs init twice for several founders, which is no news.
    if enrolment.writer.is_some() || !args.no_tokens {
        ui::say(&format!("Going to {subject}"));
    }
    if args.co_founders.is_some() {
        enrolment.write_records(context).await?;
        context.print(&json!(context.required_master()?.copy.state), "");
        return Ok(());
    }
    enrolment.execute(context).await?;

    let api = context.api().await?;
    await_prompt_answers(&api).await?;
    let records = context.required_master()?;
    super::apply::settings::store_manifests(&api, &config.manifests).await?;
    note_names_from_file(&api, &config, &args).await?;
    if records.copy.state.spec.virtual_ip.is_some() {
        virtual_ip::await_in_force(&mut ClusterClient::over(api.clone())).await?;
    }
    let invitations = if args.no_tokens { None } else { Some(invite(&api, &args, &config).await?) };
    let state = node_health::await_node(&LocalNode::Master(Box::new(records.clone()))).await?;
    let spec = &records.copy.state.spec;
    if let Some(note) = super::apply::settings::apply_manifests(&api, &spec.manifests).await? {
        ui::warn(&note);
    }
    let Some((for_workers, for_masters)) = invitations else {
        context.print(&json!({"name": records.host().name}), &state);
        return Ok(());
    };
    let expects_dns = records.node.kubelet.is_some() && spec.network.is_complete() && spec.dns.enabled;
    let flags = records.node.kubelet.iter().map(|kubelet| &kubelet.extra_args).chain([&spec.kubelet.extra_args]);
    let dns_fault = match flags.into_iter().any(|flags| flags.lists("cloud-provider", "external")) {
        _ if !expects_dns => None,
        true => Some("CoreDNS and other pods start once your cloud-controller-manager has initialised the node".into()),
        false => node_health::await_dns(&api).await,
    };
    if let Some(fault) = &dns_fault {
        ui::warn(fault);
    }
    let for_another_master = match &for_masters {
        Some(invitation) => format!(
            "run this on it {}.\nIt gives full control of the cluster, so keep it secret:\n\n  {}",
            invitation.validity(),
            invitation.command()
        ),
        None => format!(
            "run this here,\nand on the new host the command that it prints:\n\n  {}",
            context.command("token create --control-plane")
        ),
    };
    let text = format!(
        "{} is a control-plane node of a running cluster. {state}\n\nTo add a worker, run this on it {}:\n\n  {}\n\nA \
         cluster needs three control-plane nodes to survive the loss of one. To add one, {for_another_master}\n\nOn \
         this host:\n  {}\n  {}",
        records.host().name,
        for_workers.validity(),
        for_workers.command(),
        context.command("status"),
        context.command("kubeconfig > cluster.conf"),
    );
    let host = records.host();
    let kubeconfig = records.layout.kubeconfig("admin");
    let verdict = doctor::verdict(context).await;
    let text = format!("{text}\n\n{verdict}");
    context.print(
        &json!({
            "doctor": verdict,
            "name": host.name,
            "address": host.address,
            "kubeconfig": kubeconfig,
            "dnsFault": dns_fault,
            "workerJoin": for_workers.json(),
            "controlPlaneJoin": for_masters.as_ref().map(Invitation::json),
        }),
        &text,
    );
    Ok(())
}

/// On a slow host the controllers' first minutes leave the API server too busy for the requests that follow.
async fn await_prompt_answers(api: &Api) -> Result<()> {
    let mut waiting = ui::Waiting::new();
    wait::until(SLOWEST_START, async || {
        let began = std::time::Instant::now();
        let is_prompt = api.text("/readyz").await.is_ok() && began.elapsed() < PROMPT;
        anyhow::Ok(if is_prompt { Attempt::Done(()) } else { waiting.on("the API server is busy".into()) })
    })
    .await
}

/// Records which extra SANs came from the config file. A later `apply` may remove those, but not the ones from a flag.
async fn note_names_from_file(api: &Api, config: &Config, args: &Args) -> Result<()> {
    let mut names = config.over(&ClusterSpec::new(Version::default(), [0, 0, 0, 0].into()))?.api_server.cert_sans;
    names.retain(|name| !args.cluster.extra_names.contains(name));
    if !names.is_empty() {
        let note = |resource: &mut Cluster, _: &ClusterStatus| {
            deletion::settings::note_names_from_files(resource, &names);
            Ok(())
        };
        ClusterClient::over(api.clone()).edit(note).await?;
    }
    Ok(())
}

/// Creates the join tokens for workers and for control-plane nodes. The second gives full control, and init's output
/// often lands in logs, so it is created only on request.
async fn invite(api: &Api, args: &Args, config: &Config) -> Result<(Invitation, Option<Invitation>)> {
    let plain = TokenConfig { description: Some("made by barque init".into()), ..TokenConfig::default() };
    let first = config.tokens.first().unwrap_or(&plain).clone();
    let first = TokenConfig { token: args.token.clone().or(first.token), ttl: args.token_ttl.or(first.ttl), ..first };
    for further in config.tokens.iter().skip(1) {
        token::create(api, further.clone(), None).await?;
    }
    if !args.upload_certs && args.certificate_key.is_none() {
        return Ok((token::create(api, first, None).await?, None));
    }
    let key = args.certificate_key.clone().unwrap_or_else(random::opening_key);
    let (for_workers, for_masters) =
        tokio::try_join!(token::create(api, plain, None), token::create(api, first, Some(key)))?;
    Ok((for_workers, Some(for_masters)))
}

/// A cluster whose API server has never served holds nothing yet, so a corrected file replaces its settings.
async fn take_new_settings(args: &Args, config: &Config, mut records: LocalMaster) -> Result<LocalMaster> {
    let state = &records.copy.state;
    if !state.has_never_served() || !records.copy.has_joined {
        return Ok(records);
    }
    let defaults =
        ClusterSpec { versions: state.spec.versions, ..ClusterSpec::new(state.spec.version, records.host().address) };
    let mut spec = args.cluster.over(config.over(if args.config.is_some() { &defaults } else { &state.spec })?)?;
    spec.version = args.kubernetes_version.map_or(state.spec.version, |asked| asked.given(state.spec.version));
    let mut keys = records.identity()?;
    keys.files.extend(config.contents.clone());
    identity::key_digests(&mut keys, [&mut spec]);
    if spec == state.spec {
        return Ok(records);
    }
    this_host::enforce(
        preflight::check_network(&spec.network, records.host().address).into_iter().collect(),
        &args.checks,
    )?;
    check_files(&spec, &keys.files)?;
    if let Some(address) = spec.virtual_ip.filter(|_| spec.virtual_ip != state.spec.virtual_ip) {
        virtual_ip::check(address, state.active()).await?;
    }
    ui::say("The cluster has never served, so it takes the new settings");
    // The agent puts this into etcd, unless the other founders have begun to serve meanwhile.
    let next = ClusterState { spec, generation: 0, ..state.clone() };
    records.copy.state = barque_pki::seal::with_identity(next, &keys)?;
    records.copy.identity = barque_pki::seal::seal(&keys, records.host().sealing_key)?;
    if !args.checks.dry_run {
        co_founder::replace_unused_records(&records).await?;
    }
    Ok(records)
}

fn check_files(spec: &ClusterSpec, files: &BTreeMap<String, Secret>) -> Result<(), Invalid> {
    match spec.sealed_files().find(|(_, digest)| !files.contains_key(*digest)) {
        Some((name, _)) => {
            Err(Invalid(format!("spec.{name} is a digest, and a new cluster needs the file itself: give its path")))
        }
        None => Ok(()),
    }
}

fn resume<'a>(
    context: &Context,
    args: &Args,
    config: &Config,
    records: LocalMaster,
) -> Result<(Enrolment<'a>, String)> {
    let state = &records.copy.state;
    let host = records.host();
    let reset = context.command("reset");
    if !records.copy.has_joined {
        bail!(
            "this host is joining another cluster. Run `barque join` again to finish that, or `{reset}` to give it up"
        );
    }
    let mut wanted = args.cluster.over(config.over(&state.spec)?)?;
    wanted.version = args.kubernetes_version.map_or(state.spec.version, |asked| asked.given(state.spec.version));
    if wanted.api_server.cert_sans.is_subset(&state.spec.api_server.cert_sans) {
        wanted.api_server.cert_sans = state.spec.api_server.cert_sans.clone();
    }
    identity::key_digests(&mut records.identity()?, [&mut wanted]);
    let wanted = json!(wanted);
    let held = json!(state.spec);
    let mut stored = this_host::contradictions(&args.host, &records.layout, host);
    if args.cluster_name.as_ref().is_some_and(|name| *name != state.name) {
        stored.push(format!("the cluster name {}", state.name));
    }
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
            "this host is already a control-plane node, with {}. Repeat the earlier settings to carry on, change them \
             with `barque apply -f`, or start over with `{reset}`",
            stored.join(" and ")
        )));
    }
    let subject =
        format!("carry on with {}, which is already a control-plane node of the cluster {}", host.name, state.name);
    Ok((Enrolment::resuming(context, &[LocalNode::Master(Box::new(records))], this_host::launcher())?, subject))
}

async fn found<'a>(context: &'a Context, args: &Args, config: &Config) -> Result<(Enrolment<'a>, String)> {
    let programs = context.node_programs()?;
    let ipv4 =
        args.cluster.services.or(args.cluster.pods).or(config.ranges()).map(|ranges| ranges.primary.addr().is_ipv4());
    let name = this_host::name(&args.host)?;
    let address = this_host::address(&args.host, None, ipv4)?;
    let mut node = this_host::describe(&args.host, name, address, programs.clone());
    node.kubelet = this_host::kubelet(&args.host, context.images_dir()?).await?;
    let layout = context.layout.clone().with_cert_dir(node.cert_dir.as_deref());
    let cluster_name = args.cluster_name.clone().map_or_else(|| "barque".parse(), Ok)?;
    let mut spec = args.cluster.over(config.over(&ClusterSpec::new(Version::default(), address))?)?;

    let mut findings = checks::run(&layout, &node, &node_settings::planned(&cluster_name, &spec)).await?;
    let (version, rival) = tokio::join!(
        enrol::kubernetes_version(args.kubernetes_version, &programs, config_spec::proxy(config, &spec)),
        this_host::check_for_existing_cluster(&node.host, spec.endpoint.as_ref())
    );
    spec.version = version?;
    if let Some(reason) = minors::removed_setting(&spec) {
        bail!(Invalid(reason));
    }
    findings.extend(checks::for_version(&node, &spec));
    findings.extend(rival.into_iter().chain(preflight::check_network(&spec.network, address)));
    this_host::enforce(findings, &args.checks)?;
    barque_core::spec::node_groups::check_agreement(&spec.node_groups, [node.host.name.as_str()])?;
    let co_founders = args.co_founders.iter().flat_map(|others| others.0.clone());
    let founders: Vec<Host> = [node.host.clone()].into_iter().chain(co_founders).collect();
    if let Some(virtual_address) = spec.virtual_ip {
        virtual_ip::check(virtual_address, &founders).await?;
    }
    let existing = cert_dir::existing(&layout)?;
    let program_resolver = ProgramResolver::new(
        programs,
        Wanted::for_new_cluster(
            spec.version,
            if args.allow_old_etcd { EtcdWanted::Any } else { EtcdWanted::Supported },
            spec.versions,
        ),
    );
    let program_resolver = ProgramResolver { proxy: config_spec::proxy(config, &spec), ..program_resolver };
    config_spec::check_scheduler(&spec, program_resolver.clone(), !args.checks.dry_run).await?;

    let imported = cert_dir::imported(&existing);
    let keys = if imported.is_empty() {
        String::new()
    } else {
        format!(", with the {} found in {}", barque_core::list(imported), layout.pki().display())
    };
    let subject = format!("create a cluster of Kubernetes {} on {} ({address}){keys}", spec.version, node.host.name);
    let programs = components::programs_of_host(&node, &spec.network);
    let files = config.contents.clone();
    check_files(&spec, &files)?;
    let writer = enrol::writer(async move |fetched| {
        let keys = Identity { files, ..identity::complete(existing, spec.key_algorithm, Timestamp::now())? };
        if let Some(etcd) = &spec.etcd.external {
            let held = barque_node::local_state::connect(&keys, Some(etcd), []).await?.snapshot().await;
            anyhow::ensure!(
                held.is_err(),
                "that etcd holds a cluster of barque's already. Join that one, or give this one an etcd of its own"
            );
        }
        let copy = enrol::founding_copies(cluster_name, spec, &fetched, &keys, &founders)?.remove(0);
        LocalMaster::new(&context.layout, node, copy).write()
    });
    Ok((
        Enrolment { layouts: vec![layout], program_resolver, programs, launcher: this_host::launcher(), writer },
        subject,
    ))
}
