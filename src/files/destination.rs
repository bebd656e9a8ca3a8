//! Where the bytes for a path end up, and whether they can and may.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf, is_separator};

use quantize_graph::{Error, Result};
use same_file::is_same_file;
use tempfile::NamedTempFile;

use super::Content;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;
/// What an earlier run wrote into a folder of inputs has not become an input.
const PRODUCT_EXTENSIONS: [&str; 9] = ["tflite", "c", "cc", "cpp", "cxx", "h", "hh", "hpp", "html"];

#[derive(PartialEq)]
pub(super) enum Destination {
    /// A file that is replaced, or made: by its one true path, with no links in it.
    File(PathBuf),
    /// A pipe, a device, or a file that the caller opened for us, such as `/dev/stdout`. It is written through.
    Stream(PathBuf),
}

impl Destination {
    /// Follows links one at a time, since the last may dangle.
    pub fn of(path: &Path) -> Result<Self> {
        let mut target = path.to_owned();
        for _ in 0..=MAX_LINKS {
            let Some(name) = file_name(&target).filter(|_| !target.is_dir()) else {
                return Err(refusal(path, "it names a folder").help("give the name of a file"));
            };
            let Some(folder) = folder_of(&target).canonicalize().ok().filter(|folder| folder.is_dir()) else {
                let fault = format!("there is no folder {}", folder_of(&target).display());
                return Err(refusal(path, fault).help("create the folder first"));
            };
            let whole = folder.join(name);
            match fs::symlink_metadata(&whole) {
                Ok(_) if holds_descriptors(&folder) => return Ok(Self::Stream(whole)),
                Ok(entry) if entry.is_symlink() => {
                    target = folder.join(fs::read_link(&whole).map_err(|error| cannot_write(path, error))?);
                }
                Ok(entry) if !entry.is_file() => return Ok(Self::Stream(whole)),
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(cannot_write(path, error)),
                _ => return Ok(Self::File(whole)),
            }
        }
        Err(refusal(path, format!("it leads through more than {MAX_LINKS} links")).help("mend the loop among them"))
    }

    fn path(&self) -> &Path {
        match self {
            Self::File(path) | Self::Stream(path) => path,
        }
    }

    fn is_same_as(&self, other: &Self) -> bool {
        (self == other || is_one_file(self.path(), other.path())) && self.path() != Path::new("/dev/null")
    }
}

/// Refuses paths that cannot be written, that mean the same file, or that are one of `inputs` or a part of one.
pub(crate) fn check_destinations<'p>(paths: impl IntoIterator<Item = &'p Path>, inputs: &[PathBuf]) -> Result<()> {
    let mut earlier: Vec<(&Path, Destination)> = Vec::new();
    for path in paths {
        let destination = Destination::of(path)?;
        if let Some((other, _)) = earlier.iter().find(|(_, other)| other.is_same_as(&destination)) {
            let message = format!("one file would be written twice: as {} and as {}", other.display(), path.display());
            return Err(Error::options(message).help("give each file its own name"));
        }
        if let Some(input) = inputs.iter().find(|input| is_part_of(destination.path(), input)) {
            let fault = format!("that would overwrite the input {}", input.display());
            return Err(refusal(path, fault).help("choose another name"));
        }
        if let Destination::File(file) = &destination {
            // Permissions do not tell the whole story: a disk may be read-only, or not take files at all.
            tempfile::tempfile_in(folder_of(file)).map_err(|error| cannot_write(path, error))?;
        }
        earlier.push((path, destination));
    }
    Ok(())
}

/// Whether `path` is `/dev/stdout`, by any spelling.
pub(crate) fn is_standard_output(path: &Path) -> bool {
    matches!(Destination::of(path), Ok(Destination::Stream(stream)) if is_descriptor(&stream, "1"))
}

/// Our own standard streams are written as they are, since a second opening would have its own place in a file.
pub(super) fn write_through(stream: &Path, content: &(impl Content + ?Sized)) -> io::Result<()> {
    if is_descriptor(stream, "1") {
        write_buffered(io::stdout(), content)
    } else if is_descriptor(stream, "2") {
        write_buffered(io::stderr(), content)
    } else {
        write_buffered(File::options().append(true).open(stream)?, content)
    }
}

pub(super) fn write_buffered(writer: impl Write, content: &(impl Content + ?Sized)) -> io::Result<()> {
    let mut writer = BufWriter::new(writer);
    content.write_to(&mut writer)?;
    writer.flush()
}

/// With the permissions of any new file, where a temporary one would be private.
pub(super) fn temporary_beside(file: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().make_in(folder_of(file), |name| File::create_new(name))
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Unlike `Path::file_name`, it sees that `reports/` and `reports/.` are folders.
fn file_name(path: &Path) -> Option<&Path> {
    let text = path.to_string_lossy();
    let is_folder = matches!(text.rsplit(is_separator).next(), Some("" | "."));
    if is_folder { None } else { path.file_name().map(Path::new) }
}

fn holds_descriptors(folder: &Path) -> bool {
    folder == Path::new("/dev/fd") || (folder.starts_with("/proc") && folder.ends_with("fd"))
}

fn is_descriptor(stream: &Path, number: &str) -> bool {
    Path::new("/dev/fd").canonicalize().is_ok_and(|ours| stream == ours.join(number))
}

/// Only plain files are opened to compare them: a pipe would wait for a writer.
fn is_one_file(a: &Path, b: &Path) -> bool {
    a.is_file() && b.is_file() && is_same_file(a, b).unwrap_or(false)
}

fn is_part_of(file: &Path, input: &Path) -> bool {
    let is_product = file.extension().is_some_and(|end| PRODUCT_EXTENSIONS.iter().any(|ours| end == *ours));
    let is_inside = input.canonicalize().is_ok_and(|top| file.starts_with(top));
    is_one_file(file, input) || (file.is_file() && is_inside && !is_product)
}

fn refusal(path: &Path, fault: impl std::fmt::Display) -> Error {
    Error::io(format!("cannot write {}: {fault}", path.display()))
}

pub(super) fn cannot_write(path: &Path, error: io::Error) -> Error {
    let help = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "free some space, or write to another disk"
        }
        ErrorKind::InvalidFilename => "choose a shorter, plainer name",
        ErrorKind::BrokenPipe => "let the program at the other end read all of it",
        _ => "write to another folder, or change this one's permissions",
    };
    // A temporary file's error names that file, which means nothing to the user.
    let cause = error.get_ref().map_or_else(|| error.to_string(), |_| error.kind().to_string());
    refusal(path, cause).help(help)
}
