//! From one file to a cluster, over real sshd, on hosts with systemd and no network.

mod commands;
mod founding;
mod manifests;
mod systemd;

use anyhow::ensure;
use barque_lab::kubeadm::LAB_KUBELET;
use barque_lab::{Host, Init, Lab, long_scenario, run_parts, scenario, sshd, step, until};
use serde_json::{Value, json};

use crate::support::*;

/// If anything runs this text as a shell command, it creates a file that the test looks for.
const ODD: &str = r#"it's "$(touch /tmp/injected)" `touch /tmp/injected`; a b"#;
const DIRECTORY: &str = "/root/my $(touch injected) site's";
const MASTERS: [&str; 3] = [
    "{name: m1, address: 10.77.0.1, publicAddress: 10.77.1.101}",
    "{address: 10.77.0.2, publicAddress: 10.77.1.102}",
    "{address: 10.77.0.3, publicAddress: 10.77.1.103}",
];
const WORKERS: [&str; 2] = ["10.77.0.11", "behind-a-jump"];

const NAT: &str = "
sysctl -q net.ipv4.ip_forward=1
nft 'add table ip nat; add chain ip nat in { type nat hook prerouting priority -100; }; \
  add chain ip nat out { type nat hook postrouting priority 100; }; add rule ip nat out masquerade'
for n in 1 2 3; do ip address add 10.77.1.10$n/24 dev eth0; \
  nft add rule ip nat in ip daddr 10.77.1.10$n dnat to 10.77.0.$n; done
";
const REGISTRY: &str = r#"
cd /srv; new='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
openssl req -x509 $new -subj /CN=corp -keyout ca.key -out ca.crt
openssl req -x509 $new -subj /CN=registry -CA ca.crt -CAkey ca.key -keyout key -out crt \
  -addext subjectAltName=IP:10.77.1.100 -addext basicConstraints=CA:false
perl -e 'print "puller:", crypt(<STDIN>, q($2y$05$abcdefghijklmnopqrstuu)), "\n"' <password >users
echo '{version: 0.1, storage: {filesystem: {rootdirectory: /srv/blobs}},
  http: {addr: ":5000", tls: {certificate: /srv/crt, key: /srv/key}},
  auth: {htpasswd: {realm: lab, path: /srv/users}}}' >registry.yaml
setsid -f docker-registry serve registry.yaml &>registry.log
printf 'Port 3128\nLogFile "/srv/proxy.log"\n' >proxy.conf; tinyproxy -c proxy.conf
"#;

struct Site<'a> {
    laptop: &'a Host<'a>,
    gateway: &'a Host<'a>,
    nodes: [&'a Host<'a>; 5],
}

impl Site<'_> {
    /// Writes the file, and returns the command that applies it.
    fn file(&self, masters: usize, workers: usize, more: &str) -> String {
        let text = format!(
            "apiVersion: barque.dev/v1\nkind: Cluster\nmetadata: {{name: prod}}\n\
             spec:\n  ssh: {{user: ops}}\n  masters: [{}]\n  workers: [{}]\n  kubelet: {{{LAB_KUBELET}}}\n  \
             manifests: [./addons, ./overlay]\n  controllerManager: {{extraArgs: {{cluster-name: {}}}}}\n  {more}\n",
            MASTERS[..masters].join(", "),
            WORKERS[..workers].join(", "),
            json!(ODD)
        );
        self.laptop.write(&format!("{DIRECTORY}/cluster.yaml"), text);
        "barque apply -f /root/my*/cluster.yaml --bundle /root/site.bundle --yes --timeout 100s -o json".into()
    }

    fn masters(&self) -> [&Host<'_>; 3] {
        [self.nodes[0], self.nodes[1], self.nodes[2]]
    }

    fn await_nodes(&self, names: &str) {
        await_output(self.laptop, "barque kubectl get nodes | awk '$2 == \"Ready\" {print $1}' | xargs", names);
    }
}

#[test]
fn one_file_makes_and_changes_a_cluster() {
    let lab = Lab::start();
    let nodes = [("m1", 1), ("m2", 2), ("m3", 3), ("w1", 11), ("w2", 12)]
        .map(|(name, number)| lab.host_with(name, number, Init::Systemd));
    let laptop = &lab.distant_host("laptop", 9);
    let gateway = &lab.distant_host("gateway", 100);
    gateway.sh(NAT).ok();
    sshd::admit(laptop, &nodes.each_ref());
    laptop.write("/root/.ssh/config", "Host behind-a-jump\n  HostName 10.77.0.12\n  ProxyJump ops@10.77.0.11\n");
    let map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "kept", "namespace": "addon"},
        "data": {"odd": ODD},
    });
    laptop.write(
        &format!("{DIRECTORY}/addons/all.yaml"),
        format!("{map}\n---\napiVersion: v1\nkind: Namespace\nmetadata: {{name: addon}}\n"),
    );
    laptop.write(
        &format!("{DIRECTORY}/overlay/kustomization.yaml"),
        "configMapGenerator: [{name: built, literals: [a=b], options: {disableNameSuffixHash: true}}]",
    );
    step("bundle create", || laptop.sh("barque bundle create /root/site.bundle").ok());
    run_parts(
        &Site { laptop, gateway, nodes: nodes.each_ref() },
        &[],
        &[
            ("checks", every_host_is_checked_first),
            ("build", the_cluster_is_built),
            ("commands", commands::work_from_the_laptop),
            ("manifests", manifests::objects_that_are_taken_out_are_deleted),
            ("systemd", |site| systemd::the_unit_keeps_the_cluster_up(site.masters())),
            ("nat", |site| {
                long_scenario("clients reach every server through NAT", || outsiders_come_through_nat(site))
            }),
            ("replace", commands::a_dead_control_plane_node_is_replaced),
            ("prune", hosts_are_pruned),
            ("registry", a_private_registry_is_used),
            ("regrow", hosts_come_back),
            ("reset", |site| systemd::reset_removes_the_unit(site.masters())),
        ],
    );
}

fn every_host_is_checked_first(site @ &Site { laptop, nodes, .. }: &Site) {
    let apply = site.file(3, 2, "");
    laptop
        .sh(&apply)
        .fails(2, &["not every listed control-plane node can be logged in to", "10.77.1.101: its host key is unknown"]);
    for address in ["10.77.1.101", "10.77.1.102", "10.77.1.103", "10.77.0.11", "10.77.0.12"] {
        sshd::trust(laptop, address);
    }
    nodes[3].sh("mkdir -p /var/lib/kubelet/pods").ok();
    laptop.sh(&apply).fails(1, &["none was changed", "10.77.0.11: this host is not ready", "/var/lib/kubelet/pods"]);
    nodes[3].sh("rm -r /var/lib/kubelet").ok();
    laptop.sh("barque apply -f /root/my*/cluster.yaml --dry-run").fails(1, &["cannot get", "Pass --bundle"]);
    for node in nodes {
        node.sh(&format!("[ ! -e {DATA} ]; [ ! -e /usr/local/bin/barque ]; [ ! -e /usr/local/bin/.barque.new ]")).ok();
    }
}

fn the_cluster_is_built(site @ &Site { laptop, nodes: nodes @ [m1, .., w2], .. }: &Site) {
    let apply = site.file(3, 2, "");
    scenario("apply is killed in the middle of init", || {
        let first = laptop.start(&format!("echo $$ >/tmp/apply; exec {apply}"));
        until("m1 has its records", || m1.sh(&format!("[ -e {DATA}/node.json ]")).result());
        laptop.sh("pkill -KILL -P $(cat /tmp/apply) || true; kill -KILL $(cat /tmp/apply) || true").ok();
        assert_ne!(first.wait().code, Some(0));
    });
    scenario("a rerun resumes, and an unreachable worker does not stop the rest", || {
        w2.sh("systemctl stop sshd").ok();
        let running = laptop.start(&apply);
        // A join lasts for seconds, and nothing secret may show in any command line meanwhile.
        until("the joins have run", || {
            let lines: String = nodes.iter().chain([&laptop]).map(|host| host.sh("ps -eo args").ok()).collect();
            assert!(!lines.contains("--token") && !lines.contains("certificate-key"), "{lines}");
            nodes[..4].iter().try_for_each(|node| node.sh(&format!("[ -e {DATA}/node.json ]")).result().map(drop))
        });
        running.wait().fails(1, &["behind-a-jump: "]);
        site.await_nodes("m1 m2 m3 w1");
        founding::assert_founded_together(&site.masters(), true);
        assert_eq!(kubectl(laptop, "get nodes -o json | jq '[.items[].spec.podCIDR] | unique | length'"), "4");
        w2.sh("systemctl start sshd").ok();
        assert_eq!(laptop.sh(&apply).json()["changed"], true);
    });
    scenario("a rerun changes nothing", || assert_eq!(laptop.sh(&apply).json()["changed"], false));
    scenario("`up` keeps out of this directory, and another cluster's prune resets no host of this one", || {
        laptop.sh("barque up").fails(2, &["the cluster prod, which `apply` built"]);
        w2.sh("barque reset --yes --only-if-named w2 --only-if-pinned sha256:00").fails(1, &["is another one"]);
    });
    scenario("status, doctor and verify work from the laptop", || {
        await_healthy(laptop, 3);
        laptop.sh("barque doctor; barque verify").ok();
        assert_eq!(laptop.sh("barque token list -o json").json()["tokens"], json!([]));
    });
    scenario("odd text stays text, and manifests are kept", || {
        assert!(m1.sh("pgrep -af kube-controller-manager").ok().contains(&format!("--cluster-name={ODD}")));
        assert_eq!(kubectl(laptop, "-n addon get configmap kept -o jsonpath={.data.odd}"), ODD);
        for host in nodes.iter().chain([&laptop]) {
            host.sh("for folder in /tmp / /root /home/ops; do [ ! -e $folder/injected ]; done").ok();
        }
        assert_eq!(kubectl(laptop, "get configmap built -o jsonpath={.data.a}"), "b");
        kubectl(laptop, "-n addon delete configmap kept");
    });
}

fn outsiders_come_through_nat(&Site { laptop, nodes, .. }: &Site) {
    laptop.sh("ip route add blackhole 10.77.0.0/29").ok();
    let successes = |flags: &str| {
        laptop
            .sh(&format!("for _ in $(seq 30); do kubectl {flags} get --raw /api >/dev/null && echo ok; done | wc -l"))
            .ok()
    };
    for (number, master) in (1..).zip(&nodes[..3]) {
        let printed = master.sh("barque kubeconfig --public").ok();
        assert!(printed.contains(&format!("https://10.77.1.10{number}:6443")) && !printed.contains("tls-server-name"));
        laptop.write("/tmp/public", printed);
        assert_eq!(successes("--kubeconfig /tmp/public"), "30");
    }
    assert_eq!(laptop.sh("barque doctor -o json").json()["serversSeen"], 3);
    laptop
        .sh("barque kubeconfig >/tmp/own; barque proxy --print-haproxy --listen 127.0.0.1:8443 >/tmp/haproxy.cfg; \
             haproxy -D -n 200 -f /tmp/haproxy.cfg; setsid -f barque proxy &>/tmp/proxy.log")
        .ok();
    until("the proxy uses every public address", || {
        laptop.sh("grep -c '10.77.1.10.:6443 is ready' /tmp/proxy.log | grep -x 3").result()
    });
    for port in [7443, 8443] {
        assert_eq!(successes(&format!("--kubeconfig /tmp/own --server https://127.0.0.1:{port}")), "30");
    }
    laptop.sh("ip route delete blackhole 10.77.0.0/29").ok();
}

fn a_private_registry_is_used(site @ &Site { laptop, gateway, nodes: [m1, _, _, w1, _] }: &Site) {
    const IMAGE: &str = "10.77.1.100:5000/team/tool:1";
    gateway.write("/srv/password", ODD);
    gateway.sh(REGISTRY).ok();
    m1.write("/tmp/password", ODD);
    let ctr = "ctr --address /run/barque/containerd.sock -n k8s.io images";
    m1.sh(&format!("{ctr} tag docker.io/library/busybox:1.37 {IMAGE}")).ok();
    until("the image is pushed", || {
        m1.sh(&format!("{ctr} push --skip-verify --user \"puller:$(cat /tmp/password)\" {IMAGE}")).result()
    });
    let run = |name: &str| {
        kubectl(
            laptop,
            &format!(
                "run {name} --image {IMAGE} --restart Never --overrides '{{\"spec\": {{\"nodeName\": \"w1\"}}}}' \
                 -- busybox echo pulled"
            ),
        )
    };
    run("refused");
    until("the pull fails", || laptop.sh("barque kubectl get pod refused -o yaml | grep 'unknown authority'").result());

    laptop.write(&format!("{DIRECTORY}/ca.pem"), gateway.read("/srv/ca.crt"));
    laptop.write(&format!("{DIRECTORY}/pass word"), format!("{ODD}\n"));
    let settings = "registries: {'10.77.1.100:5000': {ca: ca.pem, username: puller, \
                    passwordFile: pass word}}\n  proxy: {url: 'http://10.77.1.100:3128'}";
    laptop.sh(&site.file(1, 1, settings)).ok();
    run("admitted");
    until("the pod has run", || laptop.sh("barque kubectl logs admitted | grep pulled").result());
    assert!(gateway.read("/srv/proxy.log").contains("CONNECT 10.77.1.100:5000"));
    w1.sh(
        "tr '\\0' '\\n' </proc/$(pgrep -x containerd)/environ | grep '^NO_PROXY=.*10.244.0.0/16,10.96.0.0/12,10.77.0.'",
    )
    .ok();
    kubectl(laptop, "delete pods refused admitted --wait=false");

    scenario("bundle create pulls from it too", || {
        laptop
            .sh(&format!(
                "barque bundle create /tmp/more.bundle --config /root/my*/cluster.yaml --image {IMAGE}; cd /tmp; \
                 tar --zstd -xf more.bundle --wildcards 'images/10.77*'; rm more.bundle"
            ))
            .ok();
        let archive = std::fs::read(laptop.path("/tmp/images/10.77.1.100_5000_team_tool_1.tar")).unwrap();
        m1.write("/tmp/pulled.tar", archive);
        m1.sh(&format!("{ctr} rm {IMAGE}; {ctr} import /tmp/pulled.tar; {ctr} check | grep '{IMAGE} .* complete'"))
            .ok();
    });
}

fn hosts_are_pruned(site @ &Site { laptop, nodes: [_, m2, m3, _, w2], .. }: &Site) {
    scenario("hosts that are left out stay, until --prune", || {
        let smaller = site.file(1, 1, "");
        assert_eq!(laptop.sh(&smaller).json()["unlisted"], json!(["m2", "m3", "w2"]));
        assert_eq!(laptop.sh(&format!("{smaller} --prune")).json()["pruned"], json!(["m2", "m3", "w2"]));
        for host in [m2, m3, w2] {
            host.sh(&format!("[ ! -e {DATA}/node.json ]; not pgrep 'etcd|kube'")).ok();
        }
        site.await_nodes("m1 w1");
    });
    scenario("a file that lists only new control-plane nodes founds no rival", || {
        laptop.write(
            "/root/moved.yaml",
            "apiVersion: barque.dev/v1\nkind: Cluster\nmetadata: {name: prod}\n\
             spec: {ssh: {user: ops}, masters: [10.77.0.12]}",
        );
        laptop
            .sh("barque apply -f /root/moved.yaml --prune")
            .fails(2, &["the cluster prod still answers", "found a rival"]);
    });
}

fn hosts_come_back(site @ &Site { laptop, nodes: [_, m2, _, w1, _], .. }: &Site) {
    let kept = laptop.sh("barque config show -o json | jq -c '.spec | {registries, proxy} | del(..|nulls)'").json();
    let kept: String =
        kept.as_object().unwrap().iter().map(|(key, value): (_, &Value)| format!("{key}: {value}\n  ")).collect();
    long_scenario("one control-plane node grows to three, with anonymous requests turned off", || {
        let config = "apiVersion: apiserver.config.k8s.io/v1beta1\nkind: AuthenticationConfiguration\n\
                      anonymous: {enabled: false}";
        laptop.write(&format!("{DIRECTORY}/authentication.yaml"), config);
        let closed =
            "files: {login: authentication.yaml}\n  apiServer: {extraArgs: {authentication-config: {file: login}}}";
        let apply = site.file(3, 1, &format!("{kept}{closed}"));
        laptop.sh(&apply.replace("--yes", "")).fails(2, &["On 10.77.1.102: ", "restart the API servers", "--yes"]);
        laptop.sh(&apply).ok();
        await_healthy(laptop, 3);
        laptop
            .sh("barque kubeconfig >/tmp/own; barque proxy --print-haproxy --listen 127.0.0.1:8444 >/tmp/closed.cfg")
            .ok();
        // With this option, HAProxy logs each server's first health check.
        laptop
            .sh("printf '  option log-health-checks\\n\
                 ' >>/tmp/closed.cfg; setsid -f haproxy -db -n 200 -f /tmp/closed.cfg &>/tmp/closed.log")
            .ok();
        await_output(laptop, "grep -c 'Health check for server .* succeeded' /tmp/closed.log", "3");
        laptop.sh("kubectl --kubeconfig /tmp/own --server https://127.0.0.1:8444 get --raw /api").ok();
    });
    long_scenario("rebooted hosts return by themselves", || {
        for host in [m2, w1] {
            host.power_off();
            host.power_on();
            until("it is healthy", || {
                ensure!(status(host)?["healthy"] == true);
                Ok(())
            });
        }
        site.await_nodes("m1 m2 m3 w1");
    });
    kubectl(laptop, "-n addon get configmap kept");
}
