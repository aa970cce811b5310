//! kubeadm's token discovery: from an address, a token and a pin to a CA that can be trusted.

use std::path::Path;
use std::time::Duration;

use barque_core::list;
use barque_core::pki::token::{BootstrapToken, CaPin, TokenId};
use barque_core::types::names::Endpoint;
use barque_pki::{inspect, jws};
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;

use crate::net::https;
use crate::net::https::{Reply, Tls};
use crate::route::kubeconfig;

const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
/// This gives the controller time to sign `cluster-info` for a token that was just created.
const RETRY_FOR: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("no cluster answers at {server}: {cause}. Check the address, and that a control-plane node is up")]
    Unreachable { server: Endpoint, cause: String },
    #[error(
        "the cluster does not let anonymous clients read cluster-info, so a token cannot discover it. Join with \
         --discovery-file and --tls-bootstrap-token"
    )]
    Private,
    #[error(
        "the cluster knows no token with the id {0}: it has expired, was deleted, or is for another cluster. Make one \
         with `barque token create --print-join-command`"
    )]
    UnknownToken(TokenId),
    #[error("the cluster knows the token id {0}, but with another secret. Check the 16 characters after the dot")]
    WrongSecret(TokenId),
    #[error(
        "the cluster's CA has the hash {}, which is not the one given. Check --discovery-token-ca-cert-hash, and that \
         this is the right cluster",
        list(.0)
    )]
    WrongPin(Vec<CaPin>),
    #[error(
        "the server at {server} does not belong to the expected CA ({cause}). Something may be intercepting the \
         connection"
    )]
    Impostor { server: Endpoint, cause: String },
    #[error("the server at {0} does not belong to the CA in the discovery file. Check that the file is this cluster's")]
    WrongCa(Endpoint),
    #[error("the description of the cluster is malformed: {0}")]
    Malformed(String),
}

/// The one cluster in `cluster-info`'s kubeconfig.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterInfo {
    pub server: Endpoint,
    pub ca: String,
}

impl ClusterInfo {
    pub fn parse(kubeconfig: &str) -> Result<Self, Error> {
        Self::parse_with(kubeconfig, |_| None)
    }

    /// Parses a discovery file. If it names its CA by path, `read` fetches that file.
    pub fn parse_with(text: &str, read: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let malformed = |what: &str| Error::Malformed(what.into());
        let config =
            kubeconfig::parse(Path::new("the kubeconfig"), text.as_bytes()).map_err(|error| malformed(&error.0))?;
        let context = config.contexts.iter().find(|entry| Some(&entry.name) == config.current_context.as_ref());
        let wanted = context.and_then(|entry| entry.context.as_ref()).map(|context| &context.cluster);
        let entry = match config.clusters.as_slice() {
            [only] => Some(only),
            several => several.iter().find(|entry| Some(&entry.name) == wanted),
        };
        let entry = entry.ok_or_else(|| malformed("it must hold one cluster, or a current context"))?;
        let cluster = entry.cluster.clone().unwrap_or_default();
        let ca = cluster.certificate_authority_data.and_then(|data| String::from_utf8(BASE64.decode(data).ok()?).ok());
        let ca = ca.or_else(|| read(&cluster.certificate_authority?));
        let server = cluster.server.and_then(|url| url.parse().ok());
        Ok(Self {
            server: server.ok_or_else(|| malformed("it names no server"))?,
            ca: ca.ok_or_else(|| malformed("it holds no CA"))?,
        })
    }
}

/// A `cluster-info` that was signed with the token, from a server whose certificate has not been verified yet.
#[derive(Debug)]
pub struct Signed {
    kubeconfig: String,
    /// The time is read before any certificate is checked, because a wrong clock makes that check fail.
    pub server_time: Option<Timestamp>,
}

async fn request(server: &Endpoint, tls: &Tls, path: &str) -> Result<Reply, Error> {
    let unreachable = |cause: String| Error::Unreachable { server: server.clone(), cause };
    match tokio::time::timeout(REQUEST_TIMEOUT, https::get(server, tls, path)).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(https::Error::Untrusted(cause))) => {
            Err(Error::Impostor { server: server.clone(), cause: cause.to_string() })
        }
        Ok(Err(error)) => Err(unreachable(error.to_string())),
        Err(_) => Err(unreachable("no answer in time".into())),
    }
}

async fn fetch(server: &Endpoint, tls: &Tls) -> Result<(Reply, Value), Error> {
    let reply = request(server, tls, CLUSTER_INFO).await?;
    match reply.status {
        200 => {
            let map: Value = serde_json::from_str(&reply.body).map_err(|error| Error::Malformed(error.to_string()))?;
            Ok((reply, map["data"].clone()))
        }
        401 | 403 => Err(Error::Private),
        status => {
            Err(Error::Unreachable { server: server.clone(), cause: format!("it answered {status} for cluster-info") })
        }
    }
}

async fn with_retries<T>(attempt: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(Error::Unreachable { .. } | Error::UnknownToken(_)) if began.elapsed() < RETRY_FOR => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            outcome => return outcome,
        }
    }
}

/// The first step of discovery: fetches `cluster-info` and checks its signature. The token itself is not sent.
pub async fn fetch_signed(server: &Endpoint, token: &BootstrapToken) -> Result<Signed, Error> {
    let tls = Tls::unverified();
    with_retries(async || {
        let (reply, data) = fetch(server, &tls).await?;
        let kubeconfig = data["kubeconfig"].as_str().ok_or_else(|| Error::Malformed("it has no kubeconfig".into()))?;
        match data[format!("jws-kubeconfig-{}", token.id)].as_str() {
            None => Err(Error::UnknownToken(token.id.clone())),
            Some(signature) if jws::verify(token, kubeconfig, signature) => {
                Ok(Signed { kubeconfig: kubeconfig.into(), server_time: reply.date })
            }
            Some(_) => Err(Error::WrongSecret(token.id.clone())),
        }
    })
    .await
}

/// The second step: fetches it again over verified TLS. Empty `pins` mean that the operator has skipped pinning.
///
/// The server must chain to a CA that is itself pinned. Trusting the whole bundle here would let
/// anyone who knows the token put a CA of their own beside the real one.
pub async fn verify(server: &Endpoint, signed: &Signed, pins: &[CaPin]) -> Result<ClusterInfo, Error> {
    let malformed = |error: barque_pki::Error| Error::Malformed(format!("its CA: {error}"));
    let info = ClusterInfo::parse(&signed.kubeconfig)?;
    let bundle = inspect::pins(&info.ca).map_err(malformed)?;
    let pinned: String =
        bundle.iter().filter(|(pin, _)| pins.is_empty() || pins.contains(pin)).map(|(_, pem)| pem.as_str()).collect();
    if pinned.is_empty() {
        return Err(Error::WrongPin(bundle.into_iter().map(|(pin, _)| pin).collect()));
    }
    let tls = Tls::trusting(&pinned, None).map_err(malformed)?;
    let (_, data) = with_retries(async || fetch(server, &tls).await).await?;
    let confirmed = ClusterInfo::parse(data["kubeconfig"].as_str().unwrap_or_default())?;
    if confirmed.ca != info.ca {
        return Err(Error::Impostor { server: server.clone(), cause: "its two answers differ".into() });
    }
    Ok(confirmed)
}

/// For file discovery: the server's clock, read before any certificate is checked.
pub async fn server_time(server: &Endpoint) -> Result<Option<Timestamp>, Error> {
    with_retries(async || request(server, &Tls::unverified(), "/version").await).await.map(|reply| reply.date)
}

/// For file discovery: proves that the server belongs to the file's CA, before a token is sent to it.
pub async fn confirm(info: &ClusterInfo) -> Result<(), Error> {
    let tls = Tls::trusting(&info.ca, None).map_err(|error| Error::Malformed(format!("its CA: {error}")))?;
    with_retries(async || request(&info.server, &tls, "/version").await).await.map(drop).map_err(|error| match error {
        Error::Impostor { server, .. } => Error::WrongCa(server),
        other => other,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_unknown_token_is_given_up_within_15_seconds_even_if_each_request_is_slow() {
        let unknown = Error::UnknownToken("nosuch".parse().unwrap());
        let began = Instant::now();
        let outcome = with_retries::<()>(async || {
            tokio::time::sleep(REQUEST_TIMEOUT).await;
            Err(unknown.clone())
        });
        assert_eq!(outcome.await.unwrap_err(), unknown);
        assert!((RETRY_FOR..Duration::from_secs(15)).contains(&began.elapsed()));
    }
}
