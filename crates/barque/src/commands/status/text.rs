//! The text that `barque status` prints.

use barque_core::component::Component;
use barque_core::list;
use barque_core::state::Phase;
use barque_core::state::adoption::{Direction, Serving};
use barque_core::state::report::{ClusterStatus, ComponentReport, MasterStatus};
use barque_core::state::rollout::Kind;
use barque_core::stored::Format;
use barque_plan::health::{reachability, status};
use barque_plan::objects::nodes::NodeSummary;
use barque_plan::rollout::adoption::follows_settings;
use barque_plan::rollout::{formats, reboot};
use jiff::Timestamp;

use crate::terminal::ui;

pub const REPAIRS_SHOWN: usize = 10;

pub fn section(title: &str, lines: &[String]) -> String {
    if lines.is_empty() { String::new() } else { format!("\n{title}:\n  {}\n", lines.join("\n  ")) }
}

pub fn cell(report: &ComponentReport) -> String {
    let state = if report.ready {
        "ready"
    } else if report.pid.is_some() {
        "not ready"
    } else {
        "stopped"
    };
    match report.restarts {
        0 => state.into(),
        1 => format!("{state} (1 restart)"),
        restarts => format!("{state} ({restarts} restarts)"),
    }
}

fn row(master: &MasterStatus) -> Vec<String> {
    let cell = |component| match (master.serving.filter(|_| master.phase == Phase::Kubeadm), component) {
        (Some(Serving { etcd: is_ready, .. }), Component::ETCD)
        | (Some(Serving { api_server: is_ready, .. }), Component::API_SERVER) => {
            if is_ready { "ready" } else { "not ready" }.into()
        }
        _ => master.report.as_ref().and_then(|report| report.component(component)).map_or("unknown".into(), cell),
    };
    let name = match master.phase {
        Phase::Active => master.name.to_string(),
        Phase::Joining => format!("{} (joining)", master.name),
        Phase::Leaving => format!("{} (leaving)", master.name),
        Phase::Kubeadm => format!("{} (kubeadm)", master.name),
    };
    let components = [
        Component::ETCD,
        Component::API_SERVER,
        Component::CONTROLLER_MANAGER,
        Component::SCHEDULER,
        Component::BALANCER,
    ];
    let identity =
        master.report.as_ref().map_or("unknown".into(), |report| report.identity_digest.chars().take(8).collect());
    [name, master.api.to_string()].into_iter().chain(components.map(cell)).chain([identity]).collect()
}

pub fn describe_formats(cluster: &ClusterStatus, nodes: &[NodeSummary]) -> String {
    match formats::behind(cluster, nodes) {
        behind if behind.is_empty() || cluster.format == Format::NEWEST => String::new(),
        behind => format!("\nThese run an older barque, or are off: {}. Some settings wait for them.\n", list(behind)),
    }
}

fn verdict(cluster: &ClusterStatus, faults: &[String], planned: &[String]) -> String {
    let active = cluster.masters.iter().filter(|master| master.phase == Phase::Active).count();
    let state = if planned.is_empty() { "healthy" } else { "planned work is under way" };
    let needed = if cluster.settings.etcd.external.is_some() { "two" } else { "three" };
    match reachability::can_lose(cluster) {
        _ if !faults.is_empty() => "needs attention".into(),
        _ if cluster.masters.iter().any(|master| master.phase == Phase::Kubeadm) => {
            format!(
                "{state}; barque runs {active} of its {} control-plane nodes, and kubeadm the others",
                cluster.masters.len()
            )
        }
        None => format!(
            "{state}; whether it can lose a control-plane node is not known, since not every link has been tried"
        ),
        Some(0) if planned.is_empty() && active < 3 => {
            format!("healthy, but needs {needed} control-plane nodes to survive the loss of one")
        }
        Some(0) => format!("{state}, and it can lose no control-plane node now"),
        Some(spare) if planned.is_empty() => {
            format!("healthy, and can lose {spare} of its {active} control-plane nodes")
        }
        Some(spare) => format!("{state}, and it can lose {spare} of its {active} control-plane nodes"),
    }
}

pub fn describe(cluster: &ClusterStatus, of_nodes: &str, faults: &[String], planned: &[String]) -> String {
    let verdict = verdict(cluster, faults, planned);
    let rehearsal =
        if cluster.is_rehearsal { "This is a rehearsal: a separate cluster, made from a backup.\n" } else { "" };
    let virtual_ip = barque_plan::virtual_ip::summary(cluster).map(|line| format!("{line}\n")).unwrap_or_default();
    let endpoint = cluster.endpoint.as_ref().map(|endpoint| format!(" at {endpoint}")).unwrap_or_default();
    let table = ui::table(
        &["CONTROL PLANE", "ADDRESS", "ETCD", "API", "CONTROLLERS", "SCHEDULER", "PROXY", "IDENTITY"],
        cluster.masters.iter().map(row),
    );
    let mut repairs: Vec<_> = cluster
        .masters
        .iter()
        .flat_map(|master| {
            master.report.iter().flat_map(|report| &report.repairs).map(move |repair| (&master.name, repair))
        })
        .collect();
    repairs.sort_by_key(|(_, repair)| std::cmp::Reverse(repair.time));
    let repairs: Vec<String> = repairs
        .iter()
        .take(REPAIRS_SHOWN)
        .map(|(name, repair)| {
            format!("{name}, {} ago: {repair}", ui::rough(Timestamp::now().duration_since(repair.time)))
        })
        .collect();
    format!(
        "Cluster {}{endpoint}, Kubernetes {}: {verdict}\n{rehearsal}{virtual_ip}\n{table}\n{of_nodes}{}{}{}{}{}",
        cluster.name,
        cluster.version,
        describe_change(cluster),
        describe_reboots(cluster),
        section("Planned work", planned),
        section("Faults", faults),
        section("Latest repairs", &repairs)
    )
}

fn describe_reboots(cluster: &ClusterStatus) -> String {
    let reboots = &cluster.reboots;
    let left = (!reboots.left.is_empty()).then(|| format!("still to be rebooted: {}", list(&reboots.left)));
    let failure =
        reboot::failure(reboots).map(|text| format!("{text}. `barque node reboot --cancel` clears this note"));
    section("Reboots", &Vec::from_iter(left.or(failure)))
}

fn describe_change(cluster: &ClusterStatus) -> String {
    let Some(change) = &cluster.change else {
        let reason = status::latest_rollback(cluster).unwrap_or_default();
        return section("The latest rollout was rolled back", &Vec::from_iter(reason.lines().map(str::to_owned)));
    };
    let rollout_details = &change.rollout_details;
    let mut lines =
        vec![format!("{}, for {}", change.step(), ui::rough(Timestamp::now().duration_since(change.since)))];
    lines.extend((!rollout_details.waiting_for.is_empty()).then(|| rollout_details.waiting_for.clone()));
    lines.extend(
        rollout_details.dependents.iter().flatten().map(|dependent| format!("may depend on the old key: {dependent}")),
    );
    lines.extend(rollout_details.nodes.iter().map(|(node, step)| format!("  {node}: {step}")));
    lines.extend(cluster.queued.iter().filter(|&&kind| kind != Kind::Reboot).map(|kind| format!("then: {kind}")));
    let heading = match change.version {
        Some(version) => format!("Moving to Kubernetes {version}"),
        None => format!("In progress: {}", change.title()),
    };
    section(&heading, &lines)
}

/// What is left to do in a cluster that is being adopted or handed back.
pub fn adoption_left(cluster: &ClusterStatus, nodes: &[NodeSummary]) -> Vec<String> {
    let Some(progress) = &cluster.adoption else { return Vec::new() };
    let is_adopted = |node: &NodeSummary| match cluster.masters.iter().find(|master| master.name.as_str() == node.name)
    {
        Some(master) => master.phase != Phase::Kubeadm,
        None => follows_settings(node, false),
    };
    let is_adopting = progress.direction == Direction::Adopt;
    let mut lines = Vec::new();
    for (is_master, kind) in [(true, "control-plane nodes"), (false, "workers")] {
        let left = nodes.iter().filter(|node| node.is_master == is_master && is_adopted(node) != is_adopting);
        let names = list(left.map(|node| &node.name));
        if !names.is_empty() {
            lines.push(format!("Run `barque {}` on these {kind}: {names}", progress.direction.command()));
        }
    }
    if is_adopting && !progress.has_encrypted_secrets {
        lines.push(
            "Secrets are encrypted with barque's key once every control-plane node is in. Other changes wait for that"
                .into(),
        );
    }
    if is_adopting && !progress.verifies_kubelets {
        lines.push("The kubelets' certificates are verified once every node is in".into());
    }
    lines
}
