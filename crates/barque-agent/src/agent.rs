//! What the loops share, and their wiring.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use barque_cluster::store::Store;
use barque_cluster::wait::{self, Attempt};
use barque_core::identity::Identity;
use barque_core::layout::Layout;
use barque_core::node::{Host, NodeRecord};
use barque_core::process::Component;
use barque_core::report::{AgentStatus, ClusterStatus, Report, Standing};
use barque_core::state::{Snapshot, StateCopy};
use barque_host::{files, socket};
use barque_plan::files::Leaves;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch::Sender;

use crate::health::Health;
use crate::programs::Programs;
use crate::records::Records;
use crate::render::Renderer;
use crate::{control, front_door, health, knock, link, membership, node};

#[derive(Clone, PartialEq)]
pub(crate) struct Keys {
    pub identity: Identity,
    pub leaves: Leaves,
}

#[derive(Clone)]
pub(crate) struct Link {
    pub store: Store,
    pub snapshot: Snapshot,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Joining {
    pub progress: String,
    /// etcd's members, once this host is among them.
    pub admitted: Option<Vec<Host>>,
    pub failure: Option<String>,
}

/// Each channel has one writer, named beside it.
pub(crate) struct Agent {
    pub layout: Layout,
    pub node: NodeRecord,
    /// The barque binary, as it was named when the agent started.
    pub program: PathBuf,
    /// The node loop.
    pub copy: Sender<StateCopy>,
    /// The node loop.
    pub keys: Sender<Keys>,
    /// The node loop, except for the answers to knocks.
    pub report: Sender<Report>,
    /// The link loop. An error says why etcd cannot be read.
    pub link: Sender<Result<Link, String>>,
    /// Each component's own probe.
    pub health: Sender<BTreeMap<Component, Health>>,
    /// The membership loop.
    pub joining: Sender<Joining>,
    /// The front door. Why the Cluster record is rejected, while it is.
    pub rejection: Sender<Option<String>>,
    pub programs: Programs,
    problems: RefCell<BTreeMap<&'static str, String>>,
}

/// Changes a channel's value, and wakes its readers only if that made a difference.
pub(crate) fn update<T: Clone + PartialEq>(channel: &Sender<T>, change: impl FnOnce(&mut T)) {
    channel.send_if_modified(|value| {
        let before = value.clone();
        change(value);
        *value != before
    });
}

impl Agent {
    pub fn host(&self) -> &Host {
        &self.node.host
    }

    pub fn current_link(&self) -> Option<Link> {
        self.link.borrow().as_ref().ok().cloned()
    }

    /// Records how a piece of work last went. A failure is logged once, and reported until it ends.
    pub fn note(&self, topic: &'static str, outcome: Result<()>) {
        let mut problems = self.problems.borrow_mut();
        match outcome.map_err(|error| barque_core::causes(error.as_ref())) {
            Ok(()) if problems.remove(topic).is_some() => tracing::info!("{topic} works again"),
            Err(problem) if problems.get(topic) != Some(&problem) => {
                tracing::warn!("{topic}: {problem}");
                problems.insert(topic, problem);
            }
            _ => return,
        }
        update(&self.report, |report| {
            report.problems = problems.iter().map(|(topic, problem)| format!("{topic}: {problem}")).collect()
        });
    }

    pub fn standing(&self) -> Standing {
        let (copy, joining) = (self.copy.borrow(), self.joining.borrow());
        match (&joining.failure, copy.has_joined) {
            (_, true) if copy.state.master(&self.host().id).is_some() => Standing::Member,
            (_, true) => Standing::Halted(
                "this master was removed from the cluster. Run `barque reset` here before using the host again".into(),
            ),
            (Some(failure), false) => Standing::Halted(failure.clone()),
            (None, false) => Standing::Joining(joining.progress.clone()),
        }
    }

    pub fn status(&self) -> AgentStatus {
        let (report, link, copy) = (self.report.borrow().clone(), self.link.borrow(), self.copy.borrow());
        let (state, mut reports) = match &*link {
            Ok(link) => (&link.snapshot.state, link.snapshot.reports.clone()),
            Err(_) => (&copy.state, BTreeMap::new()),
        };
        reports.insert(self.host().id.clone(), report.clone());
        let cluster =
            ClusterStatus { rejected: self.rejection.borrow().clone(), ..barque_plan::status::of(state, &reports) };
        AgentStatus { report, standing: self.standing(), cluster, store_error: link.as_ref().err().cloned() }
    }
}

/// Runs until SIGTERM or SIGINT. The components keep running after that.
pub async fn run(layout: &Layout) -> Result<()> {
    let no_node = || format!("{} holds no node. Run `barque init` or `barque join` first", layout.root().display());
    Records::load(layout)?.with_context(no_node)?;
    // A command that asks whether an agent runs holds the lock for an instant.
    let locked = wait::until(Duration::from_secs(1), async || {
        anyhow::Ok(files::try_lock(layout.root())?.map_or_else(|| Attempt::NotYet(String::new()), Attempt::Done))
    });
    let _lock = match locked.await {
        Err(error) if error.is::<wait::TimedOut>() => {
            bail!("an agent is already running for {}", layout.root().display())
        }
        lock => lock?,
    };
    // Read again: the previous agent may have written until the lock was ours.
    let records = Records::load(layout)?.with_context(no_node)?;
    let identity = records.identity()?;
    let renderer = Renderer::new(&records, &identity)?;
    let listener = socket::listen(&records.layout.run())?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let agent = &Agent {
        program: std::env::current_exe().context("cannot find barque's own path")?,
        programs: Programs::new(records.shelf()),
        keys: Sender::new(Keys { identity, leaves: renderer.leaves().clone() }),
        report: Sender::new(Report { barque_version: env!("CARGO_PKG_VERSION").into(), ..Report::default() }),
        link: Sender::new(Err("connecting to etcd".into())),
        health: Sender::default(),
        rejection: Sender::default(),
        joining: Sender::new(Joining { progress: "connecting to etcd".into(), ..Joining::default() }),
        problems: RefCell::default(),
        layout: records.layout,
        node: records.node,
        copy: Sender::new(records.copy),
    };
    tracing::info!("barque {} is the agent of {}", env!("CARGO_PKG_VERSION"), agent.host().name);
    tokio::select! {
        // The node loop goes first, so that no other loop ever sees a report that it has not filled in.
        biased;
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = node::run(agent, renderer) => {}
        _ = agent.programs.run() => {}
        _ = link::run(agent) => {}
        _ = futures_util::future::join_all(Component::ALL.map(|component| health::run(agent, component))) => {}
        _ = membership::run(agent) => {}
        _ = knock::answer(agent) => {}
        _ = front_door::run(agent) => {}
        _ = control::serve(agent, listener) => {}
    }
    tracing::info!("the agent stops; its components keep running");
    Ok(())
}
