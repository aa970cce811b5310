//! Keys, certificates, sealing and TLS settings. The cryptography itself is aws-lc's.

pub mod csr;
pub mod identity;
pub mod inspect;
pub mod issue;
pub mod jws;
pub mod keys;
mod pem_text;
pub mod random;
pub mod rotation;
pub mod seal;
pub mod tls;
pub mod users;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it holds no readable {0} in PEM")]
    NoPem(&'static str),
    #[error("the key is protected by a passphrase: decrypt it first, with `openssl pkey`")]
    EncryptedKey,
    #[error("the key is neither RSA of 2048 bits or more nor ECDSA, which are what Kubernetes accepts")]
    UnsupportedKey,
    #[error("the certificate cannot be parsed")]
    BadCertificate,
    #[error("the key does not belong to it")]
    KeyMismatch,
    #[error("the request is malformed, or not signed by its own key")]
    BadRequest,
    #[error("it is not a CA certificate")]
    NotACa,
    #[error("it is valid only from {0} to {1}")]
    OutOfDate(jiff::Timestamp, jiff::Timestamp),
    #[error("it was not signed by the cluster's CA")]
    ForeignIssuer,
    #[error("the CA's subject repeats an attribute, and barque cannot issue certificates that chain to it")]
    UnusableSubject,
    #[error("cannot issue the certificate: {0}")]
    Issuing(String),
    #[error("the key does not open it")]
    CannotOpen,
    #[error("the public key is not a usable X25519 key")]
    CannotSeal,
    #[error("it opens to an identity other than the cluster's")]
    WrongIdentity,
    #[error(transparent)]
    Decode(#[from] barque_core::stored::DecodeError),
    #[error("cannot set up TLS: {0}")]
    Tls(String),
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    digest.as_ref().try_into().expect("SHA-256 has 32 bytes")
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(sha256(bytes))
}
