use std::collections::BTreeMap;
use std::path::Path;

use barque_core::Invalid;
use barque_core::node::switch::{Arrival, SwitchStep};
use barque_core::pki::identity::{EncryptionKey, Identity, OtherEncryption};
use barque_core::state::adoption::{Adoption, AdoptionProgress, Direction, Original, Serving};
use barque_core::state::rollout::{Kind, Stage};
use barque_core::state::{ClusterState, EtcdMember, Phase};
use barque_core::types::secret::Secret;
use barque_core::types::version::Version;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::control_plane::{self, Derived, Observed};
use super::static_pod::StaticPod;
use super::{Findings, encryption, hand_back, kubelet, mirror_pods, switch};
use crate::objects::node_settings;
use crate::rollout::adoption::{Next, next_rollout};
use crate::samples;

const PKI: &str = "/etc/kubernetes/pki";

fn pod(name: &str, node: &str, flags: &str) -> Value {
    let command: Vec<String> =
        [name].into_iter().chain(flags.split_whitespace()).map(|word| word.replace("PKI", PKI)).collect();
    let mounts = [(PKI, PKI), ("/policy", "/etc/audit"), ("/data", "/var/lib/etcd")];
    json!({
        "metadata": {"name": name, "namespace": "kube-system", "labels": {"component": name}},
        "spec": {
            "nodeName": node,
            "containers": [{
                "name": name,
                "image": format!("registry.k8s.io/{name}:v1.34.3"),
                "command": command,
                "volumeMounts": mounts.map(|(inside, _)| json!({"name": inside, "mountPath": inside})),
            }],
            "volumes": mounts.map(|(inside, outside)| json!({"name": inside, "hostPath": {"path": outside}})),
        },
    })
}

/// kubeadm's four static pods, with further flags for the API server.
fn pods(node: &str, more: &str) -> Vec<StaticPod> {
    let api = format!(
        "--advertise-address=10.0.0.1 --allow-privileged=true --authorization-mode=Node,RBAC \
         --client-ca-file=PKI/ca.crt \
         --enable-admission-plugins=NodeRestriction --enable-bootstrap-token-auth=true \
         --etcd-servers=https://127.0.0.1:2379 --service-cluster-ip-range=10.96.0.0/12 \
         --service-account-issuer=https://kubernetes.default.svc.cluster.local --tls-cert-file=PKI/apiserver.crt {more}"
    );
    let etcd = "--advertise-client-urls=https://10.0.0.1:2379 --initial-advertise-peer-urls=https://10.0.0.1:2380 \
                --listen-client-urls=https://127.0.0.1:2379,https://10.0.0.1:2379 --data-dir=/data";
    let all = [
        ("kube-apiserver", api.as_str()),
        ("kube-controller-manager", "--cluster-signing-key-file=PKI/ca.key --bind-address=0.0.0.0"),
        ("kube-scheduler", "--bind-address=127.0.0.1 --leader-elect"),
        ("etcd", etcd),
    ];
    all.map(|(name, flags)| StaticPod::from_manifest(&pod(name, node, flags).to_string()).unwrap()).into()
}

fn derive(more: &str, files: &[(&str, &str)]) -> (Result<Derived, Invalid>, Findings) {
    let read = |path: &Path| files.iter().find(|(own, _)| Path::new(own) == path).map(|(_, text)| (*text).to_owned());
    let observed = Observed {
        pods: &pods("m1", more),
        version: Version::new(1, 34, 3),
        configuration: &json!({"controlPlaneEndpoint": "api.example:8443"}),
        kubelet: &json!({"maxPods": 200, "providerID": "aws:///m1", "syncFrequency": "0s", "healthzPort": 10248}),
        read: &read,
        digest: |content| format!("sha256:{}", content.expose().len()),
    };
    let mut findings = Findings::default();
    (control_plane::derive(&observed, &mut findings), findings)
}

#[test]
fn kubeadms_defaults_need_no_setting_and_no_word() {
    let (derived, findings) = derive("", &[]);
    let Derived { spec, etcd_data, .. } = derived.unwrap();
    assert_eq!(findings, Findings::default());
    assert_eq!(
        [json!(spec.api_server.extra_args), json!(spec.scheduler.extra_args), json!(spec.etcd.extra_args)],
        [json!([]), json!([]), json!([])]
    );
    assert_eq!(
        json!(spec.controller_manager.extra_args),
        json!([{"name": "bind-address", "value": "0.0.0.0"}, {"name": "allocate-node-cidrs", "value": "false"}])
    );
    assert_eq!(json!(spec.kubelet), json!({"maxPods": 200}));
    assert_eq!(spec.endpoint.unwrap().to_string(), "api.example:8443");
    assert_eq!(etcd_data.unwrap(), Path::new("/var/lib/etcd"));
}

#[test]
fn files_are_shared_and_paths_become_the_hosts() {
    let flags =
        "--audit-policy-file=/policy/a.yaml --audit-log-path=/policy/a.log --admission-control-config-file=PKI/admit";
    let files = [
        ("/etc/audit/a.yaml", "rules: []"),
        ("/etc/audit/a.log", "{}"),
        ("/etc/kubernetes/pki/admit", "plugins: [{path: b}]"),
    ];
    let (derived, findings) = derive(flags, &files);
    let derived = derived.unwrap();
    let expected = json!([
        {"name": "audit-policy-file", "value": "", "file": "audit-policy-file"},
        {"name": "audit-log-path", "value": "/etc/audit/a.log"},
        {"name": "admission-control-config-file", "value": "/etc/kubernetes/pki/admit"},
    ]);
    assert_eq!(json!(derived.spec.api_server.extra_args), expected);
    assert_eq!(json!(derived.files), json!({"sha256:9": "rules: []"}));
    assert!(findings.refusals.is_empty() && findings.differences.concat().contains("it names other files"));

    let (_, findings) =
        derive("--authorization-webhook-config-file=/policy/w", &[("/etc/audit/w", "client-key: /policy/key")]);
    assert!(findings.refusals.concat().contains("Mount that at the same path"), "{findings:?}");
}

#[test]
fn a_manifest_of_kubeadms_is_read_as_people_save_it_or_refused() {
    let clean = barque_core::yaml::to_string(&pod("kube-apiserver", "m1", "--v=2"));
    let read = |text: Option<&str>| StaticPod::from_file("kube-apiserver.yaml", text);
    for saved in [format!("\u{feff}{clean}"), clean.replace('\n', "\r\n"), format!("---\n{clean}\n---\n# end\n")] {
        assert_eq!(read(Some(&saved)).unwrap().unwrap().arguments, ["--v=2"], "{saved:?}");
    }
    let repeated = format!("{clean}\nspec: {{}}\n");
    assert!(read(Some(&repeated)).unwrap_err().0.contains("a key is given twice"));
    assert!(read(None).unwrap_err().0.contains("UTF-8"));
    assert!(StaticPod::from_file("kube-vip.yaml", Some(&repeated)).unwrap().is_none());
}

#[test]
fn what_cannot_be_carried_is_refused() {
    for flag in
        ["--etcd-prefix=/other", "--tls-cert-file=/policy/own.crt", "--etcd-servers-overrides=/events#https://a:1"]
    {
        assert!(derive(flag, &[]).1.refusals.concat().contains(flag), "{flag}");
    }
    let kms = "resources: [{resources: [secrets], providers: [{kms: {name: vault}}]}]";
    let (derived, _) = derive("--encryption-provider-config=PKI/e", &[("/etc/kubernetes/pki/e", kms)]);
    assert!(derived.err().unwrap().0.contains("KMS provider"));
    let (derived, _) = derive("--etcd-servers=http://10.0.0.9:2379", &[]);
    assert!(derived.is_err());
}

proptest! {
    #[test]
    fn no_flag_is_dropped_in_silence(name in "x[a-z-]{1,12}", value in "[a-z/,=.:]{1,20}") {
        let (derived, findings) = derive(&format!("--{name}={value}"), &[]);
        let is_carried = derived.unwrap().spec.api_server.extra_args.has(&name);
        prop_assert!(is_carried || findings.differences.concat().contains(&name));
    }

    /// Whichever steps fail, the host ends on one side, and on the one where it began if it had to go back.
    #[test]
    fn a_switch_ends_on_one_side(adopts: bool, failures in prop::collection::vec(any::<bool>(), 0..12)) {
        use SwitchStep::*;
        let direction = if adopts { Direction::Adopt } else { Direction::HandBack };
        let mut step = Register;
        let mut has_gone_back = false;
        let mut kubeadm_runs = adopts;
        let mut barque_runs = !adopts;
        for fails in failures.into_iter().chain([false; 10]) {
            // A step that fails may have started its processes, and may not have stopped the others.
            kubeadm_runs = (kubeadm_runs || step == StartKubeadm) && (fails || step != StopKubeadm);
            barque_runs = (barque_runs || switch::runs_components(step)) && (fails || step != StopBarque);
            prop_assert!(!(kubeadm_runs && barque_runs), "both run at {step:?}");
            let back = switch::after_failure(direction, step).filter(|_| fails);
            has_gone_back |= back.is_some();
            step = if fails { back.unwrap_or(step) } else { switch::after_success(direction, step) };
        }
        let expected = if adopts == has_gone_back { OnKubeadm } else { OnBarque };
        prop_assert_eq!((step, kubeadm_runs, barque_runs), (expected, expected == OnKubeadm, expected == OnBarque));
    }
}

#[test]
fn a_flag_that_only_another_node_has_is_named() {
    let mut findings = Findings::default();
    let mirrors = pods("m2", "--oidc-issuer-url=https://id.example --advertise-address=10.0.0.2");
    mirror_pods::compare(&pods("m1", ""), &mirrors, &"m1".parse().unwrap(), &mut findings);
    assert!(matches!(&findings.differences[..], [only] if only.contains("m2 has --oidc-issuer-url")), "{findings:?}");
    let too_old = |_| Err(Invalid("too old".into()));
    assert_eq!(mirror_pods::refusals(&mirrors, &[], too_old), ["too old"]);
}

#[test]
fn a_host_keeps_its_own_kubelet_field_until_the_clusters_changes() {
    let mut spec = derive("", &[]).0.unwrap().spec;
    let settings = |spec: &_| node_settings::planned(&"prod".parse().unwrap(), spec);
    let running = kubelet::RunningKubelet::new(
        &["--node-labels=a=b".into(), "--kubeconfig=/k".into()],
        json!({"providerID": "aws:///w1"}),
    );
    let node = samples::object(json!({"metadata": {"name": "w1"}}));
    let host =
        kubelet::of_host(&running, &settings(&spec), &node, [10, 0, 0, 9].into(), &mut Findings::default()).unwrap();
    assert_eq!(json!(host.extra_args), json!([{"name": "node-labels", "value": "a=b"}]));
    let config = |spec: &_| crate::components::kubelet::config_of_host(&settings(spec), &host);
    assert_eq!((config(&spec).get("maxPods"), &config(&spec)["providerID"]), (None, &json!("aws:///w1")));
    spec.kubelet.config.insert("maxPods".into(), 50.into());
    assert_eq!(config(&spec)["maxPods"], 50);
}

fn identity(other: OtherEncryption) -> Identity {
    let key = EncryptionKey { name: "own".into(), secret: Secret::from("k".to_owned()) };
    Identity { encryption: vec![key], other_encryption: other, ..samples::identity() }
}

#[test]
fn secrets_are_written_as_before_and_read_under_every_key() {
    let config =
        |key: &str| format!("resources: [{{resources: [secrets, configmaps], providers: [{{aescbc: {key}}}]}}]");
    let mut keys = identity(encryption::read(Some(&config("a"))).unwrap());
    encryption::add(&mut keys, &encryption::read(Some(&config("b"))).unwrap());
    encryption::add(&mut keys, &encryption::read(None).unwrap());
    let own = json!({"secretbox": {"keys": [{"name": "own", "secret": "k"}]}});
    let expected = json!([
        {"resources": ["secrets"], "providers": [{"aescbc": "a"}, {"aescbc": "b"}, {"identity": {}}, own]},
        {"resources": ["configmaps"], "providers": [{"aescbc": "a"}]},
    ]);
    assert_eq!(crate::render::files::encryption(&keys)["resources"], expected);
}

/// Three control-plane nodes, of which barque runs the first `adopted`.
fn half_adopted(adopted: usize) -> ClusterState {
    let mut state = samples::state(3);
    for master in &mut state.masters[adopted..] {
        master.phase = Phase::Kubeadm;
    }
    let progress = AdoptionProgress {
        direction: Direction::Adopt,
        switching: None,
        has_encrypted_secrets: false,
        verifies_kubelets: false,
        is_ready_for_kubeadm: false,
    };
    state.adoption = Some(Adoption { progress, keeps_encryption: false, original: Original::default() });
    state
}

#[test]
fn an_arrival_adds_keys_names_and_issuers_and_takes_the_lock() {
    let mut state = half_adopted(1);
    let mut keys = identity(encryption::read(None).unwrap());
    let arrival = Arrival {
        names: ["only-on-m2.example", "m1"].map(|name| name.parse().unwrap()).into(),
        token_keys: ["key of m2\n".into()].into(),
        token_issuers: vec!["https://m2.example".into()],
        ..Arrival::default()
    };
    let own = samples::state(2).masters.remove(1);
    for _ in 0..2 {
        switch::arrive(&mut state, &mut keys, own.clone(), &arrival);
    }
    assert_eq!(json!(state.spec.api_server.cert_sans), json!(["only-on-m2.example"]));
    assert_eq!(keys.service_account.trusted, "key of m2\n");
    assert_eq!(control_plane::issuers(&state.spec), [state.spec.network.token_issuer(), "https://m2.example".into()]);
    assert_eq!((state.masters.len(), state.active().count()), (3, 2));
    assert_eq!(switch::obstacle(&state, &BTreeMap::new()).unwrap(), "m2 holds the disruption lock");
    let down = [("m3".parse().unwrap(), Serving { etcd: false, api_server: true })].into();
    assert!(switch::obstacle(&half_adopted(1), &down).unwrap().starts_with("m3 must serve"));
}

#[test]
fn secrets_wait_for_the_last_master_and_verification_for_the_last_node() {
    let mut worker = samples::node("w1", "10.0.0.9", "10.244.9.0/24");
    let next = |state: &ClusterState, node: &crate::objects::nodes::NodeSummary| {
        next_rollout(state, &[(node.name.clone(), node.clone().into())].into())
    };
    worker.has_agent = false;
    assert_eq!(next(&half_adopted(2), &worker), Next::Nothing);
    let mut state = half_adopted(3);
    assert_eq!(next(&state, &worker), Next::Own(Kind::EncryptSecrets));
    let mut joined_meanwhile = worker.clone();
    joined_meanwhile.is_master = true;
    assert_eq!(next(&state, &joined_meanwhile), Next::Nothing);

    switch::note_encryption(&mut state, &identity(OtherEncryption::default()));
    assert_eq!(next(&state, &worker), Next::Requested);
    worker.has_agent = true;
    worker.agent.reads = barque_core::stored::Format::NEWEST;
    assert_eq!(next(&state, &worker), Next::Own(Kind::VerifyKubelets));

    for (keeps_encryption, first) in [(true, Stage::KubeletTrust), (false, Stage::AcceptPlain)] {
        let mut state = state.clone();
        switch::Edit::RequestHandBack { keeps_encryption }.apply(&mut state);
        assert_eq!(next(&state, &worker), Next::Own(Kind::PrepareHandBack));
        let begun = crate::rollout::Edit::Begin(Kind::PrepareHandBack).apply(&state, jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(begun.changes.current.unwrap().stage(), Some(first));
    }
}

#[test]
fn a_member_of_kubeadms_is_never_taken_for_this_nodes_own() {
    let state = half_adopted(2);
    let member = |number: u8| EtcdMember {
        id: number.into(),
        peer_urls: vec![samples::host(number).peer_url()],
        is_learner: false,
    };
    assert_eq!(crate::etcd::repair::own_member(&samples::host(1), &state, &[member(2), member(3)]), None);
}

#[test]
fn kubeadm_gets_todays_flags_with_the_volumes_that_they_need() {
    let flags = "--audit-policy-file=/policy/a.yaml --audit-log-path=/policy/log/a.log";
    let derived = derive(flags, &[("/etc/audit/a.yaml", "rules: []")]).0.unwrap();
    let state = ClusterState { spec: derived.spec, ..half_adopted(3) };
    let api_server = |other: OtherEncryption| {
        let identity = &Identity { files: derived.files.clone(), ..identity(other) };
        let plane =
            hand_back::ControlPlane { state: &state, original: &derived.original, identity, host: &samples::host(1) };
        let hand_back::Configuration { document, files } = plane.configuration();
        assert_eq!((files[0].path.to_str(), files[0].content.expose()), (Some("/etc/audit/a.yaml"), "rules: []"));
        document["apiServer"].clone()
    };
    let plain = api_server(derived.encryption.clone());
    let mounted: Vec<&Value> =
        plain["extraVolumes"].as_array().unwrap().iter().map(|volume| &volume["mountPath"]).collect();
    assert_eq!(mounted, ["/etc/audit/a.yaml", "/etc/audit/log"]);
    assert_eq!(plain["extraArgs"].as_array().unwrap().len(), 2);
    assert_eq!(api_server(OtherEncryption::default())["extraArgs"][2]["name"], "encryption-provider-config");
}
