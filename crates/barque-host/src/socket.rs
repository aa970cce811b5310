//! The agent's Unix socket, in a folder that only its owner can enter.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use tokio::net::{UnixListener, UnixStream};

use crate::{Error, On, files};

const NAME: &str = "agent.sock";

/// A socket's path may have only 107 bytes, and a data folder's may have more.
fn short_path(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{NAME}", folder.as_raw_fd()).into()
}

/// The caller must hold the agent's lock, since any socket already there is replaced.
pub fn listen(folder: &Path) -> Result<UnixListener, Error> {
    files::create_dir(folder)?;
    files::remove_tree(&folder.join(NAME))?;
    let handle = File::open(folder).on("open", folder)?;
    UnixListener::bind(short_path(&handle)).on("listen in", folder)
}

pub async fn connect(folder: &Path) -> Result<UnixStream, Error> {
    let handle = File::open(folder).on("open", folder)?;
    UnixStream::connect(short_path(&handle)).await.on("reach the agent in", folder)
}
