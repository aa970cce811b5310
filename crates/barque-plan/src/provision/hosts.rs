//! What `apply` does on each of the hosts that a file lists.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use barque_core::node::Role;
use barque_core::spec::ClusterSpec;
use barque_core::types::names::{Endpoint, Name};
use barque_core::{Invalid, list};
use serde::{Deserialize, Serialize};

/// What a host says of itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    /// The name of its node, or the name that it would take.
    pub name: Name,
    pub node: Option<Standing>,
    /// Where its API server is, or would be.
    pub api: Endpoint,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Standing {
    pub role: Role,
    pub cluster: Name,
    /// The pins of the CAs that it trusts. Two nodes of one cluster share one, even during a rotation.
    pub pins: BTreeSet<String>,
    pub has_joined: bool,
    pub is_healthy: bool,
    /// The control-plane nodes that founded its cluster, as long as that has never served. Otherwise it is empty.
    pub unfinished_founders: BTreeSet<Name>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HostStep {
    Found,
    /// It is a member of etcd from the start, and starts together with the lead.
    CoFound,
    Join,
    /// It is already set up as a node, but is not running as it should.
    Resume,
    Keep,
    Unreachable,
}

impl HostStep {
    pub fn makes_a_node(self) -> bool {
        matches!(self, Self::Found | Self::CoFound | Self::Join)
    }
}

/// With fewer founders, the failure of one would leave etcd without a quorum. Any beyond these join afterwards.
const FOUNDERS: RangeInclusive<usize> = 3..=7;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    /// The control-plane node through which the cluster is changed.
    pub lead: usize,
    pub steps: Vec<HostStep>,
}

/// `hosts` has each host's wanted role and its answer, with the control-plane nodes first. An unreachable host has no
/// answer. `runs_etcd` is false for a cluster with an external etcd.
pub fn plan(hosts: &[(Role, Option<Seen>)], runs_etcd: bool) -> Result<Plan, Invalid> {
    let seen = || hosts.iter().filter_map(|(role, seen)| Some((*role, seen.as_ref()?)));
    let mut names = BTreeSet::new();
    if let Some((_, duplicate)) = seen().find(|(_, seen)| !names.insert(&seen.name)) {
        return Err(Invalid(format!("two hosts would be named {}. Give each a `name:` of its own", duplicate.name)));
    }
    if let Some((_, host)) = seen().find(|(role, seen)| seen.node.as_ref().is_some_and(|node| node.role != *role)) {
        return Err(Invalid(format!(
            "{} has the other role now. Leave it out and apply with --prune, then list it again",
            host.name
        )));
    }
    let master =
        |at: usize| hosts[at].1.as_ref()?.node.as_ref().filter(|node| node.role == Role::Master && node.has_joined);
    let lead = (0..hosts.len()).filter_map(|at| Some((at, master(at)?))).min_by_key(|(_, node)| !node.is_healthy);
    let members = || seen().filter_map(|(_, seen)| Some((&seen.name, seen.node.as_ref()?)));
    let in_other_clusters: Vec<&Name> = members()
        .filter(|(_, node)| lead.is_none_or(|(_, lead)| lead.pins.is_disjoint(&node.pins)))
        .map(|(name, _)| name)
        .collect();
    let is_master_unreachable = hosts.iter().any(|(role, seen)| *role == Role::Master && seen.is_none());
    if lead.is_none() && is_master_unreachable {
        return Err(Invalid(
            "not every listed control-plane node can be logged in to, and barque founds a cluster only once each has \
             shown that it has none"
                .into(),
        ));
    }
    if !in_other_clusters.is_empty() {
        return Err(Invalid(format!(
            "{} belong to a cluster that the listed control-plane nodes do not run. List one of its control-plane \
             nodes, or run `barque reset` there",
            list(in_other_clusters)
        )));
    }
    let founders = match lead {
        Some((_, lead)) => unfinished_founders(lead, hosts),
        None => new_founders(hosts, runs_etcd),
    };
    let lead = lead.map_or(0, |(at, _)| at);
    let step = |(at, (role, seen)): (usize, &(Role, Option<Seen>))| {
        let Some(seen) = seen else { return HostStep::Unreachable };
        let is_founder = *role == Role::Master && founders.contains(&seen.name);
        match &seen.node {
            _ if is_founder && at == lead => HostStep::Found,
            _ if is_founder => HostStep::CoFound,
            None => HostStep::Join,
            Some(node) if !node.has_joined => HostStep::Join,
            Some(node) if node.is_healthy => HostStep::Keep,
            Some(_) => HostStep::Resume,
        }
    };
    Ok(Plan { lead, steps: hosts.iter().enumerate().map(step).collect() })
}

fn masters(hosts: &[(Role, Option<Seen>)]) -> impl Iterator<Item = &Seen> {
    hosts.iter().filter(|(role, _)| *role == Role::Master).filter_map(|(_, seen)| seen.as_ref())
}

/// Starting together spares the five seconds that etcd demands between two joins, and overlaps the API servers' starts.
fn new_founders(hosts: &[(Role, Option<Seen>)], runs_etcd: bool) -> BTreeSet<Name> {
    let together = runs_etcd && masters(hosts).count() >= *FOUNDERS.start();
    masters(hosts).take(if together { *FOUNDERS.end() } else { 1 }).map(|seen| seen.name.clone()).collect()
}

/// The founders of a cluster that has never served, which is founded again with the file's current settings. The lead
/// may only have been cut off, so any other node that knows better overrules it.
fn unfinished_founders(lead: &Standing, hosts: &[(Role, Option<Seen>)]) -> BTreeSet<Name> {
    let mut nodes = hosts.iter().filter_map(|(_, seen)| seen.as_ref()?.node.as_ref());
    let has_served = nodes.any(|node| node.unfinished_founders.is_empty());
    if has_served { BTreeSet::new() } else { lead.unfinished_founders.clone() }
}

/// Checks that these hosts fit the cluster's address ranges. `nodes` also counts hosts whose address is not known.
pub fn check_ranges(
    spec: &ClusterSpec,
    addresses: impl IntoIterator<Item = IpAddr>,
    nodes: usize,
) -> Result<(), Invalid> {
    let admitted = addresses.into_iter().try_for_each(|address| spec.network.admit(address));
    admitted.map_err(|reason| Invalid(format!("{reason}. A new cluster can take other ranges, under spec.network")))?;
    match crate::objects::nodes::capacity(spec) {
        Some(room) if nodes > room => Err(Invalid(format!(
            "the pod range {} has room for {room} of the {nodes} hosts, since each takes a block of its own. A new \
             cluster can take a wider one, such as 10.244.0.0/16, under spec.network.pods",
            spec.network.pods
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use Role::{Master, Worker};

    use super::*;

    fn host(name: &str, role: Role, pin: Option<&str>) -> (Role, Option<Seen>) {
        let node = pin.map(|pin| Standing {
            role,
            cluster: "prod".parse().unwrap(),
            pins: [pin.into()].into(),
            has_joined: true,
            is_healthy: true,
            unfinished_founders: BTreeSet::new(),
        });
        (role, Some(Seen { name: name.parse().unwrap(), node, api: name.parse().unwrap() }))
    }

    #[test]
    fn a_cluster_is_founded_only_when_every_master_is_known_to_have_none() {
        let steps = |hosts: &[_]| plan(hosts, true).map(|plan| (plan.lead, plan.steps));
        assert_eq!(
            steps(&[host("a", Master, None), host("b", Master, None), (Worker, None)]),
            Ok((0, vec![HostStep::Found, HostStep::Join, HostStep::Unreachable]))
        );
        assert_eq!(
            steps(&[host("a", Master, None), host("b", Master, Some("x"))]),
            Ok((1, vec![HostStep::Join, HostStep::Keep]))
        );
        for hosts in [
            [host("a", Master, None), (Master, None)],
            [host("a", Master, None), host("w", Worker, Some("x"))],
            [host("a", Master, Some("x")), host("b", Master, Some("y"))],
            [host("a", Master, None), host("a", Worker, None)],
        ] {
            assert!(plan(&hosts, true).is_err(), "{hosts:?}");
        }
    }

    #[test]
    fn three_or_more_control_plane_nodes_found_their_etcd_together() {
        let hosts = ["a", "b", "c"].map(|name| host(name, Master, None));
        assert_eq!(plan(&hosts, true).unwrap().steps, [HostStep::Found, HostStep::CoFound, HostStep::CoFound]);
        assert_eq!(plan(&hosts, false).unwrap().steps, [HostStep::Found, HostStep::Join, HostStep::Join]);
    }

    #[test]
    fn a_cluster_is_founded_again_unless_a_node_says_that_it_has_served() {
        use HostStep::{CoFound, Found, Join, Keep, Resume, Unreachable};

        let unfinished = |name: &str| {
            let (role, mut seen) = host(name, Master, Some("x"));
            let node = seen.as_mut().unwrap().node.as_mut().unwrap();
            node.is_healthy = false;
            node.unfinished_founders = ["a", "b", "c"].map(|name| name.parse().unwrap()).into();
            (role, seen)
        };
        let steps = |third| plan(&[unfinished("a"), unfinished("b"), third], true).unwrap().steps;
        assert_eq!(steps(unfinished("c")), [Found, CoFound, CoFound]);
        assert_eq!(steps(host("c", Master, None)), [Found, CoFound, CoFound]);
        assert_eq!(steps(host("d", Master, None)), [Found, CoFound, Join]);
        assert_eq!(steps((Master, None)), [Found, CoFound, Unreachable]);
        assert_eq!(steps(host("c", Master, Some("x"))), [Resume, Resume, Keep]);
    }

    #[test]
    fn hosts_must_lie_outside_the_ranges_and_fit_into_the_pod_range() {
        let mut spec = crate::samples::state(1).spec;
        let check = |spec: &ClusterSpec, address: &str, nodes| check_ranges(spec, [address.parse().unwrap()], nodes);
        assert_eq!(check(&spec, "10.0.0.1", 256), Ok(()));
        assert!(check(&spec, "10.244.3.1", 1).unwrap_err().0.contains("pod range"));
        assert!(check(&spec, "10.100.0.1", 1).unwrap_err().0.contains("service range"));
        spec.network.pods = "10.244.0.0/24".parse().unwrap();
        assert!(check(&spec, "10.0.0.1", 2).unwrap_err().0.contains("room for 1 of the 2 hosts"));
        assert!(crate::objects::nodes::check_room(&spec, 1).unwrap_err().0.contains("used up"));
    }
}
