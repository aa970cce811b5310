//! The faults that can be put on one host.

use std::net::IpAddr;

use barque_lab::{Host, until};
use fastrand::Rng;

use crate::support::*;

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    PowerOff,
    Partition,
    Freeze(&'static str),
    Kill(&'static str),
    DamageFile(&'static str),
    CorruptEtcd,
    /// The host hears nothing from this address, and can still send to it.
    OneWayPartition(IpAddr),
    /// The share of incoming packets that is lost, in percent.
    PacketLoss(u8),
    FlushFirewall,
    FullDisk,
}

impl Fault {
    pub fn draw(random: &mut Rng, may_corrupt: bool) -> Self {
        let program = random
            .choice([
                "etcd",
                "kube-apiserver",
                "barque agent",
                "barque agent",
                "kube-controller-manager",
                "barque proxy",
            ])
            .unwrap();
        let files = [
            "pki/sa.key",
            "pki/ca.crt",
            "pki/etcd/ca.crt",
            "pki/etcd/peer.key",
            "pki/apiserver.crt",
            "config/encryption.yaml",
            "state.json",
            "node.json",
        ];
        match random.u8(0..16) {
            0..3 => Self::PowerOff,
            3..6 => Self::Partition,
            6..8 => Self::Freeze(program),
            15 if may_corrupt => Self::CorruptEtcd,
            8..12 => Self::Kill(program),
            _ => Self::DamageFile(random.choice(files).unwrap()),
        }
    }

    /// The kinds that only the long suite has.
    pub fn draw_further(random: &mut Rng, peer: &Host) -> Self {
        match random.u8(0..3) {
            0 => Self::OneWayPartition(peer.address.parse().unwrap()),
            1 => Self::PacketLoss(random.u8(10..60)),
            _ => Self::FullDisk,
        }
    }

    pub fn draw_for_worker(random: &mut Rng) -> Self {
        let program = random.choice(["kubelet", "containerd", "kube-proxy", "barque agent", "barque proxy"]).unwrap();
        match random.u8(0..8) {
            0 => Self::PowerOff,
            1 => Self::Partition,
            2 => Self::Freeze(program),
            3..6 => Self::Kill(program),
            _ => Self::FlushFirewall,
        }
    }

    /// Returns false, with nothing changed, if the host has nothing for the fault to hit just now.
    pub fn begin(self, host: &Host) -> bool {
        let succeeds = |script: &str| host.sh(script).code == Some(0);
        let send = |signal: &str, program: &str| succeeds(&format!("pkill -{signal} -f '^([^ ]*/)?{program} '"));
        let has_database = || host.path(&format!("{DATA}/etcd/member/snap/db")).exists();
        let is_in_use = succeeds(&format!("[ -e {DATA}/node.json ] || pgrep -x 'barque|kubelet'"));
        let drop_incoming = |condition: String| {
            host.set_packet_filter("prerouting", &format!("iif eth0 {condition} drop"));
            true
        };
        match self {
            _ if !is_in_use => false,
            Self::OneWayPartition(peer) => drop_incoming(format!("ip saddr {peer}")),
            Self::PacketLoss(percent) => drop_incoming(format!("numgen random mod 100 < {percent}")),
            Self::FlushFirewall => succeeds("[ -n \"$(nft list tables)\" ] && nft flush ruleset"),
            Self::FullDisk => host.set_data_disk_full(true),
            Self::PowerOff => {
                host.power_off();
                true
            }
            Self::Partition => {
                host.set_cut_off(true);
                true
            }
            Self::Freeze(program) => send("STOP", program),
            Self::Kill(program) => send("KILL", program),
            Self::DamageFile(file) => {
                succeeds(&format!("[ -f {DATA}/{file} ] && head -c 300 /dev/urandom >{DATA}/{file}"))
            }
            Self::CorruptEtcd if !has_database() => false,
            Self::CorruptEtcd => {
                reboot_without_agent(host);
                // If the agent has just moved the database away, the host has still lost its power.
                if has_database() {
                    corrupt_etcd(host);
                }
                true
            }
        }
    }

    /// Ends the fault. On a host without systemd, it starts the agent again as systemd would.
    pub fn end(self, host: &Host) {
        match self {
            Self::PowerOff => host.power_on(),
            Self::Partition => host.set_cut_off(false),
            Self::FullDisk => assert!(host.set_data_disk_full(false)),
            Self::Freeze(program) => {
                host.sh(&format!("pkill -CONT -f '^([^ ]*/)?{program} ' || true")).ok();
            }
            Self::OneWayPartition(_) | Self::PacketLoss(_) => host.remove_packet_filter(),
            _ => {}
        }
        if host.path("/run/systemd/system").exists() {
            // kubeadm's instructions have this in /etc/sysctl.d, which nothing in the lab reads.
            host.sh("sysctl -q net.ipv4.ip_forward=1").ok();
            return;
        }
        // A host runs the last release for as long as it has that binary.
        let barque = if host.path(OLD_BINARY).exists() { OLD_BINARY } else { "barque" };
        until("the agent runs", || host.sh(&format!("[ ! -e {DATA}/node.json ] || {barque} agent --detach")).result());
    }
}
