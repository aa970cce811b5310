//! The cluster's state as etcd holds it, with the history of settings that `barque config history` and `undo` read.

#![no_main]

use barque_core::state::ClusterState;
use barque_core::stored::Stored;
use barque_plan::rollout::history;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(state) = ClusterState::decode(bytes) else { return };
    history::replaced_digests(&state.changes.history).count();
    for revision in &state.changes.history {
        history::differences(revision);
        history::event(&state, revision);
        history::is_in_force(revision, &state.spec);
        let _ = history::undone(revision, &state.spec).map(|spec| spec.validate());
    }
});
