//! Making the shared identity: generated once, or taken over from existing files.

use barque_core::certs::{Ca, Claims, KeyAlgorithm, LEAF_LIFETIME};
use barque_core::identity::{Authority, EncryptionKey, Identity, KeyedCertificate, ServiceAccountKeys};
use barque_core::secret::Secret;
use barque_core::stored::Stored;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use pem::Pem;
use zeroize::Zeroizing;

use crate::pem_text::{self, CERTIFICATE};
use crate::{Error, inspect, issue, keys, random, sha256_hex};

/// The parts of an identity that exist already.
#[derive(Debug, Default)]
pub struct Existing {
    pub authorities: Vec<(Ca, Authority)>,
    pub service_account: Option<ServiceAccountKeys>,
}

/// Keeps what exists and generates the rest.
pub fn complete(existing: Existing, algorithm: KeyAlgorithm, now: Timestamp) -> Result<Identity, Error> {
    let authority = |ca: Ca| match existing.authorities.iter().find(|(found, _)| *found == ca) {
        Some((_, authority)) => Ok(authority.clone()),
        None => issue::authority(ca, algorithm, now),
    };
    Ok(Identity {
        cluster_ca: authority(Ca::Cluster)?,
        front_proxy_ca: authority(Ca::FrontProxy)?,
        etcd_ca: authority(Ca::Etcd)?,
        service_account: match existing.service_account {
            Some(keys) => keys,
            None => import_service_account(keys::generate(algorithm)?, None)?,
        },
        encryption: vec![new_encryption_key()],
        files: Default::default(),
    })
}

pub(crate) fn new_encryption_key() -> EncryptionKey {
    EncryptionKey {
        name: format!("key-{}", random::id()),
        secret: BASE64_STANDARD.encode(random::bytes::<32>().as_ref()).into(),
    }
}

/// How a shared file is named in the settings and in the identity.
pub fn file_digest(content: &Secret) -> String {
    format!("sha256:{}", sha256_hex(content.expose().as_bytes()))
}

pub fn digest(identity: &Identity) -> String {
    sha256_hex(&Zeroizing::new(identity.encode()))
}

/// `bundle` may hold further certificates, which stay trusted.
pub fn import_authority(bundle: &str, key: Secret, now: Timestamp) -> Result<Authority, Error> {
    let blocks = pem_text::blocks(bundle, CERTIFICATE)?;
    let parsed = blocks.iter().map(|block| inspect::parse(block.contents())).collect::<Result<Vec<_>, _>>()?;
    let public = keys::public_der(&key)?;
    let (block, certificate) = blocks
        .iter()
        .zip(&parsed)
        .filter(|(_, certificate)| certificate.public_key().raw == public)
        .max_by_key(|(_, certificate)| inspect::validity(certificate).not_after)
        .ok_or(Error::KeyMismatch)?;
    if !certificate.is_ca() {
        return Err(Error::NotACa);
    }
    let validity = inspect::validity(certificate);
    if !validity.contains(now) {
        return Err(Error::OutOfDate(validity.not_before, validity.not_after));
    }
    let signer = KeyedCertificate { certificate: pem_text::encode(std::slice::from_ref(block)), key };
    let authority = Authority { signer, trusted: pem_text::encode(&blocks), next: None };
    issue::fresh_leaf(&authority, &Claims::client("trial", &[]), KeyAlgorithm::default(), now, LEAF_LIFETIME)?;
    Ok(authority)
}

/// `public_keys` may hold further keys, whose tokens stay valid.
pub fn import_service_account(key: Secret, public_keys: Option<&str>) -> Result<ServiceAccountKeys, Error> {
    let own = Pem::new("PUBLIC KEY", keys::public_der(&key)?);
    let blocks = match public_keys {
        Some(text) => pem_text::blocks(text, "PUBLIC KEY")?,
        None => vec![own.clone()],
    };
    if !blocks.iter().any(|block| block.contents() == own.contents()) {
        return Err(Error::KeyMismatch);
    }
    Ok(ServiceAccountKeys { signer: key, trusted: pem_text::encode(&blocks), next: None })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample() -> (Identity, Timestamp) {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        (complete(Existing::default(), KeyAlgorithm::default(), now).unwrap(), now)
    }

    #[test]
    fn files_saved_on_windows_import_to_the_same_authority() {
        let (identity, now) = sample();
        let resaved = |text: &str| format!("\u{feff}# exported\r\n{}", text.replace('\n', " \r\n").trim_end());
        let key = keys::normalise(&resaved(identity.cluster_ca.signer.key.expose())).unwrap();
        assert_eq!(import_authority(&resaved(&identity.cluster_ca.trusted), key, now), Ok(identity.cluster_ca));
    }

    #[test]
    fn the_signer_is_found_anywhere_in_a_bundle() {
        let (identity, now) = sample();
        let bundle = format!("{}{}", identity.etcd_ca.trusted, identity.cluster_ca.trusted);
        let imported = import_authority(&bundle, identity.cluster_ca.signer.key.clone(), now).unwrap();
        assert_eq!((imported.signer, imported.trusted), (identity.cluster_ca.signer, bundle));
    }

    #[test]
    fn unusable_material_is_refused() {
        let (identity, now) = sample();
        let (ca, other_key) = (&identity.cluster_ca, identity.etcd_ca.signer.key.clone());
        assert_eq!(import_authority(&ca.trusted, other_key.clone(), now), Err(Error::KeyMismatch));
        assert!(matches!(
            import_authority(&ca.trusted, ca.signer.key.clone(), Timestamp::UNIX_EPOCH),
            Err(Error::OutOfDate(..))
        ));
        let leaf =
            issue::fresh_leaf(ca, &Claims::client("u", &[]), KeyAlgorithm::default(), now, LEAF_LIFETIME).unwrap();
        assert_eq!(import_authority(&leaf.certificate, leaf.key, now), Err(Error::NotACa));
        assert_eq!(import_service_account(other_key, Some(&identity.service_account.trusted)), Err(Error::KeyMismatch));
        let ed25519 = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap().serialize_pem();
        assert_eq!(keys::normalise(&ed25519), Err(Error::UnsupportedKey));
    }

    proptest! {
        #[test]
        fn a_cut_off_certificate_is_an_error(kept in 0.0..0.95f64) {
            let (identity, now) = sample();
            let ca = identity.cluster_ca;
            let cut = &ca.trusted[..(ca.trusted.len() as f64 * kept) as usize];
            prop_assert!(import_authority(cut, ca.signer.key, now).is_err());
        }
    }
}
