//! Client-side TLS settings.

use std::sync::Arc;

use barque_core::identity::KeyedCertificate;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme, WantsVerifier};

use crate::Error;
use crate::pem_text::{self, CERTIFICATE};

/// Call once, before any TLS, for the libraries that take the process's default.
pub fn install_provider() {
    // An error means that a provider is installed already, and only this one is compiled in.
    let _ = aws_lc_rs::default_provider().install_default();
}

fn builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default versions")
}

fn failed(error: impl ToString) -> Error {
    Error::Tls(error.to_string())
}

pub fn certificates(pem: &str) -> Result<Vec<Vec<u8>>, Error> {
    Ok(pem_text::blocks(pem, CERTIFICATE)?.into_iter().map(pem::Pem::into_contents).collect())
}

pub fn to_pem(certificates: &[Vec<u8>]) -> String {
    pem_text::encode(&certificates.iter().map(|der| pem::Pem::new(CERTIFICATE, der.clone())).collect::<Vec<_>>())
}

/// Trusts these CAs and nothing else.
pub fn trusting(ca: &str, credentials: Option<&KeyedCertificate>) -> Result<ClientConfig, Error> {
    let mut roots = RootCertStore::empty();
    for der in certificates(ca)? {
        roots.add(der.into()).map_err(failed)?;
    }
    let rooted = builder().with_root_certificates(roots);
    let config = match credentials {
        Some(credentials) => {
            let chain = certificates(&credentials.certificate)?.into_iter().map(CertificateDer::from).collect();
            let key = PrivateKeyDer::from_pem_slice(credentials.key.expose().as_bytes()).map_err(failed)?;
            rooted.with_client_auth_cert(chain, key).map_err(failed)?
        }
        None => rooted.with_no_client_auth(),
    };
    Ok(without_resumption(config))
}

/// Trusts anyone and so carries no credentials: for looking at a server, and for what is signed.
pub fn unverified() -> ClientConfig {
    let verifier = AnyServer(aws_lc_rs::default_provider().signature_verification_algorithms);
    without_resumption(builder().dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
}

/// A resumed session shows the certificate of an earlier handshake, not the one served now.
fn without_resumption(mut config: ClientConfig) -> ClientConfig {
    config.resumption = Resumption::disabled();
    config
}

#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
