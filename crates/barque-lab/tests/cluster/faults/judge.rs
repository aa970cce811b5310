//! Holds `status` to its word: when it says that the cluster is healthy, or can lose a control-plane node, one is taken
//! away.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use barque_lab::{Client, Host};
use fastrand::Rng;
use serde_json::{Value, json};

/// Covers an election in etcd, a move of the virtual IP, and a restart that a rollout had already begun.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(100);

pub struct Judge {
    client: Client,
    asked: usize,
    outages: Vec<Duration>,
}

impl Judge {
    pub fn new(client: Client) -> Self {
        Self { client, asked: 0, outages: Vec::new() }
    }

    pub fn try_the_claim(&mut self, random: &mut Rng, masters: &[&Host]) {
        self.asked += 1;
        let [asked, victim] = [(); 2].map(|()| random.choice(masters).unwrap());
        // Just after a fault, `status` may have no answer at all, which claims nothing.
        let status: Value = serde_json::from_str(&asked.sh("barque status -o json").stdout).unwrap_or_default();
        if status["canLose"].as_u64().unwrap_or(0) == 0 && status["healthy"] != true {
            return;
        }
        let outage = self.outage_without(victim).unwrap_or_else(|error| {
            panic!("{} said that one can be lost, but without {}, {error:#}\n{status}", asked.name, victim.name)
        });
        eprintln!("  judged: without {}, a write succeeded after {:.1} s", victim.name, outage.as_secs_f32());
        self.outages.push(outage);
    }

    /// Cuts the host off until a write has succeeded.
    pub fn outage_without(&self, victim: &Host) -> Result<Duration> {
        let map = json!({"metadata": {"generateName": "judge-"}});
        victim.set_cut_off(true);
        let began = Instant::now();
        let mut write = self.client.post("/api/v1/namespaces/default/configmaps", &map);
        while write.is_err() && began.elapsed() < LONGEST_OUTAGE {
            std::thread::sleep(RETRY);
            write = self.client.post("/api/v1/namespaces/default/configmaps", &map);
        }
        let outage = began.elapsed();
        victim.set_cut_off(false);
        match write {
            Ok(_) => Ok(outage),
            Err(error) => bail!("no write succeeded for {outage:?}: {error:#}"),
        }
    }

    pub fn summary(&self) -> String {
        format!(
            "`status` was asked {} times and put to the test {} times; a write took {:.1} s at most",
            self.asked,
            self.outages.len(),
            self.outages.iter().max().copied().unwrap_or_default().as_secs_f32()
        )
    }

    pub fn has_judged(&self) -> bool {
        !self.outages.is_empty()
    }
}
