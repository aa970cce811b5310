//! The Cluster record: the front door through which settings reach the masters.

use barque_core::Invalid;
use barque_core::report::ClusterStatus;
use barque_core::spec::ClusterSpec;
use barque_core::state::{ClusterState, RecordVersion};
use serde_json::{Value, json};

pub const COLLECTION: &str = "/apis/barque.dev/v1/clusters";

pub fn path(name: &barque_core::names::Name) -> String {
    format!("{COLLECTION}/{name}")
}

pub fn status(record: &Value) -> Option<ClusterStatus> {
    serde::Deserialize::deserialize(&record["status"]).ok()
}

pub fn from_state(state: &ClusterState) -> Value {
    json!({"apiVersion": "barque.dev/v1", "kind": "Cluster", "metadata": {"name": state.name}, "spec": state.spec})
}

/// Unknown fields are kept, so that the masters can reject a typo rather than drop it in silence.
pub fn definition() -> Value {
    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let column = |name: &str, path: &str| json!({"name": name, "type": "string", "jsonPath": path});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "clusters.barque.dev"},
        "spec": {
            "group": "barque.dev",
            "scope": "Cluster",
            "names": {"kind": "Cluster", "plural": "clusters", "singular": "cluster"},
            "versions": [{
                "name": "v1",
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": anything, "status": anything}}},
                "additionalPrinterColumns": [
                    column("Version", ".status.version"),
                    column("Endpoint", ".status.endpoint"),
                    column("Rejected", ".status.rejected"),
                ],
            }],
        },
    })
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    /// The state holds this version of the record, or a later one.
    Known,
    Accept(Box<ClusterState>),
    Reject(Invalid),
}

pub fn version(record: &Value) -> RecordVersion {
    let metadata = &record["metadata"];
    RecordVersion {
        uid: metadata["uid"].as_str().unwrap_or_default().to_owned(),
        generation: metadata["generation"].as_i64().unwrap_or_default(),
        revision: metadata["resourceVersion"].as_str().and_then(|text| text.parse().ok()).unwrap_or_default(),
    }
}

pub fn judge(record: &Value, state: &ClusterState) -> Verdict {
    let seen = version(record);
    let is_known = |accepted: &RecordVersion| {
        seen.revision <= accepted.revision || (seen.uid == accepted.uid && seen.generation <= accepted.generation)
    };
    if state.accepted.as_ref().is_some_and(is_known) {
        return Verdict::Known;
    }
    match wanted_spec(&record["spec"], &state.spec) {
        Ok(spec) => Verdict::Accept(Box::new(ClusterState { spec, accepted: Some(seen), ..state.clone() })),
        Err(reason) => Verdict::Reject(reason),
    }
}

/// The spec without the two settings that can change on a running cluster.
fn fixed_part(spec: &ClusterSpec) -> Value {
    let mut fixed = ClusterSpec { endpoint: None, ..spec.clone() };
    fixed.api_server.cert_sans.clear();
    json!(fixed)
}

/// A record may leave out what cannot change.
fn wanted_spec(written: &Value, current: &ClusterSpec) -> Result<ClusterSpec, Invalid> {
    if !written.is_object() {
        return Err(Invalid("the record has no spec".into()));
    }
    let (fixed, mut whole) = (fixed_part(current), fixed_part(current));
    barque_core::merge(&mut whole, written);
    let spec: ClusterSpec = serde_json::from_value(whole).map_err(|error| Invalid(error.to_string()))?;
    spec.validate()?;
    match fixed_part(&spec).as_object().into_iter().flatten().find(|(field, value)| fixed[field] != **value) {
        Some((field, _)) => Err(Invalid(format!("spec.{field} cannot change; set it back to {}", fixed[field]))),
        None => Ok(spec),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;

    fn record(uid: &str, generation: i64, revision: u64, spec: Value) -> Value {
        json!({"metadata": {"uid": uid, "generation": generation, "resourceVersion": revision.to_string()}, "spec": spec})
    }

    #[test]
    fn an_older_record_never_replaces_a_newer_one() {
        let names = json!({"apiServer": {"certSANs": ["A.example"]}});
        let Verdict::Accept(state) = judge(&record("new", 2, 50, names.clone()), &samples::state(1)) else { panic!() };
        assert_eq!(barque_core::list(&state.spec.api_server.cert_sans), "a.example");
        assert_eq!(judge(&record("new", 2, 60, names), &state), Verdict::Known);
        assert_eq!(judge(&record("new", 1, 40, json!({})), &state), Verdict::Known);
        assert_eq!(judge(&record("deleted", 9, 30, json!({})), &state), Verdict::Known);
        assert!(matches!(judge(&record("recreated", 1, 70, json!({})), &state), Verdict::Accept(_)));
    }

    #[test]
    fn a_bad_record_is_rejected_with_its_reason() {
        for (spec, reason) in [
            (Value::Null, "no spec"),
            (json!({"apiServer": {"certSans": []}}), "`certSANs`"),
            (json!({"apiServer": {"certSANs": ["a b"]}}), "neither a DNS name"),
            (json!({"version": "1.33.4"}), "spec.version cannot change"),
        ] {
            let Verdict::Reject(Invalid(found)) = judge(&record("u", 1, 1, spec), &samples::state(1)) else {
                panic!("{reason}")
            };
            assert!(found.contains(reason), "{found}");
        }
    }
}
