//! What `restore` and `recover` share: making this host the only master of a new epoch.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use barque_agent::control;
use barque_agent::records::{Node, Records};
use barque_artifacts::Program;
use barque_core::identity::Identity;
use barque_core::layout::Layout;
use barque_core::node::NodeRecord;
use barque_core::state::{ClusterState, StateCopy};
use barque_host::{files, tools};
use barque_pki::seal;
use serde_json::json;

use crate::context::Context;
use crate::enrol::{self, Enrolment};
use crate::{this_host, ui};

/// More revisions than any client can have seen since, so that every watch lists again.
const REVISION_BUMP: &str = "1000000000";

/// A folder beside etcd's data that goes when it is dropped, with whatever was made for it.
pub struct Workbench {
    pub folder: PathBuf,
    /// The data folder, if there was none before.
    made: Option<PathBuf>,
}

impl Workbench {
    pub fn new(layout: &Layout) -> Result<Self> {
        let folder = layout.root().join("restoring");
        let made = (!layout.root().exists()).then(|| layout.root().to_owned());
        files::create_dir(layout.root())?;
        files::remove_tree(&folder)?;
        files::create_dir(&folder)?;
        Ok(Self { folder, made })
    }

    pub fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshot.db")
    }
}

impl Drop for Workbench {
    fn drop(&mut self) {
        let _ = files::remove_tree(&self.folder);
        self.made.iter().for_each(|folder| drop(std::fs::remove_dir(folder)));
    }
}

/// Makes this host the only master of `state`, with the data on the bench.
pub async fn install(
    context: &Context,
    node: NodeRecord,
    state: ClusterState,
    identity: &Identity,
    bench: Workbench,
) -> Result<Records> {
    let node = NodeRecord { programs: context.programs_over(node.programs.clone())?, ..node };
    let state = seal::with_identity(state, identity)?;
    let identity = state.masters.first().context("the new state has no master")?.identity.clone();
    let records = Records::new(&context.layout, node, StateCopy { state, identity, has_joined: true });
    commit(&records, &bench.snapshot()).await?;
    Ok(records)
}

/// Until the records are written, the host's own data is untouched. From then on its agent finishes the job.
async fn commit(records: &Records, snapshot: &Path) -> Result<()> {
    let (layout, state, host) = (&records.layout, &records.copy.state, records.host());
    let needed = [Program::of_node(&records.node, state.spec.network.kube_proxy), vec![Program::Etcdutl]].concat();
    let programs = records.shelf().get_all(&needed, &ui::Downloads::default()).await?;
    let _lock = enrol::lock(layout)?;
    for leftover in files::list(&layout.etcd_data())?
        .iter()
        .filter(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("epoch-")))
    {
        files::remove_tree(leftover)?;
    }
    files::create_dir(&layout.etcd_data())?;
    let flags = [
        format!("--data-dir={}", layout.staged_etcd_data(state.epoch).display()),
        format!("--name={}", host.name),
        format!("--initial-cluster={}={}", host.name, host.peer_url()),
        format!("--initial-advertise-peer-urls={}", host.peer_url()),
        format!("--initial-cluster-token={}-{}", state.id, state.epoch),
        format!("--bump-revision={REVISION_BUMP}"),
        "--mark-compacted".into(),
        snapshot.display().to_string(),
    ];
    let arguments: Vec<&str> = ["snapshot", "restore"].into_iter().chain(flags.iter().map(String::as_str)).collect();
    tools::run(&programs[&Program::Etcdutl].path, &arguments, "")
        .await
        .context("etcd cannot use the data, and nothing was changed")?;
    control::stop_agent(layout).await?;
    control::stop(std::slice::from_ref(layout), async {}).await?;
    records.write()
}

pub async fn start(context: &Context, records: Records, verb: &str) -> Result<()> {
    let (host, state) = (records.host().clone(), records.copy.state.clone());
    Enrolment::resuming(context, &[Node::Master(Box::new(records))], this_host::launcher())?.execute(context).await?;
    let text = format!(
        "The cluster {} is {verb}, with {} as its only master.\n\nAdd two more. Old masters need `barque reset` first:\n  {}\nA worker that knows no master at {} returns with the command that this prints:\n  {}",
        state.name,
        host.name,
        context.command("token create --control-plane"),
        host.address,
        context.command("token create --node NAME"),
    );
    context.print(&json!({"cluster": state.name, "name": host.name, "address": host.address, "epoch": state.epoch, "changed": true}), &text);
    Ok(())
}
