//! The built-in pod network: a bridge on each node, and a route to each other node's pods.

pub mod cni;
pub mod founders;
pub mod routes;
pub mod rules;

pub const BRIDGE: &str = "barque0";
pub const TUNNEL: &str = "barque.vx";
pub const TUNNEL_PORT: u16 = 8472;
/// The VXLAN id. It is not 1, because flannel uses that on the same port.
const TUNNEL_ID: u32 = 6443;
