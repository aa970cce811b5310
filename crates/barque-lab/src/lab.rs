//! A private network, and the hosts on it.

use std::any::Any;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{PoisonError, RwLock};

use tempfile::TempDir;

use crate::command::Running;
use crate::host::Host;
use crate::kit::kit;

/// The test harness runs one test for each core, and a core carries one cluster.
static MACHINE: RwLock<()> = RwLock::new(());

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Init {
    /// Reaps orphans and starts nothing.
    Bare,
    Systemd,
}

/// The part of a lab that its hosts use.
pub(crate) struct Hub {
    /// Holds the network namespace, and ends with its standard input.
    holder: Child,
    pub disks: TempDir,
}

impl Hub {
    pub fn shell(&self, script: &str) {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.holder.id().to_string(), "sh", "-ec", script]);
        Running::start(command, format!("hub: {script}")).wait().ok();
    }
}

pub struct Lab {
    hub: Hub,
    _share: Box<dyn Any + Sync>,
}

impl Lab {
    /// The hub is 10.77.0.254 and fd77::254, and every host's default route.
    pub fn start() -> Self {
        Self::with(Box::new(MACHINE.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Waits until no other lab runs: for tests in which a starved etcd's election would be a failure.
    pub fn alone() -> Self {
        Self::with(Box::new(MACHINE.write().unwrap_or_else(PoisonError::into_inner)))
    }

    fn with(share: Box<dyn Any + Sync>) -> Self {
        assert!(rustix::process::geteuid().is_root(), "the cluster tests need root: run scripts/test");
        assert!(kit().join("recipe").exists(), "{} holds no programs: run scripts/provision", kit().display());
        let mut command = Command::new("unshare");
        let mut holder = command
            .args(["--net", "sh", "-c", "echo; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let said = BufReader::new(holder.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        assert!(said > 0, "cannot make a network namespace");
        let hub = Hub { holder, disks: tempfile::Builder::new().prefix("barque-lab-").tempdir_in("/var/tmp").unwrap() };
        hub.shell(
            "ip link set lo up; sysctl -q net.ipv4.ip_forward=1
for n in 0 1; do ip link add lan$n up type bridge; ip address add 10.77.$n.254/24 dev lan$n; done
ip address add fd77::254/64 dev lan0 nodad",
        );
        Self { hub, _share: share }
    }

    /// Makes this range the hub's own, where nothing listens.
    pub(crate) fn refuse(&self, range: &str) {
        self.hub.shell(&format!("ip route add local {range} dev lo"));
    }

    /// A running host at 10.77.0.`number`.
    pub fn host(&self, name: &str, number: u8) -> Host<'_> {
        self.host_with(name, number, Init::Bare)
    }

    pub fn host_with(&self, name: &str, number: u8, init: Init) -> Host<'_> {
        Host::new(&self.hub, name, 0, number, init)
    }

    /// A running host at 10.77.1.`number`, which the others reach only through the hub as a router.
    pub fn distant_host(&self, name: &str, number: u8) -> Host<'_> {
        Host::new(&self.hub, name, 1, number, Init::Bare)
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        drop(self.holder.stdin.take());
        let _ = self.holder.wait();
    }
}
