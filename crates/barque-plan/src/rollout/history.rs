//! Recording each accepted change of the settings, and taking one back.

use std::collections::BTreeSet;

use barque_core::api::cluster::Cluster;
use barque_core::api::{Manifest, Object, each};
use barque_core::spec::ClusterSpec;
use barque_core::state::ClusterState;
use barque_core::state::history::{FieldChange, Origin, Revision};
use barque_core::stored::Format;
use barque_core::{Invalid, list};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::settings::{self, Difference};
use crate::objects::events;

pub const MOST_REVISIONS: usize = 30;
/// The history is part of the state and of the status, which are read often.
const MOST_BYTES: usize = 64 << 10;
const ORIGIN_ANNOTATION: &str = "barque.dev/changed-by";
const UNDO_COMMAND: &str = "barque config undo";

#[derive(Serialize, Deserialize)]
struct Note {
    /// The annotation outlives the change, so it counts for one generation only.
    generation: i64,
    #[serde(flatten)]
    origin: Origin,
}

/// Marks the resource, whose `spec` a command is about to write.
pub fn note_origin(resource: &mut Cluster, origin: &Origin) {
    let note = json!(Note { generation: resource.generation() + 1, origin: origin.clone() });
    resource.metadata.annotations.get_or_insert_default().insert(ORIGIN_ANNOTATION.into(), note.to_string());
}

/// What wrote this generation: a command of barque's, or else the last field manager of the `spec`.
pub fn origin_of(resource: &Cluster) -> Origin {
    let note = resource.annotation(ORIGIN_ANNOTATION).and_then(|text| serde_json::from_str::<Note>(text).ok());
    let of_spec = each(&resource.metadata.managed_fields)
        .filter(|entry| entry.fields_v1.as_ref().is_some_and(|fields| fields.0.get("f:spec").is_some()));
    let manager = || of_spec.max_by_key(|entry| entry.time.clone())?.manager.clone();
    let origin = match note.filter(|note| note.generation == resource.generation()) {
        Some(note) => note.origin,
        None => Origin { command: manager().unwrap_or_else(|| "unknown".into()), user: String::new() },
    };
    let printable = |text: &str| text.chars().filter(|character| !character.is_control()).take(100).collect();
    Origin { command: printable(&origin.command), user: printable(&origin.user) }
}

fn compare(path: &[String], from: &Value, to: &Value, found: &mut Vec<FieldChange>) {
    let keys: BTreeSet<&String> =
        [from, to].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys()).collect();
    if !keys.is_empty() && [from, to].iter().all(|value| value.is_object() || value.is_null()) {
        for key in keys {
            compare(&[path, std::slice::from_ref(key)].concat(), &from[key], &to[key], found);
        }
    } else if from != to {
        found.push(FieldChange { path: path.into(), from: from.clone(), to: to.clone() });
    }
}

/// Adds to `next` the change that leads to it, if the settings differ. Format 1 has no history.
pub fn record(before: &ClusterState, next: &mut ClusterState, origin: &Origin, now: Timestamp) {
    let [from, to] = [before, next].map(|state| json!(state.changes.wanted.as_ref().unwrap_or(&state.spec)));
    let mut fields = Vec::new();
    compare(&[], &from, &to, &mut fields);
    if fields.is_empty() || next.format == Format::FIRST {
        return;
    }
    if json!(fields).to_string().len() > MOST_BYTES {
        fields.clear();
    }
    let history = &mut next.changes.history;
    let number = history.last().map_or(1, |last| last.number + 1);
    history.push(Revision { number, time: now, origin: origin.clone(), fields });
    while history.len() > MOST_REVISIONS || (history.len() > 1 && json!(history).to_string().len() > MOST_BYTES) {
        history.remove(0);
    }
}

pub fn differences(revision: &Revision) -> Vec<Difference> {
    let mut found = Vec::new();
    for FieldChange { path, from, to } in &revision.fields {
        settings::compare(&path.join("."), from, to, &mut found);
    }
    found
}

/// What `undo` takes back by default. It is never an undo, so that running the command twice does not redo the change.
pub fn latest_change(history: &[Revision]) -> Option<&Revision> {
    history.iter().rfind(|revision| revision.origin.command != UNDO_COMMAND)
}

/// The digests of the files and manifests that the latest change replaced. They are kept, so that it can be undone.
pub fn replaced_digests(history: &[Revision]) -> impl Iterator<Item = &str> {
    let fields = latest_change(history).into_iter().chain(history.last()).flat_map(|revision| &revision.fields);
    let values =
        fields.flat_map(|field| field.from.as_array().map_or(std::slice::from_ref(&field.from), Vec::as_slice));
    values.filter_map(Value::as_str).filter(|text| barque_core::pki::identity::is_digest(text))
}

fn at<'a>(spec: &'a Value, path: &[String]) -> &'a Value {
    path.iter().fold(spec, |value, key| &value[key])
}

/// Null removes the field, and any map that this leaves empty.
fn set(spec: &mut Value, path: &[String], value: &Value) {
    let Some((key, rest)) = path.split_first() else { return *spec = value.clone() };
    if !spec.is_object() {
        *spec = json!({});
    }
    set(&mut spec[key], rest, value);
    let is_gone = value.is_null() && (spec[key].is_null() || spec[key] == json!({}));
    if let Some(map) = spec.as_object_mut().filter(|_| is_gone) {
        map.remove(key);
    }
}

/// Whether the settings still have any value that this change gave them.
pub fn is_in_force(revision: &Revision, spec: &ClusterSpec) -> bool {
    let spec = json!(spec);
    revision.fields.is_empty() || revision.fields.iter().any(|field| *at(&spec, &field.path) == field.to)
}

/// The settings without this change. Later changes of other fields stay.
pub fn undone(revision: &Revision, held: &ClusterSpec) -> Result<ClusterSpec, Invalid> {
    let number = revision.number;
    if revision.fields.is_empty() {
        return Err(Invalid(format!("change {number} was too large to keep. Apply the earlier config file instead")));
    }
    let mut spec = json!(held);
    let is_overwritten = |field: &&FieldChange| ![&field.from, &field.to].contains(&at(&spec, &field.path));
    let overwritten = list(revision.fields.iter().filter(is_overwritten).map(|field| field.path.join(".")));
    if !overwritten.is_empty() {
        return Err(Invalid(format!(
            "{overwritten} changed again after change {number}. Undo the later change first, or use `barque apply -f`"
        )));
    }
    for field in &revision.fields {
        set(&mut spec, &field.path, &field.from);
    }
    serde_json::from_value(spec).map_err(|error| {
        Invalid(format!("later changes build on change {number} ({error}). Undo those first, or use `barque apply -f`"))
    })
}

/// It names the fields but not their values, because many more users may read Events than the settings.
pub fn event(state: &ClusterState, revision: &Revision) -> Manifest {
    let fields = list(differences(revision).iter().take(20).map(|difference| &difference.field));
    let name = format!("{}.change-{}-{:x}", state.name, revision.number, revision.time.as_second());
    let cluster = ObjectReference {
        api_version: Some("barque.dev/v1".into()),
        kind: Some("Cluster".into()),
        name: Some(state.name.to_string()),
        uid: state.accepted.as_ref().map(|accepted| accepted.uid.clone()),
        ..ObjectReference::default()
    };
    let details = json!({
        "involvedObject": cluster,
        "type": "Normal",
        "reason": "SettingsChanged",
        "message": format!("Change {} ({}): {fields}", revision.number, revision.origin),
    });
    events::single(name, revision.time, &details)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::samples;

    /// Gives the cluster the default settings with `over` on top.
    fn change(state: &mut ClusterState, over: &Value, command: &str) {
        let mut spec = json!(samples::state(1).spec);
        barque_core::merge(&mut spec, over);
        let before = state.clone();
        state.spec = serde_json::from_value(spec).unwrap();
        record(&before, state, &Origin { command: command.into(), user: String::new() }, Timestamp::UNIX_EPOCH);
    }

    #[test]
    fn an_event_needs_no_uid_since_a_restore_forgets_it() {
        let mut state = samples::state(1);
        state.accepted = None;
        change(&mut state, &json!({"kubelet": {"maxPods": 30}}), "barque apply");
        let event = event(&state, &state.changes.history[0]).to_json();
        assert_eq!(
            event["involvedObject"],
            json!({"apiVersion": "barque.dev/v1", "kind": "Cluster", "name": state.name})
        );
    }

    fn settings() -> impl Strategy<Value = Value> {
        let parts = vec![
            json!({"kubelet": {"maxPods": 30}}),
            json!({"kubelet": {"maxPods": 40, "evictionHard": {"memory.available": "1%"}}}),
            json!({"nodeGroups": {"a": {"nodes": ["w*"], "labels": {"example.com/x": "", "y": "1"}}}}),
            json!({"nodeGroups": {"b": {"nodes": []}}}),
            json!({"apiServer": {"extraArgs": [{"name": "v", "value": "2"}], "certSANs": ["a.example"]}}),
            json!({"proxy": {"url": "http://proxy.example:3128"}}),
            json!({"registries": {"docker.io": {}}}),
            json!({"virtualIP": "10.0.0.100", "version": "1.34.4"}),
        ];
        prop::sample::subsequence(parts, 0..8).prop_map(|parts| {
            let mut all = json!({});
            parts.iter().for_each(|part| barque_core::merge(&mut all, part));
            all
        })
    }

    proptest! {
        #[test]
        fn undoing_restores_the_settings_and_undoing_again_changes_nothing(first in settings(), second in settings()) {
            let mut state = samples::state(1);
            change(&mut state, &first, "apply");
            let before = state.spec.clone();
            change(&mut state, &second, "apply");
            if let Some(revision) = state.changes.history.last().filter(|_| state.spec != before) {
                prop_assert!(is_in_force(revision, &state.spec) && !is_in_force(revision, &before));
                prop_assert_eq!(&undone(revision, &state.spec).unwrap(), &before);
                prop_assert_eq!(&undone(revision, &before).unwrap(), &before);
            }
        }
    }

    #[test]
    fn an_earlier_change_is_undone_only_where_nothing_has_overwritten_it() {
        let mut state = samples::state(1);
        change(&mut state, &json!({"kubelet": {"maxPods": 30}}), "apply");
        change(&mut state, &json!({"kubelet": {"maxPods": 30, "podPidsLimit": 99}}), "apply");
        let first = state.changes.history[0].clone();
        assert_eq!(json!(undone(&first, &state.spec).unwrap().kubelet), json!({"podPidsLimit": 99}));
        change(&mut state, &json!({"kubelet": {"maxPods": 40}}), UNDO_COMMAND);
        assert!(undone(&first, &state.spec).unwrap_err().0.contains("kubelet.maxPods changed again"));
        assert_eq!(latest_change(&state.changes.history).unwrap().number, 2);
    }

    #[test]
    fn the_history_stays_within_its_limits() {
        let mut state = samples::state(1);
        (1..50).for_each(|pods| change(&mut state, &json!({"kubelet": {"maxPods": pods}}), "apply"));
        assert_eq!((state.changes.history.len(), state.changes.history[0].number), (MOST_REVISIONS, 20));
        for size in [20_000, 30_000, 100_000] {
            change(&mut state, &json!({"containerd": {"config": "#".repeat(size)}}), "apply");
            assert!(json!(state.changes.history).to_string().len() <= MOST_BYTES);
        }
        assert!(undone(state.changes.history.last().unwrap(), &state.spec).unwrap_err().0.contains("too large"));
    }

    #[test]
    fn a_commands_note_counts_for_its_own_generation_only() {
        let managers = json!([{"manager": "kubectl-edit", "fieldsV1": {"f:spec": {}}}]);
        let mut resource: Cluster = samples::object(json!({"metadata": {"generation": 4, "managedFields": managers}}));
        note_origin(&mut resource, &Origin { command: "barque apply".into(), user: "ops@laptop".into() });
        let origins = [5, 6].map(|generation| {
            resource.metadata.generation = Some(generation);
            origin_of(&resource).to_string()
        });
        assert_eq!(origins, ["barque apply, by ops@laptop", "kubectl-edit"]);
    }
}
