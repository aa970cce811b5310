//! Every decision that barque makes, as pure functions of what is wanted and what was observed.

pub mod certificates;
pub mod commands;
pub mod enrol;
pub mod files;
pub mod kubeconfig;
pub mod membership;
pub mod objects;
pub mod preflight;
pub mod record;
pub mod status;
pub mod supervise;
pub mod tokens;

#[cfg(test)]
mod samples;
