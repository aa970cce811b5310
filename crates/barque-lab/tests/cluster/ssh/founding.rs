//! What can go wrong while `apply` starts three control-plane nodes together.

use barque_lab::kubeadm::LAB_KUBELET;
use barque_lab::{Host, Init, Lab, scenario, sshd};

use crate::support::*;

/// A node that joined was a learner first, and etcd logs its promotion.
pub fn assert_founded_together(masters: &[&Host], expected: bool) {
    let has_promoted = masters.iter().any(|master| master.read(&format!("{DATA}/logs/etcd.log")).contains("promote"));
    assert_eq!(!has_promoted, expected);
}

#[test]
#[ignore = "long: scripts/test --long"]
fn a_founding_that_fails_is_finished_by_a_rerun() {
    let lab = Lab::start();
    let hosts = [1, 2, 3].map(|number| lab.host_with(&format!("m{number}"), number, Init::Systemd));
    let masters @ [m1, m2, m3] = hosts.each_ref();
    let laptop = &lab.host("laptop", 9);
    sshd::admit(laptop, &masters);
    for master in masters {
        sshd::trust(laptop, &master.address);
    }
    laptop.sh("barque bundle create /root/site.bundle").ok();
    let apply = |more: &str| {
        let hosts = "ssh: {user: ops}, masters: [10.77.0.1, 10.77.0.2, 10.77.0.3]";
        let spec = format!("{{{hosts}, kubelet: {{{LAB_KUBELET}}}, {more}}}");
        laptop.write("/root/cluster.yaml", format!("apiVersion: barque.dev/v1\nkind: Cluster\nspec: {spec}\n"));
        let outcome = laptop.sh("barque apply -f /root/cluster.yaml --bundle /root/site.bundle");
        eprintln!("{}{}", outcome.stderr, outcome.stdout);
        outcome
    };

    scenario("a flag that stops the API servers is corrected in the file, while one founder is away", || {
        apply("apiServer: {extraArgs: {no-such-flag: x}}").fails(1, &["unknown flag: --no-such-flag"]);
        m3.sh("systemctl stop barque sshd").ok();
        // m3 misses this correction, and makes another one that reaches nobody.
        m3.write("/root/late.yaml", "apiVersion: barque.dev/v1\nkind: Cluster\nspec: {kubelet: {maxPods: 7}}\n");
        m3.sh("barque init --config /root/late.yaml --co-founders '[]'").ok();
        apply("").fails(1, &["10.77.0.3: "]);
        kubectl(m2, "create namespace kept");
        m3.sh("systemctl start sshd; barque init --no-tokens").ok();
        await_healthy(m1, 3);
        apply("").ok();
        m3.sh("barque kubectl get namespace kept; barque config show | not grep maxPods").ok();
        assert_founded_together(&masters, true);
        assert_eq!(cross_check(laptop, &m1.sh("barque kubeconfig").ok(), &masters), (9, 9));
        for master in masters {
            master.sh(&format!("[ ! -e {DATA}/run/founder.json ]")).ok();
        }
    });
    for master in masters {
        master.sh("barque reset --yes --end-cluster").ok();
    }
    scenario("a host that the others cannot reach does not become a member of etcd", || {
        // This rule is in a chain that the check of the host's firewall does not read, like a firewall in the network.
        m3.sh("nft 'table netdev lab { chain in { type filter hook ingress device eth0 priority 0; \
               tcp dport 2380 drop; }; }'")
            .ok();
        apply("").fails(1, &["join one by one", "10.77.0.3: ", "cannot reach this host", "port 2380"]);
        await_members(m1, (2, 0));
        m3.sh("nft delete table netdev lab").ok();
        apply("").ok();
        await_healthy(laptop, 3);
        assert_founded_together(&masters, false);
    });
}
