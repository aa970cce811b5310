//! Copies the Cluster resource's settings into etcd, and the control-plane nodes' reports into its status.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use barque_cluster::api::Api;
use barque_core::Invalid;
use barque_core::api::cluster::{Cluster, Unchecked};
use barque_core::api::{ObjectRef, secret_text};
use barque_core::node::NodeRecord;
use barque_core::node::layout::Layout;
use barque_core::pki::identity::LARGEST_SHARED_FILES;
use barque_core::spec::node_groups;
use barque_core::state::history::Origin;
use barque_core::state::report::{ClusterStatus, RepairKind};
use barque_core::state::{ClusterState, Snapshot};
use barque_core::types::secret::Secret;
use barque_host::files;
use barque_node::state_writer;
use barque_plan::health::status;
use barque_plan::objects::cluster_resource::{self, Verdict};
use barque_plan::objects::nodes::Nodes;
use barque_plan::rollout::stages;
use barque_plan::rollout::{formats, history};
use barque_plan::state_edit::SealedEdit;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::watch::Sender;
use tokio::time::Instant;

use crate::outputs::LiveState;
use crate::recorder::Recorder;

/// Time for whoever wrote a rejected resource to read why, and fix it.
const REJECTION_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(super) struct Rejected {
    generation: i64,
    since: Instant,
}

impl Rejected {
    /// Until the resource is set back to the accepted settings.
    pub fn time_left(self) -> Duration {
        REJECTION_LIFETIME.saturating_sub(self.since.elapsed())
    }
}

pub(super) struct ResourceSync<'a> {
    pub layout: &'a Layout,
    pub node: &'a NodeRecord,
    pub api: &'a Api,
    pub recorder: &'a Recorder,
    pub live: &'a LiveState,
    pub rejection: &'a Sender<Option<String>>,
}

impl ResourceSync<'_> {
    pub async fn repair_definition(&self) -> Result<()> {
        let found = self.api.get(&cluster_resource::definition_object()).await?;
        let Some(found) = found.filter(|found| !cluster_resource::is_intact(found)) else { return Ok(()) };
        let kept = self.set_aside("definition.json", &json!(found))?;
        let mut sound = cluster_resource::definition(self.live.snapshot.state.format);
        sound.metadata = found.metadata;
        self.api.overwrite(&sound).await?;
        let summary = "the Cluster resource's definition was changed, and was put back";
        self.recorder.repaired(RepairKind::Record, summary.into(), Some(kept));
        Ok(())
    }

    fn set_aside(&self, name: &str, object: &Value) -> Result<std::path::PathBuf> {
        Ok(files::set_copy_aside(name.as_ref(), format!("{object:#}").as_bytes(), &self.layout.set_aside())?)
    }

    pub async fn sync(&self, nodes: Option<&Nodes>, rejected: &mut Option<Rejected>) -> Result<()> {
        let found = self.api.get(&cluster_resource::named(&self.live.snapshot.state.name)).await?;
        // Read after the resource, so that a write which passes the resource's version check is never stale.
        let snapshot = self.live.store.snapshot().await?;
        let Some(found) = found else { return self.create(&snapshot.state).await };
        let mut wanted = status::of(&snapshot.state, &snapshot.reports);
        let rejection = match cluster_resource::judge(&found, &snapshot.state, Timestamp::now()) {
            Verdict::Known => match cluster_resource::corrected(&found, &snapshot.state) {
                Some(corrected) => return Ok(self.api.replace_cluster(&corrected).await.map(drop)?),
                None => None,
            },
            Verdict::Accept(state) => {
                let asked = state.changes.wanted.as_ref().unwrap_or(&state.spec);
                let known = || nodes.into_iter().flat_map(Nodes::values).map(AsRef::as_ref);
                let has_new_groups =
                    asked.node_groups != wanted.wanted.as_ref().unwrap_or(&wanted.settings).node_groups;
                let members = known().filter(|_| has_new_groups).map(|node| node.name.as_str());
                let checked = formats::check_settings(&wanted, asked, known());
                match checked.and_then(|()| node_groups::check_agreement(&asked.node_groups, members)) {
                    Ok(()) => self.accept(&snapshot, state, history::origin_of(&found)).await?,
                    Err(reason) => Some(reason),
                }
            }
            Verdict::Reject(reason) => Some(reason),
        };
        let generation = found.generation();
        let earlier = rejected.take().filter(|earlier| earlier.generation == generation);
        if let Some(Invalid(reason)) = rejection {
            let current = *rejected.insert(earlier.unwrap_or(Rejected { generation, since: Instant::now() }));
            if current.time_left().is_zero() {
                return self.set_back(found, &snapshot.state, &reason).await;
            }
            wanted.observed_generation = generation;
            wanted.rejected = Some(reason);
        }
        self.rejection.send_replace(wanted.rejected.clone());
        self.write_status(found, wanted, &snapshot).await
    }

    async fn create(&self, state: &ClusterState) -> Result<()> {
        // An apply, because the API server delays a plain create of a new kind by two seconds.
        let has_status = self.api.apply_without_force(&cluster_resource::manifest(state)).await;
        if has_status.as_ref().is_err_and(|error| error.code() == Some(404)) {
            self.api.apply(&cluster_resource::definition(state.format)).await?;
        }
        let was_deleted = !has_status? && self.live.snapshot.reports.values().any(|report| report.is_settled);
        if state.accepted.is_some() && was_deleted {
            let summary = "the Cluster resource was deleted, and was made again from the accepted settings";
            self.recorder.repaired(RepairKind::Record, summary.into(), None);
        }
        Ok(())
    }

    async fn set_back(&self, found: Cluster, state: &ClusterState, reason: &str) -> Result<()> {
        let kept = self.set_aside("record.json", &json!(found))?;
        self.api.replace_cluster(&Cluster { metadata: found.metadata, ..cluster_resource::from_state(state) }).await?;
        let summary = format!("the Cluster resource was invalid ({reason}), and was set back to the accepted settings");
        self.recorder.repaired(RepairKind::Record, summary, Some(kept));
        Ok(())
    }

    async fn write_status(&self, found: Cluster, wanted: ClusterStatus, snapshot: &Snapshot) -> Result<()> {
        // Another control-plane node may have sealed a file, and deleted its Secret, since the snapshot.
        if wanted.rejected.is_some() && self.live.store.snapshot().await?.state_revision != snapshot.state_revision {
            return Ok(());
        }
        let is_leader = stages::leader(snapshot) == Some(&self.node.host);
        if let Some(next) = status::to_publish(wanted, found.read_status().as_ref(), is_leader, Timestamp::now()) {
            self.api.replace_cluster_status(&Cluster { status: Unchecked::of(&next), ..found }, false).await?;
        }
        Ok(())
    }

    /// Seals the shared files that the settings name. Returns a reason to reject the settings after all.
    async fn accept(&self, base: &Snapshot, accepted: Box<ClusterState>, origin: Origin) -> Result<Option<Invalid>> {
        if let Some(address) = accepted.spec.virtual_ip.filter(|&address| Some(address) != base.state.spec.virtual_ip)
            && let Err(reason) = barque_node::virtual_ip::check_is_free(address).await
        {
            // What answered may be another control-plane node, which has accepted the address meanwhile.
            let is_current = self.live.store.snapshot().await?.state_revision == base.state_revision;
            return Ok(is_current.then_some(reason));
        }
        let identity = state_writer::open_identity(&base.state, self.node)?;
        // A saved copy of the settings may still name a file by its plain digest.
        let keyed = |digest: &str| barque_pki::identity::keyed_digest(identity.digest_key.as_ref(), digest);
        let mut files = BTreeMap::new();
        let mut carriers = Vec::new();
        for (setting, digest) in accepted.changes.wanted.as_ref().unwrap_or(&accepted.spec).sealed_files() {
            if let Some(held) = identity.files.get(&keyed(digest)) {
                files.insert(keyed(digest), held.clone());
                continue;
            }
            let carrier = ObjectRef::in_system(cluster_resource::file_secret_name(digest));
            let content =
                self.api.get(&carrier).await?.and_then(|secret| secret_text(&secret, "content")).map(Secret::from);
            let is_named = |content: &Secret| keyed(&barque_pki::identity::file_digest(content)) == keyed(digest);
            let Some(content) = content.filter(is_named) else {
                return Ok(Some(Invalid(format!(
                    "the control-plane nodes do not have a file of spec.{setting}; `barque apply -f` sends it"
                ))));
            };
            files.insert(keyed(digest), content);
            carriers.push(carrier);
        }
        if files.values().map(|content| content.expose().len()).sum::<usize>() > LARGEST_SHARED_FILES {
            return Ok(Some(Invalid(format!(
                "the shared files are larger than {} KiB together",
                LARGEST_SHARED_FILES >> 10
            ))));
        }
        let generation = accepted.accepted.as_ref().map_or(0, |accepted| accepted.generation);
        let edit = SealedEdit::AcceptResource { accepted, files, origin };
        if state_writer::commit_sealed(&self.live.store, base, &edit, self.node).await? {
            tracing::info!("accepted generation {generation} of the Cluster resource");
            for carrier in carriers {
                self.api.delete(&carrier).await?;
            }
        }
        Ok(None)
    }
}
