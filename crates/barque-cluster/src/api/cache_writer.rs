//! Puts a watch's events into its cache, and paces the waking of the cache's readers.
//!
//! A reader goes through the whole cache each time. If every event woke it, a change to all objects would take
//! quadratic time, and the watch would fall minutes behind.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::watch::Sender;
use tokio::time::Instant;

const PAUSE_PER_OBJECT: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct CacheWriter<'a, T> {
    cache: &'a Sender<Option<BTreeMap<String, T>>>,
    /// The readers are not woken again before this.
    not_before: Instant,
    has_news: bool,
}

impl<'a, T: PartialEq> CacheWriter<'a, T> {
    pub fn new(cache: &'a Sender<Option<BTreeMap<String, T>>>) -> Self {
        Self { cache, not_before: Instant::now(), has_news: false }
    }

    /// Only a summary that has changed is news. The first after a quiet time wakes the readers at once.
    pub fn store(&mut self, name: &str, summary: Option<T>) {
        self.cache.send_if_modified(|held| {
            if let Some(held) = held.as_mut().filter(|held| held.get(name) != summary.as_ref()) {
                match summary {
                    Some(summary) => held.insert(name.into(), summary),
                    None => held.remove(name),
                };
                self.has_news = true;
            }
            false
        });
        if self.has_news && Instant::now() >= self.not_before {
            self.wake_readers();
        }
    }

    /// Run this while waiting for the next event.
    pub async fn wake_readers_when_due(&mut self) -> ! {
        if self.has_news {
            tokio::time::sleep_until(self.not_before).await;
            self.wake_readers();
        }
        std::future::pending().await
    }

    fn wake_readers(&mut self) {
        let objects = self.cache.borrow().as_ref().map_or(0, BTreeMap::len);
        let pause = PAUSE_PER_OBJECT.saturating_mul(objects.try_into().unwrap_or(u32::MAX));
        self.not_before = Instant::now() + pause.min(LONGEST_PAUSE);
        self.has_news = false;
        self.cache.send_modify(|_| {});
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_of_changes_wakes_the_readers_at_its_start_and_once_afterwards() {
        let cache = Sender::new(Some((0..5000).map(|number| (number.to_string(), 0)).collect()));
        let mut reader = cache.subscribe();
        let mut was_woken = || reader.borrow_and_update().has_changed();
        let mut writer = CacheWriter::new(&cache);
        writer.store("0", Some(0));
        assert!(!was_woken());
        let wakes = (0..5000).filter(|number| {
            writer.store(&number.to_string(), Some(1));
            was_woken()
        });
        assert_eq!(wakes.collect::<Vec<_>>(), [0]);
        let _ = tokio::time::timeout(LONGEST_PAUSE * 2, writer.wake_readers_when_due()).await;
        assert!(was_woken());
        assert!(cache.borrow().iter().flatten().all(|(_, value)| *value == 1));
    }
}
