//! From one set of settings to another: what may change, what differs, and in which order it goes.

use barque_core::Invalid;
use barque_core::change::Stage;
use barque_core::spec::ClusterSpec;
use barque_core::version::Version;
use serde_json::{Value, json};

use crate::nodes::Node;

/// The settings that every pod, certificate or stored object is built on.
const FIXED: [&str; 4] = ["/network", "/keyAlgorithm", "/dns/enabled", "/kubelet/cgroupDriver"];

/// What a record or a file keeps if it does not mention it.
pub fn kept(spec: &ClusterSpec) -> ClusterSpec {
    let mut base = ClusterSpec::new(spec.version, spec.network.dns_address());
    (base.network, base.key_algorithm, base.dns.enabled) = (spec.network.clone(), spec.key_algorithm, spec.dns.enabled);
    base.etcd.external.clone_from(&spec.etcd.external);
    base.kubelet
        .config
        .extend(spec.kubelet.config.get_key_value("cgroupDriver").map(|(key, value)| (key.clone(), value.clone())));
    base
}

pub fn check(from: &ClusterSpec, to: &ClusterSpec) -> Result<(), Invalid> {
    to.validate()?;
    let is_fixed = |difference: &Difference| {
        FIXED.iter().any(|fixed| format!("/{}/", difference.field.replace('.', "/")).starts_with(&format!("{fixed}/")))
    };
    if let Some(Difference { field, from, .. }) = differences(from, to).into_iter().find(is_fixed) {
        let back = if from.is_null() { "leave it out".into() } else { format!("set it back to {from}") };
        return Err(Invalid(format!("spec.{field} cannot change on a running cluster; {back}")));
    }
    if from.etcd.external.is_some() != to.etcd.external.is_some() {
        return Err(Invalid(
            "a running cluster cannot move between its own etcd and an external one; keep spec.etcd.external as it was"
                .into(),
        ));
    }
    let (from, to) = (from.version, to.version);
    if from.major != to.major || from.minor.abs_diff(to.minor) > 1 {
        let next = if to > from { from.minor + 1 } else { from.minor.saturating_sub(1) };
        return Err(Invalid(format!(
            "Kubernetes cannot skip a minor version: go from {from} to a release of {}.{next} first",
            from.major
        )));
    }
    Ok(())
}

/// Empty if nothing has to restart.
pub fn stages(from: &ClusterSpec, to: &ClusterSpec) -> Vec<Stage> {
    let is_release = from.version != to.version;
    let tiers = [
        (
            Stage::ApiServers,
            from.etcd != to.etcd
                || (&from.api_server.extra_args, from.api_server.drain_delay)
                    != (&to.api_server.extra_args, to.api_server.drain_delay)
                || from.files != to.files,
        ),
        (
            Stage::Controllers,
            from.controller_manager != to.controller_manager
                || from.scheduler != to.scheduler
                || from.certificates != to.certificates,
        ),
        (
            Stage::Nodes,
            from.kubelet != to.kubelet
                || from.kube_proxy != to.kube_proxy
                || (&from.image_repository, &from.registries, &from.proxy)
                    != (&to.image_repository, &to.registries, &to.proxy),
        ),
    ];
    let mut tiers: Vec<Stage> =
        tiers.into_iter().filter_map(|(stage, differs)| (differs || is_release).then_some(stage)).collect();
    // Nothing may be newer than an API server that it talks to.
    if to.version < from.version {
        tiers.reverse();
    }
    let before = [
        (Stage::Fetch, is_release),
        (Stage::Backup, is_release),
        (Stage::Trial, to.version.series() < from.version.series()),
    ];
    before.into_iter().filter_map(|(stage, is_needed)| is_needed.then_some(stage)).chain(tiers).collect()
}

/// A kubelet keeps its pods across a patch, and is not promised to across a minor version.
pub fn drains(from: &ClusterSpec, to: &ClusterSpec) -> bool {
    from.version.series() != to.version.series()
}

/// Why a node that barque does not run would break the skew policy at this version, if one would.
pub fn guest_objection<'a>(nodes: impl IntoIterator<Item = &'a Node>, version: Version) -> Option<String> {
    let is_skewed = |own: Version| own.minor > version.minor || own.minor.saturating_add(3) < version.minor;
    let guest =
        nodes.into_iter().find(|node| !node.has_agent && Version::find_in(&node.version).is_some_and(is_skewed))?;
    Some(format!(
        "{} runs the kubelet {} without barque's agent, and API servers of {version} do not support that. Change or remove that node first",
        guest.name, guest.version
    ))
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Difference {
    pub field: String,
    /// Null where it is not set.
    pub from: Value,
    pub to: Value,
}

pub fn differences(from: &ClusterSpec, to: &ClusterSpec) -> Vec<Difference> {
    let mut found = Vec::new();
    compare("", &json!(from), &json!(to), &mut found);
    found
}

/// Flags read best by name, as they are written.
fn by_name(flags: &Value) -> Value {
    let mut named = serde_json::Map::new();
    for flag in crate::nodes::items(flags) {
        let value = flag.get("file").map_or_else(|| flag["value"].clone(), |file| json!({"file": file}));
        let entry = named.entry(flag["name"].as_str().unwrap_or_default());
        entry.and_modify(|earlier| *earlier = json!([earlier, value])).or_insert(value);
    }
    named.into()
}

fn compare(field: &str, from: &Value, to: &Value, found: &mut Vec<Difference>) {
    let is_map = |value: &Value| value.is_object() || value.is_null();
    if from == to {
        return;
    }
    if field.ends_with(".extraArgs") && !(is_map(from) && is_map(to)) && by_name(from) != by_name(to) {
        compare(field, &by_name(from), &by_name(to), found);
    } else if is_map(from) && is_map(to) {
        let keys = [from, to].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys());
        for key in keys.collect::<std::collections::BTreeSet<_>>() {
            compare(format!("{field}.{key}").trim_start_matches('.'), &from[key], &to[key], found);
        }
    } else {
        found.push(Difference { field: field.into(), from: from.clone(), to: to.clone() });
    }
}
