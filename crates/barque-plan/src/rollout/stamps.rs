//! Stamps, which tell whether a process must restart.
//!
//! A stamp holds everything that a process reads only when it starts. The process carries the stamp's hash in its
//! environment, and is outdated exactly when that differs from the hash it would get now, whichever agent started it.

use barque_core::component::Component;
use barque_core::node::settings::NodeSettings;
use barque_core::pki::certs::Validity;
use barque_core::spec::extra_args::Arg;
use barque_core::state::rollout::Stage;
use barque_core::types::secret::Secret;
use jiff::SignedDuration;
use serde_json::json;

use crate::components::definition::{
    ControlPlaneContext, Definition, OnControlPlane, OnNode, PlainDigest, RestartInputs,
};
use crate::components::leader_election::controllers_use_balancer;
use crate::etcd::start::EtcdStart;
use crate::render::files::File;

/// A Go client keeps its connection for five minutes after its certificate is replaced, and an API server checks the
/// old certificate on every request. Renewal leaves a third of the lifetime, which is enough from this one up.
const RELOADED_IN_TIME: SignedDuration = SignedDuration::from_mins(20);

pub fn needs_restart_to_renew(client_certificate: Validity) -> bool {
    client_certificate.lifetime() < RELOADED_IN_TIME
}

/// The stamp of a control-plane component. `short_lived_leaf` is its client certificate, if that
/// [`needs_restart_to_renew`].
pub fn of_master(
    (definition, run): (&Definition, &OnControlPlane),
    context: &ControlPlaneContext<'_>,
    files: &[File],
    short_lived_leaf: Option<&str>,
    plain_digest: PlainDigest,
) -> Secret {
    let identity = context.identity;
    let component = definition.component;
    let spec = context.spec(definition.stage);
    let arguments = (run.arguments)(&ControlPlaneContext { etcd: &EtcdStart::Resume, ..*context });
    // A scheduler that depends on one API server restarts with it, or its reconnect backoff would grow to a minute.
    let follows_api_server = component == Component::SCHEDULER && !controllers_use_balancer(context.state);
    let readers = [component, if follows_api_server { Component::API_SERVER } else { component }];
    let is_read = |file: &&File| readers.iter().any(|reader| file.read_at_start_by.contains(reader));
    let read: Vec<&Secret> = files.iter().filter(is_read).map(|file| &file.content).collect();
    let shared = &context.spec(Stage::ApiServers).files;
    let of_file = |arg: &Arg| identity.files.get(shared.get(arg.file.as_ref()?)?).map(plain_digest);
    let named: Vec<_> = spec.extra_args(component).iter().flat_map(|args| &args.0).map(of_file).collect();
    let version = definition.version_in(spec.version, spec.versions);
    // A controller restarts when the CA changes, or its open connection would outlive the trust in its certificate.
    let signer = (definition.stage == Stage::Controllers).then_some(&identity.cluster_ca.signer.certificate);
    json!([arguments, read, named, version, signer, short_lived_leaf]).to_string().into()
}

/// The stamp of a component that runs pods. It comes from the settings, because the files also follow facts of the host
/// that come and go. `credentials` changes whenever the kubelet must drop its certificate.
pub fn of_node(
    run: &OnNode,
    settings: &NodeSettings,
    credentials: &str,
    short_lived_leaf: Option<&str>,
    plain_digest: PlainDigest,
) -> Secret {
    let api_client = &json!([settings.version, settings.ca, credentials, short_lived_leaf]);
    (run.restart_inputs)(&RestartInputs { settings, api_client, plain_digest }).to_string().into()
}

#[cfg(test)]
mod tests {
    use barque_core::types::names::Name;

    use super::*;
    use crate::components::definition::{ControlPlaneContext, PlainDigest};

    #[test]
    fn keying_the_digest_of_a_file_restarts_nothing() {
        let stamps = |digest: &str, content: &str| {
            let mut state = crate::samples::state(1);
            let mut identity = crate::samples::identity();
            let layout = barque_core::node::layout::Layout::new("/d");
            let host = crate::samples::host(1);
            let file: Name = "audit".parse().unwrap();
            state.spec.api_server.extra_args.0.push(Arg {
                name: "a".into(),
                value: String::new(),
                file: Some(file.clone()),
            });
            state.spec.files.insert(file, digest.into());
            state.spec.registries.insert(
                "r".into(),
                barque_core::spec::site::Registry { ca: Some(digest.into()), ..Default::default() },
            );
            identity.files.insert(digest.into(), content.to_owned().into());
            let context = ControlPlaneContext {
                layout: &layout,
                state: &state,
                host: &host,
                identity: &identity,
                etcd: &EtcdStart::Resume,
            };
            let plain: PlainDigest = |content| content.expose().into();
            let settings = crate::objects::node_settings::of(&state, &identity, None);
            [
                of_master(
                    crate::components::of_control_plane()
                        .find(|(definition, _)| definition.component == Component::API_SERVER)
                        .unwrap(),
                    &context,
                    &[],
                    None,
                    plain,
                ),
                of_node(
                    crate::components::named("containerd").unwrap().on_node.as_ref().unwrap(),
                    &settings,
                    "",
                    None,
                    plain,
                ),
            ]
        };
        assert_eq!(stamps("sha256:1", "one"), stamps("hmac-sha256:2", "one"));
        assert!(stamps("sha256:1", "one").iter().zip(&stamps("sha256:1", "two")).all(|(one, two)| one != two));
    }
}
