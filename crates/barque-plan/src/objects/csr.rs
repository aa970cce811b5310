//! Which of the kubelets' certificate signing requests are approved.
//!
//! Kubernetes' own approver lets a token become any node, and approves no serving certificate. A node reports its own
//! addresses, so barque checks each claim against those of all other nodes.

use std::collections::BTreeSet;

use barque_core::Invalid;
use barque_core::api::{Manifest, each};
use barque_core::pki::certs::{Asked, Usage};
use barque_core::state::ClusterState;
use barque_core::types::names::{Name, San};
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::objects::nodes::Nodes;
use crate::objects::tokens::NODE_GROUP;
use crate::render::certificates::api_names;

const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";
const NODE_PREFIX: &str = "system:node:";

/// A pending request from a node, or from a joiner with a token.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    pub pem: String,
    is_for_serving: bool,
    /// The node that asks, or `None` if a token does.
    requester: Option<String>,
    groups: Vec<String>,
    usages: BTreeSet<String>,
}

impl Request {
    /// Whether a joiner's token asks, and not a node.
    pub fn is_by_token(&self) -> bool {
        self.requester.is_none()
    }

    pub fn read(object: &CertificateSigningRequest) -> Option<Self> {
        let spec = &object.spec;
        let is_in = |group: &str| each(&spec.groups).any(|own| own == group);
        let requester =
            spec.username.as_ref()?.strip_prefix(NODE_PREFIX).filter(|_| is_in("system:nodes")).map(str::to_owned);
        let is_ours = [CLIENT_SIGNER, SERVING_SIGNER].contains(&spec.signer_name.as_str())
            && (requester.is_some() || is_in(NODE_GROUP));
        let is_undecided = object.status.iter().flat_map(|status| each(&status.conditions)).next().is_none();
        (is_ours && is_undecided).then(|| Self {
            pem: String::from_utf8_lossy(&spec.request.0).into_owned(),
            is_for_serving: spec.signer_name == SERVING_SIGNER,
            requester,
            groups: each(&spec.groups).cloned().collect(),
            usages: each(&spec.usages).cloned().collect(),
        })
    }
}

/// What a worker submits, as a joiner or to renew a certificate.
pub fn request(pem: &str, usage: Usage) -> Manifest {
    let (signer, purpose) =
        if usage == Usage::Server { (SERVING_SIGNER, "server auth") } else { (CLIENT_SIGNER, "client auth") };
    let metadata = ObjectMeta { generate_name: Some("node-csr-".into()), ..ObjectMeta::default() };
    let spec = json!({"request": BASE64.encode(pem), "signerName": signer, "usages": ["digital signature", purpose]});
    Manifest::new::<CertificateSigningRequest>(metadata, json!({"spec": spec}))
}

/// What has become of a submitted request.
pub enum Progress {
    Issued(String),
    Waiting(&'static str),
    Refused(String),
}

pub fn progress(object: &CertificateSigningRequest) -> Progress {
    let status = object.status.clone().unwrap_or_default();
    let condition =
        |kinds: &[&str]| each(&status.conditions).find(|condition| kinds.contains(&condition.type_.as_str()));
    let certificate = status.certificate.as_ref().map(|pem| String::from_utf8_lossy(&pem.0).into_owned());
    match (certificate, condition(&["Denied", "Failed"]), condition(&["Approved"])) {
        (Some(certificate), ..) => Progress::Issued(certificate),
        (_, Some(refusal), _) => Progress::Refused(refusal.message.clone().unwrap_or_default()),
        (_, _, Some(_)) => Progress::Waiting("waiting for a controller-manager to sign this node's certificate"),
        _ => Progress::Waiting("waiting for this node's certificate to be approved; see `kubectl get csr`"),
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Approve,
    Deny(String),
    /// The node has not reported these names yet.
    Wait,
}

impl Verdict {
    pub fn condition(&self) -> Option<Value> {
        let (kind, message) = match self {
            Self::Approve => ("Approved", "the name and addresses are the requester's own"),
            Self::Deny(reason) => ("Denied", reason.as_str()),
            Self::Wait => return None,
        };
        Some(json!({"type": kind, "status": "True", "reason": format!("Barque{kind}"), "message": message}))
    }
}

/// The node that a request is for.
pub fn subject(asked: &Asked) -> Option<Name> {
    let [common_name] = asked.common_names.as_slice() else { return None };
    let name = common_name.strip_prefix(NODE_PREFIX)?;
    name.parse().ok().filter(|parsed: &Name| parsed.as_str() == name && asked.groups == ["system:nodes"])
}

/// Whether the name belongs to the API, a control-plane node, a Service or a pod, so that no worker may have it.
fn is_the_clusters(name: &San, state: &ClusterState) -> bool {
    let network = &state.spec.network;
    api_names(state).iter().any(|api| api.covers(name))
        || match name {
            San::Dns(name) => {
                name.starts_with('*') || name.ends_with(".svc") || name.ends_with(&format!(".{}", network.dns_domain))
            }
            San::Ip(address) => {
                address.is_loopback()
                    || network.services.containing(*address).or(network.pods.containing(*address)).is_some()
            }
        }
}

pub fn judge(request: &Request, asked: &Asked, state: &ClusterState, nodes: &Nodes) -> Verdict {
    let deny = |reason: String| Verdict::Deny(reason);
    let Some(name) = subject(asked) else {
        return deny("the subject must be O=system:nodes and CN=system:node:NAME, with a valid name".into());
    };
    let purpose = if request.is_for_serving { "server auth" } else { "client auth" };
    let is_allowed = |usage: &String| [purpose, "digital signature", "key encipherment"].contains(&usage.as_str());
    if !request.usages.contains(purpose) || !request.usages.iter().all(is_allowed) {
        return deny(format!("the usages must be digital signature and {purpose}"));
    }
    if asked.has_other_names || asked.names.is_empty() == request.is_for_serving {
        return deny("only a serving certificate has names, and those must be DNS names and IP addresses".into());
    }
    if state.masters.iter().any(|master| master.host.name == name) {
        return deny(format!("the name {name} is taken by a control-plane node"));
    }
    match (&request.requester, request.is_for_serving) {
        (Some(requester), _) if requester != name.as_str() => {
            deny(format!("{requester} may not ask for a certificate of {name}"))
        }
        (Some(_), _) if state.removed_nodes.contains_key(&name) => deny(crate::objects::removed_nodes::REFUSAL.into()),
        (Some(_), false) => Verdict::Approve,
        (Some(_), true) => judge_names(&name, &asked.names, state, nodes),
        (None, true) => deny("a token may not ask for a serving certificate".into()),
        (None, false) if request.groups.contains(&crate::objects::tokens::rejoin_group(&name)) => Verdict::Approve,
        (None, false) if nodes.contains_key(name.as_str()) => {
            deny(format!("the name {name} is taken. If that node is gone, run `barque node remove {name}`"))
        }
        (None, false) if name.as_str().parse().is_ok_and(|name| is_the_clusters(&name, state)) => {
            deny(format!("the name {name} is one of the API's. Choose another with --node-name"))
        }
        (None, false) => match crate::objects::nodes::check_room(&state.spec, nodes.len()) {
            Ok(()) => Verdict::Approve,
            Err(Invalid(reason)) => deny(reason),
        },
    }
}

fn judge_names(owner: &Name, names: &[San], state: &ClusterState, nodes: &Nodes) -> Verdict {
    for name in names {
        if is_the_clusters(name, state) {
            return Verdict::Deny(format!("{name} belongs to the API or to the cluster's own ranges"));
        }
        if let Some(other) = nodes.values().find(|node| node.name != owner.as_str() && node.claims.contains(name)) {
            return Verdict::Deny(format!("{name} belongs to the node {}", other.name));
        }
    }
    let is_reported = nodes.get(owner.as_str()).is_some_and(|node| names.iter().all(|name| node.claims.contains(name)));
    if is_reported { Verdict::Approve } else { Verdict::Wait }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;

    /// w1 is hostile, and claims whatever it asks for.
    fn verdict(requester: Option<&str>, subject: &str, names: &[&str]) -> Verdict {
        let names: Vec<San> = names.iter().map(|name| name.parse().unwrap()).collect();
        let mut state = samples::state(1);
        state.spec.api_server.cert_sans.insert("*.api.example".parse().unwrap());
        let mut nodes =
            [samples::node("w1", "10.0.1.1", "10.244.1.0/24"), samples::node("w2", "10.0.1.2", "10.244.2.0/24")];
        nodes[0].claims.extend(names.iter().filter(|_| subject == "w1").cloned());
        let usages = ["digital signature", if names.is_empty() { "client auth" } else { "server auth" }]
            .map(String::from)
            .into();
        let request = Request {
            pem: String::new(),
            is_for_serving: !names.is_empty(),
            requester: requester.map(String::from),
            groups: Vec::new(),
            usages,
        };
        let asked = Asked {
            common_names: vec![format!("system:node:{subject}")],
            groups: vec!["system:nodes".into()],
            names,
            has_other_names: false,
        };
        judge(&request, &asked, &state, &nodes.map(|node| (node.name.clone(), node.into())).into())
    }

    #[test]
    fn a_token_gets_only_a_free_name_and_a_node_only_its_own() {
        assert_eq!([verdict(None, "w3", &[]), verdict(Some("w1"), "w1", &[])], [Verdict::Approve, Verdict::Approve]);
        for (requester, subject) in [
            (None, "w1"),
            (None, "m1"),
            (None, "W3"),
            (None, "kubernetes"),
            (None, "a.api.example"),
            (Some("w1"), "w2"),
            (Some("w1"), "w3"),
        ] {
            assert!(matches!(verdict(requester, subject, &[]), Verdict::Deny(_)), "{subject}");
        }
    }

    #[test]
    fn a_serving_certificate_holds_nobody_elses_name() {
        assert_eq!(verdict(Some("w1"), "w1", &["w1", "10.0.1.1", "203.0.113.4"]), Verdict::Approve);
        assert_eq!(verdict(Some("w3"), "w3", &["w3"]), Verdict::Wait);
        assert!(matches!(verdict(None, "w3", &["w3"]), Verdict::Deny(_)));
        for name in [
            "kubernetes",
            "10.0.0.1",
            "m1.corp.example",
            "10.96.0.1",
            "10.96.9.9",
            "127.0.0.2",
            "*.corp.example",
            "x.api.example",
            "hook.default.svc",
            "w2",
            "10.0.1.2",
        ] {
            assert!(matches!(verdict(Some("w1"), "w1", &["w1", name]), Verdict::Deny(_)), "{name}");
        }
    }
}
