//! Small clusters for the planners' tests.

use std::net::IpAddr;

use barque_core::identity::Sealed;
use barque_core::node::{Host, Id, NodeRecord, Ports, Role};
use barque_core::sources::ProgramSettings;
use barque_core::spec::ClusterSpec;
use barque_core::state::{ClusterState, Master, Phase};
use barque_core::token::{OpeningKey, SealingKey};
use barque_core::version::Version;

pub fn host(number: u8) -> Host {
    Host {
        id: Id(format!("id{number}")),
        name: format!("m{number}").parse().unwrap(),
        address: IpAddr::from([10, 0, 0, number]),
        aliases: [format!("m{number}.corp.example").parse().unwrap()].into(),
        ports: Ports::default(),
        sealing_key: SealingKey([number; 32]),
    }
}

pub fn state(masters: u8) -> ClusterState {
    let master = |number| Master { host: host(number), phase: Phase::Active, identity: Sealed(String::new()) };
    ClusterState {
        id: Id("cluster".into()),
        name: "prod".parse().unwrap(),
        epoch: 1,
        generation: 1,
        spec: ClusterSpec::new(Version::new(1, 34, 3), host(1).address),
        has_published_cluster_info: true,
        accepted: None,
        etcd_version: Version::new(3, 5, 16),
        identity_digest: "digest".into(),
        masters: (1..=masters).map(master).collect(),
        turn: None,
        changes: Default::default(),
        users: Vec::new(),
        former: Vec::new(),
        is_superseded: false,
    }
}

pub fn node(name: &str, address: &str, pods: &str) -> crate::nodes::Node {
    crate::nodes::Node::read(&serde_json::json!({
        "metadata": {"name": name, "labels": {crate::nodes::AGENT_LABEL: "true"}},
        "spec": {"podCIDRs": [pods]},
        "status": {"addresses": [{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}]},
    }))
    .unwrap()
}

pub fn record(number: u8) -> NodeRecord {
    let programs = ProgramSettings { bin_dir: None, cache_dir: "/cache".into(), sources: Default::default() };
    NodeRecord {
        host: host(number),
        role: Role::Master,
        opening_key: OpeningKey::from_bytes(&[number; 32]),
        cert_dir: None,
        programs,
        kubelet: Some(Default::default()),
    }
}
