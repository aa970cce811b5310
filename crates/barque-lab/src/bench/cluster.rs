//! Three control-plane nodes and a worker: forming, renewing, idling, and losing a control-plane node.

use std::time::Duration;

use super::hosts::ready_host;
use super::loss::Cluster;
use super::readings::{Readings, seconds};
use super::start::{INIT, OWN_KUBECONFIG, await_ready, client};
use crate::client::Client;
use crate::host::{Host, Init};
use crate::kubeadm;
use crate::lab::Lab;
use crate::wait::until;
use crate::writer::Writer;

pub(super) const THREE_MASTERS: &str = "Three control-plane nodes Ready (s)";
const ADOPTION: &str = "Three control-plane nodes adopted (s)";
const WORKER: &str = "Worker `join` to Ready (s)";
const ADMIN: &str = "/etc/kubernetes/super-admin.conf";
/// The time that programs get to finish starting before they are measured.
pub(super) const SETTLING: Duration = Duration::from_secs(8);
/// This covers one period of the agent's slowest check of the host.
const IDLE: Duration = Duration::from_secs(30);

/// As kubeadm's manual has it: each static pod is moved away and back, with 20 s for the kubelet to notice.
const KUBEADM_RENEWAL: &str = "kubeadm certs renew all; cd /etc/kubernetes; mkdir away; mv manifests/* away/; \
                               sleep 20; mv away/* manifests/; sleep 20";

fn all_at_once(hosts: &[&Host<'_>], command: &str) {
    hosts
        .iter()
        .map(|host| host.start(command))
        .collect::<Vec<_>>()
        .into_iter()
        .for_each(|running| drop(running.wait().ok()));
}

pub(super) fn await_masters(masters: [&Host<'_>; 3], kubeconfig: &str) {
    await_ready(&client(masters[0], kubeconfig), 3);
    masters
        .iter()
        .map(|master| {
            client(master, if master.path(kubeconfig).exists() { kubeconfig } else { "/etc/kubernetes/admin.conf" })
        })
        .for_each(|own| drop(until("it serves", || own.get("/readyz"))));
}

fn join_worker(worker: &Host<'_>, command: &str, admin: &Client) -> f64 {
    // The control-plane nodes' controllers are still starting, and would take the worker's cores.
    std::thread::sleep(SETTLING);
    let mut running = None;
    let taken = seconds(|| {
        running = Some(worker.start(command));
        await_ready(admin, 4);
    });
    if let Some(running) = running {
        running.wait().ok();
    }
    taken
}

fn renew(readings: &mut Readings, by: &str, through: &Client, work: impl FnOnce()) {
    let writer = Writer::start(through.clone());
    readings.note("Renew all leaves (s)", by, seconds(work));
    let tally = writer.finish();
    readings.note(
        "Renew all leaves (failed requests)",
        by,
        (tally.failed_reads.len() + tally.failed_writes.len()) as f64,
    );
}

/// Resident MiB, and seconds of processor time so far, of the processes whose command starts like this.
/// The time includes their children that have ended, such as `ip` and `nft`.
pub(super) fn usage(host: &Host<'_>, pattern: &str) -> (f64, f64) {
    let sum = |field: &str| {
        host.sh(&format!(
            "for pid in $(pgrep -f '^[^ ]*/{pattern}'); do {field}; done | awk '{{sum += $1}} END {{print sum}}'"
        ))
        .ok()
        .parse::<f64>()
        .unwrap()
    };
    (
        sum("awk '/^VmRSS/ {print $2 / 1024}' /proc/$pid/status"),
        sum("awk '{print ($14 + $15 + $16 + $17) / 100}' /proc/$pid/stat"),
    )
}

/// Resident MiB, percent of one core, and by how much `counter` rose meanwhile.
pub(super) fn idle(host: &Host<'_>, counter: impl Fn() -> usize) -> (f64, f64, usize) {
    std::thread::sleep(SETTLING);
    let (_, before) = usage(host, "barque (agent|proxy)");
    let counted = counter();
    std::thread::sleep(IDLE);
    let (memory, after) = usage(host, "barque (agent|proxy)");
    (memory, (after - before) / IDLE.as_secs_f64() * 100.0, counter() - counted)
}

pub(super) fn of_barque(readings: &mut Readings) {
    let lab = Lab::alone();
    let [m1, m2, m3, w1] =
        &[("m1", 1), ("m2", 2), ("m3", 3), ("w1", 11)].map(|(name, number)| ready_host(&lab, name, number));
    let masters = [m1, m2, m3];
    // With the token and key chosen beforehand, the others can join as soon as the first is Ready.
    let secrets = format!("--token {} --certificate-key {}", kubeadm::TOKEN, "ab".repeat(32));
    let join = format!(
        "env -u BARQUE_IMAGES_DIR barque join 10.77.0.1 {secrets} --control-plane \
         --discovery-token-unsafe-skip-ca-verification"
    );
    let mut running = Vec::new();
    let forming = seconds(|| {
        running.push(m1.start(&format!("{INIT} {secrets}")));
        await_ready(&client(m1, OWN_KUBECONFIG), 1);
        running.extend([m2, m3].map(|master| master.start(&join)));
        await_masters(masters, OWN_KUBECONFIG);
    });
    readings.note(THREE_MASTERS, "barque", forming);
    for running in running {
        running.wait().ok();
    }
    let command = format!("env -u BARQUE_IMAGES_DIR {}", m1.sh("barque token create --print-join-command").ok());
    readings.note(WORKER, "barque", join_worker(w1, &command, &client(m1, OWN_KUBECONFIG)));

    let through = Client::new(w1, &m1.read(OWN_KUBECONFIG), "127.0.0.1:6445");
    renew(readings, "barque", &through, || drop(m1.sh("barque certs renew").ok()));
    let (memory, percent, _) = idle(m2, || 0);
    readings.note("An idle control-plane node: memory (MiB)", "barque", memory);
    readings.note("An idle control-plane node: memory (MiB)", "its API server", usage(m2, "kube-apiserver ").0);
    readings.note("An idle control-plane node: processor (% of a core)", "barque", percent);

    let kubelets_master = || crate::balancers::kubelets_master(w1);
    let kubeconfig = m1.read(OWN_KUBECONFIG);
    Cluster { by: "barque", masters, worker: w1, pki: "/var/lib/barque/pki", kubeconfig, balancer: "127.0.0.1:6445" }
        .lose_nodes(readings, kubelets_master);
}

/// Three control-plane nodes and their balancer.
fn kubeadm_hosts(lab: &Lab) -> ([Host<'_>; 3], Host<'_>) {
    ([1, 2, 3].map(|number| lab.host_with(&format!("m{number}"), number, Init::Systemd)), lab.host("balancer", 100))
}

/// Returns the seconds until all three are Ready.
fn build_in_turn(masters @ [m1, m2, m3]: [&Host<'_>; 3], [init, join]: &[String; 2]) -> f64 {
    seconds(|| {
        for (master, command) in [(m1, init), (m2, join), (m3, join)] {
            master.sh(command).ok();
        }
        await_masters(masters, ADMIN);
    })
}

pub(super) fn of_kubeadm(readings: &mut Readings) {
    let lab = Lab::alone();
    let ([m1, m2, m3], balancer) = &kubeadm_hosts(&lab);
    let masters = [m1, m2, m3];
    let w1 = &lab.host_with("w1", 11, Init::Systemd);
    let commands @ [init, join] = &kubeadm::prepare_masters(&masters, balancer, kubeadm::USUAL);
    kubeadm::prepare(w1);
    readings.note(THREE_MASTERS, "kubeadm, in turn", build_in_turn(masters, commands));
    let (for_workers, _) = join.split_once(" --control-plane").unwrap();
    readings.note(
        WORKER,
        "kubeadm",
        join_worker(w1, &format!("{for_workers} {}", kubeadm::CHECKS), &client(m1, ADMIN)),
    );

    let endpoint = format!("{}:6443", balancer.address);
    renew(readings, "kubeadm", &Client::new(w1, &m1.read(ADMIN), &endpoint), || {
        for master in masters {
            master.sh(KUBEADM_RENEWAL).ok();
        }
    });
    kubeadm::await_masters(&masters);
    let kubelets_master = || {
        balancer
            .sh("echo show sess | perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new(q(/tmp/haproxy.sock)); \
                 print $s <STDIN>; print <$s>' | sed -En 's/.*src=10.77.0.11:.* srv=m([0-9]).*/10.77.0.\\1:6443/p' | \
                 sed -n 1p")
            .ok()
    };
    let kubeconfig = m1.read(ADMIN);
    Cluster { by: "kubeadm", masters, worker: w1, pki: "/etc/kubernetes/pki", kubeconfig, balancer: &endpoint }
        .lose_nodes(readings, kubelets_master);
    [m1, m2, m3, w1, balancer].into_iter().for_each(Host::wipe);

    [m1, m2, m3, balancer].into_iter().for_each(Host::power_on);
    kubeadm::prepare_masters(&masters, balancer, kubeadm::USUAL);
    let forming = seconds(|| {
        m1.sh(init).ok();
        all_at_once(&[m2, m3], join);
        await_masters(masters, ADMIN);
    });
    readings.note(THREE_MASTERS, "kubeadm, joined at once", forming);
}

pub(super) fn of_adoption(readings: &mut Readings) {
    let lab = Lab::alone();
    let ([m1, m2, m3], balancer) = &kubeadm_hosts(&lab);
    let masters = [m1, m2, m3];
    let commands = kubeadm::prepare_masters(&masters, balancer, kubeadm::USUAL);
    readings.note(ADOPTION, "kubeadm building them in turn", build_in_turn(masters, &commands));

    std::thread::sleep(SETTLING);
    let adopt = "env -u BARQUE_BIN_DIR -u BARQUE_IMAGES_DIR barque adopt --yes";
    let adopting = seconds(|| {
        for master in masters {
            master.sh(adopt).ok();
        }
    });
    readings.note(ADOPTION, "barque", adopting);
    let rollouts = seconds(|| m1.sh(&format!("{adopt} --wait")).ok());
    readings.note(ADOPTION, "barque, until its rollouts have ended", adopting + rollouts);
}
