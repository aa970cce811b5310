//! The pod ranges of a new cluster's first nodes, which are Ready sooner if they need not wait for the
//! controller-manager.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use barque_core::spec::ClusterSpec;
use barque_core::state::ClusterState;
use barque_core::types::names::Name;
use ipnet::IpNet;
use serde_json::{Value, json};

/// With fewer ranges than this, the controller-manager could soon reach those at the far end.
const FEWEST_RANGES: usize = 32;

/// A patch for each founder's Node. There are none if the operator's flags affect how ranges are allocated.
pub fn pod_range_patches(state: &ClusterState) -> Vec<(&Name, Value)> {
    let spec = &state.spec;
    let is_about_ranges = |name: &str| name.contains("cidr") || name == "controllers";
    if spec.controller_manager.extra_args.0.iter().any(|arg| is_about_ranges(&arg.name)) {
        return Vec::new();
    }
    let patch = |position: usize| {
        let range = |pods: IpNet| choose(pods, position, state.masters.len()).filter(|range| is_free(spec, range));
        let ranges: Vec<String> =
            spec.network.pods.iter().map(|pods| Some(range(pods)?.to_string())).collect::<Option<_>>()?;
        Some(json!({"spec": {"podCIDR": ranges.first(), "podCIDRs": ranges}}))
    };
    let founders = state.masters.iter().enumerate();
    founders.filter_map(|(position, master)| Some((&master.host.name, patch(position)?))).collect()
}

/// The controller-manager hands ranges out from the start, and may already be doing so for another founder. So only a
/// lone founder takes the first, and several take theirs from the end.
fn choose(pods: IpNet, position: usize, founders: usize) -> Option<IpNet> {
    let length = if pods.addr().is_ipv4() { 24 } else { 64 };
    let mut ranges = pods.subnets(length).ok()?;
    if founders == 1 {
        return ranges.next();
    }
    ranges.nth(FEWEST_RANGES - 1)?;
    let last = match pods.broadcast() {
        IpAddr::V4(end) => IpAddr::from(Ipv4Addr::from_bits(end.to_bits() - ((position as u32) << 8))),
        IpAddr::V6(end) => IpAddr::from(Ipv6Addr::from_bits(end.to_bits() - ((position as u128) << 64))),
    };
    Some(IpNet::new(last, length).ok()?.trunc())
}

fn is_free(spec: &ClusterSpec, range: &IpNet) -> bool {
    spec.network.services.iter().all(|services| !services.contains(range) && !range.contains(&services))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(founders: u8, pods: &str, flags: Value) -> Value {
        let mut state = crate::samples::state(founders);
        state.spec.network.pods = pods.parse().unwrap();
        state.spec.controller_manager.extra_args = serde_json::from_value(flags).unwrap();
        pod_range_patches(&state).into_iter().map(|(_, patch)| patch["spec"]["podCIDRs"].clone()).collect()
    }

    #[test]
    fn founders_get_ranges_that_neither_another_founder_nor_the_controller_manager_takes() {
        const DUAL: &str = "fd00:1::/56,10.244.0.0/16";
        assert_eq!(ranges(1, DUAL, json!([])), json!([["fd00:1::/64", "10.244.0.0/24"]]));
        let from_the_end = json!([
            ["fd00:1:0:ff::/64", "10.244.255.0/24"],
            ["fd00:1:0:fe::/64", "10.244.254.0/24"],
            ["fd00:1:0:fd::/64", "10.244.253.0/24"],
        ]);
        assert_eq!(ranges(3, DUAL, json!([])), from_the_end);
        assert_eq!(ranges(3, "10.244.0.0/22", json!([])), json!([]));
        assert_eq!(ranges(1, DUAL, json!([{"name": "node-cidr-mask-size-ipv4", "value": "26"}])), json!([]));
    }
}
