//! Random faults while a cluster moves to this barque: from kubeadm, and from the last release.

use anyhow::ensure;
use barque_lab::{Client, Init, Lab, kubeadm, until};

use super::judge::Judge;
use super::soak::{Soak, WORKER, assert_healed, await_pods_work, balance};
use crate::support::*;

const FAULTS_PER_HOST: usize = 7;
const FAULTS_IN_ROLLOUT: usize = 20;

#[test]
#[ignore = "long: scripts/test --long"]
fn faults_in_an_adoption_lose_nothing() {
    let lab = Lab::start();
    let hosts = [1, 2, 3].map(|number| lab.host_with(&format!("m{number}"), number, Init::Systemd));
    let masters @ [m1, ..] = hosts.each_ref();
    let [balancer, laptop] = &[("balancer", 100), ("laptop", 9)].map(|(name, number)| lab.host(name, number));
    kubeadm::form(&masters, balancer, kubeadm::USUAL);
    let client = || Client::new(laptop, &m1.read("/etc/kubernetes/admin.conf"), &api_of(balancer));
    let mut soak = Soak::new(client(), Some(Judge::new(client())));

    for master in masters {
        soak.round(&format!("adopting {}", master.name), |soak| {
            let running = master.start("barque adopt --yes");
            until("the switch has begun", || master.sh(&format!("[ -e {DATA}/node.json ]")).result());
            soak.inject(&masters, None, FAULTS_PER_HOST);
            if running.wait().code != Some(0) {
                until("a rerun finishes", || master.sh("barque adopt --yes").result());
            }
            kubeadm::await_masters(&masters);
        });
    }
    soak.round("the rollouts that end an adoption", |soak| {
        soak.inject(&masters, None, FAULTS_IN_ROLLOUT);
        until("they have ended", || m1.sh("barque adopt --yes --wait").result());
        assert_healed(laptop, &masters, "/etc/kubernetes/pki");
    });
    soak.finish();
}

#[test]
#[ignore = "needs the released binary: scripts/check-release"]
fn faults_while_the_last_release_is_replaced_lose_nothing() {
    let lab = Lab::start();
    let [m1, m2, m3, w1, laptop] =
        &[("m1", 1), ("m2", 2), ("m3", 3), (WORKER, 11), ("laptop", 9)].map(|(name, number)| lab.host(name, number));
    let masters = [m1, m2, m3];
    let nodes = [m1, m2, m3, w1];
    nodes.into_iter().for_each(install_last_release);
    masters.into_iter().for_each(barque_lab::Host::add_data_disk);
    let founded = m1.sh(&format!("{OLD_BINARY} init {} --no-kubelet -o json", config(m1, "", ""))).json();
    let command = |role: &str| founded[role]["joinCommand"].as_str().unwrap().replacen("barque", OLD_BINARY, 1);
    for master in [m2, m3] {
        join(master, &format!("{} --no-kubelet", command("controlPlaneJoin")));
    }
    join(w1, &command("workerJoin"));
    balance(laptop, &masters);
    let token = m1.sh(&format!("{OLD_BINARY} user add steady --group system:masters")).ok();
    let client = || Client::unverified(laptop, "127.0.0.1:6443", &token);
    let mut soak = Soak::new(client(), Some(Judge::new(client())));

    for node in nodes {
        soak.round(&format!("this release on {}", node.name), |soak| {
            node.sh(&format!("mv {OLD_BINARY} {OLD_BINARY}.replaced")).ok();
            kill(node, "barque agent");
            node.sh("barque agent --detach").ok();
            // With the last agent, the cluster takes the new format and rolls out the hardened defaults.
            soak.inject(&masters, Some(w1), if node.name == WORKER { FAULTS_IN_ROLLOUT } else { FAULTS_PER_HOST });
            await_healthy(m1, 3);
        });
    }
    let is_rolled_back = until("the cluster has the new format, and its rollout has ended", || {
        let status = status(m1)?;
        let is_rolled_back = status["lastFailed"].is_object();
        let is_hardened = status["settings"]["security"].is_object();
        ensure!(status["format"] == 2 && status["change"].is_null() && (is_hardened || is_rolled_back), "{status}");
        Ok(is_rolled_back)
    });
    // A node that fails during its turn may have failed because of the change, so barque rolls back and stops there.
    // The second rollout has no faults. It must succeed, which shows that the change itself was not the cause.
    if is_rolled_back {
        eprintln!("{}", m1.sh("barque status").stdout);
        m1.sh(&edit_settings(r#".spec.security = {hardening: "compatible"}"#)).ok();
    }
    crate::formats::await_hardening(m1);
    assert_healed(laptop, &masters, &format!("{DATA}/pki"));
    await_pods_work(m1);
    soak.finish();
}
