//! barque, real kubeadm and the floor, measured side by side on the same programs. `scripts/bench` runs it.

mod balancer;
mod cluster;
mod growth;
mod start;

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::{Host, Init, Lab, kubeadm};

/// Each reading's value in every run, by the work and then by who did it.
#[derive(Default)]
struct Readings(BTreeMap<(&'static str, String), Vec<f64>>);

impl Readings {
    fn note(&mut self, work: &'static str, by: impl Into<String>, value: f64) {
        let by = by.into();
        eprintln!("= {work}, {by}: {value:.2}");
        self.0.entry((work, by)).or_default().push(value);
    }

    fn table(&self) -> String {
        let median = |values: &Vec<f64>| {
            let mut sorted = values.clone();
            sorted.sort_by(f64::total_cmp);
            sorted[sorted.len() / 2]
        };
        let row = |((work, by), values): (&(&'static str, String), &Vec<f64>)| {
            let ours = self.0.get(&(*work, "barque".into())).filter(|_| by != "barque" && median(values) > 0.0);
            let ratio = ours.map(|ours| format!("{:.2}", median(ours) / median(values))).unwrap_or_default();
            let all: Vec<String> = values.iter().map(|value| format!("{value:.2}")).collect();
            format!("| {work} | {by} | {:.2} | {} | {ratio} |\n", median(values), all.join(", "))
        };
        format!(
            "| Work | By | Median | Runs | barque ÷ this |\n|---|---|---|---|---|\n{}",
            self.0.iter().map(row).collect::<String>()
        )
    }
}

fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

/// A host with systemd, a running containerd, and the images already in it.
fn ready_host<'a>(lab: &'a Lab, name: &str, number: u8) -> Host<'a> {
    let host = lab.host_with(name, number, Init::Systemd);
    kubeadm::start_runtime(&host, true);
    kubeadm::import(&host, "/opt/kit/images/coredns.tar");
    host.write(
        "/root/cluster.yaml",
        format!("apiVersion: barque.dev/v1\nkind: Cluster\nspec: {{kubelet: {{{}}}}}\n", kubeadm::LAB_KUBELET),
    );
    host
}

/// All groups, if none is named.
pub fn run(runs: usize, chosen: &[&str]) -> Result<()> {
    type Group = (&'static str, fn(&mut Readings));
    let groups: [Group; 5] = [
        ("start", start::measure),
        ("barque", cluster::of_barque),
        ("kubeadm", cluster::of_kubeadm),
        ("balancer", balancer::measure),
        ("growth", growth::measure),
    ];
    ensure!(
        chosen.iter().all(|name| groups.iter().any(|group| group.0 == *name)),
        "the groups are {:?}",
        groups.map(|group| group.0)
    );
    let mut readings = Readings::default();
    for _ in 0..runs {
        groups
            .iter()
            .filter(|(name, _)| chosen.is_empty() || chosen.contains(name))
            .for_each(|(_, measure)| measure(&mut readings));
    }
    Ok(write!(std::io::stdout(), "{}", readings.table())?)
}
