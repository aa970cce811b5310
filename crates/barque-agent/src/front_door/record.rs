//! Copies the Cluster record's settings into etcd, and the masters' reports into its status.

use anyhow::Result;
use barque_cluster::api::Api;
use barque_core::Invalid;
use barque_core::identity::LARGEST_SHARED_FILES;
use barque_core::secret::Secret;
use barque_core::state::{ClusterState, Snapshot};
use barque_pki::seal;
use barque_plan::record::{self, Verdict};
use barque_plan::{status, tokens};
use serde_json::json;

use crate::agent::{Agent, Link};

pub(super) async fn keep(agent: &Agent, api: &Api, link: &Link) -> Result<()> {
    let path = record::path(&link.snapshot.state.name);
    let found = api.get(&path).await?;
    // Read after the record: a write that passes the record's version check is then never stale.
    let snapshot = link.store.snapshot().await?;
    let Some(mut found) = found else {
        // An apply, because the API server delays a plain create of a new kind by two seconds.
        let created = api.apply_without_force(&record::from_state(&snapshot.state)).await;
        if created.as_ref().is_err_and(|error| error.code() == Some(404)) {
            api.apply(&record::definition()).await?;
        }
        created?;
        tracing::info!("created the Cluster record from the accepted settings");
        return Ok(());
    };
    let mut wanted = status::of(&snapshot.state, &snapshot.reports);
    let rejection = match record::judge(&found, &snapshot.state) {
        Verdict::Known => match record::corrected(&found, &snapshot.state) {
            Some(corrected) => return Ok(api.replace(&path, &corrected).await.map(drop)?),
            None => None,
        },
        Verdict::Accept(state) => accept(agent, api, link, &snapshot, *state).await?,
        Verdict::Reject(reason) => Some(reason),
    };
    if let Some(Invalid(reason)) = rejection {
        (wanted.observed_generation, wanted.rejected) = (record::version(&found).generation, Some(reason));
    }
    agent.rejection.send_replace(wanted.rejected.clone());
    // Another master may have sealed a file, and deleted its Secret, since the snapshot.
    let is_stale = wanted.rejected.is_some() && link.store.snapshot().await?.state_revision != snapshot.state_revision;
    if !is_stale && record::status(&found).as_ref() != Some(&wanted) {
        found["status"] = json!(wanted);
        api.replace(&format!("{path}/status"), &found).await?;
    }
    Ok(())
}

/// Seals the shared files that the settings name. Returns a reason to reject them after all.
async fn accept(
    agent: &Agent,
    api: &Api,
    link: &Link,
    base: &Snapshot,
    state: ClusterState,
) -> Result<Option<Invalid>> {
    let (mut identity, mut carriers) = (agent.identity_in(&base.state)?, Vec::new());
    let files = state.changes.wanted.as_ref().map(|wanted| wanted.files.clone()).unwrap_or_default();
    for (name, digest) in &files {
        if !identity.files.contains_key(digest) {
            let path = format!("{}/{}", tokens::SECRETS, record::file_secret_name(digest));
            let content = api.get(&path).await?.and_then(|secret| tokens::field(&secret, "content")).map(Secret::from);
            let Some(content) = content.filter(|content| barque_pki::identity::file_digest(content) == *digest) else {
                return Ok(Some(Invalid(format!(
                    "the masters do not have the file {name}; `barque apply -f` sends it"
                ))));
            };
            identity.files.insert(digest.clone(), content);
            carriers.push(path);
        }
    }
    if files
        .values()
        .filter_map(|digest| identity.files.get(digest))
        .map(|content| content.expose().len())
        .sum::<usize>()
        > LARGEST_SHARED_FILES
    {
        return Ok(Some(Invalid(format!(
            "the shared files are larger than {} KiB together",
            LARGEST_SHARED_FILES >> 10
        ))));
    }
    let generation = state.accepted.as_ref().map_or(0, |accepted| accepted.generation);
    if link.store.replace(base, seal::with_identity(state, &identity)?).await? {
        tracing::info!("accepted generation {generation} of the Cluster record");
        for path in carriers {
            api.delete(&path).await?;
        }
    }
    Ok(None)
}
