//! The files that an input's samples come from.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;

use super::order::Swap;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Origin {
    /// The folder that was given, or that holds the file that was. Both paths are empty for an array in memory.
    pub folder: Arc<Path>,
    /// Within that folder.
    pub file: PathBuf,
    /// Sorts it among all of a job's files as their numbers would: by source, then within it.
    pub numeric_place: (usize, usize),
}

impl Origin {
    /// The first folder on the path of the file.
    pub fn subfolder(&self) -> Option<&str> {
        self.file.parent()?.iter().next()?.to_str()
    }
}

/// A file, and the numbers of its samples.
pub(super) struct SampleFile<'a> {
    pub origin: &'a Origin,
    pub samples: Range<usize>,
}

pub(super) fn count(files: &[SampleFile<'_>]) -> usize {
    files.last().map_or(0, |file| file.samples.end)
}

/// Each file is a stream. Single frames that are handed over in memory, one after the other, are one stream too.
pub(super) fn streams(files: &[SampleFile<'_>]) -> Vec<Range<usize>> {
    let is_loose = |file: &SampleFile<'_>| file.origin.file.as_os_str().is_empty() && file.samples.len() == 1;
    let spans = files.iter().map(|file| (file.samples.clone(), is_loose(file)));
    let joined =
        spans.coalesce(
            |first, next| if first.1 && next.1 { Ok((first.0.start..next.0.end, true)) } else { Err((first, next)) },
        );
    joined.map(|(frames, _)| frames).collect()
}

/// The numbers of the samples, in the order that the numbers in their files' names would give them.
pub(super) fn in_numeric_order(files: &[SampleFile<'_>]) -> Vec<usize> {
    files.iter().sorted_by_key(|file| file.origin.numeric_place).flat_map(|file| file.samples.clone()).collect()
}

/// Shows that this is not the order in which they are read, if it is not.
pub(super) fn first_swap(files: &[SampleFile<'_>]) -> Option<Swap> {
    let mut neighbours = files.iter().map(|file| file.origin).tuple_windows();
    let (first, second) = neighbours.find(|(first, second)| first.numeric_place > second.numeric_place)?;
    Some(Swap { first_by_name: first.file.clone(), first_by_number: second.file.clone() })
}
