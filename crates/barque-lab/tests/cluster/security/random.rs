//! Seeded random policies, on which the compiler and the kernel must agree with the judge.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use barque_lab::{Transport, scenario};
use barque_plan::network_policy::{
    Attachment, Direction, Inputs, OwnPod, Policy, Ports, Protocol, Rules, compile, namespace_labels, pod_index,
};
use barque_plan::objects::nodes::NodeSummary;
use fastrand::Rng;
use serde_json::{Value, from_value, json};

use super::grid::{self, Grid, Id, NAMES, NAMESPACES, Via};
use super::judge::{End, Verdict, judge};

const SETS: u64 = 200;

const NODES: [&str; 2] = ["m1", "w1"];
const PROTOCOLS: [(Protocol, &str); 3] = [(Protocol::Tcp, "TCP"), (Protocol::Udp, "UDP"), (Protocol::Sctp, "SCTP")];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn several(rng: &mut Rng, most: usize, one: impl Fn(&mut Rng) -> Value) -> Vec<Value> {
    (0..rng.usize(..=most)).map(|_| one(rng)).collect()
}

fn selector(rng: &mut Rng, key: &str, values: &[&str]) -> Value {
    let operator = pick(rng, &["In", "NotIn"]);
    match rng.u8(..6) {
        0 | 1 => json!({}),
        2 | 3 => json!({"matchLabels": {key: pick(rng, values)}}),
        4 => json!({"matchExpressions": [{"key": key, "operator": operator, "values": &values[rng.usize(1..3)..]}]}),
        _ => {
            let key = pick(rng, &[key, "absent"]);
            json!({"matchExpressions": [{"key": key, "operator": pick(rng, &["Exists", "DoesNotExist"])}]})
        }
    }
}

/// The judge takes every `ipBlock` to lie outside the cluster, so these do.
fn peer(rng: &mut Rng) -> Value {
    let pods = selector(rng, "pod", &NAMES);
    let namespaces = selector(rng, "ns", &NAMESPACES);
    match rng.u8(..5) {
        0 => json!({"podSelector": pods}),
        1 => json!({"namespaceSelector": namespaces}),
        // The judge wrongly confines a pod selector's Exists and DoesNotExist to the policy's own namespace.
        2 if pods.to_string().contains("Exist") => json!({"podSelector": pods}),
        2 => json!({"namespaceSelector": namespaces, "podSelector": pods}),
        3 => json!({"ipBlock": {"cidr": pick(rng, &["192.0.2.0/24", "192.0.2.64/26"])}}),
        _ => json!({"ipBlock": {"cidr": "192.0.2.0/24", "except": [pick(rng, &["192.0.2.0/25", "192.0.2.64/27"])]}}),
    }
}

fn port(rng: &mut Rng) -> Value {
    let protocol = pick(rng, &["TCP", "TCP", "UDP", "SCTP"]);
    let number = rng.u16(79..=81);
    match rng.u8(..5) {
        0 => json!({"protocol": protocol}),
        1 => json!({"protocol": protocol, "port": number, "endPort": number + 1}),
        2 => json!({"protocol": protocol, "port": pick(rng, &["web", "dgram"])}),
        _ => json!({"protocol": protocol, "port": number}),
    }
}

fn policy_set(seed: u64) -> Vec<Value> {
    let rng = &mut Rng::with_seed(seed);
    let policy = |number: usize| {
        let types = pick(rng, &[&["Ingress"][..], &["Egress"], &["Ingress", "Egress"]]);
        let mut spec = json!({"podSelector": selector(rng, "pod", &NAMES), "policyTypes": types});
        for (kind, field, peers) in [("Ingress", "ingress", "from"), ("Egress", "egress", "to")] {
            if types.contains(&kind) {
                let rule = |rng: &mut Rng| json!({peers: several(rng, 2, peer), "ports": several(rng, 2, port)});
                spec[field] = several(rng, 3, rule).into();
            }
        }
        let mut policy = grid::policy(pick(rng, &NAMESPACES), spec);
        policy["metadata"]["name"] = format!("seed-{seed}-{number}").into();
        policy
    };
    (0..=seed as usize % 6).map(policy).collect()
}

fn address(end: End) -> IpAddr {
    match end {
        End::Outside(address) => address.into(),
        End::Pod(id) => {
            let node = NODES.iter().position(|&node| node == grid::node_of(id)).unwrap();
            [10, 244, node as u8, 10 + grid::ids().position(|other| other == id).unwrap() as u8].into()
        }
    }
}

/// Each node's rules, made from the same objects and by the same steps as in a cluster.
fn compile_for_nodes(policies: &[Value]) -> Vec<Rules> {
    let pod = |id: Id| {
        let mut pod = grid::pod_object(id);
        pod["status"] = json!({"podIPs": [{"ip": address(End::Pod(id))}]});
        from_value(pod).unwrap()
    };
    let node = |(number, name): (usize, &str)| {
        let object = json!({"metadata": {"name": name}, "spec": {"podCIDRs": [format!("10.244.{number}.0/24")]}});
        (name.to_owned(), NodeSummary::read(&from_value(object).unwrap()).unwrap().into())
    };
    let indexed: Vec<_> = grid::ids().map(|id| pod_index::IndexedPod::read(&pod(id)).unwrap()).collect();
    let index = pod_index::build(indexed.iter(), &NODES.into_iter().enumerate().map(node).collect());
    let published = |(node, text): (&String, &String)| {
        (node.clone(), pod_index::read(&from_value(pod_index::manifest(node, text).to_json()).unwrap()).unwrap())
    };
    let labels =
        |name: &str| (name.to_owned(), namespace_labels(&from_value(grid::namespace_object(name)).unwrap()).unwrap());
    let policy =
        |object: &Value| (object["metadata"].to_string(), Policy::read(&from_value(object.clone()).unwrap()).unwrap());
    let of_node = |node: &str| {
        let own: Vec<Id> = grid::ids().filter(|&id| grid::node_of(id) == node).collect();
        let attachment = |&id @ (namespace, name): &Id| Attachment {
            namespace: namespace.into(),
            name: name.into(),
            uid: Some(format!("{namespace}-{name}")),
            interface: format!("veth{namespace}{name}"),
            addresses: vec![address(End::Pod(id))],
        };
        compile(&Inputs {
            node,
            policies: &policies.iter().map(policy).collect(),
            namespaces: &BTreeMap::from(NAMESPACES.map(labels)),
            own_pods: &own.iter().map(|&id| (format!("{}/{}", id.0, id.1), OwnPod::read(&pod(id)).unwrap())).collect(),
            attachments: &own.iter().map(attachment).collect::<Vec<_>>(),
            pod_index: &index.texts.iter().map(published).collect(),
        })
    };
    NODES.map(of_node).into()
}

/// Whether one node lets a new connection through.
fn lets_through(rules: &Rules, from: IpAddr, to: IpAddr, protocol: Protocol, port: u16) -> bool {
    [(Direction::Egress, from, to), (Direction::Ingress, to, from)].into_iter().all(|(direction, own, peer)| {
        let Some(policies) = rules.pods.get(&own).and_then(|pod| pod.selected_by.get(&direction)) else { return true };
        policies.iter().flat_map(|&policy| &rules.policies[policy].1).any(|allowance| {
            let has_port = match &allowance.ports {
                Ports::Any => true,
                Ports::All(own) => *own == protocol,
                Ports::Numbers(own, numbers) => *own == protocol && numbers.contains(&port),
                Ports::Named(own, destinations) => *own == protocol && destinations.contains(&(to, port)),
            };
            has_port && allowance.peers.is_none_or(|set| rules.peer_sets[set].iter().any(|range| range.contains(&peer)))
        })
    })
}

fn disagreement(nodes: &[Rules], verdict: &Verdict) -> Option<String> {
    let outside = [[192, 0, 2, 1], [192, 0, 2, 70], [192, 0, 2, 100], [192, 0, 2, 200], [198, 51, 100, 1]];
    let ends: Vec<End> = grid::ids().map(End::Pod).chain(outside.map(Ipv4Addr::from).map(End::Outside)).collect();
    for &from in &ends {
        for &to in ends.iter().filter(|&&to| to != from && !matches!((from, to), (End::Outside(_), End::Outside(_)))) {
            for (protocol, name) in PROTOCOLS {
                for port in 79..=83 {
                    let ours =
                        nodes.iter().all(|rules| lets_through(rules, address(from), address(to), protocol, port));
                    if ours != verdict.allows(from, to, name, port) {
                        return Some(format!("{from:?} to {to:?} on {name} {port}: barque says {ours}"));
                    }
                }
            }
        }
    }
    None
}

/// A fault that a compiler could have, and its effect on the output.
type Fault = (&'static str, fn(&mut Rules));

const PLANTED_FAULTS: [Fault; 3] = [
    ("only the first policy counts", |rules| {
        for policies in rules.pods.values_mut().flat_map(|pod| pod.selected_by.values_mut()) {
            policies.truncate(1);
        }
    }),
    ("endPort is ignored", |rules| {
        for allowance in rules.policies.iter_mut().flat_map(|policy| &mut policy.1) {
            if let Ports::Numbers(_, numbers) = &mut allowance.ports {
                *numbers = *numbers.start()..=*numbers.start();
            }
        }
    }),
    ("except is ignored", |rules| {
        for range in rules.peer_sets.iter_mut().flatten().filter(|range| range.to_string() == "192.0.2.128/25") {
            *range = range.supernet().unwrap();
        }
    }),
];

#[test]
fn compiled_policies_agree_with_an_independent_judge() {
    let sets: Vec<Vec<Value>> = (0..SETS).map(policy_set).collect();
    let verdicts = judge(&sets);
    let compiled: Vec<Vec<Rules>> = sets.iter().map(|policies| compile_for_nodes(policies)).collect();
    for ((nodes, verdict), policies) in compiled.iter().zip(&verdicts).zip(&sets) {
        assert_eq!(disagreement(nodes, verdict), None, "{}", json!(policies));
    }
    for (name, plant) in PLANTED_FAULTS {
        let is_caught = |(nodes, verdict): (&Vec<Rules>, &Verdict)| {
            let mut faulty = nodes.clone();
            faulty.iter_mut().for_each(plant);
            faulty != *nodes && disagreement(&faulty, verdict).is_some()
        };
        assert!(compiled.iter().zip(&verdicts).any(is_caught), "this fault was missed: {name}");
    }
}

pub fn agree_with_the_judge_on_the_wire(grid: &Grid) {
    let count = if barque_lab::is_long_suite() { 20 } else { 4 };
    scenario(&format!("{count} random sets of policies"), || {
        let sets: Vec<Vec<Value>> = (0..count).map(policy_set).collect();
        for (policies, verdict) in sets.iter().zip(judge(&sets)) {
            eprintln!("  {}", policies[0]["metadata"]["name"]);
            grid.set_policies(policies);
            grid.expect(Via::PodAddresses, |flow| {
                let protocol = if flow.transport == Transport::Tcp { "TCP" } else { "UDP" };
                verdict.allows(End::Pod(flow.from), End::Pod(flow.to), protocol, flow.port)
            });
        }
    });
}
