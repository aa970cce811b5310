//! The files that are derived from the state, and what to do when the disk disagrees with them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use barque_core::component::Component;
use barque_core::node::backends::Backends;
use barque_core::node::layout::Layout;
use barque_core::node::settings::NodeSettings;
use barque_core::node::{Host, loopback};
use barque_core::pki::certs::Ca;
use barque_core::pki::identity::{Identity, KeyedCertificate};
use barque_core::state::ClusterState;
use barque_core::state::rollout::Stage;
use barque_core::state::users::Directory;
use barque_core::stored::Stored;
use barque_core::types::secret::Secret;
use barque_core::yaml;
use serde_json::{Value, json};

use crate::components::leader_election::controllers_use_balancer;
use crate::objects::node_settings;
use crate::render::certificates::{ADMIN, CONTROLLER_MANAGER, SCHEDULER, SUPER_ADMIN, USERS_WEBHOOK};
use crate::render::kubeconfig;
use crate::render::kubeconfig::Credentials;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// A control-plane node's certificates with their keys, by file stem.
pub type Leaves = BTreeMap<&'static str, KeyedCertificate>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct File {
    pub path: PathBuf,
    pub content: Secret,
    pub mode: u32,
    /// The components that read it once, at their start, and never again.
    pub read_at_start_by: &'static [Component],
    /// It may be the operator's own key or certificate, so a rotation keeps a copy of what it replaces.
    pub may_be_imported: bool,
    /// It holds no secret, so nothing needs reporting if it is found readable by everyone.
    pub is_restricted: bool,
}

impl File {
    pub fn new(path: PathBuf, content: &str, mode: u32, read_at_start_by: &'static [Component]) -> Self {
        Self {
            path,
            content: content.to_owned().into(),
            mode,
            read_at_start_by,
            may_be_imported: false,
            is_restricted: false,
        }
    }

    /// A file without secrets that only root may read all the same, as the CIS benchmark asks.
    pub fn restricted(path: PathBuf, content: &str, read_at_start_by: &'static [Component]) -> Self {
        Self { is_restricted: true, ..Self::new(path, content, PRIVATE, read_at_start_by) }
    }
}

fn readers_of(ca: Ca) -> &'static [Component] {
    match ca {
        Ca::Etcd => &[Component::ETCD, Component::API_SERVER],
        Ca::Cluster | Ca::FrontProxy => &[Component::API_SERVER, Component::CONTROLLER_MANAGER],
    }
}

/// The file with the CAs that may vouch for a client.
pub fn client_ca_path(layout: &Layout, identity: &Identity, ca: Ca) -> PathBuf {
    if identity.client_cas(ca).is_some() { layout.client_ca(ca) } else { layout.certificate(ca.stem()) }
}

/// The certificate directory. Each key comes before its certificate.
pub fn pki(layout: &Layout, identity: &Identity, leaves: &Leaves) -> Vec<File> {
    let mut files = Vec::new();
    for ca in Ca::ALL {
        let readers = readers_of(ca);
        let authority = identity.authority(ca);
        files.push(File::new(layout.key(ca.stem()), authority.signer.key.expose(), PRIVATE, &[]));
        files.push(File::new(layout.certificate(ca.stem()), &authority.trusted, PUBLIC, readers));
    }
    let keys = &identity.service_account;
    files.push(File::new(
        layout.key("sa"),
        keys.signer.expose(),
        PRIVATE,
        &[Component::API_SERVER, Component::CONTROLLER_MANAGER],
    ));
    files.push(File::new(layout.service_account_public_keys(), &keys.trusted, PUBLIC, &[Component::API_SERVER]));
    for file in &mut files {
        file.may_be_imported = true;
    }
    for (stem, leaf) in leaves {
        files.push(File::new(layout.key(stem), leaf.key.expose(), PRIVATE, &[]));
        files.push(File::new(layout.certificate(stem), &leaf.certificate, PUBLIC, &[]));
    }
    files
}

/// Everything outside the certificate directory. The order is part of each stamp, so changing it restarts components.
pub fn configuration(
    layout: &Layout,
    state: &ClusterState,
    host: &Host,
    identity: &Identity,
    leaves: &Leaves,
    of_components: Vec<File>,
) -> Vec<File> {
    let ca = &identity.cluster_ca.trusted;
    let mut files = vec![
        File::new(
            layout.encryption_config(),
            &yaml::to_string(&encryption(identity)),
            PRIVATE,
            &[Component::API_SERVER],
        ),
        File::new(layout.signing_certificate(), &identity.cluster_ca.signer.certificate, PUBLIC, &[]),
        backends(layout, &node_settings::of(state, identity, None)),
        File::new(
            layout.users_webhook(),
            &yaml::to_string(&kubeconfig::for_webhook(
                &loopback(host.ports.users).into(),
                &identity.front_proxy_ca.trusted,
            )),
            PRIVATE,
            &[Component::API_SERVER],
        ),
    ];
    files.extend(of_components);
    for ca in Ca::ALL {
        files.extend(identity.client_cas(ca).map(|cas| File::new(layout.client_ca(ca), &cas, PUBLIC, readers_of(ca))));
    }
    let directory = leaves.get(USERS_WEBHOOK).map(|leaf| Directory::new(leaf.clone(), &state.users));
    files.extend(directory.map(|directory| {
        File::new(layout.user_directory(), &String::from_utf8_lossy(&directory.encode()), PRIVATE, &[])
    }));
    let spec = state.spec_for(Stage::ApiServers, Some(&host.name));
    for (name, digest) in &spec.files {
        if let Some(content) = identity.files.get(digest) {
            files.push(File::new(layout.shared_files().join(name.as_str()), content.expose(), PRIVATE, &[]));
        }
    }
    if let Some(etcd) = &spec.etcd.external {
        let parts = [("ca.crt", &etcd.ca_file), ("client.crt", &etcd.cert_file), ("client.key", &etcd.key_file)];
        for (name, digest) in parts {
            if let Some(content) = identity.files.get(digest) {
                files.push(File::new(layout.external_etcd(name), content.expose(), PRIVATE, &[Component::API_SERVER]));
            }
        }
    }
    let mut add = |user: &str, port: u16, credentials: Credentials<'_>, readers: &'static [Component]| {
        let config = kubeconfig::for_user(&state.name, &loopback(port).into(), ca, user, &credentials);
        files.push(File::new(layout.kubeconfig(user), &yaml::to_string(&config), PRIVATE, readers));
    };
    for (user, leaf) in leaves.iter().filter(|(stem, _)| [ADMIN, SUPER_ADMIN].contains(stem)) {
        add(user, host.ports.balancer, Credentials::Embedded(leaf), &[]);
    }
    let controllers: [(_, &[Component]); 2] =
        [(CONTROLLER_MANAGER, &[Component::CONTROLLER_MANAGER]), (SCHEDULER, &[Component::SCHEDULER])];
    let port = if controllers_use_balancer(state) { host.ports.balancer } else { host.ports.api };
    for (user, readers) in controllers {
        add(user, port, Credentials::Files { certificate: &layout.certificate(user), key: &layout.key(user) }, readers);
    }
    files
}

pub fn backends(layout: &Layout, settings: &NodeSettings) -> File {
    let backends = Backends { ca: settings.ca.clone(), servers: settings.servers.clone() };
    File::new(layout.backends(), &String::from_utf8_lossy(&backends.encode()), PUBLIC, &[])
}

/// There is no `identity` provider, so a Secret is never stored or accepted in the clear. Only a cluster that is being
/// adopted or handed back has other providers than barque's.
pub(crate) fn encryption(identity: &Identity) -> Value {
    let other = &identity.other_encryption;
    let parsed = |parts: &[Secret]| -> Vec<Value> {
        parts.iter().filter_map(|part| serde_json::from_str(part.expose()).ok()).collect()
    };
    let mut providers = parsed(&other.providers);
    let position = if other.is_writing { providers.len() } else { 0 };
    providers.insert(position, json!({"secretbox": {"keys": identity.encryption}}));
    let mut resources = parsed(&other.resources);
    resources.insert(0, json!({"resources": ["secrets"], "providers": providers}));
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": resources,
    })
}

#[derive(Clone, Copy)]
pub enum OnDisk<'a> {
    Missing,
    Regular {
        content: &'a [u8],
        mode: u32,
    },
    /// A directory, a link, a device or an enormous file.
    Other,
}

/// What this agent knows about a path's earlier content.
#[derive(Clone, Copy)]
pub enum Past<'a> {
    /// This node's files have never been written, so a missing one is no fault.
    Nothing,
    Unknown,
    Content(&'a Secret),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileAction {
    Keep,
    /// The state has changed, or the file is new.
    Write,
    /// Somebody or something else changed it. The text says how it was found.
    Repair {
        found: &'static str,
        set_aside: bool,
    },
}

pub fn step(wanted: &File, on_disk: OnDisk<'_>, past: Past<'_>) -> FileAction {
    let repair = |found, set_aside| FileAction::Repair { found, set_aside };
    match (on_disk, past) {
        (OnDisk::Missing, Past::Nothing) => FileAction::Write,
        (OnDisk::Missing, _) => repair("missing", false),
        (OnDisk::Other, _) => repair("not a plain file", true),
        (OnDisk::Regular { content, mode }, _) if content == wanted.content.expose().as_bytes() => match past {
            _ if mode == wanted.mode => FileAction::Keep,
            Past::Nothing => FileAction::Write,
            _ if wanted.is_restricted && mode == PUBLIC => FileAction::Write,
            _ => repair("with other permissions", false),
        },
        (OnDisk::Regular { content, .. }, Past::Content(ours)) if content == ours.expose().as_bytes() => {
            FileAction::Write
        }
        (OnDisk::Regular { content: [], .. }, _) => repair("empty", false),
        (OnDisk::Regular { .. }, _) => repair("with other content", true),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn foreign_content_is_never_kept_and_never_lost(
            wanted in "[ab]{1,2}",
            found in "[ab]{0,2}",
            ours in "[ab]{1,2}",
            known in 0..3usize,
        ) {
            let file = File::new("f".into(), &wanted, PRIVATE, &[]);
            let ours = Secret::from(ours);
            let past = [Past::Nothing, Past::Unknown, Past::Content(&ours)][known];
            let step = step(&file, OnDisk::Regular { content: found.as_bytes(), mode: PRIVATE }, past);
            prop_assert_eq!(step == FileAction::Keep, found == wanted);
            let foreign = found != wanted && !found.is_empty() && !(known == 2 && found == ours.expose());
            prop_assert_eq!(matches!(step, FileAction::Repair { set_aside: true, .. }), foreign);
        }
    }

    #[test]
    fn a_missing_or_readable_key_is_a_repair_except_on_a_new_node() {
        let file = File::new("f".into(), "key", PRIVATE, &[]);
        for on_disk in [OnDisk::Missing, OnDisk::Regular { content: b"key", mode: PUBLIC }] {
            assert_eq!(step(&file, on_disk, Past::Nothing), FileAction::Write);
            assert!(matches!(step(&file, on_disk, Past::Unknown), FileAction::Repair { set_aside: false, .. }));
        }
    }
}
