//! Numbered files have two orders: by name, `10.png` comes before `2.png`, and by number after it.
//!
//! Samples are read by name. Nothing may be paired with them by its place where the other order would pair it otherwise.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;

/// The place that each of `files` would have if those that differ only in their numbers were sorted by those.
pub(super) fn numeric_places(files: &[&Path]) -> Vec<usize> {
    let names = files.iter().map(|file| Numbered::of(file)).collect_vec();
    let mut series: HashMap<&str, Vec<usize>> = HashMap::new();
    for (place, name) in names.iter().enumerate() {
        series.entry(&name.letters).or_default().push(place);
    }
    let mut places = vec![0; files.len()];
    for members in series.values() {
        for (&file, &place) in members.iter().sorted_by_key(|&&file| &names[file].numbers).zip(members) {
            places[file] = place;
        }
    }
    places
}

struct Numbered {
    letters: String,
    /// Each with its length first, so that they compare by value however long they are.
    numbers: Vec<(usize, String)>,
}

impl Numbered {
    fn of(file: &Path) -> Self {
        let (mut letters, mut numbers) = (String::new(), Vec::new());
        for (is_number, run) in &file.with_extension("").to_string_lossy().chars().chunk_by(char::is_ascii_digit) {
            if is_number {
                let digits: String = run.skip_while(|&digit| digit == '0').collect();
                numbers.push((digits.len(), digits));
                letters.push('0');
            } else {
                letters.extend(run);
            }
        }
        Self { letters, numbers }
    }
}

/// Two files that the orders disagree on.
#[derive(Clone, Debug)]
pub(super) struct Swap {
    pub first_by_name: PathBuf,
    pub first_by_number: PathBuf,
}

impl std::fmt::Display for Swap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (a, b) = (self.first_by_name.display(), self.first_by_number.display());
        write!(f, "{a} comes before {b} by name, but after it by number")
    }
}

pub(super) const PADDING_HELP: &str = "pad the numbers in the names with zeros, as in 002";
