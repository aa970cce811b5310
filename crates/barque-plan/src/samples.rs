//! Small clusters for the planners' tests.

use std::net::IpAddr;

use barque_core::identity::Sealed;
use barque_core::node::{Host, Id, Ports};
use barque_core::spec::{ClusterSpec, NetworkSpec};
use barque_core::state::{ClusterState, Master, Phase};
use barque_core::token::SealingKey;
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
        spec: ClusterSpec {
            version: Version::new(1, 34, 3),
            endpoint: None,
            network: NetworkSpec::default_for(host(1).address),
            api_server: Default::default(),
            key_algorithm: Default::default(),
        },
        accepted: None,
        etcd_version: Version::new(3, 5, 16),
        identity_digest: "digest".into(),
        masters: (1..=masters).map(master).collect(),
        turn: None,
    }
}
