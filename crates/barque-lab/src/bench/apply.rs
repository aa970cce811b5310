//! `apply` over SSH: three control-plane nodes, and how its time grows with the workers.

use super::cluster::{SETTLING, THREE_MASTERS, await_masters};
use super::hosts::ready_host;
use super::readings::{Readings, seconds};
use super::start::OWN_KUBECONFIG;
use crate::host::Host;
use crate::kubeadm::LAB_KUBELET;
use crate::lab::Lab;
use crate::sshd;

/// As in the other benchmarks, barque and the programs are on the host beforehand.
const PROVIDE_PROGRAMS: &str = "chmod 755 /usr/local/bin/barque; echo BARQUE_BIN_DIR=/opt/kit/bin >/etc/barque.env; \
                                echo 'Defaults env_file=/etc/barque.env' >>/etc/sudoers";
const APPLY: &str = "barque apply -f /root/cluster.yaml --yes";

fn reachable_hosts<'a>(lab: &'a Lab, laptop: &Host<'_>, prefix: &str, numbers: std::ops::Range<u8>) -> Vec<Host<'a>> {
    let barque = std::fs::read(crate::kit::barque()).unwrap();
    let make = |number: u8| {
        let host = ready_host(lab, &format!("{prefix}{number}"), number);
        sshd::admit_again(laptop, &host);
        sshd::trust(laptop, &host.address);
        host.write("/usr/local/bin/barque", &barque);
        host.sh(PROVIDE_PROGRAMS).ok();
        host
    };
    numbers.map(make).collect()
}

fn laptop(lab: &Lab) -> Host<'_> {
    let laptop = lab.host("laptop", 9);
    sshd::admit(&laptop, &[]);
    laptop
}

fn list_hosts(laptop: &Host<'_>, masters: &[Host<'_>], workers: &[Host<'_>]) {
    let addresses = |hosts: &[Host<'_>]| hosts.iter().map(|host| host.address.as_str()).collect::<Vec<_>>().join(", ");
    let spec = format!(
        "{{ssh: {{user: ops}}, masters: [{}], workers: [{}], kubelet: {{{LAB_KUBELET}}}}}",
        addresses(masters),
        addresses(workers)
    );
    laptop.write("/root/cluster.yaml", format!("apiVersion: barque.dev/v1\nkind: Cluster\nspec: {spec}\n"));
}

pub(super) fn of_masters(readings: &mut Readings) {
    let lab = Lab::alone();
    let laptop = &laptop(&lab);
    let masters = reachable_hosts(&lab, laptop, "m", 1..4);
    list_hosts(laptop, &masters, &[]);
    let mut running = None;
    let ready = seconds(|| {
        running = Some(laptop.start(APPLY));
        await_masters([&masters[0], &masters[1], &masters[2]], OWN_KUBECONFIG);
    });
    readings.note(THREE_MASTERS, "barque, by `apply`", ready);
    let rest = seconds(|| running.unwrap().wait().ok());
    readings.note(THREE_MASTERS, "barque, until `apply` ends", ready + rest);
}

pub(super) fn of_workers(readings: &mut Readings) {
    for count in [5, 20] {
        let lab = Lab::alone();
        let laptop = &laptop(&lab);
        let masters = reachable_hosts(&lab, laptop, "m", 1..2);
        list_hosts(laptop, &masters, &[]);
        laptop.sh(APPLY).ok();
        let workers = reachable_hosts(&lab, laptop, "w", 11..11 + count);
        list_hosts(laptop, &masters, &workers);
        std::thread::sleep(SETTLING);
        let by = format!("{count:2} workers");
        readings.note("`apply` that joins workers (s)", &by, seconds(|| laptop.sh(APPLY).ok()));
        readings.note("`apply` that changes nothing (s)", by, seconds(|| laptop.sh(APPLY).ok()));
    }
}
