//! The table of the components that an agent runs.
//!
//! To add one, write a file like `kube_proxy.rs` and list it in [`ALL`]. Starting, probing, restarting in a rollout,
//! fetching, bundling, `status`, `logs` and `reset` all follow from its [`Definition`].

pub mod api_server;
mod balancer;
pub mod containerd;
mod controller_manager;
pub mod definition;
pub mod etcd;
pub(crate) mod flags;
pub mod kube_proxy;
pub mod kubelet;
pub mod leader_election;
pub mod scheduler;

use std::collections::BTreeSet;

use barque_core::node::program::Program;
use barque_core::node::{NodeRecord, Role};
use barque_core::spec::NetworkSpec;
use barque_core::state::report::Report;
use barque_core::{Invalid, list};
use definition::{ControlPlaneContext, Definition, NodeContext, OnControlPlane, OnNode};

use crate::render::files::{self, File, Leaves};

/// In start order.
pub static ALL: &[Definition] = &[
    balancer::DEFINITION,
    etcd::DEFINITION,
    api_server::DEFINITION,
    controller_manager::DEFINITION,
    scheduler::DEFINITION,
    containerd::DEFINITION,
    kubelet::DEFINITION,
    kube_proxy::DEFINITION,
];

/// Finds a component by the name that a user typed, in which `kube-` may be left out.
pub fn named(text: &str) -> Result<&'static Definition, Invalid> {
    let is_named = |definition: &&Definition| {
        let name = definition.component.name();
        name == text || name.strip_prefix("kube-") == Some(text)
    };
    ALL.iter().find(is_named).ok_or_else(|| {
        let names = list(ALL.iter().map(|definition| definition.component));
        Invalid(format!("{text:?} is not a component: use one of {names}"))
    })
}

/// The components of every control-plane node. With an external etcd, the agent leaves etcd out.
pub fn of_control_plane() -> impl Iterator<Item = (&'static Definition, &'static OnControlPlane)> {
    ALL.iter().filter_map(|definition| Some((definition, definition.on_control_plane.as_ref()?)))
}

/// The components that a host needs to run pods. A control-plane node without a kubelet has none.
pub fn of_node(node: &NodeRecord, network: &NetworkSpec) -> Vec<(&'static Definition, &'static OnNode)> {
    let on_nodes = ALL.iter().filter_map(|definition| Some((definition, definition.on_node.as_ref()?)));
    on_nodes.filter(|(_, on_node)| node.kubelet.is_some() && (on_node.is_wanted)(node, network)).collect()
}

/// Every component that a host runs.
pub fn of_host(node: &NodeRecord, network: &NetworkSpec) -> Vec<&'static Definition> {
    let control_plane = of_control_plane().filter(|_| node.role == Role::Master).map(|(definition, _)| definition);
    control_plane.chain(of_node(node, network).into_iter().map(|(definition, _)| definition)).collect()
}

pub fn programs_of_control_plane() -> Vec<Program> {
    of_control_plane().filter_map(|(definition, _)| definition.program).collect()
}

/// The programs of a host's components, and those that its container runtime calls.
pub fn programs_of_host(node: &NodeRecord, network: &NetworkSpec) -> Vec<Program> {
    let mut programs: Vec<Program> =
        of_host(node, network).iter().filter_map(|definition| definition.program).collect();
    if let Some(kubelet) = &node.kubelet {
        programs.extend(Program::CNI_PLUGINS.into_iter().filter(|_| kubelet.adopted.is_none()));
        match kubelet.host_runtime {
            None => programs.extend([Program::CONTAINERD_SHIM, Program::CTR, Program::RUNC]),
            Some(_) => programs.extend(kubelet.images_dir.is_some().then_some(Program::CTR)),
        }
    }
    programs
}

/// Every program that barque may need, which is what a bundle holds.
pub fn all_programs() -> Vec<Program> {
    let tools = [Program::ETCDUTL, Program::KUBECTL, Program::CONTAINERD_SHIM, Program::CTR, Program::RUNC];
    let of_components = ALL.iter().filter_map(|definition| definition.program);
    BTreeSet::from_iter(of_components.chain(tools).chain(Program::CNI_PLUGINS)).into_iter().collect()
}

/// A control-plane node's files, apart from its certificates and keys.
pub fn control_plane_files(context: &ControlPlaneContext<'_>, leaves: &Leaves) -> Vec<File> {
    let of_components = of_control_plane().flat_map(|(_, run)| (run.files)(context));
    let of_components = of_components.chain(etcd::tls_files(context, leaves)).collect();
    files::configuration(context.layout, context.state, context.host, context.identity, leaves, of_components)
}

pub fn node_files(context: &NodeContext<'_>) -> Vec<File> {
    of_node(context.node, &context.settings.network).iter().flat_map(|(_, run)| (run.files)(context)).collect()
}

/// The first component, in start order, that is not ready, and why.
pub fn first_unready(report: &Report) -> Option<String> {
    ALL.iter().find_map(|definition| {
        let state = report.component(definition.component).filter(|state| !state.ready)?;
        Some(format!("{}: {}", definition.component, state.detail.as_deref().unwrap_or("starting")))
    })
}

#[cfg(test)]
mod tests {
    use barque_core::component::Component;
    use barque_core::node::layout::Layout;
    use barque_core::pki::certs::Ca;
    use barque_core::pki::identity::Identity;

    use super::*;
    use crate::etcd::start::EtcdStart;
    use crate::samples;

    fn arguments(component: Component, context: &ControlPlaneContext<'_>) -> Vec<String> {
        (named(component.name()).unwrap().on_control_plane.as_ref().unwrap().arguments)(context)
    }

    fn line(component: Component, masters: u8, etcd: &EtcdStart) -> Vec<String> {
        let layout = Layout::new("/data dir");
        let state = samples::state(masters);
        let host = samples::host(1);
        arguments(
            component,
            &ControlPlaneContext {
                layout: &layout,
                state: &state,
                host: &host,
                identity: &crate::samples::identity(),
                etcd,
            },
        )
    }

    #[test]
    fn membership_changes_no_command_line() {
        for component in of_control_plane().map(|(definition, _)| definition.component) {
            assert_eq!(line(component, 1, &EtcdStart::Resume), line(component, 5, &EtcdStart::Resume));
        }
    }

    #[test]
    fn extra_flags_replace_ours_and_may_repeat() {
        let layout = Layout::new("/d");
        let mut state = samples::state(1);
        let host = samples::host(1);
        let extra =
            [("service-account-issuer", "a b"), ("service-account-issuer", "$(c)"), ("enable-admission-plugins", "X")];
        state.spec.api_server.extra_args.0 = extra
            .map(|(name, value)| barque_core::spec::extra_args::Arg {
                name: name.into(),
                value: value.into(),
                file: None,
            })
            .into();
        let mut line = arguments(
            Component::API_SERVER,
            &ControlPlaneContext {
                layout: &layout,
                state: &state,
                host: &host,
                identity: &crate::samples::identity(),
                etcd: &EtcdStart::Resume,
            },
        );
        line.retain(|flag| flag.contains("issuer") || flag.contains("admission-plugins"));
        assert_eq!(
            line,
            [
                "--service-account-issuer=a b",
                "--service-account-issuer=$(c)",
                "--enable-admission-plugins=X",
                "--enable-admission-plugins=NodeRestriction",
                "--enable-admission-plugins=DenyServiceExternalIPs",
            ]
        );
    }

    #[test]
    fn the_tracing_gate_is_off_only_where_it_can_be_and_is_not_used() {
        let gates = |minor: u16, name: &str| {
            let layout = Layout::new("/d");
            let mut state = samples::state(1);
            let host = samples::host(1);
            state.spec.version.minor = minor;
            state.spec.api_server.extra_args.0 =
                vec![barque_core::spec::extra_args::Arg { name: name.into(), value: "A=true".into(), file: None }];
            let context = ControlPlaneContext {
                layout: &layout,
                state: &state,
                host: &host,
                identity: &crate::samples::identity(),
                etcd: &EtcdStart::Resume,
            };
            let line = arguments(Component::API_SERVER, &context);
            line.iter().filter_map(|flag| flag.strip_prefix("--feature-gates=")).collect::<Vec<_>>().join(",")
        };
        assert_eq!(gates(33, "feature-gates"), "APIServerTracing=false,A=true");
        assert_eq!(gates(33, "tracing-config-file"), "");
        assert_eq!(gates(34, "feature-gates"), "A=true");
    }

    #[test]
    fn only_a_founder_may_start_a_new_etcd_cluster() {
        let founds =
            |start: EtcdStart| line(Component::ETCD, 1, &start).contains(&"--initial-cluster-state=new".into());
        assert!(founds(EtcdStart::Found(vec![samples::host(1)])));
        assert!(!founds(EtcdStart::Join(vec![samples::host(1)])));
        assert!(!founds(EtcdStart::Resume));
    }

    #[test]
    fn the_root_of_an_imported_chain_vouches_for_no_client() {
        let layout = Layout::new("/d");
        let mut state = samples::state(1);
        state.spec.security = None;
        let host = samples::host(1);
        let client_cas = |identity: &Identity| {
            let context =
                ControlPlaneContext { layout: &layout, state: &state, host: &host, identity, etcd: &EtcdStart::Resume };
            let flags = of_control_plane()
                .map(|(definition, _)| definition.component)
                .flat_map(|component| arguments(component, &context));
            flags.filter(|flag| flag.contains("client-ca-file") || flag.contains("trusted-ca-file")).collect::<Vec<_>>()
        };
        let mut identity = crate::samples::identity();
        assert!(client_cas(&identity).iter().all(|flag| flag.contains("=/d/pki/")));

        identity.authorities_mut().into_iter().for_each(|(_, ca)| ca.trusted += "BEGIN CERTIFICATE root\n");
        let flags = client_cas(&identity);
        assert!(flags.len() == 6 && flags.iter().all(|flag| flag.contains("=/d/config/client-cas/")), "{flags:?}");
        assert_eq!(identity.client_cas(Ca::Etcd).unwrap(), "BEGIN CERTIFICATE signer\n");

        // Under its own user, etcd reads a copy.
        let state = samples::state(1);
        let context = ControlPlaneContext {
            layout: &layout,
            state: &state,
            host: &host,
            identity: &identity,
            etcd: &EtcdStart::Resume,
        };
        let copy = etcd::tls_files(&context, &Leaves::new()).remove(0);
        assert_eq!(copy.content.expose(), "BEGIN CERTIFICATE signer\n");
        assert!(arguments(Component::ETCD, &context).contains(&format!("--trusted-ca-file={}", copy.path.display())));
    }
}
