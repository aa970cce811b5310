//! Hosts whose init is real systemd.

use barque_lab::{Init, Lab, step, until};

use crate::support::*;

#[test]
fn the_unit_restarts_the_agent_and_brings_the_cluster_back_unaided() {
    let lab = Lab::start();
    let hosts = [1, 2, 3].map(|number| lab.host_with(&format!("m{number}"), number, Init::Systemd));
    let masters @ [m1, m2, _] = hosts.each_ref();
    form(&masters, "");
    m1.sh("barque kubectl create namespace kept").ok();

    step("systemd replaces a killed or restarted agent, and no component restarts", || {
        let before = pids(m2);
        kill(m2, "barque agent");
        until("a new agent runs", || m2.sh("systemctl is-active barque && pgrep -f '^[^ ]*/barque agent'").result());
        m2.sh("systemctl restart barque").ok();
        await_healthy(m2, 3);
        assert_eq!(pids(m2), before);
    });

    step("all three are powered off and on", || {
        masters.iter().for_each(|master| master.power_off());
        masters.iter().for_each(|master| master.power_on());
        await_healthy(m1, 3);
        m2.sh("barque kubectl get namespace kept").ok();
    });

    step("reset removes the unit, and spares what is mounted in the data folder", || {
        m1.sh(&format!("mkdir /var/lib/theirs {DATA}/logs/mounted; echo kept >/var/lib/theirs/file; mount --bind /var/lib/theirs {DATA}/logs/mounted")).ok();
        m1.sh("barque reset").fails(2, &["--yes"]);
        m1.sh("barque reset --yes; [ ! -e /etc/systemd/system/barque.service ]; ! pgrep 'etcd|kube|barque'").ok();
        assert_eq!(m1.read("/var/lib/theirs/file"), "kept\n");
        await_members(m2, (2, 0));
    });
}
