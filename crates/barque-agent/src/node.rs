//! The node loop: takes in the state, renders it, and runs the components.
//!
//! One loop does all three, so that no component starts between a change and its rendering.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use barque_artifacts::Program;
use barque_core::layout::Layout;
use barque_core::process::Component;
use barque_core::report::{ComponentReport, Standing};
use barque_core::state::{ClusterState, Phase, StateCopy};
use barque_host::{files, logs};
use barque_pki::seal;
use barque_plan::commands;
use barque_plan::supervise::{self, Action};

use crate::agent::{Agent, Keys, update};
use crate::render::Renderer;
use crate::supervisor::Slot;

/// How soon a changed file is noticed.
const TICK: Duration = Duration::from_secs(1);
const RENEWAL_CHECK: Duration = Duration::from_secs(60);

pub(crate) fn has_etcd_data(layout: &Layout) -> bool {
    // A folder that cannot be listed may well hold data, and must not be founded over.
    files::list(&layout.etcd_data().join("member/wal"))
        .map_or(true, |files| files.iter().any(|file| file.extension().is_some_and(|kind| kind == "wal")))
}

struct NodeLoop<'a> {
    agent: &'a Agent,
    renderer: Renderer,
    slots: Vec<Slot>,
    derived_at: Instant,
}

pub(crate) async fn run(agent: &Agent, renderer: Renderer) -> ! {
    let slots = Component::ALL.map(|component| Slot::new(component, &agent.layout)).into();
    let mut node = NodeLoop { agent, renderer, slots, derived_at: Instant::now() };
    let (mut link, mut health) = (agent.link.subscribe(), agent.health.subscribe());
    let (mut joining, mut programs) = (agent.joining.subscribe(), agent.programs.subscribe());
    loop {
        node.turn();
        let next = node.slots.iter().filter_map(Slot::retry_at).fold(Instant::now() + TICK, Instant::min);
        tokio::select! {
            _ = link.changed() => {}
            _ = health.changed() => {}
            _ = joining.changed() => {}
            _ = programs.changed() => {}
            _ = futures_util::future::select_all(node.slots.iter().map(|slot| Box::pin(slot.exited()))) => {}
            () = tokio::time::sleep_until(next.into()) => {}
        }
    }
}

impl NodeLoop<'_> {
    fn turn(&mut self) {
        let agent = self.agent;
        self.slots.iter_mut().for_each(Slot::reap);
        let taken = self.take_state();
        let is_current = matches!(taken, Ok(true));
        agent.note("state", taken.map(drop));
        let rendering = self.render();
        let is_rendered = rendering.is_ok();
        agent.note("files", rendering);
        let components = self.supervise(is_rendered, is_current);
        let rotated = self
            .slots
            .iter()
            .try_for_each(Slot::rotate_log)
            .and(logs::rotate(&agent.layout.log("agent"), logs::ROTATE_AT));
        agent.note("logs", rotated.map_err(Into::into));

        let (health, copy) = (agent.health.borrow(), agent.copy.borrow());
        update(&agent.report, |report| {
            report.components = components;
            let api_pid = report.component(Component::ApiServer).and_then(|api| api.pid);
            report.served = health
                .get(&Component::ApiServer)
                .filter(|health| Some(health.pid) == api_pid)
                .and_then(|health| health.served.clone());
            report.repairs = self.renderer.repairs().to_vec();
            if is_rendered {
                (report.generation, report.identity_digest) =
                    (copy.state.generation, copy.state.identity_digest.clone());
            }
        });
    }

    /// Adopts what etcd holds. Returns whether the state in hand is now known to be the latest.
    fn take_state(&mut self) -> Result<bool> {
        let link = self.agent.link.borrow();
        let live = link.as_ref().ok().map(|link| &link.snapshot.state);
        let mut copy = self.agent.copy.borrow().clone();
        // Only the founding copy permits a first start of etcd, so it stays until that has happened.
        let live = live.filter(|_| !copy.state.is_founding() || has_etcd_data(&self.agent.layout));
        let changed = live.filter(|&state| *state != copy.state);
        if changed.is_some() || self.derived_at.elapsed() > RENEWAL_CHECK {
            if let Some(state) = changed {
                copy = self.next_copy(&copy, state)?;
            }
            let identity =
                seal::open_identity(&copy.identity, &self.agent.node.opening_key, &copy.state.identity_digest);
            let identity = identity.context("cannot open the cluster's keys")?;
            self.renderer.derive(&copy, &identity)?;
            self.derived_at = Instant::now();
            update(&self.agent.copy, |held| *held = copy);
            update(&self.agent.keys, |held| *held = Keys { identity, leaves: self.renderer.leaves().clone() });
        }
        Ok(live.is_some())
    }

    fn next_copy(&self, copy: &StateCopy, state: &ClusterState) -> Result<StateCopy> {
        ensure!(
            (&state.id, state.epoch) == (&copy.state.id, copy.state.epoch),
            "etcd holds the state of another cluster"
        );
        let entry = state.master(&self.agent.host().id);
        Ok(StateCopy {
            state: state.clone(),
            identity: entry.map_or(&copy.identity, |master| &master.identity).clone(),
            has_joined: copy.has_joined || entry.is_some_and(|master| master.phase == Phase::Active),
        })
    }

    fn render(&mut self) -> Result<()> {
        let mut exposures = Vec::new();
        let outcome = self.renderer.pass(&mut exposures);
        let health = self.agent.health.borrow();
        for slot in &mut self.slots {
            let component = slot.component;
            exposures
                .iter()
                .filter(|exposure| exposure.readers.contains(&component))
                .for_each(|exposure| slot.expose(exposure.since));
            if outcome.is_ok() {
                slot.prove(health.get(&component));
            }
        }
        outcome
    }

    fn supervise(&mut self, rendered: bool, current: bool) -> BTreeMap<String, ComponentReport> {
        let agent = self.agent;
        let (copy, health, host) = (agent.copy.borrow(), agent.health.borrow(), agent.host());
        let etcd = supervise::etcd_start(
            &copy.state,
            host,
            has_etcd_data(&agent.layout),
            agent.joining.borrow().admitted.as_deref(),
        );
        let observed: BTreeMap<_, _> =
            self.slots.iter().map(|slot| (slot.component, slot.observe(health.get(&slot.component)))).collect();
        let node = supervise::Node {
            phase: copy.state.phase_of(&host.id),
            halted: matches!(agent.standing(), Standing::Halted(_)),
            rendered,
            current,
            etcd: &etcd,
            processes: &|component| observed[&component],
        };
        let context = commands::Context { layout: &agent.layout, state: &copy.state, host, etcd: &etcd };
        let act = |slot: &mut Slot| {
            let component = slot.component;
            let mut waiting = None;
            match supervise::action(component, &node) {
                Action::Keep => {}
                Action::Stop => slot.stop(),
                Action::Kill => slot.kill(),
                Action::Wait(reason) => waiting = Some(reason.to_string()),
                Action::Start => match Program::of(component)
                    .map_or_else(|| Ok(agent.program.clone()), |program| agent.programs.path(program))
                {
                    Ok(program) => slot.start(&program, &commands::arguments(component, &context)),
                    Err(reason) => waiting = Some(reason),
                },
            }
            (component.to_string(), slot.report(health.get(&component), waiting))
        };
        self.slots.iter_mut().map(act).collect()
    }
}
