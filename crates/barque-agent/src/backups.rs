//! Taking a backup on this master.

use std::io::Seek;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use barque_cluster::store::Store;
use barque_core::backup::Manifest;
use barque_core::identity::Identity;
use barque_core::layout::Layout;
use barque_host::files;
use barque_plan::files::PRIVATE;
use jiff::Timestamp;
use tokio::io::AsyncWriteExt;

/// Writes it to the data folder, where the keys in it are anyway.
pub async fn take(layout: &Layout, store: &Store, identity: Identity) -> Result<PathBuf> {
    let (before, revision) = store.read().await?;
    let mut spool = tokio::fs::File::from_std(files::scratch(&layout.backups())?);
    store.etcd().snapshot(async |piece| anyhow::Ok(spool.write_all(piece).await?)).await?;
    spool.flush().await?;
    // The same keys before and after are the keys that every Secret in between was written with.
    let digests = [&before.state.identity_digest, &store.snapshot().await?.state.identity_digest];
    ensure!(
        digests == [&barque_pki::identity::digest(&identity); 2],
        "the cluster's keys changed meanwhile; try again"
    );
    let manifest = Manifest { taken: Timestamp::now(), revision, state: before.state, identity };
    let path =
        layout.backups().join(format!("{}-{}.backup", manifest.state.name, manifest.taken.strftime("%Y%m%dT%H%M%SZ")));
    let mut database = spool.into_std().await;
    let write = move || {
        let length = database.stream_position()?;
        database.rewind()?;
        files::write_with(&path, PRIVATE, |file| barque_artifacts::backup::write(file, &manifest, database, length))?;
        Ok(path)
    };
    tokio::task::spawn_blocking(write).await?
}
