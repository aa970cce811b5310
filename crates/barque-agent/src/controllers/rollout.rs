//! Takes a rollout through its stages. `barque_plan::rollout::stages` decides each step, and only the rollout leader
//! carries them out. What a rollout waits for is published here, and `barque status` shows it.

mod context;
mod pods;
mod programs;
mod tasks;
mod trial;

use barque_artifacts::ProgramResolver;
use barque_cluster::api::Api;
use barque_core::node::NodeRecord;
use barque_core::node::layout::Layout;
use barque_core::state::rollout::{Change, RolloutDetails};
use barque_plan::objects::nodes::Nodes;
use barque_plan::rollout::stages::{RolloutStep, Task, Wait};
use barque_plan::rollout::{Edit, reboot, stages};
use context::{RETRY, TaskContext};
use tokio::sync::watch::{Receiver, Sender};

use crate::channel::{changed, publish};
use crate::outputs::{EtcdWatch, Keys, LiveState};

pub(super) struct RolloutController<'a> {
    pub layout: &'a Layout,
    pub node: &'a NodeRecord,
    pub keys: &'a Keys,
    pub program_resolver: &'a ProgramResolver,
    pub api: &'a Api,
    pub etcd: Receiver<EtcdWatch>,
    pub nodes: Receiver<Option<Nodes>>,
    /// What the rollout waits for, while this control-plane node leads it.
    pub output: &'a Sender<Option<RolloutDetails>>,
}

/// Clears the output when the controller stops, so that nobody reads a stale one.
impl Drop for RolloutController<'_> {
    fn drop(&mut self) {
        publish(self.output, None);
    }
}

impl RolloutController<'_> {
    pub async fn run(mut self) -> ! {
        loop {
            let made = match self.plan() {
                Some((live, RolloutStep::Edit(edit))) => live.commit_rollout(edit, self.node).await,
                Some((live, RolloutStep::Task(task))) => match self.perform(&live, &task).await {
                    Some((live, edit)) => live.commit_rollout(edit, self.node).await,
                    None => continue,
                },
                Some((live, RolloutStep::Wait(wait))) => self.show_wait(&live, &wait).await,
                Some((_, RolloutStep::Idle)) | None => {
                    publish(self.output, None);
                    Ok(())
                }
            };
            tokio::select! {
                () = changed(&mut self.etcd) => {}
                () = changed(&mut self.nodes) => {}
                () = tokio::time::sleep(RETRY), if made.is_err() || self.has_deadline() => {}
            }
        }
    }

    /// `None` while another control-plane node leads the rollout.
    fn plan(&self) -> Option<(LiveState, RolloutStep)> {
        let live =
            self.etcd.borrow().current().filter(|live| stages::leader(&live.snapshot) == Some(&self.node.host))?;
        let step = stages::step(&live.snapshot, self.nodes.borrow().as_ref()?);
        let activity = self.output.borrow().as_ref().map(|shown| shown.waiting_for.clone()).unwrap_or_default();
        let step = reboot::with_deadline(step, &live.snapshot.state.changes, &activity, jiff::Timestamp::now());
        Some((live, step))
    }

    /// Only a reboot gives up by itself, so only then does the plan depend on the time.
    fn has_deadline(&self) -> bool {
        self.etcd.borrow().live.as_ref().is_ok_and(|live| change(live).is_some_and(|change| change.node.is_some()))
    }

    fn show(&self, live: &LiveState, waiting_for: String, dependents: Option<Vec<String>>) {
        let nodes =
            self.nodes.borrow().as_ref().map(|nodes| stages::node_steps(&live.snapshot, nodes)).unwrap_or_default();
        let rollout_details =
            RolloutDetails { mark: live.snapshot.state.changes.mark(), waiting_for, nodes, dependents };
        publish(self.output, Some(rollout_details));
    }

    async fn show_wait(&self, live: &LiveState, wait: &Wait) -> anyhow::Result<()> {
        let shown = self
            .output
            .borrow()
            .clone()
            .filter(|rollout_details| rollout_details.mark == live.snapshot.state.changes.mark());
        let dependents = match (wait, shown.and_then(|rollout_details| rollout_details.dependents), change(live)) {
            (Wait::Consent, Some(known), _) => Some(known),
            (Wait::Consent, None, Some(change)) => {
                let unmanaged = self
                    .nodes
                    .borrow()
                    .iter()
                    .flatten()
                    .filter(|(_, node)| !node.has_agent)
                    .map(|(name, _)| name.clone())
                    .collect();
                Some(pods::dependents(self.api, change, unmanaged).await?)
            }
            // Nothing is in motion any more, which is what a command waits for before it gives up.
            (Wait::Halted, ..) => Some(Vec::new()),
            _ => None,
        };
        self.show(live, wait.to_string(), dependents);
        Ok(())
    }

    /// The edit that the task's end calls for; `None` if the plan moved on meanwhile.
    async fn perform(&self, live: &LiveState, task: &Task) -> Option<(LiveState, Edit)> {
        let mark = live.snapshot.state.changes.mark();
        let still_planned = || {
            let is_same = |(live, step): &(LiveState, RolloutStep)| {
                live.snapshot.state.changes.mark() == mark && *step == RolloutStep::Task(task.clone())
            };
            self.plan().filter(is_same).map(|(live, _)| live)
        };
        let Self { layout, node, keys, program_resolver, api, .. } = *self;
        let context =
            TaskContext { layout, node, keys, program_resolver, api, activity: Sender::new("working".into()) };
        let mut etcd = self.etcd.clone();
        let mut activity = context.activity.subscribe();
        let follow = async {
            while let Some(live) = still_planned() {
                self.show(&live, activity.borrow_and_update().clone(), None);
                tokio::select! {
                    () = changed(&mut etcd) => {}
                    () = changed(&mut activity) => {}
                    () = tokio::time::sleep(RETRY), if self.has_deadline() => {}
                }
            }
        };
        let work = async {
            loop {
                let latest = self.etcd.borrow().current();
                match tasks::run(&context, latest.as_ref().unwrap_or(live), change(live)?, task).await {
                    Ok(edit) => return Some(edit),
                    Err(error) => context.say(format!("trying again after: {}", barque_core::causes(error.as_ref()))),
                }
                tokio::time::sleep(RETRY).await;
            }
        };
        tokio::select! {
            () = follow => None,
            edit = work => still_planned().zip(edit),
        }
    }
}

fn change(live: &LiveState) -> Option<&Change> {
    live.snapshot.state.changes.current.as_ref()
}

#[cfg(test)]
mod tests {
    use barque_core::state::rollout::Kind;
    use jiff::Timestamp;

    use super::*;
    use crate::testing::*;

    #[tokio::test(start_paused = true)]
    async fn the_leader_publishes_what_the_rollout_waits_for_until_it_stops() {
        let fixture = Fixture::new(3);
        let (api, _) = fixture.api(|_| None);
        let etcd = constant(fixture.live(|snapshot| {
            snapshot.state = Edit::Begin(Kind::Certificates).apply(&snapshot.state, Timestamp::now());
            snapshot.reports.remove(&snapshot.state.masters[2].host.id);
        }));
        let output = Sender::default();
        let controller = RolloutController {
            layout: &fixture.local.layout,
            node: &fixture.local.node,
            keys: &fixture.control_plane.keys,
            program_resolver: &fixture.local.program_resolver(),
            api: &api,
            etcd,
            nodes: constant(Some(Nodes::new())),
            output: &output,
        };
        let script = async {
            pass(1).await;
            assert!(output.borrow().as_ref().unwrap().waiting_for.starts_with("waiting for m3: it is off"));
        };
        while_running(controller.run(), script).await;
        assert_eq!(*output.borrow(), None);
    }
}
