//! A host's cgroups: in every hierarchy, a child of the caller's own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub(crate) struct Hierarchy {
    pub mount_point: PathBuf,
    /// Empty for version 2.
    pub controllers: String,
    own: PathBuf,
}

pub(crate) fn hierarchies() -> Result<Vec<Hierarchy>> {
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let hierarchy = |line: &str| {
        let [_, controllers, own] = <[&str; 3]>::try_from(line.splitn(3, ':').collect::<Vec<_>>()).ok()?;
        let serves = |fields: &Vec<&str>| match fields[2] {
            "cgroup2" => controllers.is_empty(),
            "cgroup" => {
                controllers.split(',').all(|controller| fields[3].split(',').any(|option| option == controller))
            }
            _ => false,
        };
        let mount_point = PathBuf::from(mounts.lines().map(|mount| mount.split(' ').collect()).find(serves)?[1]);
        Some(Hierarchy {
            own: mount_point.join(own.trim_start_matches('/')),
            mount_point,
            controllers: controllers.into(),
        })
    };
    Ok(fs::read_to_string("/proc/self/cgroup")?.lines().filter_map(hierarchy).collect())
}

impl Hierarchy {
    pub fn create(&self, tag: &str) -> Result<()> {
        let child = self.own.join(tag);
        fs::create_dir(&child).with_context(|| format!("cannot create {}", child.display()))?;
        // A version 1 cpuset takes no process until it has processors and memory.
        for setting in ["cpuset.cpus", "cpuset.mems"].iter().filter(|_| self.controllers.contains("cpuset")) {
            fs::write(child.join(setting), fs::read(self.own.join(setting))?)?;
        }
        Ok(())
    }

    pub fn enter(&self, tag: &str) -> Result<()> {
        Ok(fs::write(self.own.join(tag).join("cgroup.procs"), "0")?)
    }

    pub fn remove(&self, tag: &str) -> Result<()> {
        remove(&self.own.join(tag))
    }
}

fn remove(cgroup: &Path) -> Result<()> {
    if cgroup.exists() {
        for entry in fs::read_dir(cgroup)? {
            let path = entry?.path();
            if path.is_dir() {
                remove(&path)?;
            }
        }
        fs::remove_dir(cgroup)?;
    }
    Ok(())
}
