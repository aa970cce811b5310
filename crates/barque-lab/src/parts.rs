//! The parts of a test that share one cluster. One that fails does not hide how the later ones do.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Names the parts to run, with commas between. The test then fails, since it has not shown everything.
const ONLY: &str = "BARQUE_LAB_PARTS";

pub type Part<'a, T> = (&'a str, fn(&T));

/// With no `names`, all parts run.
pub fn run_parts<T>(shared: &T, names: &[&str], parts: &[Part<'_, T>]) {
    assert!(names.iter().all(|name| parts.iter().any(|part| part.0 == *name)));
    let only = std::env::var(ONLY).ok();
    let (chosen, left_out): (Vec<_>, Vec<_>) = parts
        .iter()
        .filter(|(name, _)| names.is_empty() || names.contains(name))
        .partition(|(name, _)| only.as_ref().is_none_or(|only| only.split(',').any(|word| word == *name)));
    let fails =
        |(name, part): &&Part<'_, T>| catch_unwind(AssertUnwindSafe(|| crate::step(name, || part(shared)))).is_err();
    let failed: Vec<&str> = chosen.into_iter().filter(fails).map(|(name, _)| *name).collect();
    assert!(failed.is_empty(), "these parts failed: {failed:?}");
    assert!(left_out.is_empty(), "the chosen parts passed, but {ONLY} left {} out", left_out.len());
}
