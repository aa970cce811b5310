//! Keeps the components' programs at hand, without holding up the node loop while it looks.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use barque_artifacts::{Found, Observer, Program, Shelf};
use tokio::sync::Notify;
use tokio::sync::watch::{Receiver, Sender};

const RETRY: Duration = Duration::from_secs(15);

pub(crate) type Outcomes = BTreeMap<Program, Result<Found, String>>;

pub(crate) struct Programs {
    shelf: Shelf,
    outcomes: Sender<Outcomes>,
    needed: BTreeMap<Program, Notify>,
}

struct Log;

impl Observer for Log {
    fn progress(&self, _: &str, _: u64, _: Option<u64>) {}

    fn finished(&self, package: &str, succeeded: bool) {
        tracing::info!(succeeded, "downloaded {package}");
    }

    fn note(&self, text: &str) {
        tracing::info!("{text}");
    }
}

impl Programs {
    pub fn new(shelf: Shelf, programs: Vec<Program>) -> Self {
        Self {
            shelf,
            outcomes: Sender::default(),
            needed: programs.into_iter().map(|program| (program, Notify::new())).collect(),
        }
    }

    pub fn subscribe(&self) -> Receiver<Outcomes> {
        self.outcomes.subscribe()
    }

    /// The path to run, or why there is none yet. Asking starts the search.
    pub fn path(&self, program: Program) -> Result<PathBuf, String> {
        let reason = match self.outcomes.borrow().get(&program) {
            Some(Ok(found)) if found.is_unchanged() => return Ok(found.path.clone()),
            Some(Err(reason)) => reason.clone(),
            _ => "looking for its program".into(),
        };
        self.needed.get(&program).into_iter().for_each(Notify::notify_one);
        Err(reason)
    }

    pub async fn run(&self) {
        let keep = async |(&program, needed): (&Program, &Notify)| {
            loop {
                let outcome = self
                    .shelf
                    .get(program, &Log)
                    .await
                    .map_err(|missing| missing.to_string().split_whitespace().collect::<Vec<_>>().join(" "));
                let pause = if outcome.is_ok() { Duration::ZERO } else { RETRY };
                self.outcomes.send_modify(|outcomes| drop(outcomes.insert(program, outcome)));
                tokio::time::sleep(pause).await;
                while self.path(program).is_ok() {
                    needed.notified().await;
                }
            }
        };
        futures_util::future::join_all(self.needed.iter().map(keep)).await;
    }
}
