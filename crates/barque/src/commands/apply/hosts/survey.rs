//! Asking every host what it is, before any is changed.

use anyhow::{Context, Result, bail, ensure};
use barque_core::config::Config;
use barque_core::config::inventory::Entry;
use barque_core::node::Role;
use barque_core::spec::ClusterSpec;
use barque_core::types::version::Version;
use barque_plan::provision::hosts::HostStep;
use futures_util::stream::{self, StreamExt};

use super::binaries::Binaries;
use super::host::{Host, failures};
use crate::config_spec;
use crate::host::request::{Description, Request};
use crate::host::ssh::{AT_ONCE, Remote, Unreachable};

const PROBE: &str = "echo; uname -m; sha256sum /usr/local/bin/barque 2>/dev/null || echo; /usr/local/bin/barque \
                     --version 2>/dev/null || echo";

/// Describes every listed host. A failed preflight check is an error; an unreachable host is only recorded.
pub(super) async fn all(config: &Config, binaries: &Binaries) -> Result<Vec<Host>> {
    let inventory = &config.inventory;
    let spec = config_spec::spec_of(config)?;
    let ask = async |(entry, role): (&Entry, Role)| {
        let mut remote = Remote::new(entry.destination(), &inventory.ssh);
        let described = describe(&mut remote, entry, role, &spec, binaries).await;
        let is_refused = described.as_ref().is_err_and(|error| !error.is::<Unreachable>());
        let description = described.map_err(|error| barque_core::causes(error.as_ref()));
        if description.is_ok() {
            remote.line.say("checked");
        }
        remote.line.end_step(description.is_ok());
        let failure = description.as_ref().err().cloned();
        (
            Host {
                entry: entry.clone(),
                role,
                remote,
                description,
                step: HostStep::Keep,
                actions: Vec::new(),
                failure,
            },
            is_refused,
        )
    };
    let listed = inventory
        .masters
        .iter()
        .map(|entry| (entry, Role::Master))
        .chain(inventory.workers.iter().map(|entry| (entry, Role::Worker)));
    let (hosts, refusals): (Vec<Host>, Vec<bool>) = stream::iter(listed).map(ask).buffered(AT_ONCE).unzip().await;
    if refusals.contains(&true) {
        remove_staged_binaries(&hosts).await;
        bail!("not every host is ready, so none was changed:{}", failures(&hosts));
    }
    Ok(hosts)
}

async fn describe(
    remote: &mut Remote,
    entry: &Entry,
    role: Role,
    spec: &ClusterSpec,
    binaries: &Binaries,
) -> Result<Description> {
    stage_binary(remote, binaries).await?;
    let request = Request::Describe {
        role,
        name: entry.name.clone(),
        address: entry.own_address(),
        spec: Box::new(spec.clone()),
        now: jiff::Timestamp::now(),
    };
    Ok(serde_json::from_value(remote.ask(&request).await?)?)
}

/// Copies this release to the host, unless it has it. It is not installed yet.
pub(super) async fn stage_binary(remote: &mut Remote, binaries: &Binaries) -> Result<()> {
    remote.line.say("checking");
    let probed = remote.shell(PROBE).await?;
    let [version, sum, machine] = probed.lines().rev().take(3).collect::<Vec<_>>()[..] else {
        bail!("it does not answer as a Linux host does")
    };
    let theirs = Version::find_in(version);
    let ours = Version::find_in(env!("CARGO_PKG_VERSION"));
    ensure!(theirs <= ours, "it has {version}, which is newer than this one. Use that release here");
    let binary = binaries.for_machine(machine);
    ensure!(
        binary.is_some() || theirs == ours,
        "it is {machine}, and this barque is for {}. Pass this release's binary for {machine} as --binary, or a bundle \
         made there as --bundle",
        std::env::consts::ARCH
    );
    if let Some(binary) = binary.filter(|binary| !sum.starts_with(&binary.sha256)) {
        remote.stage(&binary.path).await?;
        let told = remote.shell("/usr/local/bin/.barque.new --version").await;
        let told =
            told.context("barque does not run there. The packages hold a static build, which runs on any Linux")?;
        let staged = told.lines().last().and_then(Version::find_in);
        ensure!(staged == ours, "the binary for {machine} is not barque {}", env!("CARGO_PKG_VERSION"));
    }
    Ok(())
}

pub(super) async fn remove_staged_binaries(hosts: &[Host]) {
    stream::iter(hosts).for_each_concurrent(AT_ONCE, |host| host.remote.remove_staged()).await;
}
