//! Measures barque, kubeadm and a start by hand side by side, on the same programs. `scripts/bench` runs it.

mod apply;
mod balancer;
mod cluster;
mod growth;
mod hosts;
mod loss;
mod parallel;
mod policies;
mod readings;
mod rollouts;
mod start;
mod virtual_ip;

use std::io::Write;

use anyhow::{Result, ensure};

use self::readings::Readings;

/// Runs the chosen groups of benchmarks, or all of them if none is named.
pub fn run(runs: usize, chosen: &[&str]) -> Result<()> {
    type Group = (&'static str, fn(&mut Readings));
    let groups: [Group; 12] = [
        ("start", start::measure),
        ("bundle", start::from_a_bundle),
        ("apply", apply::of_masters),
        ("workers", apply::of_workers),
        ("rollouts", rollouts::measure),
        ("barque", cluster::of_barque),
        ("kubeadm", cluster::of_kubeadm),
        ("adoption", cluster::of_adoption),
        ("balancer", balancer::measure),
        ("growth", growth::measure),
        ("policies", policies::measure),
        ("virtual-ip", virtual_ip::measure),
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
