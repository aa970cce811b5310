//! etcd.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use barque_core::component::Component;
use barque_core::node::layout::Layout;
use barque_core::node::loopback;
use barque_core::node::program::Program;
use barque_core::pki::certs::Ca;
use barque_core::state::rollout::Stage;

use super::definition::{ControlPlaneContext, Definition, Listener, OnControlPlane, Probe};
use super::flags::Flags;
use crate::etcd::start::EtcdStart;
use crate::render::certificates as leaf;
use crate::render::files::{File, Leaves, client_ca_path};

const READABLE_BY_GROUP: u32 = 0o640;

pub(super) const DEFINITION: Definition = Definition {
    // A longer wait gains nothing: it would only wait for its clients' streams, and its log is always synced.
    stop_grace: Duration::from_secs(2),
    ports: |ports| vec![(ports.etcd_client, "etcd's clients"), (ports.etcd_peer, "etcd's peers")],
    metrics: Some(Listener::Etcd),
    on_control_plane: Some(OnControlPlane { arguments, files: |_| Vec::new() }),
    ..Definition::new(Component::ETCD, Some(Program::ETCD), Stage::ApiServers, Probe::Etcd)
};

/// Whether etcd is to run under its own user. That user could not open a file that one of the operator's flags names.
pub fn has_own_user(context: &ControlPlaneContext<'_>) -> bool {
    let spec = context.spec(DEFINITION.stage);
    let names_a_file = spec
        .etcd
        .extra_args
        .0
        .iter()
        .any(|arg| arg.file.is_some() || arg.value.split(',').any(|item| item.starts_with('/')));
    !spec.security().etcd_as_root && !names_a_file && !context.host.is_local() && context.state.has_own_etcd()
}

fn copy_of(layout: &Layout, original: &Path) -> PathBuf {
    layout.etcd_tls().join(original.file_name().unwrap_or_default())
}

/// etcd's user gets copies of its own two keys, and so needs no way into the directory that has the CAs' keys.
pub(super) fn tls_files(context: &ControlPlaneContext<'_>, leaves: &Leaves) -> Vec<File> {
    if !has_own_user(context) {
        return Vec::new();
    }
    let ControlPlaneContext { layout, identity, .. } = *context;
    let copy = |original: PathBuf, content: &str, readers: &'static [Component]| {
        File::new(copy_of(layout, &original), content, READABLE_BY_GROUP, readers)
    };
    let client_cas = identity.client_cas(Ca::Etcd).unwrap_or_else(|| identity.etcd_ca.trusted.clone());
    let mut files = vec![copy(client_ca_path(layout, identity, Ca::Etcd), &client_cas, &[Component::ETCD])];
    for (stem, leaf) in leaves.iter().filter(|(stem, _)| [leaf::ETCD_SERVER, leaf::ETCD_PEER].contains(stem)) {
        files.push(copy(layout.key(stem), leaf.key.expose(), &[]));
        files.push(copy(layout.certificate(stem), &leaf.certificate, &[]));
    }
    files
}

fn arguments(context: &ControlPlaneContext<'_>) -> Vec<String> {
    let mut flags = Flags::new(context.layout);
    let host = context.host;
    let url = |address: SocketAddr| format!("https://{address}");
    let mut client_urls = vec![url(loopback(host.ports.etcd_client)), url(host.etcd_client())];
    client_urls.dedup();
    flags.set("name", &host.name);
    flags.set("data-dir", context.layout.etcd_data().display());
    flags.set("listen-client-urls", client_urls.join(","));
    flags.set("advertise-client-urls", url(host.etcd_client()));
    flags.set("listen-peer-urls", host.peer_url());
    flags.set("initial-advertise-peer-urls", host.peer_url());
    let path = |original: PathBuf| if has_own_user(context) { copy_of(context.layout, &original) } else { original };
    for (prefix, stem) in [("", leaf::ETCD_SERVER), ("peer-", leaf::ETCD_PEER)] {
        flags.set(&format!("{prefix}cert-file"), path(context.layout.certificate(stem)).display());
        flags.set(&format!("{prefix}key-file"), path(context.layout.key(stem)).display());
        let client_ca = client_ca_path(context.layout, context.identity, Ca::Etcd);
        flags.set(&format!("{prefix}trusted-ca-file"), path(client_ca).display());
        flags.set(&format!("{prefix}client-cert-auth"), true);
    }
    flags.set("pre-vote", true);
    flags.set("logger", "zap");
    flags.set("snapshot-count", 10_000);
    let version = context.spec(DEFINITION.stage).versions.etcd.unwrap_or(context.state.etcd_version);
    let prefix = if version.series() < (3, 6) { "experimental-" } else { "" };
    // A host with several interfaces may dial from an address that it does not advertise.
    flags.set(&format!("{prefix}peer-skip-client-san-verification"), true);
    flags.set(&format!("{prefix}watch-progress-notify-interval"), "5s");

    // etcd ignores these flags once it has data. Without data, `existing` keeps it from starting a second cluster.
    let (peers, cluster_state) = match context.etcd {
        EtcdStart::Found(peers) => (peers.as_slice(), "new"),
        EtcdStart::Join(peers) => (peers.as_slice(), "existing"),
        EtcdStart::Resume | EtcdStart::NotAdmitted | EtcdStart::DataLost => (std::slice::from_ref(host), "existing"),
    };
    let peers: Vec<String> = peers.iter().map(|peer| format!("{}={}", peer.name, peer.peer_url())).collect();
    flags.set("initial-cluster", peers.join(","));
    flags.set("initial-cluster-state", cluster_state);
    flags.set("initial-cluster-token", format_args!("{}-{}", context.state.id, context.state.epoch));
    flags.overlay(&context.spec(DEFINITION.stage).etcd.extra_args);
    flags.list
}
