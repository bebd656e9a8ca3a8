//! What a table's columns turn out to hold, noted in a few bytes each while its rows go by.

use quantize_graph::{Error, Result};

use super::cell::{Cell, Mark};
use super::rows::Row;
use super::terms::Term;

/// Of one column. A line of 0 stands for none.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    /// Cells that are meant for numbers.
    pub numeric: u32,
    pub words: u32,
    pub stamps: u32,
    /// The first line on which it has no usable number.
    pub faulty_line: u32,
    /// The first line on which it has a comma in a number.
    pub comma_line: u32,
    pub has_point: bool,
    pub has_sure_comma: bool,
    pub has_fraction: bool,
    pub falls: bool,
    pub rises: bool,
    last: Option<f64>,
}

impl Tally {
    fn add(&mut self, cell: Cell, line: u32) {
        self.numeric = self.numeric.saturating_add(u32::from(cell.is_numeric()));
        self.words = self.words.saturating_add(u32::from(cell == Cell::Word));
        self.stamps = self.stamps.saturating_add(u32::from(cell == Cell::Stamp));
        let Cell::Number(number, mark) = cell else {
            self.faulty_line = if self.faulty_line == 0 { line } else { self.faulty_line };
            return;
        };
        if self.comma_line == 0 && matches!(mark, Mark::Comma | Mark::DoubtfulComma) {
            self.comma_line = line;
        }
        self.has_point |= mark == Mark::Point;
        self.has_sure_comma |= mark == Mark::Comma;
        self.has_fraction |= number.fract() != 0.0;
        self.falls |= self.last.is_some_and(|last| number < last);
        self.rises |= self.last.is_some_and(|last| number > last);
        self.last = Some(number);
    }
}

pub(super) struct Survey {
    pub tallies: Vec<Tally>,
    pub rows: usize,
    /// The line that set the number of columns.
    first_line: u64,
    /// How many rows start with a word such as Total, and the line of the latest row if it does.
    totals: usize,
    total_line: Option<u64>,
}

impl Survey {
    pub fn new(width: usize, first_line: u64) -> Self {
        Self { tallies: vec![Tally::default(); width], rows: 0, first_line, totals: 0, total_line: None }
    }

    /// Gives the row as little-endian doubles, with NaN for what is no number.
    pub fn add(&mut self, row: &Row) -> Result<Vec<u8>> {
        let width = self.tallies.len();
        if row.width() > width && !self.ends_in_note(row) {
            let (line, found, first_line) = (row.line, row.width(), self.first_line);
            return Err(Error::data(format!("line {line} has {found} columns, but line {first_line} has {width}"))
                .help(
                    "give every sample the same number of values, and put quotes around text that holds delimiters",
                ));
        }
        let first = row.texts().find(|text| !text.is_empty()).unwrap_or("");
        self.total_line = Term::of(first).is_total().then_some(row.line);
        self.totals += usize::from(self.total_line.is_some());
        self.rows += 1;

        let mut bytes = Vec::with_capacity(width * size_of::<f64>());
        for (column, tally) in self.tallies.iter_mut().enumerate() {
            let cell = row.cell(column);
            tally.add(cell, u32::try_from(row.line).unwrap_or(u32::MAX));
            bytes.extend(cell.number().unwrap_or(f64::NAN).to_le_bytes());
        }
        Ok(bytes)
    }

    /// A note in the last column may hold delimiters without quotes. Then no number has moved to a column of words.
    fn ends_in_note(&self, row: &Row) -> bool {
        let has_moved = |(cell, tally): (Cell, &Tally)| cell.is_numeric() && tally.numeric == 0 && tally.words > 0;
        row.cell(self.tallies.len() - 1) == Cell::Word && !row.cells().zip(&self.tallies).any(has_moved)
    }

    /// Refuses a last row that sums up the others.
    pub fn check_end(&self) -> Result<()> {
        match self.total_line {
            Some(line) if self.totals == 1 && self.rows > 1 => {
                Err(Error::data(format!("line {line} looks like a row of totals, which is no sample"))
                    .help("delete it, or start it with another word if it is one"))
            }
            _ => Ok(()),
        }
    }
}
