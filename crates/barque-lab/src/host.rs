//! One throw-away host.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::command::{Outcome, Running};
use crate::hub::Hub;
use crate::kit::built;
use crate::scenario::failures;
use crate::wait::until;

pub(crate) const PATH: &str = "/usr/local/bin:/opt/kit/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const DATA: &str = "/var/lib/barque";
const DATA_DISK_SIZE: &str = "8g";

/// `set -e` ignores a command negated with `!`, so scripts use this function to assert that one fails.
pub(crate) const NOT: &str = r#"not() { ! "$@"; }; "#;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Init {
    /// Reaps orphans and starts nothing.
    Bare,
    Systemd,
}

struct Power {
    /// Keeps the host running until its standard input closes.
    holder: Child,
    /// The id of the host's process 1 in the machine's PID namespace.
    pid: u32,
}

pub struct Host<'a> {
    hub: &'a Hub,
    pub name: String,
    pub address: String,
    number: u8,
    /// 0, or 1 for the subnet behind the router.
    subnet: u8,
    init: Init,
    power: Mutex<Option<Power>>,
    /// The root of the data directory's own file system. Holding it open keeps its content while the host is off.
    data_disk: Mutex<Option<File>>,
}

impl<'a> Host<'a> {
    pub(crate) fn new(hub: &'a Hub, name: &str, subnet: u8, number: u8, init: Init) -> Self {
        let address = format!("10.77.{subnet}.{number}");
        let (power, data_disk) = Default::default();
        let host = Self { hub, name: name.into(), address, number, subnet, init, power, data_disk };
        host.power_on();
        host
    }

    pub(crate) fn disk(&self) -> PathBuf {
        self.hub.disks.path().join(self.number.to_string())
    }

    fn tag(&self) -> String {
        format!("{}-{}", self.hub.disks.path().file_name().unwrap().display(), self.number)
    }

    fn pid(&self) -> u32 {
        let pid = self.power.lock().unwrap().as_ref().map(|power| power.pid);
        pid.unwrap_or_else(|| panic!("{} is off", self.name))
    }

    pub fn power_on(&self) {
        let mut command = Command::new(built().join("barque-lab"));
        command
            .args(["keep", &self.tag()])
            .arg(self.disk())
            .args([self.name.as_str(), if self.init == Init::Systemd { "systemd" } else { "bare" }]);
        // The holder gets its own process group, so that it survives Ctrl-C and can clean up.
        let mut holder = command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let pid = line.trim().parse().unwrap_or_else(|_| panic!("{} did not boot", self.name));
        *self.power.lock().unwrap() = Some(Power { holder, pid });
        let number = self.number;
        let subnet = self.subnet;
        self.hub.shell(&format!(
            "ip link add port{number} master lan{subnet} up type veth peer name eth0 address \
             02:77:00:00:00:{number:02x} netns {pid}"
        ));
        self.sh(&format!(
            "ip link set lo up; ip link set eth0 up; ip address add {}/24 dev eth0; \
             ip route add default via 10.77.{subnet}.254",
            self.address
        ))
        .ok();
        if self.init == Init::Systemd {
            until("systemd has booted", || self.sh("systemctl is-active multi-user.target").result());
        }
        let earlier = self.data_disk.lock().unwrap().take();
        if let Some(earlier) = earlier {
            self.add_data_disk();
            let from = format!("/proc/{}/fd/{}/.", std::process::id(), earlier.as_raw_fd());
            assert!(Command::new("cp").args(["-a", &from]).arg(self.path(DATA)).status().unwrap().success());
        }
    }

    /// Gives barque's data directory a file system of its own, which can be filled. The host's init must be bare.
    pub fn add_data_disk(&self) {
        self.sh(&format!("mkdir -p {DATA}; mount -t tmpfs -o size={DATA_DISK_SIZE},mode=700 data {DATA}")).ok();
        *self.data_disk.lock().unwrap() = Some(File::open(self.path(DATA)).unwrap());
    }

    /// Leaves no free space on that file system, or frees it again. False if nothing was changed.
    pub fn set_data_disk_full(&self, is_full: bool) -> bool {
        // To tmpfs a size of 0 means no limit, so an empty disk gets one page.
        let in_use = format!("$(df --output=used {DATA} | awk 'END {{ print ($1 > 0 ? $1 : 4) }}')k");
        let size = if is_full { &in_use } else { DATA_DISK_SIZE };
        let has_disk = self.data_disk.lock().unwrap().is_some();
        has_disk && self.sh(&format!("mount -o remount,size={size} {DATA}")).code == Some(0)
    }

    /// Cuts the network link first, so that no peer sees a connection close, as in a real loss of power.
    pub fn power_off(&self) {
        if let Some(mut power) = self.power.lock().unwrap().take() {
            self.hub.shell(&format!("ip link delete port{}", self.number));
            drop(power.holder.stdin.take());
            power.holder.wait().unwrap();
        }
    }

    /// Starts or stops silently dropping every packet to and from the host.
    pub fn set_cut_off(&self, is_cut_off: bool) {
        let bridge = if is_cut_off { "nomaster".into() } else { format!("master lan{}", self.subnet) };
        self.hub.shell(&format!("ip link set port{} {bridge}", self.number));
    }

    /// Puts one nftables rule on a hook, such as `tcp dport 2380 drop` on `input`. It replaces any earlier one.
    pub fn set_packet_filter(&self, hook: &str, rule: &str) {
        let chain = format!("chain {hook} {{ type filter hook {hook} priority -400; {rule}; }}");
        self.sh(&format!("nft 'add table inet lab; delete table inet lab; table inet lab {{ {chain}; }}'")).ok();
    }

    pub fn remove_packet_filter(&self) {
        self.sh("nft delete table inet lab").ok();
    }

    /// Stops or continues every process of the host. Its kernel goes on answering for its addresses.
    pub fn set_frozen(&self, is_frozen: bool) {
        // The host has a PID namespace of its own, so -1 reaches nothing else.
        self.sh(&format!("kill -{} -1", if is_frozen { "STOP" } else { "CONT" })).ok();
    }

    pub fn is_on(&self) -> bool {
        self.power.lock().unwrap().is_some()
    }

    /// Whether `systemctl reboot` has stopped the host's services.
    pub fn wants_power_cycle(&self) -> bool {
        let pid = self.power.lock().unwrap().as_ref().map(|power| power.pid);
        pid.is_some_and(|pid| fs::exists(format!("/proc/{pid}/root/run/wants-power-cycle")).unwrap_or(false))
    }

    /// Whether the host's kernel would answer for this address. It works while the host is frozen, cut off or off.
    pub fn has_address(&self, address: IpAddr) -> bool {
        let Some(pid) = self.power.lock().unwrap().as_ref().map(|power| power.pid) else { return false };
        let (table, entry) = match address {
            IpAddr::V4(address) => ("fib_trie", format!("|-- {address}\n")),
            IpAddr::V6(address) => ("if_inet6", format!("{:032x} ", address.to_bits())),
        };
        fs::read_to_string(format!("/proc/{pid}/net/{table}")).is_ok_and(|text| text.contains(&entry))
    }

    /// Powers it off, and gives it an empty disk.
    pub fn wipe(&self) {
        self.power_off();
        fs::remove_dir_all(self.disk()).unwrap();
    }

    /// Starts a shell script on the host. barque finds the kit's programs there, and downloads nothing.
    pub fn start(&self, script: &str) -> Running {
        let mut command = Command::new(built().join("barque-lab"));
        command.args([
            "enter",
            &self.tag(),
            "nsenter",
            "--target",
            &self.pid().to_string(),
            "--all",
            "--root",
            "--wd",
            "bash",
            "-euo",
            "pipefail",
            "-c",
            &format!("{NOT}{script}"),
        ]);
        command.env_clear().envs([
            ("PATH", PATH),
            ("HOME", "/root"),
            ("BARQUE_BIN_DIR", "/opt/kit/bin"),
            ("BARQUE_IMAGES_DIR", "/opt/kit/images"),
            ("BARQUE_SOURCES", "none"),
        ]);
        Running::start(command, format!("{}: {script}", self.name))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        self.start(script).wait()
    }

    /// Where a path of the running host is, seen from the machine.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.pid()).into()
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    /// Runs `work` on a thread in the host's network. Threads that it starts stay there.
    pub fn within_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let network = File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        let enter = || {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }
}

impl Drop for Host<'_> {
    fn drop(&mut self) {
        if self.power.lock().is_ok_and(|power| power.is_some()) {
            if std::thread::panicking() || failures() > 0 {
                let evidence = self.sh("timeout 5 barque status | sed /^Latest/Q || true; \
                                        tail -n 12 /var/lib/barque/logs/agent.log /var/log/kubelet.log || true");
                eprintln!("---- {} ----\n{}", self.name, evidence.stdout);
            }
            if let Some(directory) = std::env::var_os("BARQUE_LAB_LOGS") {
                let test = PathBuf::from(directory).join(std::thread::current().name().unwrap_or_default());
                let _ = fs::create_dir_all(&test);
                let _ = Command::new("cp")
                    .arg("-rT")
                    .arg(self.path("/var/lib/barque/logs"))
                    .arg(test.join(&self.name))
                    .output();
            }
        }
        self.power_off();
    }
}
