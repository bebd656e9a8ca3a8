//! A table with one sample a row.
//!
//! Its [`rows`] are read once, into a temporary file. The [`heading`] and a [`survey`] of each column give the
//! columns their [`roles`], from which an input takes the only reading that fits it, unless the user made a
//! [`selection`].

mod cell;
mod delimiter;
mod heading;
mod lines;
mod roles;
mod rows;
mod selection;
mod survey;
mod terms;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(super) use cell::Cell;
pub(super) use delimiter::Contents;
use heading::Heading;
use quantize_graph::{Error, Result};
use roles::Role;
pub(super) use rows::{Row, Rows, shortened};
use survey::{Survey, Tally};
pub(super) use terms::Term;

use super::array::StoredArray;
use super::element::Element;
use super::storage::Spool;
use crate::error::counted;

/// How many columns a message lists from each end of a table.
const LISTED: usize = 10;
const NUMBER_HELP: &str = "write numbers as in -1234.5, with no gaps, units or separators of thousands";

#[derive(Clone, Debug)]
pub(super) struct Table {
    /// Rows and columns. A cell that holds no number is NaN.
    pub array: StoredArray,
    /// The number of rows, then of the columns that would make a sample for an input of any size.
    pub shape: [usize; 2],
    columns: Arc<Columns>,
    /// Those of `--columns`.
    selected: Option<Vec<usize>>,
}

#[derive(Debug)]
struct Columns {
    path: PathBuf,
    heading: Heading,
    tallies: Vec<Tally>,
    roles: Vec<Role>,
}

impl Table {
    /// `stated` are the columns that the user asked for, if any.
    pub fn read(path: &Path, stated: &[String]) -> Result<Self> {
        let mut rows = Rows::open(path, Contents::Samples)?;
        let mut head = rows.head()?;
        let heading = Heading::take(&mut head, stated, rows.is_spaced())?;
        let width = heading.width().max(head[0].width());
        let mut survey = Survey::new(width, head[0].line);
        let is_idle = |row: &Row| row.is_comment || heading.is_repeated_by(row);
        let samples = head.into_iter().map(Ok).chain(rows).filter(|row| !row.as_ref().is_ok_and(is_idle));
        let (storage, _) = Arc::<Spool>::default().append(samples.map(|row| survey.add(&row?)))?;
        survey.check_end()?;

        let roles = roles::assign(&heading, &survey.tallies);
        let columns = Columns { path: path.to_owned(), heading, tallies: survey.tallies, roles };
        let selected = (!stated.is_empty()).then(|| selection::find(stated, &columns.heading, width)).transpose();
        let selected = selected.map_err(|error| columns.listed(error).or_help("name these by heading or by number"))?;
        let taken = selected.as_ref().map_or_else(|| roles::candidates(&columns.roles).len(), Vec::len);
        let array = StoredArray { element: Element::parse("float64")?, shape: vec![survey.rows, width], storage };
        Ok(Self { array, shape: [survey.rows, taken], columns: Arc::new(columns), selected })
    }

    /// How many columns the user selected.
    pub fn selected(&self) -> Option<usize> {
        self.selected.as_ref().map(Vec::len)
    }

    /// The same table with only some of those.
    pub fn part(&self, places: Range<usize>) -> Self {
        let selected = self.selected.as_ref().map(|selected| selected[places.clone()].to_vec());
        Self { shape: [self.shape[0], places.len()], selected, ..self.clone() }
    }

    /// The columns to take for a sample of `elements`, unless none or several choices fit.
    pub fn reading(&self, elements: usize) -> Option<Vec<usize>> {
        match &self.selected {
            Some(selected) => (selected.len() == elements).then(|| selected.clone()),
            None => roles::only_reading(&self.columns.roles, elements),
        }
    }

    /// Refuses a reading that has a cell with no number, or a number that may mean two things.
    pub fn check(&self, reading: &[usize]) -> Result<()> {
        let tallies = || reading.iter().map(|&column| (column, &self.columns.tallies[column]));
        let first = |line_of: fn(&Tally) -> u32| {
            tallies().map(|(column, tally)| (line_of(tally), column)).filter(|&(line, _)| line > 0).min()
        };
        if let Some((line, column)) = first(|tally| tally.faulty_line) {
            return Err(self.columns.row(line, column).map_or_else(|error| error, |row| no_number(&row, column)));
        }
        let is_comma_sure = self.columns.tallies.iter().any(|tally| tally.has_sure_comma && tally.faulty_line == 0);
        if let Some((line, column)) = first(|tally| tally.comma_line)
            && (!is_comma_sure || tallies().any(|(_, tally)| tally.has_point))
        {
            let error =
                self.columns.row(line, column)?.fault(column, "may have a decimal comma or a separator of thousands");
            return Err(error.help("write every number as in 1234.5"));
        }
        Ok(())
    }

    /// Why no reading fits the input `name`, which takes `elements`.
    pub fn misfit(&self, title: &str, name: &str, elements: usize) -> Error {
        let takes = format!("input {name} takes {}", counted(elements, "value"));
        let numeric = self.columns.tallies.iter().filter(|tally| tally.numeric > 0).count();
        let (columns, wanted) = (counted(numeric, "column"), counted(elements, "column"));
        let error = match self.selected() {
            Some(count) => Error::options(format!("--columns names {}, but {takes}", counted(count, "column")))
                .help(format!("name {wanted} of {title}")),
            None if numeric < elements => Error::data(format!("{title} has {columns} of numbers, but {takes}"))
                .help("put all of a sample's values on one line, as numbers"),
            None => Error::data(format!("{takes}, and it is not clear which columns of {title} those are")).help(
                format!("name {wanted} with --columns, in the model's order: by heading, by number, or as in 2-9"),
            ),
        };
        self.columns.listed(error)
    }
}

impl Columns {
    fn listed(&self, error: Error) -> Error {
        let width = self.roles.len();
        let (start, end) = (0..width.min(LISTED), LISTED.max(width.saturating_sub(LISTED))..width);
        let gap = (end.start > start.end && !end.is_empty()).then(|| format!("and {} more", end.start - start.end));
        let describe = |column| self.describe(column);
        start
            .map(describe)
            .chain(gap)
            .chain(end.map(describe))
            .chain(self.heading.remark.clone())
            .fold(error, Error::detail)
    }

    fn describe(&self, column: usize) -> String {
        let (name, role) = (self.heading.name(column).unwrap_or(""), self.roles[column]);
        let name = if name.is_empty() { String::new() } else { format!(" ({})", shortened(name)) };
        let gap = match self.tallies[column].faulty_line {
            line @ 1.. if role == Role::Feature => format!(", though line {line} has none in that column"),
            _ => String::new(),
        };
        format!("column {}{name}: {}{gap}", column + 1, role.describe())
    }

    /// Reads the file again to quote a cell, since keeping one for each column would take too much memory.
    fn row(&self, line: u32, column: usize) -> Result<Row> {
        let unquoted =
            || Error::data(format!("line {line}, column {} holds no plain number", column + 1)).help(NUMBER_HELP);
        // A pipe can be read only once.
        if !self.path.is_file() {
            return Err(unquoted());
        }
        let mut rows = Rows::open(&self.path, Contents::Samples)?;
        rows.find(|row| row.as_ref().map_or(true, |row| row.line >= u64::from(line))).ok_or_else(unquoted)?
    }
}

fn no_number(row: &Row, column: usize) -> Error {
    if row.texts().any(|text| text.matches('\0').count() > 1) {
        return Error::data("it is not UTF-8 text, nor UTF-16 with a byte-order mark").help("save it as CSV, in UTF-8");
    }
    match row.cell(column) {
        Cell::Blank if column >= row.width() => row
            .fault(column, &format!("is no number: the line ends after {}", counted(row.width(), "column")))
            .help("fill in its values, or delete that line"),
        Cell::Blank => row.fault(column, "is no number").help("fill in the value, or delete that line"),
        _ => row
            .fault(column, "is not a plain number")
            .help(format!("{NUMBER_HELP}; or delete that line, if it is no sample")),
    }
}
