//! Text in rows and columns, as people and spreadsheets save it.

use std::io::{Cursor, Read};
use std::path::Path;

use quantize_graph::{Error, Result};

use crate::error::cannot_read;
use crate::files::open_text;

/// How much of a file is looked at to tell its delimiter.
const HEAD_BYTES: u64 = 1 << 16;
/// The headings that mark a column of classes.
const LABEL_HEADINGS: [&str; 8] = ["label", "labels", "class", "class_id", "class id", "category", "target", "y"];

pub(super) struct Row {
    /// Counted from 1.
    pub line: u64,
    /// Trimmed, and without empty ones at the end.
    pub cells: Vec<String>,
}

impl Row {
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    pub fn label_column(&self) -> Option<usize> {
        LABEL_HEADINGS.iter().find_map(|name| self.cells.iter().position(|cell| cell.eq_ignore_ascii_case(name)))
    }

    pub fn fault(&self, column: usize, fault: &str) -> Error {
        let cell: String = self.cell(column).chars().take(40).collect();
        Error::data(format!("line {}, column {}: \"{cell}\" {fault}", self.line, column + 1))
    }
}

/// The rows of a file, less empty ones and comments.
pub(super) fn rows(path: &Path) -> Result<impl Iterator<Item = Result<Row>>> {
    let (mut text, mut head) = (open_text(path)?, Vec::new());
    text.by_ref().take(HEAD_BYTES).read_to_end(&mut head).map_err(|error| cannot_read(path, error))?;
    if head.contains(&0) {
        return Err(Error::data("it is not plain text").help("save it as CSV, in UTF-8"));
    }
    let delimiter = delimiter(&String::from_utf8_lossy(&head));
    let mut format = csv::ReaderBuilder::new();
    format.has_headers(false).flexible(true).delimiter(delimiter);
    let records = format.from_reader(Cursor::new(head).chain(text)).into_byte_records();
    let rows = records.map(move |record| {
        let record = record.map_err(|error| cannot_read(path, error.into()))?;
        let cell =
            |cell| String::from_utf8_lossy(cell).trim_matches(|c: char| c.is_whitespace() || c == '"').to_owned();
        let mut cells: Vec<_> = record.iter().filter(|cell| delimiter != b' ' || !cell.is_empty()).map(cell).collect();
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        Ok(Row { line: record.position().map_or(0, csv::Position::line), cells })
    });
    // A spreadsheet's #N/A is no comment.
    let is_idle = |row: &Row| row.cells.first().is_none_or(|first| first == "#" || first.starts_with("# "));
    Ok(rows.filter(move |row| !row.as_ref().is_ok_and(is_idle)))
}

/// The first delimiter that most of the text's lines have. The comma comes late, as it may be a decimal mark.
fn delimiter(head: &str) -> u8 {
    let lines = || head.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let most = |test: &dyn Fn(&str) -> bool| {
        let length = |lines: &mut dyn Iterator<Item = &str>| lines.map(str::len).sum::<usize>();
        2 * lines().filter(|line| test(line)).count() > lines().count()
            || 10 * length(&mut lines().filter(|line| test(line))) > 9 * length(&mut lines())
    };
    let ends_in_number = |line: &str| line.rsplit_once(' ').is_some_and(|(_, last)| last.parse::<f64>().is_ok());
    let marked = [b'\t', b';', b'|', b','].into_iter().find(|&mark| most(&|line| line.contains(char::from(mark))));
    marked.unwrap_or_else(|| if most(&ends_in_number) { b' ' } else { b',' })
}
