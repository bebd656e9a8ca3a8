//! Tells a table's titles and headings from its samples.

use itertools::Itertools;
use quantize_graph::{Error, Result};

use super::cell::Cell;
use super::rows::{Row, shortened};
use super::terms::Term;

/// So many numbers are not in order by chance.
const LONG_SERIES: usize = 8;
/// How many times larger than any value headings such as wavelengths must be, to stand out.
const FAR: f64 = 10.0;

/// The rows that name the columns. There may be none, or several: groups, names and units.
#[derive(Debug, Default)]
pub(super) struct Heading {
    /// The fullest first.
    rows: Vec<Row>,
    /// Why the line above the samples was not taken for their headings, if it was not.
    pub remark: Option<String>,
}

impl Heading {
    /// Takes all that stands above the samples out of `head`. `stated` are the columns that the user asked for.
    pub fn take(head: &mut Vec<Row>, stated: &[String], is_spaced: bool) -> Result<Self> {
        let start = first_numeric_row(head).ok_or_else(|| {
            Error::data("it has no row of numbers").help("put one sample on each line, and save it as CSV, in UTF-8")
        })?;
        let above = head.drain(..start).collect_vec();
        head.retain(|row| !row.is_comment);
        let mut rows = above.iter().rev().filter_map(|row| aligned(row, head, is_spaced)).collect_vec();
        rows.sort_by_key(|row| std::cmp::Reverse(row.filled()));
        if rows.is_empty() && is_numeric_heading(&head[0], &head[1..], stated)? {
            rows.push(head.remove(0));
        }
        let misfit = above.last().filter(|row| rows.is_empty() && row.filled() > 1 && !row.is_comment);
        let remark = misfit.map(|row| {
            format!("line {} heads no columns, as it has {} cells for {}", row.line, row.width(), head[0].width())
        });
        Ok(Self { rows, remark })
    }

    pub fn width(&self) -> usize {
        self.rows.iter().map(Row::width).max().unwrap_or(0)
    }

    /// What to call a column.
    pub fn name(&self, column: usize) -> Option<&str> {
        self.rows.first().map(|row| row.text(column))
    }

    /// All that it is called.
    pub fn names(&self, column: usize) -> impl Iterator<Item = &str> {
        self.rows.iter().map(move |row| row.text(column)).filter(|name| !name.is_empty())
    }

    /// As where files were joined end to end.
    pub fn is_repeated_by(&self, row: &Row) -> bool {
        self.rows.iter().any(|heading| heading.texts().eq(row.texts()))
    }
}

/// `row` with each cell over its column of `samples`. It is none for a title, and where cells would head the wrong ones.
fn aligned(row: &Row, samples: &[Row], is_spaced: bool) -> Option<Row> {
    let (first, width) = (&samples[0], row.width());
    if row.is_comment {
        return (width == first.width() && !row.cells().any(Cell::is_numeric)).then(|| row.clone());
    }
    if width >= first.width() {
        // Between spaces no cell is empty, so more cells are headings of several words.
        return (!is_spaced || samples.iter().any(|sample| sample.width() == width)).then(|| row.clone());
    }
    // R and pandas put no cell over the names of rows.
    let counts = |start: u32| (start..).zip(samples).all(|(place, row)| row.cell(0).number() == Some(place.into()));
    let has_row_names = counts(0) || counts(1) || samples.iter().all(|sample| sample.cell(0) == Cell::Word);
    if width > 1 && has_row_names && samples.iter().all(|sample| sample.width() == width + 1) {
        return Some(row.indented());
    }
    let ends_in_note = first.cell(width - 1) == Cell::Word && !Term::of(row.text(width - 1)).is_label();
    let has_numbers_past_it = first.cells().skip(width).any(Cell::is_numeric);
    (ends_in_note && (!has_numbers_past_it || Term::of(row.text(width - 1)).is_notes())).then(|| row.clone())
}

fn has_numbers(row: &Row) -> bool {
    !row.is_comment && row.cells().any(Cell::is_numeric)
}

/// Passes over details of the export, such as `Rate,100`, that stand above the headings.
fn first_numeric_row(head: &[Row]) -> Option<usize> {
    let mut starts = (1..head.len()).filter(|&place| has_numbers(&head[place]) && !has_numbers(&head[place - 1]));
    let first = head.iter().position(has_numbers)?;
    let is_under_details = |&place: &usize| are_details(&head[..place - 1], &head[place - 1], &head[place]);
    Some(starts.find(|place| *place > first && is_under_details(place)).unwrap_or(first))
}

/// Whether `rows` each give one thing under a name of its own, and are unlike the `heading` and the `sample` below.
fn are_details(rows: &[Row], heading: &Row, sample: &Row) -> bool {
    let most_cells = heading.filled() - usize::from(sample.cell(0) == Cell::Word);
    let is_detail = |row: &Row| {
        let numbers = row.cells().filter(|cell| cell.is_numeric()).count();
        if numbers == 0 {
            row.filled() < heading.filled()
        } else {
            numbers == 1 && row.cell(0) == Cell::Word && row.filled() <= most_cells
        }
    };
    let rows = || rows.iter().filter(|row| !row.is_comment);
    let is_heading = !heading.is_comment
        && heading.cells().filter(|&cell| cell == Cell::Word).count() + 1 >= heading.filled().max(2);
    is_heading && rows().all(is_detail) && rows().map(|row| row.text(0)).all_unique()
}

/// Whether `first`, which has numbers, heads the `later` rows. Where it may or may not, that is an error.
fn is_numeric_heading(first: &Row, later: &[Row], stated: &[String]) -> Result<bool> {
    if later.is_empty() {
        return Ok(false);
    }
    let signs = Signs::of(first, later);
    let is_place = |name: &String| name.trim().parse::<usize>().is_ok_and(|place| (1..=first.width()).contains(&place));
    let is_named = stated.iter().all(|name| first.texts().contains(name.trim())) && !stated.iter().all(is_place);
    if (is_named && signs.is_series) || signs.are_of_heading() {
        return Ok(true);
    }
    if signs.raise_doubt() {
        let start = first.texts().take(4).map(shortened).join(", ");
        return Err(Error::data(format!("line {} may be headings or a sample: it starts with {start}", first.line))
            .help("if it is headings, delete it or write them as words; if it is a sample, add a line of headings"));
    }
    Ok(false)
}

/// How the numbers of a first row differ from those under it.
struct Signs {
    count: usize,
    /// How many of its other cells are words that stand over numbers.
    words_over_numbers: usize,
    /// Whether it starts with an empty cell over row numbers.
    has_corner: bool,
    /// Whether it has a cell such as `label`, which may also be a sample's class.
    has_term: bool,
    /// Whether they are written with no decimals.
    is_bare: bool,
    starts_at_zero: bool,
    /// 0, 1, 2: what pandas writes for columns that have no names.
    is_numbering: bool,
    /// They only rise, or only fall, as wavelengths and years do.
    is_series: bool,
    /// They are whole, and rise in equal steps.
    is_even: bool,
    /// Whether there are rows under it whose numbers are no series.
    is_unlike_some_rows: bool,
    is_far_from_values: bool,
    some_values_have_decimals: bool,
    all_values_have_decimals: bool,
}

impl Signs {
    fn of(first: &Row, later: &[Row]) -> Self {
        let columns = first.cells().positions(|cell| cell.number().is_some()).collect_vec();
        let numbers_of = |row: &Row| columns.iter().filter_map(|&column| row.cell(column).number()).collect_vec();
        let numbers = numbers_of(first);
        let values = || later.iter().flat_map(|row| columns.iter().map(|&column| row.cell(column)));
        let largest = values().filter_map(Cell::number).map(f64::abs).fold(0.0, f64::max);

        let is_over_numbers = |column: usize| later.iter().all(|row| row.cell(column).is_numeric());
        let words = || first.cells().positions(|cell| cell == Cell::Word);
        let is_term = |column: usize| {
            Term::of(first.text(column)).is_known() && later.iter().all(|row| row.text(column) != first.text(column))
        };
        let is_bare = !first.cells().any(Cell::has_decimals);
        let steps = numbers.iter().tuple_windows().map(|(a, b)| b - a);
        Self {
            count: numbers.len(),
            words_over_numbers: words().filter(|&column| is_over_numbers(column)).count(),
            has_corner: first.text(0).is_empty() && is_over_numbers(0),
            has_term: words().any(is_term),
            is_bare,
            starts_at_zero: numbers.first() == Some(&0.0) && !numbers.iter().all_equal(),
            is_numbering: columns.iter().enumerate().all(|(place, &column)| first.text(column) == place.to_string()),
            is_series: is_series(&numbers),
            is_even: is_bare && is_series(&numbers) && steps.into_iter().all_equal(),
            is_unlike_some_rows: !later.iter().all(|row| is_series(&numbers_of(row))),
            is_far_from_values: largest > 0.0 && numbers.iter().all(|number| number.abs() > FAR * largest),
            some_values_have_decimals: values().any(Cell::has_decimals),
            all_values_have_decimals: values().all(Cell::has_decimals),
        }
    }

    fn are_of_heading(&self) -> bool {
        let is_marked = self.has_corner || self.words_over_numbers > 0;
        let is_long = self.count >= LONG_SERIES;
        let is_unlike_values = self.is_unlike_some_rows || self.some_values_have_decimals;
        match self.count {
            count if self.words_over_numbers >= count.max(1) => true,
            0 => false,
            count if self.is_numbering => is_marked || self.has_term || is_long || (count > 2 && is_unlike_values),
            _ if self.has_term && self.is_bare && self.all_values_have_decimals => true,
            _ if self.has_term && self.is_even && self.count > 2 && self.some_values_have_decimals => true,
            _ if self.has_term && self.is_series && (is_long || self.is_far_from_values) => true,
            _ => self.is_series && (is_marked || (is_long && self.is_far_from_values)),
        }
    }

    fn raise_doubt(&self) -> bool {
        let lacks_decimals = self.is_bare && self.all_values_have_decimals;
        match self.count {
            0 => false,
            1 => self.is_numbering && lacks_decimals,
            2 => self.is_numbering && self.some_values_have_decimals,
            count => {
                let is_rare = count >= LONG_SERIES || (self.is_even && (count > 3 || self.has_term));
                let stands_out = self.is_series && (self.is_far_from_values || (is_rare && self.is_unlike_some_rows));
                self.is_numbering || stands_out || (lacks_decimals && (self.is_even || self.starts_at_zero))
            }
        }
    }
}

fn is_series(numbers: &[f64]) -> bool {
    numbers.len() > 1 && (numbers.is_sorted_by(|a, b| a < b) || numbers.is_sorted_by(|a, b| a > b))
}
