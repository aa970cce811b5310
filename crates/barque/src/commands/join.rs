//! `barque join`.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use barque_agent::records::{self, Records};
use barque_agent::{control, knock};
use barque_cluster::api::{Api, Login};
use barque_cluster::discovery;
use barque_cluster::wait::{self, Attempt};
use barque_core::Invalid;
use barque_core::names::Endpoint;
use barque_core::report::Standing;
use barque_core::state::{JoinTicket, StateCopy};
use barque_core::token::{BootstrapToken, CaPin, OpeningKey};
use barque_host::{facts, files, systemd, twin};
use barque_pki::{identity, inspect, seal};
use barque_plan::tokens::{self, Ticket};
use barque_plan::{membership, preflight};
use jiff::Timestamp;
use serde_json::json;

use crate::context::Context;
use crate::enrol::Enrolment;
use crate::options::{CheckOptions, HostOptions, confidential};
use crate::{this_host, ui};

/// Time for a new token's rights to reach every API server.
const RIGHTS_DELAY: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(
    after_help = "`barque token create --control-plane`, on a master, prints the whole command.\nIf join is interrupted, run it again: it carries on."
)]
pub struct Args {
    /// Any master, or the cluster's endpoint
    #[arg(value_name = "HOST[:PORT]")]
    server: Endpoint,
    /// The bootstrap token
    #[arg(long, alias = "discovery-token", env = "BARQUE_TOKEN", hide_env_values = true, value_parser = confidential::<BootstrapToken>())]
    token: BootstrapToken,
    /// The hash of the cluster's CA, as sha256:HEX; may be repeated
    #[arg(
        long = "discovery-token-ca-cert-hash",
        value_name = "HASH",
        value_delimiter = ',',
        required_unless_present = "skip_ca_verification"
    )]
    pins: Vec<CaPin>,
    /// Do without the hash, so that anyone who knows the token can pose as the cluster
    #[arg(long = "discovery-token-unsafe-skip-ca-verification")]
    skip_ca_verification: bool,
    /// Join as a master
    #[arg(long, requires = "certificate_key")]
    control_plane: bool,
    /// The key that opens the cluster's keys for a new master
    #[arg(long, env = "BARQUE_CERTIFICATE_KEY", hide_env_values = true, value_name = "KEY", value_parser = confidential::<OpeningKey>())]
    certificate_key: Option<OpeningKey>,
    #[command(flatten)]
    host: HostOptions,
    #[command(flatten)]
    checks: CheckOptions,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let Some(key) = args.certificate_key.as_ref().filter(|_| args.control_plane) else {
        bail!(Invalid("this release joins only masters. `barque token create --control-plane`, on a master, prints the command for one".into()));
    };
    let enrolment = match earlier_join(context, &args).await? {
        Some(records) => Enrolment::resuming(context, &[records], this_host::launcher())?,
        None => prepare(context, &args, key).await?,
    };
    if args.checks.dry_run {
        enrolment.print_plan(context, &format!("make this host a master of the cluster at {}", args.server));
        return Ok(());
    }
    enrolment.execute(context).await?;

    let status = control::status(&context.layout).await?;
    status.report.repairs.iter().for_each(|repair| ui::warn(&repair.to_string()));
    let records = context.required_master()?;
    let (host, count) = (records.host(), records.copy.state.active().count());
    let advice = if count == 2 { " Two masters survive the loss of neither: add a third." } else { "" };
    context.print(
        &json!({"name": host.name, "address": host.address, "masters": count}),
        &format!("{} is now one of {count} masters.{advice}", host.name),
    );
    Ok(())
}

/// The records of a join that can be carried on. One that has failed for good is cleared away.
async fn earlier_join(context: &Context, args: &Args) -> Result<Option<Records>> {
    let Some(records) = context.own_node()? else { return Ok(None) };
    let has_failed = !records.copy.has_joined
        && control::status(&records.layout).await.is_ok_and(|status| matches!(status.standing, Standing::Halted(_)));
    if has_failed && !args.checks.dry_run {
        ui::say("Clearing away the join that failed");
        return clear(&records).await.map(|()| None);
    }
    let mut stored = this_host::contradictions(&args.host, &records.layout, records.host());
    let own_pins = inspect::pins(&records.identity()?.cluster_ca.trusted)?;
    if !args.pins.is_empty() && !own_pins.iter().any(|(pin, _)| args.pins.contains(pin)) {
        stored.push("another CA".into());
    }
    if !stored.is_empty() {
        bail!(Invalid(format!(
            "this host already belongs to a cluster, with {}. Repeat the earlier flags to carry on, or start over with `{}`",
            stored.join(" and "),
            context.command("reset")
        )));
    }
    ui::say(&format!("Carrying on with {}", records.host().name));
    Ok(Some(records))
}

async fn clear(records: &Records) -> Result<()> {
    let layout = &records.layout;
    if systemd::unit_is_for(layout.root()) == Some(true) {
        systemd::stop_and_remove().await?;
    }
    control::stop(std::slice::from_ref(layout)).await?;
    for data in files::list(&layout.etcd_data())?.iter().filter(|path| !path.ends_with("lost+found")) {
        files::move_aside(data, &layout.set_aside())?;
    }
    twin::paths(&layout.node_record()).iter().try_for_each(|path| files::remove_tree(path).map(drop))?;
    Ok(())
}

/// Everything that can be learnt and checked without changing the host or the cluster.
async fn prepare<'a>(context: &Context, args: &Args, key: &OpeningKey) -> Result<Enrolment<'a>> {
    let (name, programs) = (this_host::name(&args.host)?, context.node_programs()?);
    ui::say(&format!("Looking for the cluster at {}", args.server));
    let signed = discovery::fetch_signed(&args.server, &args.token).await?;
    let clock = signed.server_time.and_then(|theirs| preflight::check_clock(Timestamp::now(), theirs));
    if clock.is_some() {
        this_host::enforce(clock.into_iter().collect(), &args.checks)?;
    }
    let info = discovery::verify(&args.server, &signed, &args.pins).await?;
    let ticket =
        open_ticket(&Api::direct(&args.server, &info.ca, &Login::Token(&args.token))?, &args.token, key).await?;

    let peer = ticket.masters.first().map(|master| master.address);
    let address =
        this_host::address(&args.host, peer.and_then(facts::source_towards), peer.map(|peer| peer.is_ipv4()))?;
    let node = this_host::describe(&args.host, name, address, programs);
    this_host::enforce(this_host::check(&context.layout, &node.host)?, &args.checks)?;

    let store = records::connect(&ticket.identity, &ticket.masters)
        .await
        .context("a master must reach the other masters' etcd, on TCP ports 2379 and 2380")?;
    let snapshot = store.snapshot().await?;
    membership::admit(&node.host, &snapshot)?;
    if identity::digest(&ticket.identity) != snapshot.state.identity_digest {
        bail!("the cluster's keys have just changed. Run this command again");
    }
    if !args.checks.dry_run {
        knock::ask(&store, &node.host).await?;
        ui::say(&format!("Joining as {} ({address}), which every master can reach", node.host.name));
    }
    let copy = StateCopy {
        state: snapshot.state,
        identity: seal::seal(&ticket.identity, node.host.sealing_key)?,
        has_joined: false,
    };
    let records = Records::new(&context.layout, node, copy);
    Ok(Enrolment {
        layouts: vec![records.layout.clone()],
        shelf: records.shelf(),
        launcher: this_host::launcher(),
        writer: Some(Box::new(move |_| records.write())),
    })
}

async fn open_ticket(api: &Api, token: &BootstrapToken, key: &OpeningKey) -> Result<JoinTicket> {
    let began = std::time::Instant::now();
    let sealed = wait::until(Duration::from_secs(15), async || match api.get(&tokens::ticket_path(&token.id)).await {
        Ok(secret) => Ok(match secret.as_ref().and_then(Ticket::from_secret).and_then(|ticket| ticket.sealed) {
            Some(sealed) => Attempt::Done(sealed),
            None => Attempt::NotYet("no master has prepared the keys for this token".into()),
        }),
        Err(error) if error.is_transient() || began.elapsed() < RIGHTS_DELAY => Ok(Attempt::NotYet(error.to_string())),
        Err(error) if error.code() == Some(401) => bail!(
            "the cluster refuses the token {}: it has expired. Make one with `barque token create --control-plane`",
            token.id
        ),
        Err(error) if error.code() == Some(403) => bail!(
            "the token {} does not admit masters. Make one that does with `barque token create --control-plane`",
            token.id
        ),
        Err(error) => bail!(error),
    });
    match seal::open(&sealed.await?, key) {
        Err(barque_pki::Error::CannotOpen) => {
            bail!("--certificate-key is not the key that was printed with the token {}", token.id)
        }
        opened => Ok(opened?),
    }
}
