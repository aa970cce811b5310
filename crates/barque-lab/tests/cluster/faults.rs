//! Random faults in the middle of planned work. `scripts/soak` runs many more.
//!
//! The long suite adds a worker, a NetworkPolicy, a virtual IP, full disks and faults of the network, and it judges
//! `status`.

mod fault;
mod judge;
mod migrations;
mod soak;

use anyhow::ensure;
use barque_lab::virtual_ip::most_holders;
use barque_lab::{Client, Host, Lab, is_long_suite, step, until};
use serde_json::json;

use self::judge::Judge;
use self::soak::{Soak, WORKER, assert_healed, await_pods_work, balance, setting};
use crate::support::*;
use crate::virtual_ip;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Work {
    JoinOrRemove,
    Rotate(&'static str),
    Upgrade,
    /// Another etcd and another runc.
    UpdatePrograms,
}

/// Each kind of work, with about as many faults as fit into it.
const ROUNDS: [(Work, usize); 7] = [
    (Work::Rotate("encryption-key"), 25),
    (Work::JoinOrRemove, 10),
    (Work::UpdatePrograms, 20),
    (Work::Rotate("ca"), 30),
    (Work::JoinOrRemove, 10),
    (Work::Upgrade, 25),
    (Work::Rotate("service-account-key"), 30),
];

fn form_with_worker<'a>(lab: &'a Lab, masters: &[&Host]) -> Host<'a> {
    let worker = lab.host(WORKER, 11);
    let m1 = masters[0];
    form(masters, config(m1, "", &format!("virtualIP: {}", virtual_ip::ADDRESS)));
    join(&worker, &m1.sh("barque token create --print-join-command").ok());
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "deny-all"},
        "spec": {"podSelector": {}},
    });
    apply(m1, &policy);
    worker
}

/// The host on which the work runs, its command, and the command that finishes it after an interruption. Work that can
/// be undone goes one way in an even cycle, and back in an odd one.
fn commands<'a>(
    work: Work,
    cycle: usize,
    [m1, .., m4]: [&'a Host<'a>; 4],
    masters: usize,
) -> (&'a Host<'a>, [String; 2]) {
    let command = match work {
        Work::JoinOrRemove if masters == 4 => "barque node remove m4 --yes".to_owned(),
        Work::JoinOrRemove => {
            let join = m1.sh("barque token create --control-plane").ok() + " --no-kubelet";
            return (m4, [join.clone(), join]);
        }
        Work::Rotate(key) => {
            return (
                m1,
                [format!("barque rotate {key} --yes"), "barque rotate --continue --yes --timeout 100s".into()],
            );
        }
        Work::Upgrade => format!("barque upgrade {} --yes --timeout 100s", ["1.33.4", "1.34.3"][cycle % 2]),
        Work::UpdatePrograms => {
            let (etcd, runc) = [("3.5.30", "1.3.6"), ("3.5.16", "1.1.5")][cycle % 2];
            edit_settings(&format!(".spec.versions += {}", json!({"etcd": etcd, "runc": runc})))
        }
    };
    (m1, [command.clone(), command])
}

#[test]
fn random_faults_lose_nothing_and_heal() {
    let total = setting("BARQUE_FAULTS", if is_long_suite() { 35 } else { 10 }) as usize;
    let lab = Lab::start();
    let [m1, m2, m3, m4, laptop] =
        &[("m1", 1), ("m2", 2), ("m3", 3), ("m4", 4), ("laptop", 9)].map(|(name, number)| lab.host(name, number));
    let hosts = [m1, m2, m3, m4];
    let worker = is_long_suite().then(|| {
        hosts.into_iter().for_each(Host::add_data_disk);
        form_with_worker(&lab, &hosts[..3])
    });
    if worker.is_none() {
        form(&hosts[..3], "");
    }
    balance(laptop, &hosts);
    let token = m1.sh("barque user add steady --group system:masters").ok();
    let judge = is_long_suite()
        .then(|| Judge::new(Client::unverified(laptop, &format!("{}:6443", virtual_ip::ADDRESS), &token)));
    if let Some(judge) = &judge {
        step("the judge would notice a false claim", || {
            m2.set_cut_off(true);
            assert!(judge.outage_without(m3).is_err());
            m2.set_cut_off(false);
            await_healthy(m1, 3);
        });
    }
    let mut soak = Soak::new(Client::unverified(laptop, "127.0.0.1:6443", &token), judge);
    let mut masters = 3;

    for (round, (work, faults)) in ROUNDS.into_iter().cycle().enumerate() {
        let count = faults.min(total - soak.faults);
        if count == 0 {
            break;
        }
        let (host, [first, again]) = commands(work, round / ROUNDS.len(), hosts, masters);
        soak.round(&format!("{work:?}"), |soak| {
            let running = host.start(&first);
            until("the work has begun", || {
                ensure!(work == Work::JoinOrRemove || status(m1)?["change"].is_object());
                Ok(())
            });
            let victims = &hosts[..if work == Work::JoinOrRemove { 4 } else { masters }];
            let holders = most_holders(&hosts, virtual_ip::ADDRESS, || soak.inject(victims, worker.as_ref(), count));
            assert_eq!(holders, usize::from(worker.is_some()), "the most hosts that had the virtual IP at once");
            if running.wait().code != Some(0) {
                until("a rerun finishes", || host.sh(&again).result());
            }
            if work == Work::JoinOrRemove {
                if masters == 4 {
                    m4.sh("barque reset --yes").ok();
                }
                masters = 7 - masters;
            }
            await_members(m1, (masters, 0));
            assert_healed(laptop, &hosts[..masters], &format!("{DATA}/pki"));
        });
        if worker.is_some() {
            await_pods_work(m1);
        }
    }
    assert!(soak.judge.as_ref().is_none_or(Judge::has_judged), "`status` never said that a node can be lost");
    soak.finish();
}
