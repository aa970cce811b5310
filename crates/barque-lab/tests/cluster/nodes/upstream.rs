//! What Kubernetes promises must hold on a cluster that barque built.

use anyhow::ensure;
use barque_lab::{device_plugin, long_scenario, scenario, until};
use serde_json::json;

use super::cluster::Cluster;
use crate::support::*;

pub fn the_kubelet_behaves(&Cluster { m1, w1, .. }: &Cluster) {
    scenario("qosReserved lowers the BestEffort limit when a Guaranteed pod starts", || {
        let limit = |class: &str| -> u64 {
            let files =
                format!("/sys/fs/cgroup/{{memory/kubepods/{class}/memory.limit_in_bytes,kubepods/{class}/memory.max}}");
            w1.sh(&format!("cat {files} 2>/dev/null || true")).ok().parse().unwrap()
        };
        // Only Guaranteed pods lower this one.
        let allocatable = limit("burstable");
        run_pod(m1, "guaranteed", w1, json!({"resources": {"limits": {"memory": "1Gi", "cpu": "100m"}}}));
        until("half of its memory is reserved", || {
            // CoreDNS is Burstable, so its pods on this node count too.
            let dns =
                kubectl(m1, "-n kube-system get pods -l k8s-app=kube-dns --field-selector spec.nodeName=w1 -o name");
            let requested_mib = 1024 + 70 * dns.lines().count() as u64;
            let reserved = allocatable - limit("besteffort");
            ensure!(reserved == (requested_mib << 20) / 2, "{reserved} bytes are reserved for {requested_mib} MiB");
            Ok(())
        });
        kubectl(m1, "delete pod guaranteed --wait=false");
    });
    long_scenario("a container keeps its device across restarts, and no device is given twice", || {
        w1.sh("setsid -f barque-lab device-plugin &>/tmp/plugin.log").ok();
        let allocatable = format!(
            "barque kubectl get node w1 -o json | jq -r '.status.allocatable[\"{}\"]'",
            device_plugin::RESOURCE
        );
        await_output(m1, &allocatable, "2");
        let wants_one = json!({"resources": {"limits": {device_plugin::RESOURCE: 1}}});
        let device = |pod: &str| {
            until("exec works", || {
                m1.sh(&format!("barque kubectl exec {pod} -- busybox sh -c 'echo $DEVICE'")).result()
            })
        };
        let restart = |count: &str| {
            until("it is told to stop", || {
                w1.sh("for process in $(pgrep -f '^busybox sh -c until'); \
                       do ! grep -qz ^DEVICE= /proc/$process/environ || touch /proc/$process/root/tmp/stop; done")
                    .result()
            });
            await_output(
                m1,
                "barque kubectl get pod first -o jsonpath='{.status.containerStatuses[0].restartCount} \
                 {.status.containerStatuses[0].ready}'",
                &format!("{count} true"),
            );
        };
        run_pod(m1, "first", w1, wants_one.clone());
        let first = device("first");
        restart("1");
        assert_eq!(device("first"), first);
        kill(w1, "kubelet");
        assert_eq!(device("first"), first);
        restart("2");
        assert_eq!(device("first"), first);

        await_output(m1, &allocatable, "2");
        run_pod(m1, "second", w1, wants_one.clone());
        assert!([("one", "two"), ("two", "one")].contains(&(&first, &device("second"))));
        let container = json!({
            "name": "main",
            "image": IMAGE,
            "command": ["busybox", "true"],
            "resources": wants_one["resources"],
        });
        apply(
            m1,
            &json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": "third"},
                "spec": {"containers": [container]},
            }),
        );
        until("a third pod finds none", || {
            m1.sh("barque kubectl get pod third -o yaml | grep 'Insufficient lab.example/device'").result()
        });
        kubectl(m1, "delete pods first second third --wait=false");
    });
    scenario("a PersistentVolume's mount options reach the mount", || {
        w1.sh("mkdir -p /var/lib/volume").ok();
        let size = json!({"storage": "1Mi"});
        let on_w1 = json!({
            "required": {
                "nodeSelectorTerms": [
                    {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["w1"]}]},
                ],
            },
        });
        apply(
            m1,
            &json!({
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": "data"},
                "spec": {
                    "capacity": size,
                    "accessModes": ["ReadWriteOnce"],
                    "local": {"path": "/var/lib/volume"},
                    "mountOptions": ["noexec"],
                    "nodeAffinity": on_w1,
                },
            }),
        );
        let labels = json!({"app": "store"});
        apply(
            m1,
            &json!({
                "apiVersion": "apps/v1",
                "kind": "StatefulSet",
                "metadata": {"name": "store"},
                "spec": {
                    "selector": {"matchLabels": labels},
                    "volumeClaimTemplates": [
                        {
                            "metadata": {"name": "data"},
                            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}},
                        },
                    ],
                    "template": {
                        "metadata": {"labels": labels},
                        "spec": {
                            "terminationGracePeriodSeconds": 0,
                            "containers": [
                                {
                                    "name": "main",
                                    "image": IMAGE,
                                    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
                                    "command": [
                                        "busybox",
                                        "sh",
                                        "-c",
                                        "echo precious >/data/file; exec 3</data/file; busybox sleep 3600",
                                    ],
                                },
                            ],
                        },
                    },
                },
            }),
        );
        until("the option is in force", || {
            m1.sh("barque kubectl exec store-0 -- busybox grep ' /data .*noexec' /proc/mounts").result()
        });
    });
}

pub fn the_api_behaves(&Cluster { m1, .. }: &Cluster) {
    scenario("a StatefulSet's observedGeneration catches up", || {
        kubectl(m1, r#"patch statefulset store -p '{"spec": {"minReadySeconds": 1}}'"#);
        await_output(
            m1,
            "barque kubectl get statefulset store -o jsonpath='{.metadata.generation} {.status.observedGeneration}'",
            "2 2",
        );
    });
    scenario("create deployment, get pods and a conflicting replace", || {
        kubectl(
            m1,
            &format!(
                "create deployment web --image {IMAGE} --replicas 2 -- busybox sh -c 'trap exit TERM; \
                 busybox sleep 3600 & wait'"
            ),
        );
        await_output(m1, "barque kubectl get pods -l app=web | grep -c '1/1 *Running'", "2");
        kubectl(m1, "get deployment web -o yaml >/tmp/stale");
        kubectl(m1, "label deployment web changed=yes");
        m1.sh("barque kubectl replace -f /tmp/stale").fails(1, &["Conflict", "the object has been modified"]);
    });
}
