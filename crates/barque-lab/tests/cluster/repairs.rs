//! What a cluster with a quorum survives, repairs by itself, and tells its monitoring.

use anyhow::ensure;
use barque_lab::{Client, Host, Lab, Writer, is_long_suite, long_scenario, run_parts, scenario, until};
use serde_json::json;

use crate::runbook::runbook;
use crate::support::*;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";

type Switch = fn(&Host, bool);
type Damage = fn(&Host);

struct Cluster<'a> {
    masters: [&'a Host<'a>; 3],
    w1: &'a Host<'a>,
    kubeconfig: String,
}

#[test]
fn a_cluster_with_a_quorum_repairs_itself() {
    let lab = Lab::start();
    let [m1, m2, m3, w1] = &[("m1", 1), ("m2", 2), ("m3", 3), ("w1", 11)].map(|(name, number)| lab.host(name, number));
    let spec = "etcd: {extraArgs: {quota-backend-bytes: 33554432}}, metrics: {listen: ':6447'}, \
                controllerManager: {extraArgs: {node-monitor-grace-period: 12s}}";
    let [for_workers, for_masters] =
        init_node(m1, &format!("--no-kubelet {}", config(m1, "nodeLeaseDurationSeconds: 8", spec)));
    for master in [m2, m3] {
        join(master, &format!("{for_masters} --no-kubelet"));
    }
    join(w1, &for_workers);
    run_parts(
        &Cluster { masters: [m1, m2, m3], w1, kubeconfig: m1.sh("barque kubeconfig").ok() },
        &[],
        &[
            ("silence", a_silent_master_is_left),
            ("record", the_cluster_resource_is_put_back),
            ("member", a_damaged_member_is_seeded_again),
            ("monitoring", monitoring_sees_it),
            ("quota", |cluster| {
                long_scenario("a full database", || a_full_database_is_compacted_or_explained(cluster))
            }),
            ("address", |cluster| long_scenario("new addresses", || a_new_address_is_followed(cluster))),
            ("disk", |cluster| long_scenario("a full disk", || a_full_disk_is_survived(cluster))),
        ],
    );
}

impl Cluster<'_> {
    fn client(&self) -> Client {
        Client::new(self.w1, &self.kubeconfig, "127.0.0.1:6445")
    }

    fn await_event(&self, reason: &str) {
        until("an Event tells of the repair", || {
            self.masters[0]
                .sh(&format!("barque kubectl get events --field-selector reason={reason} -o name | grep ."))
                .result()
        });
    }
}

fn a_silent_master_is_left(cluster: &Cluster) {
    let Cluster { masters: masters @ [m1, ..], w1, .. } = *cluster;
    let in_use = || {
        let address = barque_lab::kubelets_master(w1);
        *masters.iter().find(|master| api_of(master) == address).unwrap()
    };
    let renewal = || {
        until("the lease can be read", || {
            cluster.client().get("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/w1")
        })["spec"]["renewTime"]
            .clone()
    };
    let faults: [(&str, Switch); 2] = [
        ("drops its packets", |host, is_on| host.set_cut_off(is_on)),
        ("has a frozen API server", |host, is_on| signal(host, if is_on { "STOP" } else { "CONT" }, "kube-apiserver")),
    ];
    let count = if is_long_suite() { faults.len() } else { 1 };
    for (fault, set) in faults.into_iter().take(count) {
        scenario(&format!("the control-plane node that w1 uses {fault}"), || {
            // The balancer is round robin, so the three clients reach three different API servers.
            let victim = in_use();
            let writers = masters.map(|_| Writer::start(cluster.client()));
            set(victim, true);
            for _ in 0..7 {
                let before = renewal();
                until("w1 renews its lease", || {
                    (renewal() != before).then_some(()).ok_or_else(|| anyhow::anyhow!("not yet"))
                });
            }
            let tallies = writers.map(Writer::finish);
            set(victim, false);
            assert!(tallies.iter().all(|tally| tally.lost == 0));
            await_healthy(m1, 3);
        });
    }
    assert_eq!(kubectl(m1, "get events --field-selector reason=NodeNotReady -o name"), "");
    scenario("w1 boots from its saved list with m1 gone", || {
        [m1, w1].into_iter().for_each(Host::power_off);
        boot(w1);
        until("w1 is healthy", || w1.sh("barque status -o json | jq -e .healthy").result());
        boot(m1);
        await_healthy(m1, 3);
    });
}

fn the_cluster_resource_is_put_back(cluster: &Cluster) {
    let [m1, ..] = cluster.masters;
    let spec = "barque kubectl get --raw /apis/barque.dev/v1/clusters/barque | jq -cS .spec";
    let running = cluster.masters.map(pids);
    let before = m1.sh(spec).ok();
    for (damage, command) in [
        ("deleted", "delete clusters.barque.dev barque"),
        (
            "stripped of its fields by its definition",
            concat!(
                r#"patch crd clusters.barque.dev --type json -p "#,
                r#"'[{"op": "replace", "path": "/spec/versions/0/schema/openAPIV3Schema", "#,
                r#""value": {"type": "object"}}]'"#
            ),
        ),
        (
            "garbled",
            concat!(
                r#"patch clusters.barque.dev barque --type json -p "#,
                r#"'[{"op": "replace", "path": "/spec", "value": {"nonsense": 1}}]'"#
            ),
        ),
    ] {
        scenario(&format!("the Cluster resource is {damage}"), || {
            kubectl(m1, command);
            await_output(m1, spec, &before);
            await_healthy(m1, 3);
        });
    }
    assert_eq!(cluster.masters.map(pids), running);
    await_status(m1, "the Cluster resource was invalid");
    cluster.await_event("RepairedRecord");
}

/// Starts the agent of a host whose etcd is damaged, and holds the repair up just before the learner's promotion.
fn start_agent_and_check_its_learner(victim: &Host, peer: &Host) {
    let block_peers_port = |port: u16| {
        victim.set_packet_filter("output", &format!("oif eth0 tcp dport {port} reject with tcp reset"));
    };
    block_peers_port(2380);
    victim.sh("barque agent --detach").ok();
    await_members(peer, (2, 1));
    until("the learner has tried to start", || {
        victim.sh(&format!("grep -q 'cannot fetch cluster info' {DATA}/logs/etcd.log")).result()
    });
    // Now the learner can catch up, but its agent cannot ask for the promotion.
    block_peers_port(2379);
    let learner = until("the learner answers", || {
        let etcd = own_report(victim)?["components"]["etcd"].clone();
        ensure!(etcd["ready"] == true || etcd["detail"].to_string().contains("does not vote"), "{etcd}");
        Ok(etcd)
    });
    assert_eq!(learner["ready"], false, "a learner was counted towards the quorum");
    victim.remove_packet_filter();
}

fn a_damaged_member_is_seeded_again(cluster: &Cluster) {
    let masters @ [m1, m2, m3] = cluster.masters;
    kubectl(m1, "create configmap marked --from-literal mark=untouched-value");
    let writer = Writer::start(cluster.client());
    let damages: [(&str, &Host, Damage); 2] = [
        ("m2's database is overwritten", m2, corrupt_etcd),
        ("a value on m3 changes, and etcd does not notice", m3, |host| {
            host.sh(&format!("sed -i s/untouched-value/bit-rotten-junk/g {DATA}/etcd/member/snap/db")).ok();
        }),
    ];
    let count = if is_long_suite() { damages.len() } else { 1 };
    for (name, victim, damage) in damages.into_iter().take(count) {
        scenario(name, || {
            reboot_without_agent(victim);
            damage(victim);
            start_agent_and_check_its_learner(victim, m1);
            until("it is seeded again", || {
                ensure!(own_report(victim)?["repairs"].to_string().contains("etcd was seeded again"));
                Ok(())
            });
            await_healthy(m1, 3);
            assert_eq!(members(m1).unwrap(), (3, 0));
            victim.sh(&format!("ls {DATA}/set-aside/member.*/snap/db")).ok();
        });
    }
    assert_eq!(writer.finish().lost, 0);
    for master in masters {
        assert!(
            kubectl(m1, &format!("--server https://{} get configmap marked -o yaml", api_of(master)))
                .contains("untouched-value")
        );
    }
    cluster.await_event("RepairedEtcdData");
}

fn monitoring_sees_it(cluster: &Cluster) {
    let Cluster { masters: [m1, ..], w1, .. } = *cluster;
    w1.sh(&format!("rm {DATA}/config/kubelet.yaml")).ok();
    cluster.await_event("RepairedFile");
    let scrape = |host: &Host, path: &str| {
        until("it can be scraped", || {
            w1.sh(&format!("curl -fsS http://{}:6447{path} | tee /tmp/scraped", host.address)).result()
        })
    };
    let of_worker = scrape(w1, "/metrics");
    assert!(
        of_worker.contains("barque_repairs_total{kind=\"File\"} 1")
            && of_worker.contains("barque_balancer_backend_ready{server=\"10.77.0.3:6443\"} 1"),
        "{of_worker}"
    );
    let of_master = scrape(m1, "/metrics");
    w1.sh("promtool check metrics </tmp/scraped").ok();
    assert!(
        of_master.contains("\nbarque_masters_up 3")
            && of_master.contains("barque_certificate_expiry_timestamp_seconds{certificate=\"apiserver\"}"),
        "{of_master}"
    );

    let rules = include_str!("../../../../monitoring/alerts.yaml");
    let is_name = |character: char| character.is_ascii_lowercase() || character == '_';
    for metric in rules.split(|character| !is_name(character)).filter(|word| word.starts_with("barque_")) {
        assert!(of_master.contains(&format!("# TYPE {metric} ")), "an alert uses {metric}, which is not served");
    }
    w1.write("/tmp/alerts.yaml", rules);
    w1.write("/tmp/alerts.test.yaml", include_str!("../../../../monitoring/alerts.test.yaml"));
    w1.write("/tmp/prometheus.yaml", include_str!("../../../../monitoring/prometheus.yaml"));
    w1.sh("cd /tmp; promtool check config prometheus.yaml; promtool test rules alerts.test.yaml").ok();
    for (host, component, metric) in [
        (m1, "etcd", "etcd_server_has_leader"),
        (m1, "kube-apiserver", "apiserver_request_total"),
        (m1, "kube-controller-manager", "leader_election_master_status"),
        (m1, "kube-scheduler", "scheduler_"),
        (w1, "kube-proxy", "kubeproxy_"),
    ] {
        assert!(scrape(host, &format!("/metrics/{component}")).contains(metric), "{component}");
    }
}

fn a_full_database_is_compacted_or_explained(cluster: &Cluster) {
    let masters @ [m1, ..] = cluster.masters;
    let write = |name: &str, size: usize| {
        cluster.client().post(
            MAPS,
            &json!({"metadata": {"generateName": name, "labels": {"kind": name}}, "data": {"k": "x".repeat(size)}}),
        )
    };
    scenario("old revisions fill etcd, and all control-plane nodes restart", || {
        for master in masters {
            kill(master, "barque agent");
        }
        m1.sh(&format!(
            "for _ in $(seq 100); do head -c 1000000 /dev/zero | tr '\\0' x | {} || break; done",
            etcdctl_command("put /churn")
        ))
        .ok();
        assert!(etcdctl(m1, "alarm list").unwrap().contains("NOSPACE"));
        for master in masters {
            master.power_off();
        }
        masters.into_iter().for_each(boot);
        until("writes resume", || write("small", 1));
        await_healthy(m1, 3);
        await_status(m1, "etcd was full, and was compacted");
    });
    scenario("live objects fill it, and it says which", || {
        until("status names them", || {
            (0..50).take_while(|_| write("large", 900_000).is_ok()).count();
            m1.sh("{ barque status || true; } | grep 'goes to configmaps'").result()
        });
        runbook(m1, "barque kubectl delete configmaps --selector kind=large").ok();
        until("writes resume", || write("small", 1));
        await_healthy(m1, 3);
    });
}

fn renumber(host: &Host, address: &str) {
    reboot_without_agent(host);
    host.sh(&format!(
        "ip -4 address flush dev eth0; ip address add {address}/24 dev eth0; ip route add default via 10.77.0.254; \
         barque agent --detach"
    ))
    .ok();
}

fn a_new_address_is_followed(cluster: &Cluster) {
    let Cluster { masters: [m1, m2, m3], w1, .. } = *cluster;
    scenario("m2 and w1 return with new addresses", || {
        renumber(m2, "10.77.0.22");
        renumber(w1, "10.77.0.33");
        await_status(m1, "address changed from 10.77.0.2 to 10.77.0.22");
        await_healthy(m1, 3);
        assert!(etcdctl(m1, "member list").unwrap().contains("10.77.0.22:2380, https://10.77.0.22:2379"));
        Client::new(w1, &cluster.kubeconfig, "10.77.0.22:6443").get("/api").unwrap();
        await_output(m1, "barque kubectl get node w1 -o jsonpath='{.status.addresses[0].address}'", "10.77.0.33");
        until("its kubelet is verified there", || {
            m1.sh("barque kubectl get --raw /api/v1/nodes/w1/proxy/healthz").result()
        });
    });
    scenario("m2 is wiped, and returns under its name at yet another address", || {
        m2.wipe();
        m2.power_on();
        runbook(m3, "barque node remove m2").ok();
        join(m2, &format!("{} --no-kubelet", runbook(m1, "barque token create --control-plane").ok()));
        await_healthy(m1, 3);
    });
}

fn a_full_disk_is_survived(cluster: &Cluster) {
    let [m1, _, m3] = cluster.masters;
    reboot_without_agent(m3);
    m3.sh(&format!(
        "mv {DATA} /var/lib/was; mkdir {DATA}; mount -t tmpfs -o size=500m,mode=700 small {DATA}; \
         rm -r /var/lib/was/set-aside || true; cp -a /var/lib/was/. {DATA}; barque agent --detach"
    ))
    .ok();
    await_healthy(m3, 3);
    let keys = || m3.sh(&format!("cd {DATA}; cat pki/*.key pki/apiserver.crt *.json | sha256sum")).ok();
    let before = keys();
    m3.sh(&format!("cat /dev/zero >{DATA}/filler || true")).ok();
    kubectl(
        m1,
        concat!(
            r#"patch clusters.barque.dev barque --type merge -p "#,
            r#"'{"spec": {"apiServer": {"certSANs": ["while-full.example"]}}}'"#
        ),
    );
    kill(m3, "etcd");
    until("status says why", || {
        ensure!(runbook(m3, "barque status").stdout.contains("is full. Free some space"));
        Ok(())
    });
    assert_eq!(keys(), before);
    m3.sh(&format!("rm {DATA}/filler")).ok();
    await_healthy(m3, 3);
    assert!(served_names(m1, m3).unwrap().contains(&"while-full.example".to_owned()));
    m3.sh(&format!("not ls {DATA}/set-aside/member.*")).ok();
}
