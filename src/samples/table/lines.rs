//! What a table's text passes through on its way to the parser.

use std::io::{self, Read};

/// Ends every line with `\n` alone, which is all that the parser counts.
pub(super) struct UnixLines<R> {
    text: R,
    is_after_return: bool,
}

impl<R> UnixLines<R> {
    pub fn new(text: R) -> Self {
        Self { text, is_after_return: false }
    }
}

impl<R: Read> Read for UnixLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (length, mut kept) = (self.text.read(buffer)?, 0);
            for place in 0..length {
                let byte = buffer[place];
                if !(self.is_after_return && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.is_after_return = byte == b'\r';
            }
            if kept > 0 || length == 0 {
                return Ok(kept);
            }
        }
    }
}

pub(super) const MAX_LINE_BYTES: usize = 64 << 20;
pub(super) const MAX_COLUMNS: usize = 4_000_000;

/// Feigns the end of the text once a line is past a limit, since the parser would keep all of it.
pub(super) struct Metered<R> {
    text: R,
    delimiter: u8,
    bytes: usize,
    delimiters: usize,
}

impl<R> Metered<R> {
    pub fn new(text: R, delimiter: u8) -> Self {
        Self { text, delimiter, bytes: 0, delimiters: 0 }
    }

    pub fn begin_line(&mut self) {
        (self.bytes, self.delimiters) = (0, 0);
    }

    pub fn is_past_limit(&self) -> bool {
        self.bytes > MAX_LINE_BYTES || self.delimiters > MAX_COLUMNS
    }
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = if self.is_past_limit() { 0 } else { self.text.read(buffer)? };
        self.bytes += length;
        self.delimiters += buffer[..length].iter().filter(|&&byte| byte == self.delimiter).count();
        Ok(length)
    }
}
