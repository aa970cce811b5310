//! `barque adopt`.

mod host;
mod master;
mod worker;

use std::time::Duration;

use anyhow::{Context as _, Result};
use barque_cluster::wait::{self, Attempt};
use barque_core::Invalid;
use barque_core::node::Role;
use barque_core::node::switch::Switch;
use barque_core::state::ClusterState;
use barque_core::state::adoption::Direction;
use barque_core::types::names::Name;
use barque_node::local_state::{LocalMaster, LocalNode};
use barque_node::state_writer;
use barque_plan::adoption::switch::Edit;
use barque_plan::objects::nodes;
use barque_plan::rollout::adoption;
use barque_plan::state_edit::StateEdit;
use serde_json::{Value, json};

use crate::context::Context;
use crate::host::{enrol, switch};
use crate::terminal::ui;

#[derive(clap::Args)]
#[command(after_help = "Run it on each host, the control-plane nodes first; or on all at once with `barque apply -f \
                        FILE --adopt`.\nA host that does not come up healthy goes back to kubeadm by itself. If the \
                        command is interrupted, run it again.")]
pub struct Args {
    /// Print what was found, the settings, and what cannot be carried over, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// On a control-plane node, also wait for the rollouts that follow the last node, such as encrypting Secrets
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Begin again without these control-plane nodes, which are all that were adopted so far and are gone for good
    #[arg(long, value_name = "NAMES", value_delimiter = ',', conflicts_with = "dry_run")]
    dead: Vec<Name>,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    switch::check_host()?;
    let mut document = json!({});
    if args.dry_run && switch::reports_unfinished(context) {
        return Ok(());
    }
    if !args.dry_run && context.layout.switch_journal().exists() {
        let _lock = enrol::lock(&context.layout)?;
        switch::resume(context).await?;
    }
    match context.own_node()? {
        None => match adopt(context, &args).await? {
            Some(plan) => document = plan,
            None => return Ok(()),
        },
        Some(LocalNode::Worker(records)) if records.copy.settings.is_foreign && !args.dry_run => {
            worker::follow_settings(context, *records).await?;
        }
        Some(LocalNode::Master(records)) if !args.dry_run => call_off_hand_back(&records).await?,
        Some(_) => {}
    }
    let node = context.own_node()?.context("the node's record has gone")?;
    let record = node.record();
    let mut text = format!("barque runs {}.", record.host.name);
    if let LocalNode::Master(records) = &node {
        if args.wait {
            await_rollouts(&node, records).await?;
        }
        text += &next_steps(context, &records.store().await?.snapshot().await?.state);
    }
    document["name"] = json!(record.host.name);
    document["role"] = json!(record.role);
    document["caCertHashes"] = json!(crate::cluster::saved_cluster::pins(&node.settings()?.ca)?);
    context.print(&document, &text);
    Ok(())
}

/// Returns the plan that was carried out, or `None` after a dry run.
async fn adopt(context: &Context, args: &Args) -> Result<Option<Value>> {
    let refused = |error: anyhow::Error| match error.downcast::<Invalid>() {
        Ok(Invalid(reason)) => switch::refusal(Direction::Adopt, &[reason]).into(),
        Err(error) => error.context("this host was not adopted, and nothing was changed"),
    };
    let found = host::KubeadmNode::read().await.map_err(refused)?;
    let (plan, pending) = match found.role() {
        Role::Master => master::plan(context, &found, &args.dead).await,
        Role::Worker => worker::plan(context, &found, args.dry_run).await,
    }
    .map_err(refused)?;
    let Some(document) = plan.agree(context, args.dry_run)? else { return Ok(None) };
    let _lock = enrol::lock(&context.layout)?;
    found.keep_programs(&pending.node).await?;
    if let LocalNode::Master(records) = &pending.node {
        let read = async || {
            let is_first = records.copy.state.is_founding();
            let state =
                if is_first { records.copy.state.clone() } else { records.store().await?.snapshot().await?.state };
            Ok((
                ClusterState { disruption_lock: state.disruption_lock.clone().filter(|_| !is_first), ..state },
                records.identity()?,
            ))
        };
        switch::await_turn(&plan.name, read).await.context("this host was not adopted")?;
    }
    let write_records = || match &pending.node {
        LocalNode::Master(records) => records.write(),
        LocalNode::Worker(records) => records.write(),
    };
    switch::begin(&context.layout, &pending.switch, write_records).await?;
    switch::follow(context).await?;
    Ok(Some(document))
}

/// The records and the journal that make this host a node, once the operator has agreed.
struct Pending {
    node: LocalNode,
    switch: Switch,
}

async fn call_off_hand_back(records: &LocalMaster) -> Result<()> {
    wait::until(Duration::from_secs(30), async || {
        let store = records.store().await?;
        let snapshot = store.snapshot().await?;
        if snapshot.state.adoption_progress().is_none_or(|progress| progress.direction == Direction::Adopt) {
            return Ok(Attempt::Done(()));
        }
        if state_writer::commit(&store, &snapshot, &StateEdit::Adoption(Edit::RequestAdoption)).await? {
            ui::say("The hand-back is called off");
        }
        anyhow::Ok(Attempt::NotYet("the cluster's state keeps changing".into()))
    })
    .await
}

async fn await_rollouts(node: &LocalNode, records: &LocalMaster) -> Result<()> {
    let api = node.api()?;
    switch::await_rollouts(records, async |_, snapshot| {
        let nodes = api.collect(&nodes::all(), nodes::shared_summary).await?;
        let nodes = nodes.into_iter().map(|node| (node.name.clone(), node)).collect();
        Ok(!matches!(adoption::next_rollout(&snapshot.state, &nodes), adoption::Next::Own(_)))
    })
    .await
}

fn next_steps(context: &Context, state: &ClusterState) -> String {
    let left = barque_core::list(state.on_kubeadm().map(|host| &host.name));
    match state.adoption_progress() {
        Some(_) if !left.is_empty() => format!(" Next, run `barque adopt` on {left}, and then on each worker."),
        Some(progress) if !progress.has_encrypted_secrets => format!(
            " Every control-plane node is in, so Secrets are now being encrypted. Meanwhile, run `barque adopt` on \
             each worker. `{}` shows what is left.",
            context.command("status")
        ),
        Some(progress) if !progress.verifies_kubelets => {
            format!(" `{}` shows which nodes are left.", context.command("status"))
        }
        _ => String::new(),
    }
}
