//! A thin client for one etcd member.

pub mod store;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use barque_core::pki::identity::KeyedCertificate;
use barque_core::state::EtcdMember;
use barque_core::types::names::Endpoint;
use barque_core::types::version::Version;
use futures_util::stream::{self, Stream, StreamExt};
use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::metadata::MetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;

use crate::net::grpc;

/// This outlasts a leader election and a slow disk's sync.
const TIMEOUT: Duration = Duration::from_secs(4);
const PAGE: i64 = 100;
const RANGE: &str = "/etcdserverpb.KV/Range";
/// The limit for calls that process the whole database.
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("etcd at {address}: {message}")]
pub struct Error {
    pub address: Endpoint,
    pub message: String,
}

impl Error {
    /// etcd changes its membership only after its voters have been connected for five seconds.
    pub fn is_unsettled(&self) -> bool {
        self.message.contains("unhealthy cluster")
    }

    pub fn is_learner_behind(&self) -> bool {
        self.message.contains("in sync with leader")
    }
}

#[derive(Clone)]
pub struct Credentials(TlsConnector);

impl Credentials {
    pub fn new(ca: &str, client: &KeyedCertificate) -> Result<Self, barque_pki::Error> {
        let mut config = barque_pki::tls::trusting(ca, Some(client))?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self(Arc::new(config).into()))
    }
}

pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    pub revision: i64,
}

impl From<wire::KeyValue> for Entry {
    fn from(kv: wire::KeyValue) -> Self {
        Self { key: String::from_utf8_lossy(&kv.key).into(), value: kv.value, revision: kv.mod_revision }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lease(u64);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Status {
    pub version: Option<Version>,
    pub member: u64,
    pub leader: Option<u64>,
    pub is_learner: bool,
    pub database_bytes: u64,
    pub bytes_in_use: u64,
    pub revision: i64,
    /// etcd reports its alarms here, and also when it has no leader.
    pub errors: Vec<String>,
}

impl Status {
    pub fn is_full(&self) -> bool {
        self.errors.iter().any(|error| error.contains("NOSPACE"))
    }
}

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    address: Endpoint,
}

/// Reports that a key under a prefix has changed.
pub struct Watch {
    client: Client,
    responses: Streaming<wire::WatchResponse>,
}

impl Watch {
    /// Safe to cancel.
    pub async fn changed(&mut self) -> Result<(), Error> {
        loop {
            match self.responses.message().await.map_err(|status| self.client.failure(&status))? {
                Some(response) if !response.events.is_empty() => return Ok(()),
                Some(response) if !response.canceled => {}
                _ => return Err(self.client.error("the watch ended")),
            }
        }
    }
}

fn prefix_end(prefix: &str) -> Vec<u8> {
    let mut end = prefix.as_bytes().to_vec();
    if let Some(last) = end.last_mut() {
        *last += 1;
    }
    end
}

/// Marks the request so that a member without a leader refuses it, and ends its watches, instead of hanging.
fn needing_leader<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}

impl Client {
    /// Connects on first use, and again after a failure.
    pub fn new(address: impl Into<Endpoint>, credentials: &Credentials) -> Self {
        let address = address.into();
        let tls = credentials.0.clone();
        let host = address.host.to_string();
        let port = address.port;
        let connector = tower::service_fn(move |_| {
            let tls = tls.clone();
            let host = host.clone();
            async move {
                let tcp = TcpStream::connect((host.as_str(), port)).await?;
                tcp.set_nodelay(true)?;
                tls.connect(host.try_into().map_err(std::io::Error::other)?, tcp).await.map(TokioIo::new)
            }
        });
        let endpoint = tonic::transport::Endpoint::from_static("http://etcd").connect_timeout(TIMEOUT);
        Self { channel: endpoint.connect_with_connector_lazy(connector), address }
    }

    fn error(&self, message: &str) -> Error {
        Error { address: self.address.clone(), message: message.trim_start_matches("etcdserver: ").into() }
    }

    fn failure(&self, status: &tonic::Status) -> Error {
        self.error(&grpc::reason(status))
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T, tonic::Status>>) -> Result<T, Error> {
        tokio::time::timeout(TIMEOUT, call)
            .await
            .map_err(|_| self.error("no answer in time"))?
            .map_err(|status| self.failure(&status))
    }

    async fn call<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: Request<Q>,
    ) -> Result<A, Error> {
        self.in_time(grpc::unary(&self.channel, path, request)).await
    }

    async fn command<Q: Message + 'static>(&self, path: &'static str, message: Q) -> Result<(), Error> {
        self.call(path, needing_leader(message)).await.map(|wire::Empty {}| ())
    }

    async fn stream<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        path: &'static str,
        requests: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<Streaming<A>, Error> {
        let call = async {
            grpc::ready(&self.channel)
                .await?
                .streaming(needing_leader(requests), PathAndQuery::from_static(path), ProstCodec::default())
                .await
        };
        self.in_time(call).await.map(tonic::Response::into_inner)
    }

    /// A linearizable read, with the revision at which it held.
    pub async fn read_prefix(&self, prefix: &str) -> Result<(Vec<Entry>, i64), Error> {
        self.range(wire::RangeRequest { key: prefix.into(), range_end: prefix_end(prefix), ..Default::default() }).await
    }

    /// Checks, linearizably, that the `count` entries read at `revision` are unchanged and that none was added.
    pub async fn is_unchanged(&self, prefix: &str, revision: i64, count: usize) -> Result<bool, Error> {
        let request = wire::RangeRequest {
            key: prefix.into(),
            range_end: prefix_end(prefix),
            min_mod_revision: revision + 1,
            ..Default::default()
        };
        let response: wire::RangeResponse = self.call(RANGE, needing_leader(request)).await?;
        Ok(response.kvs.is_empty() && usize::try_from(response.count) == Ok(count))
    }

    /// The next entries under `prefix` after this one; none at the end. Pages may be of different revisions.
    pub async fn read_page(&self, prefix: &str, after: Option<&Entry>) -> Result<Vec<Entry>, Error> {
        let key = after.map_or_else(|| prefix.into(), |last| format!("{}\0", last.key)).into();
        let request = wire::RangeRequest { key, range_end: prefix_end(prefix), limit: PAGE, ..Default::default() };
        let (entries, _) = self.range(request).await?;
        Ok(entries)
    }

    async fn range(&self, request: wire::RangeRequest) -> Result<(Vec<Entry>, i64), Error> {
        let response: wire::RangeResponse = self.call(RANGE, needing_leader(request)).await?;
        Ok((response.kvs.into_iter().map(Entry::from).collect(), response.header.unwrap_or_default().revision))
    }

    pub async fn put(&self, key: &str, value: Vec<u8>) -> Result<(), Error> {
        self.put_leased(key, value, Lease(0)).await
    }

    pub async fn delete_prefix(&self, prefix: &str) -> Result<(), Error> {
        let request = wire::DeleteRangeRequest { key: prefix.into(), range_end: prefix_end(prefix) };
        self.call::<_, wire::Empty>("/etcdserverpb.KV/DeleteRange", needing_leader(request)).await.map(drop)
    }

    /// This member's database in pieces, followed by its SHA-256. It needs no quorum.
    pub async fn snapshot<E: From<Error>>(&self, mut piece: impl AsyncFnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        let path = PathAndQuery::from_static("/etcdserverpb.Maintenance/Snapshot");
        let call = async {
            grpc::ready(&self.channel)
                .await?
                .server_streaming(Request::new(wire::Empty {}), path, ProstCodec::default())
                .await
        };
        let mut responses: Streaming<wire::SnapshotResponse> = self.in_time(call).await?.into_inner();
        while let Some(response) = self.in_time(responses.message()).await? {
            piece(&response.blob).await?;
        }
        Ok(())
    }

    pub async fn put_leased(&self, key: &str, value: Vec<u8>, lease: Lease) -> Result<(), Error> {
        self.command("/etcdserverpb.KV/Put", wire::PutRequest { key: key.into(), value, lease: lease.0 }).await
    }

    /// Writes only if the key was last written at `revision`; zero means that it must not exist.
    pub async fn swap(&self, key: &str, revision: i64, value: Vec<u8>) -> Result<bool, Error> {
        let request = wire::TxnRequest {
            compare: vec![wire::Compare {
                target: wire::COMPARE_MOD_REVISION,
                key: key.into(),
                mod_revision: Some(revision),
            }],
            success: vec![wire::RequestOp { put: Some(wire::PutRequest { key: key.into(), value, lease: 0 }) }],
        };
        self.call("/etcdserverpb.KV/Txn", needing_leader(request))
            .await
            .map(|wire::TxnResponse { succeeded }| succeeded)
    }

    pub async fn watch_prefix(&self, prefix: &str, after_revision: i64) -> Result<Watch, Error> {
        let create = wire::WatchCreateRequest {
            key: prefix.into(),
            range_end: prefix_end(prefix),
            start_revision: after_revision + 1,
        };
        let requests = stream::iter([wire::WatchRequest { create: Some(create) }]).chain(stream::pending());
        Ok(Watch { client: self.clone(), responses: self.stream("/etcdserverpb.Watch/Watch", requests).await? })
    }

    pub async fn grant(&self, lifetime: Duration) -> Result<Lease, Error> {
        let request = wire::LeaseGrantRequest { ttl: lifetime.as_secs().try_into().unwrap_or(i64::MAX) };
        self.call("/etcdserverpb.Lease/LeaseGrant", needing_leader(request))
            .await
            .map(|response: wire::LeaseResponse| Lease(response.id))
    }

    /// False if the lease has expired.
    pub async fn keep_alive(&self, lease: Lease) -> Result<bool, Error> {
        let mut responses =
            self.stream("/etcdserverpb.Lease/LeaseKeepAlive", stream::iter([wire::ById { id: lease.0 }])).await?;
        let response: Option<wire::LeaseResponse> = self.in_time(responses.message()).await?;
        response.map(|response| response.ttl > 0).ok_or_else(|| self.error("no answer to a keep-alive"))
    }

    pub async fn revoke(&self, lease: Lease) -> Result<(), Error> {
        self.command("/etcdserverpb.Lease/LeaseRevoke", wire::ById { id: lease.0 }).await
    }

    pub async fn members(&self) -> Result<Vec<EtcdMember>, Error> {
        let request = needing_leader(wire::MemberListRequest { linearizable: true });
        let response: wire::MemberListResponse = self.call("/etcdserverpb.Cluster/MemberList", request).await?;
        Ok(response
            .members
            .into_iter()
            .map(|member| EtcdMember { id: member.id, peer_urls: member.peer_urls, is_learner: member.is_learner })
            .collect())
    }

    pub async fn add_learner(&self, peer_url: String) -> Result<(), Error> {
        self.command(
            "/etcdserverpb.Cluster/MemberAdd",
            wire::MemberAddRequest { peer_urls: vec![peer_url], is_learner: true },
        )
        .await
    }

    pub async fn promote(&self, id: u64) -> Result<(), Error> {
        self.command("/etcdserverpb.Cluster/MemberPromote", wire::ById { id }).await
    }

    pub async fn remove(&self, id: u64) -> Result<(), Error> {
        self.command("/etcdserverpb.Cluster/MemberRemove", wire::ById { id }).await
    }

    pub async fn move_member(&self, id: u64, peer_url: String) -> Result<(), Error> {
        self.command("/etcdserverpb.Cluster/MemberUpdate", wire::MemberUpdateRequest { id, peer_urls: vec![peer_url] })
            .await
    }

    /// What this member holds under one key, with or without a quorum.
    pub async fn peek(&self, key: &str) -> Result<Option<Entry>, Error> {
        let request = wire::RangeRequest { key: key.into(), serializable: true, ..Default::default() };
        let mut response: wire::RangeResponse = self.call(RANGE, Request::new(request)).await?;
        Ok(response.kvs.pop().map(Entry::from))
    }

    async fn maintenance_call<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        path: &'static str,
        message: Q,
    ) -> Result<A, Error> {
        let call = tokio::time::timeout(MAINTENANCE_TIMEOUT, grpc::unary(&self.channel, path, Request::new(message)));
        call.await.map_err(|_| self.error("no answer in time"))?.map_err(|status| self.failure(&status))
    }

    pub async fn compact(&self, revision: i64) -> Result<(), Error> {
        match self.maintenance_call("/etcdserverpb.KV/Compact", wire::UpTo { revision, physical: true }).await {
            Err(error) if !error.message.contains("has been compacted") => Err(error),
            Ok(wire::Empty {}) | Err(_) => Ok(()),
        }
    }

    pub async fn defragment(&self) -> Result<(), Error> {
        self.maintenance_call("/etcdserverpb.Maintenance/Defragment", wire::Empty {}).await.map(|wire::Empty {}| ())
    }

    /// The revision that this member is compacted to, and the hash of all keys from there to `revision`.
    pub async fn hash(&self, revision: i64) -> Result<(i64, u32), Error> {
        let response: wire::HashResponse =
            self.maintenance_call("/etcdserverpb.Maintenance/HashKV", wire::UpTo { revision, physical: false }).await?;
        Ok((response.compact_revision, response.hash))
    }

    /// Clears every NOSPACE alarm, including those of removed members, since an alarm outlives its member.
    pub async fn disarm_no_space(&self) -> Result<(), Error> {
        const PATH: &str = "/etcdserverpb.Maintenance/Alarm";
        let raised: wire::AlarmResponse = self.call(PATH, needing_leader(wire::AlarmRequest::default())).await?;
        for alarm in raised.alarms {
            self.command(
                PATH,
                wire::AlarmRequest { action: wire::DEACTIVATE, member: alarm.id, alarm: wire::NO_SPACE },
            )
            .await?;
        }
        Ok(())
    }

    /// Moves the leadership to another member. Only the leader accepts this call.
    pub async fn hand_over_to(&self, id: u64) -> Result<(), Error> {
        self.command("/etcdserverpb.Maintenance/MoveLeader", wire::ById { id }).await
    }

    /// Needs no quorum, and a learner answers it too.
    pub async fn status(&self) -> Result<Status, Error> {
        let response: wire::StatusResponse =
            self.call("/etcdserverpb.Maintenance/Status", Request::new(wire::Empty {})).await?;
        Ok(Status {
            member: response.header.as_ref().map_or(0, |header| header.member_id),
            revision: response.header.as_ref().map_or(0, |header| header.revision),
            version: Version::find_in(&response.version),
            bytes_in_use: response.db_size_in_use,
            leader: (response.leader != 0).then_some(response.leader),
            is_learner: response.is_learner,
            database_bytes: response.db_size,
            errors: response.errors,
        })
    }
}
