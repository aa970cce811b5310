//! How barque's work grows with the nodes and the Secrets, on one master.

use serde_json::{Value, json};

use super::cluster::idle;
use super::start::{OWN_KUBECONFIG, client};
use super::{Readings, seconds};
use crate::{Client, Lab};

const AT_ONCE: usize = 8;
/// barque's own connections are the only ones that speak as this user.
const AUDIT: &str = "# Lists\n{apiVersion: audit.k8s.io/v1, kind: Policy, omitStages: [RequestReceived], rules: [{level: Metadata, users: [kubernetes-super-admin], verbs: [list]}]}";

fn create(admin: &Client, path: &str, numbers: std::ops::Range<usize>, object: impl Fn(usize) -> Value + Sync) {
    std::thread::scope(|scope| {
        for lane in 0..AT_ONCE {
            let (numbers, object) = (numbers.clone(), &object);
            scope.spawn(move || {
                numbers.skip(lane).step_by(AT_ONCE).for_each(|number| drop(admin.post(path, &object(number)).unwrap()))
            });
        }
    });
}

pub(super) fn measure(readings: &mut Readings) {
    let lab = Lab::alone();
    let m1 = &lab.host("m1", 1);
    m1.write("/root/audit.yaml", AUDIT);
    // The nodes are only objects, so nothing must find them dead.
    let spec = "network: {pods: 10.128.0.0/12}, files: {audit: audit.yaml}, controllerManager: {extraArgs: {node-monitor-grace-period: 10h}}, \
        apiServer: {extraArgs: {audit-policy-file: {file: audit}, audit-log-path: /tmp/audit.log}}";
    m1.write("/root/cluster.yaml", format!("apiVersion: barque.dev/v1\nkind: Cluster\nspec: {{{spec}}}"));
    m1.sh("barque init --no-kubelet --config /root/cluster.yaml").ok();
    let admin = client(m1, OWN_KUBECONFIG);

    for (from, to) in [(0, 1000), (1000, 10_000)] {
        create(
            &admin,
            "/api/v1/namespaces/default/secrets",
            from..to,
            |number| json!({"metadata": {"name": format!("s{number}")}, "stringData": {"k": "x".repeat(1000)}}),
        );
        let by = format!("{to:5} Secrets");
        readings.note(
            "Growth: `rotate encryption-key` (s)",
            &by,
            seconds(|| m1.sh("barque rotate encryption-key").ok()),
        );
        let peak: f64 = m1
            .sh("/usr/bin/time -f %M -o /tmp/peak barque backup create >/dev/null; cat /tmp/peak")
            .ok()
            .parse()
            .unwrap();
        readings.note("Growth: peak memory of `backup create` (MiB)", by, peak / 1024.0);
    }
    m1.sh("cd /var/lib/barque/pki/etcd; etcdctl --cacert ca.crt --cert server.crt --key server.key del --prefix /registry/secrets/default/").ok();

    for (from, to) in [(0, 10), (10, 100), (100, 1000)] {
        create(&admin, "/api/v1/nodes", from..to, |number| {
            // Nothing listens at these addresses, which are the host's own.
            let address =
                json!([{"type": "InternalIP", "address": format!("127.1.{}.{}", number / 250, number % 250 + 1)}]);
            let status = json!({"addresses": address, "conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"kubeletVersion": "v1.34.3"}, "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}}});
            json!({"metadata": {"name": format!("n{number}")}, "status": status})
        });
        let by = format!("{to:4} nodes");
        readings.note("Growth: `status` (s)", &by, seconds(|| m1.sh("barque status").ok()));
        readings.note("Growth: `doctor` (s)", &by, seconds(|| m1.sh("barque doctor")));
        if to > 100 {
            // The controller-manager gives out 20 pod ranges a second, and each is news to the agent.
            crate::until("every node has its range", || {
                m1.sh("barque kubectl get nodes -o json | jq -e 'all(.items[]; .spec.podCIDR)'").result()
            });
        }
        let lists = || m1.read("/tmp/audit.log").lines().count();
        let before = lists();
        assert!(before > 0, "the audit log misses barque's lists");
        let (memory, percent) = idle(m1);
        readings.note("Growth: idle memory (MiB)", &by, memory);
        readings.note("Growth: idle processor (% of a core)", &by, percent);
        readings.note("Growth: lists by the idle agent in 20 s", by, (lists() - before) as f64);
    }
}
