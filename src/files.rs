//! Reads text, and writes files whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use quantize_graph::{Error, Result};
use same_file::is_same_file;
use tempfile::TempPath;

use crate::error::cannot_read;

/// A file's bytes, turned into UTF-8 if a byte-order mark says that they are something else.
pub(crate) fn open_text(path: &Path) -> Result<impl Read + use<>> {
    let file = File::open(path).map_err(|error| cannot_read(path, error))?;
    Ok(DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(file))
}

/// Refuses a destination that cannot be written, or that is one of `inputs` or a part of one.
pub(crate) fn check_destination(path: &Path, inputs: &[PathBuf]) -> Result<()> {
    let refuse = |fault: String, help| Err(Error::io(format!("cannot write {}: {fault}", path.display())).help(help));
    if path.is_dir() {
        return refuse("it is a folder".into(), "give the name of a file");
    }
    if !folder_of(path).is_dir() {
        return refuse(format!("there is no folder {}", folder_of(path).display()), "create the folder first");
    }
    // What an earlier run wrote into a folder of inputs has not become an input.
    let is_product = path.extension().is_some_and(|end| ["tflite", "cc", "h", "html"].iter().any(|ours| end == *ours));
    let real = path.canonicalize().ok().filter(|_| !is_product);
    let holds = |folder: &PathBuf| real.iter().any(|real| folder.canonicalize().is_ok_and(|top| real.starts_with(top)));
    match inputs
        .iter()
        .find(|input| path.is_file() && (input.is_file() && is_same_file(input, path).unwrap_or(false) || holds(input)))
    {
        Some(input) => refuse(format!("that would overwrite the input {}", input.display()), "choose another name"),
        None => Ok(()),
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Files that were written under temporary names. Dropping this removes them.
#[derive(Default)]
pub(crate) struct Staged(Vec<(TempPath, PathBuf)>);

impl Staged {
    pub fn add(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.write(path, bytes).map_err(|error| cannot_write(path, error))
    }

    fn write(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            // A device or a pipe must not be replaced by a file.
            return fs::write(path, bytes);
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let create = |name: &Path| File::create_new(name);
        let (mut file, temporary) = tempfile::Builder::new().make_in(folder_of(&path), create)?.into_parts();
        file.write_all(bytes)?;
        existing.map_or(Ok(()), |existing| file.set_permissions(existing.permissions()))?;
        self.0.push((temporary, path));
        Ok(())
    }

    /// Gives each file its real name.
    pub fn commit(self) -> Result<()> {
        self.0
            .into_iter()
            .try_for_each(|(file, path)| file.persist(&path).map_err(|fail| cannot_write(&path, fail.error)))
    }
}

/// Writes one file whole or not at all, and never over one of `inputs`.
pub(crate) fn save(path: &Path, bytes: &[u8], inputs: &[PathBuf]) -> Result<()> {
    check_destination(path, inputs)?;
    let mut staged = Staged::default();
    staged.add(path, bytes)?;
    staged.commit()
}

fn cannot_write(path: &Path, error: io::Error) -> Error {
    let help = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            "free some space, or write to another disk"
        }
        _ => "check the folder and its permissions",
    };
    Error::io(format!("cannot write {}: {error}", path.display())).help(help)
}
