//! The hosts that a config file lists, and what a machine remembers of the cluster that it built over SSH.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Invalid;
use crate::names::{Endpoint, Name};
use crate::secret::Secret;
use crate::stored::Stored;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Ssh {
    pub user: Option<String>,
    pub port: Option<u16>,
    /// By default, for any user but root.
    pub sudo: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Entry {
    pub name: Option<Name>,
    pub address: Option<String>,
    pub public_address: Option<Endpoint>,
    /// What to give `ssh`, if that is neither address.
    pub ssh: Option<String>,
}

impl Entry {
    pub fn destination(&self) -> String {
        let public = self.public_address.as_ref().map(|public| public.host.to_string());
        let named = self.name.as_ref().map(ToString::to_string);
        self.ssh.clone().or(public).or_else(|| self.address.clone()).or(named).unwrap_or_default()
    }

    /// Missing if the host is listed by a name, and must find its own.
    pub fn own_address(&self) -> Option<IpAddr> {
        self.address.as_ref()?.parse().ok()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    pub ssh: Ssh,
    pub masters: Vec<Entry>,
    pub workers: Vec<Entry>,
}

/// A word that `ssh` cannot take for an option, and that no `ProxyCommand` can make a shell act on.
pub fn ssh_word(text: &str) -> Result<String, Invalid> {
    if text.starts_with('-') || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:@".contains(&byte)) {
        return Err(Invalid(format!(
            "{text:?} is not a host or a user. For an unusual one, give it an alias in ~/.ssh/config"
        )));
    }
    Ok(text.into())
}

impl Inventory {
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.masters.iter().chain(&self.workers)
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        let mut seen = std::collections::BTreeSet::new();
        for entry in self.entries() {
            if entry.destination().is_empty() {
                return Err(Invalid("each host needs an address".into()));
            }
            let words =
                [Some(entry.destination()), entry.address.clone(), entry.name.as_ref().map(ToString::to_string)];
            let own: std::collections::BTreeSet<String> = words.into_iter().flatten().collect();
            if let Some(word) = own.into_iter().find(|word| !seen.insert(word.clone())) {
                return Err(Invalid(format!(
                    "{word} is listed for two hosts. For hosts behind one address, give each an `ssh:` alias"
                )));
            }
        }
        if self.masters.is_empty() && !self.workers.is_empty() {
            return Err(Invalid("spec.workers needs spec.masters too".into()));
        }
        Ok(())
    }
}

/// The cluster that `apply` last built from this machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remembered {
    pub name: Name,
    pub ca: String,
    pub certificate: String,
    pub key: Secret,
    /// The endpoint first, if there is one.
    pub servers: Vec<Endpoint>,
    pub public: Vec<Endpoint>,
    pub ssh: Ssh,
    /// Each node's name, and what to give `ssh` for it; the masters first.
    pub hosts: Vec<(Name, String)>,
}

impl Stored for Remembered {
    const KIND: &'static str = "remembered cluster";
    const FORMAT: u32 = 1;
}
