//! Finds the sample that a name in a table of labels stands for.
//!
//! A file goes by its path, or by any end of it, with its extension or without. Of several files that a name fits, it
//! means the one that it fits best: by the longer path, then with the extension, then letter for letter.

use std::collections::HashMap;
use std::path::Path;

use itertools::Itertools;

use crate::samples::origin::SampleFile;
use crate::samples::spelling::folded;

/// More folders than this do not tell two samples apart.
const MAX_DEPTH: usize = 32;

/// How well a name fits a file. Greater is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fit {
    shared_folders: usize,
    pub has_extension: bool,
    is_exact: bool,
}

struct Name {
    /// Folded, the innermost first.
    folders: Vec<String>,
    file: String,
}

impl Name {
    fn of(path: &str) -> Self {
        let mut parts = path.rsplit(['/', '\\']).filter(|part| !["", "."].contains(part));
        Self {
            file: parts.next().unwrap_or("").to_owned(),
            folders: parts.take_while(|part| *part != "..").map(folded).collect(),
        }
    }

    fn stem(&self) -> &str {
        Path::new(&self.file).file_stem().and_then(|stem| stem.to_str()).unwrap_or("")
    }
}

/// A spreadsheet turns `007` into `7`.
fn key(stem: &str, folders: &[String]) -> String {
    let is_number = stem.bytes().all(|byte| byte.is_ascii_digit());
    let stem = if is_number { stem.trim_start_matches('0').to_owned() } else { folded(stem) };
    [stem].iter().chain(folders).join("/")
}

pub(super) struct FileNames {
    /// With all of their folders, and how many of those lie within the one that was given.
    names: Vec<(Name, usize)>,
    by_end: HashMap<String, Vec<usize>>,
}

impl FileNames {
    pub fn new(files: &[SampleFile<'_>]) -> Self {
        let (mut names, mut by_end) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for (place, SampleFile { origin, .. }) in files.iter().enumerate() {
            let name = Name::of(&origin.folder.join(&origin.file).to_string_lossy());
            let inner = origin.file.iter().count().saturating_sub(1).min(name.folders.len());
            for depth in (0..=inner).filter(|_| !name.file.is_empty()) {
                by_end.entry(key(name.stem(), &name.folders[..depth])).or_default().push(place);
            }
            names.push((name, inner));
        }
        Self { names, by_end }
    }

    /// The places of the files that `text` fits best.
    pub fn find(&self, text: &str) -> Vec<(usize, Fit)> {
        let given = Name::of(text);
        if given.file.is_empty() {
            return Vec::new();
        }
        for depth in (0..=given.folders.len().min(MAX_DEPTH)).rev() {
            let keys = [given.file.as_str(), given.stem()].map(|stem| key(stem, &given.folders[..depth]));
            let places = keys.iter().dedup().filter_map(|key| self.by_end.get(key)).flatten();
            let best =
                places.filter_map(|&place| Some((place, self.fit(&given, place)?))).max_set_by_key(|found| found.1);
            if !best.is_empty() {
                return best;
            }
        }
        Vec::new()
    }

    /// `cats/1.jpg` does not fit `dogs/1.jpg`. Outside the given folder, paths may differ: it may have been moved.
    fn fit(&self, given: &Name, place: usize) -> Option<Fit> {
        let (name, inner) = &self.names[place];
        let shared_folders = given.folders.iter().zip(&name.folders).take_while(|(a, b)| a == b).count();
        let has_extension = folded(&given.file) == folded(&name.file);
        let is_exact = given.file == name.file || given.file == name.stem();
        (shared_folders >= given.folders.len().min(*inner)).then_some(Fit { shared_folders, has_extension, is_exact })
    }
}
