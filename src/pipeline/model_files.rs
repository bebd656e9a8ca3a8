//! The files that a model is saved as, which the end of their name decides.

use std::borrow::Cow;
use std::io::Read;
use std::path::{Path, PathBuf};

use quantize_graph::{Error, Result};
use quantize_targets::CArray;

use super::Conversion;
use crate::error::cannot_read;
use crate::files::open_text;
use crate::language::no_bundle;

pub(crate) enum ModelFiles {
    Flatbuffer(PathBuf),
    /// A C array, and a header that declares it.
    Source {
        source: PathBuf,
        header: PathBuf,
    },
    /// A C array in a header.
    Header(PathBuf),
    /// For LiteRT-LM.
    Bundle(PathBuf),
}

impl ModelFiles {
    /// Refuses to replace a header that is the user's own.
    pub fn at(path: &Path) -> Result<Self> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("c" | "cc" | "cpp" | "cxx") => {
                let header = path.with_extension("h");
                CArray::check_includable(&file_name(&header))?;
                check_is_ours(&header)?;
                Ok(Self::Source { source: path.to_owned(), header })
            }
            Some("h" | "hh" | "hpp") => check_is_ours(path).map(|()| Self::Header(path.to_owned())),
            Some("litertlm") => Ok(Self::Bundle(path.to_owned())),
            _ => Ok(Self::Flatbuffer(path.to_owned())),
        }
    }

    pub fn paths(&self) -> Vec<&Path> {
        match self {
            Self::Flatbuffer(path) | Self::Header(path) | Self::Bundle(path) => vec![path],
            Self::Source { source, header } => vec![source, header],
        }
    }

    /// What each of [`Self::paths`] is to hold.
    pub fn contents<'m>(&self, conversion: &'m Conversion) -> Result<Vec<Cow<'m, [u8]>>> {
        let model = conversion.model();
        let array = CArray::new(&self.paths()[0].file_stem().unwrap_or_default().to_string_lossy(), model);
        let texts = match self {
            Self::Flatbuffer(_) => return Ok(vec![model.into()]),
            Self::Bundle(_) => {
                return Ok(vec![[conversion.bundle_opening().ok_or_else(no_bundle)?, model].concat().into()]);
            }
            Self::Source { header, .. } => vec![array.source(&file_name(header))?, array.header()],
            Self::Header(_) => vec![array.whole_header()],
        };
        Ok(texts.into_iter().map(|text| text.into_bytes().into()).collect())
    }
}

fn file_name(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

fn check_is_ours(header: &Path) -> Result<()> {
    if !header.is_file() {
        return Ok(());
    }
    let mut start = Vec::new();
    let length = CArray::FIRST_LINE.len() as u64;
    open_text(header)?.take(length).read_to_end(&mut start).map_err(|error| cannot_read(header, error))?;
    if start.is_empty() || start == CArray::FIRST_LINE.as_bytes() {
        return Ok(());
    }
    Err(Error::io(format!("cannot write {}: it is a header that quantize did not write", header.display()))
        .help("choose another name, or move that header away"))
}
