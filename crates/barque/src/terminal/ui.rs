//! The terminal: results on standard output, progress on standard error.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use barque_core::Invalid;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use jiff::SignedDuration;

/// Starts the final error on standard error. `apply` parses this and [`WARNING_PREFIX`] from other hosts, which may run
/// another release, so neither may change.
pub const ERROR_PREFIX: &str = "error: ";
const WARNING_PREFIX: &str = "warning: ";

/// Ends the error of a command that needs consent. One that was forwarded over SSH is then asked about where it was typed.
pub const NO_TERMINAL: &str = "There is no terminal to ask on: pass --yes to go ahead";

static HAS_PRINTED_RESULT: AtomicBool = AtomicBool::new(false);
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Exits quietly if the reader has gone, as after `| head`.
pub fn result(text: &str) {
    HAS_PRINTED_RESULT.store(true, Ordering::Relaxed);
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| if text.ends_with('\n') { Ok(()) } else { out.write_all(b"\n") })
    {
        Ok(()) => {}
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        Err(cause) => {
            error(&format!("cannot write the result: {cause}"));
            std::process::exit(1)
        }
    }
}

pub fn say(text: &str) {
    // With standard error gone there is nobody left to tell.
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{text}"));
}

/// Removes the progress lines for good, and prints a final message.
pub fn last_words(text: &str) {
    let _ = BARS.clear();
    BARS.set_draw_target(ProgressDrawTarget::hidden());
    say(text);
}

pub fn warn(text: &str) {
    say(&format!("{WARNING_PREFIX}{text}"));
}

pub fn error(text: &str) {
    say(&format!("{ERROR_PREFIX}{text}"));
}

/// Reports the failure of a command, as JSON too if that was asked for. A result that was printed already stays the only
/// document on standard output.
pub fn failure(message: &str, exit_code: u8, as_json: bool) {
    if as_json && !HAS_PRINTED_RESULT.load(Ordering::Relaxed) {
        result(&format!("{:#}", serde_json::json!({"error": {"message": message, "exitCode": exit_code}})));
    }
    error(message);
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Shows what is about to be lost, and asks unless --yes has answered.
pub fn confirm(consequence: &str, already_agreed: bool) -> Result<()> {
    if already_agreed {
        say(consequence);
        return Ok(());
    }
    if !is_interactive() {
        bail!(Invalid(format!("{consequence}\n{NO_TERMINAL}")));
    }
    if !matches!(ask(&format!("{consequence}\nGo ahead? [y/N] "))?.to_lowercase().as_str(), "y" | "yes") {
        bail!("nothing was changed");
    }
    Ok(())
}

pub fn ask(question: &str) -> io::Result<String> {
    BARS.suspend(|| {
        write!(io::stderr(), "{question}")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        Ok(answer.trim().to_owned())
    })
}

/// Items on lines of their own, each after a line break.
pub fn indented(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    items.into_iter().map(|item| format!("\n  {item}")).collect()
}

pub fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

pub fn numbered(steps: &[impl std::fmt::Display]) -> String {
    (1..).zip(steps).map(|(number, step)| format!("  {number}. {step}\n")).collect()
}

/// If standard output is a file, lets only its owner read that.
pub fn make_output_private() -> Result<()> {
    let output = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let metadata = output.metadata()?;
    if metadata.is_file() && metadata.permissions().mode() & 0o077 != 0 {
        let private = output.set_permissions(std::fs::Permissions::from_mode(0o600));
        private.context("others can read the file that this would go to, and its mode cannot be changed")?;
    }
    Ok(())
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// Formats a duration in a single unit, as kubectl shows ages.
pub fn rough(length: SignedDuration) -> String {
    let seconds = length.abs().as_secs();
    let units = [(365 * 86_400, "y"), (86_400, "d"), (3600, "h"), (60, "m")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / size)
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ")
}

/// Says what is being waited for: on one changing line, or without a terminal, once for each cause.
pub struct Waiting {
    spinner: ProgressBar,
    latest: (String, Instant),
    said: BTreeSet<String>,
}

impl Waiting {
    /// A cause that passes sooner is not worth a line in a log.
    const WORTH_SAYING: Duration = Duration::from_secs(1);

    pub fn new() -> Self {
        let spinner = BARS.add(
            ProgressBar::new_spinner().with_style(style("{spinner} {wide_msg}")).with_finish(ProgressFinish::AndClear),
        );
        spinner.enable_steady_tick(Duration::from_millis(100));
        Self { spinner, latest: (String::new(), Instant::now()), said: BTreeSet::new() }
    }

    pub fn unchanged_for(&self) -> Duration {
        self.latest.1.elapsed()
    }

    pub fn on<T>(&mut self, cause: String) -> barque_cluster::wait::Attempt<T> {
        if self.latest.0 != cause {
            self.latest = (cause.clone(), Instant::now());
            self.spinner.set_message(cause.clone());
        }
        if BARS.is_hidden() && self.latest.1.elapsed() >= Self::WORTH_SAYING && self.said.insert(cause.clone()) {
            say(&format!("  {cause}"));
        }
        barque_cluster::wait::Attempt::NotYet(cause)
    }
}

/// A bar for each download.
#[derive(Default)]
pub struct Downloads(Mutex<BTreeMap<String, ProgressBar>>);

impl barque_artifacts::Observer for Downloads {
    fn progress(&self, package: &str, done: u64, total: Option<u64>) {
        let mut bars = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let bar = bars.entry(package.into()).or_insert_with(|| {
            if BARS.is_hidden() {
                say(&format!("Downloading {package}"));
            }
            let bar =
                ProgressBar::no_length().with_style(style("{msg:44} [{wide_bar}] {bytes:>10} of {total_bytes:10}"));
            BARS.add(bar.with_message(package.to_owned()).with_finish(ProgressFinish::AndClear))
        });
        bar.set_length(total.unwrap_or(done));
        bar.set_position(done);
    }

    fn finished(&self, package: &str, succeeded: bool) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(package);
        if succeeded {
            say(&format!("Verified {package}"));
        }
    }

    fn note(&self, text: &str) {
        say(&format!("note: {text}"));
    }
}

/// Sets up logging for `agent` and `proxy`. Libraries' own messages are left out.
pub fn log_to(writer: impl for<'a> tracing_subscriber::fmt::MakeWriter<'a> + Send + Sync + 'static) {
    use tracing_subscriber::prelude::*;
    let ours = tracing_subscriber::filter::Targets::new().with_target("barque", tracing::Level::INFO);
    tracing_subscriber::fmt()
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(writer)
        .finish()
        .with(ours)
        .init();
}

/// What one of several hosts is doing: a line of its own, or without a terminal, a line for each step.
pub struct HostLine(ProgressBar);

impl HostLine {
    pub fn new(name: &str) -> Self {
        let bar = ProgressBar::new_spinner()
            .with_style(style("{spinner} {prefix:16} {wide_msg}"))
            .with_prefix(name.to_owned());
        Self(BARS.add(bar.with_finish(ProgressFinish::AndClear)))
    }

    pub fn say(&self, text: &str) {
        if BARS.is_hidden() || text.starts_with(WARNING_PREFIX) {
            say(&format!("{}: {text}", self.0.prefix()));
        }
        self.0.enable_steady_tick(Duration::from_millis(100));
        self.0.set_message(text.to_owned());
    }

    /// Ends one step. Without a terminal a success prints nothing, since the host may have more steps to come.
    pub fn end_step(&self, succeeded: bool) {
        if succeeded {
            self.0.set_message("done");
        } else {
            self.say("failed");
        }
        self.0.disable_steady_tick();
    }
}
