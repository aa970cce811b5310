//! The executor that `init`, `join` and `up` share.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use barque_artifacts::{EtcdWanted, Found, Proxy, Wanted, tested_in};
use barque_artifacts::{ProgramResolver, default_kubernetes, version_note};
use barque_cluster::wait::{self, Attempt};
use barque_core::Invalid;
use barque_core::node::layout::Layout;
use barque_core::node::program::Program;
use barque_core::node::sources::ProgramSettings;
use barque_core::node::{Host, NodeRecord};
use barque_core::pki::identity::Identity;
use barque_core::spec::ClusterSpec;
use barque_core::spec::versions::Versions;
use barque_core::state::report::Standing;
use barque_core::state::{ClusterState, Master, Phase, StateCopy};
use barque_core::stored::Format;
use barque_core::types::names::Name;
use barque_core::types::version::Version;
use barque_core::types::version::VersionChoice;
use barque_host::{files, logs, redundant_file, systemd};
use barque_node::agent_client;
use barque_node::local_state::{LocalMaster, LocalNode};
use barque_pki::{identity, random, seal};
use barque_plan::components;
use barque_plan::health::status;
use barque_plan::provision::enrol;
use barque_plan::provision::enrol::{EnrolStep, Launcher, Progress};
use barque_plan::versions::inventory;
use futures_util::future::LocalBoxFuture;
use serde_json::json;

use super::this_host;
use crate::cluster::resource::find_cluster_resource;
use crate::context::Context;
use crate::terminal::ui::Waiting;
use crate::terminal::{interrupt, ui};

const DEADLINE: Duration = Duration::from_secs(900);
const AGENT_DEADLINE: Duration = Duration::from_secs(30);
/// A slow host gets longer, in proportion to the time that it has taken so far.
const PROBLEM_DEADLINE: Duration = Duration::from_secs(15);
/// First starts can collide once or twice; a component that keeps failing will not recover.
const FAILURES: u32 = 4;

/// The programs that were found for a new node.
#[derive(Default)]
pub struct Fetched(BTreeMap<Program, Found>);

impl Fetched {
    fn etcd(&self) -> Option<Version> {
        self.0.get(&Program::ETCD)?.version
    }

    /// What the first node runs becomes the cluster's setting, so that every later node gets the same.
    fn versions_for(&self, spec: &ClusterSpec) -> Versions {
        let found = Versions::from_fn(|software| {
            let (_, found) = self.0.iter().find(|(program, _)| program.project.software() == Some(software))?;
            found.version.filter(|_| !found.is_from_path)
        });
        spec.versions.or(inventory::pins_for(spec, found))
    }
}

/// Writes the records of new nodes.
pub type Writer<'a> = Box<dyn FnOnce(Fetched) -> LocalBoxFuture<'a, Result<()>> + 'a>;

pub fn writer<'a>(write: impl AsyncFnOnce(Fetched) -> Result<()> + 'a) -> Option<Writer<'a>> {
    Some(Box::new(move |fetched| Box::pin(async move { write(fetched).await })))
}

pub struct Enrolment<'a> {
    pub layouts: Vec<Layout>,
    pub program_resolver: ProgramResolver,
    pub programs: Vec<Program>,
    pub launcher: Launcher,
    /// Missing if an earlier run has written the records already.
    pub writer: Option<Writer<'a>>,
}

/// The newest patch of a minor version of Kubernetes, if a directory, a bundle or a source can tell.
pub async fn newest_patch(series: (u16, u16), programs: &ProgramSettings, proxy: Option<Proxy>) -> Option<Version> {
    let wanted = Wanted::for_new_cluster(default_kubernetes(), EtcdWanted::Any, Versions::default());
    ProgramResolver { proxy, ..ProgramResolver::new(programs.clone(), wanted) }.newest_patch(series).await
}

async fn resolve(choice: VersionChoice, programs: &ProgramSettings, proxy: Option<Proxy>) -> Result<Version, Invalid> {
    match choice {
        VersionChoice::Exact(version) => Ok(version),
        VersionChoice::NewestOf(series) => {
            newest_patch(series, programs, proxy).await.or(tested_in(series)).ok_or_else(|| unknown_patch(series))
        }
    }
}

pub fn unknown_patch((major, minor): (u16, u16)) -> Invalid {
    Invalid(format!(
        "no source can tell the newest patch of Kubernetes {major}.{minor}. Name a full version, such as \
         {major}.{minor}.0"
    ))
}

/// The version that was asked for; else the one in the operator's directory; else the default minor's newest patch.
pub async fn kubernetes_version(
    asked: Option<VersionChoice>,
    programs: &ProgramSettings,
    proxy: Option<Proxy>,
) -> Result<Version> {
    let in_bin_dir = match (asked, &programs.bin_dir) {
        (None, Some(bin_dir)) => ProgramResolver::kubernetes_in(bin_dir).await,
        _ => None,
    };
    let choice = asked.or(in_bin_dir.map(VersionChoice::Exact));
    let version =
        resolve(choice.unwrap_or(VersionChoice::NewestOf(default_kubernetes().series())), programs, proxy).await?;
    if let Some(note) = version_note(version)? {
        ui::warn(&note);
    }
    Ok(version)
}

/// The initial state of a new cluster, in one copy for each of its first control-plane nodes.
pub fn founding_copies(
    name: Name,
    mut spec: ClusterSpec,
    fetched: &Fetched,
    keys: &Identity,
    hosts: &[Host],
) -> Result<Vec<StateCopy>> {
    spec.versions = fetched.versions_for(&spec);
    let keys = &mut keys.clone();
    identity::key_digests(keys, [&mut spec]);
    let state =
        ClusterState { etcd_version: fetched.etcd().unwrap_or_default(), ..first_state(name, spec, keys, hosts)? };
    Ok(state
        .masters
        .iter()
        .map(|master| StateCopy { state: state.clone(), identity: master.identity.clone(), has_joined: true })
        .collect())
}

/// A state that etcd has not held yet. The digests in `spec` must be keyed.
pub fn first_state(name: Name, spec: ClusterSpec, keys: &Identity, hosts: &[Host]) -> Result<ClusterState> {
    let master = |host: &Host| {
        Ok(Master { host: host.clone(), phase: Phase::Active, identity: seal::seal(keys, host.sealing_key)? })
    };
    Ok(ClusterState {
        id: random::id(),
        name,
        epoch: 1,
        generation: 0,
        spec,
        accepted: None,
        etcd_version: Version::default(),
        identity_digest: identity::digest(keys),
        masters: hosts.iter().map(master).collect::<Result<_>>()?,
        has_published_cluster_info: false,
        disruption_lock: None,
        changes: Default::default(),
        users: Vec::new(),
        former: Vec::new(),
        is_superseded: false,
        format: Format::NEWEST,
        removed_nodes: Default::default(),
        is_rehearsal: false,
        adoption: None,
    })
}

/// Keeps other commands that change this data directory out until it is dropped.
pub fn lock(layout: &Layout) -> Result<files::Lock> {
    files::create_dir(layout.root())?;
    files::create_dir(&layout.run())?;
    files::try_lock(&layout.run())?.with_context(|| {
        format!("another barque command is changing {}. Wait for it to finish", layout.root().display())
    })
}

impl<'a> Enrolment<'a> {
    /// Sets up a control-plane node from records that have not been written yet.
    pub fn of_new_master(records: LocalMaster) -> Self {
        Self {
            layouts: vec![records.layout.clone()],
            program_resolver: records.program_resolver(),
            programs: components::programs_of_host(&records.node, &records.copy.state.spec.network),
            launcher: this_host::launcher(),
            writer: writer(async move |_| records.write()),
        }
    }

    /// Carries on with nodes that exist. Program settings given now replace the stored ones.
    pub fn resuming(context: &Context, nodes: &[LocalNode], launcher: Launcher) -> Result<Self> {
        let first = nodes.first().context("there is no node to resume")?;
        let mut program_resolver = first.program_resolver();
        let programs = components::programs_of_host(first.record(), &first.settings()?.network);
        program_resolver.settings = context.programs_over(program_resolver.settings)?;
        Ok(Self {
            layouts: nodes.iter().map(|node| node.layout().clone()).collect(),
            program_resolver,
            programs,
            launcher,
            writer: None,
        })
    }

    fn steps(&self) -> Vec<EnrolStep> {
        enrol::steps(
            Progress {
                has_records: self.writer.is_none(),
                agent_runs: self.layouts.iter().all(agent_client::agent_runs),
            },
            self.launcher,
        )
    }

    pub fn print_plan(&self, context: &Context, subject: &str) {
        let steps: Vec<String> = self.steps().iter().map(ToString::to_string).collect();
        let lines: String = (1..).zip(&steps).map(|(number, step)| format!("  {number}. {step}\n")).collect();
        context.print(
            &json!({"dryRun": true, "subject": subject, "steps": steps}),
            &format!("The checks pass. To {subject}, barque would:\n{lines}Nothing was changed."),
        );
    }

    pub async fn execute(self, context: &Context) -> Result<()> {
        self.take_steps(context, |_| true).await
    }

    /// Takes the steps that come before the agent's start.
    pub async fn write_records(self, context: &Context) -> Result<()> {
        self.take_steps(context, |step| matches!(step, EnrolStep::FetchPrograms | EnrolStep::WriteRecords)).await
    }

    async fn take_steps(mut self, context: &Context, is_wanted: fn(&EnrolStep) -> bool) -> Result<()> {
        let _lock = lock(&context.layout)?;
        let mut fetched = Fetched::default();
        for step in self.steps().into_iter().filter(is_wanted) {
            match step {
                EnrolStep::FetchPrograms => fetched = self.fetch().await?,
                EnrolStep::WriteRecords => {
                    if self.layouts.iter().any(|layout| layout.node_record().exists()) {
                        bail!(
                            "another barque command has just set up {}. Run this one again",
                            context.layout.root().display()
                        );
                    }
                    if let Some(write) = self.writer.take() {
                        write(std::mem::take(&mut fetched)).await?;
                    }
                    files::remove_tree(&context.layout.founder_record())?;
                }
                EnrolStep::StartAgent(launcher) => self.start_agents(context, launcher).await?,
                EnrolStep::AwaitReady => self.await_ready(context).await?,
            }
        }
        Ok(())
    }

    async fn fetch(&self) -> Result<Fetched> {
        let for_operators = self.programs.contains(&Program::ETCD).then_some(Program::KUBECTL);
        let programs: Vec<Program> = self.programs.iter().copied().chain(for_operators).collect();
        let downloads = ui::Downloads::default();
        let fetched = Fetched(match self.writer {
            Some(_) => self.program_resolver.get_all(&programs, &downloads).await?,
            None => self.program_resolver.get_all_or_similar(&programs, &downloads).await?,
        });
        let Some(etcd) = fetched.etcd() else { return Ok(fetched) };
        if etcd.series() < (3, 5) {
            ui::warn(&format!(
                "etcd {etcd} is old: it fails streaming lists and gets no fixes. It will do for trying barque out, \
                 not for production"
            ));
        } else if etcd.series() > (3, 5) {
            ui::warn(&format!("etcd {etcd} is untested with barque, which is tested on 3.5"));
        }
        Ok(fetched)
    }

    async fn start_agents(&self, context: &Context, launcher: Launcher) -> Result<()> {
        for layout in self.layouts.iter().filter(|layout| !agent_client::agent_runs(layout)) {
            if let Some(node) =
                LocalNode::load(layout)?.filter(|node| node.record().programs != self.program_resolver.settings)
            {
                redundant_file::write(
                    &layout.node_record(),
                    &NodeRecord { programs: self.program_resolver.settings.clone(), ..node.record().clone() },
                )?;
            }
            match launcher {
                Launcher::Systemd => {
                    systemd::install_and_start(&std::env::current_exe()?, layout.root()).await?;
                    ui::say(&format!("Installed and started {}", systemd::UNIT));
                }
                Launcher::Detached => {
                    agent_client::start_detached(layout)?;
                }
            }
            if launcher == Launcher::Detached && layout.root() == context.layout.root() {
                let reason = if systemd::is_running() {
                    "Only root can install a systemd unit"
                } else {
                    "systemd is not running here"
                };
                ui::say(&format!(
                    "{reason}, so the agent was started detached. After a reboot, start it with `{}`",
                    context.command("agent --detach")
                ));
            }
        }
        Ok(())
    }

    async fn await_ready(&self, context: &Context) -> Result<()> {
        let _notice = interrupt::notice(format!("What was started keeps running: see `{}`", context.command("status")));
        let mut waiting = Waiting::new();
        let began = std::time::Instant::now();
        let ready = wait::until(DEADLINE, async || {
            for layout in &self.layouts {
                if let Some(cause) = unready(context, layout, began.elapsed(), waiting.unchanged_for()).await? {
                    return Ok(waiting.on(cause));
                }
            }
            if !self.programs.contains(&Program::ETCD) {
                return Ok(Attempt::Done(()));
            }
            // The Cluster resource is the last thing that the control plane creates, and most commands need it.
            anyhow::Ok(match async { find_cluster_resource(&context.api().await?).await }.await {
                Ok(Some(_)) => Attempt::Done(()),
                Ok(None) => waiting.on("creating the Cluster resource".into()),
                Err(error) => waiting.on(error.to_string()),
            })
        });
        ready.await
    }
}

/// What this node still waits for. An error if waiting will not help.
async fn unready(context: &Context, layout: &Layout, waited: Duration, stuck: Duration) -> Result<Option<String>> {
    let status = agent_client::status(layout).await;
    let node = LocalNode::load(layout)?.context("the node's record has gone")?;
    let host = &node.record().host;
    let name = &node.record().host.name;
    let status = match status {
        Ok(status) => status,
        Err(error) if waited < AGENT_DEADLINE || agent_client::agent_runs(layout) => {
            return Ok(Some(format!("{name}: starting the agent ({})", error.root_cause())));
        }
        Err(_) => bail!(
            "the agent of {name} has stopped: {}",
            logs::last_words(&layout.log("agent"), 0).unwrap_or_else(|| "it left no log".into())
        ),
    };
    let fault = match status.standing {
        Standing::Halted(reason) => bail!(reason),
        Standing::Joining(progress) => return Ok(Some(format!("{name}: {progress}"))),
        Standing::Member => match &status.cluster {
            Some(cluster) => cluster
                .masters
                .iter()
                .find(|master| master.name == *name)
                .and_then(|master| status::fault(master, cluster)),
            None => status.report.blocking_problem().cloned().or_else(|| components::first_unready(&status.report)),
        },
    };
    if let Some(problem) = status.report.blocking_problem().filter(|_| stuck > PROBLEM_DEADLINE.max(waited / 3)) {
        bail!("{name}: {problem}\nThe agent keeps trying; run this command again once the cause is fixed");
    }
    if let Some((component, report)) =
        status.report.components.iter().find(|(_, report)| report.failures >= FAILURES && !report.ready)
    {
        let node = if host.is_local() { format!(" --node {name}") } else { String::new() };
        let logs = context.command(&format!("logs {component}{node}"));
        bail!(
            "{component} keeps failing on {name}: {}\nIts log: {logs}\nThe agent keeps trying; run this command again \
             once the cause is fixed",
            report.detail.as_deref().unwrap_or_default()
        );
    }
    Ok(fault.map(|fault| format!("{name}: {fault}")))
}
