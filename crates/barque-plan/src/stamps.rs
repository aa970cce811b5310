//! What each process takes in only once, when it starts.
//!
//! A process carries the hash of this in its environment. It is outdated exactly when that differs
//! from the hash of what it would be given now, whichever agent started it.

use barque_core::certs::Validity;
use barque_core::change::Stage;
use barque_core::identity::Identity;
use barque_core::process::Component;
use barque_core::secret::Secret;
use barque_core::worker::NodeSettings;
use jiff::SignedDuration;
use serde_json::json;

use crate::commands::{self, Context};
use crate::files::File;
use crate::supervise::EtcdStart;

/// A Go client keeps its connection for five minutes after its certificate is replaced, and an API
/// server checks that certificate on every request. With a third of this left, the old one lasts.
const RELOADED_IN_TIME: SignedDuration = SignedDuration::from_mins(20);

pub fn needs_restart_to_renew(client_certificate: Validity) -> bool {
    client_certificate.lifetime() < RELOADED_IN_TIME
}

/// `brief_leaf` is the component's client certificate, if that [`needs_restart_to_renew`].
pub fn of_master(
    component: Component,
    context: &Context<'_>,
    files: &[File],
    identity: &Identity,
    brief_leaf: Option<&str>,
) -> Secret {
    let (spec, name) = (context.spec(component), &context.host.name);
    let arguments = commands::arguments(component, &Context { etcd: &EtcdStart::Resume, ..*context });
    // A rotation restarts the API server again and again, and the scheduler's pause before it reconnects would
    // grow to a minute. It restarts too, which costs a second, since it hands its lease over.
    let readers = [component, if component == Component::Scheduler { Component::ApiServer } else { component }];
    let is_read = |file: &&File| readers.iter().any(|reader| file.read_at_start_by.contains(reader));
    let read: Vec<&Secret> = files.iter().filter(is_read).map(|file| &file.content).collect();
    let shared = &context.state.spec_for(Stage::ApiServers, Some(name)).files;
    let named: Vec<_> =
        spec.extra_args(component).iter().flat_map(|args| &args.0).map(|arg| shared.get(arg.file.as_ref()?)).collect();
    let version = (!matches!(component, Component::Etcd | Component::Balancer)).then_some(spec.version);
    // A controller's connection would outlive the CA of the certificate that it was made with.
    let signer = (Stage::of(component) == Stage::Controllers).then_some(&identity.cluster_ca.signer.certificate);
    json!([arguments, read, named, version, signer, brief_leaf]).to_string().into()
}

/// From the settings and not the files, because those also follow facts of the host that come and go.
/// `credentials` changes whenever the kubelet must let go of its certificate.
pub fn of_node(component: Component, settings: &NodeSettings, credentials: &str, brief_leaf: Option<&str>) -> Secret {
    let client = json!([settings.version, settings.ca, credentials, brief_leaf]);
    match component {
        Component::Containerd => {
            let logins = crate::outbound::registry_logins(settings);
            json!([
                settings.image_repository,
                settings.registries,
                logins,
                settings.proxy,
                crate::outbound::proxy_url(settings)
            ])
        }
        // A kubelet keeps pods' tokens in memory, and fetches them all anew when it starts.
        Component::Kubelet => json!([client, settings.kubelet, settings.token_key]),
        Component::KubeProxy => json!([client, settings.kube_proxy]),
        _ => json!([]),
    }
    .to_string()
    .into()
}
