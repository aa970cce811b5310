//! The loop that connects the state in etcd with what users see through the Kubernetes API.
//!
//! Every master runs it against its own API server. All its writes are conditional and follow
//! from a fresh snapshot, so it needs no leader and survives the loss of any master at once.

mod cluster_info;
mod record;
mod tickets;

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use barque_cluster::api::{Api, Login};
use barque_core::node::loopback;
use barque_core::process::Component;
use barque_plan::certificates::SUPER_ADMIN;
use barque_plan::{objects, tokens};
use tokio::sync::Notify;

use crate::agent::{Agent, Keys};

const TOPIC: &str = "Kubernetes objects";
/// Conflicts and start-up errors pass sooner than this, and are nobody's concern.
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) async fn run(agent: &Agent) -> ! {
    let (mut report, mut keys) = (agent.report.subscribe(), agent.keys.subscribe());
    loop {
        let _ = report.wait_for(|report| report.is_ready(Component::ApiServer)).await;
        let held = keys.borrow_and_update().clone();
        let is_other =
            |keys: &Keys| keys.identity != held.identity || keys.leaves[SUPER_ADMIN] != held.leaves[SUPER_ADMIN];
        tokio::select! {
            Err(error) = session(agent, &held) => {
                agent.note(TOPIC, Err(error));
                tokio::time::sleep(PATIENCE).await;
            }
            _ = async { report.wait_for(|report| !report.is_running(Component::ApiServer)).await.is_ok() } => agent.note(TOPIC, Ok(())),
            _ = async { keys.wait_for(is_other).await.is_ok() } => {}
        }
    }
}

async fn session(agent: &Agent, keys: &Keys) -> Result<Infallible> {
    let login = Login::Certificate(&keys.leaves[SUPER_ADMIN]);
    let api = Api::direct(&loopback(agent.host().ports.api).into(), &keys.identity.cluster_ca.trusted, &login)?;
    let wake = Notify::new();
    let collections = [
        barque_plan::record::COLLECTION.to_owned(),
        "/api/v1/namespaces/kube-public/configmaps?fieldSelector=metadata.name%3Dcluster-info".to_owned(),
        format!("{}?{}", tokens::SECRETS, tokens::TICKET_SELECTOR),
    ];
    let watches = collections.iter().map(|collection| Box::pin(api.watch(collection, || wake.notify_one())));
    tokio::select! {
        (never, ..) = futures_util::future::select_all(watches) => never,
        never = keep(agent, &api, keys, &wake) => never,
    }
}

async fn keep(agent: &Agent, api: &Api, keys: &Keys, wake: &Notify) -> ! {
    let mut link = agent.link.subscribe();
    let (mut has_foundation, mut failing_since) = (false, None);
    loop {
        let outcome = pass(agent, api, keys, &mut has_foundation).await;
        failing_since = outcome.is_err().then(|| failing_since.unwrap_or_else(Instant::now));
        if failing_since.is_none_or(|since: Instant| since.elapsed() > PATIENCE) {
            agent.note(TOPIC, outcome);
        }
        let retry =
            failing_since.map(|since| (since.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(5)));
        tokio::select! {
            () = wake.notified() => {}
            _ = link.changed() => {}
            () = tokio::time::sleep(retry.unwrap_or_default()), if retry.is_some() => {}
        }
    }
}

async fn pass(agent: &Agent, api: &Api, keys: &Keys, has_foundation: &mut bool) -> Result<()> {
    let Some(link) = agent.current_link() else { return Ok(()) };
    if !*has_foundation {
        for object in objects::foundation() {
            api.apply(&object)
                .await
                .with_context(|| format!("cannot apply {}", barque_cluster::api::path_of(&object)))?;
        }
        *has_foundation = true;
    }
    let (record, info, tickets) = tokio::join!(
        record::keep(agent, api, &link),
        cluster_info::keep(api, &link.store, &keys.identity),
        tickets::keep(api, &link.snapshot.state, &keys.identity)
    );
    record.context("the Cluster record").and(info.context("cluster-info")).and(tickets.context("a join ticket"))
}
