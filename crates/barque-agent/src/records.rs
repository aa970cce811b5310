//! The two documents from which an agent starts.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use barque_artifacts::{EtcdWanted, Shelf, Wanted};
use barque_cluster::etcd::Credentials;
use barque_cluster::store::Store;
use barque_core::certs::{Claims, KeyAlgorithm};
use barque_core::identity::{Authority, Identity, KeyedCertificate};
use barque_core::layout::Layout;
use barque_core::node::{Host, NodeRecord};
use barque_core::state::StateCopy;
use barque_host::files::{self, Entry};
use barque_host::twin;
use barque_pki::{issue, seal};
use jiff::{SignedDuration, Timestamp};

#[derive(Debug, Clone)]
pub struct Records {
    pub layout: Layout,
    pub node: NodeRecord,
    pub copy: StateCopy,
}

const REJOIN: &str = "this master cannot start. Run `barque node remove` for it on another master, then `barque reset` and `barque join` here";

impl Records {
    pub fn new(layout: &Layout, node: NodeRecord, copy: StateCopy) -> Self {
        Self { layout: layout.clone().with_cert_dir(node.cert_dir.as_deref()), node, copy }
    }

    /// `None` if the folder holds no node.
    pub fn load(layout: &Layout) -> Result<Option<Self>> {
        let explain = |error| match error {
            twin::Error::BothDamaged(_) => anyhow!("{error}, so {REJOIN}"),
            twin::Error::File(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                anyhow!("{error}. Run barque as the folder's owner, with sudo")
            }
            other => anyhow!("{other}"),
        };
        let Some(node) = twin::read(&layout.node_record()).map_err(explain)? else { return Ok(None) };
        let copy = twin::read(&layout.state_copy()).map_err(explain)?;
        let copy = copy.with_context(|| format!("{} is missing, so {REJOIN}", layout.state_copy().display()))?;
        Ok(Some(Self::new(layout, node, copy)))
    }

    /// The node record goes last: until it exists, nothing has happened.
    pub fn write(&self) -> Result<()> {
        files::create_dir(self.layout.root())?;
        twin::write(&self.layout.state_copy(), &self.copy)?;
        Ok(twin::write(&self.layout.node_record(), &self.node)?)
    }

    pub fn host(&self) -> &Host {
        &self.node.host
    }

    pub fn identity(&self) -> Result<Identity> {
        seal::open_identity(&self.copy.identity, &self.node.opening_key, &self.copy.state.identity_digest)
            .context("cannot open this master's copy of the cluster's keys")
    }

    pub fn shelf(&self) -> Shelf {
        let state = &self.copy.state;
        Shelf::new(
            self.node.programs.clone(),
            Wanted { kubernetes: state.spec.version, etcd: EtcdWanted::SeriesOf(state.etcd_version) },
        )
    }

    /// A command's own connection to etcd.
    pub async fn store(&self) -> Result<Store> {
        connect(&self.identity()?, self.copy.state.active()).await
    }
}

/// A credential for one command. It is never written down, so no damaged file can get in its way.
pub fn passing_certificate(authority: &Authority, groups: &[&str]) -> Result<KeyedCertificate> {
    let claims = Claims::client("barque", groups);
    Ok(issue::fresh_leaf(
        authority,
        &claims,
        KeyAlgorithm::default(),
        Timestamp::now(),
        SignedDuration::from_hours(24),
    )?)
}

pub fn etcd_credentials(identity: &Identity) -> Result<Credentials> {
    Ok(Credentials::new(&identity.etcd_ca.trusted, &passing_certificate(&identity.etcd_ca, &[])?)?)
}

pub async fn connect<'a>(identity: &Identity, masters: impl IntoIterator<Item = &'a Host>) -> Result<Store> {
    let addresses: Vec<_> = masters.into_iter().map(Host::etcd_client).collect();
    Ok(Store::connect(&addresses, &etcd_credentials(identity)?).await?)
}

/// The leaf on disk, not yet checked.
pub fn read_leaf(layout: &Layout, stem: &str) -> Option<KeyedCertificate> {
    let text = |path: PathBuf| match files::observe(&path) {
        Ok(Entry::Regular { content, .. }) => String::from_utf8(content).ok(),
        _ => None,
    };
    Some(KeyedCertificate { certificate: text(layout.certificate(stem))?, key: text(layout.key(stem))?.into() })
}
