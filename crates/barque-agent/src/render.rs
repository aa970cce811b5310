//! What a master's files should hold, its certificates included.

use anyhow::Result;
use barque_core::certs::LEAF_LIFETIME;
use barque_core::identity::Identity;
use barque_core::layout::Layout;
use barque_core::node::NodeRecord;
use barque_core::state::StateCopy;
use barque_pki::{inspect, issue, keys};
use barque_plan::certificates::{self, Leaf};
use barque_plan::files::{self as planned, File, Leaves};
use jiff::Timestamp;

use crate::keeper::{Keeper, twins};
use crate::records::{Records, read_leaf};

pub(crate) struct Renderer {
    layout: Layout,
    node: NodeRecord,
    leaves: Leaves,
    wanted: Vec<File>,
}

impl Renderer {
    /// Takes over each leaf on disk that the cluster's own CA signed.
    pub fn new(records: &Records, identity: &Identity, keeper: &mut Keeper) -> Result<Self> {
        let layout = &records.layout;
        let mut renderer =
            Self { layout: layout.clone(), node: records.node.clone(), leaves: Leaves::new(), wanted: Vec::new() };
        for leaf in renderer.table(&records.copy) {
            if let Some(found) = read_leaf(layout, leaf.stem)
                .filter(|found| inspect::leaf(found, identity.authority(leaf.issuer)).is_ok())
            {
                renderer.leaves.insert(leaf.stem, found);
            }
        }
        keeper.remember(renderer.files(&records.copy, identity));
        renderer.derive(&records.copy, identity)?;
        Ok(renderer)
    }

    pub fn leaves(&self) -> &Leaves {
        &self.leaves
    }

    pub fn wanted(&self) -> &[File] {
        &self.wanted
    }

    fn table(&self, copy: &StateCopy) -> Vec<Leaf> {
        let (host, mut names) = (&self.node.host, certificates::api_names(&copy.state));
        if !copy.has_joined {
            names.extend(host.names());
        }
        certificates::leaves(host, names).into_iter().chain(certificates::kubelet_leaves(host)).collect()
    }

    fn files(&self, copy: &StateCopy, identity: &Identity) -> Vec<File> {
        let records = [twins(&self.layout.state_copy(), copy), twins(&self.layout.node_record(), &self.node)].concat();
        let configuration = planned::configuration(&self.layout, &copy.state, &self.node.host, identity, &self.leaves);
        [records, planned::pki(&self.layout, identity, &self.leaves), configuration].concat()
    }

    /// Works out what every file should hold, issuing the leaves that are missing or outdated.
    pub fn derive(&mut self, copy: &StateCopy, identity: &Identity) -> Result<()> {
        let now = Timestamp::now();
        for leaf in self.table(copy) {
            let authority = identity.authority(leaf.issuer);
            let issuer = inspect::describe_pem(&authority.signer.certificate)?.validity;
            // A leaf keeps its key, so that a component never finds a key and certificate that differ.
            let key = match self.leaves.get(leaf.stem) {
                Some(held)
                    if inspect::leaf(held, authority)
                        .is_ok_and(|found| !certificates::needs_reissue(&leaf.claims, &found, issuer, now)) =>
                {
                    continue;
                }
                Some(held) => held.key.clone(),
                None => keys::generate(copy.state.spec.key_algorithm)?,
            };
            self.leaves.insert(leaf.stem, issue::leaf(authority, &leaf.claims, key, now, LEAF_LIFETIME)?);
        }
        self.wanted = self.files(copy, identity);
        Ok(())
    }
}
