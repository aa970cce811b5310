//! From the last release of barque to this one, host by host, under a steady client.

use anyhow::ensure;
use barque_lab::{Client, Host, Lab, Writer, step, until};

use crate::support::*;

const SETTINGS: &str = "files: {audit: audit.yaml}, apiServer: {extraArgs: {audit-policy-file: {file: audit}, \
                        audit-log-path: /var/log/audit.log}}, registries: {registry.example: {username: puller, \
                        passwordFile: password}}";

fn backups(every: &str, keep: u8) -> String {
    format!("backup: {{every: {every}, keep: {keep}, to: /mnt/backups, passphraseFile: passphrase}}")
}

fn replace_agent(host: &Host) {
    kill(host, "barque agent");
    host.sh("barque agent --detach").ok();
    until("it is healthy", || host.sh("barque status -o json | jq -e .healthy").result());
}

/// Applies the settings in force with one of the two binaries, as changed by a jq filter.
fn edit(barque: &str, filter: &str) -> String {
    format!("{barque} config show -o json | jq '.spec |= ({filter})' | {barque} apply -f - --yes --timeout 100s")
}

#[test]
#[ignore = "needs the released binary: scripts/check-release"]
fn the_last_release_is_replaced_host_by_host() {
    let lab = Lab::alone();
    let hosts =
        [("m1", 1), ("m2", 2), ("m3", 3), ("w1", 11), ("spare", 7)].map(|(name, number)| lab.host(name, number));
    let [m1, m2, m3, w1, spare] = &hosts;
    let nodes = [m1, m2, m3, w1];
    for host in &hosts {
        install_last_release(host);
        host.write("/root/passphrase", "correct horse");
        host.write("/root/password", "hunter2");
        host.write("/root/new-password", "hunter3");
        host.write("/root/audit.yaml", "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: None}]\n");
        host.sh("mkdir -p /mnt/backups").ok();
    }

    let token = step("the released binary founds a cluster with users, files and backups", || {
        let founded = m1.sh(&format!("{OLD_BINARY} init {} -o json", config(m1, "", SETTINGS))).json();
        for (host, role) in [(m2, "controlPlaneJoin"), (m3, "controlPlaneJoin"), (w1, "workerJoin")] {
            join(host, &founded[role]["joinCommand"].as_str().unwrap().replacen("barque", OLD_BINARY, 1));
        }
        m1.sh(&format!(
            "{OLD_BINARY} kubectl create secret generic kept --from-literal key=value; {OLD_BINARY} san add old.example"
        ))
        .ok();
        let token = m1.sh(&format!("{OLD_BINARY} user add zoe")).ok();
        let schedule = |every: &str| {
            m1.sh(&format!("{OLD_BINARY} apply {}", config(m1, "", &format!("{SETTINGS}, {}", backups(every, 9))))).ok()
        };
        schedule("10s");
        until("two copies are there", || m1.sh("[ $(ls /mnt/backups | wc -l) -ge 2 ]").result());
        schedule("6h");
        m1.sh(&format!("{OLD_BINARY} config show >/root/saved.yaml")).ok();
        token
    });
    let kubeconfig = m1.sh(&format!("{OLD_BINARY} kubeconfig")).ok();
    await_healthy(m1, 3);
    let before = nodes.map(pids);
    let but_kubelets = nodes.map(|node| pids_except(node, "kubelet"));
    let writer = Writer::start(Client::new(w1, &kubeconfig, "127.0.0.1:6445"));
    let new_password = edit("barque", r#".registries."registry.example".passwordFile = "/root/new-password""#);

    step("one control-plane node is replaced, and both releases change settings", || {
        replace_agent(m2);
        assert_eq!(nodes.map(pids), before);
        m2.sh("barque user add yan; barque san add new.example").ok();
        m1.sh(&edit(OLD_BINARY, ".backup.keep = 10")).ok();
        m2.sh(&edit("barque", ".kubelet.maxPods = 42")).ok();
        m2.sh(&new_password).fails(2, &["a new password", "m1", "m3, w1"]);
    });
    step("the other control-plane nodes are replaced, and the worker alone holds the format back", || {
        [m1, m3].into_iter().for_each(replace_agent);
        m1.sh(&edit("barque", ".kubelet.maxPods = 43")).ok();
        await_output(m1, "barque kubectl get nodes -o jsonpath='{.items[*].status.capacity.pods}'", "43 43 43 43");
        m1.sh(&new_password).fails(2, &["are off: w1."]);
        assert_eq!(status(m1).unwrap()["format"], 1);
    });
    assert_eq!(nodes.map(|node| pids_except(node, "kubelet")), but_kubelets);
    step("with the last agent the cluster takes the new format, and then the hardened defaults", || {
        let unaffected = |node: &Host| node.sh("pgrep -f '^[^ ]*/(containerd|kube-proxy|barque proxy) --'").ok();
        let before = nodes.map(unaffected);
        replace_agent(w1);
        until("every node holds format 2", || {
            let copies = [(m1, "state"), (m2, "state"), (m3, "state"), (w1, "worker")];
            ensure!(
                copies
                    .iter()
                    .all(|(node, copy)| node.read(&format!("{DATA}/{copy}.json")).starts_with(r#"{"format":2,"#))
            );
            Ok(())
        });
        until("the API servers have been restarted", || m1.sh("pgrep -x -u 61000 etcd").result());
        crate::formats::await_hardening(m1);
        await_status(m1, "healthy, and can lose 1");
        let shown = m1.sh("barque config show").ok();
        assert!(shown.contains("hmac-sha256:") && !shown.contains(" sha256:"), "{shown}");
        let differences =
            m1.sh("barque apply -f /root/saved.yaml --dry-run -o json | jq -r '.differences[].field' | xargs").ok();
        assert_eq!(differences, "backup.keep kubelet.maxPods");
        m1.sh("barque verify | grep 'network-policy .*passed'").ok();
        assert_eq!(nodes.map(unaffected), before);
    });
    let tally = writer.finish();
    eprintln!("  {tally:?}");
    assert!(tally.lost == 0 && tally.failed_reads.is_empty() && tally.failed_writes.is_empty(), "{tally:?}");
    Client::with_token(w1, &kubeconfig, &api_of(m3), &token).get("/api").unwrap();
    assert!(!m1.sh("barque status").ok().contains("repairs"));

    step("what needed the new format is accepted, and the old binary says that it cannot read the cluster", || {
        m1.sh(&new_password).ok();
        m1.sh(&format!("{OLD_BINARY} status")).fails(1, &["install a newer barque"]);
    });

    let old_copies = m1.sh("ls /mnt/backups | grep -E 'Z_scheduled'").ok();
    step("another cluster of the same name prunes none of the old copies", || {
        for name in old_copies.lines() {
            spare.write(
                &format!("/mnt/backups/{name}"),
                std::fs::read(m1.path(&format!("/mnt/backups/{name}"))).unwrap(),
            );
        }
        init(spare, config(spare, "", &backups("10s", 1)));
        let own = || spare.sh("ls /mnt/backups | grep -v Z_scheduled").result();
        let first = until("it has made a copy", own);
        until("it has pruned that", || {
            ensure!(!own()?.contains(&first));
            Ok(())
        });
        assert_eq!(spare.sh("ls /mnt/backups | grep Z_scheduled").ok(), old_copies);
        spare.sh("barque reset --yes").ok();
    });
    step("an old copy is restored", || {
        for node in nodes {
            node.power_off();
        }
        let newest = old_copies.lines().last().unwrap();
        spare
            .sh(&format!(
                "barque restore /mnt/backups/{newest} --passphrase-file /root/passphrase --no-kubelet --yes \
                 --dead m1,m2,m3"
            ))
            .ok();
        Client::new(spare, &kubeconfig, &api_of(spare)).get("/api/v1/namespaces/default/secrets/kept").unwrap();
        until("its users are there", || Client::with_token(spare, &kubeconfig, &api_of(spare), &token).get("/api"));
    });
}
