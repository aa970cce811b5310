//! The Kubernetes API, through `kube`.
//!
//! Reads are typed. Writes are patches or server-side applies, because writing a typed object back would drop the
//! fields that a newer server knows and `k8s-openapi` does not.

mod cache_writer;
mod client;
mod error;
mod exec;
mod manifests;
mod read;
mod watch;
mod write;

pub use client::Api;
pub use error::Error;
pub use manifests::WEBHOOK_IS_DOWN;
pub use read::{Scope, list_path, object_path};
pub use watch::WatchCache;
pub use write::Drift;

pub use crate::route::Login;
