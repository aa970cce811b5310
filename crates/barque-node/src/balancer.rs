//! `barque proxy`: a balancer over the API servers, and its probes. It learns the servers from a file or from the
//! cluster.

pub mod user_webhook;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use barque_cluster::api::Api;
use barque_cluster::net::https::{self, Connection, Tls};
use barque_core::api::cluster::Cluster;
use barque_core::node::backends::Backends;
use barque_core::stored::Stored;
use barque_core::types::names::Endpoint;
use barque_host::balancer::{Balancer, Health};
use barque_host::files;
use barque_plan::doctor::roster::{self, advertised};
use barque_plan::objects::cluster_resource;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

const PROBE_EVERY: Duration = Duration::from_millis(400);
/// If `/readyz` takes longer than this, a second request checks whether the server answers at all.
const SLOW: Duration = Duration::from_millis(250);
/// This outlasts one lost SYN, which Linux sends again after a second.
const SILENT: Duration = Duration::from_millis(1700);
const READY_DEADLINE: Duration = Duration::from_secs(4);

/// The list of servers in this file, if it is readable.
pub fn saved(path: &Path) -> Option<Backends> {
    Backends::decode(&files::read(path).ok()??).ok()
}

/// Balances over the servers in `path`, and follows changes to the file. While that is damaged, the last list is used.
/// After `retired` it accepts no more connections, and returns when the last one has ended.
pub async fn serve_file(
    listener: TcpListener,
    path: &Path,
    health: Option<&Path>,
    retired: impl Future<Output = ()>,
) -> Result<()> {
    let list =
        watch::Sender::new(saved(path).with_context(|| format!("{} holds no list of API servers", path.display()))?);
    let follow = async {
        loop {
            sleep(PROBE_EVERY).await;
            if let Some(backends) = saved(path) {
                list.send_if_modified(|held| std::mem::replace(held, backends) != *held);
            }
        }
    };
    tokio::select! {
        outcome = serve(listener, list.subscribe(), health, retired) => outcome,
        never = follow => never,
    }
}

/// Balances over the control-plane nodes that the cluster itself lists, and saves each new list in `path`.
pub async fn serve_cluster(
    listener: TcpListener,
    api: &Api,
    first: Backends,
    path: &Path,
    is_outside: bool,
) -> Result<()> {
    // Asking through the balancer itself keeps the list fresh whichever control-plane node is lost.
    let mut own = listener.local_addr()?;
    if own.ip().is_unspecified() {
        own = barque_core::node::loopback(own.port());
    }
    let direct = api;
    let api = direct.rerouted(&own.into())?;
    let wake = Notify::new();
    let list = watch::Sender::new(first);
    let follow = async {
        loop {
            let backends = list.borrow().clone();
            if saved(path).as_ref() != Some(&backends) {
                files::write(path, &backends.encode(), 0o644).unwrap_or_else(|error| tracing::warn!("{error}"));
            }
            // If every saved server has gone, the kubeconfig's own server is asked.
            let listed = match servers_of(&api, direct.endpoint(), is_outside).await {
                Err(_) => servers_of(direct, direct.endpoint(), is_outside).await,
                listed => listed,
            };
            match listed {
                Ok(servers) if servers != backends.servers => list.send_modify(|list| list.servers = servers),
                Ok(_) => wake.notified().await,
                Err(_) => sleep(READY_DEADLINE).await,
            }
        }
    };
    let clusters = cluster_resource::all();
    let slices = roster::slices();
    tokio::select! {
        outcome = serve(listener, list.subscribe(), None, std::future::pending()) => outcome,
        never = follow => never,
        never = api.watch(&clusters, || wake.notify_one()) => never,
        never = api.watch(&slices, || wake.notify_one()) => never,
    }
}

/// The control-plane nodes of a barque cluster, or the API servers that any other cluster advertises.
pub async fn servers_of(api: &Api, entry: &Endpoint, is_outside: bool) -> Result<Vec<Endpoint>> {
    // Only 403 and 404 mean another distribution. After any other error the fallback would list private addresses.
    let records = api
        .list(&cluster_resource::all())
        .await
        .or_else(|error| if matches!(error.code(), Some(403 | 404)) { Ok(Vec::new()) } else { Err(error) })?;
    let status = records.iter().find_map(Cluster::read_status);
    let servers: Vec<Endpoint> = match status {
        Some(status) => status
            .as_seen_from(entry, is_outside)
            .masters
            .into_iter()
            .filter(|master| master.phase.is_in_service())
            .map(|master| master.api)
            .collect(),
        None => api.list(&roster::slices()).await?.iter().flat_map(advertised).collect(),
    };
    anyhow::ensure!(!servers.is_empty(), "the cluster lists no API server");
    Ok(servers)
}

async fn serve(
    listener: TcpListener,
    list: watch::Receiver<Backends>,
    health: Option<&Path>,
    retired: impl Future<Output = ()>,
) -> Result<()> {
    let balancer = Arc::new(Balancer::default());
    balancer.set_servers(&list.borrow().servers);
    let accepting = tokio::spawn(Arc::clone(&balancer).serve(listener));
    let finish = async {
        retired.await;
        accepting.abort();
        tracing::info!("a new balancer has taken over, and this one finishes its connections");
        balancer.drained().await;
    };
    tokio::select! {
        () = finish => Ok(()),
        Err(error) = follow_servers(&balancer, list, health) => Err(error),
    }
}

async fn follow_servers(
    balancer: &Balancer,
    mut list: watch::Receiver<Backends>,
    health: Option<&Path>,
) -> Result<Infallible> {
    loop {
        let backends = list.borrow_and_update().clone();
        tracing::info!("balancing over {}", barque_core::list(&backends.servers));
        balancer.set_servers(&backends.servers);
        let tls = Tls::trusting(&backends.ca, None).context("the cluster's CA")?;
        let probes = futures_util::future::join_all(
            backends.servers.iter().map(|server| follow_health(balancer, server, &tls, health)),
        );
        tokio::select! {
            _ = probes, if !backends.servers.is_empty() => {}
            changed = list.changed() => changed?,
        }
    }
}

/// Probes one server for ever. Each change of health is saved in `file`, for the agent's metrics.
async fn follow_health(balancer: &Balancer, server: &Endpoint, tls: &Tls, file: Option<&Path>) -> ! {
    let mut connection = None;
    let mut is_saved = false;
    loop {
        let probe = timeout(READY_DEADLINE, readiness(&mut connection, server, tls));
        let health = tokio::select! {
            health = probe => health.unwrap_or(Health::Unready),
            () = silence(server, tls) => Health::Silent,
        };
        if balancer.set_health(server, health) {
            tracing::info!("{server} is {}", format!("{health:?}").to_lowercase());
            is_saved = false;
        }
        if let Some(file) = file.filter(|_| !is_saved).map(Path::to_owned) {
            // The write runs on another thread, because this one carries every connection.
            let text = serde_json::json!(balancer.readiness()).to_string();
            is_saved = tokio::task::spawn_blocking(move || files::write(&file, text.as_bytes(), 0o600))
                .await
                .is_ok_and(|written| written.is_ok());
        }
        sleep(PROBE_EVERY).await;
    }
}

async fn readiness(kept: &mut Option<Connection>, server: &Endpoint, tls: &Tls) -> Health {
    let mut connection = match kept.take().filter(|connection| !connection.is_closed()) {
        Some(connection) => connection,
        None => match Connection::open(server, tls).await {
            Ok(connection) => connection,
            Err(https::Error::Connect { .. } | https::Error::Untrusted(_)) => return Health::Refusing,
            Err(https::Error::Exchange(_)) => return Health::Unready,
        },
    };
    let Ok(reply) = connection.get("/readyz").await else { return Health::Unready };
    *kept = Some(connection);
    // A cluster that admits no anonymous request answers 401, ready or not.
    match reply.status {
        200 | 401 => Health::Ready,
        _ if reply.body.contains("[-]shutdown") => Health::Draining,
        _ => Health::Unready,
    }
}

/// Returns only if the server answers nothing at all. `/readyz` cannot show that: it is slow on every server during an
/// etcd election, which is no reason to cut connections.
async fn silence(server: &Endpoint, tls: &Tls) {
    sleep(SLOW).await;
    if timeout(SILENT, https::get(server, tls, "/version")).await.is_ok() {
        std::future::pending::<()>().await;
    }
}
