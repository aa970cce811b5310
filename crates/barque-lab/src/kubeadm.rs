//! Hosts set up as kubeadm's own instructions have it, and real kubeadm clusters on them.

use anyhow::ensure;

use crate::balancers::haproxy;
use crate::host::Host;
use crate::scenario::step;
use crate::wait::until;

pub const TOKEN: &str = "abcdef.0123456789abcdef";
pub const VERSION: &str = "1.34.3";
/// The lab's kernel publishes no build configuration for kubeadm to check.
pub const CHECKS: &str = "--ignore-preflight-errors SystemVerification";
/// The machine's disk may look nearly full, which is no reason to evict pods or delete images.
pub const LAB_KUBELET: &str =
    r#"evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}, imageGCHighThresholdPercent: 100"#;

const KUBELET: &str = "/usr/local/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
                       --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml \
                       $KUBELET_KUBEADM_ARGS";

fn unit(host: &Host<'_>, name: &str, command: &str) {
    let service = format!(
        "[Unit]
StartLimitIntervalSec=0
[Service]
Environment=PATH={}
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart={command}
Restart=always
RestartSec=0.2
KillMode=process
Delegate=yes
StandardOutput=append:/var/log/{name}.log
[Install]
WantedBy=multi-user.target
",
        crate::host::PATH
    );
    host.write(&format!("/etc/systemd/system/{name}.service"), service);
    host.sh(&format!("systemctl enable {name}")).ok();
}

/// Gives the host a containerd of its own, under systemd.
pub(crate) fn configure_runtime(host: &Host<'_>, uses_systemd_cgroups: bool) {
    let config = format!(
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'registry.k8s.io/pause:3.10.1'\n\
         restrict_oom_score_adj = true\n\
         containerd.runtimes.runc = {{runtime_type = 'io.containerd.runc.v2', \
         options = {{SystemdCgroup = {uses_systemd_cgroups}}}}}\n"
    );
    host.write("/etc/containerd/config.toml", config);
    unit(host, "containerd", "/opt/kit/bin/containerd");
}

/// Starts the host's own containerd, and gives it the images that every node needs.
pub fn start_runtime(host: &Host<'_>, uses_systemd_cgroups: bool) {
    configure_runtime(host, uses_systemd_cgroups);
    host.sh("systemctl start containerd").ok();
    until("containerd answers", || host.sh("ctr version").result());
    import(host, "/opt/kit/images/pause.tar");
}

pub fn import(host: &Host<'_>, archives: &str) {
    host.sh(&format!("for archive in {archives}; do zcat -f $archive | ctr -n k8s.io images import -; done")).ok();
}

/// Installs a network for this host's pods alone, as a stand-in for the one that a cluster's operator installs.
pub fn install_network(host: &Host<'_>) {
    let subnet = format!("10.245.{}.0/24", host.address.rsplit('.').next().unwrap());
    let plugin = serde_json::json!({
        "type": "bridge",
        "isDefaultGateway": true,
        "ipMasq": true,
        "ipam": {"type": "host-local", "subnet": subnet},
    });
    host.write(
        "/etc/cni/net.d/50-lab.conflist",
        serde_json::json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [plugin]}).to_string(),
    );
}

/// Prepares the host for `kubeadm init` or `kubeadm join`. The host's init must be systemd.
pub fn prepare(host: &Host<'_>) {
    host.sh("mkdir -p /usr/lib/cni; ln -sf /opt/kit/bin/cni/* /usr/lib/cni/; sysctl -q net.ipv4.ip_forward=1").ok();
    install_network(host);
    start_runtime(host, true);
    // kubeadm 1.33 asks for this tag.
    host.sh("ctr -n k8s.io images tag --force registry.k8s.io/pause:3.10{.1,}").ok();
    install_packages(host, VERSION);
    unit(host, "kubelet", KUBELET);
}

/// Does what installing kubeadm's packages of this version would, except for restarting the kubelet.
pub fn install_packages(host: &Host<'_>, version: &str) {
    host.sh(&format!("ln -sf /opt/kit/bin/v{version}/kube{{adm,let,ctl}} /usr/local/bin/")).ok();
}

/// Imports the images that kubeadm's add-ons need, and for a control-plane node those of its static pods.
pub fn import_images(host: &Host<'_>, version: &str, is_master: bool) {
    import(
        host,
        &format!(
            "/opt/kit/kubeadm-images/{{pause.tar,v{version}/kube-proxy.tar}} /opt/kit/images/{{coredns.tar,busybox*}}"
        ),
    );
    host.sh("ctr -n k8s.io images tag --force registry.k8s.io/pause:3.10{.1,}").ok();
    if is_master {
        import_static_pods(host, version);
    }
}

fn import_static_pods(host: &Host<'_>, version: &str) {
    import(host, &format!("/opt/kit/kubeadm-images/{{etcd.tar,v{version}/master/*}}"));
}

/// What differs between the clusters that the tests build.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub version: &'a str,
    /// Whether kubeadm installs kube-proxy and CoreDNS.
    pub has_addons: bool,
    /// Further fields of the ClusterConfiguration, in YAML's flow style.
    pub fields: &'a str,
}

pub const STACKED_ETCD: &str = "etcd: {local: {imageTag: 3.5.16-0}}";

/// Secrets are encrypted, and there are no add-ons.
pub const USUAL: Setup<'static> = Setup {
    version: VERSION,
    has_addons: false,
    fields: "etcd: {local: {imageTag: 3.5.16-0}}, \
             apiServer: {extraArgs: [{name: encryption-provider-config, value: /etc/kubernetes/pki/encryption.yaml}]}",
};

/// Builds control-plane nodes behind HAProxy on `balancer`.
pub fn form(masters: &[&Host<'_>], balancer: &Host<'_>, setup: Setup<'_>) {
    let [init, join] = prepare_masters(masters, balancer, setup);
    step("kubeadm init", || masters[0].sh(&init).ok());
    for master in &masters[1..] {
        step("kubeadm join", || master.sh(&join).ok());
    }
    await_masters(masters);
}

/// Returns the command that founds the cluster on the first, and the one that joins another.
pub fn prepare_masters(masters: &[&Host<'_>], balancer: &Host<'_>, setup: Setup<'_>) -> [String; 2] {
    let Setup { version, has_addons, fields } = setup;
    let servers: String = masters
        .iter()
        .map(|master| {
            format!(
                " server {} {}:6443 check check-ssl verify none inter 300 rise 1 fall 2\n",
                master.name, master.address
            )
        })
        .collect();
    // As in kubeadm's guide to high availability, a refused connection goes to another server.
    let options = " option httpchk GET /readyz\n option redispatch\n retries 1\n";
    haproxy(balancer, &format!("listen api\n bind :6443\n balance roundrobin\n{options}{servers}"));
    std::thread::scope(|scope| {
        for master in masters {
            scope.spawn(|| {
                prepare(master);
                install_packages(master, version);
                if has_addons {
                    import_images(master, version, true);
                } else {
                    import_static_pods(master, version);
                }
                master.write(ENCRYPTION, encryption("A"));
            });
        }
    });
    let endpoint = format!("{}:6443", balancer.address);
    let key = "ab".repeat(32);
    let skipped = if has_addons { "" } else { "addon" };
    let config = format!(
        "# Without a comment first, kubeadm takes a document for JSON.
{{apiVersion: kubeadm.k8s.io/v1beta4, kind: InitConfiguration, certificateKey: {key}, \
  bootstrapTokens: [{{token: {TOKEN}}}], skipPhases: [{skipped}]}}
---
#
{{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration, kubernetesVersion: v{version}, \
         controlPlaneEndpoint: '{endpoint}', {fields}}}
---
#
{{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, {LAB_KUBELET}}}
---
#
{{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration, mode: nftables, \
         conntrack: {{maxPerCore: 0}}}}
"
    );
    masters[0].write("/root/kubeadm.yaml", config);
    let flags = format!(
        "--token {TOKEN} --discovery-token-unsafe-skip-ca-verification --control-plane --certificate-key {key}"
    );
    [
        format!("kubeadm init --config /root/kubeadm.yaml --upload-certs {CHECKS}"),
        format!("kubeadm join {endpoint} {flags} {CHECKS}"),
    ]
}

pub fn await_masters(masters: &[&Host<'_>]) {
    until("every control-plane node is Ready and serves", || {
        let kubectl = "kubectl --kubeconfig /etc/kubernetes/admin.conf";
        let ready = masters[0].sh(&format!("{kubectl} get nodes | grep -c ' Ready *control-plane'")).result()?;
        ensure!(ready == masters.len().to_string(), "{ready} are Ready");
        masters.iter().try_for_each(|master| {
            master
                .sh(&format!("{kubectl} --server https://{}:6443 get --raw /readyz", master.address))
                .result()
                .map(drop)
        })
    });
}

/// This file is in a directory that kubeadm's API server mounts anyway.
pub const ENCRYPTION: &str = "/etc/kubernetes/pki/encryption.yaml";

/// An encryption configuration whose one key is this base64 digit, repeated.
pub fn encryption(digit: &str) -> String {
    let provider =
        serde_json::json!({"secretbox": {"keys": [{"name": "key1", "secret": format!("{}A=", digit.repeat(42))}]}});
    serde_json::json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [provider]}],
    })
    .to_string()
}
