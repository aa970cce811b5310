//! Writes the derived files, and puts them back when something else changes them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use barque_core::certs::LEAF_LIFETIME;
use barque_core::identity::Identity;
use barque_core::layout::Layout;
use barque_core::node::NodeRecord;
use barque_core::process::Component;
use barque_core::report::{Repair, RepairLog};
use barque_core::secret::Secret;
use barque_core::state::StateCopy;
use barque_core::stored::Stored;
use barque_host::files::{self, Entry};
use barque_host::twin;
use barque_pki::{inspect, issue, keys};
use barque_plan::certificates::{self, Leaf};
use barque_plan::files::{self as planned, File, Leaves, OnDisk, PRIVATE, Past, Step};
use jiff::Timestamp;

use crate::records::{Records, read_leaf};

const REPAIRS_KEPT: usize = 20;

/// Foreign content that a component may have read when it started.
pub(crate) struct Exposure {
    pub readers: &'static [Component],
    pub since: Duration,
}

pub(crate) struct Renderer {
    layout: Layout,
    node: NodeRecord,
    leaves: Leaves,
    wanted: Vec<File>,
    /// What this agent last wrote or accepted at each path.
    past: BTreeMap<PathBuf, Secret>,
    is_new_node: bool,
    repairs: RepairLog,
}

impl Renderer {
    /// Takes over each leaf on disk that the cluster's own CA signed.
    pub fn new(records: &Records, identity: &Identity) -> Result<Self> {
        let layout = &records.layout;
        let log = files::read(&layout.repair_log()).ok().flatten();
        let mut renderer = Self {
            layout: layout.clone(),
            node: records.node.clone(),
            leaves: Leaves::new(),
            wanted: Vec::new(),
            past: BTreeMap::new(),
            is_new_node: !layout.repair_log().exists() && !layout.config_dir().exists(),
            repairs: log.and_then(|bytes| RepairLog::decode(&bytes).ok()).unwrap_or_default(),
        };
        for leaf in renderer.table(&records.copy) {
            if let Some(found) = read_leaf(layout, leaf.stem)
                .filter(|found| inspect::leaf(found, identity.authority(leaf.issuer)).is_ok())
            {
                renderer.leaves.insert(leaf.stem, found);
            }
        }
        let as_found = renderer.files(&records.copy, identity);
        renderer.past = as_found.into_iter().map(|file| (file.path, file.content)).collect();
        renderer.derive(&records.copy, identity)?;
        Ok(renderer)
    }

    pub fn leaves(&self) -> &Leaves {
        &self.leaves
    }

    pub fn repairs(&self) -> &[Repair] {
        &self.repairs.0
    }

    fn table(&self, copy: &StateCopy) -> Vec<Leaf> {
        let mut names = certificates::api_names(&copy.state);
        if !copy.has_joined {
            names.extend(self.node.host.names());
        }
        certificates::leaves(&self.node.host, names)
    }

    fn files(&self, copy: &StateCopy, identity: &Identity) -> Vec<File> {
        let twins =
            [(self.layout.state_copy(), twin::content(copy)), (self.layout.node_record(), twin::content(&self.node))];
        let records = twins
            .into_iter()
            .flat_map(|(path, content)| twin::paths(&path).map(|path| own_file(path, content.clone())));
        let configuration = planned::configuration(&self.layout, &copy.state, &self.node.host, identity, &self.leaves);
        records.chain(planned::pki(&self.layout, identity, &self.leaves)).chain(configuration).collect()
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

    /// Makes the disk match. One file that cannot be written does not stop the others.
    pub fn pass(&mut self, exposures: &mut Vec<Exposure>) -> Result<()> {
        let wanted = std::mem::take(&mut self.wanted);
        let outcomes: Vec<Result<()>> = wanted.iter().map(|file| self.settle(file, exposures)).collect();
        self.wanted = wanted;
        let log = self.repairs.encode();
        if files::read(&self.layout.repair_log()).ok().flatten().as_ref() != Some(&log) {
            files::write(&self.layout.repair_log(), &log, PRIVATE)?;
        }
        outcomes.into_iter().collect::<Result<()>>()?;
        self.is_new_node = false;
        Ok(())
    }

    fn settle(&mut self, file: &File, exposures: &mut Vec<Exposure>) -> Result<()> {
        let entry = files::observe(&file.path)?;
        let on_disk = match &entry {
            Entry::Missing => OnDisk::Missing,
            Entry::Regular { content, mode } => OnDisk::Regular { content, mode: *mode },
            Entry::Other => OnDisk::Other,
        };
        let past = match self.past.get(&file.path) {
            _ if self.is_new_node && matches!(entry, Entry::Missing) => Past::Nothing,
            Some(content) => Past::Content(content),
            None => Past::Unknown,
        };
        let mut repair = None;
        match planned::step(file, on_disk, past) {
            Step::Keep if self.past.get(&file.path) == Some(&file.content) => return Ok(()),
            Step::Keep | Step::Write => {}
            Step::Repair { found, set_aside } => {
                if set_aside {
                    exposures.push(Exposure { readers: file.read_at_start_by, since: changed_ago(&file.path) });
                }
                let set_aside = match &entry {
                    _ if !set_aside => None,
                    Entry::Regular { content, .. } => {
                        Some(files::set_copy_aside(&file.path, content, &self.layout.set_aside())?)
                    }
                    _ => Some(files::move_aside(&file.path, &self.layout.set_aside())?),
                };
                repair =
                    Some(Repair { time: Timestamp::now(), file: file.path.clone(), found: found.into(), set_aside });
            }
        }
        files::write(&file.path, file.content.expose().as_bytes(), file.mode)?;
        self.past.insert(file.path.clone(), file.content.clone());
        if let Some(repair) = repair {
            tracing::warn!("{repair}");
            self.repairs.0.push(repair);
            self.repairs.0.drain(..self.repairs.0.len().saturating_sub(REPAIRS_KEPT));
        }
        Ok(())
    }
}

fn own_file(path: PathBuf, content: String) -> File {
    File { path, content: content.into(), mode: PRIVATE, read_at_start_by: &[] }
}

/// By the inode's change time, which unlike the modification time `cp -p` cannot carry over.
fn changed_ago(path: &Path) -> Duration {
    use std::os::unix::fs::MetadataExt;
    let changed =
        std::fs::symlink_metadata(path).ok().and_then(|metadata| Timestamp::from_second(metadata.ctime()).ok());
    changed.map_or(Duration::MAX, |changed| Timestamp::now().duration_since(changed).unsigned_abs())
}
