//! The cluster tests compare the compiler with an independent judge, and with real connections.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::pod_index::IndexedPod;
use super::*;
use crate::samples;

fn policy(spec: Value) -> Policy {
    Policy::read(&samples::object(json!({"metadata": {"namespace": "shop", "name": "p"}, "spec": spec}))).unwrap()
}

fn pod(namespace: &str, uid: &str, labels: Value, address: &str) -> Pod {
    let container = json!({"name": "main", "env": [{"name": "PASSWORD", "value": "hunter2"}]});
    samples::object(json!({
        "metadata": {"namespace": namespace, "name": "db", "uid": uid, "labels": labels},
        "spec": {"nodeName": "w1", "containers": [container]},
        "status": {"podIPs": [{"ip": address}]},
    }))
}

/// The rules of a node on whose bridge is the pod `namespace/db`, with the uid `new`.
fn rules(policy: Policy, namespace: &str, known: Option<&Pod>) -> Rules {
    let attachment = Attachment {
        namespace: namespace.into(),
        name: "db".into(),
        uid: Some("new".into()),
        interface: "veth1".into(),
        addresses: vec!["10.244.1.5".parse().unwrap()],
    };
    compile(&Inputs {
        node: "w1",
        policies: &[("shop/p".into(), policy)].into(),
        namespaces: &BTreeMap::new(),
        own_pods: &known.map(|pod| (format!("{namespace}/db"), OwnPod::read(pod).unwrap())).into_iter().collect(),
        attachments: &[attachment],
        pod_index: &BTreeMap::new(),
    })
}

#[test]
fn a_pod_whose_labels_are_not_known_has_no_network_if_a_policy_could_select_it() {
    let deny = || policy(json!({"podSelector": {"matchLabels": {"app": "db"}}, "policyTypes": ["Ingress"]}));
    let isolations = |rules: Rules| rules.pods.values().map(|pod| pod.selected_by.len()).collect::<Vec<_>>();
    assert!(isolations(rules(deny(), "shop", None)).is_empty());
    assert!(isolations(rules(deny(), "shop", Some(&pod("shop", "old", json!({}), "")))).is_empty());
    assert_eq!(isolations(rules(deny(), "shop", Some(&pod("shop", "new", json!({"app": "db"}), "")))), [1]);
    assert_eq!(isolations(rules(deny(), "elsewhere", None)), [0]);
}

fn allowed_by(block: Value) -> Vec<ipnet::IpNet> {
    let policy = policy(json!({"policyTypes": ["Ingress"], "ingress": [{"from": [{"ipBlock": block}]}]}));
    rules(policy, "shop", Some(&pod("shop", "new", json!({}), ""))).peer_sets.remove(0)
}

#[test]
fn an_ambiguous_exception_closes_its_block() {
    assert_eq!(allowed_by(json!({"cidr": "10.0.0.0/8", "except": ["010.1.0.0/16"]})), []);
}

proptest! {
    #[test]
    fn a_block_allows_exactly_what_no_exception_covers(
        block in (any::<u8>(), 24..=32u8),
        exceptions in prop::collection::vec((any::<u8>(), 24..=32u8), 0..4),
    ) {
        let text = |&(last, length): &(u8, u8)| format!("192.0.2.{last}/{length}");
        let except: Vec<String> = exceptions.iter().map(text).collect();
        let allowed = allowed_by(json!({"cidr": text(&block), "except": except}));
        for last in 0..=255u8 {
            let covers = |&(base, length): &(u8, u8)| u32::from(base ^ last) >> (32 - length) == 0;
            let ranges = allowed.iter().filter(|range| range.contains(&IpAddr::from([192, 0, 2, last]))).count();
            prop_assert_eq!(ranges, usize::from(covers(&block) && !exceptions.iter().any(covers)));
        }
    }
}

fn index(pods: &[Pod]) -> pod_index::Index {
    let pods: Vec<IndexedPod> = pods.iter().filter_map(IndexedPod::read).collect();
    pod_index::build(pods.iter(), &[("w1".into(), samples::node("w1", "10.0.0.11", "10.244.1.0/24").into())].into())
}

#[test]
fn the_index_has_no_spec_and_no_address_outside_the_nodes_range() {
    let pods = ["10.244.1.5", "10.244.2.5"].map(|address| pod("shop", "u", json!({"app": "db"}), address));
    let line = r#"[{"labels":{"app":"db"},"namespace":"shop","ports":[]},["10.244.1.5"]]"#;
    let published: Value = serde_json::from_str(&index(&pods).texts["w1"]).unwrap();
    assert_eq!(published, serde_json::from_str::<Value>(line).unwrap());
}

#[test]
fn one_pods_enormous_labels_do_not_keep_its_neighbours_out_of_the_index() {
    let many: BTreeMap<String, String> = (0..20_000).map(|number| (format!("k{number}"), "v".repeat(60))).collect();
    let built = index(&[pod("a", "u", json!(many), "10.244.1.4"), pod("shop", "u", json!({}), "10.244.1.5")]);
    assert_eq!(built.overfull, ["w1"]);
    assert!(built.texts["w1"].contains("10.244.1.5") && built.texts["w1"].len() < 100);
}

#[test]
fn an_attachment_is_read_only_from_a_whole_file_about_our_bridge() {
    let file = |bridge: &str, interface: &str| {
        let interfaces = json!([{"name": bridge}, {"name": interface}, {"name": "eth0", "sandbox": "/run/netns/a"}]);
        let arguments = json!([["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", "db"], ["K8S_POD_UID", "u"]]);
        let result = json!({"interfaces": interfaces, "ips": [{"address": "10.244.1.5/24"}]});
        json!({"cniArgs": arguments, "result": result}).to_string().into_bytes()
    };
    assert_eq!(Attachment::read(&file("barque0", "veth1")).unwrap().interface, "veth1");
    for other in [file("cni0", "veth1"), file("barque0", "a\" accept"), file("barque0", "veth1")[..40].to_vec()] {
        assert_eq!(Attachment::read(&other), None);
    }
}

#[test]
fn an_enforcer_is_known_by_its_image() {
    let is_known = |image: &str, args: &[&str]| {
        let template = json!({"spec": {"containers": [{"name": "main", "image": image, "args": args}]}});
        let daemon_set = json!({"metadata": {}, "spec": {"template": template}, "status": {"numberReady": 1}});
        enforcers::read(&samples::object(daemon_set)).is_some()
    };
    assert!(is_known("mirror.example/calico/node:v3", &[]) && is_known("cloudnativelabs/kube-router", &[]));
    assert!(!is_known("flannel/flannel:v0", &[]) && !is_known("kube-router", &["--run-firewall=false"]));
}
