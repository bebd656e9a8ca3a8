//! Replaces several files, and can put them all back until it is told to keep them.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use quantize_graph::Result;
use tempfile::TempPath;

use super::Content;
use super::destination::{Destination, cannot_write, folder_of, temporary_beside, write_buffered, write_through};

/// Dropping it undoes what it wrote. Another thread may end it, also while this one waits on a pipe.
#[derive(Default)]
pub(crate) struct Transaction(Mutex<Changes>);

#[derive(Default)]
struct Changes {
    staged: Vec<Staged>,
    replaced: Vec<Replaced>,
    is_kept: bool,
}

/// The new content of a file, under a temporary name.
struct Staged {
    content: TempPath,
    file: PathBuf,
}

struct Replaced {
    file: PathBuf,
    /// What it held, if it was there.
    old_content: Option<TempPath>,
}

impl Transaction {
    /// Streams cannot be taken back, so they wait until every file is staged.
    pub fn write<C: Content + ?Sized>(&self, files: &[(&Path, &C)]) -> Result<()> {
        let mut streams = Vec::new();
        for &(path, bytes) in files {
            match Destination::of(path)? {
                Destination::File(file) => {
                    self.changes().stage(file, bytes).map_err(|fail| cannot_write(path, fail))?
                }
                Destination::Stream(stream) => streams.push((path, stream, bytes)),
            }
        }
        for (path, stream, bytes) in streams {
            write_through(&stream, bytes).map_err(|error| cannot_write(path, error))?;
        }
        let mut changes = self.changes();
        for Staged { content, file } in std::mem::take(&mut changes.staged) {
            changes.replace(&file, content).map_err(|error| cannot_write(&file, error))?;
        }
        Ok(())
    }

    pub fn keep(&self) {
        *self.changes() = Changes { is_kept: true, ..Changes::default() };
    }

    /// Undoes it and ends the process, unless it was kept.
    pub fn abort(&self, status: u8) {
        let mut changes = self.changes();
        if !changes.is_kept {
            changes.undo();
            std::process::exit(status.into());
        }
    }

    fn changes(&self) -> MutexGuard<'_, Changes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.changes().undo();
    }
}

impl Changes {
    fn stage(&mut self, file: PathBuf, bytes: &(impl Content + ?Sized)) -> io::Result<()> {
        let (opened, content) = temporary_beside(&file)?.into_parts();
        write_buffered(&opened, bytes)?;
        if let Ok(existing) = fs::metadata(&file) {
            opened.set_permissions(existing.permissions())?;
        }
        self.staged.push(Staged { content, file });
        Ok(())
    }

    fn replace(&mut self, file: &Path, content: TempPath) -> io::Result<()> {
        let old_content = file.exists().then(|| second_name(file)).transpose()?;
        content.persist(file)?;
        self.replaced.push(Replaced { file: file.to_owned(), old_content });
        Ok(())
    }

    /// There is already a failure to report, so one more here goes unsaid.
    fn undo(&mut self) {
        self.staged.clear();
        for Replaced { file, old_content } in self.replaced.drain(..) {
            let _ = match old_content {
                Some(old_content) => old_content.persist(file).map_err(io::Error::from),
                None => fs::remove_file(file),
            };
        }
    }
}

/// A hard link, or a copy on a disk that has none, such as a memory card.
fn second_name(file: &Path) -> io::Result<TempPath> {
    let link = tempfile::Builder::new().make_in(folder_of(file), |name| fs::hard_link(file, name));
    if let Ok(link) = link {
        return Ok(link.into_temp_path());
    }
    let copy = temporary_beside(file)?.into_temp_path();
    fs::copy(file, &copy).map(|_| copy)
}
