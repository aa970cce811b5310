//! Validated types and stored formats. No I/O, no async, no clock.

#[macro_use]
mod text;

pub mod backends;
pub mod backup;
pub mod certs;
pub mod change;
pub mod config;
pub mod extra_args;
pub mod identity;
pub mod inventory;
pub mod layout;
pub mod names;
pub mod network;
pub mod node;
pub mod period;
pub mod process;
pub mod report;
pub mod secret;
pub mod site;
pub mod sources;
pub mod spec;
pub mod state;
pub mod stored;
pub mod token;
pub mod users;
pub mod version;
pub mod worker;
pub mod yaml;

pub use text::{Invalid, causes, list, merge, shell_word};
