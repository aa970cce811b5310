//! Runs the rollout and supervision planners against a model of three control-plane nodes and two workers, under random
//! crashes, absences and requests.

use std::collections::{BTreeMap, BTreeSet};

use barque_core::component::Component;
use barque_core::spec::ClusterSpec;
use barque_core::spec::extra_args::Arg;
use barque_core::state::report::{ComponentReport, Report};
use barque_core::state::rollout::{Consent, Course, Kind, Position, Progress, Stage};
use barque_core::state::{ClusterState, Phase, Snapshot};
use barque_core::types::names::Name;
use barque_core::types::version::Version;
use jiff::Timestamp;
use proptest::prelude::*;

use super::stages::{RolloutStep, Wait};
use super::{Edit, disruption_lock, stages};
use crate::components::definition::Definition;
use crate::etcd::start::EtcdStart;
use crate::objects::nodes::Nodes;
use crate::samples;
use crate::supervise::{self, Action};

const MASTERS: usize = 3;
const NODES: usize = 5;
const COMPONENTS: [Component; 3] = [Component::ETCD, Component::API_SERVER, Component::CONTROLLER_MANAGER];
const BAD_FLAG: &str = "bad";

/// One key stands for whichever kind is being rotated.
#[derive(Debug, Clone, PartialEq)]
struct Keys {
    signer: u64,
    trusted: BTreeSet<u64>,
}

impl Keys {
    fn enter(&mut self, stage: Stage, new_key: u64) {
        use Stage::*;
        match stage {
            TrustNew => {
                self.trusted.insert(new_key);
            }
            UseNew => self.signer = new_key,
            DropOld => self.trusted = [self.signer].into(),
            Fetch
            | Backup
            | Trial
            | EtcdCheck
            | Dns
            | ApiServers
            | Controllers
            | Nodes
            | Renew
            | PublishCa
            | RefreshTokens
            | RewriteSecrets
            | Pause
            | RestartPods
            | PauseForUnmanagedNodes
            | ForgetOld
            | Drain
            | LeaveService
            | Reboot
            | ProveHealthy
            | Uncordon
            | EncryptNew
            | RequireEncryption
            | AcceptPlain
            | WritePlain
            | KubeletTrust => {}
        }
    }
}

/// What a process was started with.
#[derive(Debug, Clone, PartialEq)]
struct Stamp {
    keys: Keys,
    version: Version,
    flags: Vec<String>,
}

#[derive(Default)]
struct Machine {
    is_off: bool,
    lacks_agent: bool,
    /// Each running process, and whether it is ready.
    processes: BTreeMap<Component, (Stamp, bool)>,
    kubelet: Option<Version>,
    /// barque itself stopped its API server, which is not back yet.
    is_disrupted: bool,
    failure: Option<u64>,
}

#[derive(Debug, Clone)]
enum Event {
    Act(usize),
    KillAgent(usize),
    PowerOff(usize),
    /// Its lease runs out, if its agent is gone.
    Expire(usize),
    Return(usize),
    Skip(usize),
    Request(Kind),
    Settings {
        minor: u16,
        flag: &'static str,
    },
    Maintenance(usize, bool),
}

struct World {
    snapshot: Snapshot,
    nodes: Nodes,
    keys: Keys,
    machines: [Machine; NODES],
}

fn name(at: usize) -> Name {
    ["m1", "m2", "m3", "w1", "w2"][at].parse().unwrap()
}

impl World {
    fn new() -> Self {
        let snapshot = Snapshot {
            state: samples::state(3),
            state_revision: 1,
            reports: BTreeMap::new(),
            reachability_checks: BTreeMap::new(),
        };
        let nodes = (MASTERS..NODES)
            .map(|at| (name(at).to_string(), samples::node(name(at).as_str(), "10.0.1.1", "10.244.1.0/24").into()))
            .collect();
        let mut world =
            Self { snapshot, nodes, keys: Keys { signer: 0, trusted: [0].into() }, machines: Default::default() };
        (0..4 * NODES).for_each(|round| world.act(round % NODES));
        world
    }

    fn write(&mut self, change: impl FnOnce(&mut ClusterState)) {
        change(&mut self.snapshot.state);
        self.snapshot.state.generation += 1;
    }

    fn commit(&mut self, edit: &Edit) {
        let mark = self.snapshot.state.changes.mark();
        let next = edit.apply(&self.snapshot.state, Timestamp::UNIX_EPOCH);
        let entered =
            next.changes.current.as_ref().filter(|change| change.mark != mark).and_then(|change| change.stage());
        if let Some(stage) = entered {
            self.keys.enter(stage, next.changes.count);
        }
        self.write(|state| *state = next);
    }

    fn act(&mut self, at: usize) {
        if self.machines[at].is_off || self.machines[at].lacks_agent {
            return;
        }
        let state = &self.snapshot.state;
        let is_moved = state.changes.current.as_ref().is_some_and(|change| change.has_moved(Stage::Nodes, &name(at)));
        let progress = Progress {
            position: Position { mark: state.changes.mark(), is_moved, ..Position::default() },
            ..Progress::default()
        };
        self.machines[at].kubelet = Some(state.spec_for(Stage::Nodes, Some(&name(at))).version);
        if at >= MASTERS {
            std::sync::Arc::make_mut(self.nodes.get_mut(name(at).as_str()).unwrap()).progress = Some(progress);
            return;
        }
        self.supervise(at, progress);
        if let Some(edit) = disruption_lock::step(&self.snapshot) {
            return self.commit(&edit);
        }
        if stages::leader(&self.snapshot) != Some(&self.snapshot.state.masters[at].host) {
            return;
        }
        match stages::step(&self.snapshot, &self.nodes) {
            RolloutStep::Edit(edit) => self.commit(&edit),
            RolloutStep::Task(task) => self.commit(&task.done()),
            RolloutStep::Wait(Wait::Consent) => self.write(|state| {
                state.changes.requests.consent = Some(Consent { mark: state.changes.mark(), restart_pods: true })
            }),
            RolloutStep::Wait(Wait::Halted) => self.write(|state| state.changes.wanted = Some(state.spec.clone())),
            RolloutStep::Idle | RolloutStep::Wait(_) => {}
        }
    }

    fn supervise(&mut self, at: usize, progress: Progress) {
        let machine = &mut self.machines[at];
        let state = &self.snapshot.state;
        let host = &state.masters[at].host;
        machine.failure.take_if(|mark| *mark != state.changes.mark());
        if machine.processes.get(&Component::API_SERVER).is_some_and(|(stamp, _)| stamp.flags == [BAD_FLAG]) {
            machine.processes.remove(&Component::API_SERVER);
            machine.failure = state
                .changes
                .current
                .as_ref()
                .filter(|change| change.course == Course::Forward)
                .map(|change| change.mark);
        }
        let moved_as = Some(&host.name).filter(|_| machine.failure.is_none());
        let wanted = BTreeMap::from(COMPONENTS.map(|component| {
            let spec = state.spec_for(definition(component).stage, moved_as);
            let flags = spec.extra_args(component).unwrap().0.iter().map(|arg| arg.name.clone()).collect();
            (
                component,
                Stamp {
                    keys: self.keys.clone(),
                    version: if component == Component::ETCD { Version::default() } else { spec.version },
                    flags,
                },
            )
        }));
        machine.processes.values_mut().for_each(|(_, is_ready)| *is_ready = true);
        let observe = |processes: &BTreeMap<Component, (Stamp, bool)>, component| {
            let found = processes.get(&component);
            let ready = found.is_some_and(|it| it.1);
            let outdated = found.is_some_and(|it| it.0 != wanted[&component]);
            supervise::Process { running: found.is_some(), ready, outdated, ..Default::default() }
        };
        let node = supervise::ControlPlane {
            founds_alone: false,
            phase: Some(Phase::Active),
            halted: false,
            keeps_etcd_for_peers: false,
            rendered: true,
            current: true,
            may_disrupt: disruption_lock::may_disrupt(host, &self.snapshot),
            is_in_maintenance: disruption_lock::is_in_maintenance(host, state),
            must_hand_over: false,
            has_short_lived_leaves: false,
            etcd: &EtcdStart::Resume,
            processes: &|component| observe(&machine.processes, component),
        };
        for (component, action) in
            COMPONENTS.map(|component| (component, supervise::action(definition(component), &node)))
        {
            match action {
                Action::Start => _ = machine.processes.insert(component, (wanted[&component].clone(), false)),
                Action::Stop | Action::Restart => {
                    machine.is_disrupted |= component != Component::CONTROLLER_MANAGER;
                    machine.processes.remove(&component);
                }
                _ => {}
            }
        }
        let seen = COMPONENTS.map(|component| (component.to_string(), observe(&machine.processes, component)));
        machine.is_disrupted &= !(seen[0].1.ready && seen[1].1.ready);
        let report = Report {
            generation: state.generation,
            outdated: seen.iter().filter(|(_, process)| process.outdated).map(|(name, _)| name.clone()).collect(),
            is_settled: seen.iter().all(|(_, process)| process.ready && !process.outdated),
            components: seen
                .map(|(name, process)| (name, ComponentReport { ready: process.ready, ..Default::default() }))
                .into(),
            failure: machine.failure.map(|mark| (mark, "it fails".into())),
            progress,
            ..Report::default()
        };
        self.snapshot.reports.insert(host.id.clone(), report);
    }

    fn ask_for(&mut self, minor: u16, flag: &str) {
        let mut spec = ClusterSpec { version: Version::new(1, minor, 3), ..self.snapshot.state.spec.clone() };
        spec.api_server.extra_args.0 = vec![Arg::new(Component::API_SERVER, flag, "").unwrap()];
        self.write(|state| {
            state.changes.wanted = (spec != state.spec
                || state.changes.current.as_ref().is_some_and(|change| change.to.is_some()))
            .then_some(spec)
        });
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Act(at) => self.act(at),
            Event::KillAgent(at) => self.machines[at].lacks_agent = true,
            Event::PowerOff(at) => self.machines[at] = Machine { is_off: true, ..Machine::default() },
            Event::Expire(at) if self.machines[at].is_off || self.machines[at].lacks_agent => {
                self.snapshot.reports.remove(&samples::host(at as u8 + 1).id);
            }
            Event::Return(at) => {
                (self.machines[at].is_off, self.machines[at].lacks_agent) = (false, false);
                self.write(|state| _ = state.changes.requests.skip.remove(&name(at)));
            }
            Event::Skip(at) if self.machines[at].is_off => {
                self.write(|state| _ = state.changes.requests.skip.insert(name(at), state.changes.count))
            }
            Event::Request(kind) => self.write(|state| *state.changes.requests.counts.entry(kind).or_default() += 1),
            Event::Settings { minor, flag } => self.ask_for(minor, flag),
            Event::Maintenance(at, true) => self.write(|state| _ = state.changes.requests.maintenance.insert(name(at))),
            Event::Maintenance(at, false) => {
                self.write(|state| _ = state.changes.requests.maintenance.remove(&name(at)))
            }
            Event::Expire(_) | Event::Skip(_) => {}
        }
        self.check();
    }

    fn check(&self) {
        assert!(
            self.machines.iter().filter(|machine| machine.is_disrupted).count() <= 1,
            "two control-plane nodes are disrupted"
        );
        let running = |component| {
            self.machines.iter().filter_map(move |machine| machine.processes.get(&component)).map(|(stamp, _)| stamp)
        };
        for server in running(Component::API_SERVER).filter(|server| server.flags != [BAD_FLAG]) {
            assert!(
                running(Component::API_SERVER).all(|other| server.keys.trusted.contains(&other.keys.signer)),
                "one control-plane node refuses what another issues"
            );
            let clients = self
                .machines
                .iter()
                .filter_map(|machine| machine.kubelet)
                .chain(running(Component::CONTROLLER_MANAGER).map(|stamp| stamp.version));
            assert!(clients.max() <= Some(server.version), "something is newer than an API server");
        }
    }

    fn is_at_rest(&self) -> bool {
        let changes = &self.snapshot.state.changes;
        let is_settled = self
            .snapshot
            .reports
            .values()
            .all(|report| report.is_settled && report.generation == self.snapshot.state.generation);
        changes.current.is_none()
            && changes.queued().is_empty()
            && self.snapshot.state.disruption_lock.is_none()
            && is_settled
    }
}

fn event() -> impl Strategy<Value = Event> {
    let kinds = vec![Kind::Certificates, Kind::ServiceAccountKey, Kind::EncryptionKey, Kind::Ca];
    prop_oneof![
        120 => (0..NODES).prop_map(Event::Act),
        2 => (0..NODES).prop_map(Event::KillAgent),
        2 => (0..NODES).prop_map(Event::PowerOff),
        6 => (0..MASTERS).prop_map(Event::Expire),
        10 => (0..NODES).prop_map(Event::Return),
        4 => (0..NODES).prop_map(Event::Skip),
        1 => prop::sample::select(kinds).prop_map(Event::Request),
        2 => (33..=34u16, prop::sample::select(vec!["a", "b", BAD_FLAG]))
            .prop_map(|(minor, flag)| Event::Settings { minor, flag }),
        3 => (0..MASTERS, prop::bool::weighted(0.2)).prop_map(|(at, is_wanted)| Event::Maintenance(at, is_wanted)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn every_schedule_is_safe_and_ends(schedule in prop::collection::vec(event(), 0..400)) {
        let mut world = World::new();
        schedule.into_iter().for_each(|event| world.happen(event));
        for at in 0..NODES {
            [Event::Return(at), Event::Maintenance(at, false)].into_iter().for_each(|event| world.happen(event));
        }
        for _ in 0..1000 {
            (0..NODES).for_each(|at| world.happen(Event::Act(at)));
            if world.is_at_rest() {
                break;
            }
        }
        let next = stages::step(&world.snapshot, &world.nodes);
        prop_assert!(world.is_at_rest(), "{:?}\n{:?}", world.snapshot.state.changes, next);
        prop_assert_eq!((disruption_lock::step(&world.snapshot), next), (None, RolloutStep::Idle));
        prop_assert_eq!(&world.keys.trusted, &BTreeSet::from([world.keys.signer]));
    }
}

#[test]
#[should_panic(expected = "one control-plane node refuses what another issues")]
fn the_checks_catch_a_stage_that_is_left_too_early() {
    let mut world = World::new();
    [Edit::Begin(Kind::ServiceAccountKey), Edit::Advance].iter().for_each(|edit| world.commit(edit));
    (0..100).for_each(|round| world.happen(Event::Act(round % NODES)));
}

fn definition(component: Component) -> &'static Definition {
    crate::components::named(component.name()).unwrap()
}
