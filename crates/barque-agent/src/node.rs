//! The node loop: takes in the state, renders it, and runs the components.
//!
//! One loop does all three, so that no component starts between a change and its rendering.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use barque_core::layout::Layout;
use barque_core::node::Host;
use barque_core::process::Component;
use barque_core::report::Standing;
use barque_core::state::{ClusterState, Phase, StateCopy};
use barque_host::files;
use barque_pki::seal;
use barque_plan::certificates::NODE_CLIENT;
use barque_plan::{commands, node_settings, supervise};

use crate::agent::{Agent, Keys};
use crate::base::{Access, update};
use crate::render::Renderer;
use crate::slots::Slots;

const RENEWAL_CHECK: Duration = Duration::from_secs(60);

pub(crate) fn has_etcd_data(layout: &Layout) -> bool {
    // A folder that cannot be listed may well hold data, and must not be founded over.
    files::list(&layout.etcd_data().join("member/wal"))
        .map_or(true, |files| files.iter().any(|file| file.extension().is_some_and(|kind| kind == "wal")))
}

struct NodeLoop<'a> {
    agent: &'a Agent,
    renderer: Renderer,
    slots: Slots<'a>,
    derived_at: Instant,
}

pub(crate) async fn run(agent: &Agent, renderer: Renderer) -> ! {
    let slots = Slots::new(agent, Component::OF_MASTER);
    let mut node = NodeLoop { agent, renderer, slots, derived_at: Instant::now() };
    let (mut link, mut joining) = (agent.link.subscribe(), agent.joining.subscribe());
    loop {
        node.turn();
        tokio::select! {
            _ = link.changed() => {}
            _ = joining.changed() => {}
            () = node.slots.changed() => {}
        }
    }
}

/// What this master's own kubelet runs on.
pub(crate) fn access(copy: &StateCopy, keys: &Keys, host: &Host, is_halted: bool) -> Access {
    Access {
        settings: node_settings::of(&copy.state, &keys.identity.cluster_ca.trusted),
        credentials: keys.leaves[NODE_CLIENT].clone(),
        is_member: !is_halted && copy.state.phase_of(&host.id) == Some(Phase::Active),
    }
}

impl NodeLoop<'_> {
    fn turn(&mut self) {
        let agent = self.agent;
        self.slots.reap();
        let taken = self.take_state();
        let is_current = matches!(taken, Ok(true));
        agent.note("state", taken.map(drop));
        let is_rendered = self.slots.render("files", self.renderer.wanted());
        self.supervise(is_rendered, is_current);

        let (health, copy) = (agent.health.borrow(), agent.copy.borrow());
        update(&agent.access, |held| {
            *held = access(&copy, &agent.keys.borrow(), agent.host(), matches!(agent.standing(), Standing::Halted(_)))
        });
        update(&agent.report, |report| {
            let api_pid = report.component(Component::ApiServer).and_then(|api| api.pid);
            report.served = health
                .get(&Component::ApiServer)
                .filter(|health| Some(health.pid) == api_pid)
                .and_then(|health| health.served.clone());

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

    fn supervise(&mut self, rendered: bool, current: bool) {
        let agent = self.agent;
        let (copy, host, observed) = (agent.copy.borrow(), agent.host(), self.slots.observe());
        let etcd = supervise::etcd_start(
            &copy.state,
            host,
            has_etcd_data(&agent.layout),
            agent.joining.borrow().admitted.as_deref(),
        );
        let node = supervise::Node {
            phase: copy.state.phase_of(&host.id),
            halted: matches!(agent.standing(), Standing::Halted(_)),
            rendered,
            current,
            etcd: &etcd,
            processes: &|component| observed[&component],
        };
        let context = commands::Context { layout: &agent.layout, state: &copy.state, host, etcd: &etcd };
        self.slots
            .act(|component| supervise::action(component, &node), |component| commands::arguments(component, &context));
    }
}
