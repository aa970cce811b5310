//! Adopting a control-plane node. The first one derives the cluster's settings and keys, and later ones add to them.

mod cluster;

use anyhow::{Context as _, Result, ensure};
use barque_cluster::etcd::store;
use barque_core::Invalid;
use barque_core::node::layout::Layout;
use barque_core::node::program::Program;
use barque_core::node::switch::{Arrival, HostFile, KubeadmHost, Switch};
use barque_core::node::{Host, NodeRecord, Role};
use barque_core::pki::certs::Ca;
use barque_core::pki::identity::Identity;
use barque_core::state::adoption::{Adoption, AdoptionProgress, Direction};
use barque_core::state::{ClusterState, StateCopy};
use barque_core::types::names::Name;
use barque_node::local_state::{self, LocalMaster, LocalNode};
use barque_node::state_writer;
use barque_pki::identity::{self, Existing};
use barque_pki::{inspect, seal};
use barque_plan::adoption::control_plane::{self, Derived};
use barque_plan::adoption::{Findings, hand_back, kubelet};
use barque_plan::objects::node_settings;
use barque_plan::objects::nodes::NodeSummary;
use barque_plan::render::certificates;
use jiff::Timestamp;
use serde_json::json;

use super::Pending;
use super::host::{self, KubeadmNode};
use crate::context::Context;
use crate::host::switch::Plan;
use crate::host::{cert_dir, enrol, this_host};

pub(super) async fn plan(context: &Context, found: &KubeadmNode, dead: &[Name]) -> Result<(Plan, Pending)> {
    let mut findings = Findings::default();
    let seen = cluster::Survey::take(found).await?;
    let version = found.version(Program::KUBE_APISERVER).context("kube-apiserver does not run")?;
    let observed = control_plane::Observed {
        pods: &found.pods,
        version,
        configuration: &seen.configuration,
        kubelet: &found.kubelet.config,
        read: &host::read_text,
        digest: identity::file_digest,
    };
    let mut derived = control_plane::derive(&observed, &mut findings)?;
    derived.spec.versions.etcd = found.version(Program::ETCD).filter(|_| derived.etcd_data.is_some());
    derived.spec.endpoint = seen.endpoint().or(derived.spec.endpoint);
    barque_artifacts::version_note(version)?.into_iter().for_each(|note| findings.note(note));
    let pki = context.layout.clone().with_cert_dir(Some(&derived.original.certificates_dir));
    let mut own_keys = read_keys(&pki, &derived, &mut findings)?;

    let mut record = this_host::new_node(found.name.clone(), derived.address, derived.ports, context.node_programs()?);
    record.host.aliases = seen.node_names().into_iter().chain(barque_host::facts::hostname().parse()).collect();
    record.is_address_fixed = true;
    // Sharing kubeadm's directory keeps it current for whatever mounts it. An external etcd's files have the names of
    // barque's own there, and so may files of the operator's.
    let is_free = derived.etcd_data.is_some() && !hand_back::barques_files(&pki).iter().any(|path| path.exists());
    record.cert_dir = is_free.then(|| pki.pki().to_owned());
    if !is_free {
        findings.note(format!(
            "barque keeps its certificates in {}, so those in {} are no longer renewed",
            context.layout.pki().display(),
            pki.pki().display()
        ));
    }

    let store = local_state::connect(&own_keys, derived.spec.etcd.external.as_ref(), [&record.host]).await?;
    let mut held = match store.snapshot().await {
        Err(store::Error::Empty) => None,
        snapshot => Some(snapshot?.state),
    };
    if let Some(state) = held.take_if(|state| !dead.is_empty() && state.adoption.is_some()) {
        seen.forget(context, &store, &state, dead).await?;
    }
    let arrival = seen.arrival(&record.host, &derived, &own_keys, held.as_ref(), &store, &mut findings).await?;
    let is_first = held.is_none();
    let (state, keys) = match held {
        None => {
            seen.check_cluster(found, &mut findings);
            identity::key_digests(&mut own_keys, [&mut derived.spec]);
            let etcd_version = store.etcd().status().await?.version.context("etcd does not tell its version")?;
            let first = ClusterState { etcd_version, ..first_state(&derived, &own_keys, &record)? };
            state_writer::with_arrival(&first, &record.host, &own_keys, &arrival)?
        }
        Some(state) => {
            ensure!(state.adoption.is_some(), Invalid("its etcd holds a cluster that barque created".into()));
            let keys = seen.fetch_keys(&state, &record).await?;
            compare(&derived, &own_keys, &state, &keys, &mut findings)?;
            (state, keys)
        }
    };
    let settings = node_settings::of(&state, &keys, Some(&found.name));
    record.kubelet = Some(kubelet::of_host(&found.kubelet, &settings, &seen.node, derived.address, &mut findings)?);
    found.check(&record, &context.layout, version, &mut findings);

    let mut summary = found.summary(derived.address);
    summary.extend(describe(&state, &arrival, &found.name));
    let metadata = json!({"name": state.name});
    let as_file = json!({"apiVersion": "barque.dev/v1", "kind": "Cluster", "metadata": metadata, "spec": state.spec});
    let settings = is_first.then_some(as_file);
    let ca = keys.cluster_ca.trusted.clone();
    let plan = Plan {
        direction: Direction::Adopt,
        name: found.name.clone(),
        role: Role::Master,
        ca,
        summary,
        settings,
        findings,
    };
    let kubeadm = KubeadmHost {
        was_ready: NodeSummary::read(&seen.node).is_some_and(|node| node.is_ready),
        manifests: found.manifests.clone(),
        static_pods: found.pods.iter().map(|pod| pod.component.to_string()).collect(),
        files: if is_free { saved_certificates(&pki, &record.host)? } else { Vec::new() },
        barques_files: if is_free { hand_back::barques_files(&pki) } else { Vec::new() },
        etcd_data: derived.etcd_data,
        config_maps: Default::default(),
    };
    let switch = Switch { arrival: Some(arrival), ..Switch::new(Direction::Adopt, Role::Master, kubeadm) };
    let copy = StateCopy { state, identity: seal::seal(&keys, record.host.sealing_key)?, has_joined: true };
    let node = LocalNode::Master(Box::new(LocalMaster::new(&context.layout, record, copy)));
    Ok((plan, Pending { node, switch }))
}

/// The identity that this host's files amount to.
fn read_keys(pki: &Layout, derived: &Derived, findings: &mut Findings) -> Result<Identity> {
    let mut existing = Existing::default();
    for ca in Ca::ALL.into_iter().filter(|&ca| ca != Ca::Etcd || derived.etcd_data.is_some()) {
        let key = pki.key(ca.stem());
        ensure!(key.exists(), Invalid(format!("{} is missing: {}", key.display(), control_plane::NO_CA_KEY)));
        let authority = cert_dir::authority(pki, ca)?.context("its certificate is missing")?;
        if authority.trusted != authority.signer.certificate {
            findings.note(format!(
                "{} holds several CAs. All stay trusted for servers, but only the one that signs vouches for clients",
                pki.certificate(ca.stem()).display()
            ));
        }
        existing.authorities.push((ca, authority));
    }
    let key = cert_dir::read_key(&pki.key("sa"))?.context("sa.key is missing")?;
    existing.service_account = Some(identity::import_service_account(key, None)?);
    let keys = identity::complete(existing, derived.spec.key_algorithm, Timestamp::now())?;
    // Until every API server has barque's key, Secrets are written as before.
    Ok(Identity { files: derived.files.clone(), other_encryption: derived.encryption.clone(), ..keys })
}

fn first_state(derived: &Derived, keys: &Identity, record: &NodeRecord) -> Result<ClusterState> {
    let progress = AdoptionProgress {
        direction: Direction::Adopt,
        switching: None,
        has_encrypted_secrets: false,
        verifies_kubelets: derived.original.verified_kubelets,
        is_ready_for_kubeadm: false,
    };
    let original = derived.original.clone();
    Ok(ClusterState {
        // Whether anyone may read cluster-info stays as it is.
        has_published_cluster_info: true,
        adoption: Some(Adoption { progress, keeps_encryption: original.encrypted_secrets, original }),
        ..enrol::first_state(
            derived.cluster_name.clone(),
            derived.spec.clone(),
            keys,
            std::slice::from_ref(&record.host),
        )?
    })
}

/// Compares a later node with the cluster that it enters.
fn compare(
    derived: &Derived,
    own: &Identity,
    state: &ClusterState,
    keys: &Identity,
    findings: &mut Findings,
) -> Result<()> {
    let mut spec = derived.spec.clone();
    identity::key_digests(&mut keys.clone(), [&mut spec]);
    control_plane::compare(&spec, &state.spec, findings);
    if spec.versions.etcd.is_some_and(|version| version != state.etcd_version) {
        findings.refuse(format!(
            "this host's etcd is not the cluster's {}. Finish `kubeadm upgrade` first",
            state.etcd_version
        ));
    }
    for ca in Ca::ALL.into_iter().filter(|&ca| ca != Ca::Etcd || state.has_own_etcd()) {
        let signer =
            |keys: &Identity| inspect::pins(&keys.authority(ca).signer.certificate).map(|pins| pins[0].0.to_string());
        match ca {
            _ if signer(own)? == signer(keys)? => {}
            Ca::FrontProxy => findings.note("this host's front-proxy CA differs from the cluster's, which replaces it"),
            _ => findings.refuse(format!("this host's {}.crt is not the cluster's", ca.stem())),
        }
    }
    if !derived.encryption.resources.is_empty() && derived.encryption.resources != keys.other_encryption.resources {
        findings.refuse(
            "this host encrypts other resources than Secrets differently from the cluster. Give it the same \
             configuration first",
        );
    }
    Ok(())
}

fn describe(state: &ClusterState, arrival: &Arrival, name: &Name) -> Vec<String> {
    let mut lines = Vec::new();
    if arrival.token_keys.len() > 1 {
        lines.push(format!(
            "The API servers use {} service-account keys. All of them will be accepted everywhere.",
            arrival.token_keys.len()
        ));
    }
    let others = state.in_service().filter(|host| host.name != *name).count();
    lines.push(match others {
        0 => {
            "A backup is taken first. This is the only control-plane node, so the API is down for some seconds.".into()
        }
        1 if state.has_own_etcd() => {
            "A backup is taken first. etcd needs both its members, so the API is down for some seconds.".into()
        }
        _ => "A backup is taken first, and the other control-plane nodes serve meanwhile.".into(),
    });
    lines
}

/// The files of kubeadm's certificate directory that barque may rewrite.
fn saved_certificates(pki: &Layout, host: &Host) -> Result<Vec<HostFile>> {
    let leaves = certificates::leaves(host, Default::default()).into_iter().map(|leaf| leaf.stem);
    let pairs = leaves.chain(Ca::ALL.map(Ca::stem)).flat_map(|stem| [pki.key(stem), pki.certificate(stem)]);
    let paths = pairs.chain([pki.key("sa"), pki.service_account_public_keys()]);
    paths.filter_map(|path| host::saved(&path).transpose()).collect()
}
