//! The keys that every master shares.

use serde::{Deserialize, Serialize};

use crate::certs::Ca;
use crate::secret::Secret;
use crate::stored::Stored;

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
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceAccountKeys {
    pub signer: Secret,
    /// Every public key that is accepted, the signer's among them: the text of `sa.pub`.
    pub trusted: String,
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
}

impl Identity {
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
