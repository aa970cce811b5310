//! Joining as a worker, to a cluster of barque's or of kubeadm's.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use barque_agent::records::{WorkerRecords, worker_shelf};
use barque_artifacts::{Program, version_note};
use barque_cluster::api::{self, path_of};
use barque_cluster::wait::{self, Attempt};
use barque_core::certs::KeyAlgorithm;
use barque_core::identity::KeyedCertificate;
use barque_core::names::Name;
use barque_core::node::Role;
use barque_core::stored::Stored;
use barque_core::worker::{NodeSettings, WorkerCopy};
use barque_host::facts;
use barque_pki::{csr, keys};
use barque_plan::approval::{self, Progress};
use barque_plan::certificates;
use barque_plan::node_settings::{self, CONFIG_KEY, CONFIG_MAP, config_map_path};
use barque_plan::preflight::Finding;

use super::Args;
use super::discover::Found;
use crate::context::{Context, persist};
use crate::enrol::{self, Enrolment};
use crate::this_host;
use crate::ui::{self, Waiting};

const CERTIFICATE_DEADLINE: Duration = Duration::from_secs(120);

pub(super) async fn prepare<'a>(context: &'a Context, args: &Args, found: Found) -> Result<Enrolment<'a>> {
    let (name, settings) = (this_host::name(&args.host)?, settings(&found).await?);
    version_note(settings.version)?.inspect(|note| ui::warn(note));
    found.check_name_is_free(&name).await?;

    let server = settings.servers.first().unwrap_or(&found.server);
    let peer =
        tokio::time::timeout(Duration::from_secs(10), tokio::net::lookup_host((server.host.to_string(), server.port)))
            .await
            .ok()
            .and_then(|found| found.ok()?.next());
    let ipv4 = settings.network.services.primary.addr().is_ipv4();
    let routed = peer.filter(|peer| peer.is_ipv4() == ipv4).and_then(|peer| facts::source_towards(peer.ip()));
    let address = this_host::address(&args.host, routed, Some(ipv4))?;
    let mut node = this_host::describe(&args.host, name, address, context.node_programs()?);
    (node.role, node.kubelet) = (Role::Worker, this_host::kubelet(&args.host, context.images_dir()?).await?);
    let mut findings = this_host::check(&context.layout, &node, &settings)?;
    findings.extend(settings.network.admit(address).err().map(|reason| {
        Finding::fatal("network", format!("{reason}. Choose another address with --apiserver-advertise-address"))
    }));
    this_host::enforce(findings, &args.checks)?;

    let (shelf, programs) = (worker_shelf(&node, &settings), Program::of_node(&node, settings.network.kube_proxy));
    let layout = context.layout.clone().with_cert_dir(node.cert_dir.as_deref());
    let writer = enrol::writer(async move |_| {
        ui::say(&format!("Joining as the worker {} ({address})", node.host.name));
        let credentials = request_certificate(&found, &node.host.name).await?;
        WorkerRecords::new(&context.layout, node, WorkerCopy { settings, credentials }).write()
    });
    Ok(Enrolment { layouts: vec![layout], shelf, programs, launcher: this_host::launcher(), writer })
}

async fn settings(found: &Found) -> Result<NodeSettings> {
    // kubeadm's clusters do not let a token ask for a ConfigMap that they do not have.
    let is_forbidden = |error: &anyhow::Error| error.downcast_ref().and_then(api::Error::code) == Some(403);
    if let Some(map) = found
        .get(&config_map_path(CONFIG_MAP))
        .await
        .or_else(|error| if is_forbidden(&error) { Ok(None) } else { Err(error) })?
    {
        return Ok(NodeSettings::decode(map["data"][CONFIG_KEY].as_str().unwrap_or_default().as_bytes())?);
    }
    let read = async |name: &str| {
        let map = found
            .get(&config_map_path(name))
            .await
            .and_then(|map| map.with_context(|| format!("it has no ConfigMap {name}")));
        map.context("this cluster takes no workers with this token. One made by `barque up` takes none at all")
    };
    Ok(node_settings::from_kubeadm(
        &read("kubeadm-config").await?,
        &read("kubelet-config").await?,
        &found.info.ca,
        &found.info.server,
    )?)
}

/// The kubelet's TLS bootstrap, done here so that a refusal is seen and the token is never stored.
async fn request_certificate(found: &Found, name: &Name) -> Result<KeyedCertificate> {
    let key = keys::generate(KeyAlgorithm::default())?;
    let request = approval::client_request(&csr::create(&certificates::node_client(name), &key)?);
    let path = path_of(&persist(async || Ok(found.api.create(&request).await?)).await?);
    let mut waiting = Waiting::new();
    let certificate = wait::until(CERTIFICATE_DEADLINE, async || {
        match approval::progress(&found.get(&path).await?.unwrap_or_default()) {
            Progress::Issued(certificate) => Ok(Attempt::Done(certificate)),
            Progress::Waiting(cause) => Ok(waiting.on(cause.into())),
            Progress::Refused(reason) => bail!("the cluster refuses this node a certificate: {reason}"),
        }
    });
    Ok(KeyedCertificate { certificate: certificate.await?, key })
}
