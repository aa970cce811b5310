//! The schedule. Every master keeps its own backups, so that any survivor has some; one of them sends the copies.

use std::time::Duration;

use anyhow::{Context, Result};
use barque_artifacts::backup::{Bucket, S3Login};
use barque_core::backup::{Label, Occasion, Place};
use barque_core::report::{BackupReport, Standing};
use barque_core::state::ClusterState;
use barque_host::files;
use barque_plan::backups;
use barque_plan::change::conduct;
use jiff::Timestamp;

use crate::agent::Agent;
use crate::base::update;

/// Also how soon a backup that a command took shows in the report.
const RECHECK: Duration = Duration::from_secs(60);

pub(crate) async fn run(agent: &Agent) -> ! {
    let (started, mut copy, mut shipped) = (Timestamp::now(), agent.copy.subscribe(), None);
    loop {
        let state = copy.borrow_and_update().state.clone();
        let outcome = pass(agent, &state, started, &mut shipped).await;
        let due = agent.report.borrow().backups.and_then(|report| report.due).filter(|_| outcome.is_ok());
        let pause = due.map_or(RECHECK, |due| {
            due.duration_since(Timestamp::now()).try_into().unwrap_or(Duration::from_secs(1)).min(RECHECK)
        });
        agent.note("backup", outcome);
        let _ = tokio::time::timeout(pause, copy.wait_for(|copy| copy.state.spec.backup != state.spec.backup)).await;
    }
}

async fn labels(folder: &Place, login: &S3Login) -> Result<Vec<Label>> {
    Ok(super::list(folder, login).await?.into_iter().map(|(label, _)| label).collect())
}

async fn pass(
    agent: &Agent,
    state: &ClusterState,
    started: Timestamp,
    shipped: &mut Option<(Place, Label)>,
) -> Result<()> {
    let (spec, identity) = (&state.spec.backup, agent.keys.borrow().identity.clone());
    let (own, login) = (Place::Disk(agent.layout.backups()), super::login_of(spec, &identity));
    let survey = async || {
        let (found, now) = (labels(&own, &login).await?, Timestamp::now());
        let latest = backups::latest_scheduled(&found, &state.name, now).cloned();
        let rank = state.active().position(|host| host.id == agent.host().id).unwrap_or(0);
        let due = backups::due(spec, latest.as_ref().map(|label| label.taken), started, rank);
        let of_any_kind = found.iter().filter(|label| label.cluster == state.name).map(|label| label.taken).max();
        update(&agent.report, |report| report.backups = Some(BackupReport { latest: of_any_kind, due }));
        anyhow::Ok((latest, due.is_some_and(|due| due <= now)))
    };
    let (mut latest, is_due) = survey().await?;
    let Some(link) = agent.current_link().filter(|_| agent.standing() == Standing::Member) else { return Ok(()) };
    if is_due {
        super::take(&agent.layout, &link.store, identity.clone(), Occasion::Scheduled).await?;
        prune(&own, &login, state).await?;
        (latest, _) = survey().await?;
    }
    let is_sender = conduct::conductor(&link.snapshot) == Some(agent.host());
    if let Some((folder, label)) =
        spec.to.clone().zip(latest).filter(|next| is_sender && shipped.as_ref() != Some(next))
    {
        let lock = super::lock_of(spec, &identity).context("there is nothing to encrypt it with")?;
        let copy = super::ship(&label, &agent.layout.backups().join(label.to_string()), &folder, lock, &login).await?;
        tracing::info!("wrote the backup {copy}");
        prune(&folder, &login, state).await?;
        *shipped = Some((folder, label));
    }
    Ok(())
}

async fn prune(folder: &Place, login: &S3Login, state: &ClusterState) -> Result<()> {
    for label in backups::to_prune(&labels(folder, login).await?, &state.name, state.spec.backup.keep, Timestamp::now())
    {
        match folder.join(&label.to_string()) {
            Place::Disk(path) => drop(files::remove_tree(&path)?),
            Place::S3 { bucket, key } => Bucket::new(&bucket, login)?.delete(&key).await?,
        }
    }
    Ok(())
}
