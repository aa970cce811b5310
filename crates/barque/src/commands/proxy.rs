//! `barque proxy`.

use std::net::SocketAddr;
use std::path::Path;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use barque_core::Invalid;
use barque_core::node::backends::Backends;
use barque_host::listeners::Listeners;
use barque_node::balancer;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::cluster::resource::find_cluster_resource;
use crate::cluster::retry::with_retries;
use crate::context::Context;
use crate::terminal::ui;

#[derive(clap::Args)]
#[command(after_help = "It learns the control-plane nodes from the cluster and saves the list, so it also starts \
                        while the kubeconfig's own server is down.\nIt passes TLS through, and adds no credentials.")]
pub struct Args {
    /// Where to listen
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:7443", value_parser = listen_address)]
    listen: SocketAddr,
    /// Use the control-plane nodes' public addresses [default: if the kubeconfig does]
    #[arg(long)]
    public: bool,
    /// Print an HAProxy configuration for these control-plane nodes, and end
    #[arg(long)]
    print_haproxy: bool,
    /// Follow this list, as the agent's own balancer does
    #[arg(long, hide = true)]
    backends: Option<PathBuf>,
    /// Also serve the authentication webhook for static tokens, on this address
    #[arg(long, hide = true, requires_all = ["users", "backends"])]
    users_listen: Option<SocketAddr>,
    #[arg(long, hide = true)]
    users: Option<PathBuf>,
    #[arg(long, hide = true)]
    health: Option<PathBuf>,
}

fn listen_address(text: &str) -> Result<SocketAddr, Invalid> {
    let numeric = match text.rsplit_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    numeric.parse().map_err(|_| Invalid("write an address of this machine and a port, such as 127.0.0.1:7443".into()))
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    ui::log_to(std::io::stderr);
    barque_host::process::raise_file_limit();
    if let Some(path) = &args.backends {
        return run_for_agent(context, &args, path).await;
    }
    let api = context.api().await?;
    let list_servers =
        async || with_retries(async || balancer::servers_of(&api, api.endpoint(), args.public).await).await;
    if args.print_haproxy {
        let servers = list_servers().await?;
        let record = find_cluster_resource(&api).await.unwrap_or_default();
        let drain = record.map_or(1, |(_, cluster)| cluster.settings.drain_seconds());
        let config = barque_plan::render::haproxy::config(&args.listen.to_string(), &servers, drain);
        context.print(&serde_json::json!({"servers": servers, "config": config}), &config);
        return Ok(());
    }
    let ca = api.ca().ok_or_else(|| {
        Invalid(
            "the kubeconfig names no certificate authority, so the control-plane nodes cannot be told from other \
             servers"
                .into(),
        )
    })?;
    // The name includes the server, because clusters that imported the same CA must not share a list.
    let path = context.layout.proxy_lists().join(format!(
        "{}.json",
        &barque_pki::sha256_hex(format!("{ca}{}{}", api.server(), args.public).as_bytes())[..16]
    ));
    let servers = match balancer::saved(&path) {
        Some(saved) => saved.servers,
        None => list_servers().await?,
    };
    let listener = TcpListener::bind(args.listen).await.with_context(|| cannot_listen(args.listen))?;
    ui::say(&format!("Listening on {0}. Use it with `kubectl --server https://{0}`", listener.local_addr()?));
    balancer::serve_cluster(listener, &api, Backends { ca, servers }, &path, args.public).await
}

fn cannot_listen(address: SocketAddr) -> String {
    format!("cannot listen on {address} (choose another with --listen)")
}

/// The agent's balancer takes the sockets over from the one before it, and hands them to the next.
async fn run_for_agent(context: &Context, args: &Args, backends: &Path) -> Result<()> {
    let (mut listeners, predecessor) = Listeners::inherit(&context.layout.run()).await?;
    let listener = listeners.listen(args.listen).with_context(|| cannot_listen(args.listen))?;
    let for_users = args
        .users_listen
        .map(|address| listeners.listen(address).with_context(|| format!("cannot listen on {address}")));
    let for_users = for_users.transpose()?.zip(args.users.as_ref());
    let is_retired = watch::Sender::new(false);
    let retired = async || drop(is_retired.subscribe().wait_for(|&is_retired| is_retired).await);
    let serve = async {
        let users = async {
            if let Some((listener, directory)) = for_users {
                balancer::user_webhook::serve(listener, directory, retired()).await;
            }
            Ok(())
        };
        tokio::try_join!(balancer::serve_file(listener, backends, args.health.as_deref(), retired()), users)?;
        // The predecessor ends when this process does, so this one waits for it.
        if let Some(mut predecessor) = predecessor {
            predecessor.ended().await;
        }
        Ok(())
    };
    // A retired balancer ends with its successor, so that stopping the newest one stops them all.
    let succession = async {
        let mut successor = listeners.hand_over().await;
        is_retired.send_replace(true);
        successor.ended().await;
    };
    tokio::select! {
        outcome = serve => outcome,
        () = succession => Ok(()),
    }
}
