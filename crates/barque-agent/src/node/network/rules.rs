//! Puts back the firewall rules that pods need when something flushes them, and reports a firewall that blocks them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use barque_core::component::Component;
use barque_core::node::NodeRecord;
use barque_core::node::layout::{Layout, system};
use barque_core::node::settings::NodeSettings;
use barque_core::spec::{Cni, NetworkSpec};
use barque_core::state::report::RepairKind;
use barque_host::{files, netlink, tools};
use barque_node::host_firewall::{self, list_iptables};
use barque_plan::components::kube_proxy;
use barque_plan::firewall;
use barque_plan::objects::nodes::Nodes;
use barque_plan::pod_network::cni::ConnectedPod;
use barque_plan::pod_network::rules::{self, TABLE};
use barque_plan::provision::preflight::NO_HOSTS_FILE;
use barque_plan::render::files::PRIVATE;
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::Instant;

use super::{host_ports, kernel};
use crate::channel::until;
use crate::node::host_facts;
use crate::outputs::{NodeConfig, NodeProcesses};
use crate::recorder::Recorder;

/// The rules are listed only if nftables says that they have changed, so this costs next to nothing.
const RECHECK: Duration = Duration::from_secs(4);
/// Legacy iptables cannot say so, and is listed this often.
const LEGACY_RECHECK: Duration = Duration::from_secs(10);

pub(super) struct RuleKeeper<'a> {
    pub layout: &'a Layout,
    pub node: &'a NodeRecord,
    pub recorder: &'a Recorder,
    pub pods: &'a dyn Fn() -> Vec<ConnectedPod>,
    pub config: Receiver<NodeConfig>,
    pub nodes: Receiver<Option<Nodes>>,
    pub processes: Receiver<NodeProcesses>,
    /// How often kube-proxy has had to be restarted, which is the only way to make it write all its rules at once.
    pub output: Sender<u32>,
}

/// What one pass leaves for the next.
#[derive(Default)]
struct Memory {
    /// The script that was loaded, and how `nft` listed it then.
    table: Option<(String, String)>,
    kube_proxy: ProxyRules,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum ProxyRules {
    #[default]
    NotSeenYet,
    /// They were missing at the first look. kube-proxy may still be starting.
    MissingSince(Instant),
    Present,
    /// kube-proxy was restarted for them at this time. The flag says whether they had been there before.
    Awaited(Instant, bool),
}

fn addresses(nodes: &Option<Nodes>) -> Option<BTreeSet<IpAddr>> {
    Some(nodes.as_ref()?.values().flat_map(|node| node.addresses.iter().copied()).collect())
}

impl RuleKeeper<'_> {
    pub async fn run(mut self) -> ! {
        let mut memory = Memory::default();
        let mut checked = None;
        let mut checked_at = Instant::now();
        loop {
            let settings = self.config.borrow().settings.clone();
            self.recorder.note("kernel", kernel::prepare(&settings.network).await);
            let has_hosts_file = Path::new("/etc/hosts").exists();
            self.recorder
                .note("starting pods", if has_hosts_file { Ok(()) } else { Err(anyhow::anyhow!(NO_HOSTS_FILE)) });

            let nodes = addresses(&self.nodes.borrow_and_update());
            let generation = netlink::nftables_generation().ok();
            let is_blind = generation.is_none() || host_firewall::has_legacy_iptables();
            let seen = Some((generation, nodes.clone(), settings.network.clone()));
            if seen != checked || (is_blind && checked_at.elapsed() > LEGACY_RECHECK) {
                let is_settled = self.check(&settings, nodes.as_ref(), &mut memory).await;
                checked = seen.filter(|_| is_settled);
                checked_at = Instant::now();
            }
            tokio::select! {
                () = tokio::time::sleep(RECHECK) => {}
                () = until(&mut self.nodes, |now| addresses(now) != nodes) => {}
            }
        }
    }

    /// Returns false if it must look again even though no rule changes.
    async fn check(&self, settings: &NodeSettings, nodes: Option<&BTreeSet<IpAddr>>, memory: &mut Memory) -> bool {
        let mut is_settled = true;
        let mut note = |topic, outcome: Result<()>| {
            is_settled &= outcome.is_ok();
            self.recorder.note(topic, outcome);
        };
        if settings.network.cni == Cni::Builtin {
            note("the pod network's rules", self.keep_table(&settings.network, nodes, &mut memory.table).await);
        }
        if settings.network.kube_proxy {
            note("Services", self.keep_kube_proxy(settings, &mut memory.kube_proxy).await);
        }
        note("hostPorts", host_ports::restore(self.layout, self.pods, self.recorder).await);
        self.recorder.note("firewall", self.judge_firewall(settings, nodes).await);
        is_settled && (!settings.network.kube_proxy || memory.kube_proxy == ProxyRules::Present)
    }

    async fn keep_table(
        &self,
        network: &NetworkSpec,
        nodes: Option<&BTreeSet<IpAddr>>,
        loaded: &mut Option<(String, String)>,
    ) -> Result<()> {
        let (drops_forwarding, missing) = missing_forwarding_rules(network).await;
        let saved = if nodes.is_none() { files::read_text(system::FIREWALL.as_ref())? } else { None };
        let script = saved.unwrap_or_else(|| rules::script(network, nodes, drops_forwarding));
        let list = async || tools::run("nft", &["list", "table", "inet", TABLE], "").await;
        let is_intact = match loaded {
            Some((_, listing)) => list().await.is_ok_and(|now| now == *listing),
            None => true,
        };
        if !is_intact || loaded.as_ref().is_none_or(|(own, _)| *own != script) {
            tools::run("nft", &["--file", "-"], &script).await?;
            files::create_shared_dir(Path::new(system::RUN))?;
            files::write(system::FIREWALL.as_ref(), script.as_bytes(), PRIVATE)?;
            *loaded = Some((script, list().await?));
        }
        if !is_intact {
            self.recorder.repaired(
                RepairKind::Record,
                "the pod network's rules were flushed, and were put back".into(),
                None,
            );
        }
        for (tool, rule) in missing {
            let arguments: Vec<&str> = ["--wait", "--append", "FORWARD"].into_iter().chain(rule.split(' ')).collect();
            tools::run(tool, &arguments, "").await?;
        }
        Ok(())
    }

    async fn keep_kube_proxy(&self, settings: &NodeSettings, known: &mut ProxyRules) -> Result<()> {
        let is_ipv4 = self.node.host.address.is_ipv4();
        let listing = if kube_proxy::mode(settings, host_facts::has_nftables()) == "nftables" {
            let chain = ["list", "chain", if is_ipv4 { "ip" } else { "ip6" }, "kube-proxy", "nat-output"];
            tools::run("nft", &chain, "").await.unwrap_or_default()
        } else {
            list_iptables(if is_ipv4 { "iptables" } else { "ip6tables" }, &["OUTPUT", "--table", "nat"]).await
        };
        let is_running = self.processes.borrow().processes.is_ready(Component::KUBE_PROXY);
        let restart = |were_present| {
            self.output.send_modify(|count| *count += 1);
            ProxyRules::Awaited(Instant::now(), were_present)
        };
        *known = match *known {
            _ if listing.contains("jump services") || listing.contains("KUBE-SERVICES") => ProxyRules::Present,
            ProxyRules::Present => {
                let summary = "kube-proxy's rules were flushed, so it was restarted to write them again";
                self.recorder.repaired(RepairKind::Process, summary.into(), None);
                restart(true)
            }
            ProxyRules::NotSeenYet | ProxyRules::MissingSince(_) if !is_running => ProxyRules::NotSeenYet,
            ProxyRules::NotSeenYet => ProxyRules::MissingSince(Instant::now()),
            ProxyRules::MissingSince(since) if since.elapsed() > 2 * RECHECK => restart(false),
            ProxyRules::Awaited(since, true) if since.elapsed() > 2 * RECHECK => {
                bail!("kube-proxy's rules were flushed and are not back yet. It needs the API to write them")
            }
            waiting => waiting,
        };
        Ok(())
    }

    async fn judge_firewall(&self, settings: &NodeSettings, nodes: Option<&BTreeSet<IpAddr>>) -> Result<()> {
        let own = self.node.host.address;
        let other = nodes.into_iter().flatten().copied().find(|&node| node != own && node.is_ipv4() == own.is_ipv4());
        let peers = firewall::Peers { node: other, ..host_firewall::peers(self.node, settings) };
        let needs = firewall::needs(self.node, &settings.network, &peers);
        let urgent = || needs.iter().filter(|need| need.is_urgent);
        let findings: Vec<String> =
            host_firewall::read().await?.iter().filter_map(|rules| firewall::describe(rules, urgent())).collect();
        ensure!(findings.is_empty(), "{}", findings.join("; "));
        Ok(())
    }
}

/// Docker and ufw set iptables to drop forwarded packets, and no table of ours can overrule that. Returns whether they
/// have, and the rules that are still to be added there.
async fn missing_forwarding_rules(network: &NetworkSpec) -> (bool, Vec<(&'static str, String)>) {
    let mut drops = false;
    let mut missing = Vec::new();
    for program in ["iptables", "ip6tables"] {
        let wanted: Vec<_> =
            rules::forwarding_rules(network).into_iter().filter(|(tool, _)| *tool == program).collect();
        let chain = if wanted.is_empty() { String::new() } else { list_iptables(program, &["FORWARD"]).await };
        if chain.contains("-P FORWARD DROP") {
            drops = true;
            missing.extend(wanted.into_iter().filter(|(_, rule)| !chain.contains(rule)));
        }
    }
    (drops, missing)
}
