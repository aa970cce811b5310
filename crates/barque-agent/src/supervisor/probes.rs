//! Probes each process of a group, as its entry in the table of components says.

mod https;
mod proof;

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use barque_cluster::cri::Runtime;
use barque_cluster::etcd::Client;
use barque_core::component::Component;
use barque_core::list;
use barque_core::node::{NodeRecord, loopback};
use barque_core::state::ClusterState;
use barque_core::state::rollout::{Change, Course, Stage};
use barque_pki::inspect;
use barque_plan::components::definition::{Definition, Probe};
use barque_plan::render::certificates::API_SERVER;
use serde_json::Value;
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::Instant;

use crate::channel::{changed, until, update};
use crate::outputs::{ControlPlane, EtcdHealth, Fault, Health, Keys, NodeProcesses, Probes, Processes};
use crate::recorder::Recorder;

const TIMEOUT: Duration = Duration::from_secs(5);
const WHILE_CHANGING: Duration = Duration::from_millis(50);
const WHILE_STEADY: Duration = Duration::from_secs(2);
/// How long a change is followed closely before it counts as the new normal.
const CHANGE: Duration = Duration::from_secs(30);

/// The output of a loop that supervises processes.
pub(crate) trait Supervised {
    fn processes(&self) -> &Processes;
    /// What a control-plane node's probes log in with, and judge by.
    fn control_plane(&self) -> Option<&ControlPlane> {
        None
    }
}

impl Supervised for ControlPlane {
    fn processes(&self) -> &Processes {
        &self.processes
    }
    fn control_plane(&self) -> Option<&ControlPlane> {
        Some(self)
    }
}

impl Supervised for NodeProcesses {
    fn processes(&self) -> &Processes {
        &self.processes
    }
}

pub(crate) struct Prober<'a, S> {
    pub node: &'a NodeRecord,
    pub definitions: Vec<&'static Definition>,
    pub recorder: &'a Recorder,
    pub supervised: Receiver<S>,
    /// After each handover of etcd's leadership, etcd is probed again at once.
    pub handovers: Receiver<u32>,
    pub output: Sender<Probes>,
}

/// What is kept from one probe of a process to the next.
#[derive(Default)]
struct Session {
    health: Health,
    etcd: Option<Client>,
    https: https::KeptConnection,
    has_checked_keys: bool,
    proof: proof::Proof,
}

impl<S: Supervised> Prober<'_, S> {
    pub async fn run(self) -> ! {
        futures_util::future::join_all(self.definitions.iter().map(|definition| self.follow(definition))).await;
        std::future::pending().await
    }

    /// Starts afresh with each new process, and with each new set of keys.
    async fn follow(&self, definition: &Definition) -> ! {
        let mut supervised = self.supervised.clone();
        let mut handovers = self.handovers.clone();
        let subject = |supervised: &S| {
            let keys = supervised.control_plane().map(|control_plane| Rc::clone(&control_plane.keys));
            (supervised.processes().pid(definition.component), keys)
        };
        loop {
            let probed = subject(&supervised.borrow_and_update());
            let (pid, keys) = &probed;
            tokio::select! {
                never = self.probe(definition, pid.unwrap_or_default(), keys.as_deref()), if pid.is_some() => never,
                () = until(&mut supervised, |supervised| subject(supervised) != probed) => {}
                () = changed(&mut handovers), if definition.component == Component::ETCD => {}
            }
        }
    }

    async fn probe(&self, definition: &Definition, pid: u32, keys: Option<&Keys>) -> ! {
        let component = definition.component;
        let known = self.output.borrow().get(&component).filter(|health| health.pid == pid).cloned();
        let starting = || Health { pid, fault: Some(Fault::Failing("starting".into())), ..Health::default() };
        let mut session = Session { health: known.unwrap_or_else(starting), ..Session::default() };
        let wanted_certificate = keys
            .filter(|_| component == Component::API_SERVER)
            .and_then(|keys| inspect::describe_pem(&keys.leaves[API_SERVER].certificate).ok());
        let began = Instant::now();
        loop {
            session.health.fault =
                match tokio::time::timeout(TIMEOUT, self.check(definition.probe, keys, &mut session)).await {
                    Ok(outcome) => outcome.err().map(|error| Fault::Failing(error.to_string())),
                    Err(_) => Some(Fault::Silent),
                };
            let serves_old_certificate = session.health.served != wanted_certificate;
            if serves_old_certificate {
                session.https.close();
            }
            update(&self.output, |probes| {
                probes.insert(component, session.health.clone());
            });
            let is_learner = session.health.etcd.is_some_and(|etcd| etcd.is_learner);
            let is_changing = serves_old_certificate || is_learner || session.health.fault.is_some();
            let pause = match (is_changing, began.elapsed() < CHANGE) {
                (true, true) => WHILE_CHANGING,
                (true, false) => WHILE_STEADY / 4,
                (false, _) => WHILE_STEADY,
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn check(&self, probe: Probe, keys: Option<&Keys>, session: &mut Session) -> Result<()> {
        let ports = &self.node.host.ports;
        let keys = || keys.context("only a control-plane node can probe it");
        match probe {
            Probe::Etcd => self.check_etcd(keys()?, session).await,
            Probe::ApiServer => self.check_api_server(keys()?, session).await,
            // The controllers listen on loopback only, with a certificate that the operator may replace.
            Probe::Https(port, path) => session.https.get(port(ports), path, None).await.map(drop),
            Probe::Http(port, path) => {
                let reply = barque_cluster::net::https::plain_get(loopback(port), path)
                    .await
                    .ok()
                    .context("not listening yet")?;
                ensure!(reply.status == 200, "failing its health check");
                Ok(())
            }
            // Only until it first succeeds: the balancer passes each bare connection on, and an API server logs it.
            Probe::Tcp(_) if session.health.fault.is_none() => Ok(()),
            Probe::Tcp(port) => {
                tokio::net::TcpStream::connect(loopback(port(ports))).await.map(drop).context("starting")
            }
            Probe::ContainerRuntime => {
                let kubelet = self.node.kubelet.as_ref().context("this node runs no pods")?;
                session.health.version =
                    Runtime::at(kubelet.runtime_socket()).ping().await.ok().context("not listening yet")?;
                Ok(())
            }
        }
    }

    fn with_state<T>(&self, read: impl FnOnce(&ClusterState) -> T) -> Result<T> {
        let supervised = self.supervised.borrow();
        Ok(read(supervised.control_plane().context("only a control-plane node can probe it")?.state()))
    }

    async fn check_etcd(&self, keys: &Keys, session: &mut Session) -> Result<()> {
        let client = match session.etcd.take() {
            Some(client) => client,
            None => Client::new(loopback(self.node.host.ports.etcd_client), &keys.etcd_credentials()?),
        };
        let status =
            client.status().await.map_err(|error| anyhow!("it does not serve clients yet ({})", error.message))?;
        session.etcd = Some(client);
        session.health.version = status.version;
        let quota = self.with_state(|state| state.spec.etcd_quota())?;
        session.health.etcd = Some(EtcdHealth {
            percent_used: (status.database_bytes.saturating_mul(100) / quota).min(100) as u8,
            leads: status.leader == Some(status.member),
            is_learner: status.is_learner,
            is_full: status.is_full(),
        });
        // An alarm is reported, but does not hold back the API server, which can still read.
        let alarms: Vec<_> = status.errors.iter().filter(|error| error.contains("alarm")).collect();
        self.recorder.note("etcd", if alarms.is_empty() { Ok(()) } else { Err(anyhow!(list(alarms))) });
        status
            .leader
            .map(drop)
            .context("it has no leader, so a majority of the control-plane nodes is out of its reach")
    }

    async fn check_api_server(&self, keys: &Keys, session: &mut Session) -> Result<()> {
        let host = &self.node.host;
        if !session.has_checked_keys {
            let jwks =
                session.https.get(host.ports.api, "/openid/v1/jwks", Some((keys, &mut session.health.served))).await?;
            let jwks: Value = serde_json::from_str(&jwks)?;
            let mut published: Vec<&str> =
                jwks["keys"].as_array().into_iter().flatten().filter_map(|key| key["kid"].as_str()).collect();
            let mut wanted = barque_pki::keys::service_account_key_ids(&keys.identity.service_account.trusted)?;
            published.sort_unstable();
            wanted.sort_unstable();
            session.health.has_foreign_keys = published != wanted;
            session.has_checked_keys = true;
        }
        session.https.get(host.ports.api, "/readyz", Some((keys, &mut session.health.served))).await?;
        let has_new_settings =
            |change: &Change| change.course == Course::Forward && change.has_moved(Stage::ApiServers, &host.name);
        let is_on_trial = self.with_state(|state| {
            state.changes.current.as_ref().is_some_and(has_new_settings) || state.is_switching(&host.name)
        })?;
        let outcome = session.proof.check(host, keys, is_on_trial).await;
        session.health.refusal = session.proof.lasting_refusal();
        outcome
    }
}

#[cfg(test)]
mod tests {
    use barque_plan::components;

    use super::*;
    use crate::testing::*;

    #[tokio::test(start_paused = true)]
    async fn a_process_that_accepts_and_never_answers_is_silent() {
        let fixture = Fixture::new(1);
        let mut seen = fixture.control_plane.clone();
        seen.processes.0.entry(Component::SCHEDULER).or_default().report.pid = Some(42);
        let mut node = fixture.local.node.clone();
        node.host.ports.scheduler = node.host.ports.etcd_client;
        let (output, probes) = channel(Probes::new());
        let prober = Prober {
            node: &node,
            definitions: components::of_control_plane().map(|(definition, _)| definition).collect(),
            recorder: &fixture.recorder,
            supervised: constant(seen),
            handovers: constant(0),
            output,
        };
        let script = async {
            pass(6).await;
            assert_eq!(
                *probes.borrow(),
                [(Component::SCHEDULER, Health { pid: 42, fault: Some(Fault::Silent), ..Health::default() })].into()
            );
        };
        while_running(prober.run(), script).await;
    }
}
