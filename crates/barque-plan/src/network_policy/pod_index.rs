//! The pod index: one ConfigMap for each node, with its pods' addresses, labels and named ports.
//!
//! Nodes read it in place of the pods, whose specs can hold secrets. Each line of it is a JSON array of a
//! [`PodIdentity`] and the addresses of the pods that have it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use barque_core::api::{Collection, Manifest, ObjectRef, config_map_text, each};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod};
use k8s_openapi::api::rbac::v1::RoleBinding;
use serde_json::json;

use super::pod::PodIdentity;
use crate::objects::nodes::Nodes;
use crate::objects::{pods, rbac};

/// RBAC cannot grant a list of only some ConfigMaps, so they have a namespace to themselves.
pub const NAMESPACE: &str = "barque-network-policy";
const ROLE: &str = "barque:network-policy";
const LABEL: &str = "barque.dev/pod-index";
const KEY: &str = "pods.jsonl";
/// A ConfigMap holds at most 1 MiB.
const LARGEST: usize = 1_000_000;

/// The namespace, and the nodes' right to read the policies, the namespaces and the index.
pub fn objects() -> Vec<Manifest> {
    let nodes = [rbac::group("system:nodes")];
    let follow = |group: &str, resource: &str| rbac::rule(group, resource, &[], &["list", "watch"]);
    let mut objects = vec![
        Manifest::new::<Namespace>(ObjectRef::<Namespace>::named(NAMESPACE).metadata(), json!({})),
        rbac::cluster_role(ROLE, &[follow("networking.k8s.io", "networkpolicies"), follow("", "namespaces")]),
        rbac::cluster_binding(ROLE, ROLE, &nodes),
    ];
    let metadata = ObjectRef::<RoleBinding>::within(NAMESPACE, ROLE).metadata();
    objects.extend(rbac::role_and_binding(metadata, follow("", "configmaps"), &nodes));
    objects
}

pub fn all() -> Collection<ConfigMap> {
    Collection::within(NAMESPACE).labels(LABEL)
}

pub fn of_node(node: &str) -> ObjectRef<ConfigMap> {
    ObjectRef::within(NAMESPACE, node)
}

pub fn manifest(node: &str, text: &str) -> Manifest {
    Manifest::config_map(&of_node(node), json!({KEY: text})).with_label(LABEL, "")
}

pub fn text(map: &ConfigMap) -> Option<String> {
    Some(config_map_text(map, KEY).unwrap_or_default().into())
}

/// Pods that policies cannot tell apart, and their addresses.
pub type Group = (PodIdentity, Vec<IpAddr>);

/// A line that cannot be read is left out, so no selector allows its pods.
pub fn read(map: &ConfigMap) -> Option<Vec<Group>> {
    Some(config_map_text(map, KEY)?.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

/// What the control plane keeps of each pod.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IndexedPod {
    node: String,
    /// As JSON, which takes a fraction of the memory.
    identity: String,
    addresses: Vec<IpAddr>,
}

impl IndexedPod {
    pub fn read(pod: &Pod) -> Option<Self> {
        let addresses = each(&pod.status.as_ref()?.pod_ips).filter_map(|entry| entry.ip.parse().ok());
        Some(Self {
            node: pods::node_name(pod)?.into(),
            identity: json!(PodIdentity::read(pod)?).to_string(),
            addresses: addresses.collect(),
        })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Index {
    /// The text of each node's ConfigMap.
    pub texts: BTreeMap<String, String>,
    /// The nodes whose pods have too many labels to fit. The pods with the most are left out.
    pub overfull: Vec<String>,
}

pub fn build<'a>(pods: impl Iterator<Item = &'a IndexedPod>, nodes: &Nodes) -> Index {
    let mut groups_by_node: BTreeMap<&str, BTreeMap<&str, Vec<IpAddr>>> = BTreeMap::new();
    for pod in pods {
        let Some(node) = nodes.get(&pod.node) else { continue };
        // A node writes its pods' addresses, and must not lend their labels to an address that is not its own.
        let is_the_nodes = |address: &&IpAddr| node.pod_ranges.iter().any(|range| range.contains(*address));
        for &address in pod.addresses.iter().filter(is_the_nodes) {
            groups_by_node.entry(&pod.node).or_default().entry(&pod.identity).or_default().push(address);
        }
    }
    let mut index = Index::default();
    for (node, groups) in groups_by_node {
        let mut lines: Vec<String> =
            groups.iter().map(|(identity, addresses)| format!("[{identity},{}]\n", json!(addresses))).collect();
        lines.sort_by_key(String::len);
        let mut text = String::new();
        for line in lines {
            if text.len() + line.len() > LARGEST {
                index.overfull.push(node.into());
                break;
            }
            text.push_str(&line);
        }
        index.texts.insert(node.into(), text);
    }
    index
}
