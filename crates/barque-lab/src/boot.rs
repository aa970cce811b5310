//! The life of a host, in three processes: its holder, `unshare`, and its process 1.

use std::ffi::CString;
use std::fs;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use crate::cgroups::{self, Hierarchy};
use crate::kit::{barque, built, kit};
use crate::wait::until;

/// Machine-wide settings that a kubelet writes. Each host gets plain files in their place.
const SHARED_SYSCTLS: [&str; 6] = [
    "kernel/keys/root_maxbytes",
    "kernel/keys/root_maxkeys",
    "kernel/panic",
    "kernel/panic_on_oops",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
];

/// A reboot stops the host's services as usual, and then asks the test to cycle the power. See `with_reboots`.
const POWER_CYCLE_UNIT: &str = "[Unit]\nDefaultDependencies=no\nRequires=shutdown.target\nAfter=shutdown.target\n\
                                [Service]\nType=oneshot\nExecStart=touch /run/wants-power-cycle\n";

/// Keeps a host running for as long as standard input is open, so that none outlives its test.
pub fn keep(tag: &str, settings: &[&str]) -> Result<()> {
    let hierarchies = cgroups::hierarchies()?;
    let own = std::env::current_exe()?;
    hierarchies.iter().try_for_each(|hierarchy| hierarchy.create(tag))?;
    let mut host = Command::new(&own)
        .args(["enter", tag, "unshare", "--mount", "--pid", "--uts", "--ipc", "--net", "--cgroup", "--kill-child"])
        .arg(&own)
        .arg("boot")
        .args(settings)
        .stdin(Stdio::null())
        .spawn()?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    host.kill()?;
    host.wait()?;
    until("the host's processes are gone", || hierarchies.iter().try_for_each(|hierarchy| hierarchy.remove(tag)));
    Ok(())
}

/// Runs a program inside a host's cgroups.
pub fn enter(tag: &str, program: &str, arguments: &[&str]) -> Result<()> {
    cgroups::hierarchies()?.iter().try_for_each(|hierarchy| hierarchy.enter(tag))?;
    Err(Command::new(program).args(arguments).exec()).with_context(|| format!("cannot run {program}"))
}

struct Root<'a>(&'a Path);

impl Root<'_> {
    fn at(&self, path: impl AsRef<Path>) -> std::path::PathBuf {
        self.0.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    fn mount(&self, kind: &str, path: impl AsRef<Path>, options: &str) -> Result<()> {
        let target = self.at(path);
        fs::create_dir_all(&target)?;
        mount::mount(kind, &target, kind, MountFlags::empty(), CString::new(options)?.as_c_str())
            .with_context(|| format!("cannot mount {}", target.display()))
    }

    fn bind(&self, source: &Path, path: impl AsRef<Path>, writable: bool) -> Result<()> {
        let target = self.at(path);
        if source.is_dir() {
            fs::create_dir_all(&target)?;
        } else if !target.exists() {
            fs::write(&target, "")?;
        }
        mount::mount_bind(source, &target).with_context(|| format!("cannot bind {}", source.display()))?;
        if !writable {
            mount::mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        Ok(())
    }

    fn write(&self, path: &str, text: &str) -> Result<()> {
        let _ = fs::remove_file(self.at(path));
        Ok(fs::write(self.at(path), text)?)
    }

    /// Gives the host a private /dev with no console or disk, so that its init cannot reach the machine's devices.
    fn devices(&self) -> Result<()> {
        self.mount("tmpfs", "/dev", "mode=755")?;
        for device in ["null", "zero", "full", "random", "urandom", "tty", "kmsg"] {
            self.bind(&Path::new("/dev").join(device), format!("/dev/{device}"), true)?;
        }
        self.mount("devpts", "/dev/pts", "newinstance,ptmxmode=666")?;
        self.mount("tmpfs", "/dev/shm", "")?;
        for (link, target) in
            [("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")]
        {
            std::os::unix::fs::symlink(target, self.at("/dev").join(link))?;
        }
        Ok(())
    }

    fn kernel(&self, hierarchies: &[Hierarchy]) -> Result<()> {
        self.mount("proc", "/proc", "")?;
        // These settings are read-only, except the network's, which belong to the host's own namespace.
        self.bind(&self.at("/proc/sys"), "/proc/sys", false)?;
        self.bind(&self.at("/proc/sys/net"), "/proc/sys/net", true)?;
        mount::mount_remount(self.at("/proc/sys/net"), MountFlags::BIND, "")?;
        for setting in
            SHARED_SYSCTLS.iter().map(|name| Path::new("/proc/sys").join(name)).filter(|setting| setting.exists())
        {
            let copy = self.at("/run").join(setting.file_name().unwrap());
            fs::write(&copy, fs::read(&setting)?)?;
            self.bind(&copy, &setting, true)?;
        }
        self.mount("sysfs", "/sys", "")?;
        mount::mount_remount(self.at("/sys"), MountFlags::BIND | MountFlags::RDONLY, "")?;
        self.mount("tmpfs", "/sys/fs/cgroup", "mode=755")?;
        hierarchies.iter().try_for_each(|hierarchy| match hierarchy.controllers.as_str() {
            "" => self.mount("cgroup2", &hierarchy.mount_point, ""),
            named if named.starts_with("name=") => {
                self.mount("cgroup", &hierarchy.mount_point, &format!("none,{named}"))
            }
            controllers => self.mount("cgroup", &hierarchy.mount_point, controllers),
        })
    }
}

/// Becomes the host's process 1. Prints its id, as the machine sees it, once the host is usable.
pub fn boot(disk: &Path, name: &str, init: &str) -> Result<()> {
    let outer_pid = fs::read_link("/proc/self")?;
    let hierarchies = cgroups::hierarchies()?;
    let [upper, work, merged, var_lib] = ["upper", "work", "merged", "var-lib"].map(|directory| disk.join(directory));
    [&upper, &work, &merged, &var_lib].into_iter().try_for_each(fs::create_dir_all)?;
    let root = Root(&merged);
    root.mount("overlay", "/", &format!("lowerdir=/,upperdir={},workdir={}", upper.display(), work.display()))?;
    // A container runtime cannot put its own overlays on an overlay.
    root.bind(&var_lib, "/var/lib", true)?;
    root.mount("tmpfs", "/run", "mode=755")?;
    root.mount("tmpfs", "/tmp", "")?;
    root.bind(&kit(), "/opt/kit", false)?;
    root.bind(&barque(), "/usr/local/bin/barque", false)?;
    root.bind(&built().join("barque-lab"), "/usr/local/bin/barque-lab", false)?;
    root.devices()?;
    root.kernel(&hierarchies)?;

    rustix::system::sethostname(name.as_bytes())?;
    root.write("/etc/hostname", &format!("{name}\n"))?;
    root.write("/etc/hosts", &format!("127.0.0.1 localhost {name}\n"))?;
    root.write("/etc/resolv.conf", "nameserver 10.77.0.254\n")?;
    if !disk.join("machine-id").exists() {
        fs::write(disk.join("machine-id"), fs::read_to_string("/proc/sys/kernel/random/uuid")?.replace('-', ""))?;
    }
    root.write("/etc/machine-id", &fs::read_to_string(disk.join("machine-id"))?)?;
    if init == "systemd" && !disk.join("units").exists() {
        // Only what a test enables may start: the machine's own services stay hidden.
        fs::create_dir(disk.join("units"))?;
        for target in ["basic", "sysinit", "multi-user", "network-online", "time-sync", "shutdown"] {
            fs::write(disk.join(format!("units/{target}.target")), "[Unit]\nDefaultDependencies=no\n")?;
        }
        fs::write(disk.join("units/reboot.target"), "[Unit]\nDefaultDependencies=no\nRequires=power-cycle.service\n")?;
        fs::write(disk.join("units/power-cycle.service"), POWER_CYCLE_UNIT)?;
    }
    if init == "systemd" {
        root.bind(&disk.join("units"), "/etc/systemd/system", true)?;
    }

    std::env::set_current_dir(&merged)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;
    mount::mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    writeln!(io::stdout(), "{}", outer_pid.display())?;
    let mut command = Command::new(if init == "systemd" { "/lib/systemd/systemd" } else { "catatonit" });
    command.env_clear().env("PATH", crate::host::PATH).stdout(Stdio::null()).stderr(Stdio::null());
    if init == "systemd" {
        command
            .env("container", "lab")
            .env("SYSTEMD_UNIT_PATH", "/run/systemd/transient:/etc/systemd/system")
            .env("SYSTEMD_GENERATOR_PATH", "/nonexistent")
            .arg("--unit=multi-user.target");
    } else {
        command.arg("-P");
    }
    Err(command.exec()).context("cannot start the host's init")
}
