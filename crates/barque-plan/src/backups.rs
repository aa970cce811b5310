//! When a scheduled backup is due, and which ones go.

use barque_core::backup::{BackupSpec, Label, Occasion};
use barque_core::names::Name;
use jiff::{SignedDuration, Timestamp};

/// A host that has just booted has more urgent work.
const AFTER_START: SignedDuration = SignedDuration::from_mins(10);

/// `rank` is this master's place among the others, which keeps their snapshots apart.
pub fn due(spec: &BackupSpec, latest: Option<Timestamp>, started: Timestamp, rank: usize) -> Option<Timestamp> {
    let (every, delay) = (spec.every.0, spec.every.0.min(AFTER_START));
    let earliest = started.checked_add(delay + delay / 10 * i32::try_from(rank).ok()?).ok()?;
    (!every.is_zero())
        .then(|| latest.and_then(|latest| latest.checked_add(every).ok()).map_or(earliest, |next| next.max(earliest)))
}

/// One from the future was taken under a wrong clock, and must not hold up the schedule.
pub fn latest_scheduled<'a>(found: &'a [Label], cluster: &Name, now: Timestamp) -> Option<&'a Label> {
    found.iter().filter(|label| is_scheduled(label, cluster) && label.taken <= now).max_by_key(|label| label.taken)
}

fn is_scheduled(label: &Label, cluster: &Name) -> bool {
    label.occasion == Occasion::Scheduled && label.cluster == *cluster
}

/// Only this cluster's scheduled backups, and never the newest.
pub fn to_prune<'a>(found: &'a [Label], cluster: &Name, keep: u16, now: Timestamp) -> Vec<&'a Label> {
    let mut own: Vec<&Label> =
        found.iter().filter(|label| is_scheduled(label, cluster) && label.taken <= now).collect();
    own.sort_by_key(|label| std::cmp::Reverse(label.taken));
    own.into_iter().skip(keep.max(1).into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_clusters_old_scheduled_backups_are_pruned() {
        let names = [
            "prod_20260101T000000Z_scheduled.backup.age",
            "prod_20260102T000000Z_scheduled.backup.age",
            "prod_20990101T000000Z_scheduled.backup.age",
            "prod_20250101T000000Z_manual.backup.age",
            "prod_20250101T000000Z_upgrade.backup",
            "prod-2_20250101T000000Z_scheduled.backup.age",
        ];
        let found = names.map(|name| Label::read(name).unwrap());
        let (prod, now) = ("prod".parse().unwrap(), "2026-06-01T00:00:00Z".parse().unwrap());
        assert_eq!(to_prune(&found, &prod, 1, now), [&found[0]]);
        assert_eq!(latest_scheduled(&found, &prod, now), Some(&found[1]));
        assert_eq!(Label::read("prod_20260101T000000Z_scheduled.backup.old"), None);
    }

    #[test]
    fn the_schedule_follows_the_latest_backup_and_spares_a_boot() {
        let (mut spec, at) = (BackupSpec::default(), |minutes: i64| Timestamp::from_second(minutes * 60).unwrap());
        assert_eq!(due(&spec, None, at(0), 2), Some(at(12)));
        assert_eq!(due(&spec, Some(at(0)), at(5), 0), Some(at(360)));
        assert_eq!(due(&spec, Some(at(0)), at(1000), 0), Some(at(1010)));
        spec.every = "0".parse().unwrap();
        assert_eq!(due(&spec, None, at(0), 0), None);
    }
}
