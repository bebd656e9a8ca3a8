//! Finds the file that a tensor's `location` names.
//!
//! A model must not be able to copy the user's other files into its output. Links can arrive in the same archive as
//! the model, so they are trusted no more than the location is.

use std::path::{Component, Path, PathBuf};

use itertools::Itertools;
use quantize_graph::{Error, Result};

use crate::import::ModelSource;
use crate::import::source::read_file;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;
/// In hexadecimal digits: DVC's names, which are an MD5 less the two digits of their folder, and a SHA-256.
const DIGEST_LENGTHS: [usize; 2] = [30, 64];

/// The real path of the file, which may be beside the model or beside any link on the way to it.
pub(super) fn locate(source: &ModelSource, location: &str) -> Result<PathBuf> {
    let (Some(model), Some(given_folder)) = (source.path.as_deref(), source.folder()) else {
        return Err(Error::options(format!("its data is in the file {location}, but the model was given as bytes"))
            .help("give the model's path, or save it with its weights inside"));
    };
    let outside = || Error::model(format!("its data is in {location}, which leads outside the model's folder"));
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside().help("save the model again, with its data in its own folder"));
    }
    let real_model = model.canonicalize().unwrap_or_else(|_| model.to_owned());
    let mut found = Vec::new();
    for folder in folders(source) {
        let Some(data) = folder.join(location).canonicalize().ok().filter(|data| data.is_file()) else { continue };
        if !may_read(&data, &folder, &real_model) {
            return Err(outside()
                .detail(format!("a link leads from {} to {}", folder.join(location).display(), data.display()))
                .help("if that file holds the model's weights, put a copy of it in the link's place"));
        }
        found.push(data);
    }
    let Some((first, others)) = found.split_first() else {
        return Err(Error::io(format!("its data is in {location}, but {} has no such file", given_folder.display()))
            .help(format!("copy {location} into the model's folder")));
    };
    for other in others.iter().filter(|&other| other != first) {
        // Exporters give the data of every model the same name, and the wrong weights would load just as well.
        if read_file(other)? != read_file(first)? {
            return Err(Error::model(format!("its data is in {location}, and two different files have that name"))
                .detail(format!("{} and {}", first.display(), other.display()))
                .help("put a copy of the model, in place of a link, beside the file that belongs to it"));
        }
    }
    Ok(first.clone())
}

/// The real folders of the model's path, and of each path that it leads to as a link.
pub(super) fn folders(source: &ModelSource) -> Vec<PathBuf> {
    let given = source.path.as_ref().and_then(|path| std::path::absolute(path).ok());
    let paths = std::iter::successors(given, |path| Some(path.parent()?.join(path.read_link().ok()?)));
    paths.take(MAX_LINKS + 1).filter_map(|path| path.parent()?.canonicalize().ok()).unique().collect()
}

/// Whether `data`, which was found by its name in `folder`, can be taken to belong to `model`. All three are real paths.
fn may_read(data: &Path, folder: &Path, model: &Path) -> bool {
    let is_beside_model = data.starts_with(folder) || model.parent().is_some_and(|beside| data.starts_with(beside));
    // Whatever holds an unpacked model but not the link to it lies inside the archive that brought both.
    let common = model.ancestors().find(|ancestor| data.starts_with(ancestor));
    let shares_store = common.is_some_and(|store| !folder.starts_with(store));
    is_beside_model || shares_store || is_named_by_digest(data)
}

/// A cache names a file after its content, so a link to it can only be made by someone who was told of that content.
fn is_named_by_digest(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    DIGEST_LENGTHS.contains(&name.len()) && name.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}
