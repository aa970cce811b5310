//! Keeping etcd within its quota. The leader's agent does it for every member, one at a time,
//! which takes no write and no lock.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use barque_cluster::etcd::{Client, Status};
use barque_core::node::{Host, loopback};
use barque_core::report::RepairKind;
use barque_core::state::ClusterState;
use barque_plan::repair;

use crate::agent::Agent;

const RECHECK: Duration = Duration::from_secs(3);
/// Between two looks at the other members, and two attempts on a database that stays full.
const SURVEY_EVERY: Duration = Duration::from_secs(300);
const RETRY_WHEN_FULL: Duration = Duration::from_secs(10);

pub(crate) async fn run(agent: &Agent) -> ! {
    let (mut surveyed, mut full_at) = (Instant::now(), None);
    loop {
        tokio::time::sleep(RECHECK).await;
        let (state, report) = (agent.copy.borrow().state.clone(), agent.report.borrow().clone());
        let is_full = report.problems.iter().any(|problem| problem.contains("NOSPACE"));
        if report.leads_etcd && is_full {
            let outcome = make_room(agent, &state, &mut full_at).await;
            let pause = if outcome.is_ok() { Duration::ZERO } else { RETRY_WHEN_FULL };
            outcome.map_or_else(
                |error| agent.note("etcd's space", Err(error)),
                |is_mended| {
                    if is_mended {
                        agent.note("etcd's space", Ok(()))
                    }
                },
            );
            tokio::time::sleep(pause).await;
            continue;
        }
        full_at = None;
        agent.note("etcd's space", Ok(()));
        let is_calm = state.turn.is_none() && state.changes.current.is_none();
        if report.leads_etcd && is_calm && (surveyed.elapsed() > SURVEY_EVERY || report.etcd_percent_used > Some(50)) {
            surveyed = Instant::now();
            tidy(agent, &state).await.unwrap_or_else(|error| tracing::debug!("etcd is not defragmented now: {error}"));
        }
    }
}

/// The leader last.
fn members<'a>(agent: &Agent, state: &'a ClusterState) -> Result<Vec<(&'a Host, Client)>> {
    let (credentials, mut hosts) = (agent.etcd_credentials()?, state.active().collect::<Vec<_>>());
    hosts.sort_by_key(|host| host.id == agent.host().id);
    Ok(hosts.into_iter().map(|host| (host, Client::new(host.etcd_client(), &credentials))).collect())
}

/// Only while every member answers, since the one in hand does not.
async fn tidy(agent: &Agent, state: &ClusterState) -> Result<()> {
    let members = members(agent, state)?;
    for (host, etcd) in &members {
        let Status { database_bytes, bytes_in_use, .. } = etcd.status().await?;
        if repair::defragmenting_pays(database_bytes, bytes_in_use, state.spec.etcd_quota()) {
            for (_, other) in &members {
                other.read_prefix("/barque/state").await?;
            }
            etcd.defragment().await?;
            let summary = format!(
                "etcd on {} was defragmented, from {} to {} MiB",
                host.name,
                database_bytes >> 20,
                etcd.status().await?.database_bytes >> 20
            );
            agent.repaired(RepairKind::EtcdSpace, summary, None);
        }
    }
    Ok(())
}

/// `full_at` is the revision at which it was last found to be really full. Returns whether it tried.
async fn make_room(agent: &Agent, state: &ClusterState, full_at: &mut Option<(i64, u64)>) -> Result<bool> {
    let (own, quota) =
        (Client::new(loopback(agent.host().ports.etcd_client), &agent.etcd_credentials()?), state.spec.etcd_quota());
    let status = own.status().await?;
    if !status.is_full() || *full_at == Some((status.revision, quota)) {
        return Ok(false);
    }
    own.compact(status.revision).await?;
    let mut largest = 0;
    for (_, etcd) in members(agent, state)? {
        // One that is off raises the alarm again if it must, when it returns.
        if etcd.read_prefix("/barque/state").await.is_ok() {
            etcd.defragment().await?;
            largest = largest.max(etcd.status().await?.database_bytes);
        }
    }
    if !repair::has_room(largest, quota) {
        let fillers = fillers(&own).await?;
        *full_at = Some((status.revision, quota));
        bail!(
            "it is still full after compacting, and refuses all writes but deletions. Its quota of {} MiB goes to {fillers}. Delete some of those; writes then resume by themselves",
            quota >> 20
        );
    }
    own.disarm_no_space().await?;
    agent.repaired(
        RepairKind::EtcdSpace,
        format!("etcd was full, and was compacted to {} of its {} MiB", largest >> 20, quota >> 20),
        None,
    );
    Ok(true)
}

async fn fillers(etcd: &Client) -> Result<String> {
    let (mut sizes, mut page) = (BTreeMap::<String, usize>::new(), etcd.read_page("/", None).await?);
    while !page.is_empty() {
        page.iter().for_each(|entry| *sizes.entry(repair::kind_of(&entry.key)).or_default() += entry.value.len());
        page = etcd.read_page("/", page.last()).await?;
    }
    let mut sizes: Vec<_> = sizes.into_iter().collect();
    sizes.sort_by_key(|&(_, size)| std::cmp::Reverse(size));
    Ok(barque_core::list(sizes.iter().take(3).map(|(kind, size)| format!("{kind} ({} MiB)", size >> 20))))
}
