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

/// The numbers of a table, as an array of rows and columns, and the columns that were left out of it.
#[derive(Clone, Debug)]
pub(super) struct Table {
    pub array: StoredArray,
    /// Columns whose headings say that they are row numbers or labels. They are dropped if the rest fits.
    pub extra: Vec<usize>,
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
    // Spreadsheets may leave a margin, which the heading shares.
    let margin = heading.iter().chain([first]).map(margin).min().unwrap_or(0);
    let (first_line, width) = (first.line, first.cells.len());
    let heading = heading.filter(|heading| heading.cells.len() == width);
    let label = heading.as_ref().and_then(Row::label_column).filter(|_| width - margin > 1);
    let index = heading.iter().find(|row| INDEX_HEADINGS.contains(&row.cells[margin].to_lowercase().as_str()));

    let (mut count, mut marks) = (0, DecimalMarks::default());
    let pieces = rows.map(|row| {
        let row = row?;
        if row.cells.len() != width {
            let (line, found) = (row.line, row.cells.len());
            return Err(Error::data(format!("line {line} has {found} columns, but line {first_line} has {width}"))
                .help("give every sample all of its values, and remove notes and totals"));
        }
        count += 1;
        // Labels and ids may be words. Should the model need that column after all, it is refused as NaN.
        let is_extra = |column| Some(column) == label || (column == margin && index.is_some());
        let number =
            |column| marks.number(&row, column).or_else(|error| is_extra(column).then_some(f64::NAN).ok_or(error));
        Ok((margin..width)
            .map(number)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flat_map(f64::to_le_bytes)
            .collect::<Vec<_>>())
    });
    let (storage, _) = Arc::<Spool>::default().append(pieces)?;
    marks.check()?;
    let array = StoredArray { element: Element::parse("float64")?, shape: vec![count, width - margin], storage };
    Ok(Table { array, extra: index.map(|_| 0).into_iter().chain(label.map(|label| label - margin)).collect() })
}

fn margin(row: &Row) -> usize {
    row.cells.iter().take_while(|cell| cell.is_empty()).count()
}

/// A title, or the names of columns. A row that is mostly numbers is a sample, and must be sound.
fn is_heading(row: &Row, is_first: bool) -> bool {
    let cells = &row.cells[margin(row)..];
    let is_numeric = |cell: &&String| {
        cell.parse::<f64>().is_ok() || !cell.contains(char::is_alphabetic) && cell.contains(char::is_numeric)
    };
    // What pandas writes for columns that have no names.
    let is_numbering = cells.len() > 2 && cells.iter().enumerate().all(|(column, cell)| *cell == column.to_string());
    !cells.iter().any(|cell| is_numeric(&cell)) || (is_first && is_numbering)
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
        let cell = row.cells[column].replace('\u{2212}', "-");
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
        let all = 0..self.array.shape[1];
        let kept: Vec<_> = all.clone().filter(|column| !self.extra.contains(column)).collect();
        // A column named y may be a coordinate, so all of them count if that is what fits.
        [kept, all.collect()].into_iter().find(|columns| columns.len() == elements)
    }
}
