//! Copies the Cluster record's settings into etcd, and the masters' reports into its status.

use anyhow::Result;
use barque_cluster::api::Api;
use barque_plan::record::{self, Verdict};
use barque_plan::status;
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
    match record::judge(&found, &snapshot.state) {
        Verdict::Known => {}
        Verdict::Accept(state) => {
            if link.store.replace(&snapshot, *state).await? {
                tracing::info!("accepted generation {} of the Cluster record", record::version(&found).generation);
            }
            return Ok(());
        }
        Verdict::Reject(reason) => {
            (wanted.observed_generation, wanted.rejected) = (record::version(&found).generation, Some(reason.0))
        }
    }
    agent.rejection.send_replace(wanted.rejected.clone());
    if record::status(&found).as_ref() != Some(&wanted) {
        found["status"] = json!(wanted);
        api.replace(&format!("{path}/status"), &found).await?;
    }
    Ok(())
}
