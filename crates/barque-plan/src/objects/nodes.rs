//! Node objects, cut down to what barque decides on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use barque_core::Invalid;
use barque_core::api::{Collection, Object, ObjectRef, each};
use barque_core::node::Taint;
use barque_core::spec::node_groups::label_key;
use barque_core::spec::{ClusterSpec, Cni};
use barque_core::state::report::AgentInfo;
use barque_core::state::rollout::Progress;
use barque_core::types::names::{Name, San};
use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use serde::Serialize;
use serde_json::{Value, json};

/// The label on every node that has barque's agent.
pub const AGENT_LABEL: &str = "barque.dev/agent";
/// A worker reports its problems here, because its own Node is the only object that it may write.
pub const REPORT_ANNOTATION: &str = "barque.dev/problems";
/// A worker's progress in the current rollout.
pub const PROGRESS_ANNOTATION: &str = "barque.dev/progress";
/// What a worker's agent says of itself.
pub const AGENT_ANNOTATION: &str = "barque.dev/agent-info";
/// Set where barque cordoned the node, so that an operator's own cordon is never lifted.
pub const CORDON_ANNOTATION: &str = "barque.dev/cordoned-for";
/// A worker asks here whether the control plane reaches it at another address, and a control-plane node answers.
pub const ADDRESS_CHECK_ANNOTATION: &str = "barque.dev/address-check";
pub const MASTER_ROLE: &str = "node-role.kubernetes.io/control-plane";
/// Records whether a control-plane node was the only node when barque last set its taint.
const TAINT_SET_FOR_ANNOTATION: &str = "barque.dev/company";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AddressCheck {
    pub address: IpAddr,
    /// `None` until a control-plane node has dialled the kubelet's port there.
    pub is_reached: Option<bool>,
}

impl AddressCheck {
    pub fn patch(check: Option<Self>) -> Value {
        json!({"metadata": {"annotations": {ADDRESS_CHECK_ANNOTATION: check.map(|check| json!(check).to_string())}}})
    }
}

/// What barque keeps of a Node. Heartbeat times are left out, so that it changes only when something has happened.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeSummary {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// Every name and address that it claims.
    #[serde(skip)]
    pub claims: BTreeSet<San>,
    #[serde(skip)]
    pub pod_ranges: Vec<IpNet>,
    pub version: String,
    #[serde(skip)]
    pub kubelet_port: u16,
    pub is_master: bool,
    pub has_agent: bool,
    pub is_ready: bool,
    /// What the Ready condition says.
    pub condition: String,
    pub is_cordoned: bool,
    pub problems: Vec<String>,
    #[serde(skip)]
    pub progress: Option<Progress>,
    #[serde(skip)]
    pub agent: AgentInfo,
    /// Its kubelet has stopped reporting, as opposed to reporting that it is not ready.
    #[serde(skip)]
    pub is_silent: bool,
    #[serde(skip)]
    pub is_in_maintenance: bool,
    #[serde(skip)]
    pub created: Option<Timestamp>,
    #[serde(skip)]
    pub address_check: Option<AddressCheck>,
    /// Only those that a node group could set, which saves memory in a large cluster.
    #[serde(skip)]
    pub labels: BTreeMap<String, String>,
    #[serde(skip)]
    pub taints: Vec<Taint>,
    #[serde(skip)]
    taint_set_for: Option<String>,
}

/// The Nodes by name. Controllers copy this for each pass, so the copies share the summaries.
pub type Nodes = BTreeMap<String, Arc<NodeSummary>>;

/// A Node as an entry of [`Nodes`].
pub fn shared_summary(node: &Node) -> Option<Arc<NodeSummary>> {
    NodeSummary::read(node).map(Arc::new)
}

pub fn all() -> Collection<Node> {
    Collection::all()
}

pub fn named(name: &Name) -> ObjectRef<Node> {
    ObjectRef::named(name)
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl NodeSummary {
    pub fn read(node: &Node) -> Option<Self> {
        let name = node.metadata.name.as_ref()?;
        let spec = node.spec.as_ref();
        let status = node.status.as_ref();
        let ready =
            status.into_iter().flat_map(|status| each(&status.conditions)).find(|condition| condition.type_ == "Ready");
        let addresses = || status.into_iter().flat_map(|status| each(&status.addresses));
        let kubelet_port =
            status.and_then(|status| status.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref()?.port.try_into().ok());
        // A node writes these texts itself and they reach an operator's terminal, so control characters are removed.
        let text = |written: Option<&str>| {
            written.unwrap_or_default().replace(|character: char| character.is_control() && character != '\n', " ")
        };
        let labels = node.metadata.labels.iter().flatten();
        let taint = |own: &k8s_openapi::api::core::v1::Taint| Taint {
            key: own.key.clone(),
            value: own.value.clone().unwrap_or_default(),
            effect: own.effect.clone(),
        };
        Some(Self {
            name: name.clone(),
            addresses: addresses()
                .filter(|entry| entry.type_ == "InternalIP")
                .filter_map(|entry| entry.address.parse().ok())
                .collect(),
            claims: addresses().filter_map(|entry| entry.address.parse().ok()).chain(name.parse()).collect(),
            pod_ranges: spec
                .into_iter()
                .flat_map(|spec| each(&spec.pod_cidrs))
                .filter_map(|range| range.parse().ok())
                .collect(),
            version: text(status.and_then(|status| Some(status.node_info.as_ref()?.kubelet_version.as_str()))),
            kubelet_port: kubelet_port.unwrap_or(0),
            is_master: node.label(MASTER_ROLE).is_some(),
            has_agent: node.label(AGENT_LABEL).is_some(),
            is_ready: ready.is_some_and(|ready| ready.status == "True"),
            is_silent: ready.is_some_and(|ready| ready.status == "Unknown"),
            condition: text(ready.and_then(|ready| ready.message.as_deref())),
            is_cordoned: spec.is_some_and(|spec| spec.unschedulable == Some(true)),
            is_in_maintenance: node.annotation(CORDON_ANNOTATION) == Some("maintenance"),
            problems: text(node.annotation(REPORT_ANNOTATION)).lines().take(10).map(str::to_owned).collect(),
            progress: serde_json::from_str(&text(node.annotation(PROGRESS_ANNOTATION))).ok().map(printable),
            agent: serde_json::from_str(&text(node.annotation(AGENT_ANNOTATION))).unwrap_or_default(),
            address_check: serde_json::from_str(&text(node.annotation(ADDRESS_CHECK_ANNOTATION))).ok(),
            created: node.metadata.creation_timestamp.as_ref().map(|time| time.0),
            labels: labels
                .filter(|(key, _)| label_key(key).is_ok())
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            taints: spec.into_iter().flat_map(|spec| each(&spec.taints)).map(taint).collect(),
            taint_set_for: node.annotation(TAINT_SET_FOR_ANNOTATION).map(str::to_owned),
        })
    }

    pub fn needs_marking(&self, is_alone: bool) -> bool {
        !self.is_master || self.taint_set_for.as_deref() != Some(taint_set_for(is_alone))
    }
}

fn printable(progress: Progress) -> Progress {
    let clean = |text: String| text.replace(char::is_control, " ").chars().take(600).collect();
    Progress { pending: progress.pending.map(clean), failure: progress.failure.map(clean), ..progress }
}

/// The stored value of [`TAINT_SET_FOR_ANNOTATION`].
fn taint_set_for(is_alone: bool) -> &'static str {
    if is_alone { "alone" } else { "company" }
}

pub fn master_taint() -> Value {
    json!({"key": MASTER_ROLE, "effect": "NoSchedule"})
}

/// The patch that labels a control-plane node. It runs pods while it is the only node, and is tainted when a second
/// arrives. The taint is set only at that moment, so an operator can remove it for good.
pub fn master_marks(node: &Node, is_alone: bool, has_own_taints: bool) -> Value {
    let exclusion = if is_alone { Value::Null } else { "".into() };
    let mut patch = json!({"metadata": {
        "labels": {MASTER_ROLE: "", "node.kubernetes.io/exclude-from-external-load-balancers": exclusion},
        "annotations": {TAINT_SET_FOR_ANNOTATION: taint_set_for(is_alone)},
    }});
    if !has_own_taints && node.annotation(TAINT_SET_FOR_ANNOTATION) != Some(taint_set_for(is_alone)) {
        let others = node
            .spec
            .iter()
            .flat_map(|spec| each(&spec.taints))
            .filter(|taint| taint.key != MASTER_ROLE)
            .map(|taint| json!(taint));
        patch["spec"]["taints"] = others.chain((!is_alone).then(master_taint)).collect();
    }
    patch
}

/// How many nodes the pod range has room for. `None` if another network hands out the addresses.
pub fn capacity(spec: &ClusterSpec) -> Option<usize> {
    let room = |range: IpNet| {
        let (family, usual) = if range.addr().is_ipv4() { ("ipv4", 24) } else { ("ipv6", 64) };
        let is_mask = |name: &str| name == "node-cidr-mask-size" || name == format!("node-cidr-mask-size-{family}");
        let chosen = spec.controller_manager.extra_args.0.iter().rfind(|arg| is_mask(&arg.name));
        let per_node: u8 = chosen.and_then(|arg| arg.value.parse().ok()).unwrap_or(usual);
        per_node.checked_sub(range.prefix_len()).map_or(0, |bits| 1 << bits.min(30))
    };
    spec.network.pods.iter().map(room).min().filter(|_| spec.network.cni == Cni::Builtin)
}

/// Whether one more node would get addresses for its pods.
pub fn check_room(spec: &ClusterSpec, nodes: usize) -> Result<(), Invalid> {
    match capacity(spec) {
        Some(room) if nodes >= room => Err(Invalid(format!(
            "the pod range {} is used up: it has room for {room} of the cluster's nodes, and cannot grow. Remove a \
             node first, or make a cluster with a wider range",
            spec.network.pods
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_master_is_tainted_when_a_second_node_arrives_and_not_again() {
        let foreign = json!({"key": "theirs", "effect": "NoExecute"});
        let mut node = json!({"metadata": {"name": "m1"}, "spec": {"taints": [foreign, master_taint()]}});
        let mark = |node: &mut Value, is_alone| {
            let typed = crate::samples::object(node.clone());
            if NodeSummary::read(&typed).unwrap().needs_marking(is_alone) {
                let patch = master_marks(&typed, is_alone, false);
                barque_core::merge(node, &patch);
                // To a merge patch, null means to delete.
                node["metadata"]["labels"].as_object_mut().unwrap().retain(|_, label| !label.is_null());
            }
            node["spec"]["taints"].clone()
        };
        assert_eq!(mark(&mut node, true), json!([foreign]));
        assert_eq!(mark(&mut node, false), json!([foreign, master_taint()]));
        node["spec"]["taints"] = json!([]);
        assert_eq!(mark(&mut node, false), json!([]));
    }
}
