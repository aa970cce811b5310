//! Log files that a process writes by itself, so that it needs no agent to stay alive.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::{Error, On, files};

pub const ROTATE_AT: u64 = 10 << 20;
const KEPT: usize = 3;

pub fn open_for_append(path: &Path) -> Result<File, Error> {
    if let Some(folder) = path.parent() {
        files::create_dir(folder)?;
    }
    let file = OpenOptions::new().create(true).append(true).mode(0o600).open(path).on("open", path)?;
    file.set_permissions(Permissions::from_mode(0o600)).on("open", path)?;
    Ok(file)
}

fn older(path: &Path, age: usize) -> PathBuf {
    path.with_added_extension(age.to_string())
}

/// Copies and truncates, because the writer cannot be asked to reopen its output.
/// Lines written between those two steps are lost.
pub fn rotate(path: &Path, limit: u64) -> Result<(), Error> {
    if fs::metadata(path).is_ok_and(|metadata| metadata.len() > limit) {
        let rotate = || -> io::Result<()> {
            for age in (1..KEPT).rev().filter(|&age| older(path, age).exists()) {
                fs::rename(older(path, age), older(path, age + 1))?;
            }
            fs::copy(path, older(path, 1))?;
            OpenOptions::new().write(true).open(path)?.set_len(0)
        };
        rotate().on("rotate", path)?;
    }
    Ok(())
}

/// At most `limit` bytes from the end of the file, none before `offset`, and the file's length.
pub fn read_end(path: &Path, offset: u64, limit: u64) -> Result<(String, u64), Error> {
    let read = || -> io::Result<(String, u64)> {
        let mut file = File::open(path)?;
        let length = file.metadata()?.len();
        // A shorter file has been rotated since.
        let start = (if offset > length { 0 } else { offset }).max(length.saturating_sub(limit));
        file.seek(SeekFrom::Start(start))?;
        let mut bytes = Vec::new();
        file.take(length - start).read_to_end(&mut bytes)?;
        Ok((String::from_utf8_lossy(&bytes).into_owned(), length))
    };
    read().on("read", path)
}

/// The last lines, from rotated files too if need be, and the offset from which to follow.
pub fn tail(path: &Path, count: usize) -> Result<(Vec<String>, u64), Error> {
    let (mut text, length) = read_end(path, 0, 2 * ROTATE_AT)?;
    for age in 1..=KEPT {
        match (text.lines().count() < count).then(|| read_end(&older(path, age), 0, 2 * ROTATE_AT)) {
            Some(Ok((earlier, _))) => text.insert_str(0, &earlier),
            _ => break,
        }
    }
    let mut lines: Vec<String> = text.lines().rev().take(count).map(str::to_owned).collect();
    lines.reverse();
    Ok((lines, length))
}

/// The line most likely to say why a process that wrote from `offset` on has exited.
pub fn last_words(path: &Path, offset: u64) -> Option<String> {
    let (text, _) = read_end(path, offset, 256 << 10).ok()?;
    let is_fatal = |line: &&str| {
        ["Error: ", "error: ", "panic: ", "fatal error: ", "flag provided but not defined", "F0", "F1"]
            .iter()
            .any(|start| line.starts_with(start))
            || [r#""level":"fatal""#, r#""level":"panic""#, "\"command failed\""].iter().any(|mark| line.contains(mark))
    };
    let line = text.lines().rfind(is_fatal).or_else(|| text.lines().rfind(|line| !line.trim().is_empty()))?;
    let said = match serde_json::from_str::<serde_json::Value>(line) {
        Ok(entry) if entry["msg"].is_string() => {
            ["msg", "error"].iter().filter_map(|key| entry[key].as_str()).collect::<Vec<_>>().join(": ")
        }
        _ => line.trim().to_owned(),
    };
    Some(said.chars().take(400).collect())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_writer_carries_on_across_rotations_and_old_files_are_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.log");
        let mut writer = open_for_append(&path).unwrap();
        for number in 0..9 {
            writeln!(writer, "line {number}").unwrap();
            rotate(&path, 10).unwrap();
        }
        assert_eq!(files::list(dir.path()).unwrap().len(), 1 + KEPT);
        assert_eq!(tail(&path, 4).unwrap(), (["line 5", "line 6", "line 7", "line 8"].map(String::from).to_vec(), 7));
    }

    #[test]
    fn the_reason_for_an_exit_is_picked_from_the_noise() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.log");
        let old = "Error: an earlier run\n";
        let new = "{\"level\":\"fatal\",\"msg\":\"discovery failed\",\"error\":\"address in use\"}\ngoroutine 1\n";
        files::write(&path, format!("{old}{new}").as_bytes(), 0o600).unwrap();
        assert_eq!(last_words(&path, old.len() as u64).unwrap(), "discovery failed: address in use");
    }
}
