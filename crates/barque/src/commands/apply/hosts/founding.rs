//! Creating the cluster: on the lead alone, or on several control-plane nodes that start together.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail};
use barque_core::config::Config;
use barque_core::list;
use barque_core::state::ClusterState;
use barque_core::types::names::San;
use barque_plan::etcd::membership::quorum;
use barque_plan::provision::hosts::HostStep;
use futures_util::future::try_join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use serde_json::{Value, json};

use super::cluster::with_public_addresses;
use super::host::{Host, run_on};
use crate::context::Context;
use crate::host::co_founder::{Founder, Meeting};
use crate::host::request::Request;
use crate::terminal::ui;

pub(super) async fn found(context: &Context, config: &Config, hosts: &mut [Host], lead: usize) -> Result<()> {
    let config = &with_public_addresses(config, hosts, &BTreeMap::new());
    let init = async |lead: &Host, more: Option<String>| {
        let words = ["init", "--config=-", "--no-tokens"].map(String::from).into_iter().chain(lead.flags());
        run_on(context, &lead.remote, words.chain(more), Some(config)).await
    };
    let Some(co_founders) = choose_co_founders(context, hosts, lead).await else {
        return init(&hosts[lead], None).await.map(drop);
    };
    let state = init(&hosts[lead], Some(format!("--co-founders={}", json!(co_founders)))).await?;
    let state: ClusterState = serde_json::from_value(state)?;
    let present = hosts.iter().filter(|host| is_founder(host)).count();
    let mut spare = present.checked_sub(quorum(state.masters.len())).with_context(|| {
        format!(
            "{} began to found this cluster, and too few of them are listed and reachable. Bring them back, or start \
             over with `barque reset` on each",
            list(state.active().map(|host| &host.name))
        )
    })?;
    let request = &Request::StartAsFounder(Box::new(state));
    let start = async |host: &mut Host| {
        if host.step == HostStep::Found {
            return init(host, None).await.map(|_| None);
        }
        if host.failure.is_none() {
            let outcome = host.remote.ask(request).await;
            host.settle(outcome.map(drop));
        }
        Ok(host.failure_line())
    };
    let mut starting: FuturesUnordered<_> = hosts.iter_mut().filter(|host| is_founder(host)).map(start).collect();
    let mut failures = String::new();
    while let Some(outcome) = starting.next().await {
        let Some(failure) = outcome? else { continue };
        failures += &failure;
        if spare == 0 {
            bail!("too few control-plane nodes have started. Fix the cause, and run this again:{failures}");
        }
        spare -= 1;
    }
    Ok(())
}

fn is_founder(host: &Host) -> bool {
    matches!(host.step, HostStep::Found | HostStep::CoFound)
}

/// The hosts to tell the lead about, or `None` if it founds alone. If the founders cannot meet, the others join
/// afterwards instead. A join names the exact fault, and fails without harm to the rest.
async fn choose_co_founders(context: &Context, hosts: &mut [Host], lead: usize) -> Option<Vec<Value>> {
    if !hosts[lead].pins().is_empty() {
        // An earlier run has chosen them, and the lead's state lists them.
        return Some(Vec::new());
    }
    let founders: Vec<&Host> = hosts.iter().filter(|host| is_founder(host)).collect();
    if founders.len() == 1 {
        return None;
    }
    match meet(context, &founders).await {
        Ok(met) => Some(met.into_iter().skip(1).collect()),
        Err(error) => {
            ui::say(&format!("The control-plane nodes will join one by one: {}", barque_core::causes(error.as_ref())));
            for host in hosts.iter_mut().filter(|host| host.step == HostStep::CoFound) {
                host.step = HostStep::Join;
            }
            None
        }
    }
}

/// Returns what each will be as a node. In a new cluster, the lead is the first.
async fn meet(context: &Context, hosts: &[&Host]) -> Result<Vec<Value>> {
    let founders = hosts.iter().map(|host| describe(host)).collect::<Result<Vec<Founder>>>()?;
    let ask = async |(host, own): (&&Host, &Founder)| {
        let meeting = Meeting {
            own: own.clone(),
            others: founders.iter().filter(|other| other.name != own.name).cloned().collect(),
            lead_address: founders[0].address,
            fixed_address: host.entry.own_address(),
            sources: context.sources(),
        };
        let met = host.remote.ask(&Request::MeetFounders(Box::new(meeting))).await;
        met.with_context(|| format!("on {}", host.remote.destination))
    };
    try_join_all(hosts.iter().zip(&founders).map(ask)).await
}

fn describe(host: &Host) -> Result<Founder> {
    let seen = host.description.as_ref().ok().map(|description| &description.seen).filter(|_| host.failure.is_none());
    match seen.map(|seen| (&seen.name, &seen.api.host)) {
        Some((name, &San::Ip(address))) => {
            Ok(Founder { name: name.clone(), address, greeting: barque_pki::random::id() })
        }
        _ => bail!("{} is not ready", host.remote.destination),
    }
}
