//! The ZIP archive that may follow a model, holding such files as its labels.

use std::io::{Cursor, Read};

use bytes::Bytes;
use quantize_graph::{Error, Result};
use zip::ZipArchive;

const MAX_UNPACKED_GIB: u64 = 1;

pub(super) fn appended_files(model: &[u8]) -> Result<Vec<(String, Bytes)>> {
    // Weights can hold an archive's signature by chance, so only a directory that can be read shows that there is one.
    let Ok(archive) = ZipArchive::new(Cursor::new(model)) else { return Ok(Vec::new()) };
    unpack(archive).map_err(|error| {
        Error::model(format!("the archive at the end of the model cannot be read: {error}"))
            .help("copy or download it again")
    })
}

fn unpack(mut archive: ZipArchive<Cursor<&[u8]>>) -> std::io::Result<Vec<(String, Bytes)>> {
    let (mut files, mut total) = (Vec::new(), 0_u64);
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let (name, size) = (entry.name().to_owned(), entry.size());
        total = total.saturating_add(size);
        if total > MAX_UNPACKED_GIB << 30 {
            let excess = format!("it unpacks to at least {total} bytes; the limit is {MAX_UNPACKED_GIB} GiB");
            return Err(std::io::Error::other(excess));
        }
        // Reading past the stated size is what checks the checksum.
        let mut data = Vec::new();
        if entry.take(size + 1).read_to_end(&mut data)? as u64 != size {
            return Err(std::io::Error::other(format!("{name} is not of its stated size")));
        }
        files.push((name, data.into()));
    }
    Ok(files)
}
