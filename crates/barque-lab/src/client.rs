//! A plain HTTPS client of the Kubernetes API, independent of barque's own.

use std::time::Duration;

use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::blocking::ClientBuilder;
use reqwest::{Certificate, Identity, Method};
use serde_json::Value;

use crate::host::Host;

/// client-go's limit on following `Retry-After`.
const RETRIES: usize = 10;

#[derive(Clone)]
pub struct Client {
    http: reqwest::blocking::Client,
    server: String,
    token: Option<String>,
}

impl Client {
    /// Dials `server` from `from`, with a kubeconfig's CA and certificate.
    pub fn new(from: &Host<'_>, kubeconfig: &str, server: &str) -> Self {
        Self::build(from, kubeconfig, server, None, Self::builder().http1_only())
    }

    /// The same, but over HTTP/2 and with the health check of its connection, as kubectl and client-go have them.
    pub fn over_http2(from: &Host<'_>, kubeconfig: &str, server: &str) -> Self {
        Self::build(from, kubeconfig, server, None, Self::builder())
    }

    /// The same, but with a bearer token in place of the certificate.
    pub fn with_token(from: &Host<'_>, kubeconfig: &str, server: &str, token: &str) -> Self {
        Self::build(from, kubeconfig, server, Some(token.into()), Self::builder().http1_only())
    }

    /// Accepts any server certificate, so that the client keeps working across a rotation of the CA.
    pub fn unverified(from: &Host<'_>, server: &str, token: &str) -> Self {
        let builder = Self::builder().http1_only().tls_danger_accept_invalid_certs(true);
        Self {
            http: from.within_network(|| builder.build().unwrap()),
            server: format!("https://{server}"),
            token: Some(token.into()),
        }
    }

    fn builder() -> ClientBuilder {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let pinging = reqwest::Client::builder()
            .http2_keep_alive_interval(Duration::from_secs(30))
            .http2_keep_alive_timeout(Duration::from_secs(15));
        ClientBuilder::from(pinging).no_proxy().timeout(Duration::from_secs(5))
    }

    fn build(from: &Host<'_>, kubeconfig: &str, server: &str, token: Option<String>, builder: ClientBuilder) -> Self {
        let config: Value = serde_saphyr::from_str(kubeconfig).unwrap();
        let data =
            |pointer: &str| BASE64_STANDARD.decode(config.pointer(pointer).and_then(Value::as_str).unwrap()).unwrap();
        let roots = Certificate::from_pem_bundle(&data("/clusters/0/cluster/certificate-authority-data")).unwrap();
        let mut builder = builder.tls_certs_only(roots);
        if token.is_none() {
            builder = builder.identity(
                Identity::from_pem(
                    &[data("/users/0/user/client-certificate-data"), data("/users/0/user/client-key-data")].concat(),
                )
                .unwrap(),
            );
        }
        Self { http: from.within_network(|| builder.build().unwrap()), server: format!("https://{server}"), token }
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, None)
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Value> {
        self.call(Method::POST, path, Some(body))
    }

    /// A JSON merge patch.
    pub fn patch(&self, path: &str, body: &Value) -> Result<Value> {
        self.call(Method::PATCH, path, Some(body))
    }

    pub fn delete(&self, path: &str) -> Result<Value> {
        self.call(Method::DELETE, path, None)
    }

    fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let mut retries = 0;
        loop {
            let mut request = self.http.request(method.clone(), format!("{}{path}", self.server));
            if let Some(token) = &self.token {
                request = request.bearer_auth(token);
            }
            if method == Method::PATCH {
                request = request.header("content-type", "application/merge-patch+json");
            }
            let response = if let Some(body) = body { request.json(body) } else { request }.send()?;
            let status = response.status();
            let wait = response.headers().get("retry-after").and_then(|wait| wait.to_str().ok()?.parse().ok());
            let text = response.text()?;
            match wait.filter(|_| matches!(status.as_u16(), 429 | 503) && retries < RETRIES) {
                _ if status.is_success() => return Ok(serde_json::from_str(&text).unwrap_or(Value::String(text))),
                Some(seconds) => std::thread::sleep(Duration::from_secs(seconds)),
                None => bail!("{status}: {}", text.chars().take(300).collect::<String>()),
            }
            retries += 1;
        }
    }
}
