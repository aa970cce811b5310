//! `barque status`.

use anyhow::{Result, bail};
use barque_agent::control;
use barque_agent::records::Records;
use barque_core::process::Component;
use barque_core::report::{AgentStatus, ClusterStatus, MasterStatus, Standing};
use barque_core::state::Phase;
use barque_plan::{membership, status};
use jiff::Timestamp;
use serde_json::json;

use crate::context::{Context, cluster_record};
use crate::ui;

const REPAIRS_SHOWN: usize = 10;

pub async fn run(context: &Context) -> Result<()> {
    let local = context.local_masters()?;
    let (cluster, mut faults) = match from_agents(&local).await {
        Some(known) => known,
        None => from_api(context, local.first()).await?,
    };
    faults.extend(status::faults(&cluster));
    let mut document = json!(cluster);
    (document["healthy"], document["faults"]) = (faults.is_empty().into(), json!(faults));
    context.print(&document, &describe(&cluster, &faults));
    Ok(())
}

/// Needs neither a quorum nor an API server.
async fn from_agents(local: &[Records]) -> Option<(ClusterStatus, Vec<String>)> {
    let answers = futures_util::future::join_all(local.iter().map(|records| control::status(&records.layout))).await;
    let answers: Vec<(&Records, AgentStatus)> =
        local.iter().zip(answers).filter_map(|(records, answer)| Some((records, answer.ok()?))).collect();
    let (_, best) = answers.iter().min_by_key(|(_, answer)| answer.store_error.is_some())?;
    let mut cluster = best.cluster.clone();
    let mut faults = Vec::new();
    if let Some(reason) = &best.store_error {
        let (needed, all) = (membership::quorum(cluster.masters.len()), cluster.masters.len());
        faults.push(format!("etcd cannot be read from here, and needs {needed} of the {all} masters. Bring back those that are off; they rejoin by themselves. Cause: {reason}"));
    }
    for (records, answer) in &answers {
        let name = &records.host().name;
        if let Standing::Halted(text) | Standing::Joining(text) = &answer.standing {
            faults.push(format!("{name}: {text}"));
        }
        for master in cluster.masters.iter_mut().filter(|master| master.name == *name && master.report.is_none()) {
            answer.cluster.masters.iter().filter(|own| own.name == *name).for_each(|own| *master = own.clone());
        }
    }
    Some((cluster, faults))
}

async fn from_api(context: &Context, local: Option<&Records>) -> Result<(ClusterStatus, Vec<String>)> {
    let mut faults = Vec::new();
    if let Some(records) = local {
        let running = control::running_components(&records.layout);
        if control::agent_runs(&records.layout) {
            faults.push(format!("the agent on this machine does not answer; see `{}`", context.command("logs agent")));
        } else if running.is_empty() {
            bail!("the cluster is not running on this machine. {}", context.start_hint(records));
        } else {
            let running = barque_core::list(running.iter().map(|(component, _)| component));
            faults.push(format!(
                "no agent runs on this machine, so nothing supervises {running}, and the table may be out of date. {}",
                context.start_hint(records)
            ));
        }
    }
    match (async { cluster_record(&context.api().await?).await }.await, local) {
        (Ok((_, cluster)), _) => Ok((cluster, faults)),
        (Err(error), Some(records)) => {
            faults.push(error.to_string());
            Ok((status::of(&records.copy.state, &Default::default()), faults))
        }
        (Err(error), None) => Err(error),
    }
}

fn row(master: &MasterStatus) -> Vec<String> {
    let cell =
        |component| match master.report.as_ref().map(|report| report.component(component).cloned().unwrap_or_default())
        {
            None => "unknown".to_owned(),
            Some(report) => {
                let state = if report.ready {
                    "ready"
                } else if report.pid.is_some() {
                    "not ready"
                } else {
                    "stopped"
                };
                match report.restarts {
                    0 => state.into(),
                    1 => format!("{state} (1 restart)"),
                    restarts => format!("{state} ({restarts} restarts)"),
                }
            }
        };
    let name = match master.phase {
        Phase::Active => master.name.to_string(),
        Phase::Joining => format!("{} (joining)", master.name),
        Phase::Leaving => format!("{} (leaving)", master.name),
    };
    let components = [
        Component::Etcd,
        Component::ApiServer,
        Component::ControllerManager,
        Component::Scheduler,
        Component::Balancer,
    ];
    let identity =
        master.report.as_ref().map_or("unknown".into(), |report| report.identity_digest.chars().take(8).collect());
    [name, master.api.to_string()].into_iter().chain(components.map(cell)).chain([identity]).collect()
}

fn describe(cluster: &ClusterStatus, faults: &[String]) -> String {
    let active = cluster.masters.iter().filter(|master| master.phase == Phase::Active).count();
    let verdict = match (faults.is_empty(), active.saturating_sub(membership::quorum(active))) {
        (false, _) => "needs attention".into(),
        (true, 0) => "healthy, but needs three masters to survive the loss of one".into(),
        (true, spare) => format!("healthy, and can lose {spare} of its {active} masters"),
    };
    let endpoint = cluster.endpoint.as_ref().map(|endpoint| format!(" at {endpoint}")).unwrap_or_default();
    let table = ui::table(
        &["MASTER", "ADDRESS", "ETCD", "API", "CONTROLLERS", "SCHEDULER", "PROXY", "IDENTITY"],
        cluster.masters.iter().map(row),
    );
    let mut text =
        format!("Cluster {}{endpoint}, Kubernetes {}: {verdict}\n\n{table}\n", cluster.name, cluster.version);
    if !faults.is_empty() {
        text += &format!("\nFaults:\n  {}\n", faults.join("\n  "));
    }
    let mut repairs: Vec<_> = cluster
        .masters
        .iter()
        .flat_map(|master| {
            master.report.iter().flat_map(|report| &report.repairs).map(move |repair| (&master.name, repair))
        })
        .collect();
    repairs.sort_by_key(|(_, repair)| std::cmp::Reverse(repair.time));
    if !repairs.is_empty() {
        text += "\nLatest repairs:\n";
    }
    for (name, repair) in repairs.into_iter().take(REPAIRS_SHOWN) {
        text += &format!("  {name}, {} ago: {repair}\n", ui::rough(Timestamp::now().duration_since(repair.time)));
    }
    text
}
