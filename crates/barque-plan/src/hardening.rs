//! The hardened defaults of `spec.security`. An operator's own flags and fields are laid over them.

use barque_core::component::Component;
use barque_core::node::layout::Layout;
use barque_core::spec::ClusterSpec;
use barque_core::spec::security::{Hardening, PodSecurity};
use barque_core::yaml;
use serde_json::{Value, json};

use crate::render::files::{File, PRIVATE};

/// The suites of TLS 1.2 with forward secrecy and authenticated encryption. Those of TLS 1.3 are always on.
const CIPHER_SUITES: [&str; 6] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
];
/// This stops a fork bomb, and leaves room for databases and JVMs with thousands of threads.
const POD_PIDS_LIMIT: u32 = 16_384;
const FINISHED_PODS_KEPT: u32 = 1000;

fn has(spec: &ClusterSpec, level: Hardening) -> bool {
    spec.security().hardening >= level
}

/// With a policy of their own, operators get none of our audit flags: that policy may record Secrets, and they decide
/// where those go.
fn audits(spec: &ClusterSpec) -> bool {
    has(spec, Hardening::Compatible) && !spec.api_server.extra_args.has("audit-policy-file")
}

fn configures_admission(spec: &ClusterSpec) -> bool {
    spec.security().pod_security != PodSecurity::Privileged
        && !spec.api_server.extra_args.has("admission-control-config-file")
}

pub(crate) fn api_server_flags(layout: &Layout, spec: &ClusterSpec) -> Vec<(&'static str, String)> {
    let mut flags = Vec::new();
    if has(spec, Hardening::Compatible) {
        flags.push(("profiling", "false".into()));
        flags.push(("tls-cipher-suites", CIPHER_SUITES.join(",")));
    }
    if audits(spec) {
        flags.push(("audit-policy-file", layout.audit_policy().display().to_string()));
        flags.push(("audit-log-path", layout.audit_log().display().to_string()));
        flags.push(("audit-log-maxage", "30".into()));
        flags.push(("audit-log-maxbackup", "10".into()));
        flags.push(("audit-log-maxsize", "100".into()));
        flags.push(("audit-log-compress", "true".into()));
    }
    if configures_admission(spec) {
        flags.push(("admission-control-config-file", layout.admission_config().display().to_string()));
    }
    flags
}

/// With `externalIPs`, anyone who may create a Service can take over traffic to any address (CVE-2020-8554).
pub(crate) fn denies_external_ips(spec: &ClusterSpec) -> bool {
    has(spec, Hardening::Full)
        && !spec.api_server.extra_args.lists("disable-admission-plugins", "DenyServiceExternalIPs")
}

pub(crate) fn api_server_files(layout: &Layout, spec: &ClusterSpec) -> Vec<File> {
    let file = |path, content: Value, readers| File::new(path, &yaml::to_string(&content), PRIVATE, readers);
    // The policy never changes, so it need not be in the stamp, where it would also restart the scheduler.
    let audit = audits(spec).then(|| file(layout.audit_policy(), audit_policy(), &[]));
    let admission = configures_admission(spec)
        .then(|| file(layout.admission_config(), admission(spec.security().pod_security), &[Component::API_SERVER]));
    audit.into_iter().chain(admission).collect()
}

/// No level is above `Metadata`, so the log holds no object's content. The first rule that matches decides.
fn audit_policy() -> Value {
    let reads = ["get", "list", "watch"];
    let components = ["system:apiserver", "system:kube-controller-manager", "system:kube-scheduler"];
    let routine_groups = ["system:nodes", "system:serviceaccounts:kube-system"];
    let heartbeats = json!([{"group": "coordination.k8s.io", "resources": ["leases"]}]);
    let events = json!([{"group": "", "resources": ["events"]}, {"group": "events.k8s.io"}]);
    // Over a WebSocket, the API treats these subresources as reads.
    let sensitive = ["secrets", "pods/exec", "pods/attach", "pods/portforward", "pods/proxy", "nodes/proxy"];
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "Metadata", "resources": [{"group": "", "resources": sensitive}]},
            {"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/version", "/metrics"]},
            {"level": "None", "verbs": ["get", "update"], "resources": heartbeats},
            {"level": "None", "verbs": ["create", "patch"], "resources": events},
            {"level": "None", "verbs": reads, "users": components},
            {"level": "None", "verbs": reads, "userGroups": routine_groups},
            {"level": "Metadata"},
        ],
    })
}

fn admission(level: PodSecurity) -> Value {
    let (enforce, warn) = match level {
        PodSecurity::Privileged => ("privileged", "privileged"),
        PodSecurity::Warn => ("privileged", "baseline"),
        PodSecurity::Baseline => ("baseline", "baseline"),
        PodSecurity::Restricted => ("restricted", "restricted"),
    };
    // Network and storage drivers live there. An exemption overrules the namespace's own labels, so it is made only
    // where it is needed.
    let exempt: &[&str] = if level > PodSecurity::Warn { &["kube-system"] } else { &[] };
    let configuration = json!({
        "apiVersion": "pod-security.admission.config.k8s.io/v1",
        "kind": "PodSecurityConfiguration",
        "defaults": {"enforce": enforce, "warn": warn, "audit": warn},
        "exemptions": {"namespaces": exempt},
    });
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "PodSecurity", "configuration": configuration}],
    })
}

pub(crate) fn controller_manager_flags(spec: &ClusterSpec) -> Vec<(&'static str, String)> {
    let mut flags = Vec::new();
    if has(spec, Hardening::Compatible) {
        flags.push(("profiling", "false".into()));
    }
    if has(spec, Hardening::Full) {
        flags.push(("terminated-pod-gc-threshold", FINISHED_PODS_KEPT.to_string()));
    }
    flags
}

/// The scheduler ignores `--profiling` when it has a config file.
pub(crate) fn scheduler_config(spec: &ClusterSpec) -> Value {
    if has(spec, Hardening::Compatible) { json!({"enableProfiling": false}) } else { json!({}) }
}

pub(crate) fn kubelet_config(spec: &ClusterSpec) -> Value {
    let mut config = json!({});
    if has(spec, Hardening::Compatible) {
        config["enableProfilingHandler"] = false.into();
        config["tlsCipherSuites"] = json!(CIPHER_SUITES);
    }
    if has(spec, Hardening::Full) {
        config["podPidsLimit"] = POD_PIDS_LIMIT.into();
        config["seccompDefault"] = true.into();
    }
    config
}

#[cfg(test)]
mod tests {
    use barque_core::spec::extra_args::Arg;

    use super::*;

    #[test]
    fn an_operators_own_audit_policy_gets_none_of_our_audit_flags() {
        let mut spec = crate::samples::state(1).spec;
        let audit_flags = |spec: &ClusterSpec| {
            api_server_flags(&Layout::new("/d"), spec).iter().filter(|flag| flag.0.starts_with("audit-")).count()
        };
        assert_eq!(audit_flags(&spec), 6);
        spec.api_server.extra_args.0.push(Arg::new(Component::API_SERVER, "audit-policy-file", "/own").unwrap());
        assert_eq!(audit_flags(&spec), 0);
    }

    #[test]
    fn no_audit_rule_records_a_body() {
        let policy = audit_policy();
        let levels = policy["rules"].as_array().unwrap().iter().map(|rule| rule["level"].as_str().unwrap());
        assert!(levels.into_iter().all(|level| ["None", "Metadata"].contains(&level)));
    }

    #[test]
    fn a_cluster_of_format_1_runs_as_it_did() {
        let spec = ClusterSpec { security: None, ..crate::samples::state(1).spec };
        let layout = Layout::new("/d");
        assert!(api_server_flags(&layout, &spec).is_empty() && controller_manager_flags(&spec).is_empty());
        assert!(api_server_files(&layout, &spec).is_empty() && !denies_external_ips(&spec));
        assert_eq!([scheduler_config(&spec), kubelet_config(&spec)], [json!({}), json!({})]);
        assert_eq!((spec.drain_seconds(), crate::samples::state(1).spec.drain_seconds()), (1, 2));
    }
}
