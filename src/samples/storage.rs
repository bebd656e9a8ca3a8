//! Where an array's bytes are. Files are read piece by piece, so that memory does not grow with them.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use quantize_graph::{Error, Result};

use crate::error::cannot_read;

#[derive(Clone, Debug)]
pub(super) enum Storage {
    Memory(Bytes),
    /// Opened for each read: a folder may hold more files than a process can keep open.
    File {
        path: Arc<Path>,
        start: u64,
    },
    Spooled {
        spool: Arc<Spool>,
        start: u64,
    },
}

impl Storage {
    pub fn read(&self, offset: usize, length: usize) -> Result<Bytes> {
        let read = |mut file: &File, start: u64| {
            let mut bytes = vec![0; length];
            file.seek(SeekFrom::Start(start + offset as u64))?;
            file.read_exact(&mut bytes).map(|()| Bytes::from(bytes))
        };
        match self {
            Self::Memory(bytes) => Ok(bytes.slice(offset..offset + length)),
            Self::File { path, start } => {
                File::open(path).and_then(|file| read(&file, *start)).map_err(|error| cannot_read(path, error))
            }
            Self::Spooled { spool, start } => spool.with_file(|file| read(file, *start)),
        }
    }
}

/// One nameless temporary file, made on first use, for arrays that cannot be read in place.
#[derive(Debug, Default)]
pub(super) struct Spool(Mutex<Option<File>>);

impl Spool {
    /// Stores `pieces` one after the other, and tells where they went and how many bytes they were.
    pub fn append<B: AsRef<[u8]>>(
        self: &Arc<Self>,
        pieces: impl IntoIterator<Item = Result<B>>,
    ) -> Result<(Storage, u64)> {
        self.with_file(|file| {
            let start = file.seek(SeekFrom::End(0))?;
            let mut writer = BufWriter::new(file);
            for piece in pieces {
                match piece {
                    Ok(piece) => writer.write_all(piece.as_ref())?,
                    Err(error) => return Ok(Err(error)),
                }
            }
            Ok(Ok((Storage::Spooled { spool: self.clone(), start }, writer.stream_position()? - start)))
        })?
    }

    fn with_file<T>(&self, work: impl FnOnce(&mut File) -> io::Result<T>) -> Result<T> {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let file = slot.take().map_or_else(tempfile::tempfile, Ok);
        file.and_then(|file| work(slot.insert(file))).map_err(|error| {
            Error::io(format!("cannot keep samples in a temporary file: {error}"))
                .help("free some space, or set TMPDIR to a larger disk")
        })
    }
}
