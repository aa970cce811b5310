//! Giving a running cluster other settings, for `apply` and `upgrade`.

mod manifests;
mod node_groups;
mod plan;
mod pruning;
mod source;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use barque_cluster::api::Api;
use barque_cluster::wait::Attempt;
use barque_cluster::{api, wait};
use barque_core::api::cluster::{Cluster, Unchecked};
use barque_core::api::{Manifest, ObjectRef, secret_text};
use barque_core::config::Config;
use barque_core::pki::identity::PLAIN_DIGEST;
use barque_core::spec::ClusterSpec;
use barque_core::spec::node_groups::check_agreement;
use barque_core::state::report::ClusterStatus;
use barque_core::state::rollout::{Course, Kind, Stage};
use barque_core::stored::Format;
use barque_core::types::secret::Secret;
use barque_core::{Invalid, list};
use barque_plan::addons::foundation;
use barque_plan::deletion;
use barque_plan::health::status;
use barque_plan::objects::nodes::NodeSummary;
use barque_plan::objects::{cluster_resource, nodes};
use barque_plan::rollout::{formats, settings};
use barque_plan::versions;
pub use manifests::{apply_manifests, store_manifests};
pub use plan::{Plan, describe};
use serde_json::json;
pub use source::{Source, held};

use super::args::Args;
use crate::cluster::client::ClusterClient;
use crate::cluster::retry::with_retries;
use crate::cluster::rollout::{Answer, ChangeOptions};
use crate::cluster::{rollout, virtual_ip};
use crate::context::Context;
use crate::terminal::ui;
use crate::terminal::ui::Waiting;

/// The control plane raises the stored format shortly after the last agent has been upgraded.
const RAISE_DEADLINE: Duration = Duration::from_secs(20);
/// How long nodes get to be healthy again after a rollback.
const RECOVERY_DEADLINE: Duration = Duration::from_secs(90);

pub async fn apply(context: &Context, config: &Config, args: &Args) -> Result<Plan> {
    let mut cluster_client = ClusterClient::open(context).await?;
    let (_, cluster) = cluster_client.read().await?;
    if let Some(name) = config.name.as_ref().filter(|name| **name != cluster.name) {
        bail!(Invalid(format!(
            "the file is for the cluster {name}, and this is {}. Check the file, or pass --kubeconfig",
            cluster.name
        )));
    }
    change(
        context,
        &mut cluster_client,
        Source::File { config, shown: args.plan.as_deref(), prune: args.prune },
        &args.change,
    )
    .await
}

pub async fn list_nodes(api: &Api) -> Result<Vec<NodeSummary>> {
    with_retries(async || Ok(api.collect(&nodes::all(), NodeSummary::read).await?)).await
}

/// Reads the Cluster resource, its up-to-date status, and the nodes.
async fn observe(cluster_client: &mut ClusterClient<'_>) -> Result<(Cluster, ClusterStatus, Vec<NodeSummary>)> {
    wait::until(RAISE_DEADLINE * 3, async || {
        let (found, cluster) = cluster_client.read_answered().await?;
        let nodes = list_nodes(&cluster_client.api).await?;
        anyhow::Ok(match formats::is_to_be_raised(&cluster, &nodes) {
            true => {
                Attempt::NotYet("waiting for the control-plane nodes to take the cluster to the newest format".into())
            }
            false => Attempt::Done((found, cluster, nodes)),
        })
    })
    .await
}

/// The key for the digests of secret files. Format 1 has none, since its digests are not keyed.
async fn digest_key(api: &Api, cluster: &ClusterStatus) -> Result<Option<Secret>> {
    if cluster.format == Format::FIRST {
        return Ok(None);
    }
    let at = ObjectRef::in_system(foundation::DIGEST_KEY_SECRET);
    wait::until(RAISE_DEADLINE * 2, async || {
        let secret = with_retries(async || Ok(api.get(&at).await?)).await?;
        anyhow::Ok(match secret.and_then(|secret| secret_text(&secret, "key")) {
            Some(key) => Attempt::Done(Some(key.into())),
            None => Attempt::NotYet(format!(
                "the control-plane nodes have not written the Secret {}; see `barque status`",
                at.name
            )),
        })
    })
    .await
}

pub async fn change(
    context: &Context,
    cluster_client: &mut ClusterClient<'_>,
    source: Source<'_>,
    options: &ChangeOptions,
) -> Result<Plan> {
    let (found, cluster, nodes) = observe(cluster_client).await?;
    let names_files =
        source.wanted(&found, &cluster, None)?.sealed_files().any(|(_, digest)| digest.starts_with(PLAIN_DIGEST));
    let key = if names_files { digest_key(&cluster_client.api, &cluster).await? } else { None };
    let to = source.wanted(&found, &cluster, key.as_ref())?;
    settings::check(&cluster.settings, &to)?;
    if let Some(running) = cluster.etcd_version {
        versions::change::check_etcd(running, &cluster.settings, &to)?;
    }
    if let Some(reason) =
        settings::host_objection(&cluster.settings, &to, versions::inventory::agents(&cluster, &nodes))
    {
        bail!(Invalid(format!("{reason}. Nothing was changed")));
    }
    // `apply` over SSH plans before it has installed this release on the hosts.
    if !(options.dry_run && context.is_over_ssh()) {
        formats::check_settings(&cluster, &to, &nodes)?;
    }
    if to.node_groups != held(&cluster).node_groups {
        check_agreement(&to.node_groups, nodes.iter().map(|node| node.name.as_str()))?;
    }
    virtual_ip::check_change(context, cluster_client, &cluster.settings, &to).await?;
    if to.version.series() != cluster.version.series() {
        options.check_skipped_are_off(&cluster).await?;
    }
    if to.version != cluster.version
        && let Some(note) = barque_artifacts::version_note(to.version)?
    {
        ui::warn(&note);
    }
    let mut plan = Plan::new(&cluster_client.api, source, &cluster, &to, &nodes, options).await?;
    if options.dry_run {
        return Ok(plan);
    }
    match (source, plan.question()) {
        (Source::File { shown: Some(shown), .. }, _) => ensure!(shown == plan.id, OVERTAKEN_BEFORE),
        (_, Some(question)) => ui::confirm(&question, context.agreed())?,
        (_, None) => {
            if let Some(text) = plan.announcement() {
                ui::say(&text);
            }
        }
    }
    if plan.stages.contains(&Stage::ApiServers) {
        rollout::announce_outage(&cluster);
    }
    if let Source::File { config, .. } = source {
        send_files(&cluster_client.api, config, &cluster, key.as_ref()).await?;
        store_manifests(&cluster_client.api, &config.manifests).await?;
    }
    let (to, before) = write(cluster_client, source, &plan, cluster.format, key.as_ref()).await?;
    follow(cluster_client, &plan, &to, &before, &nodes, options).await?;
    if plan.stages.is_empty() {
        let away = cluster_client.await_rendered().await?;
        plan.exceptions
            .extend(away.iter().map(|name| format!("{name} is away, and catches up before it serves again")));
    }
    if before.settings.node_groups != to.node_groups {
        node_groups::await_labels_and_taints(cluster_client).await?;
    }
    if before.settings.virtual_ip != to.virtual_ip {
        plan.exceptions.extend(virtual_ip::await_in_force(cluster_client).await?);
    }
    let has_sent_manifests = matches!(source, Source::File { config, .. } if !config.manifests.is_empty());
    if (has_sent_manifests || before.settings.manifests != to.manifests)
        && let Some(note) = apply_manifests(&cluster_client.api, &to.manifests).await?
    {
        plan.exceptions.extend([note].into_iter().chain(plan.pruning.postpone()));
    }
    plan.pruning.carry_out(&cluster_client.api, &cluster_client.read().await?.1).await?;
    Ok(plan)
}

const OVERTAKEN_BEFORE: &str = "another command has changed the settings since this plan was made, so nothing was \
                                changed. Run this again to see the plan as it is now";

/// Sends each new secret file in a Secret, which the control plane deletes once it has sealed the content.
async fn send_files(api: &Api, config: &Config, cluster: &ClusterStatus, key: Option<&Secret>) -> Result<()> {
    for (plain, content) in &config.contents {
        let digest = barque_pki::identity::keyed_digest(key, plain);
        let mut sealed = cluster.wanted.iter().chain([&cluster.settings]).flat_map(ClusterSpec::sealed_files);
        if !sealed.any(|(_, held)| *held == digest) {
            let carrier = Manifest::secret(
                &ObjectRef::in_system(cluster_resource::file_secret_name(&digest)),
                json!({"content": content}),
            );
            with_retries(async || Ok(api.apply(&carrier).await?)).await?;
        }
    }
    Ok(())
}

/// Writes the settings only if they still make the same plan. Returns them, and the status from before.
async fn write(
    cluster_client: &mut ClusterClient<'_>,
    source: Source<'_>,
    plan: &Plan,
    format: Format,
    key: Option<&Secret>,
) -> Result<(ClusterSpec, ClusterStatus)> {
    let written = std::cell::RefCell::new(None);
    let edit = cluster_client.edit(|found, cluster| {
        if cluster.observed_generation < found.generation() {
            bail!(api::Error::Status {
                code: 409,
                message: "the control-plane nodes have not answered another command yet".into()
            });
        }
        let to = source.wanted(found, cluster, key)?;
        ensure!(cluster.format == format && plan::id(held(cluster), &to, &plan.pruning) == plan.id, OVERTAKEN_BEFORE);
        let old = &held(cluster).api_server.cert_sans;
        let new = &to.api_server.cert_sans;
        let is_file = matches!(source, Source::File { .. });
        let from_files = deletion::settings::names_from_files(found);
        deletion::settings::note_names_from_files(
            found,
            new.iter().filter(|name| from_files.contains(name) || (is_file && !old.contains(name))),
        );
        found.spec = Unchecked::of(&to);
        written.replace(Some(to));
        Ok(())
    });
    let (_, before) = edit.await?;
    Ok((written.take().context("nothing was written")?, before))
}

/// Follows the rollout, and fails unless the settings are in force at its end.
async fn follow(
    cluster_client: &mut ClusterClient<'_>,
    plan: &Plan,
    to: &ClusterSpec,
    before: &ClusterStatus,
    nodes: &[NodeSummary],
    options: &ChangeOptions,
) -> Result<()> {
    // A running upgrade may finish before these settings are rolled out, so the version counts as requested too.
    let version = before.change.as_ref().and_then(|change| change.version).unwrap_or(to.version);
    let from_upgrade = settings::differences(&ClusterSpec { version, ..to.clone() }, to);
    let asked = [plan.differences.clone(), settings::differences(held(before), to), from_upgrade].concat();
    let overtaken = |fields: Vec<String>| {
        anyhow!(
            "another command has overtaken this one, and changed {} again. Run this again to see what differs",
            list(fields)
        )
    };
    // Requesting the same settings again gives consent to retry a halted rollout.
    let halted = before
        .change
        .as_ref()
        .filter(|change| matches!(change.course, Course::Halted(_)) && !plan.differences.is_empty());
    let answer = halted.map_or(Answer::None, |change| Answer::Once(change.rollout_details.mark));
    let still_stands = |cluster: &ClusterStatus| {
        let lost = deletion::settings::overtaken(&asked, to, held(cluster));
        let refusal = cluster
            .last_failed
            .as_ref()
            .filter(|failed| cluster.change.as_ref().is_some_and(|change| change.number == failed.number));
        match refusal {
            _ if lost.is_empty() => Ok(()),
            Some(refusal) if plan.differences.is_empty() => {
                bail!("{}\nSo the upgrade is not taken back", refusal.reason)
            }
            _ => Err(overtaken(lost)),
        }
    };
    cluster_client.follow(Kind::Settings, options, answer, still_stands).await?;
    let (_, after) = cluster_client.read().await?;
    let lost = deletion::settings::overtaken(&asked, to, &after.settings);
    match after.last_failed.filter(|failed| Some(failed) != before.last_failed.as_ref()) {
        _ if lost.is_empty() => Ok(()),
        Some(failed) => {
            let kept = after.settings.versions.changed_from(before.settings.versions).containerd;
            let kept = kept.map(|version| format!(". Only containerd stays at {version}, which every node had taken"));
            let state = after_rollback(cluster_client, &unhealthy(before, nodes)).await;
            bail!("{}\n{state}{}", failed.reason, kept.unwrap_or_default())
        }
        None => Err(overtaken(lost)),
    }
}

/// Each node that is not in service, and why.
fn unhealthy(cluster: &ClusterStatus, nodes: &[NodeSummary]) -> BTreeMap<String, String> {
    let of_nodes = nodes.iter().filter_map(|node| {
        let fault = node.problems.first().cloned().or_else(|| (!node.is_ready).then(|| node.condition.clone()))?;
        Some((node.name.clone(), fault))
    });
    let of_masters =
        cluster.masters.iter().filter_map(|master| Some((master.name.to_string(), status::fault(master, cluster)?)));
    of_nodes.chain(of_masters).collect()
}

/// A rollback is done once every node that was healthy before is healthy again.
async fn after_rollback(cluster_client: &ClusterClient<'_>, unhealthy_before: &BTreeMap<String, String>) -> String {
    let mut waiting = Waiting::new();
    let recovered = wait::until(RECOVERY_DEADLINE, async || {
        let mut faults = unhealthy(&cluster_client.read().await?.1, &list_nodes(&cluster_client.api).await?);
        faults.retain(|name, _| !unhealthy_before.contains_key(name));
        anyhow::Ok(match faults.pop_first() {
            Some((name, fault)) => waiting.on(format!("{name}: {fault}")),
            None => Attempt::Done(()),
        })
    });
    match recovered.await {
        Ok(()) if unhealthy_before.is_empty() => "Every node is back on its earlier settings".into(),
        Ok(()) => format!(
            "The nodes that were healthy are back on their earlier settings. These were not healthy before either: {}",
            list(unhealthy_before.keys())
        ),
        Err(error) => {
            format!("The settings were set back, but the cluster is not healthy again ({error}). See `barque status`")
        }
    }
}
