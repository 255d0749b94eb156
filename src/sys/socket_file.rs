//! The file of a bound Unix socket.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The file that binding made. Dropping this removes it, unless it has been replaced since.
pub(crate) struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
}

impl SocketFile {
    /// An abstract address has none.
    pub(super) fn at(path: &Path) -> Option<Self> {
        Some(Self {
            path: std::path::absolute(path).ok()?,
            identity: identity(path)?,
        })
    }

    /// Leaves the file to another process.
    pub(super) fn leave(mut self) {
        self.path.clear();
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::symlink_metadata(path)
        .ok()
        .map(|file| (file.dev(), file.ino()))
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(&self.path) == Some(self.identity)
            && let Err(error) = fs::remove_file(&self.path)
        {
            log!(
                warn,
                "cannot remove socket file {}: {error}",
                self.path.display()
            );
        }
    }
}
