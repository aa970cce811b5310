//! Following collections as they change.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use barque_core::api::{Collection, KindInfo, Object};
use futures_util::{StreamExt, TryStreamExt};
use kube::api::{WatchEvent, WatchParams};
use kube::runtime::watcher::{self, Event};
use tokio::sync::watch::Sender;
use tokio::time::{Instant, timeout};

use super::cache_writer::CacheWriter;
use super::client::{Api, REQUEST_TIMEOUT, WatchFailure};
use super::error::Error;
use super::read::{PAGE, Scope};

const PAUSE: Duration = Duration::from_millis(500);
/// The first list is retried quickly for this long. A new node waits for it, and it fails until the API server is up
/// and RBAC allows it.
const EAGER_FOR: Duration = Duration::from_secs(15);
/// A watch that resumes without a list does not report that it has recovered. One that is still broken fails again
/// within this time, so older failures are ignored.
const FAILURE_LIFETIME: Duration = Duration::from_secs(12);
/// The server ends a watch before this, so one that is still open has lost its connection.
const LONGEST_WATCH: Duration = Duration::from_secs(300);

/// A collection's objects, each cut down to what matters. `None` until it has been listed.
///
/// The keys are names, or `namespace/name` in a collection that spans namespaces.
pub type WatchCache<T> = Sender<Option<BTreeMap<String, T>>>;

impl Api {
    /// The error of a watch that has been failing for longer than `patience`, if there is one.
    pub fn watch_failure(&self, patience: Duration) -> Option<String> {
        let failures = self.watch_failures.borrow();
        let is_lasting = |failure: &WatchFailure| {
            failure.latest.elapsed() < FAILURE_LIFETIME && failure.latest - failure.first > patience
        };
        let (collection, failure) = failures.iter().find(|(_, failure)| is_lasting(failure))?;
        Some(format!("cannot follow {collection}: {}", failure.error))
    }

    fn note_failure(&self, kind: KindInfo, error: Error) {
        self.watch_failures.send_modify(|failures| {
            let ongoing = failures.get(kind.plural).filter(|failure| failure.latest.elapsed() < FAILURE_LIFETIME);
            let first = ongoing.map_or_else(Instant::now, |failure| failure.first);
            failures.insert(kind.plural.into(), WatchFailure { first, latest: Instant::now(), error });
        });
    }

    /// Calls `changed` whenever something in a small collection may have changed.
    ///
    /// Unlike [`Self::follow`] it never lists, because a worker is not allowed to list its settings.
    pub async fn watch<K: Object>(&self, collection: &Collection<K>, changed: impl Fn()) -> ! {
        let params = WatchParams {
            field_selector: collection.field_selector.clone(),
            label_selector: collection.label_selector.clone(),
            ..WatchParams::default()
        };
        self.watch_untyped(KindInfo::of::<K>(), collection.namespace.as_deref(), &params, &changed).await
    }

    async fn watch_untyped(
        &self,
        kind: KindInfo,
        namespace: Option<&str>,
        params: &WatchParams,
        changed: &dyn Fn(),
    ) -> ! {
        let client = self.untyped(kind, namespace);
        let watch_once = async || {
            let mut events = pin!(client.watch(params, "0").await?);
            changed();
            // A stream that breaks is opened again, and only a failure to do that is noted.
            while let Ok(Some(event)) = events.try_next().await {
                if !matches!(event, WatchEvent::Bookmark(_)) {
                    changed();
                }
            }
            kube::Result::Ok(())
        };
        loop {
            if let Ok(Err(error)) = timeout(LONGEST_WATCH, watch_once()).await {
                self.note_failure(kind, self.failure(&error));
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Keeps `cache` up to date with what `read` makes of each object.
    pub async fn follow<K: Object<Scope: Scope>, T: PartialEq>(
        &self,
        collection: &Collection<K>,
        read: impl Fn(&K) -> Option<T>,
        cache: &WatchCache<T>,
    ) -> ! {
        let client =
            <K as k8s_openapi::Resource>::Scope::client::<K>(self.client.clone(), collection.namespace.as_deref());
        let config = watcher::Config {
            field_selector: collection.field_selector.clone(),
            label_selector: collection.label_selector.clone(),
            page_size: Some(PAGE),
            ..watcher::Config::default()
        };
        let key = |object: &K| match &object.metadata().namespace {
            Some(namespace) if collection.namespace.is_none() => format!("{namespace}/{}", object.name()),
            _ => object.name().to_owned(),
        };
        let start = || watcher::watcher(client.clone(), config.clone()).boxed();
        let mut events = start();
        let mut listed = BTreeMap::new();
        let mut is_listing = true;
        let began = Instant::now();
        let mut writer = CacheWriter::new(cache);
        loop {
            // kube has a deadline for a silent watch, but none for a list that stalls in the middle of a page.
            let next = async {
                if is_listing { timeout(REQUEST_TIMEOUT, events.next()).await } else { Ok(events.next().await) }
            };
            let next = tokio::select! {
                next = next => next,
                never = writer.wake_readers_when_due() => never,
            };
            let Ok(Some(event)) = next else {
                self.note_failure(KindInfo::of::<K>(), self.timed_out());
                events = start();
                continue;
            };
            match event {
                Ok(Event::Init) => {
                    is_listing = true;
                    listed.clear();
                }
                Ok(Event::InitApply(object)) => listed.extend(read(&object).map(|summary| (key(&object), summary))),
                Ok(Event::InitDone) => {
                    is_listing = false;
                    self.watch_failures.send_modify(|failures| drop(failures.remove(KindInfo::of::<K>().plural)));
                    cache.send_replace(Some(std::mem::take(&mut listed)));
                }
                Ok(Event::Apply(object)) => writer.store(&key(&object), read(&object)),
                Ok(Event::Delete(object)) => writer.store(&key(&object), None),
                Err(error) => {
                    if let watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) = error {
                        self.note_failure(KindInfo::of::<K>(), self.failure(&error));
                    }
                    let is_eager = cache.borrow().is_none() && began.elapsed() < EAGER_FOR;
                    tokio::time::sleep(if is_eager { PAUSE / 6 } else { PAUSE }).await;
                }
            }
        }
    }
}
