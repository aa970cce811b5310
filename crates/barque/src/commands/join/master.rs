//! Joining as a control-plane node.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use barque_cluster::api::{Api, Login};
use barque_cluster::wait::{self, Attempt};
use barque_core::node::layout::Layout;
use barque_core::pki::token::{BootstrapToken, OpeningKey};
use barque_core::spec::node_groups;
use barque_core::state::{JoinTicket, StateCopy};
use barque_host::{facts, files, redundant_file, systemd};
use barque_node::local_state::LocalMaster;
use barque_node::{agent_client, local_state, reachability};
use barque_pki::{identity, seal};
use barque_plan::etcd::membership;
use barque_plan::objects::tokens::Ticket;
use barque_plan::objects::{node_settings, nodes, tokens};

use super::args::Args;
use super::discover::{Found, RIGHTS_DELAY, refusal};
use crate::cluster::retry::with_retries;
use crate::context::Context;
use crate::host::checks;
use crate::host::enrol::Enrolment;
use crate::host::this_host;
use crate::terminal::ui;

/// Runs the checks and prepares the join, without making this host a member yet.
pub(super) async fn prepare<'a>(
    context: &Context,
    args: &Args,
    found: &Found,
    key: &OpeningKey,
) -> Result<Enrolment<'a>> {
    let ticket = open_ticket(&found.api, &found.token, key).await?;
    let store = local_state::connect(&ticket.identity, ticket.external_etcd.as_ref(), &ticket.masters)
        .await
        .context("a control-plane node must reach the existing etcd members, on TCP ports 2379 and 2380")?;
    let snapshot = store.snapshot().await?;
    if identity::digest(&ticket.identity) != snapshot.state.identity_digest {
        bail!("the cluster's keys have just changed. Run this command again");
    }
    let peer = ticket.masters.first().map(|master| master.address);
    let address =
        this_host::address(&args.host, peer.and_then(facts::source_towards), peer.map(|peer| peer.is_ipv4()))?;
    let mut node = this_host::describe(&args.host, this_host::name(&args.host)?, address, context.node_programs()?);
    node.kubelet = this_host::kubelet(&args.host, context.images_dir()?).await?;
    this_host::enforce(
        checks::run(&context.layout, &node, &node_settings::of(&snapshot.state, &ticket.identity, None)).await?,
        &args.checks,
    )?;
    membership::admit(&node.host, &snapshot)?;
    if let Some(virtual_address) = snapshot.state.spec.virtual_ip {
        barque_plan::virtual_ip::check(virtual_address, snapshot.state.in_service().chain([&node.host]))?;
        if facts::interface_towards(virtual_address).is_none() {
            ui::warn(&format!(
                "this host is not on the subnet of the virtual IP {virtual_address}, so it cannot hold it"
            ));
        }
    }
    found.check_name_is_free(&node.host.name).await?;
    node_groups::check_agreement(&snapshot.state.spec.node_groups, [node.host.name.as_str()])?;
    if node.kubelet.is_some() {
        let admin = local_state::temporary_certificate(&ticket.identity.cluster_ca, &["system:masters"])?;
        let api = Api::direct(&found.server, &found.info.ca, &Login::Certificate(&admin))?;
        let others = with_retries(async || Ok(api.collect(&nodes::all(), |_| Some(())).await?)).await?;
        nodes::check_room(&snapshot.state.spec, others.len())?;
    }
    if !args.checks.dry_run {
        reachability::ask(&store, &node.host, snapshot.state.has_own_etcd()).await?;
        ui::say(&format!(
            "Joining as the control-plane node {} ({address}), which the others can reach",
            node.host.name
        ));
    }
    let copy = StateCopy {
        state: snapshot.state,
        identity: seal::seal(&ticket.identity, node.host.sealing_key)?,
        has_joined: false,
    };
    Ok(Enrolment::of_new_master(LocalMaster::new(&context.layout, node, copy)))
}

async fn open_ticket(api: &Api, token: &BootstrapToken, key: &OpeningKey) -> Result<JoinTicket> {
    let began = std::time::Instant::now();
    let sealed =
        wait::until(Duration::from_secs(15), async || match api.get(&tokens::ticket_secret(&token.id)).await {
            Ok(secret) => Ok(match secret.as_ref().and_then(Ticket::from_secret).and_then(|ticket| ticket.sealed) {
                Some(sealed) => Attempt::Done(sealed),
                None => Attempt::NotYet("no control-plane node has prepared the keys for this token".into()),
            }),
            Err(error) if error.is_transient() || began.elapsed() < RIGHTS_DELAY => {
                Ok(Attempt::NotYet(error.to_string()))
            }
            Err(error) if error.code() == Some(403) => bail!(
                "the token {} does not admit control-plane nodes. Make one that does with `barque token create \
                 --control-plane`",
                token.id
            ),
            Err(error) => Err(refusal(error, token)),
        });
    match seal::open(&sealed.await?, key) {
        Err(barque_pki::Error::CannotOpen) => {
            bail!("--certificate-key is not the key that was printed with the token {}", token.id)
        }
        opened => Ok(opened?),
    }
}

/// Cleans up after a join that has failed for good.
pub(super) async fn clear(layout: &Layout) -> Result<()> {
    if systemd::unit_is_for(layout.root()) == Some(true) {
        systemd::stop_and_remove().await?;
    }
    agent_client::stop(std::slice::from_ref(layout), async {}).await?;
    for data in files::list(&layout.etcd_data())?.iter().filter(|path| !path.ends_with("lost+found")) {
        files::move_aside(data, &layout.set_aside())?;
    }
    for path in redundant_file::paths(&layout.node_record()) {
        files::remove_tree(&path)?;
    }
    Ok(())
}
