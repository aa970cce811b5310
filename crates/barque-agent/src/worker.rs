//! A worker's agent. It holds no key of the cluster's, and knows only what the masters publish.

use std::time::Duration;

use anyhow::Result;
use barque_cluster::api::Api;
use barque_core::certs::Ca;
use barque_core::identity::KeyedCertificate;
use barque_core::report::{AgentStatus, Report, Standing};
use barque_core::stored::Stored;
use barque_core::worker::{NodeSettings, WorkerCopy};
use barque_host::files;
use barque_pki::inspect;
use barque_plan::certificates::node_client;
use barque_plan::files::{File, PRIVATE, PUBLIC};
use barque_plan::node_settings::{CONFIG_KEY, CONFIG_MAP, config_map_path};
use barque_plan::nodes::{self, REPORT_ANNOTATION};
use serde_json::json;
use tokio::net::UnixListener;
use tokio::sync::Notify;

use crate::base::{Access, Base, update};
use crate::keeper::{Keeper, twins};
use crate::records::{WorkerRecords, worker_shelf};
use crate::slots::TICK;
use crate::{control, runtime};

const RETRY: Duration = Duration::from_secs(2);

pub(crate) async fn run(records: WorkerRecords, listener: UnixListener) -> Result<()> {
    let WorkerRecords { layout, node, copy: WorkerCopy { settings, credentials } } = records;
    let (shelf, keeper) = (worker_shelf(&node, &settings), Keeper::new(&layout));
    let base = &Base::new(layout, node, shelf, keeper, Access { settings, credentials, is_member: true })?;
    base.keeper.borrow_mut().remember(own_files(base));
    let status = || AgentStatus {
        report: base.report.borrow().clone(),
        standing: Standing::Member,
        cluster: None,
        store_error: None,
    };
    let talk = async |api: &Api| {
        tokio::select! {
            never = follow_settings(base, api), if !base.access.borrow().settings.is_foreign => never,
            never = publish_problems(base, api) => never,
        }
    };
    tokio::select! {
        biased;
        never = keep_files(base) => never,
        never = runtime::run(base) => never,
        () = base.programs.run() => Ok(()),
        never = base.as_kubelet(talk) => never,
        never = control::serve(listener, status) => never,
    }
}

fn own_files(base: &Base) -> Vec<File> {
    let (layout, Access { settings, credentials, .. }) = (&base.layout, base.access.borrow().clone());
    let derived = vec![
        File::new(layout.certificate(Ca::Cluster.stem()), &settings.ca, PUBLIC, &[]),
        barque_plan::files::backends(layout, &settings),
    ];
    [
        twins(&layout.worker_copy(), &WorkerCopy { settings, credentials }).into(),
        twins(&layout.node_record(), &base.node).into(),
        derived,
    ]
    .concat()
}

/// The kubelet's current client certificate, if it is sound and this node's own.
fn kubelets_credentials(base: &Base) -> Option<KeyedCertificate> {
    let found = inspect::split_pair(&files::read_text(&base.layout.kubelet_client_pair()).ok()??).ok()?;
    let access = base.access.borrow();
    let is_sound = || {
        inspect::leaf_of_any(&found, &access.settings.ca)
            .is_ok_and(|(claims, _)| claims == node_client(&base.host().name))
    };
    (found == access.credentials || is_sound()).then_some(found)
}

/// The kubelet renews its certificate by itself, and insists that the current one is a link.
fn restore_credentials(base: &Base) -> Result<()> {
    let (credentials, path) =
        (base.access.borrow().credentials.clone(), base.layout.kubelet_pki().join("kubelet-client-barque.pem"));
    files::write(&path, format!("{}{}", credentials.certificate, credentials.key.expose()).as_bytes(), PRIVATE)?;
    Ok(files::link(&base.layout.kubelet_client_pair(), &path)?)
}

async fn keep_files(base: &Base) -> ! {
    let mut access = base.access.subscribe();
    let mut wanted = own_files(base);
    // The link is missing for an instant while the kubelet renews, so one miss is not enough.
    let mut was_missing = true;
    loop {
        let found = kubelets_credentials(base);
        let restored = if found.is_none() && was_missing { restore_credentials(base) } else { Ok(()) };
        was_missing = found.is_none();
        found.into_iter().for_each(|found| update(&base.access, |access| access.credentials = found));
        base.note("files", restored.and(base.keeper.borrow_mut().pass(&wanted, &mut Vec::new())));
        if tokio::time::timeout(TICK, access.changed()).await.is_ok() {
            wanted = own_files(base);
        }
    }
}

async fn follow_settings(base: &Base, api: &Api) -> ! {
    let wake = Notify::new();
    let take = async {
        loop {
            wake.notified().await;
            match api.get(&config_map_path(CONFIG_MAP)).await {
                // A missing or damaged list changes nothing: the saved one still leads to the masters.
                Ok(map) => {
                    let published =
                        map.and_then(|map| NodeSettings::decode(map["data"][CONFIG_KEY].as_str()?.as_bytes()).ok());
                    published
                        .into_iter()
                        .filter(|settings| !settings.servers.is_empty())
                        .for_each(|settings| update(&base.access, |access| access.settings = settings));
                }
                Err(_) => {
                    tokio::time::sleep(RETRY).await;
                    wake.notify_one();
                }
            }
        }
    };
    let collection = format!("/api/v1/namespaces/kube-system/configmaps?fieldSelector=metadata.name%3D{CONFIG_MAP}");
    tokio::select! {
        never = take => never,
        never = api.watch(&collection, || wake.notify_one()) => never,
    }
}

/// What an operator elsewhere should know. A component that is merely starting is left out.
fn problems(report: &Report) -> String {
    let crashing = report
        .components
        .iter()
        .filter(|(_, component)| component.failures > 1 && !component.ready)
        .map(|(name, _)| format!("{name} keeps failing; see `barque logs {name}` there"));
    report.problems.iter().cloned().chain(crashing).collect::<Vec<_>>().join("\n")
}

async fn publish_problems(base: &Base, api: &Api) -> ! {
    let mut report = base.report.subscribe();
    loop {
        let text = problems(&report.borrow_and_update());
        let patch = json!({"metadata": {"annotations": {REPORT_ANNOTATION: (!text.is_empty()).then_some(&text)}}});
        match api.merge(&nodes::path(base.host().name.as_str()), &patch).await {
            Ok(_) => drop(report.wait_for(|report| problems(report) != text).await),
            Err(_) => tokio::time::sleep(5 * RETRY).await,
        }
    }
}
