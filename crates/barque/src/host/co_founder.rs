//! What a control-plane node does when `apply` has it found a cluster together with others.
//!
//! First each [`meet`]s the others and makes its key. Then the lead's `init` seals the cluster's keys to all of them,
//! and each [`start`]s from that state.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context as _, Result, ensure};
use barque_core::node::sources::Sources;
use barque_core::node::{Host, Id, NodeRecord};
use barque_core::state::{ClusterState, StateCopy};
use barque_core::stored::Stored;
use barque_core::types::names::Name;
use barque_host::{facts, files};
use barque_node::agent_client;
use barque_node::local_state::{LocalMaster, LocalNode};
use barque_node::reachability::founders::{self, Peer};
use barque_plan::render::files::PRIVATE;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::enrol::{self, Enrolment};
use super::this_host;
use crate::cluster::node_health;
use crate::context::Context;
use crate::options::HostOptions;

#[derive(Clone, Serialize, Deserialize)]
pub struct Founder {
    pub name: Name,
    pub address: IpAddr,
    /// What it greets the others with, so that another machine at its address is noticed.
    pub greeting: Id,
}

#[derive(Serialize, Deserialize)]
pub struct Meeting {
    pub own: Founder,
    pub others: Vec<Founder>,
    pub lead_address: IpAddr,
    /// The address that the config file gives for this host, if any.
    pub fixed_address: Option<IpAddr>,
    pub sources: Option<Sources>,
}

/// Checks that the founders reach each other, and prepares this host's record. Its private key never leaves it.
pub async fn meet(context: &Context, meeting: Meeting) -> Result<Host> {
    let options = HostOptions { address: meeting.fixed_address, ..HostOptions::default() };
    let own = &meeting.own;
    // A join takes the address from which the host reaches the cluster, and `apply` has only asked for its usual one.
    ensure!(
        meeting.fixed_address.is_some() || facts::source_towards(meeting.lead_address) == Some(own.address),
        "it reaches {} from another address than {}",
        meeting.lead_address,
        own.address
    );
    let mut node = this_host::describe(&options, own.name.clone(), own.address, context.node_programs()?);
    node.programs.sources = meeting.sources.unwrap_or(node.programs.sources);
    node.kubelet = this_host::kubelet(&options, context.images_dir()?).await?;
    let meet_at = async |port: u16| {
        let others: Vec<Peer<'_>> =
            meeting.others.iter().map(|other| (SocketAddr::new(other.address, port), &other.greeting)).collect();
        founders::meet((SocketAddr::new(own.address, port), &own.greeting), &others).await
    };
    try_join_all(node.host.ports.shared().map(meet_at)).await?;
    let _lock = enrol::lock(&context.layout)?;
    files::write(&context.layout.founder_record(), &node.encode(), PRIVATE)?;
    Ok(node.host)
}

/// Starts this host as one of the control-plane nodes in `state`, and waits until it is ready. It can be run again.
pub async fn start(context: &Context, state: ClusterState) -> Result<()> {
    let enrolment = match LocalMaster::load(&context.layout)? {
        Some(held) => {
            ensure!(held.copy.state.id == state.id, "it is a node of another cluster");
            let is_corrected = state.corrects(&held.copy.state);
            let records = if is_corrected { records_in(context, held.node, state)? } else { held };
            if is_corrected {
                replace_unused_records(&records).await?;
            }
            Enrolment::resuming(context, &[LocalNode::Master(Box::new(records))], this_host::launcher())?
        }
        None => {
            let prepared = files::read(&context.layout.founder_record())?.context(START_OVER)?;
            Enrolment::of_new_master(records_in(context, NodeRecord::decode(&prepared)?, state)?)
        }
    };
    enrolment.execute(context).await?;
    node_health::await_node(&context.own_node()?.context("the node's record has gone")?).await.map(drop)
}

const START_OVER: &str = "it has lost the key with which it was to found the cluster. To start over, run `barque \
                          reset` on the other control-plane nodes";

fn records_in(context: &Context, node: NodeRecord, state: ClusterState) -> Result<LocalMaster> {
    let identity = state.master(&node.host.id).context(START_OVER)?.identity.clone();
    Ok(LocalMaster::new(&context.layout, node, StateCopy { state, identity, has_joined: true }))
}

/// Stops a node whose cluster has never served, and gives it corrected settings.
pub async fn replace_unused_records(records: &LocalMaster) -> Result<()> {
    let layout = &records.layout;
    let _lock = enrol::lock(layout)?;
    agent_client::stop_agent(layout).await?;
    agent_client::stop(std::slice::from_ref(layout), async {}).await?;
    // Delete the files of the old settings, or the agent would report them as manual edits.
    files::remove_tree(&layout.config_dir())?;
    files::remove_tree(&layout.repair_log())?;
    records.write()
}
