//! Named scenarios that share one cluster. Each is reported on its own line, and a failure hides no later one.

use std::cell::RefCell;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

/// Lists the only parts to run, with commas between them.
const ONLY: &str = "BARQUE_LAB_PARTS";
/// `scripts/test --long` sets this.
const LONG: &str = "BARQUE_LAB_LONG";

// The test harness gives each test its own thread.
thread_local! {
    /// The names of the scenarios in progress, outermost first.
    static RUNNING: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    /// Each failed scenario's name, with its panic message.
    static FAILED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Whether the slow variants run as well.
pub fn is_long_suite() -> bool {
    std::env::var_os(LONG).is_some_and(|value| !value.is_empty())
}

/// Runs and times a step that the following code depends on. If it fails, so does the enclosing scenario or test.
pub fn step<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    eprintln!("> {name}");
    let value = work();
    eprintln!("< {name}: {:.2} s", began.elapsed().as_secs_f32());
    value
}

/// Runs a scenario and reports it. After a failure the test carries on, and fails when its [`Lab`](crate::Lab) is
/// dropped.
pub fn scenario<T>(name: &str, work: impl FnOnce() -> T) {
    let began = Instant::now();
    let failures_before = failures();
    eprintln!("> {name}");
    RUNNING.with_borrow_mut(|running| running.push(name.to_owned()));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    RUNNING.with_borrow_mut(Vec::pop);
    if let Err(panic) = outcome {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        FAILED.with_borrow_mut(|failed| failed.push(format!("{}: {message}", full_name(name))));
    }
    let verdict = if failures() == failures_before { "ok" } else { "FAILED" };
    report(name, &format!("{verdict} ({:.1} s)", began.elapsed().as_secs_f32()));
}

/// A scenario that runs only in the long suite. No later scenario may depend on it.
pub fn long_scenario<T>(name: &str, work: impl FnOnce() -> T) {
    if is_long_suite() {
        scenario(name, work);
    } else {
        report(name, "ignored, long: scripts/test --long");
    }
}

/// A scenario, or a group of them, with a short name by which it can be selected.
pub type Part<'a, T> = (&'a str, fn(&T));

/// Runs the parts that `names` lists, in the order of `parts`. With no `names`, it runs all of them.
pub fn run_parts<T>(shared: &T, names: &[&str], parts: &[Part<'_, T>]) {
    assert!(names.iter().all(|name| parts.iter().any(|part| part.0 == *name)));
    let only = std::env::var(ONLY).ok();
    let mut left_out = 0;
    for (name, part) in parts.iter().filter(|(name, _)| names.is_empty() || names.contains(name)) {
        if only.as_ref().is_none_or(|only| only.split(',').any(|word| word == *name)) {
            scenario(name, || part(shared));
        } else {
            left_out += 1;
        }
    }
    // A partial run must not be mistaken for a pass.
    assert!(left_out == 0, "{ONLY} left {left_out} parts out");
}

/// How many scenarios of this test have failed so far.
pub(crate) fn failures() -> usize {
    FAILED.with_borrow(Vec::len)
}

/// Fails the test on drop if any of its scenarios failed. Every lab holds one, so that no test can forget to check.
pub(crate) struct Verdict;

impl Drop for Verdict {
    fn drop(&mut self) {
        let failed = FAILED.take();
        // The harness prints its own report only after the last test. This puts the causes beside the test's verdict.
        for failure in &failed {
            print_uncaptured(&format!("failed scenario {failure:?}"));
        }
        assert!(failed.is_empty() || std::thread::panicking(), "these scenarios failed: {failed:#?}");
    }
}

fn full_name(name: &str) -> String {
    RUNNING.with_borrow(|running| running.iter().map(String::as_str).chain([name]).collect::<Vec<_>>().join(" / "))
}

fn report(name: &str, verdict: &str) {
    let thread = std::thread::current();
    print_uncaptured(&format!("scenario {} / {} ... {verdict}", thread.name().unwrap_or_default(), full_name(name)));
}

/// Writes straight to standard error, because the test harness captures what `eprintln!` prints.
fn print_uncaptured(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}
