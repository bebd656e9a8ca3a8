//! Reads text, and writes files: all of them whole, or none.

mod destination;
mod transaction;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

pub(crate) use destination::{check_destinations, is_standard_output};
use encoding_rs_io::DecodeReaderBytesBuilder;
use quantize_graph::Result;
pub(crate) use transaction::Transaction;

use crate::error::cannot_read;

/// A file's bytes, turned into UTF-8 if a byte-order mark says that they are something else.
pub(crate) fn open_text(path: &Path) -> Result<impl Read + use<>> {
    let file = File::open(path).map_err(|error| cannot_read(path, error))?;
    Ok(DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(file))
}

/// What goes into a file. It need not be in memory as a whole.
pub(crate) trait Content {
    fn write_to(&self, writer: &mut dyn Write) -> io::Result<()>;
}

impl Content for [u8] {
    fn write_to(&self, writer: &mut dyn Write) -> io::Result<()> {
        writer.write_all(self)
    }
}

/// Writes all of `files` or none, and never over one of `inputs`.
pub(crate) fn save<C: Content + ?Sized>(files: &[(&Path, &C)], inputs: &[PathBuf]) -> Result<()> {
    check_destinations(files.iter().map(|(path, _)| *path), inputs)?;
    let transaction = Transaction::default();
    transaction.write(files)?;
    transaction.keep();
    Ok(())
}
