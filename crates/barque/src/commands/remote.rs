//! `barque remote`: the far side of SSH. It reads one request from standard input, and answers in JSON.

use std::collections::BTreeSet;
use std::io::{BufRead, Read};

use anyhow::{Context as _, Result, anyhow};
use barque_artifacts::{EtcdWanted, ProgramResolver, Wanted};
use barque_core::node::program::Program;
use barque_core::node::{NodeRecord, Role};
use barque_core::spec::ClusterSpec;
use barque_core::spec::backup::Label;
use barque_core::state::report;
use barque_core::types::secret::Secret;
use barque_host::{facts, files, systemd};
use barque_node::agent_client;
use barque_node::local_state::LocalNode;
use barque_plan::components;
use barque_plan::deletion::pods::Drain;
use barque_plan::objects::node_settings;
use barque_plan::provision::hosts::{Seen, Standing};
use barque_plan::provision::preflight;
use jiff::Timestamp;
use serde_json::json;

use crate::cluster::local_data;
use crate::config_spec;
use crate::context::{Context, Sent};
use crate::host::enrol::Enrolment;
use crate::host::request::{ConfigPayload, Description, NodeIdentity, Programs, Request};
use crate::host::ssh::{INSTALLED, STAGED, STREAM_START};
use crate::host::{checks, co_founder, this_host};
use crate::options::{CheckOptions, HostOptions};
use crate::terminal::ui;

const LARGEST_REQUEST: u64 = 256 << 20;

/// `run_command` parses and runs one barque command line, for [`Request::Run`].
pub async fn run(context: &Context, run_command: impl AsyncFnOnce(Vec<Secret>, Sent) -> Result<()>) -> Result<()> {
    let mut line = String::new();
    std::io::stdin().lock().take(LARGEST_REQUEST).read_line(&mut line)?;
    let request = serde_json::from_str(&line)
        .ok()
        .context("the request cannot be read; `barque apply` runs this command for you")?;
    // Exit when standard input closes, which means that `apply` has gone. The next `apply` resumes the work.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1)
    });
    let answer = match request {
        Request::Describe { role, name, address, spec, now } => {
            json!(
                describe(
                    context,
                    role,
                    &HostOptions { node_name: name, address, ..HostOptions::default() },
                    *spec,
                    now
                )
                .await?
            )
        }
        Request::Install => {
            files::rename(STAGED.as_ref(), INSTALLED.as_ref())?;
            if systemd::unit_is_for(context.layout.root()) == Some(true) {
                // The unit may name a copy that a package installed.
                systemd::install_and_start(INSTALLED.as_ref(), context.layout.root()).await?;
                systemd::restart().await?;
            } else if context.own_node()?.is_some() {
                // `Resume` follows, and starts the new one.
                agent_client::stop_agent(&context.layout).await?;
            }
            json!({})
        }
        Request::Resume => {
            let node = context.own_node()?.context("the node's record has gone")?;
            Enrolment::resuming(context, &[node], this_host::launcher())?.execute(context).await?;
            json!({})
        }
        Request::Status => super::status::gather(context).await?.document,
        Request::LocalData(node) => {
            json!({"pods": local_data::find(&context.api().await?, Some(&node), Drain::Final).await?})
        }
        Request::Programs(wanted) => {
            get_programs(context, *wanted).await?;
            json!({})
        }
        Request::MeetFounders(meeting) => json!(co_founder::meet(context, *meeting).await?),
        Request::StartAsFounder(state) => {
            co_founder::start(context, *state).await?;
            json!({})
        }
        Request::Run { words, config, sources, origin } => {
            let config = config.map(ConfigPayload::open).transpose()?;
            return Box::pin(run_command(words, Sent { config, sources, origin, caller: None })).await;
        }
        Request::Forward { words, origin, caller } => {
            let sent = Sent { origin: Some(origin), caller: Some(caller), ..Sent::default() };
            return Box::pin(run_command(words, sent)).await;
        }
        Request::Identify => json!(identify(context).await?),
        Request::Logs(request) => {
            ui::result(&format!("\n{STREAM_START}"));
            return super::logs::print(context, &context.layout, &request).await;
        }
        Request::ReadBackup(name) => {
            let label = Label::read(&name).context("that is not the name of a backup")?;
            let mut backup = std::fs::File::open(context.layout.backups().join(label.to_string()))?;
            ui::result(&format!("\n{STREAM_START}"));
            return Ok(std::io::copy(&mut backup, &mut std::io::stdout()).map(drop)?);
        }
    };
    crate::terminal::ui::result(&answer.to_string());
    Ok(())
}

async fn identify(context: &Context) -> Result<NodeIdentity> {
    let node = context.own_node()?.context("the host is no node of any cluster")?;
    let settings = node.settings()?;
    let status = agent_client::status(node.layout()).await;
    Ok(NodeIdentity {
        name: node.record().host.name.clone(),
        role: node.record().role,
        pins: crate::cluster::saved_cluster::pins(&settings.ca)?,
        cluster_id: settings.cluster_id,
        is_in_touch: status
            .is_ok_and(|status| status.standing == report::Standing::Member && status.store_error.is_none()),
    })
}

async fn describe(
    context: &Context,
    role: Role,
    options: &HostOptions,
    spec: ClusterSpec,
    now: Timestamp,
) -> Result<Description> {
    let bundles = super::bundle::imported(context)?;
    if let Some(node) = context.own_node()? {
        let record = node.record();
        let settings = node.settings()?;
        let renamed = options.node_name.as_ref().filter(|name| **name != record.host.name);
        anyhow::ensure!(renamed.is_none(), "it is the node {} already, and a node cannot be renamed", record.host.name);
        let status = agent_client::status(node.layout()).await.ok();
        let unfinished_founders = match &node {
            LocalNode::Master(records) if records.copy.state.has_never_served() => {
                records.copy.state.active().map(|host| host.name.clone()).collect()
            }
            _ => BTreeSet::new(),
        };
        let standing = Standing {
            unfinished_founders,
            role: record.role,
            pins: crate::cluster::saved_cluster::pins(&settings.ca)?,
            cluster: settings.cluster_name,
            has_joined: !matches!(&node, LocalNode::Master(records) if !records.copy.has_joined),
            is_healthy: status.is_some_and(|status| {
                status.standing == report::Standing::Member && components::first_unready(&status.report).is_none()
            }),
        };
        return Ok(Description {
            seen: Seen { name: record.host.name.clone(), api: record.host.api().into(), node: Some(standing) },
            etcd: if let LocalNode::Master(records) = &node { Some(records.copy.state.etcd_version) } else { None },
            bundles,
        });
    }
    anyhow::ensure!(facts::is_root(), "barque needs root there: set ssh.sudo, or log in as root");
    let name = this_host::name(options)?;
    let address = this_host::address(options, None, Some(spec.network.services.primary.addr().is_ipv4()))?;
    let mut node = this_host::describe(options, name, address, context.node_programs()?);
    node.role = role;
    node.kubelet = this_host::kubelet(options, None).await?;
    let mut findings = checks::run(&context.layout, &node, &node_settings::planned(&node.host.name, &spec)).await?;

    // The request took time to arrive, so only a large clock offset counts.
    findings.extend(preflight::check_clock(Timestamp::now(), now).filter(|finding| finding.fatal));
    this_host::enforce(findings, &CheckOptions { dry_run: true, ignored: Vec::new() })?;
    Ok(Description {
        seen: Seen { name: node.host.name.clone(), api: node.host.api().into(), node: None },
        etcd: None,
        bundles,
    })
}

async fn get_programs(context: &Context, wanted: Programs) -> Result<()> {
    let Programs { role, spec, etcd, config, sources, is_dry_run } = wanted;
    let mut node = match context.own_node()? {
        Some(node) => node.record().clone(),
        None => {
            let node =
                this_host::new_node("new".parse()?, [0, 0, 0, 0].into(), Default::default(), context.node_programs()?);
            NodeRecord { role, kubelet: this_host::kubelet(&HostOptions::default(), None).await?, ..node }
        }
    };
    node.programs.sources = sources.unwrap_or(node.programs.sources);
    let wanted = match etcd {
        Some(running) => Wanted::for_node(spec.version, EtcdWanted::SeriesOf(running), spec.versions),
        None => Wanted::for_new_cluster(spec.version, EtcdWanted::Supported, spec.versions),
    };
    let mut online = ProgramResolver::new(node.programs.clone(), wanted);
    online.proxy = config_spec::proxy(&config.open()?, &spec);
    let mut offline = online.clone();
    offline.settings.sources.0.clear();
    let scratch = is_dry_run.then(|| files::scratch_dir("/var/tmp".as_ref())).transpose()?;
    if let Some(scratch) = &scratch {
        online.settings.cache_dir = scratch.path().into();
    }
    let downloads = ui::Downloads::default();
    let get = async |program: Program| match offline.get(program, &downloads).await {
        Err(_) if !online.settings.sources.0.is_empty() => online.get(program, &downloads).await,
        outcome => outcome,
    };
    let for_operators = (role == Role::Master).then_some(Program::KUBECTL);
    let programs = components::programs_of_host(&node, &spec.network).into_iter().chain(for_operators);
    futures_util::future::try_join_all(programs.map(get))
        .await
        .map_err(|missing| anyhow!(missing.on_another_host()))?;
    Ok(())
}
