//! What a backup holds besides etcd's database.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::identity::Identity;
use crate::state::ClusterState;
use crate::stored::Stored;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub taken: Timestamp,
    /// Every write up to this revision is in the database.
    pub revision: i64,
    pub state: ClusterState,
    pub identity: Identity,
}

impl Stored for Manifest {
    const KIND: &'static str = "backup";
    const FORMAT: u32 = 1;
}
