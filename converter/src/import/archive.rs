//! The members of a model that is a ZIP archive.

use std::io::{self, Cursor, Read};

use bytes::Bytes;
use quantize_graph::{Error, Result, storage};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::ModelSource;

/// The members that are read may unpack to this many times the size of the archive, or else to this many bytes.
const MAX_EXPANSION: u64 = 64;
const ALWAYS_ALLOWED_BYTES: u64 = 64 << 20;

pub(crate) struct Archive<'s> {
    source: &'s ModelSource,
    zip: ZipArchive<Cursor<&'s [u8]>>,
    limit: u64,
    unpacked: u64,
}

impl<'s> Archive<'s> {
    pub fn open(source: &'s ModelSource) -> Result<Self> {
        let zip = ZipArchive::new(Cursor::new(&source.bytes[..])).map_err(|error| damaged(source, error))?;
        let limit = (source.bytes.len() as u64 * MAX_EXPANSION).max(ALWAYS_ALLOWED_BYTES);
        Ok(Self { source, zip, limit, unpacked: 0 })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.zip.file_names()
    }

    /// Checks the member's checksum, and copies it only if it is compressed. The error for one that is too large has no remedy.
    pub fn member(&mut self, name: &str) -> Result<Option<Bytes>> {
        let (source, allowed) = (self.source, self.limit - self.unpacked);
        let member = match self.zip.by_name(name) {
            Err(ZipError::FileNotFound) => return Ok(None),
            member => member.map_err(|error| damaged(source, error))?,
        };
        let (start, is_stored) = (member.data_start() as usize, member.compression() == CompressionMethod::Stored);
        let (stated, mut reader, mut content) = (member.size(), member.take(allowed + 1), Vec::new());
        let size = match is_stored {
            _ if stated > allowed => Ok(stated),
            true => io::copy(&mut reader, &mut io::sink()),
            false => io::copy(&mut reader, &mut content),
        };
        let size = size.map_err(|error| damaged(source, error.into()))?;
        if size > allowed {
            let rule = format!(
                "the limit is {MAX_EXPANSION} times the archive, or {ALWAYS_ALLOWED_BYTES} bytes if that is more"
            );
            let message = format!("{name} unpacks to at least {size} bytes, over the limit of {allowed}");
            return Err(Error::unsupported(message).detail(rule));
        }
        self.unpacked += size;
        if !is_stored {
            return Ok(Some(content.into()));
        }
        let start = start.min(source.bytes.len() - size as usize);
        let content = source.bytes.slice(start..start + size as usize);
        storage::release(&content);
        Ok(Some(content))
    }
}

fn damaged(source: &ModelSource, error: ZipError) -> Error {
    let reason = if let ZipError::Io(cause) = &error { cause.to_string() } else { error.to_string() };
    Error::model(format!("{} is damaged or cut short: {reason}", source.name()))
        .help("copy or download the model again")
}
