//! Text in rows and cells, as people and spreadsheets save it. Only one row is held at a time.

use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use csv::{ByteRecord, ReaderBuilder, StringRecord};
use itertools::Itertools;
use quantize_graph::{Error, Result};

use super::cell::Cell;
use super::delimiter::{self, Contents};
use super::lines::{MAX_COLUMNS, MAX_LINE_BYTES, Metered, UnixLines};
use crate::error::cannot_read;
use crate::files::open_text;

/// How much of a file is looked at to tell its delimiter.
const START_BYTES: u64 = 1 << 20;
/// How far down a file its headings are looked for.
const HEAD_ROWS: usize = 100;
const HEAD_BYTES: usize = 16 << 20;
/// A line that follows the file's own. It turns up inside a cell if a quote was left open.
const LAST_LINE: &[u8] = b"\n\x04\n";
/// Files that were joined have one in the middle.
const BYTE_ORDER_MARK: char = '\u{feff}';
const SPREADSHEETS: [&str; 5] = ["xlsx", "xlsm", "xls", "ods", "numbers"];

#[derive(Clone, Debug)]
pub(in crate::samples) struct Row {
    /// Counted from 1.
    pub line: u64,
    cells: StringRecord,
    /// Whether it starts with `# `. Such a row holds no data, but may hold headings.
    pub is_comment: bool,
}

impl Row {
    /// Trimmed, and empty past the end.
    pub fn text(&self, column: usize) -> &str {
        let text = self
            .cells
            .get(column)
            .unwrap_or("")
            .trim_matches(|c: char| c.is_whitespace() || c == '"' || c == BYTE_ORDER_MARK);
        if column == 0 { text.strip_prefix("# ").unwrap_or(text).trim_start() } else { text }
    }

    pub fn cell(&self, column: usize) -> Cell {
        Cell::of(self.text(column))
    }

    pub fn texts(&self) -> impl DoubleEndedIterator<Item = &str> + ExactSizeIterator + Clone {
        (0..self.cells.len()).map(|column| self.text(column))
    }

    pub fn cells(&self) -> impl DoubleEndedIterator<Item = Cell> + ExactSizeIterator + Clone {
        self.texts().map(Cell::of)
    }

    /// Up to its last cell that is not empty.
    pub fn width(&self) -> usize {
        self.texts().rposition(|text| !text.is_empty()).map_or(0, |last| last + 1)
    }

    pub fn filled(&self) -> usize {
        self.texts().filter(|text| !text.is_empty()).count()
    }

    /// With an empty cell before the others.
    pub fn indented(&self) -> Self {
        Self { cells: std::iter::once("").chain(self.texts()).collect(), ..*self }
    }

    pub fn fault(&self, column: usize, fault: &str) -> Error {
        Error::data(format!("line {}, column {}: \"{}\" {fault}", self.line, column + 1, shortened(self.text(column))))
    }
}

pub(in crate::samples) fn shortened(text: &str) -> String {
    text.chars().take(40).collect()
}

/// The rows of a file, less empty ones.
pub(in crate::samples) struct Rows {
    path: PathBuf,
    delimiter: u8,
    reader: csv::Reader<Metered<Box<dyn Read>>>,
}

pub(super) fn parser(delimiter: u8) -> ReaderBuilder {
    let mut parser = ReaderBuilder::new();
    parser.has_headers(false).flexible(true).delimiter(delimiter);
    parser
}

impl Rows {
    pub fn open(path: &Path, contents: Contents) -> Result<Self> {
        if path.extension().is_some_and(|end| SPREADSHEETS.iter().any(|known| end.eq_ignore_ascii_case(known))) {
            return Err(Error::data("it is a spreadsheet, not text").help("save it as CSV, in UTF-8"));
        }
        let (mut text, mut start) = (UnixLines::new(open_text(path)?), Vec::new());
        text.by_ref().take(START_BYTES).read_to_end(&mut start).map_err(|error| cannot_read(path, error))?;
        let delimiter = delimiter::of(&start, contents);
        let text: Box<dyn Read> = Box::new(Cursor::new(start).chain(text).chain(LAST_LINE));
        Ok(Self {
            path: path.to_owned(),
            delimiter,
            reader: parser(delimiter).from_reader(Metered::new(text, delimiter)),
        })
    }

    pub fn is_spaced(&self) -> bool {
        self.delimiter == b' '
    }

    /// Takes the first rows, among which are any titles and headings.
    pub fn head(&mut self) -> Result<Vec<Row>> {
        let (mut head, mut bytes) = (Vec::new(), 0);
        while head.len() < HEAD_ROWS
            && (bytes < HEAD_BYTES || head.len() < 3)
            && let Some(row) = self.read()?
        {
            bytes += row.cells.as_slice().len() + row.cells.len() * size_of::<usize>();
            head.push(row);
        }
        Ok(head)
    }

    fn read(&mut self) -> Result<Option<Row>> {
        while let Some((line, record)) = self.read_record()? {
            let mut cells = StringRecord::from_byte_record_lossy(record);
            if self.delimiter == b' ' {
                cells = cells.iter().filter(|cell| !cell.is_empty()).collect();
            } else if cells.iter().any(is_quoted_after_space) {
                cells = rejoined(&cells, self.delimiter).ok_or_else(|| open_quote(line))?;
            }
            let first = cells.get(0).unwrap_or("").trim();
            let is_comment = first == "#" || first.starts_with("# ");
            if is_comment && self.delimiter == b' ' {
                cells = cells.iter().skip(1).collect();
            }
            let row = Row { line, cells, is_comment };
            if self.swallows_rows(&row) {
                return Err(open_quote(line));
            }
            if row.width() > 0 {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }

    /// With the line on which it starts.
    fn read_record(&mut self) -> Result<Option<(u64, ByteRecord)>> {
        let mut record = ByteRecord::new();
        self.reader.get_mut().begin_line();
        let is_read =
            self.reader.read_byte_record(&mut record).map_err(|error| cannot_read(&self.path, error.into()))?;
        let breaks = record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        let line_if_unended = self.reader.position().line() - breaks;
        if self.reader.get_ref().is_past_limit() {
            let limit = format!("{} MiB and {MAX_COLUMNS} columns", MAX_LINE_BYTES >> 20);
            let message = format!("line {line_if_unended} is too long: the limit is {limit}");
            let error = Error::data(message).help("put one sample on each line, or save them with np.save");
            return Err(if breaks > 0 { open_quote(line_if_unended) } else { error });
        }
        if record.as_slice().ends_with(LAST_LINE) {
            return Err(open_quote(line_if_unended));
        }
        Ok((is_read && record.as_slice() != LAST_LINE.trim_ascii()).then(|| (line_if_unended - 1, record)))
    }

    /// Whether a quote was only closed by chance, rows later: the lines inside it have numbers where the row has.
    fn swallows_rows(&self, row: &Row) -> bool {
        let mut lines = row.texts().filter(|text| text.contains('\n')).flat_map(str::lines).peekable();
        if lines.peek().is_none() {
            return false;
        }
        let numeric = row.cells().positions(Cell::is_numeric).collect_vec();
        lines.any(|line| {
            let cells = line.split(char::from(self.delimiter)).map(|text| Cell::of(text.trim())).collect_vec();
            let has_number = |&column: &usize| cells.get(column).is_some_and(|cell| cell.is_numeric());
            cells.len() > 1 && !numeric.is_empty() && numeric.iter().all(has_number)
        })
    }
}

impl Iterator for Rows {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        self.read().transpose()
    }
}

fn open_quote(line: u64) -> Error {
    Error::data(format!("line {line} opens a quote that it does not close")).help("close the quote, or remove it")
}

/// As in `1, "a, b"`, where the parser sees no quote.
fn is_quoted_after_space(cell: &str) -> bool {
    cell.starts_with(' ') && cell.trim_start().starts_with('"')
}

/// Puts such cells together again, unless a quote stays open.
fn rejoined(cells: &StringRecord, delimiter: u8) -> Option<StringRecord> {
    let (mut pieces, mut whole) = (cells.iter(), StringRecord::new());
    while let Some(first) = pieces.next() {
        let (mut cell, mut quotes) = (first.to_owned(), first.matches('"').count());
        while is_quoted_after_space(first) && quotes % 2 == 1 {
            let piece = pieces.next()?;
            cell.push(char::from(delimiter));
            cell.push_str(piece);
            quotes += piece.matches('"').count();
        }
        whole.push_field(&cell);
    }
    Some(whole)
}
