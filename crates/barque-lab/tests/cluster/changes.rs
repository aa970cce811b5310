//! Planned work on three control-plane nodes and a worker, under a steady client and pods that use their tokens.

pub mod callers;
mod cluster;
mod handovers;
mod keys;
mod programs;
mod settings;
mod skew;
mod upgrades;
mod users;

use barque_lab::{Host, Lab, run_parts};

use self::cluster::{Cluster, Mode};
use crate::support::*;

const OLD: &str = "version: 1.33.4";

/// The quick kinds of work, held to every limit on disruption.
#[test]
fn planned_work_is_seamless() {
    run(Mode::Alone, &["users", "renew", "rollback", "skip", "maintenance", "binary"]);
}

/// The slow kinds of work, on one control-plane node and a worker, beside another test.
#[test]
fn rotation_upgrade_and_downgrade_lose_nothing() {
    on_cluster::<1>(Mode::Shared, OLD, |cluster| {
        run_parts(
            cluster,
            &[],
            &[
                ("consent", settings::are_never_lost_unasked),
                ("sa", keys::the_service_account_key_is_rotated),
                ("upgrade", upgrades::go_up),
                ("downgrade", upgrades::go_down),
            ],
        );
    });
}

#[test]
#[ignore = "long: scripts/test --long"]
fn all_planned_work_is_seamless() {
    run(Mode::Exhaustive, &[]);
}

#[test]
#[ignore = "long: scripts/test --long"]
fn every_program_is_replaced_seamlessly() {
    on_cluster(Mode::Alone, "versions: {etcd: 3.4.16}", programs::replace_each);
}

#[test]
#[ignore = "long: scripts/test --long"]
fn planned_work_through_the_virtual_ip_is_seamless() {
    let spec = format!("{OLD}, virtualIP: {}", crate::virtual_ip::ADDRESS);
    on_cluster(Mode::ThroughVirtualIp, &spec, |cluster| run_chosen(cluster, &["sa", "upgrade", "maintenance"]));
}

fn on_cluster<const MASTERS: usize>(mode: Mode, spec: &str, work: impl FnOnce(&Cluster<MASTERS>)) {
    let lab = if mode == Mode::Shared { Lab::start() } else { Lab::alone() };
    let masters: [Host; MASTERS] = std::array::from_fn(|at| lab.host(&format!("m{}", at + 1), at as u8 + 1));
    let m1 = &masters[0];
    let w1 = &lab.host("w1", 11);
    let [for_workers, for_masters] = init_node(m1, config(m1, "", spec));
    for master in &masters[1..] {
        join(master, &for_masters);
    }
    join(w1, &for_workers);
    callers::start(m1);
    work(&Cluster { lab: &lab, masters: masters.each_ref(), w1, mode });
}

fn run(mode: Mode, chosen: &[&str]) {
    on_cluster(mode, OLD, |cluster| run_chosen(cluster, chosen));
}

fn run_chosen(cluster: &Cluster, chosen: &[&str]) {
    run_parts(
        cluster,
        chosen,
        &[
            ("users", users::come_and_go),
            ("renew", keys::leaves_are_renewed),
            ("apply", settings::are_applied),
            ("rollback", settings::are_rolled_back),
            ("refusing-server", settings::a_server_that_refuses_nodes_is_rolled_back),
            ("consent", settings::are_never_lost_unasked),
            ("sa", keys::the_service_account_key_is_rotated),
            ("encryption", keys::the_encryption_key_is_rotated),
            ("ca", keys::the_cas_are_rotated),
            ("broken-binary", upgrades::a_broken_binary_is_rolled_back),
            ("way-back", upgrades::the_way_back_is_checked),
            ("skip", upgrades::a_node_whose_api_server_runs_is_not_skipped),
            ("upgrade", upgrades::go_up),
            ("upgraded-handovers", handovers::fail_no_read),
            ("downgrade", upgrades::go_down),
            ("maintenance", upgrades::maintenance_holds_the_disruption_lock),
            ("binary", upgrades::a_new_barque_restarts_nothing),
            ("handovers", handovers::fail_no_read),
        ],
    );
}
