//! Describing this host as a future master, and checking it before anything is changed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Result, bail};
use barque_cluster::https::{self, Tls};
use barque_core::Invalid;
use barque_core::layout::Layout;
use barque_core::names::{Endpoint, Name, San};
use barque_core::node::{Host, NodeRecord, Ports};
use barque_core::sources::ProgramSettings;
use barque_host::{facts, files, systemd};
use barque_pki::{random, seal};
use barque_plan::enrol::{Launcher, choose_address};
use barque_plan::preflight::{self, Finding, HostFacts, IGNORABLE};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use crate::options::{CheckOptions, HostOptions};
use crate::ui;

pub fn name(options: &HostOptions) -> Result<Name, Invalid> {
    let from_hostname = || {
        facts::hostname()
            .parse()
            .map_err(|reason| Invalid(format!("the hostname cannot name this node: {reason}. Pass --node-name")))
    };
    options.node_name.clone().map_or_else(from_hostname, Ok)
}

/// `routed` is the address that this host uses towards the cluster; `ipv4` the family wanted.
pub fn address(options: &HostOptions, routed: Option<IpAddr>, ipv4: Option<bool>) -> Result<IpAddr, Invalid> {
    if let Some(given) = options.address.filter(|address| !address.is_unspecified()) {
        return Ok(given.to_canonical());
    }
    let ipv4 = ipv4.or(options.address.map(|any| any.is_ipv4()));
    let routed = routed
        .or_else(|| ipv4.map_or(vec![true, false], |family| vec![family]).into_iter().find_map(facts::default_source));
    let is_candidate = |address: &IpAddr| ipv4.is_none_or(|ipv4| address.is_ipv4() == ipv4);
    let routed = routed.filter(|address| facts::addresses().contains(address));
    choose_address(routed, &facts::own_addresses().into_iter().chain(routed).filter(is_candidate).collect::<Vec<_>>())
}

/// A node with a new id and a new key.
pub fn new_node(name: Name, address: IpAddr, ports: Ports, programs: ProgramSettings) -> NodeRecord {
    let opening_key = random::opening_key();
    let host = Host {
        id: random::id(),
        name,
        address,
        aliases: [].into(),
        ports,
        sealing_key: seal::sealing_key(&opening_key),
    };
    NodeRecord { host, opening_key, cert_dir: None, programs }
}

pub fn describe(options: &HostOptions, name: Name, address: IpAddr, programs: ProgramSettings) -> NodeRecord {
    let ports = Ports { api: options.api_port.unwrap_or(Ports::default().api), ..Ports::default() };
    let mut node = new_node(name, address, ports, programs);
    node.host.aliases = facts::own_addresses().into_iter().map(San::from).chain(facts::hostname().parse()).collect();
    node.cert_dir = options.cert_dir.clone();
    node
}

/// The flags that contradict what an earlier run stored.
pub fn contradictions(options: &HostOptions, layout: &Layout, host: &Host) -> Vec<String> {
    [
        (options.node_name.as_ref().is_some_and(|name| *name != host.name), format!("the name {}", host.name)),
        (
            options.address.is_some_and(|address| !address.is_unspecified() && address != host.address),
            format!("the address {}", host.address),
        ),
        (options.api_port.is_some_and(|port| port != host.ports.api), format!("the port {}", host.ports.api)),
        (
            options.cert_dir.as_ref().is_some_and(|folder| folder != layout.pki()),
            format!("certificates in {}", layout.pki().display()),
        ),
    ]
    .into_iter()
    .filter_map(|(differs, stored)| differs.then_some(stored))
    .collect()
}

pub fn launcher() -> Launcher {
    if systemd::is_running() && facts::is_root() { Launcher::Systemd } else { Launcher::Detached }
}

pub fn check(layout: &Layout, host: &Host) -> Result<Vec<Finding>> {
    let is_busy = |&port: &u16| {
        [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()]
            .into_iter()
            .any(|any| facts::is_port_busy((any, port).into()))
    };
    let mut leftovers: Vec<_> =
        files::list(&layout.etcd_data())?.into_iter().filter(|path| !path.ends_with("lost+found")).collect();
    if systemd::unit_is_for(layout.root()) == Some(false) {
        leftovers.push(systemd::UNIT_PATH.into());
    }
    let facts = HostFacts {
        addresses: facts::addresses(),
        busy_ports: host.ports.with_purposes().into_iter().map(|(port, _)| port).filter(is_busy).collect(),
        free_bytes: facts::free_bytes(&layout.etcd_data())?,
        data_dir: layout.root().into(),
        leftovers,
        now: jiff::Timestamp::now(),
    };
    Ok(preflight::check_host(host, &facts))
}

/// Signs that this host was, or was meant to be, part of a cluster that still lives.
pub async fn check_for_existing_cluster(host: &Host, endpoint: Option<&Endpoint>) -> Option<Finding> {
    let sign = match tokio::join!(api_answers_at(endpoint), etcd_calls(host)) {
        (Some(endpoint), _) => format!("a Kubernetes cluster already answers at {endpoint}"),
        (_, Some(peer)) => format!("the etcd at {peer} counts this host as a member of its cluster"),
        (None, None) => return None,
    };
    Some(Finding::fatal(
        "existing-cluster",
        format!(
            "{sign}, and `init` would found a rival. To bring this host back, run `barque node remove {}` on another master, then `barque join` here",
            host.name
        ),
    ))
}

async fn api_answers_at(endpoint: Option<&Endpoint>) -> Option<&Endpoint> {
    let (endpoint, tls) = (endpoint?, Tls::unverified());
    let answers = async |_| matches!(timeout(Duration::from_secs(2), https::Connection::open(endpoint, &tls)).await, Ok(Ok(found)) if found.certificate.names.contains(&San::Dns("kubernetes".into())));
    // Several at once, since a balancer may send some to the master that was wiped.
    futures_util::future::join_all((0..5).map(answers)).await.contains(&true).then_some(endpoint)
}

/// etcd redials a lost peer ten times a second.
async fn etcd_calls(host: &Host) -> Option<IpAddr> {
    const TLS_HANDSHAKE: u8 = 0x16;
    let listener = tokio::net::TcpListener::bind((host.address, host.ports.etcd_peer)).await.ok()?;
    let call = async {
        let (mut stream, peer) = listener.accept().await.ok()?;
        (stream.read_u8().await.ok()? == TLS_HANDSHAKE).then_some(peer.ip())
    };
    timeout(Duration::from_millis(300), call).await.ok()?
}

/// Prints the warnings, and fails with all the errors together.
pub fn enforce(findings: Vec<Finding>, options: &CheckOptions) -> Result<()> {
    let is_named = |check: &str| options.ignored.iter().any(|name| name.eq_ignore_ascii_case(check));
    for unknown in options
        .ignored
        .iter()
        .filter(|name| !IGNORABLE.iter().chain(&["all"]).any(|check| name.eq_ignore_ascii_case(check)))
    {
        ui::warn(&format!(
            "{unknown:?} is not a check that can be ignored; those are {}",
            barque_core::list(IGNORABLE)
        ));
    }
    let is_ignored = |check: &str| IGNORABLE.contains(&check) && (is_named(check) || is_named("all"));
    let (errors, warnings): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.fatal && !is_ignored(finding.check));
    warnings.iter().for_each(|finding| ui::warn(&finding.message));
    if !errors.is_empty() {
        let lines: String =
            errors.iter().map(|finding| format!("\n  [{}] {}", finding.check, finding.message)).collect();
        bail!("this host is not ready, and nothing was changed:{lines}");
    }
    Ok(())
}
