//! Taking down the mounts that pods leave behind, so that their folders can be deleted safely.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::mount::UnmountFlags;

use crate::{Error, On};

const TABLE: &str = "/proc/self/mounts";

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescaped(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    loop {
        field = match field {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                bytes.push((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        };
    }
}

/// Detaches everything mounted below `folder`. A busy volume stays open for whoever uses it.
pub fn detach_below(folder: &Path) -> Result<(), Error> {
    let Ok(folder) = folder.canonicalize() else { return Ok(()) };
    let table = std::fs::read(TABLE).on("read", Path::new(TABLE))?;
    let points =
        table.split(|&byte| byte == b'\n').filter_map(|line| line.split(|&byte| byte == b' ').nth(1)).map(unescaped);
    let mut points: Vec<PathBuf> = points.filter(|point| point.starts_with(&folder) && *point != folder).collect();
    points.sort();
    for point in points {
        // First made private, or the volume's own inner mounts would be taken down at its source too.
        let _ = rustix::mount::mount_change(
            &point,
            rustix::mount::MountPropagationFlags::PRIVATE | rustix::mount::MountPropagationFlags::REC,
        );
        // One that stays is never entered by `remove_tree`, which reports it.
        let _ = rustix::mount::unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_undone() {
        assert_eq!(super::unescaped(br"/a\040b\134c\9"), std::path::Path::new(r"/a b\c\9"));
    }
}
