//! Requesting a rollout through the Cluster resource, and following it to its end.

use anyhow::{Result, bail};
use barque_core::Invalid;
use barque_core::state::Phase;
use barque_core::state::report::{ClusterStatus, MasterStatus};
use barque_core::state::rollout::{ChangeStatus, Consent, Course, Kind, Requests};
use barque_core::types::names::Name;
use barque_plan::health::status;
use jiff::SignedDuration;

use crate::cluster::client::{ClusterClient, Stalled};
use crate::cluster::served_certificate::served_at;
use crate::terminal::{interrupt, ui};

const CARRYING_ON: &str = "The control-plane nodes carry on by themselves. Run this command again to follow them";

#[derive(clap::Args)]
#[command(next_help_heading = "The change")]
pub struct ChangeOptions {
    /// Do not wait for this node, which is off; it catches up when it returns
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    pub skip: Vec<Name>,
    /// Stop waiting after this long without progress; the rollout itself carries on
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = barque_core::config::duration)]
    pub timeout: SignedDuration,
    /// Print the plan, but change nothing
    #[arg(long)]
    pub dry_run: bool,
}

/// What a command answers when a change waits for consent.
#[derive(Clone, Copy)]
pub enum Answer {
    None,
    /// Consents only to the pause or halt that has this mark.
    Once(u64),
    Always,
}

pub enum Ending {
    Done,
    Paused(Box<ChangeStatus>),
}

impl ClusterClient<'_> {
    /// Returns once no change of this kind is left. `check` ends that early if the request no longer stands.
    pub async fn follow(
        &mut self,
        kind: Kind,
        options: &ChangeOptions,
        answer: Answer,
        check: impl Fn(&ClusterStatus) -> Result<()>,
    ) -> Result<Ending> {
        let _notice = interrupt::notice(CARRYING_ON.into());
        let mut ending = Ending::Done;
        let mut announced = String::new();
        let followed = self.watch(options.timeout.unsigned_abs(), async |api, found, cluster| {
            let Some(change) =
                cluster.change.as_ref().filter(|change| change.kind == kind || cluster.queued.contains(&kind))
            else {
                return Ok(cluster.queued.contains(&kind).then(|| "waiting for a control-plane node to begin".into()));
            };
            check(cluster)?;
            let step = change.step();
            if step != announced && change.kind == kind {
                ui::say(&ui::sentence(&step));
            }
            announced = step;
            let consents = change.kind == kind
                && match answer {
                    Answer::None => false,
                    Answer::Once(mark) => mark == change.rollout_details.mark,
                    Answer::Always => change.course == Course::Forward,
                };
            // --skip applies only to this command's rollout. One that runs ahead of it may need those nodes.
            let skipped = options.skip.iter().filter(|_| change.kind == kind);
            let mut requests =
                Requests { skip: skipped.map(|node| (node.clone(), change.number)).collect(), ..Requests::default() };
            match &change.rollout_details.dependents {
                Some(_) if consents => {
                    requests.consent = Some(Consent {
                        mark: change.rollout_details.mark,
                        restart_pods: matches!(answer, Answer::Always),
                    })
                }
                Some(_) if let Some(halt) = status::halt(cluster) => bail!(halt),
                Some(_) if change.kind != kind => bail!(
                    "{} is paused, and goes first. Finish it with `barque rotate --continue`; this request is saved",
                    change.title()
                ),
                Some(_) => {
                    ending = Ending::Paused(Box::new(change.clone()));
                    return Ok(None);
                }
                None => {}
            }
            let mut wanted = found.clone();
            wanted.edit_requests(|held| {
                held.skip.extend(requests.skip);
                held.consent = requests.consent.or(held.consent);
            })?;
            if wanted.requests.parse().ok() != found.requests.parse().ok() {
                api.replace_cluster(&wanted).await?;
            }
            let ahead = if change.kind == kind { String::new() } else { format!("{} goes first; ", change.title()) };
            let waiting_for =
                Some(change.rollout_details.waiting_for.as_str()).filter(|text| !text.is_empty()).unwrap_or("working");
            Ok(Some(format!("{ahead}step {}: {waiting_for}", change.at + 1)))
        });
        match followed.await {
            Err(error) if error.is::<Stalled>() => {
                let skippable = if barque_plan::rollout::may_skip_masters(kind) { "node" } else { "worker" };
                bail!("{error}\n{CARRYING_ON}; --skip NODE goes on without a {skippable} that is off")
            }
            outcome => outcome.map(|()| ending),
        }
    }

    /// Asks for one more change of this kind, unless one is under way: a rerun then follows that one.
    pub async fn request(&mut self, kind: Kind) -> Result<()> {
        let edited = self.edit(|found, cluster| {
            Ok(found.edit_requests(|requests| {
                let count = requests.counts.get(&kind).copied().unwrap_or(0);
                let is_asked = count > cluster.begun.get(&kind).copied().unwrap_or(0);
                if !is_asked && !is_underway(cluster, kind) {
                    requests.counts.insert(kind, count + 1);
                }
            })?)
        });
        edited.await.map(drop)
    }
}

pub fn is_underway(cluster: &ClusterStatus, kind: Kind) -> bool {
    cluster.queued.contains(&kind) || cluster.change.as_ref().is_some_and(|change| change.kind == kind)
}

/// Warns if the control plane is too small to keep serving through a rollout that restarts it.
pub fn announce_outage(cluster: &ClusterStatus) {
    match cluster.masters.iter().filter(|master| master.phase == Phase::Active).count() {
        1 => {
            ui::warn("with one control-plane node, the API is down for some seconds at each restart. Pods keep running")
        }
        2 => ui::warn(
            "with two control-plane nodes, the API is down for some seconds whenever etcd restarts. Pods keep running",
        ),
        _ => {}
    }
}

impl ChangeOptions {
    pub fn check(&self, kind: Kind, cluster: &ClusterStatus) -> Result<(), Invalid> {
        match cluster.masters.iter().find(|master| self.skip.contains(&master.name)) {
            Some(master) if !barque_plan::rollout::may_skip_masters(kind) => Err(Invalid(format!(
                "every control-plane node must take part in this rotation, or it could lock itself out or lose \
                 Secrets. Bring {0} back, or run `barque node remove {0}`",
                master.name
            ))),
            _ => Ok(()),
        }
    }

    /// For a change of Kubernetes's minor version. A node without its agent would go on serving the old version, and
    /// the balancers would send newer controllers and kubelets to it.
    pub async fn check_skipped_are_off(&self, cluster: &ClusterStatus) -> Result<(), Invalid> {
        let is_passed_over = |master: &&MasterStatus| self.skip.contains(&master.name) && master.report.is_none();
        for master in cluster.masters.iter().filter(is_passed_over) {
            if served_at(&master.api).await.is_ok() {
                return Err(Invalid(format!(
                    "{} cannot be skipped, because its API server still runs. Start its agent with `systemctl start \
                     barque`, or turn the host off",
                    master.name
                )));
            }
        }
        Ok(())
    }
}
