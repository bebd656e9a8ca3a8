//! The ZIP archive that may follow a model, holding such files as its labels.

use std::io::{Cursor, Read};

use bytes::Bytes;
use quantize_graph::{Error, Result};

const MAX_UNPACKED_BYTES: u64 = 1 << 30;

pub(super) fn appended_files(model: &[u8]) -> Result<Vec<(String, Bytes)>> {
    if !ends_with_archive(model) {
        return Ok(Vec::new());
    }
    unpack(model).map_err(|error| {
        Error::model(format!("the archive at the end of the model cannot be read: {error}"))
            .help("copy or download it again")
    })
}

/// An archive ends with a 22-byte record, whose last field is the length of the comment after it.
fn ends_with_archive(bytes: &[u8]) -> bool {
    let closes =
        |(record, comment): (&[u8], u16)| record.starts_with(b"PK\x05\x06") && record.ends_with(&comment.to_le_bytes());
    bytes.windows(22).rev().zip(0..=u16::MAX).any(closes)
}

fn unpack(model: &[u8]) -> std::io::Result<Vec<(String, Bytes)>> {
    let mut archive = zip::ZipArchive::new(Cursor::new(model))?;
    let (mut files, mut room) = (Vec::new(), MAX_UNPACKED_BYTES);
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let (name, size) = (entry.name().to_owned(), entry.size());
        room = room.checked_sub(size).ok_or_else(|| std::io::Error::other("it unpacks to over 1 GB"))?;
        // Reading past the stated size is what checks the checksum.
        let mut data = Vec::new();
        if entry.take(size + 1).read_to_end(&mut data)? as u64 != size {
            return Err(std::io::Error::other(format!("{name} is not of its stated size")));
        }
        files.push((name, data.into()));
    }
    Ok(files)
}
