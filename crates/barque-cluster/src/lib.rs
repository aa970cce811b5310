//! etcd and Kubernetes operations, in barque's own types.

pub mod api;
pub mod discovery;
pub mod etcd;
pub mod https;
pub mod store;
pub mod wait;
