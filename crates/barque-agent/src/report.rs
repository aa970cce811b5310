//! Puts the other loops' outputs together into the report that `status` and the other control-plane nodes see.

use std::collections::{BTreeMap, BTreeSet};

use barque_core::component::Component;
use barque_core::node::{Id, NodeRecord};
use barque_core::spec::versions::Software;
use barque_core::state::adoption::Serving;
use barque_core::state::report::{AgentInfo, BackupReport, ComponentReport, Report, VirtualIpReport};
use barque_core::state::rollout::{Progress, RolloutDetails};
use barque_core::stored::Format;
use barque_core::types::names::Name;
use barque_core::types::version::Version;
use tokio::sync::watch::{Receiver, Sender};

use crate::channel::{changed, publish};
use crate::outputs::{ControlPlane, Membership, NodeProcesses, Probes, Processes};
use crate::recorder::Recorded;

pub(crate) struct ReportBuilder<'a> {
    pub node: &'a NodeRecord,
    /// Whether this is a worker of a cluster that kubeadm manages.
    pub is_foreign: bool,
    pub starts_at_boot: bool,
    pub recorded: Receiver<Recorded>,
    pub node_processes: Receiver<NodeProcesses>,
    pub progress: Receiver<Progress>,
    pub of_master: Option<MasterInputs>,
    pub output: Sender<Report>,
}

/// The outputs of the loops that only a control-plane node has.
pub(crate) struct MasterInputs {
    pub control_plane: Receiver<ControlPlane>,
    pub probes: Receiver<Probes>,
    pub membership: Receiver<Membership>,
    pub handovers: Receiver<u32>,
    pub closed_ports: Receiver<BTreeMap<Name, BTreeSet<u16>>>,
    pub kubeadm_masters: Receiver<BTreeMap<Name, Serving>>,
    pub join_checks: Receiver<BTreeMap<Id, Vec<String>>>,
    pub backups: Receiver<Option<BackupReport>>,
    pub virtual_ip: Receiver<Option<VirtualIpReport>>,
    pub rollout: Receiver<Option<RolloutDetails>>,
}

impl ReportBuilder<'_> {
    pub async fn run(mut self) -> ! {
        loop {
            publish(&self.output, self.build());
            let of_master = async {
                match &mut self.of_master {
                    Some(inputs) => inputs.changed().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = changed(&mut self.recorded) => {}
                () = changed(&mut self.node_processes) => {}
                () = changed(&mut self.progress) => {}
                () = of_master => {}
            }
        }
    }

    fn build(&self) -> Report {
        let recorded = self.recorded.borrow();
        let has_own_runtime = self.node.kubelet.as_ref().is_some_and(|kubelet| kubelet.host_runtime.is_some());
        let of_node = self.node_processes.borrow();
        let mut runs: BTreeMap<_, _> =
            of_node.other_versions.iter().map(|(software, version)| (software.key().into(), *version)).collect();
        runs.extend(versions(&of_node.processes));
        let has_cgroup_v1 = self.node.kubelet.is_some() && barque_host::facts::has_only_cgroup_v1();
        let mut report = Report {
            barque_version: env!("CARGO_PKG_VERSION").into(),
            agent: AgentInfo {
                reads: Format::NEWEST,
                has_own_runtime,
                has_cgroup_v1,
                ignores_settings: self.is_foreign,
                starts_at_boot: self.starts_at_boot,
                runs,
            },
            components: component_reports(&of_node.processes),
            progress: self.progress.borrow().clone(),
            problems: recorded.problems.iter().map(|(topic, problem)| format!("{topic}: {problem}")).collect(),
            repairs: recorded.repairs.0.clone(),
            ..Report::default()
        };
        if let Some(inputs) = &self.of_master {
            inputs.add_to(&mut report);
        }
        report
    }
}

impl MasterInputs {
    async fn changed(&mut self) {
        tokio::select! {
            () = changed(&mut self.control_plane) => {}
            () = changed(&mut self.probes) => {}
            () = changed(&mut self.membership) => {}
            () = changed(&mut self.handovers) => {}
            () = changed(&mut self.closed_ports) => {}
            () = changed(&mut self.kubeadm_masters) => {}
            () = changed(&mut self.join_checks) => {}
            () = changed(&mut self.backups) => {}
            () = changed(&mut self.virtual_ip) => {}
            () = changed(&mut self.rollout) => {}
        }
    }

    fn add_to(&self, report: &mut Report) {
        let control_plane = self.control_plane.borrow();
        report.components.extend(component_reports(&control_plane.processes));
        report.agent.runs.extend(versions(&control_plane.processes));
        (report.generation, report.identity_digest) = control_plane.rendered.clone();
        report.served.clone_from(&control_plane.served);
        report.outdated.clone_from(&control_plane.outdated);
        report.failure.clone_from(&control_plane.failure);
        report.is_settled = control_plane.is_settled;
        report.is_starting = control_plane.is_starting;
        report.leads_etcd = control_plane.leads_etcd;
        let etcd_health = self.probes.borrow().get(&Component::ETCD).and_then(|health| health.etcd);
        report.etcd_percent_used = etcd_health.map(|health| health.percent_used);
        // Whoever reads a report counts a ready etcd towards the quorum.
        if etcd_health.is_some_and(|health| health.is_learner)
            && let Some(etcd) = report.components.get_mut(Component::ETCD.name()).filter(|etcd| etcd.ready)
        {
            etcd.ready = false;
            etcd.detail = Some("it is a learner, and does not vote yet".into());
            report.is_settled = false;
        }
        report.handovers = self.membership.borrow().handovers + *self.handovers.borrow();
        report.links.clone_from(&self.closed_ports.borrow());
        report.kubeadm_masters.clone_from(&self.kubeadm_masters.borrow());
        report.reachability_checks.clone_from(&self.join_checks.borrow());
        report.backups = *self.backups.borrow();
        report.virtual_ip.clone_from(&self.virtual_ip.borrow());
        report.rollout_details.clone_from(&self.rollout.borrow());
    }
}

fn component_reports(processes: &Processes) -> BTreeMap<String, ComponentReport> {
    processes.0.iter().map(|(component, status)| (component.to_string(), status.report.clone())).collect()
}

fn versions(processes: &Processes) -> impl Iterator<Item = (String, Option<Version>)> {
    let listed = [
        (Component::ETCD, Software::Etcd),
        (Component::CONTAINERD, Software::Containerd),
        (Component::BALANCER, Software::Proxy),
    ];
    listed
        .into_iter()
        .filter_map(|(component, software)| Some((software.key().into(), Some(processes.get(component).version?))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[tokio::test(start_paused = true)]
    async fn the_report_follows_each_input() {
        let fixture = Fixture::new(1);
        let (progress_out, progress) = channel(Progress::default());
        let (output, report) = channel(Report::default());
        let builder = ReportBuilder {
            is_foreign: false,
            starts_at_boot: false,
            node: &fixture.local.node,
            recorded: fixture.recorder.subscribe(),
            node_processes: constant(NodeProcesses::default()),
            progress,
            of_master: None,
            output,
        };
        let script = async {
            fixture.recorder.note("disk", Err(anyhow::anyhow!("it is full")));
            progress_out.send_modify(|progress| progress.position.mark = 7);
            pass(1).await;
            assert_eq!(report.borrow().problems, ["disk: it is full"]);
            assert_eq!(report.borrow().progress.position.mark, 7);
            fixture.recorder.note("disk", Ok(()));
            pass(1).await;
            assert!(report.borrow().problems.is_empty());
        };
        while_running(builder.run(), script).await;
    }
}
