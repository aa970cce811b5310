//! The settings of etcd and of the Kubernetes components.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::spec::extra_args::ExtraArgs;
use crate::spec::site::ExternalEtcd;
use crate::types::names::San;
use crate::types::period::Period;
use crate::{Invalid, is_default};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct EtcdSpec {
    /// Further flags. A config file may also give them as a map.
    pub extra_args: ExtraArgs,
    /// An etcd of your own, in place of one on each control-plane node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external: Option<ExternalEtcd>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApiServerSpec {
    /// Further names for every API certificate.
    #[serde(default, rename = "certSANs")]
    pub cert_sans: BTreeSet<San>,
    /// Further flags. A config file may also give them as a map.
    #[serde(default, rename = "extraArgs", skip_serializing_if = "is_default")]
    pub extra_args: ExtraArgs,
    /// How long a server that is about to stop keeps serving while it reports itself unready. This must outlast your
    /// balancer's probes.
    #[serde(default, rename = "drainDelay", skip_serializing_if = "is_default")]
    pub drain_delay: Option<Period>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct FlagsOnly {
    /// Further flags. A config file may also give them as a map.
    #[serde(default)]
    pub extra_args: ExtraArgs,
}

/// The fields of a component's own configuration file, and further flags for it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Passthrough {
    /// Further flags. A config file may also give them as a map.
    #[serde(default, skip_serializing_if = "is_default")]
    pub extra_args: ExtraArgs,
    #[serde(flatten)]
    pub config: Map<String, Value>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ContainerdSpec {
    /// TOML that is merged into containerd's config on every node, such as a further runtime.
    #[serde(skip_serializing_if = "String::is_empty", deserialize_with = "trimmed")]
    pub config: String,
}

/// The config file's reader trims text too. Otherwise applying what `config show` prints could restart containerd.
fn trimmed<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(String::deserialize(deserializer)?.trim().into())
}

impl ContainerdSpec {
    pub fn table(&self) -> Result<toml::Table, Invalid> {
        parse_toml(&self.config).map_err(|reason| Invalid(format!("containerd.config {reason}")))
    }
}

/// The error leaves the text out, since it may hold a password.
pub fn parse_toml(text: &str) -> Result<toml::Table, Invalid> {
    text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        Invalid(format!("is not valid TOML, in line {}: {}", before.matches('\n').count() + 1, error.message()))
    })
}
