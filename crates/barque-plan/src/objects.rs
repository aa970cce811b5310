//! The Kubernetes objects that the masters keep in place.

use barque_core::names::Endpoint;
use barque_core::process::Component;
use barque_core::state::Snapshot;
use serde_json::{Value, json};

use crate::certificates::ADMIN_GROUP;
use crate::record;

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const RBAC_VERSION: &str = "rbac.authorization.k8s.io/v1";

pub fn user(name: &str) -> Value {
    json!({"apiGroup": RBAC_GROUP, "kind": "User", "name": name})
}

pub fn group(name: &str) -> Value {
    json!({"apiGroup": RBAC_GROUP, "kind": "Group", "name": name})
}

pub fn cluster_binding(name: &str, role: &str, subjects: &[Value]) -> Value {
    json!({
        "apiVersion": RBAC_VERSION,
        "kind": "ClusterRoleBinding",
        "metadata": {"name": name},
        "roleRef": {"apiGroup": RBAC_GROUP, "kind": "ClusterRole", "name": role},
        "subjects": subjects,
    })
}

/// A Role and its binding, both with this metadata, that let `subjects` get one object.
pub fn may_get(metadata: &Value, resource: &str, object: &str, subjects: &[Value]) -> [Value; 2] {
    [
        json!({
            "apiVersion": RBAC_VERSION,
            "kind": "Role",
            "metadata": metadata,
            "rules": [{"apiGroups": [""], "resources": [resource], "resourceNames": [object], "verbs": ["get"]}],
        }),
        json!({
            "apiVersion": RBAC_VERSION,
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC_GROUP, "kind": "Role", "name": metadata["name"]},
            "subjects": subjects,
        }),
    ]
}

/// What every cluster needs before anyone can use or join it, under kubeadm's names.
pub fn foundation() -> Vec<Value> {
    let public = json!({"name": "kubeadm:bootstrap-signer-clusterinfo", "namespace": "kube-public"});
    let mut objects = vec![record::definition(), cluster_binding(ADMIN_GROUP, "cluster-admin", &[group(ADMIN_GROUP)])];
    objects.extend(may_get(&public, "configmaps", "cluster-info", &[user("system:anonymous")]));
    objects
}

/// The server that `cluster-info` and printed commands name: the endpoint, else a live master.
/// `current` stays while it is live, so that signatures are not redone needlessly.
pub fn advertised_server(snapshot: &Snapshot, current: Option<&Endpoint>) -> Option<Endpoint> {
    let rank = |host: &&barque_core::node::Host| {
        let is_live = snapshot.reports.get(&host.id).is_some_and(|report| report.is_ready(Component::ApiServer));
        (!is_live, current != Some(&host.api().into()))
    };
    snapshot
        .state
        .spec
        .endpoint
        .clone()
        .or_else(|| snapshot.state.active().min_by_key(rank).map(|host| host.api().into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;
    use barque_core::report::{ComponentReport, Report};

    #[test]
    fn cluster_info_leaves_a_dead_master_and_stays_on_a_live_one() {
        let ready = ComponentReport { ready: true, ..Default::default() };
        let live = Report { components: [(Component::ApiServer.to_string(), ready)].into(), ..Default::default() };
        let reports = [2, 3].map(|number| (samples::host(number).id, live.clone())).into();
        let mut snapshot =
            Snapshot { state: samples::state(3), state_revision: 1, reports, knocks: Default::default() };
        let api = |number| Endpoint::from(samples::host(number).api());
        assert_eq!(advertised_server(&snapshot, Some(&api(1))), Some(api(2)));
        assert_eq!(advertised_server(&snapshot, Some(&api(3))), Some(api(3)));
        snapshot.state.spec.endpoint = Some(api(9));
        assert_eq!(advertised_server(&snapshot, Some(&api(3))), Some(api(9)));
    }
}
