//! Tells from the head of a table of labels where its rows begin, and which columns hold classes and file names.

use std::path::Path;

use itertools::Itertools;
use quantize_graph::{Error, Result};

use super::class_number;
use crate::samples::folder::is_sample_name;
use crate::samples::table::{Cell, Row, Term};

/// So that a wide table of features takes no longer than it takes to read.
const MAX_NAME_COLUMNS: usize = 16;

pub(super) struct Layout {
    /// How many rows of titles and headings come first.
    pub skipped: usize,
    /// Whether it is sure that no more of them follow.
    pub is_headed: bool,
    pub label: usize,
    pub names: Vec<NameColumn>,
}

/// A column that may name the samples' files.
#[derive(Clone, Copy)]
pub(super) struct NameColumn {
    pub column: usize,
    pub likelihood: Likelihood,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likelihood {
    /// It does if it names them all.
    Possible,
    /// It does if it names any.
    Likely,
    /// It does, so it must name them all.
    Sure,
}

impl Layout {
    pub fn of(head: &[Row]) -> Result<Self> {
        let (skipped, label) = match headed_label(head)? {
            Some((place, label)) => (place + 1, label),
            None => {
                let has_class = |row: &Row| row.texts().any(|text| class_number(text).is_some());
                let skipped = head.iter().position(has_class).unwrap_or(0);
                (skipped, unheaded_label(head[..skipped].last(), &head[skipped..])?)
            }
        };
        let (above, body) = head.split_at(skipped);
        let heading = above.last().filter(|heading| heading.width() > label);
        let columns = (0..body.first().map_or(0, Row::width)).filter(|&column| column != label);
        let names = columns
            .filter_map(|column| Some(NameColumn { column, likelihood: likelihood(heading, body, column, label)? }));
        let names = names.sorted_by_key(|name| std::cmp::Reverse(name.likelihood)).take(MAX_NAME_COLUMNS).collect();
        Ok(Self { skipped, is_headed: skipped > 0, label, names })
    }
}

/// The place of the row that heads a column of classes, and that column.
fn headed_label(head: &[Row]) -> Result<Option<(usize, usize)>> {
    for (place, row) in head.iter().enumerate() {
        let (above, below) = (&head[..place], &head[place + 1..]);
        // How pandas heads an index, and a series that has no name.
        if place == 0 && row.texts().eq(["", "0"]) {
            return Ok(Some((0, 1)));
        }
        let is_axis = |term: &Term| term.is("y") && row.width() > 2 && row.texts().any(|text| Term::of(text).is("x"));
        let terms = row.texts().map(Term::of).enumerate().filter(|(_, term)| !is_axis(term));
        let ranked = terms.filter_map(|(column, term)| Some((term.label_rank()?, column))).sorted();
        // A class may be called `y` or `target` too.
        let is_heading = |column: usize| {
            let is_under_titles = place == 0 || above.iter().all(|title| title.filled() < row.filled());
            holds_classes(below, column)
                || (is_under_titles && below.iter().all(|under| under.text(column) != row.text(column)))
        };
        let headed = ranked.map(|(_, column)| column).filter(|&column| is_heading(column)).collect_vec();
        // A column that is only perhaps of classes counts where there is no other. Numbers say more than names.
        let is_sure = |column: &usize| Term::of(row.text(*column)).is_label();
        let headed = if headed.iter().any(is_sure) { headed.into_iter().filter(is_sure).collect() } else { headed };
        let numeric = headed.iter().copied().filter(|&column| holds_classes(below, column)).collect_vec();
        if let [first, second, ..] = numeric[..]
            && !Term::of(row.text(first)).is("label")
            && below.iter().any(|under| under.text(first) != under.text(second))
        {
            let message = format!("both {} and {} could be its column of classes", row.text(first), row.text(second));
            return Err(Error::data(message).help("head the right one `label`"));
        }
        if let Some(&column) = numeric.first().or(headed.first()) {
            return Ok(Some((place, column)));
        }
    }
    Ok(None)
}

fn holds_classes(rows: &[Row], column: usize) -> bool {
    rows.first().is_some_and(|row| class_number(row.text(column)).is_some())
}

/// `heading` is the row above the first class number, which says nothing of labels.
fn unheaded_label(heading: Option<&Row>, body: &[Row]) -> Result<usize> {
    let Some(first) = body.first() else { return Ok(0) };
    let filled = first.texts().positions(|text| !text.is_empty()).collect_vec();
    let term = |column: usize| {
        heading.filter(|heading| heading.width() == first.width()).map(|heading| Term::of(heading.text(column)))
    };
    let is_index = |column: usize| term(column).is_some_and(|term| term.is_row_number() || term.is_identifier());
    let is_text = |column: usize| {
        body.iter().any(|row| is_sample_name(Path::new(row.text(column))))
            || term(column).is_some_and(|term| term.is_notes() || term.is_file())
    };
    let (numeric, words): (Vec<_>, Vec<_>) = filled
        .iter()
        .filter(|&&column| !is_index(column) && !is_text(column))
        .partition(|&&column| holds_classes(body, column));
    // Words that repeat are classes of some kind, unless they only spell out the numbers.
    let is_rival = |&column: &usize, label: usize| {
        first.cell(column) == Cell::Word && !is_key(body, column) && !go_together(body, column, label)
    };
    match (&filled[..], &numeric[..], &words[..]) {
        (&[column], ..) | (_, [], &[column]) | (&[_, column], [], _) => Ok(column),
        (_, &[index], &[column]) if counts_rows(body, index) && !is_key(body, column) => Ok(column),
        (_, &[column], _) if !words.iter().any(|word| is_rival(word, column)) => Ok(column),
        (_, &[index, column], _) if counts_rows(body, index) && !words.iter().any(|word| is_rival(word, column)) => {
            Ok(column)
        }
        _ => Err(Error::data(format!("line {} has {} columns, and none is headed label", first.line, filled.len()))
            .help("head the column of classes `label`, or keep only that one")),
    }
}

/// Whether nearly every row has a text of its own in `column`.
fn is_key(body: &[Row], column: usize) -> bool {
    4 * body.iter().map(|row| row.text(column)).unique().count() > 3 * body.len()
}

/// Whether each text in one column always stands beside the same text in the other.
fn go_together(body: &[Row], a: usize, b: usize) -> bool {
    let pairs = body.iter().map(|row| (row.text(a), row.text(b))).unique().collect_vec();
    pairs.iter().map(|pair| pair.0).all_unique() && pairs.iter().map(|pair| pair.1).all_unique()
}

fn counts_rows(body: &[Row], column: usize) -> bool {
    (0..2).any(|start| (start..).zip(body).all(|(place, row)| class_number(row.text(column)) == Some(place)))
}

fn likelihood(heading: Option<&Row>, body: &[Row], column: usize, label: usize) -> Option<Likelihood> {
    let term = heading.map(|heading| Term::of(heading.text(column)));
    let is_headed = |test: fn(&Term) -> bool| term.as_ref().is_some_and(test);
    let texts = || body.iter().map(|row| row.text(column));
    let is_key = is_key(body, column);
    let spells_out_label = !texts().all_unique() && go_together(body, column, label);
    let has_words = body.iter().any(|row| row.cell(column) == Cell::Word);
    if texts().any(|text| is_sample_name(Path::new(text))) {
        Some(Likelihood::Sure)
    } else if is_headed(Term::is_notes)
        || is_headed(Term::mentions_label)
        || (!has_words && is_headed(|term| term.is("")))
    {
        None
    } else if is_key && (has_words || is_headed(Term::is_file)) && !spells_out_label {
        Some(Likelihood::Sure)
    } else if is_key && is_headed(Term::is_identifier) {
        Some(if counts_rows(body, column) { Likelihood::Likely } else { Likelihood::Sure })
    } else {
        (has_words || is_key).then_some(Likelihood::Possible)
    }
}
