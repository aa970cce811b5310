//! The agent: loops that observe, ask a planner, act and report.

mod agent;
pub mod control;
mod front_door;
mod health;
pub mod knock;
mod link;
mod membership;
mod node;
mod programs;
pub mod proxy;
pub mod records;
mod render;
mod supervisor;

pub use agent::run;
