//! Conclusions from each control-plane node's attempts to reach the others' ports.

use std::collections::BTreeSet;

use barque_core::component::Component;
use barque_core::list;
use barque_core::node::Host;
use barque_core::state::report::{ClusterStatus, MasterStatus};
use barque_core::state::{Phase, Snapshot};
use barque_core::types::names::Name;

use crate::etcd::membership::quorum;

/// [`can_lose`] tries every subset of the control-plane nodes, which would take too long for more than this.
const MOST_MASTERS: usize = 11;

/// A pair of these control-plane nodes in which the first cannot reach the second, although that is serving.
pub fn first_cut<'a>(snapshot: &'a Snapshot, masters: impl Iterator<Item = &'a Host>) -> Option<(&'a Name, &'a Name)> {
    let masters: Vec<&Host> = masters.collect();
    masters.iter().find_map(|from| {
        let links = &snapshot.reports.get(&from.id)?.links;
        let is_cut = |to: &&&Host| {
            let serves = snapshot.reports.get(&to.id).is_some_and(|report| report.serves());
            serves && links.get(&to.name).is_some_and(|ports| !ports.is_empty())
        };
        Some((&from.name, &masters.iter().find(is_cut)?.name))
    })
}

/// The ports of `to` that `from` cannot reach. `None` if that is not known.
fn closed_ports<'a>(from: &'a MasterStatus, to: &MasterStatus) -> Option<&'a BTreeSet<u16>> {
    from.report.as_ref()?.links.get(&to.name)
}

/// Says which other nodes cannot reach this one, on ports where it is listening.
pub fn fault(master: &MasterStatus, cluster: &ClusterStatus) -> Option<String> {
    let report = master.report.as_ref()?;
    let listens =
        |port: &&u16| report.is_ready(if **port == master.api.port { Component::API_SERVER } else { Component::ETCD });
    let mut blocked = Vec::new();
    let mut ports: BTreeSet<&u16> = BTreeSet::new();
    for other in &cluster.masters {
        let closed: Vec<&u16> = closed_ports(other, master).into_iter().flatten().filter(listens).collect();
        if !closed.is_empty() {
            blocked.push(&other.name);
        }
        ports.extend(closed);
    }
    (!blocked.is_empty()).then(|| {
        format!("{} cannot reach it on TCP {}. Check the firewalls and routes between them", list(blocked), list(ports))
    })
}

/// How many control-plane nodes can be lost, whichever they are, while requests go on. `None` if that is not known.
pub fn can_lose(cluster: &ClusterStatus) -> Option<usize> {
    let masters: Vec<&MasterStatus> = cluster.masters.iter().filter(|master| master.phase == Phase::Active).collect();
    // Nothing is known about the links from a node without an agent.
    if masters.len() > MOST_MASTERS || cluster.masters.iter().any(|master| master.phase == Phase::Kubeadm) {
        return None;
    }
    // A dead node that is being removed raises the quorum until etcd has dropped its member.
    let dead_voters = cluster.masters.iter().filter(|master| master.phase == Phase::Leaving && !master.is_etcd_up());
    let etcd_quorum = cluster.settings.etcd.external.is_none().then(|| quorum(masters.len() + dead_voters.count()));
    let [at_worst, at_best] = [false, true].map(|assumed| tolerance(&masters, etcd_quorum, assumed));
    (at_worst == at_best).then_some(at_worst)
}

/// The number of nodes that can be lost, if every link that has not been observed works (`assumed`) or does not. Sets
/// of nodes are bit masks. An external etcd needs no quorum among these nodes.
fn tolerance(masters: &[&MasterStatus], etcd_quorum: Option<usize>, assumed: bool) -> usize {
    let members =
        |set: u32| masters.iter().enumerate().filter(move |(at, _)| set >> at & 1 == 1).map(|(_, master)| *master);
    let is_ready =
        |master: &MasterStatus, component| master.report.as_ref().is_some_and(|report| report.is_ready(component));
    let reaches = |from: &MasterStatus, to: &MasterStatus, is_needed: &dyn Fn(u16) -> bool| {
        from.name == to.name
            || closed_ports(from, to).map_or(assumed, |ports| !ports.iter().any(|&port| is_needed(port)))
    };
    let is_closed_to_some = |master: &MasterStatus| {
        masters.iter().any(|from| closed_ports(from, master).is_some_and(|ports| ports.contains(&master.api.port)))
    };
    let works = |&set: &u32| {
        let has_quorum = |needed: usize| {
            members(set).count() >= needed
                && members(set).all(|from| members(set).all(|to| reaches(from, to, &|port| port != to.api.port)))
        };
        members(set).all(|master| is_ready(master, Component::ETCD))
            && members(set).any(|master| is_ready(master, Component::API_SERVER) && !is_closed_to_some(master))
            && etcd_quorum.is_none_or(has_quorum)
    };
    let sets = || 0..1_u32 << masters.len();
    let working: Vec<u32> = sets().filter(works).collect();
    let fatal = sets().filter(|lost| working.iter().all(|set| set & lost != 0));
    fatal.map(|lost| lost.count_ones() as usize).min().unwrap_or(0).saturating_sub(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;

    fn close(cluster: &mut ClusterStatus, from: usize, to: &str, ports: &[u16]) {
        cluster.masters[from]
            .report
            .as_mut()
            .unwrap()
            .links
            .insert(to.parse().unwrap(), ports.iter().copied().collect());
    }

    #[test]
    fn a_healthy_cluster_can_lose_all_but_a_quorum() {
        assert_eq!([1, 2, 3, 4, 5].map(|masters| can_lose(&samples::status(masters)).unwrap()), [0, 0, 1, 1, 2]);
    }

    #[test]
    fn a_master_that_can_only_dial_out_counts_as_lost() {
        let mut cluster = samples::status(3);
        (1..3).for_each(|from| close(&mut cluster, from, "m1", &[2379, 2380]));
        assert_eq!(can_lose(&cluster), Some(0));
        assert!(fault(&cluster.masters[0], &cluster).unwrap().starts_with("m2, m3 cannot reach it on TCP 2379, 2380."));
        assert_eq!(fault(&cluster.masters[1], &cluster), None);
    }

    #[test]
    fn one_direction_of_one_link_is_enough_to_lose_the_margin() {
        let mut cluster = samples::status(3);
        close(&mut cluster, 1, "m3", &[2380]);
        assert_eq!(can_lose(&cluster), Some(0));
    }

    #[test]
    fn a_dead_node_that_is_being_removed_still_counts_against_the_quorum() {
        let mut cluster = samples::status(4);
        cluster.masters[3].phase = Phase::Leaving;
        assert_eq!(can_lose(&cluster), Some(1));
        cluster.masters[3].report = None;
        assert_eq!(can_lose(&cluster), Some(0));
    }

    #[test]
    fn a_link_that_nobody_has_tried_is_not_known_to_work() {
        let mut cluster = samples::status(3);
        cluster.masters[0].report.as_mut().unwrap().links.clear();
        assert_eq!(can_lose(&cluster), None);
    }
}
