//! The keys that every master shares.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::certs::Ca;
use crate::secret::Secret;
use crate::stored::Stored;

/// Of all shared files together. Every master's sealed copy holds them, in one value in etcd.
pub const LARGEST_SHARED_FILES: usize = 48 << 10;

/// A certificate and its private key, in PEM.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyedCertificate {
    pub certificate: String,
    pub key: Secret,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authority {
    /// The one certificate that signs.
    pub signer: KeyedCertificate,
    /// Every certificate that is trusted, the signer's among them: the text of `ca.crt`.
    pub trusted: String,
    /// The next signer, while it is trusted and not yet in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<KeyedCertificate>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceAccountKeys {
    pub signer: Secret,
    /// Every public key that is accepted, the signer's among them: the text of `sa.pub`.
    pub trusted: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<Secret>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EncryptionKey {
    pub name: String,
    /// 32 bytes in base64.
    pub secret: Secret,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub cluster_ca: Authority,
    pub front_proxy_ca: Authority,
    pub etcd_ca: Authority,
    pub service_account: ServiceAccountKeys,
    /// The first encrypts; all decrypt.
    pub encryption: Vec<EncryptionKey>,
    /// The content of the shared files, by digest.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, Secret>,
}

impl Identity {
    pub fn authorities_mut(&mut self) -> [(Ca, &mut Authority); 3] {
        [(Ca::Cluster, &mut self.cluster_ca), (Ca::FrontProxy, &mut self.front_proxy_ca), (Ca::Etcd, &mut self.etcd_ca)]
    }

    pub fn authority(&self, ca: Ca) -> &Authority {
        match ca {
            Ca::Cluster => &self.cluster_ca,
            Ca::FrontProxy => &self.front_proxy_ca,
            Ca::Etcd => &self.etcd_ca,
        }
    }
}

impl Stored for Identity {
    const KIND: &'static str = "identity";
    const FORMAT: u32 = 1;
}

/// Bytes that only the holder of one opening key can read, in base64.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sealed(pub String);
