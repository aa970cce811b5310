//! No control-plane node is special.

use anyhow::ensure;
use barque_lab::{Client, Host, Writer, long_scenario, scenario, until};

use super::cluster::Cluster;
use crate::support::*;

pub fn run(cluster: &Cluster) {
    let Cluster { m1, m2, m3, laptop, masters, .. } = *cluster;
    for master in masters {
        await_healthy(master, 3);
    }
    laptop.write("/root/.kube/config", &cluster.kubeconfig);
    start_proxy(laptop);
    scenario("m1 is powered off while a client writes", || one_is_powered_off(cluster, m1));
    long_scenario("m2 is powered off while a client writes", || one_is_powered_off(cluster, m2));
    long_scenario("m3 is powered off while a client writes", || one_is_powered_off(cluster, m3));
    long_scenario("a control-plane node whose etcd ports are closed to the others does not count as a spare", || {
        closed_etcd_ports_are_noticed(cluster)
    });
    long_scenario("all three are powered off and on", || all_are_powered_off(cluster));
    scenario("m1 is wiped, and cannot found a rival", || a_wiped_node_founds_no_rival(cluster));
    long_scenario(
        "with m1 gone for good, the proxy starts from its saved list, and tokens and joins work through m3",
        || the_first_node_is_replaced(cluster),
    );
    long_scenario("m1's address is left nowhere", || the_old_address_is_gone(cluster));
    long_scenario("a live control-plane node leaves without a failed read", || a_live_node_leaves(cluster));
}

fn one_is_powered_off(cluster: &Cluster, master: &Host) {
    let writer = Writer::start(client(cluster));
    master.power_off();
    writer.await_progress();
    assert_eq!(writer.finish().lost, 0);
    boot(master);
    await_healthy(master, 3);
}

fn closed_etcd_ports_are_noticed(&Cluster { m1, m2, .. }: &Cluster) {
    await_status(m2, "healthy, and can lose 1");
    m1.set_packet_filter("input", "iif eth0 tcp dport { 2379, 2380 } drop");
    await_status(m2, "m1: m2, m3 cannot reach it on TCP 2379, 2380");
    assert_eq!(status(m2).unwrap()["canLose"], 0);
    let diagnosis = m2.sh("barque doctor");
    assert!(diagnosis.code == Some(1) && diagnosis.stdout.contains("TCP 2379, 2380"), "{diagnosis:?}");
    m1.remove_packet_filter();
    await_status(m2, "healthy, and can lose 1");
}

fn all_are_powered_off(cluster: &Cluster) {
    let Cluster { m1, m2, m3, laptop, masters, .. } = *cluster;
    let writer = Writer::start(client(cluster));
    for master in masters {
        master.power_off();
    }
    boot(m2);
    assert!(faulty_status(m2).contains("needs 2 of the 3 control-plane nodes"));
    until("its etcd runs", || m2.sh("pgrep -f '^[^ ]*/etcd --name' && barque logs etcd -n 1").result());
    m2.sh("not pgrep -f '^[^ ]*/kube-apiserver --advertise'").ok();
    let blind = laptop.sh("barque doctor");
    assert!(
        blind.code == Some(1) && blind.stdout.contains("no API server answered") && !blind.stdout.contains("passed"),
        "{blind:?}"
    );
    [m1, m3].into_iter().for_each(boot);
    assert_eq!(writer.finish().lost, 0);
    await_healthy(m3, 3);
}

fn a_wiped_node_founds_no_rival(&Cluster { m1, ref join_command, .. }: &Cluster) {
    m1.wipe();
    m1.power_on();
    // A lab host boots in an instant, while the peers' last dial to the dead one is still timing out.
    until("the peers dial it", || m1.sh("nstat -as TcpOutRsts | awk '$2 > 20' | grep Tcp").result());
    m1.sh("barque init").fails(1, &["counts this host as a member", "barque node remove m1"]);
    m1.sh(join_command).fails(1, &["no cluster answers at 10.77.0.1:6443"]);
    m1.sh(&format!("[ ! -e {DATA} ]")).ok();
    m1.power_off();
}

fn the_first_node_is_replaced(cluster: &Cluster) {
    let Cluster { m2, m3, m4, laptop, ref kubeconfig, .. } = *cluster;
    kill(laptop, "barque proxy");
    start_proxy(laptop);
    let writer = Writer::start(client(cluster));
    let command = until("cluster-info names a live control-plane node", || {
        let command = m3.sh("barque token create --control-plane").result()?;
        ensure!(!command.contains("10.77.0.1:"));
        Ok(command.replace("10.77.0.2:", "10.77.0.3:") + " --no-kubelet")
    });
    m4.sh(&command).fails(1, &["waiting for m1", "barque node remove"]);
    m3.sh("barque node remove m2 --yes").fails(1, &["no quorum", "m1"]);
    m3.sh("barque node remove m1 --yes").ok();
    join(m4, &command);
    await_healthy(m4, 3);
    writer.finish().assert_nothing_failed();
    assert_eq!(members(m4).unwrap(), (3, 0));
    assert_eq!(cross_check(laptop, kubeconfig, &[m2, m3, m4]), (9, 9));
}

fn the_old_address_is_gone(&Cluster { m2, m3, m4, laptop, .. }: &Cluster) {
    let everywhere = format!(
        "barque kubectl get clusters.barque.dev,endpointslices -o yaml; \
         barque kubectl -n kube-public get configmap cluster-info -o yaml; cat {DATA}/state.json {DATA}/config/*"
    );
    until("no trace is left", || {
        let texts = [
            m2.sh(&everywhere).result()?,
            etcdctl(m4, "member list")?,
            served_names(laptop, m3)?.join(" "),
            laptop.sh(&format!("cat {DATA}/proxy/*")).result()?,
        ];
        ensure!(texts.iter().all(|text| text.contains("10.77.0.4") && !text.contains("10.77.0.1")), "{texts:?}");
        Ok(())
    });
}

fn a_live_node_leaves(cluster: &Cluster) {
    let Cluster { m2, m4, .. } = *cluster;
    let writer = Writer::start(client(cluster));
    m4.sh("barque backup create; barque reset --yes | tail -n 1 | grep 'is clean'").ok();
    let tally = writer.finish();
    assert!(tally.lost == 0 && tally.failed_reads.is_empty(), "{tally:?}");
    m4.sh(&format!("[ ! -e {DATA} ] && not pgrep 'etcd|kube|barque'")).ok();
    assert_eq!(members(m2).unwrap(), (2, 0));
}

fn start_proxy(laptop: &Host) {
    laptop.sh("setsid -f barque proxy --listen 127.0.0.1:7443 &>>/tmp/proxy.log").ok();
    until("the proxy listens", || laptop.sh("ss -Hltn sport = :7443 | grep LISTEN").result());
}

/// A client that goes through the laptop's proxy.
fn client(cluster: &Cluster) -> Client {
    Client::new(cluster.laptop, &cluster.kubeconfig, "127.0.0.1:7443")
}
