//! What the fuzz targets share. They reach each parser as a user does, so they also test what consumes its result.

use std::fs;
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use quantize::{Binding, Data, Error, ErrorKind, Job, Model, Options, Scheme};
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

/// A valid file that `run` made.
pub fn seed(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name)
}

/// Writes a file in this process's temporary folder.
pub fn written(name: impl AsRef<Path>, bytes: &[u8]) -> PathBuf {
    static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
    let path = FOLDER.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

/// Input may be refused for any reason but a bug of ours.
pub fn judge<T>(result: Result<T, Error>) {
    if let Err(error) = result {
        assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
    }
}

pub fn options() -> Options {
    let mut options = Options::default();
    options.threads = Some(1);
    options
}

/// Imports, simplifies, exports and reads back.
pub fn convert(model: Model) {
    let mut options = options();
    options.scheme = Some(Scheme::Float32);
    judge(Job::new(model).options(options).convert());
}

/// Converts a model that is one file, unless it has lost the `magic` at `offset` that leads to its parser.
pub fn convert_file(bytes: &[u8], offset: usize, magic: &[u8]) {
    if bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic)) {
        convert(Model::from_bytes(bytes.to_vec()));
    }
}

/// Converts a copy of a seed that is a folder, with `bytes` in one file and the `others` unchanged.
pub fn convert_folder(folder: &str, (file, bytes): (&str, &[u8]), others: &[&str]) {
    for other in others {
        written(Path::new(folder).join(other), &fs::read(seed(folder).join(other)).unwrap());
    }
    let path = written(Path::new(folder).join(file), bytes);
    convert(Model::open(path.ancestors().find(|path| path.ends_with(folder)).unwrap()).unwrap());
}

/// Converts a copy of a seed that is a ZIP archive, with `bytes` in the member whose path ends in `member`.
pub fn convert_archive(archive: &str, (member, mut bytes): (&str, &[u8])) {
    let mut old = ZipArchive::new(fs::File::open(seed(archive)).unwrap()).unwrap();
    let mut new = ZipWriter::new(Cursor::new(Vec::new()));
    for place in 0..old.len() {
        let file = old.by_index_raw(place).unwrap();
        if file.name().ends_with(member) {
            new.start_file(file.name(), SimpleFileOptions::default()).unwrap();
            io::copy(&mut bytes, &mut new).unwrap();
        } else {
            new.raw_copy_file(file).unwrap();
        }
    }
    convert(Model::from_bytes(new.finish().unwrap().into_inner()));
}

/// A classifier of three numbers.
pub fn classifier() -> Model {
    Model::open(seed("classifier.onnx")).unwrap()
}

/// A job that feeds the samples at `path` to the [`classifier`].
pub fn classifying(path: PathBuf, options: Options) -> Job {
    let mut data = Data::new();
    data.add_path(Binding::Auto, path);
    Job::new(classifier()).options(options).data(data)
}
