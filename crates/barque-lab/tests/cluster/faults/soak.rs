//! One run: a seeded series of faults under a steady client, and what must hold after each round.

use std::time::Duration;

use anyhow::ensure;
use barque_lab::{Client, Host, Writer, haproxy, is_long_suite, step, until};
use fastrand::Rng;
use serde_json::Value;

use super::fault::Fault;
use super::judge::Judge;
use crate::support::*;

pub const WORKER: &str = "w1";

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Makes port 6443 of `laptop` lead to whichever of these API servers is ready.
pub fn balance(laptop: &Host, masters: &[&Host]) {
    let server = |host: &&Host| {
        format!("  server {} {} check check-ssl verify none inter 300 rise 1 fall 1\n", host.name, api_of(host))
    };
    let servers: String = masters.iter().map(server).collect();
    let options = "  option httpchk GET /readyz\n  default-server on-marked-down shutdown-sessions";
    haproxy(laptop, &format!("listen api\n  bind :6443\n{options}\n{servers}"));
}

pub struct Soak {
    seed: u64,
    random: Rng,
    client: Client,
    /// Only the long suite judges `status`.
    pub judge: Option<Judge>,
    pub faults: usize,
    acknowledged: usize,
}

impl Soak {
    pub fn new(client: Client, judge: Option<Judge>) -> Self {
        let seed = setting("BARQUE_SEED", 1);
        Self { seed, random: Rng::with_seed(seed), client, judge, faults: 0, acknowledged: 0 }
    }

    /// Runs `work` under a steady client, which must lose no write.
    pub fn round(&mut self, name: &str, work: impl FnOnce(&mut Self)) {
        step(&format!("seed {}, after {} faults: {name}", self.seed, self.faults), || {
            let writer = Writer::start(self.client.clone());
            work(self);
            let tally = writer.finish();
            assert_eq!(tally.lost, 0);
            self.acknowledged += tally.acknowledged;
        });
    }

    /// Injects `count` faults, one or two at a time. One that hits nothing is drawn again.
    pub fn inject(&mut self, masters: &[&Host], worker: Option<&Host>, count: usize) {
        let total = self.faults + count;
        // A second damaged database would need `recover`, which is not healing unaided.
        let mut may_corrupt = true;
        while self.faults < total {
            let at_once = (total - self.faults).min(1 + usize::from(self.random.u8(0..4) == 0));
            let mut hosts: Vec<&Host> = masters.iter().copied().chain(worker).collect();
            self.random.shuffle(&mut hosts);
            let mut faults = Vec::new();
            for host in &hosts[..at_once] {
                let fault = self.draw(host, hosts[hosts.len() - 1], may_corrupt);
                if fault.begin(host) {
                    eprintln!("  fault: {fault:?} on {} at {}", host.name, jiff::Timestamp::now().strftime("%T%.1f"));
                    may_corrupt &= !matches!(fault, Fault::CorruptEtcd);
                    faults.push((host, fault));
                }
            }
            if faults.is_empty() {
                continue;
            }
            std::thread::sleep(Duration::from_millis(self.random.u64(200..3000)));
            for (host, fault) in &faults {
                fault.end(host);
            }
            std::thread::sleep(Duration::from_millis(self.random.u64(0..3000)));
            self.faults += faults.len();
            if let Some(judge) = self.judge.as_mut().filter(|_| self.random.bool()) {
                judge.try_the_claim(&mut self.random, masters);
            }
        }
    }

    fn draw(&mut self, host: &Host, peer: &Host, may_corrupt: bool) -> Fault {
        let random = &mut self.random;
        if is_long_suite() && random.u8(0..4) == 0 {
            Fault::draw_further(random, peer)
        } else if host.name == WORKER {
            Fault::draw_for_worker(random)
        } else {
            Fault::draw(random, may_corrupt)
        }
    }

    /// Checks that the writes of the earlier rounds are still there too.
    pub fn finish(self) {
        let listed = self.client.get("/api/v1/namespaces/default/configmaps?labelSelector=writer").unwrap();
        assert!(listed["items"].as_array().unwrap().len() >= self.acknowledged);
        eprintln!("seed {}: {} faults, {} writes acknowledged, none lost", self.seed, self.faults, self.acknowledged);
        if let Some(judge) = self.judge {
            eprintln!("seed {}: {}", self.seed, judge.summary());
        }
    }
}

/// Waits until the cluster is healthy and at rest, and checks that its control-plane nodes agree on every key.
pub fn assert_healed(laptop: &Host, masters: &[&Host], pki: &str) {
    let m1 = masters[0];
    let count = masters.len();
    until("the cluster is at rest", || {
        let status = await_healthy(m1, count);
        ensure!(status["change"].is_null() && status["turn"].is_null(), "{status}");
        Ok(())
    });
    assert_eq!(cross_check(laptop, &m1.sh("barque kubeconfig").ok(), masters), (count * count, count * count));
    let shared =
        format!("cd {pki}; cat {{ca,etcd/ca,front-proxy-ca}}.* sa.* {DATA}/config/encryption.yaml | sha256sum");
    assert!(masters.iter().all(|master| master.sh(&shared).ok() == m1.sh(&shared).ok()));
}

/// Runs `barque verify`. Only its DNS check may need more than one run: client-go takes up to 45 s to notice that
/// CoreDNS's watch has died with a fault, and until then CoreDNS does not know `verify`'s new Service.
pub fn await_pods_work(master: &Host) {
    until("CoreDNS knows new Services", || {
        let report: Value = serde_json::from_str(&master.sh("barque verify -o json").stdout).unwrap();
        let checks = report["checks"].as_array().unwrap_or_else(|| panic!("{report}"));
        let failed: Vec<&Value> = checks.iter().filter(|check| check["passed"] != true).collect();
        assert!(failed.iter().all(|check| check["name"] == "dns"), "{report}");
        if !failed.is_empty() {
            let log = master.sh("barque kubectl -n kube-system logs -l k8s-app=kube-dns --timestamps").stdout;
            eprintln!("  DNS is late at {}:\n{log}", jiff::Timestamp::now());
        }
        ensure!(failed.is_empty(), "{report}");
        Ok(())
    });
}
