//! etcd and Kubernetes operations, in barque's own types.

pub mod api;
pub mod cri;
pub mod discovery;
pub mod etcd;
mod grpc;
pub mod https;
pub mod route;
pub mod serve;
pub mod store;
pub mod wait;
