//! A table with one sample a row.

use std::path::Path;
use std::sync::Arc;

use quantize_graph::{Error, Result};

use super::array::StoredArray;
use super::element::Element;
use super::storage::Spool;
use super::table::{self, Row};

/// The headings that pandas, R and people give a column of row numbers.
const INDEX_HEADINGS: [&str; 4] = ["", "unnamed: 0", "index", "id"];

#[derive(Clone, Debug)]
pub(super) struct Table {
    /// Rows and columns. A cell of a spare column that holds no number is NaN.
    pub array: StoredArray,
    /// Columns that are empty or hold words in the first row, and so are no part of a sample.
    wordy: Vec<usize>,
    /// Columns whose headings say that they are row numbers or labels.
    spare: Vec<usize>,
    /// The first wordy cell, which explains a table that comes out too narrow.
    pub remark: Option<String>,
}

pub(super) fn read(path: &Path) -> Result<Table> {
    let mut rows = table::rows(path)?.peekable();
    let mut heading = None;
    while let Some(Ok(row)) = rows.next_if(|row| row.as_ref().is_ok_and(|row| is_heading(row, heading.is_none()))) {
        heading = Some(row);
    }
    let first =
        rows.peek().ok_or_else(|| Error::data("it has no row of numbers").help("put one sample on each line"))?;
    let first = first.as_ref().map_err(Error::clone)?;
    let heading = heading.filter(|heading| heading.cells.len() >= first.cells.len());
    let (first_line, width) = (first.line, heading.as_ref().unwrap_or(first).cells.len());
    let (wordy, numeric): (Vec<_>, Vec<_>) = (0..width).partition(|&column| !is_numeric(first.cell(column)));
    let remark = wordy.first().map(|&column| first.fault(column, "is no number, so that column was left out").message);
    let is_index =
        |column: &usize| heading.iter().any(|row| INDEX_HEADINGS.contains(&row.cell(*column).to_lowercase().as_str()));
    let spare = numeric
        .first()
        .copied()
        .filter(is_index)
        .into_iter()
        .chain(heading.as_ref().and_then(Row::label_column))
        .collect::<Vec<_>>();

    let (mut count, mut marks) = (0, DecimalMarks::default());
    let pieces = rows.map(|row| {
        let row = row?;
        if row.cells.len() > width {
            let (line, found) = (row.line, row.cells.len());
            return Err(Error::data(format!("line {line} has {found} columns, but line {first_line} has {width}"))
                .help("give every sample the same number of values"));
        }
        count += 1;
        let mut bytes = Vec::new();
        for column in 0..width {
            let number = match wordy.binary_search(&column) {
                Ok(_) if is_numeric(row.cell(column)) && !spare.contains(&column) => {
                    let fault = format!("is a number, but line {first_line} has none in that column");
                    return Err(row.fault(column, &fault).help("give every sample all of its values"));
                }
                Ok(_) => f64::NAN,
                Err(_) => marks
                    .number(&row, column)
                    .or_else(|error| spare.contains(&column).then_some(f64::NAN).ok_or(error))?,
            };
            bytes.extend(number.to_le_bytes());
        }
        Ok(bytes)
    });
    let (storage, _) = Arc::<Spool>::default().append(pieces)?;
    marks.check()?;
    let array = StoredArray { element: Element::parse("float64")?, shape: vec![count, width], storage };
    Ok(Table { array, wordy, spare, remark })
}

/// Whether a cell is meant for a number, however badly written. `#N/A` and its kin are a spreadsheet's errors.
fn is_numeric(cell: &str) -> bool {
    let is_error = cell.starts_with('#') && !cell.contains(char::is_lowercase) && cell.len() > 3;
    is_error
        || cell.replacen(',', ".", 1).parse::<f64>().is_ok()
        || (!cell.contains(char::is_alphabetic) && cell.contains(char::is_numeric))
}

/// A title, or the names of columns. A row with any number is a sample, and must be sound.
fn is_heading(row: &Row, is_first: bool) -> bool {
    let cells = row.cells.iter().skip_while(|cell| cell.is_empty());
    // What pandas writes for columns that have no names.
    let is_numbering = cells.clone().count() > 2 && cells.enumerate().all(|(column, cell)| *cell == column.to_string());
    !row.cells.iter().any(|cell| is_numeric(cell)) || (is_first && is_numbering)
}

/// What a file's numbers have shown of its decimal mark.
#[derive(Default)]
struct DecimalMarks {
    has_point: bool,
    has_sure_comma: bool,
    /// The fault to report if the first comma turns out to be in doubt.
    first_comma: Option<Error>,
}

impl DecimalMarks {
    fn number(&mut self, row: &Row, column: usize) -> Result<f64> {
        let cell = row.cell(column).replace('\u{2212}', "-");
        let number = cell.replacen(',', ".", 1).parse::<f64>().ok().filter(|number| number.is_finite());
        let number = number.ok_or_else(|| {
            row.fault(column, "is not a plain number")
                .help("write numbers as in -1234.5, with no gaps, units or separators of thousands")
        })?;
        self.has_point |= cell.contains('.');
        if let Some((whole, fraction)) = cell.trim_start_matches(['-', '+']).split_once(',') {
            self.has_sure_comma |= fraction.len() != 3 || whole.len() > 3 || whole.starts_with('0');
            self.first_comma
                .get_or_insert_with(|| row.fault(column, "may have a decimal comma or a separator of thousands"));
        }
        Ok(number)
    }

    fn check(self) -> Result<()> {
        match self.first_comma {
            Some(error) if self.has_point || !self.has_sure_comma => Err(error.help("write every number as in 1234.5")),
            _ => Ok(()),
        }
    }
}

impl Table {
    /// The columns to take for a sample of `elements`, if there are as many.
    pub fn columns(&self, elements: usize) -> Option<Vec<usize>> {
        let numeric: Vec<_> =
            (0..self.array.shape[1]).filter(|column| self.wordy.binary_search(column).is_err()).collect();
        let kept = numeric.iter().copied().filter(|column| !self.spare.contains(column)).collect();
        // A column named y may be a coordinate, so the spare ones count if that is what fits.
        [kept, numeric].into_iter().find(|columns: &Vec<_>| columns.len() == elements)
    }

    pub fn numeric_columns(&self) -> usize {
        self.array.shape[1] - self.wordy.len()
    }
}
