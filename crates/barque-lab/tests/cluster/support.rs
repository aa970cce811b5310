//! Steps and queries that several tests share.

use anyhow::{Context, Result, ensure};
use barque_lab::kubeadm::LAB_KUBELET;
use barque_lab::{Client, Host, step, until};
use serde_json::{Value, json};

pub const DATA: &str = "/var/lib/barque";
pub const OLD_BINARY: &str = "/root/released/barque";
pub const IMAGE: &str = "docker.io/library/busybox:1.37";
pub const STRAY_KEY: &str = "openssl genpkey -quiet -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out sa.key && \
                             openssl pkey -in sa.key -pubout -out sa.pub";

/// Runs `init`, and returns the join commands for a worker and for a control-plane node.
pub fn init_node(host: &Host, flags: &str) -> [String; 2] {
    let printed = step(&format!("init on {}", host.name), || host.sh(&format!("barque init {flags}")).ok());
    let mut commands: Vec<String> =
        printed.lines().map(str::trim).filter(|line| line.starts_with("barque join")).map(str::to_owned).collect();
    if !flags.contains("--certificate-key") && !flags.contains("--upload-certs") {
        // Whoever reads the log of a plain init must not gain control of the cluster.
        assert!(!printed.contains("--certificate-key"), "{printed}");
        commands
            .push(host.sh(printed.lines().find(|line| line.ends_with("token create --control-plane")).unwrap()).ok());
    }
    commands.try_into().unwrap()
}

/// Founds a control plane that runs no pods, and returns the command that adds another such control-plane node.
pub fn init(host: &Host, flags: &str) -> String {
    let [_, for_masters] = init_node(host, &format!("--no-kubelet {flags}"));
    format!("{for_masters} --no-kubelet")
}

/// Writes a config for a cluster that runs pods, and returns the flag that names it.
pub fn config(host: &Host, kubelet: &str, spec: &str) -> &'static str {
    host.write(
        "/root/cluster.yaml",
        format!("apiVersion: barque.dev/v1\nkind: Cluster\nspec: {{kubelet: {{{LAB_KUBELET}, {kubelet}}}, {spec}}}\n"),
    );
    "--config /root/cluster.yaml"
}

/// Starts a pod that idles on `node`, and waits until it runs. `container` is merged into its container.
pub fn run_pod(master: &Host, name: &str, node: &Host, container: Value) {
    let mut own = json!({
        "name": "main",
        "image": IMAGE,
        "command": ["busybox", "sh", "-c", "until [ -e /tmp/stop ]; do busybox sleep 0.2; done"],
    });
    own.as_object_mut().unwrap().extend(container.as_object().unwrap().clone());
    let spec = json!({"nodeName": node.name, "terminationGracePeriodSeconds": 0, "containers": [own]});
    apply(master, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}));
    kubectl(master, &format!("wait --for condition=Ready --timeout 120s pod/{name}"));
}

pub fn apply(master: &Host, object: &Value) {
    master.write("/tmp/object.json", object.to_string());
    until("the object is accepted", || master.sh("barque kubectl apply -f /tmp/object.json").result());
}

#[track_caller]
pub fn kubectl(master: &Host, arguments: &str) -> String {
    master.sh(&format!("barque kubectl {arguments}")).ok()
}

/// Waits until the script prints exactly this.
#[track_caller]
pub fn await_output(host: &Host, script: &str, expected: &str) {
    until(&format!("`{script}` prints {expected:?}"), || {
        let printed = host.sh(script).result()?;
        ensure!(printed == expected, "it prints {printed:?}");
        Ok(())
    });
}

/// The command with the value of one flag changed.
pub fn with(command: &str, flag: &str, change: impl Fn(&str) -> String) -> String {
    command.replace(value_of(command, flag), &change(value_of(command, flag)))
}

pub fn value_of<'a>(command: &'a str, flag: &str) -> &'a str {
    command.split(' ').skip_while(|word| *word != flag).nth(1).unwrap()
}

pub fn join(host: &Host, command: &str) {
    step(&format!("join of {}", host.name), || host.sh(command).ok());
}

pub fn form(masters: &[&Host], flags: &str) -> String {
    let command = init(masters[0], flags);
    for host in &masters[1..] {
        join(host, &command);
    }
    await_healthy(masters[0], masters.len());
    command
}

/// Powers the host on and starts its agent, which nothing else does without systemd.
pub fn boot(host: &Host) {
    host.power_on();
    host.sh("barque agent --detach").ok();
}

/// Returns the JSON of `status`, and asserts that it exits with 1 exactly if there are faults.
pub fn status(host: &Host) -> Result<Value> {
    let outcome = host.sh("barque status -o json");
    let document: Value = serde_json::from_str(&outcome.stdout).with_context(|| outcome.stderr.clone())?;
    assert_eq!(outcome.code, Some(i32::from(document["faults"] != json!([]))), "{outcome:?}");
    Ok(document)
}

/// What `status` prints for a cluster that has faults.
#[track_caller]
pub fn faulty_status(host: &Host) -> String {
    let outcome = host.sh("barque status");
    assert_eq!(outcome.code, Some(1), "{outcome:?}");
    outcome.stdout
}

#[track_caller]
pub fn await_healthy(host: &Host, masters: usize) -> Value {
    until(&format!("{masters} control-plane nodes are healthy"), || {
        let status = status(host)?;
        ensure!(
            status["healthy"] == true && status["masters"].as_array().unwrap().len() == masters,
            "{}",
            status["faults"]
        );
        Ok(status)
    })
}

pub fn own_report(host: &Host) -> Result<Value> {
    let status = status(host)?;
    let own = status["masters"].as_array().unwrap().iter().find(|master| master["name"] == host.name.as_str());
    Ok(own.context("it is not listed")?["report"].clone())
}

/// The process ids of the host's components, which change if any of them restarts.
pub fn pids(host: &Host) -> String {
    host.sh("pgrep -f '^[^ ]*/(etcd|containerd|kube[a-z-]+|barque proxy) --'").ok()
}

/// Signals the one process on the host whose command line starts like this.
pub fn signal(host: &Host, signal: &str, command: &str) {
    host.sh(&format!("pid=$(pgrep -f '^([^ ]*/)?{command} '); kill -{signal} \"$pid\"")).ok();
}

pub fn kill(host: &Host, command: &str) {
    let pid = host.sh(&format!("pgrep -f '^([^ ]*/)?{command} '")).ok();
    host.sh(&format!("kill -KILL {pid}")).ok();
    until("the process has gone", || host.sh(&format!("[ ! -e /proc/{pid} ]")).result());
}

pub fn etcdctl(host: &Host, arguments: &str) -> Result<String> {
    host.sh(&etcdctl_command(arguments)).result()
}

pub fn etcdctl_command(arguments: &str) -> String {
    let pki = format!("{DATA}/pki/etcd");
    format!(
        "etcdctl --endpoints https://127.0.0.1:2379 --cacert {pki}/ca.crt --cert {pki}/healthcheck-client.crt \
         --key {pki}/healthcheck-client.key {arguments}"
    )
}

/// How many voters and learners etcd itself lists.
pub fn members(host: &Host) -> Result<(usize, usize)> {
    let list = etcdctl(host, "member list")?;
    let learners = list.lines().filter(|line| line.ends_with("true")).count();
    Ok((list.lines().count() - learners, learners))
}

#[track_caller]
pub fn await_members(host: &Host, expected: (usize, usize)) {
    until("etcd has the expected members", || {
        let found = members(host)?;
        ensure!(found == expected, "it has {found:?}");
        Ok(())
    });
}

pub fn api_of(host: &Host) -> String {
    format!("{}:6443", host.address)
}

/// The names in the certificate that a control-plane node serves, according to OpenSSL.
pub fn served_names(from: &Host, master: &Host) -> Result<Vec<String>> {
    let text = from
        .sh(&format!(
            "timeout 5 openssl s_client -connect {} </dev/null 2>/dev/null | openssl x509 -noout -ext subjectAltName",
            api_of(master)
        ))
        .result()?;
    Ok(text.lines().last().unwrap().split(',').map(|name| name.split_once(':').unwrap().1.to_owned()).collect())
}

/// Of all pairs of control-plane nodes, how many accept each other's tokens, and how many read each other's Secrets.
pub fn cross_check(from: &Host, kubeconfig: &str, masters: &[&Host]) -> (usize, usize) {
    let admin = |master: &Host| Client::new(from, kubeconfig, &api_of(master));
    let mut tokens = 0;
    let mut secrets = 0;
    for issuer in masters {
        let request = until("a token is issued", || {
            admin(issuer).post("/api/v1/namespaces/default/serviceaccounts/default/token", &json!({"spec": {}}))
        });
        let secret = admin(issuer)
            .post(
                "/api/v1/namespaces/default/secrets",
                &json!({"metadata": {"generateName": "s-"}, "stringData": {"k": "plain-marker"}}),
            )
            .unwrap();
        for reader in masters {
            let bearer =
                Client::with_token(from, kubeconfig, &api_of(reader), request["status"]["token"].as_str().unwrap());
            tokens += usize::from(
                bearer.get("/api").inspect_err(|error| eprintln!("  a token on {}: {error:#}", reader.name)).is_ok(),
            );
            let read = admin(reader)
                .get(&format!("/api/v1/namespaces/default/secrets/{}", secret["metadata"]["name"].as_str().unwrap()));
            secrets += usize::from(read.is_ok_and(|read| read["data"] == secret["data"]));
        }
    }
    (tokens, secrets)
}

/// Waits until `barque status` on the host says this.
#[track_caller]
pub fn await_status(host: &Host, phrase: &str) {
    until(&format!("status says {phrase:?}"), || {
        let said = host.sh("barque status").stdout;
        ensure!(said.contains(phrase), "{said}");
        Ok(())
    });
}

/// Overwrites the head of etcd's database on a host whose etcd is stopped.
pub fn corrupt_etcd(host: &Host) {
    host.sh(&format!("head -c 65536 /dev/urandom | dd of={DATA}/etcd/member/snap/db conv=notrunc status=none")).ok();
}

pub fn reboot_without_agent(host: &Host) {
    host.power_off();
    host.power_on();
}

pub fn pids_except(host: &Host, component: &str) -> String {
    host.sh(&format!(
        "pgrep -af '^[^ ]*/(etcd|containerd|kube[a-z-]+|barque proxy) --' | cut -d' ' -f1,2 | grep -v '/{component}$'"
    ))
    .ok()
}

/// The command that applies the cluster's settings with this jq filter.
pub fn edit_settings(filter: &str) -> String {
    format!("barque config show -o json | jq '{filter}' | barque apply -f - --yes --timeout 100s")
}

/// The versions of a program that the kit has in directories of their own, in ascending order.
pub fn kit_versions(host: &Host, name: &str) -> Vec<String> {
    let listed = host.sh(&format!("cd /opt/kit/bin; ls -d {name}-[0-9]* | sort -V")).ok();
    listed.lines().map(|directory| directory[name.len() + 1..].to_owned()).collect()
}

/// Makes the host's `--bin-dir` writable, and puts a script in it as one version of a program.
pub fn plant_program(host: &Host, directory: &str, program: &str, script: &str) {
    host.sh("mountpoint -q /opt/kit/bin || { mkdir -p /var/lib/bin/{upper,work}; \
             mount -t overlay -o lowerdir=/opt/kit/bin,upperdir=/var/lib/bin/upper,workdir=/var/lib/bin/work bin \
             /opt/kit/bin; }")
        .ok();
    let path = format!("/opt/kit/bin/{directory}/{program}");
    host.write(&path, format!("#!/bin/sh\n{script}\n"));
    host.sh(&format!("chmod +x {path}")).ok();
}

/// Puts the binary of the last release on a host, as [`OLD_BINARY`].
pub fn install_last_release(host: &Host) {
    let released = barque_lab::kit().join("released/barque");
    host.write(OLD_BINARY, std::fs::read(released).expect("run scripts/check-release, which builds it"));
    host.sh(&format!("chmod +x {OLD_BINARY}")).ok();
}

/// What `barque upgrade` lists as running, for one key of `spec.versions`.
#[track_caller]
pub fn await_running(master: &Host, program: &str, version: &str) {
    let filter = format!(r#".programs[] | select(.program == "{program}") | .running | join(" ")"#);
    await_output(master, &format!("barque upgrade -o json | jq -r '{filter}'"), version);
}
