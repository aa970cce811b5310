//! The list of commands.

use std::ffi::OsString;

use anyhow::Result;
use barque_core::config::Config;
use barque_core::sources::Sources;
use clap::{Parser, Subcommand};

use crate::commands::{
    agent, apply, backup, bundle, certs, config, doctor, down, fleet, init, join, kubeconfig, kubectl, logs, node,
    proxy, recover, remote, reset, restore, rotate, san, status, token, up, upgrade, user, verify,
};
use crate::context::{Context, Globals};

/// Turns Linux machines into a highly available Kubernetes cluster, and keeps it that way.
#[derive(Parser)]
#[command(
    name = "barque",
    version,
    max_term_width = 110,
    after_help = "Exit status: 0 done, 1 failed, 2 bad usage or input."
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

#[derive(Subcommand)]
enum Command {
    /// Run a three-master control plane on this machine, without root
    Up(up::Args),
    /// Stop the control plane that `up` started
    Down(down::Args),
    /// Found a cluster on this host
    Init(init::Args),
    /// Join this host to a cluster
    Join(join::Args),
    /// Create, list and delete the tokens with which hosts join
    #[command(subcommand)]
    Token(token::Command),
    /// Show the health of masters and nodes, and what was repaired
    Status,
    /// Find what differs between the masters of any cluster, and say how to mend it
    Doctor(doctor::Args),
    /// Prove, with a test workload, that pods, Services and DNS work on any cluster
    Verify(verify::Args),
    /// Print a component's log
    Logs(logs::Args),
    /// Run kubectl on this machine's cluster
    Kubectl(kubectl::Args),
    /// Print a kubeconfig for use on another machine
    Kubeconfig(kubeconfig::Args),
    /// Add, remove and list the names in the API servers' certificates
    #[command(subcommand)]
    San(san::Command),
    /// List or renew the certificates in use, or generate a set offline
    #[command(subcommand)]
    Certs(certs::Command),
    /// Replace a key that all masters share, without interrupting service
    Rotate(rotate::Args),
    /// Add, remove, list and import users who log in with a static token
    #[command(subcommand)]
    User(user::Command),
    /// Make a cluster match a config file, over SSH if that lists hosts
    Apply(apply::Args),
    /// Move the cluster to another version of Kubernetes
    Upgrade(upgrade::Args),
    /// Take, list and check backups
    #[command(subcommand)]
    Backup(backup::Command),
    /// Rebuild a cluster on this host from a backup
    Restore(restore::Args),
    /// Rebuild a cluster that has lost its quorum from this surviving master
    Recover(recover::Args),
    /// Pack programs and images for a site without a network
    #[command(subcommand)]
    Bundle(bundle::Command),
    /// Check and upgrade many clusters from one hub
    #[command(subcommand)]
    Fleet(fleet::Command),
    #[command(hide = true)]
    Remote,
    /// Check or show a config file, or print its schema
    #[command(subcommand)]
    Config(config::Command),
    /// Balance local connections over all masters
    Proxy(proxy::Args),
    /// Take a node out of the cluster, for good or for a reboot
    #[command(subcommand)]
    Node(node::Command),
    /// Leave the cluster, and delete what barque keeps on this host
    Reset(reset::Args),
    /// Run this host's agent; `init`, `join` and `up` start it for you
    Agent(agent::Args),
}

/// Whatever follows `kubectl` is kubectl's, even where barque has a flag of the same name.
fn with_kubectl_separator(mut words: Vec<OsString>) -> Vec<OsString> {
    let is_kubectl = |end: usize| {
        words[end - 1] == "kubectl"
            && Cli::try_parse_from(&words[..end]).is_ok_and(|cli| matches!(cli.command, Command::Kubectl(_)))
    };
    let Some(mut at) = (1..=words.len()).find(|&end| is_kubectl(end)) else { return words };
    while let Some(word) = words.get(at).and_then(|word| word.to_str()) {
        match word.split_once('=').map_or((word, 2), |(flag, _)| (flag, 1)) {
            ("--data-dir" | "--bin-dir", length) => at += length,
            ("--", _) => return words,
            _ => {
                words.insert(at, "--".into());
                break;
            }
        }
    }
    words
}

pub fn parse() -> Cli {
    Cli::parse_from(with_kubectl_separator(std::env::args_os().collect()))
}

/// The error does not repeat the words, which may be secret.
pub fn parse_from<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<Cli> {
    Cli::try_parse_from(words)
        .map_err(|error| anyhow::anyhow!("this barque does not take the request: {}", error.kind()))
}

impl Cli {
    pub async fn run(self) -> Result<()> {
        self.run_with(None, None).await
    }

    pub async fn run_with(self, config: Option<Config>, sources: Option<Sources>) -> Result<()> {
        let context = &Context::new(self.globals, config, sources)?;
        match self.command {
            Command::Up(args) => up::run(context, args).await,
            Command::Down(args) => down::run(context, args).await,
            Command::Init(args) => init::run(context, args).await,
            Command::Join(args) => join::run(context, args).await,
            Command::Token(command) => token::run(context, command).await,
            Command::Status => status::run(context).await,
            Command::Doctor(args) => doctor::run(context, args).await,
            Command::Verify(args) => verify::run(context, args).await,
            Command::Config(command) => config::run(context, command).await,
            Command::Logs(args) => logs::run(context, args).await,
            Command::Kubectl(args) => kubectl::run(context, args).await,
            Command::Kubeconfig(args) => kubeconfig::run(context, args).await,
            Command::San(command) => san::run(context, command).await,
            Command::Certs(command) => certs::run(context, command).await,
            Command::Rotate(args) => rotate::run(context, args).await,
            Command::User(command) => user::run(context, command).await,
            Command::Apply(args) => apply::run(context, args).await,
            Command::Upgrade(args) => upgrade::run(context, args).await,
            Command::Backup(command) => backup::run(context, command).await,
            Command::Restore(args) => restore::run(context, args).await,
            Command::Recover(args) => recover::run(context, args).await,
            Command::Bundle(command) => bundle::run(context, command).await,
            Command::Fleet(command) => fleet::run(context, command).await,
            Command::Remote => remote::run(context).await,
            Command::Proxy(args) => proxy::run(context, args).await,
            Command::Node(command) => node::run(context, command).await,
            Command::Reset(args) => reset::run(context, args).await,
            Command::Agent(args) => agent::run(context, args).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        <Cli as clap::CommandFactory>::command().debug_assert();
    }

    #[test]
    fn kubectl_keeps_its_own_flags() {
        for (line, expected) in [
            ("barque kubectl -o yaml get ns", "barque kubectl -- -o yaml get ns"),
            ("barque --data-dir kubectl kubectl --help", "barque --data-dir kubectl kubectl -- --help"),
            ("barque kubectl --data-dir /d exec p -- ls", "barque kubectl --data-dir /d -- exec p -- ls"),
            ("barque san add kubectl -o json", "barque san add kubectl -o json"),
        ] {
            assert_eq!(with_kubectl_separator(line.split(' ').map(Into::into).collect()).join(" ".as_ref()), expected);
        }
    }
}
