//! Checks, before a join changes anything, that every control-plane node can connect to the joiner.
//!
//! etcd would not notice the problem, because a learner that can only connect outwards still catches up.

pub mod founders;

use std::time::Duration;

use anyhow::{Result, bail};
use barque_cluster::etcd::store::Store;
use barque_cluster::wait::{self, Attempt};
use barque_core::list;
use barque_core::node::{Host, Id};
use barque_core::state::ReachabilityCheck;
use barque_plan::etcd::membership;
use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

/// This outlasts a dead control-plane node's report, so that such a node shows as down before time runs out.
const DEADLINE: Duration = Duration::from_secs(15);

/// Asks the control-plane nodes to connect to this host. It greets them with the request's id, so the check also fails
/// if another machine has the address.
pub async fn ask(store: &Store, host: &Host, runs_etcd: bool) -> Result<()> {
    request(store, host, if runs_etcd { host.ports.shared().into() } else { vec![host.ports.api] }, runs_etcd).await
}

/// The same for a control-plane node whose address has changed. Only etcd's peer port is tried, because its API server
/// may be listening already.
pub async fn ask_those_up(store: &Store, host: &Host) -> Result<()> {
    request(store, host, vec![host.ports.etcd_peer], false).await
}

async fn request(store: &Store, host: &Host, ports: Vec<u16>, needs_all: bool) -> Result<()> {
    let id = barque_pki::random::id();
    let reachability_check = ReachabilityCheck { address: host.address, ports };
    let greet = async |port: u16| {
        // If the address is not this host's, the check goes ahead and the control-plane nodes report the failure.
        if let Ok(listener) = TcpListener::bind((host.address, port)).await {
            while let Ok((mut stream, _)) = listener.accept().await {
                let _ = stream.write_all(id.0.as_bytes()).await;
            }
        }
        std::future::pending::<()>().await;
    };
    let ask = async {
        let lease = store.etcd().grant(DEADLINE).await?;
        store.reachability_check(&id, &reachability_check, lease).await?;
        let answers = answers(store, &id, needs_all).await;
        let _ = store.etcd().revoke(lease).await;
        answers
    };
    let failures = tokio::select! {
        biased;
        _ = join_all(reachability_check.ports.iter().copied().map(greet)) => Vec::new(),
        answers = ask => answers?,
    };
    if !failures.is_empty() {
        bail!(
            "the control-plane nodes cannot reach this host at {}:\n  {}\nChoose another address with \
             --apiserver-advertise-address, or open TCP ports {} to them. Nothing was changed",
            host.address,
            failures.join("\n  "),
            list(&reachability_check.ports)
        );
    }
    Ok(())
}

async fn answers(store: &Store, id: &Id, needs_all: bool) -> Result<Vec<String>> {
    wait::until(DEADLINE, async || {
        let snapshot = match store.snapshot().await {
            Ok(snapshot) => snapshot,
            Err(error) => return Ok(Attempt::NotYet(error.to_string())),
        };

        let down: Vec<_> = membership::down(&snapshot).iter().map(|master| master.name.clone()).collect();
        if needs_all && !down.is_empty() {
            return Ok(Attempt::NotYet(membership::Wait::Down(down).to_string()));
        }
        let mut failures = Vec::new();
        for master in snapshot.state.active().filter(|master| !down.contains(&master.name)) {
            match snapshot.reports.get(&master.id).and_then(|report| report.reachability_checks.get(id)) {
                Some(failed) if failed.is_empty() => {}
                Some(failed) => failures.push(format!("{}: {}", master.name, list(failed))),
                None => return Ok(Attempt::NotYet(format!("the agent of {} does not answer", master.name))),
            }
        }
        anyhow::Ok(Attempt::Done(failures))
    })
    .await
}
