//! Tells what kind of samples a file holds, and finds those in a folder.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ::image::ImageFormat;
use quantize_graph::{Error, Result, Warning};
use walkdir::{DirEntry, WalkDir};

use super::{image, npy};
use crate::error::{cannot_read, counted};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Npy,
    Npz,
    Image,
    Sound,
    Other,
}

impl Kind {
    /// By content, or else by name, so that a damaged file is not mistaken for a stray one.
    pub fn of(path: &Path) -> Result<Self> {
        // What is read from a pipe is gone.
        if !path.metadata().map_err(|error| cannot_read(path, error))?.is_file() {
            return Ok(Self::by_name(path));
        }
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| file.take(npy::MAGIC.len() as u64).read_to_end(&mut start));
        read.map_err(|error| cannot_read(path, error))?;
        Ok(match Self::by_name(path) {
            _ if start == npy::MAGIC => Self::Npy,
            Self::Other if image::is_image(path) => Self::Image,
            kind => kind,
        })
    }

    fn by_name(path: &Path) -> Self {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str() {
            Some("npy") => Self::Npy,
            Some("npz") => Self::Npz,
            Some("wav" | "wave") => Self::Sound,
            _ if ImageFormat::from_extension(&extension).is_some_and(|format| format.reading_enabled()) => Self::Image,
            _ => Self::Other,
        }
    }
}

/// Whether it is named like an array, an image or a sound.
pub(super) fn is_sample_name(path: &Path) -> bool {
    Kind::by_name(path) != Kind::Other
}

pub(super) fn is_sound_name(path: &Path) -> bool {
    Kind::by_name(path) == Kind::Sound
}

/// The arrays, and the images or else the sounds, in `folder` and below, sorted by path. A warning counts the others.
pub(super) fn list(folder: &Path, warnings: &mut Vec<Warning>) -> Result<Vec<(PathBuf, Kind)>> {
    let (mut files, mut strays) = (Vec::new(), Vec::new());
    let walk = WalkDir::new(folder).follow_links(true).sort_by_file_name().min_depth(1).into_iter();
    for entry in walk.filter_entry(|entry| !(entry.file_type().is_dir() && is_hidden(entry))) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) if is_hidden(&entry) || !entry.file_type().is_file() => strays.push(entry.into_path()),
            Ok(entry) => match Kind::by_name(entry.path()) {
                Kind::Other => files.push((entry.path().to_owned(), Kind::of(entry.path()).unwrap_or(Kind::Other))),
                kind => files.push((entry.into_path(), kind)),
            },
            Err(error) => {
                let path = error.path().unwrap_or(folder).to_owned();
                // A link that loops or leads nowhere is a stray, unless it is named like a sample.
                match error.into_io_error().filter(|_| !path.is_symlink() || is_sample_name(&path)) {
                    Some(error) => return Err(cannot_read(&path, error)),
                    None => strays.push(path),
                }
            }
        }
    }
    let has_images = files.iter().any(|(_, kind)| *kind == Kind::Image);
    strays.extend(
        files
            .extract_if(.., |(_, kind)| *kind == Kind::Other || (has_images && *kind == Kind::Sound))
            .map(|(path, _)| path),
    );
    strays.sort();

    let skipped = stray_warning(strays.iter().map(|path| path.strip_prefix(folder).unwrap_or(path)).collect());
    if files.is_empty() {
        let error = Error::data(format!("there are no samples in {}", folder.display()))
            .help("put .npy or .npz arrays there, .wav files, or JPEG, PNG, BMP, GIF, TIFF or WebP images");
        return Err(skipped.details.iter().map(|name| format!("skipped {name}")).fold(error, Error::detail));
    }
    warnings.extend((!strays.is_empty()).then_some(skipped));
    Ok(files)
}

/// `files` are relative to the folder that was given. Its own path stays out, since warnings end up in reports.
pub(super) fn stray_warning(files: Vec<&Path>) -> Warning {
    Warning::new(format!("skipped {} among the samples", counted(files.len(), "stray file")))
        .listing(files.iter().map(|file| file.display().to_string()))
}

fn is_hidden(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    name.starts_with('.') || ["__MACOSX", "@eaDir"].contains(&&*name)
}
