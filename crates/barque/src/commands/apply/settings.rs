//! Giving a running cluster other settings, for `apply` and `upgrade`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use barque_agent::manifests;
use barque_artifacts::version_note;
use barque_cluster::api::{self, Api};
use barque_cluster::wait::{self, Attempt};
use barque_core::Invalid;
use barque_core::change::{Course, Kind, Stage};
use barque_core::config::Config;
use barque_core::secret::Secret;
use barque_core::spec::ClusterSpec;
use barque_plan::change::settings::{self, Difference};
use barque_plan::record;
use serde_json::{Value, json};

use crate::changes::{self, Answer, ChangeOptions, Desk};
use crate::commands::config;
use crate::context::{Context, persist};
use crate::ui;

pub struct Outcome {
    pub differences: Vec<Difference>,
    stages: Vec<Stage>,
    is_dry_run: bool,
}

impl Outcome {
    pub fn json(&self) -> Value {
        json!({"changed": !self.differences.is_empty() && !self.is_dry_run, "dryRun": self.is_dry_run, "differences": self.differences, "stages": self.stages})
    }

    fn describe_differences(&self) -> String {
        let shown = |value: &Value| if value.is_null() { "(not set)".into() } else { value.to_string() };
        self.differences
            .iter()
            .map(|Difference { field, from, to }| format!("  {field}: {} -> {}\n", shown(from), shown(to)))
            .collect()
    }

    pub fn text(&self) -> String {
        match (self.differences.is_empty(), self.is_dry_run, self.stages.is_empty()) {
            (true, ..) => "The cluster has these settings already. Nothing was changed.".into(),
            (_, false, _) => format!("In force on every node:\n{}", self.describe_differences()),
            (_, true, true) => {
                format!("These differ, and need no restart:\n{}Nothing was changed.", self.describe_differences())
            }
            (_, true, false) => {
                format!(
                    "These differ:\n{}barque would:\n{}Nothing was changed.",
                    self.describe_differences(),
                    changes::numbered(&self.stages)
                )
            }
        }
    }

    pub fn print(&self, context: &Context) {
        context.print(&self.json(), &self.text());
    }
}

pub async fn apply(context: &Context, config: &Config, options: &ChangeOptions) -> Result<Outcome> {
    let mut desk = Desk::open(context).await?;
    let (_, cluster) = desk.read().await?;
    if let Some(name) = config.name.as_ref().filter(|name| **name != cluster.name) {
        bail!(Invalid(format!(
            "the file is for the cluster {name}, and this is {}. Check the file, or pass --kubeconfig",
            cluster.name
        )));
    }
    let version = config::version(config)?;
    let wanted = |held: &ClusterSpec| {
        let mut base = settings::kept(held);
        base.public_addresses.clone_from(&held.public_addresses);
        (base.endpoint, base.api_server.cert_sans) = (held.endpoint.clone(), held.api_server.cert_sans.clone());
        let mut spec = ClusterSpec { version: version.unwrap_or(held.version), ..config.over(&base)? };
        // Unlike other maps, one that is given replaces the whole, so that an address can be taken away.
        if let Some(given) = config.get("publicAddresses") {
            spec.public_addresses.retain(|name, _| given.get(name.as_str()).is_some());
        }
        Ok(spec)
    };
    change(&mut desk, wanted, config, options).await
}

/// `wanted` maps the settings that were last asked for to the new ones.
pub async fn change(
    desk: &mut Desk<'_>,
    wanted: impl Fn(&ClusterSpec) -> Result<ClusterSpec, Invalid>,
    config: &Config,
    options: &ChangeOptions,
) -> Result<Outcome> {
    let (_, cluster) = desk.read().await?;
    let (from, to) = (&cluster.settings, wanted(cluster.wanted.as_ref().unwrap_or(&cluster.settings))?);
    settings::check(from, &to)?;
    if to.version != from.version {
        version_note(to.version)?.inspect(|note| ui::warn(note));
    }
    let outcome = Outcome {
        differences: settings::differences(from, &to),
        stages: settings::stages(from, &to),
        is_dry_run: options.dry_run,
    };
    if options.dry_run {
        return Ok(outcome);
    }
    if !outcome.differences.is_empty() {
        ui::say(format!("Changing:\n{}", outcome.describe_differences()).trim_end());
    }
    if outcome.stages.contains(&Stage::ApiServers) {
        changes::announce_outage(&cluster);
    }
    let is_sealed = |digest: &String| {
        cluster.wanted.iter().chain([from]).any(|spec| spec.sealed_files().any(|(_, held)| held == digest))
    };
    for (digest, content) in config.contents.iter().filter(|(digest, _)| !is_sealed(digest)) {
        let metadata = barque_plan::objects::in_system(&record::file_secret_name(digest));
        let carrier =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"content": content}});
        persist(async || Ok(desk.api.apply(&carrier).await?)).await?;
    }
    store_manifests(&desk.api, &config.manifests).await?;
    let write = desk.edit(|found, cluster| {
        found["spec"] = json!(wanted(cluster.wanted.as_ref().unwrap_or(&cluster.settings))?);
        Ok(())
    });
    let (_, before) = write.await?;
    // Asking again for what a halted change leads to is the consent to try again.
    let halted = before.change.as_ref().filter(|change| matches!(change.course, Course::Halted(_)));
    let is_way_back = outcome.differences.is_empty();
    let answer = halted.filter(|_| !is_way_back).map_or(Answer::None, |change| Answer::Once(change.outlook.mark));
    let before =
        barque_core::report::ClusterStatus { change: before.change.clone().filter(|_| !is_way_back), ..before };
    desk.follow(Kind::Settings, &before, options, answer).await?;
    if outcome.stages.is_empty() {
        desk.await_rendered().await?;
    }
    if from.manifests != to.manifests || !config.manifests.is_empty() {
        apply_manifests(&desk.api, &to.manifests).await?;
    }
    Ok(outcome)
}

pub async fn store_manifests(api: &Api, manifests: &BTreeMap<String, Secret>) -> Result<()> {
    for (digest, objects) in manifests {
        persist(async || manifests::store(api, digest, objects).await).await?;
    }
    Ok(())
}

/// The masters would do it too, but then nobody would see the error.
pub async fn apply_manifests(api: &Api, digests: &[String]) -> Result<()> {
    // A kind that a manifest defines takes a moment to be served.
    let may_pass = |error: &api::Error| error.is_transient() || error.code() == Some(404);
    let applied = wait::until(Duration::from_secs(15), async || match manifests::apply(api, digests).await {
        Err(error) if error.downcast_ref().is_some_and(may_pass) => Ok(Attempt::NotYet(error.to_string())),
        outcome => outcome.map(Attempt::Done),
    });
    applied.await.context("the settings are in force, but a manifest is not")?;
    persist(async || manifests::forget_others(api, digests).await).await
}
