//! Renewal and rotation.

use barque_lab::{Client, Host, step, until};
use serde_json::json;

use super::cluster::Cluster;
use crate::support::*;

pub fn leaves_are_renewed(cluster: &Cluster) {
    let masters @ [m1, ..] = cluster.masters;
    let serial = |host: &Host, port: u16| {
        m1.sh(&format!(
            "{{ openssl s_client -connect {}:{port} </dev/null 2>/dev/null || true; }} | openssl x509 -noout -serial",
            host.address
        ))
        .ok()
    };
    let served = || -> Vec<String> {
        masters
            .iter()
            .flat_map(|master| [6443, 2379, 2380, 10250].map(|port| serial(master, port)))
            .chain([serial(cluster.w1, 10250)])
            .collect()
    };
    let all_but_kubelets = || masters.map(|master| pids_except(master, "kubelet"));
    let before = served();
    let running = all_but_kubelets();
    cluster.seamless("certs renew", || m1.sh("barque certs renew --timeout 100s").ok());
    let after = served();
    assert!(after.iter().all(|serial| !before.contains(serial)), "{before:?}\n{after:?}");
    assert_eq!(all_but_kubelets(), running);
}

pub fn the_service_account_key_is_rotated<const MASTERS: usize>(cluster: &Cluster<MASTERS>) {
    let masters = cluster.masters;
    let m1 = masters[0];
    let kubeconfig = cluster.kubeconfig();
    let accepted = |token: &str| {
        masters.map(|master| Client::with_token(cluster.w1, &kubeconfig, &api_of(master), token).get("/api").is_ok())
    };
    let metadata = json!({"name": "legacy", "annotations": {"kubernetes.io/service-account.name": "default"}});
    apply(
        m1,
        &json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "type": "kubernetes.io/service-account-token",
            "metadata": metadata,
        }),
    );
    let legacy = || {
        until("the Secret is filled", || {
            m1.sh("barque kubectl get secret legacy -o jsonpath={.data.token} | base64 -d | grep .").result()
        })
    };
    let old = kubectl(m1, "create token default");
    let old_legacy = legacy();
    cluster.seamless("rotate service-account-key", || {
        let paused = cluster.roll_out("barque rotate service-account-key");
        let listed = paused["dependents"].to_string();
        assert!(
            paused["paused"] == true && listed.contains("pod default/caller-") && listed.contains("default/legacy"),
            "{paused}"
        );
        assert_eq!(accepted(&old), [true; MASTERS]);
        assert_eq!(cluster.roll_out("barque rotate --continue")["paused"], false);
    });
    assert_eq!(
        [accepted(&old), accepted(&old_legacy), accepted(&legacy())],
        [[false; MASTERS], [false; MASTERS], [true; MASTERS]]
    );
    assert_eq!(cross_check(cluster.w1, &kubeconfig, &masters), (MASTERS * MASTERS, MASTERS * MASTERS));
    let logs = masters.map(|master| master.read(&format!("{DATA}/logs/agent.log"))).concat();
    assert!(logs.contains("released the Lease of the controller-manager"));
    // The controllers may have got their own tokens from an API server that still signed with the old key.
    kubectl(m1, "create namespace after-the-rotation");
    until("the controllers work", || m1.sh("barque kubectl -n after-the-rotation get serviceaccount default").result());
}

pub fn the_encryption_key_is_rotated(cluster: &Cluster) {
    let [m1, m2, m3] = cluster.masters;
    let admin = Client::new(m1, &cluster.kubeconfig(), "127.0.0.1:6445");
    for number in 0..150 {
        admin
            .post(
                "/api/v1/namespaces/default/secrets",
                &json!({"metadata": {"name": format!("many-{number}")}, "stringData": {"k": "v"}}),
            )
            .unwrap();
    }
    let keys_in_etcd = || {
        m1.sh(&format!(
            "{} | grep -ao 'k8s:enc:secretbox:v1:[^:]*' | sort -u",
            etcdctl_command("get /registry/secrets --prefix")
        ))
        .ok()
    };
    let old = keys_in_etcd();
    step("with m3 off, a rotation waits for it by name", || {
        m3.power_off();
        await_status(m1, "m3: its agent is not reporting");
        let waited = m2.sh("barque rotate encryption-key --timeout 3s");
        boot(m3);
        waited.fails(1, &["waiting for m3: it is off", "carry on"]);
    });
    cluster.seamless("it finishes once m3 is back", || m2.sh("barque rotate encryption-key --timeout 100s").ok());
    let new = keys_in_etcd();
    assert!(new != old && new.lines().count() == 1, "{old} became {new}");
    for master in cluster.masters {
        assert!(!master.read(&format!("{DATA}/config/encryption.yaml")).contains(old.rsplit(':').next().unwrap()));
        assert_eq!(
            kubectl(m1, &format!("--server https://{} get secrets -o name | grep -c many-", api_of(master))),
            "150"
        );
    }
}

pub fn the_cas_are_rotated(cluster: &Cluster) {
    let masters @ [m1, ..] = cluster.masters;
    let old = cluster.kubeconfig();
    m1.sh(&format!("cp -r {DATA}/pki /tmp/old")).ok();
    cluster.seamless("rotate ca, up to its pause", || {
        let paused = m1.sh("barque rotate ca --timeout 100s").ok();
        assert!(paused.contains("pod default/caller-") && paused.contains("rotate --continue"), "{paused}");
    });
    cluster.seamless("rotate ca, with a kubeconfig from the pause", || {
        m1.sh("barque rotate --continue --yes --timeout 100s").ok()
    });
    for master in masters {
        assert!(Client::new(cluster.w1, &old, &api_of(master)).get("/api").is_err());
        let call = |directory: &str, leaf: &str, target: &str| {
            m1.sh(&format!(
                "curl -ks -o /dev/null -w '%{{http_code}}' -H 'X-Remote-User: someone' --cert {directory}/{leaf}.crt \
                 --key {directory}/{leaf}.key https://{}:{target} || true",
                master.address
            ))
            .ok()
        };
        for (leaf, target) in [
            ("admin", "6443/api"),
            ("front-proxy-client", "6443/api"),
            ("etcd/peer", "2379/version"),
            ("apiserver-kubelet-client", "10250/pods"),
        ] {
            assert_ne!(call("/tmp/old", leaf, target), "200", "{leaf}");
            assert_eq!(call(&format!("{DATA}/pki"), leaf, target), "200", "{leaf}");
        }
    }
    assert_eq!(cluster.w1.read(&format!("{DATA}/pki/ca.crt")), m1.read(&format!("{DATA}/pki/ca.crt")));
    assert_eq!(cross_check(cluster.w1, &cluster.kubeconfig(), &masters), (9, 9));
    m1.sh("barque doctor; barque verify").ok();
}
