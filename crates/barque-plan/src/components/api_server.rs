//! kube-apiserver.

use std::time::Duration;

use barque_core::component::Component;
use barque_core::node::loopback;
use barque_core::node::program::Program;
use barque_core::pki::certs::Ca;
use barque_core::spec::ClusterSpec;
use barque_core::state::rollout::Stage;

use super::definition::{ControlPlaneContext, Definition, Listener, OnControlPlane, Probe};
use super::flags::Flags;
use crate::hardening;
use crate::render::certificates as leaf;
use crate::render::files::File;

/// barque uses this flag for static users, so an operator who sets it loses those.
pub const USERS_FLAG: &str = "authentication-token-webhook-config-file";

pub(super) const DEFINITION: Definition = Definition {
    starts_after: Some(Component::ETCD),
    // This covers its longest request, plus a shutdown delay that the operator may have raised.
    stop_grace: Duration::from_secs(90),
    ports: |ports| vec![(ports.api, "the API server"), (ports.users, "static users' tokens")],
    metrics: Some(Listener::ApiServer),
    on_control_plane: Some(OnControlPlane { arguments, files }),
    ..Definition::new(Component::API_SERVER, Some(Program::KUBE_APISERVER), Stage::ApiServers, Probe::ApiServer)
};

fn files(context: &ControlPlaneContext<'_>) -> Vec<File> {
    hardening::api_server_files(context.layout, context.spec(DEFINITION.stage))
}

fn arguments(context: &ControlPlaneContext<'_>) -> Vec<String> {
    let mut flags = Flags::new(context.layout);
    let spec = context.spec(DEFINITION.stage);
    let ControlPlaneContext { host, layout, .. } = *context;
    let network = &context.state.spec.network;
    flags.set("advertise-address", host.address);
    flags.set("secure-port", host.ports.api);
    if host.is_local() {
        flags.set("bind-address", host.address);
        // An Endpoints object may not hold a loopback address.
        flags.set("endpoint-reconciler-type", "none");
    }
    flags.set("allow-privileged", true);
    // The API server refuses to start with both.
    if !spec.api_server.extra_args.has("authorization-config") {
        flags.set("authorization-mode", "Node,RBAC");
    }
    flags.set(USERS_FLAG, layout.users_webhook().display());
    flags.set("authentication-token-webhook-version", "v1");
    flags.set("authentication-token-webhook-cache-ttl", "0s");
    flags.set("enable-bootstrap-token-auth", true);
    flags.set("encryption-provider-config", layout.encryption_config().display());
    if let Some(etcd) = &spec.etcd.external {
        flags.set("etcd-servers", etcd.endpoints.iter().map(|endpoint| endpoint.url()).collect::<Vec<_>>().join(","));
        for (flag, file) in [("etcd-cafile", "ca.crt"), ("etcd-certfile", "client.crt"), ("etcd-keyfile", "client.key")]
        {
            flags.set(flag, layout.external_etcd(file).display());
        }
    } else {
        flags.set("etcd-servers", format_args!("https://{}", loopback(host.ports.etcd_client)));
        flags.ca("etcd-cafile", Ca::Etcd);
        flags.leaf("etcd-certfile", "etcd-keyfile", leaf::ETCD_API_CLIENT);
    }
    flags.client_ca("client-ca-file", Ca::Cluster, context.identity);
    flags.leaf("tls-cert-file", "tls-private-key-file", leaf::API_SERVER);
    flags.leaf("kubelet-client-certificate", "kubelet-client-key", leaf::KUBELET_CLIENT);
    // kubeadm's kubelets sign their own serving certificates.
    if context.state.adoption_progress().is_none_or(|progress| progress.verifies_kubelets) {
        flags.ca("kubelet-certificate-authority", Ca::Cluster);
    }
    flags.set("kubelet-preferred-address-types", "InternalIP,ExternalIP,Hostname");
    flags.leaf("proxy-client-cert-file", "proxy-client-key-file", leaf::FRONT_PROXY_CLIENT);
    flags.client_ca("requestheader-client-ca-file", Ca::FrontProxy, context.identity);
    flags.set("requestheader-allowed-names", "front-proxy-client");
    flags.set("requestheader-extra-headers-prefix", "X-Remote-Extra-");
    flags.set("requestheader-group-headers", "X-Remote-Group");
    flags.set("requestheader-username-headers", "X-Remote-User");
    flags.set("service-account-issuer", network.token_issuer());
    flags.set("service-account-key-file", layout.service_account_public_keys().display());
    flags.set("service-account-signing-key-file", layout.key("sa").display());
    flags.set("service-cluster-ip-range", network.services);
    // The delay is for balancers and kube-proxy. Without the grace period, open watches would hold a stop for 60 s.
    // `shutdown-send-retry-after` stays off: it tells clients to wait 5 s, while two other servers are free.
    flags.set("shutdown-delay-duration", format_args!("{}s", spec.drain_seconds()));
    flags.set("shutdown-watch-termination-grace-period", "1s");
    flags.set_all(hardening::api_server_flags(layout, spec));
    flags.overlay(&spec.api_server.extra_args);
    // This flag accumulates, so it is set after the operator's. Only NodeRestriction stops a node acting as another.
    flags.set("enable-admission-plugins", "NodeRestriction");
    if hardening::denies_external_ips(spec) {
        flags.set("enable-admission-plugins", "DenyServiceExternalIPs");
    }
    if tracing_gate_only_harms(spec) {
        // This flag accumulates too. The operator's gates come later, and so they win.
        flags.list.insert(0, "--feature-gates=APIServerTracing=false".into());
    }
    flags.list
}

/// Before 1.34 this gate disables the etcd client's retries even if tracing is unused, so reads fail when etcd's leader
/// changes.
fn tracing_gate_only_harms(spec: &ClusterSpec) -> bool {
    spec.version.series() < (1, 34) && !spec.api_server.extra_args.has("tracing-config-file")
}
