//! What decides a node's packet filter. The input's lines are a NetworkPolicy, a Pod, the runtime's CNI cache file, and
//! then another node's pod index.

#![no_main]

use std::collections::BTreeMap;

use barque_plan::network_policy::{Inputs, OwnPod, Policy, compile, nftables};
use barque_plan::pod_network::cni::ConnectedPod;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut lines = text.lines();
    let mut next = || lines.next().unwrap_or_default();
    let policy = serde_json::from_str(next()).ok().and_then(|object| Policy::read(&object));
    let pod = serde_json::from_str(next()).ok().and_then(|object| OwnPod::read(&object));
    let connected = ConnectedPod::read(next().as_bytes());
    if let Some(connected) = &connected {
        connected.bridge_mac();
        connected.portmap_call();
    }
    let attachments = Vec::from_iter(connected.map(|connected| connected.attachment));
    let groups = lines.filter_map(|line| serde_json::from_str(line).ok()).collect();
    let rules = compile(&Inputs {
        node: "w1",
        policies: &policy.map(|policy| ("shop/p".into(), policy)).into_iter().collect(),
        namespaces: &[("shop".into(), BTreeMap::new())].into(),
        own_pods: &pod.map(|pod| ("shop/db".into(), pod)).into_iter().collect(),
        attachments: &attachments,
        pod_index: &[("w2".into(), groups)].into(),
    });
    // The seed has this word in every name, label and selector. Tenants choose those, so none may reach nft.
    assert!(!nftables::script(&rules).contains("tenant-"));
});
