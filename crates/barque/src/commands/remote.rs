//! `barque remote`: the far side of `apply`. It reads one request from standard input, and answers in JSON.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::net::IpAddr;

use anyhow::{Context as _, Result};
use barque_agent::control;
use barque_agent::records::Node;
use barque_core::config::Config;
use barque_core::names::Name;
use barque_core::node::Role;
use barque_core::report;
use barque_core::secret::Secret;
use barque_core::sources::Sources;
use barque_core::spec::ClusterSpec;
use barque_host::{facts, files, systemd, tools};
use barque_plan::rollout::{Seen, Standing};
use barque_plan::{node_settings, preflight};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::context::Context;
use crate::enrol::Enrolment;
use crate::options::{CheckOptions, HostOptions};
use crate::ssh::{INSTALLED, STAGED};
use crate::{cli, this_host};

const LARGEST_REQUEST: u64 = 256 << 20;

/// A config file, with the files that it names.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parcel {
    document: String,
    contents: BTreeMap<String, Secret>,
    manifests: BTreeMap<String, Secret>,
}

impl Parcel {
    pub fn of(config: &Config) -> Self {
        Self {
            document: config.document().to_string(),
            contents: config.contents.clone(),
            manifests: config.manifests.clone(),
        }
    }

    fn open(self) -> Result<Config> {
        let mut config = Config::parse("the config", self.document.as_bytes())?;
        (config.contents, config.manifests) = (self.contents, self.manifests);
        Ok(config)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Changes nothing. A host that is to become a node must pass its checks.
    Describe {
        role: Role,
        name: Option<Name>,
        address: Option<IpAddr>,
        spec: Box<ClusterSpec>,
        now: Timestamp,
    },
    /// Makes the staged copy the installed one.
    Install,
    Resume,
    Run {
        words: Vec<Secret>,
        config: Option<Parcel>,
        sources: Option<Sources>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub seen: Seen,
    pub bundles: Vec<String>,
}

pub async fn run(context: &Context) -> Result<()> {
    let mut line = String::new();
    std::io::stdin().lock().take(LARGEST_REQUEST).read_line(&mut line)?;
    let request = serde_json::from_str(&line)
        .ok()
        .context("the request cannot be read; `barque apply` runs this command for you")?;
    // Whatever this was doing, the next `apply` resumes it.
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
                tools::run("systemctl", &["restart", systemd::UNIT], "").await?;
            } else if context.own_node()?.is_some() {
                // `Resume` follows, and starts the new one.
                control::stop_agent(&context.layout).await?;
            }
            json!({})
        }
        Request::Resume => {
            let node = context.own_node()?.context("the node's record has gone")?;
            Enrolment::resuming(context, &[node], this_host::launcher())?.execute(context).await?;
            json!({})
        }
        Request::Run { words, config, sources } => {
            let words = ["barque", "--output=json"].into_iter().chain(words.iter().map(Secret::expose));
            return Box::pin(cli::parse_from(words)?.run_with(config.map(Parcel::open).transpose()?, sources)).await;
        }
    };
    crate::ui::result(&answer.to_string());
    Ok(())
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
        let (record, settings) = (node.record(), node.settings()?);
        let renamed = options.node_name.as_ref().filter(|name| **name != record.host.name);
        anyhow::ensure!(renamed.is_none(), "it is the node {} already, and a node cannot be renamed", record.host.name);
        let status = control::status(node.layout()).await.ok();
        let standing = Standing {
            role: record.role,
            pins: crate::remembered::pins(&settings.ca)?,
            cluster: settings.cluster_name,
            has_joined: !matches!(&node, Node::Master(records) if !records.copy.has_joined),
            is_healthy: status.is_some_and(|status| {
                status.standing == report::Standing::Member && status.report.first_unready().is_none()
            }),
        };
        return Ok(Description {
            seen: Seen { name: record.host.name.clone(), api: record.host.api().into(), node: Some(standing) },
            bundles,
        });
    }
    anyhow::ensure!(facts::is_root(), "barque needs root there: set ssh.sudo, or log in as root");
    let (name, address) = (
        this_host::name(options)?,
        this_host::address(options, None, Some(spec.network.services.primary.addr().is_ipv4()))?,
    );
    let mut node = this_host::describe(options, name, address, context.node_programs()?);
    (node.role, node.kubelet) = (role, this_host::kubelet(options, None).await?);
    let mut findings = this_host::check(&context.layout, &node, &node_settings::planned(&node.host.name, &spec))?;
    findings.extend(preflight::check_network(&spec.network, address));
    // The request was some time on its way, so only a gross offset counts.
    findings.extend(preflight::check_clock(Timestamp::now(), now).filter(|finding| finding.fatal));
    this_host::enforce(findings, &CheckOptions { dry_run: true, ignored: Vec::new() })?;
    Ok(Description { seen: Seen { name: node.host.name.clone(), api: node.host.api().into(), node: None }, bundles })
}
