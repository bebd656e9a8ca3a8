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
}

impl Heading {
    /// Takes all that stands above the samples out of `head`. `stated` are the columns that the user asked for.
    pub fn take(head: &mut Vec<Row>, stated: &[String]) -> Result<Self> {
        let start = first_numeric_row(head).ok_or_else(|| {
            Error::data("it has no row of numbers").help("put one sample on each line, and save it as CSV, in UTF-8")
        })?;
        let heading = Self::among(head.drain(..start).collect(), &head[0]);
        head.retain(|row| !row.is_comment);
        if heading.rows.is_empty() && is_numeric_heading(&head[0], &head[1..], stated)? {
            return Ok(Self { rows: vec![head.remove(0)] });
        }
        Ok(heading)
    }

    /// Leaves out titles, which do not reach over the numbers of the `first` sample.
    fn among(mut rows: Vec<Row>, first: &Row) -> Self {
        let reach = first.cells().rposition(Cell::is_numeric).map_or(0, |last| last + 1);
        rows.retain(|row| row.width() >= reach && (!row.is_comment || row.width() == first.width()));
        rows.reverse();
        rows.sort_by_key(|row| std::cmp::Reverse(row.filled()));
        Self { rows }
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
        self.rows.iter().any(|heading| heading.texts().eq(row.texts())) && row.cells().any(|cell| cell == Cell::Word)
    }
}

fn has_numbers(row: &Row) -> bool {
    !row.is_comment && row.cells().any(Cell::is_numeric)
}

/// Passes over details of the export, such as `Rate,100`, that stand above a wider heading.
fn first_numeric_row(head: &[Row]) -> Option<usize> {
    let numeric = head.iter().positions(has_numbers).collect_vec();
    let is_under_details = |&(count, &place): &(usize, &usize)| {
        let is_detail = |row: &Row| row.cell(0) == Cell::Word && row.filled() < head[place - 1].filled();
        let is_under_words = !has_numbers(&head[place - 1]) && !head[place - 1].is_comment;
        is_under_words && numeric[..count].iter().all(|&earlier| is_detail(&head[earlier]))
    };
    numeric.iter().enumerate().skip(1).find(is_under_details).map(|(_, place)| place).or(numeric.first()).copied()
}

/// Whether `first`, which has numbers, heads the `later` rows. Where it may or may not, that is an error.
fn is_numeric_heading(first: &Row, later: &[Row], stated: &[String]) -> Result<bool> {
    if later.is_empty() {
        return Ok(false);
    }
    let signs = Signs::of(first, later);
    let is_place = |name: &String| name.trim().parse::<usize>().is_ok_and(|place| (1..=first.width()).contains(&place));
    let is_named = stated.iter().all(|name| first.texts().contains(name.trim())) && !stated.iter().all(is_place);
    if is_named || signs.are_of_heading() {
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
    /// Whether it has a cell such as `label`, or an empty corner over row numbers.
    has_heading_cell: bool,
    /// 0, 1, 2: what pandas writes for columns that have no names.
    is_numbering: bool,
    /// They only rise, or only fall, as wavelengths and years do.
    is_series: bool,
    /// They are whole, and rise in equal steps.
    is_even: bool,
    is_only_series: bool,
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
            has_heading_cell: words().any(is_term) || (first.text(0).is_empty() && is_over_numbers(0)),
            is_numbering: columns.iter().enumerate().all(|(place, &column)| first.text(column) == place.to_string()),
            is_series: is_series(&numbers),
            is_even: is_bare && is_series(&numbers) && steps.into_iter().all_equal(),
            is_only_series: !later.iter().any(|row| is_series(&numbers_of(row))),
            is_far_from_values: largest > 0.0 && numbers.iter().all(|number| number.abs() > FAR * largest),
            some_values_have_decimals: values().any(Cell::has_decimals),
            all_values_have_decimals: values().all(Cell::has_decimals),
        }
    }

    fn are_of_heading(&self) -> bool {
        let is_marked = self.has_heading_cell || self.words_over_numbers > 0;
        let is_long = self.count >= LONG_SERIES;
        match self.count {
            count if self.words_over_numbers >= count.max(1) => true,
            0 => false,
            count if self.is_numbering => is_marked || is_long || (count > 2 && self.some_values_have_decimals),
            _ => self.is_series && (is_marked || (is_long && self.is_far_from_values)),
        }
    }

    fn raise_doubt(&self) -> bool {
        match self.count {
            0 => false,
            1 | 2 => self.is_numbering && self.all_values_have_decimals,
            count => {
                let stands_out = self.is_far_from_values || (count >= LONG_SERIES && self.is_only_series);
                self.is_numbering || (self.is_series && stands_out) || (self.is_even && self.all_values_have_decimals)
            }
        }
    }
}

fn is_series(numbers: &[f64]) -> bool {
    numbers.len() > 1 && (numbers.is_sorted_by(|a, b| a < b) || numbers.is_sorted_by(|a, b| a > b))
}
