//! Measurements, and the table that reports them.

use std::collections::BTreeMap;
use std::time::Instant;

/// Each reading's value in every run, by the work and then by who did it.
#[derive(Default)]
pub struct Readings(BTreeMap<(String, String), Vec<f64>>);

impl Readings {
    pub fn note(&mut self, work: &str, by: impl Into<String>, value: f64) {
        let by = by.into();
        eprintln!("= {work}, {by}: {value:.2}");
        self.0.entry((work.into(), by)).or_default().push(value);
    }

    pub fn table(&self) -> String {
        let median = |values: &Vec<f64>| {
            let mut sorted = values.clone();
            sorted.sort_by(f64::total_cmp);
            sorted[sorted.len() / 2]
        };
        let row = |((work, by), values): (&(String, String), &Vec<f64>)| {
            let ours = self.0.get(&(work.clone(), "barque".into())).filter(|_| by != "barque" && median(values) > 0.0);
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

pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}
