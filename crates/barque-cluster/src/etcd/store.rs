//! barque's keys in etcd.

use std::collections::BTreeMap;
use std::time::Duration;

use barque_core::node::Id;
use barque_core::state::report::Report;
use barque_core::state::{ClusterState, EtcdMember, ReachabilityCheck, Snapshot};
use barque_core::stored::{DecodeError, Stored};
use barque_core::types::names::Endpoint;

use crate::etcd::{self, Client, Credentials, Entry, Lease, Watch};

const PREFIX: &str = "/barque/";
const STATE: &str = "/barque/state";
const REPORTS: &str = "/barque/reports/";
const REACHABILITY_CHECKS: &str = "/barque/knocks/";
/// It is rewritten twice a second, so it lies outside the prefix that every agent watches.
const VIRTUAL_IP: &str = "/barque-virtual-ip";
/// How long each member gets to answer before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Etcd(#[from] etcd::Error),
    #[error("in etcd, {0}")]
    Decode(#[from] DecodeError),
    #[error("etcd holds no cluster state")]
    Empty,
    #[error("no etcd member answers with a quorum behind it ({})", barque_core::list(.0))]
    NoQuorum(Vec<etcd::Error>),
}

/// A connection to one member that had a quorum when it was chosen.
#[derive(Clone)]
pub struct Store {
    etcd: Client,
}

fn documents<T: Stored>(entries: &[Entry], prefix: &str) -> BTreeMap<Id, T> {
    // An unreadable report counts as an absent agent, which every planner takes as unsafe.
    let read = |entry: &Entry| Some((Id(entry.key.strip_prefix(prefix)?.into()), T::decode(&entry.value).ok()?));
    entries.iter().filter_map(read).collect()
}

impl Store {
    /// Prefers the earlier addresses, but a silent one delays the next only briefly.
    pub async fn connect(addresses: &[impl Into<Endpoint> + Clone], credentials: &Credentials) -> Result<Self, Error> {
        use futures_util::stream::{FuturesUnordered, StreamExt};
        let attempt = async |(rank, address): (u32, Endpoint)| {
            tokio::time::sleep(HEAD_START * rank).await;
            let etcd = Client::new(address, credentials);
            etcd.read_prefix(STATE).await.map(|_| Self { etcd })
        };
        let mut attempts: FuturesUnordered<_> =
            (0..).zip(addresses.iter().cloned().map(Into::into)).map(attempt).collect();
        let mut failures = Vec::new();
        while let Some(outcome) = attempts.next().await {
            match outcome {
                Ok(store) => return Ok(store),
                Err(error) => failures.push(error),
            }
        }
        failures.sort_by_key(|failure| failure.address.clone());
        Err(Error::NoQuorum(failures))
    }

    /// Uses this member without checking that it has a quorum.
    pub fn over(etcd: Client) -> Self {
        Self { etcd }
    }

    pub fn etcd(&self) -> &Client {
        &self.etcd
    }

    /// Returns the snapshot and the etcd revision at which it was read.
    pub async fn read(&self) -> Result<(Snapshot, i64), Error> {
        let (entries, revision) = self.etcd.read_prefix(PREFIX).await?;
        let state = entries.iter().find(|entry| entry.key == STATE).ok_or(Error::Empty)?;
        let snapshot = Snapshot {
            state: ClusterState::decode(&state.value)?,
            state_revision: state.revision,
            reports: documents(&entries, REPORTS),
            reachability_checks: documents(&entries, REACHABILITY_CHECKS),
        };
        Ok((snapshot, revision))
    }

    /// The read is linearizable.
    pub async fn snapshot(&self) -> Result<Snapshot, Error> {
        Ok(self.read().await?.0)
    }

    /// Reads again, unless etcd confirms that nothing has changed since `revision`.
    pub async fn refresh(&self, held: &Snapshot, revision: i64) -> Result<Option<(Snapshot, i64)>, Error> {
        let is_unchanged =
            self.etcd.is_unchanged(PREFIX, revision, 1 + held.reports.len() + held.reachability_checks.len()).await?;
        if is_unchanged { Ok(None) } else { self.read().await.map(Some) }
    }

    /// A snapshot, and a watch that misses nothing after it.
    pub async fn snapshot_and_watch(&self) -> Result<(Snapshot, Watch), Error> {
        let (snapshot, revision) = self.read().await?;
        Ok((snapshot, self.etcd.watch_prefix(PREFIX, revision).await?))
    }

    /// Reads etcd's members first and the state second, which is the order that the membership planners rely on.
    pub async fn members_then_snapshot(&self) -> Result<(Vec<EtcdMember>, Snapshot), Error> {
        let members = self.etcd.members().await?;
        let snapshot = self.snapshot().await?;
        // barque does not manage the members of an external etcd.
        Ok((if snapshot.state.has_own_etcd() { members } else { Vec::new() }, snapshot))
    }

    /// Stores the first state of an epoch, unless another node has already done so.
    pub async fn found(&self, state: &ClusterState) -> Result<(), Error> {
        match self.snapshot().await {
            Err(Error::Empty) => {
                let first = ClusterState { generation: 1, ..state.clone() };
                self.etcd.swap(STATE, 0, first.encode()).await?;
            }
            // Only a restore rehearsal may start from another cluster's data.
            Ok(restored) if restored.state.id != state.id && !state.is_rehearsal => {}
            Ok(restored) if restored.state.epoch < state.epoch || state.corrects(&restored.state) => {
                let next = ClusterState { generation: restored.state.generation + 1, ..state.clone() };
                self.etcd.swap(STATE, restored.state_revision, next.encode()).await?;
            }
            Ok(_) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Deletes everything that barque has in etcd.
    pub async fn erase(&self) -> Result<(), Error> {
        self.etcd.delete_prefix(VIRTUAL_IP).await?;
        Ok(self.etcd.delete_prefix(PREFIX).await?)
    }

    /// The state that one member holds, with or without a quorum.
    pub async fn peek(etcd: &Client) -> Result<ClusterState, Error> {
        Ok(ClusterState::decode(&etcd.peek(STATE).await?.ok_or(Error::Empty)?.value)?)
    }

    /// Returns false, and writes nothing, if the state has changed since `base` was read.
    pub async fn replace(&self, base: &Snapshot, next: ClusterState) -> Result<bool, Error> {
        let next = ClusterState { generation: base.state.generation + 1, ..next };
        Ok(self.etcd.swap(STATE, base.state_revision, next.encode()).await?)
    }

    /// The holder of the virtual IP, and the revision at which that was written. The answer may be stale.
    pub async fn virtual_ip_holder(&self) -> Result<(Option<Id>, i64), Error> {
        let Some(entry) = self.etcd.peek(VIRTUAL_IP).await? else { return Ok((None, 0)) };
        let holder = (!entry.value.is_empty()).then(|| Id(String::from_utf8_lossy(&entry.value).into()));
        Ok((holder, entry.revision))
    }

    /// Returns false, and writes nothing, if the holder was written again after `revision`.
    pub async fn swap_virtual_ip_holder(&self, revision: i64, holder: Option<&Id>) -> Result<bool, Error> {
        Ok(self.etcd.swap(VIRTUAL_IP, revision, holder.map(|id| id.0.clone()).unwrap_or_default().into()).await?)
    }

    pub async fn watch_virtual_ip_holder(&self) -> Result<Watch, Error> {
        let (_, revision) = self.etcd.read_prefix(VIRTUAL_IP).await?;
        Ok(self.etcd.watch_prefix(VIRTUAL_IP, revision).await?)
    }

    pub async fn report(&self, id: &Id, report: &Report, lease: Lease) -> Result<(), Error> {
        Ok(self.etcd.put_leased(&format!("{REPORTS}{id}"), report.encode(), lease).await?)
    }

    pub async fn reachability_check(&self, id: &Id, check: &ReachabilityCheck, lease: Lease) -> Result<(), Error> {
        Ok(self.etcd.put_leased(&format!("{REACHABILITY_CHECKS}{id}"), check.encode(), lease).await?)
    }
}
