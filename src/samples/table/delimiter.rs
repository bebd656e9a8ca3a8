//! Tells a table's delimiter from its start: the one that leaves the most numbers and file names whole.
//!
//! Sniffers that look for even rows take decimal commas, and the slashes of paths, for delimiters.

use std::path::Path;

use super::cell::Cell;
use super::rows::parser;
use crate::samples::folder::is_sample_name;

/// An earlier one wins a tie. The comma is last, as it may be a decimal mark.
const MARKS: [u8; 4] = [b'\t', b';', b'|', b','];
const JUDGED_ROWS: usize = 100;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    /// Cells that came out as numbers or file names, less twice those that are numbers run together.
    score: i64,
    splits_most_rows: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::samples) enum Contents {
    Samples,
    /// Their names may hold spaces and numbers, as `Grade 2` does.
    Labels,
}

pub(super) fn of(start: &[u8], contents: Contents) -> u8 {
    let merits = MARKS.into_iter().rev().map(|mark| (merit(start, mark), mark));
    let (best, mark) = merits.max_by(|a, b| a.0.cmp(&b.0)).expect("there are marks");
    // Text is full of spaces, so they count only where nothing else will do.
    let of_spaces = merit(start, b' ');
    let needs_spaces = match contents {
        Contents::Samples => best.score <= 0 || !best.splits_most_rows,
        Contents::Labels => !best.splits_most_rows && !has_one_first_word(start),
    };
    if needs_spaces && of_spaces.splits_most_rows && of_spaces.score > best.score.max(0) { b' ' } else { mark }
}

fn has_one_first_word(start: &[u8]) -> bool {
    let text = String::from_utf8_lossy(start);
    let words: Vec<_> =
        text.lines().take(JUDGED_ROWS).filter_map(|line| Some(line.trim().split_once(' ')?.0)).collect();
    words.len() > 1 && words.iter().all(|word| *word == words[0] && Cell::of(word) == Cell::Word)
}

fn merit(start: &[u8], delimiter: u8) -> Merit {
    let (mut score, mut split, mut whole) = (0, 0, 0);
    for record in parser(delimiter).from_reader(start).into_byte_records().flatten().take(JUDGED_ROWS) {
        let cells =
            record.iter().map(|cell| String::from_utf8_lossy(cell.trim_ascii())).filter(|cell| !cell.is_empty());
        let cells: Vec<_> = cells.collect();
        score += cells.iter().map(|cell| worth(cell)).sum::<i64>();
        // Titles have few cells and rows many, so a row weighs by its length.
        *if cells.len() > 1 { &mut split } else { &mut whole } += record.as_slice().len();
    }
    Merit { score, splits_most_rows: split > whole }
}

fn worth(cell: &str) -> i64 {
    match Cell::of(cell) {
        Cell::Garbled if cell.contains(['\t', ';', '|', ' ']) => -2,
        Cell::Number(..) | Cell::Garbled => 1,
        _ => i64::from(is_sample_name(Path::new(cell))),
    }
}
