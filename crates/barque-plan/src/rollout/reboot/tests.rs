//! A simulated cluster, rebooted by the real planners.

use barque_core::state::reboots::RebootRequest;
use barque_core::state::rollout::Progress;
use barque_core::types::period::Period;
use jiff::SignedDuration;
use proptest::prelude::*;

use super::*;
use crate::rollout::stages;
use crate::samples;

const ALL: [&str; 4] = ["m1", "m2", "m3", "w1"];

struct World {
    snapshot: Snapshot,
    nodes: Nodes,
    now: Timestamp,
    /// The hosts that are off. Their last reports linger.
    off: BTreeSet<Name>,
    cordoned: BTreeSet<Name>,
    rebooted: Vec<Name>,
    never_returns: Option<Name>,
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

impl World {
    fn new(never_returns: Option<&str>) -> Self {
        let state = samples::state(3);
        let reports = state.active().map(|host| (host.id.clone(), samples::report(&state, host))).collect();
        let worker = samples::node("w1", "10.0.0.11", "10.244.1.0/24");
        let mut world = Self {
            snapshot: Snapshot { state, state_revision: 1, reports, reachability_checks: Default::default() },
            nodes: [("w1".into(), worker.into())].into(),
            now: Timestamp::UNIX_EPOCH,
            off: BTreeSet::new(),
            cordoned: BTreeSet::new(),
            rebooted: Vec::new(),
            never_returns: never_returns.map(name),
        };
        world.request(1, &ALL);
        world
    }

    fn request(&mut self, number: u64, nodes: &[&str]) {
        let changes = &mut self.snapshot.state.changes;
        let timeout = Period(SignedDuration::from_secs(300));
        changes.requests.reboot =
            Some(RebootRequest { number, nodes: nodes.iter().copied().map(name).collect(), timeout });
        take_request(changes);
    }

    fn commit(&mut self, edit: &Edit) {
        self.snapshot.state = edit.apply(&self.snapshot.state, self.now);
        self.snapshot.state.generation += 1;
    }

    fn lead(&mut self) {
        let step = stages::step(&self.snapshot, &self.nodes);
        match with_deadline(step, &self.snapshot.state.changes, "draining", self.now) {
            RolloutStep::Edit(edit) => self.commit(&edit),
            RolloutStep::Task(task) => {
                match &task {
                    Task::DrainForReboot(node) => self.cordoned.insert(node.clone()),
                    Task::UncordonAfterReboot(node) | Task::UndoDrain(node) => self.cordoned.remove(node),
                    other => panic!("{other:?}"),
                };
                self.commit(&task.done());
            }
            RolloutStep::Idle | RolloutStep::Wait(_) => {}
        }
    }

    fn run_agent(&mut self, node: &Name) {
        if self.never_returns.as_ref() == Some(node) && self.off.contains(node) {
            return;
        }
        self.off.remove(node);
        let state = &self.snapshot.state;
        let position = state.changes.current.as_ref().map(|change| position(change, Some(node))).unwrap_or_default();
        let goes_down = position.reboot.is_some() && !self.rebooted.contains(node);
        let progress = Progress { position, pending: goes_down.then(|| "rebooting".into()), failure: None };
        if let Some(host) = state.host_named(node) {
            let was_serving = self.snapshot.reports[&host.id].is_running(Component::API_SERVER);
            assert!(!goes_down || !was_serving, "{node} goes down while it serves");
            let mut report = samples::report(state, host);
            if disruption_lock::is_in_maintenance(host, state) {
                report.components.insert(Component::API_SERVER.to_string(), Default::default());
                report.is_settled = false;
            }
            report.progress = progress;
            self.snapshot.reports.insert(host.id.clone(), report);
        } else if let Some(worker) = self.nodes.get_mut(node.as_str()).map(std::sync::Arc::make_mut) {
            (worker.progress, worker.is_ready) = (Some(progress), true);
        }
        if goes_down {
            assert!(self.off.is_empty() && self.cordoned.contains(node), "{node} goes down too soon");
            self.off.insert(node.clone());
            self.rebooted.push(node.clone());
        }
    }

    fn act(&mut self, actor: usize) {
        self.now += SignedDuration::from_secs(1);
        match ALL.get(actor) {
            Some(node) => self.run_agent(&name(node)),
            None if actor == ALL.len() => self.lead(),
            None => {
                if let Some(edit) = disruption_lock::step(&self.snapshot) {
                    self.commit(&edit);
                }
            }
        }
    }

    fn settle(&mut self) -> &Reboots {
        (0..900).for_each(|turn| self.act(turn % 6));
        assert_eq!(self.snapshot.state.changes.current, None);
        &self.snapshot.state.changes.reboots
    }
}

proptest! {
    #[test]
    fn each_node_reboots_once_alone_and_drained(schedule in prop::collection::vec(0..6usize, 0..250)) {
        let mut world = World::new(None);
        schedule.into_iter().for_each(|actor| world.act(actor));
        prop_assert_eq!(list(&world.settle().done), "m1, m2, m3, w1");
        prop_assert_eq!(list(&world.rebooted), "m1, m2, m3, w1");
        prop_assert!(world.cordoned.is_empty() && world.snapshot.state.disruption_lock.is_none());
    }

    #[test]
    fn a_cancellation_leaves_no_node_drained(schedule in prop::collection::vec(0..6usize, 0..250)) {
        let mut world = World::new(None);
        schedule.into_iter().for_each(|actor| world.act(actor));
        let before = world.rebooted.len();
        world.request(2, &[]);
        prop_assert_eq!(&world.settle().failure, &None);
        prop_assert!(world.rebooted.len() <= before + 1 && world.cordoned.is_empty());
        prop_assert!(world.snapshot.state.disruption_lock.is_none());
    }
}

#[test]
fn it_stops_at_the_first_node_that_does_not_return() {
    let mut world = World::new(Some("m2"));
    let said = failure(world.settle()).unwrap();
    assert!(said.contains("stopped at m2: after 5m") && said.ends_with("Not rebooted: m3, w1"), "{said}");
    assert_eq!((list(&world.rebooted), list(&world.cordoned)), ("m1, m2".into(), "m2".into()));
}

#[test]
fn an_old_request_is_not_served_again() {
    let mut world = World::new(None);
    world.settle();
    world.request(1, &ALL);
    assert!(world.snapshot.state.changes.queued().is_empty());
}

#[test]
fn the_leader_of_etcd_and_the_commands_own_host_go_late() {
    let mut cluster = samples::status(3);
    cluster.masters[0].report.as_mut().unwrap().leads_etcd = true;
    let nodes = [samples::node("a-worker", "10.0.0.11", "")];
    assert_eq!(list(order(&cluster, &nodes, Some(&name("m2")))), "m3, m1, a-worker, m2");
    assert!(check(&cluster, &nodes, &[name("m1")]).unwrap_err().0.contains("systemd does not run"));
    cluster.maintenance.insert(name("m1"));
    assert!(check(&cluster, &nodes, &[name("m1")]).unwrap_err().0.contains("m1 is in maintenance"));
}
