//! Joins that race, die or must be refused.

use barque_lab::{Client, Host, Lab, Writer, haproxy, long_scenario, scenario, step, until};

use crate::support::*;

#[test]
#[ignore = "long: scripts/test --long"]
fn four_masters_join_at_once_through_a_balancer_that_cannot_hairpin() {
    let lab = Lab::start();
    let hosts = [1, 2, 3, 4, 5].map(|number| lab.host(&format!("m{number}"), number));
    let masters = hosts.each_ref();
    let balancer = &lab.host("balancer", 100);
    // The balancer passes a control-plane node's connections only to the other nodes.
    let server = |master: &&Host| {
        format!(
            " server {} {} check check-ssl verify none inter 3s downinter 500 rise 1 fall 3\n",
            master.name,
            api_of(master)
        )
    };
    let backend = |name: &str| {
        format!(
            "backend {name}\n option httpchk GET /readyz\n timeout check 5s\n{}",
            masters.iter().filter(|master| master.name != name).map(server).collect::<String>()
        )
    };
    let rules: String = masters
        .iter()
        .map(|master| format!(" use_backend {} if {{ src {} }}\n", master.name, master.address))
        .collect();
    let backends: String = masters.iter().map(|master| backend(&master.name)).collect();
    haproxy(balancer, &format!("frontend api\n bind :6443\n{rules} default_backend all\n{backends}{}", backend("all")));

    let command = init(masters[0], "--control-plane-endpoint 10.77.0.100");
    assert!(command.starts_with("barque join 10.77.0.100:6443 "));
    scenario("four joins at once", || {
        let joins: Vec<_> = masters[1..].iter().map(|host| host.start(&command)).collect();
        for join in joins {
            join.wait().ok();
        }
    });
    await_healthy(masters[0], 5);
    assert_eq!(members(masters[4]).unwrap(), (5, 0));
    assert_eq!(cross_check(balancer, &masters[0].sh("barque kubeconfig").ok(), &masters), (25, 25));

    scenario("init on the wiped first node is refused while the endpoint answers", || {
        masters[0].wipe();
        masters[0].power_on();
        masters[0]
            .sh("barque init --control-plane-endpoint 10.77.0.100")
            .fails(1, &["already answers at 10.77.0.100:6443"]);
        masters[0].sh(&command).fails(1, &["already has a control-plane node named m1"]);
    });
}

/// Wraps etcd in a script that runs `action` until /opt/fixed exists. Returns the flag that names it.
fn wrap_etcd(host: &Host, action: &str) -> &'static str {
    host.sh("mkdir -p /opt/programs; ln -sf /opt/kit/bin/kube* /opt/programs/").ok();
    host.write(
        "/opt/programs/etcd",
        format!(
            "#!/bin/sh\n[ \"$1\" = --version ] || [ -e /opt/fixed ] || {{ {action}; }}\n\
             exec /opt/kit/bin/etcd \"$@\"\n"
        ),
    );
    host.sh("chmod +x /opt/programs/etcd").ok();
    "--bin-dir /opt/programs"
}

/// The three records with which etcd creates its log. Each has its length before it, and is padded to eight bytes.
fn opening_records(log: &[u8]) -> &[u8] {
    &log[..(0..3).fold(0, |start, _| start + 8 + usize::from(log[start]).next_multiple_of(8))]
}

#[test]
fn bad_joins_change_nothing_and_dead_ones_expire() {
    let lab = Lab::start();
    let [m1, m2, m3, m4] = &[1, 2, 3, 4].map(|number| lab.host(&format!("m{number}"), number));

    scenario("init checks the host before it changes anything", || {
        haproxy(m4, "listen squatter\n bind :2379\n server none 127.0.0.1:1");
        m4.sh(&format!(
            "mkdir -p {DATA}/etcd/member; barque init --apiserver-advertise-address 10.77.0.44 \
             --service-cidr 10.77.0.0/16"
        ))
        .fails(
            1,
            &[
                "port 2379",
                "10.77.0.44 is not an address of this host",
                "etcd/member",
                "service range 10.77.0.0/16 contains the node's address",
            ],
        );
        m4.sh("mkdir /mnt/small; mount -t tmpfs -o size=50m tmpfs /mnt/small; \
               faketime 1970-01-02 barque init --data-dir /mnt/small")
            .fails(1, &["50 MiB free", "clock says 1970"]);
        m4.sh("unshare --uts sh -c 'busybox hostname Web_1; barque init'").fails(2, &["Web_1", "--node-name"]);
        m4.wipe();
        m4.power_on();
        assert!(m1.sh("barque init --dry-run").ok().contains("start the agent"));
        m1.sh(&format!("[ ! -e {DATA} ]")).ok();
    });

    let command = step("init dies before etcd has written its first member, and a rerun finishes it", || {
        // The agent is frozen, so it never learns that etcd got past the point to which its log is truncated below.
        let first = m1.start(&format!("exec barque init --no-kubelet {}", wrap_etcd(m1, "kill -STOP $PPID")));
        let log = format!("{DATA}/etcd/member/wal/0000000000000000-0000000000000000.wal");
        until("etcd has made its log", || m1.sh(&format!("[ -e {log} ]")).result());
        m1.power_off();
        assert_ne!(first.wait().code, Some(0));
        m1.power_on();
        m1.write(&log, opening_records(&std::fs::read(m1.path(&log)).unwrap()));
        m1.sh(&format!("truncate --size 64000000 {log}; rm {DATA}/etcd/member/snap/db")).ok();
        let ca = m1.read(&format!("{DATA}/pki/ca.crt"));
        m1.sh("barque init --node-name other").fails(2, &["already a control-plane node"]);
        let command = init(m1, "");
        await_status(m1, "etcd's first start was cut off");
        m1.sh("barque init --service-cidr 10.100.0.0/16").fails(2, &["already a control-plane node"]);
        assert_eq!(m1.read(&format!("{DATA}/pki/ca.crt")), ca);
        command
    });
    let writer = Writer::start(Client::new(m1, &m1.sh("barque kubeconfig").ok(), "127.0.0.1:6445"));

    scenario("each wrong credential has its own message", || {
        let expired = m1.sh("barque token create --control-plane --ttl 1s").ok();
        let for_workers = m1.sh("barque token create").ok();
        let deleted = m1.sh("barque token create --control-plane -o json").json();
        m1.sh(&format!("barque token delete {}", deleted["token"].as_str().unwrap())).ok();
        let attempts = [
            (with(&command, "--token", |token| format!("{}0123456789abcdef", &token[..7])), "with another secret"),
            (with(&command, "--token", |_| "nosuch.0123456789abcdef".into()), "knows no token with the id nosuch"),
            (with(&command, "--token", |_| for_workers.clone()), "does not admit control-plane nodes"),
            (
                with(&command, "--discovery-token-ca-cert-hash", |_| format!("sha256:{}", "0".repeat(64))),
                "not the one given",
            ),
            (with(&command, "--certificate-key", |_| "1".repeat(64)), "--certificate-key is not the key"),
            (format!("faketime -f -2h {command}"), "s behind the cluster's"),
            (format!("{command} --node-name M1"), "already has a control-plane node named m1"),
            (deleted["joinCommand"].as_str().unwrap().into(), "expired"),
            (format!("sleep 2; {expired}"), "expired"),
        ];
        for (attempt, message) in attempts.map(|(attempt, message)| (m2.start(&attempt), message)) {
            attempt.wait().fails(1, &[message]);
        }
        assert!(m2.sh(&format!("{command} --dry-run")).ok().contains("Nothing was changed"));
        m2.sh(&format!("[ ! -e {DATA} ]")).ok();
    });

    long_scenario("a joiner that the others cannot reach is told so", || {
        m2.sh(&format!("ip address add 10.78.0.2/24 dev eth0; {command} --apiserver-advertise-address 10.78.0.2"))
            .fails(1, &["cannot reach this host at 10.78.0.2", "m1: port 6443"]);
        m2.set_packet_filter("input", "tcp dport 2380 drop");
        m2.sh(&command).fails(1, &["m1: port 2380: no answer"]);
        m2.remove_packet_filter();
        m2.sh(&format!("[ ! -e {DATA} ]")).ok();
        assert_eq!(members(m1).unwrap(), (1, 0));
    });

    let stall_etcd = |host: &Host, action: &str| format!("{command} {}", wrap_etcd(host, action));
    scenario("a joiner whose etcd keeps failing withdraws, and a rerun succeeds", || {
        let command = stall_etcd(m2, "echo 'Error: the disk is on fire'; exit 1");
        m2.sh(&command).fails(1, &["withdrew", "the disk is on fire"]);
        await_members(m1, (1, 0));
        m2.write("/opt/fixed", "");
        join(m2, &command);
    });

    long_scenario("a join dies just after its member was added; another join, and a rerun, succeed", || {
        let stalled = stall_etcd(m3, "exec sleep 600");
        let dying = m3.start(&stalled);
        await_members(m1, (2, 1));
        m3.power_off();
        assert_ne!(dying.wait().code, Some(0));
        join(m4, &command);
        assert_eq!(members(m1).unwrap(), (3, 0));
        assert!(!served_names(m1, m4).unwrap().contains(&m3.address));
        m3.power_on();
        m3.write("/opt/fixed", "");
        join(m3, &stalled);
        await_healthy(m3, 4);
        assert_eq!(members(m3).unwrap(), (4, 0));
        assert!(m3.sh(&stalled).ok().contains("one of 4 control-plane nodes"));
    });
    writer.finish().assert_nothing_failed();
}
