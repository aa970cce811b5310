//! The same check for control-plane nodes that are about to found a cluster, and so have no etcd to talk through.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use barque_cluster::wait::{self, Attempt};
use barque_core::node::Id;
use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

/// This covers the time by which one SSH login may lag behind another.
const DEADLINE: Duration = Duration::from_secs(10);
const GREETING_DEADLINE: Duration = Duration::from_secs(1);

/// One port of a founder, and the id with which that founder greets.
pub type Peer<'a> = (SocketAddr, &'a Id);

/// Succeeds once this host has connected to every other founder's port, and each of them to its own. All must run it at
/// the same time.
pub async fn meet((address, id): Peer<'_>, others: &[Peer<'_>]) -> Result<()> {
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let dials = try_join_all(others.iter().map(|&other| dial(id, other)));
    // A failed dial says more, so it gets to fail first.
    let answers = async {
        let answered = timeout(DEADLINE + GREETING_DEADLINE * 2, answer(&listener, id, others)).await;
        answered.ok().with_context(|| format!("not every other control-plane node has connected to {address}"))?
    };
    tokio::try_join!(dials, answers).map(drop)
}

async fn exchange_ids(mut stream: TcpStream, own: &Id) -> Result<Id> {
    stream.write_all(own.0.as_bytes()).await?;
    let mut theirs = vec![0; own.0.len()];
    stream.read_exact(&mut theirs).await?;
    Ok(Id(String::from_utf8(theirs)?))
}

async fn dial(own: &Id, (address, id): Peer<'_>) -> Result<()> {
    let greet = async || {
        ensure!(exchange_ids(TcpStream::connect(address).await?, own).await? == *id, "another program answers");
        Ok(())
    };
    wait::until(DEADLINE, async || {
        anyhow::Ok(match timeout(GREETING_DEADLINE, greet()).await {
            Ok(Ok(())) => Attempt::Done(()),
            Ok(Err(error)) => Attempt::NotYet(format!("cannot reach {address}: {error}")),
            Err(_) => Attempt::NotYet(format!("cannot reach {address}: no answer")),
        })
    })
    .await
}

async fn answer(listener: &TcpListener, own: &Id, others: &[Peer<'_>]) -> Result<()> {
    let mut awaited: BTreeSet<&Id> = others.iter().map(|(_, id)| *id).collect();
    while !awaited.is_empty() {
        let (stream, _) = listener.accept().await?;
        // Anybody may connect, such as a load balancer's health check.
        if let Ok(Ok(id)) = timeout(GREETING_DEADLINE / 2, exchange_ids(stream, own)).await {
            awaited.remove(&id);
        }
    }
    Ok(())
}
