//! What each column is for, as its heading and its content tell, and which columns then make a sample.

use itertools::Itertools;

use super::heading::Heading;
use super::survey::Tally;
use super::terms::Term;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Feature,
    /// A feature or not, whichever fits the input: a rising `time`, or a last column headed `y`.
    Doubtful,
    Label,
    RowNumbers,
    Dates,
    Notes,
    /// Words or nothing, which the model may have been trained on in some coding.
    Words,
}

impl Role {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Feature => "numbers",
            Self::Doubtful => "numbers, which may or may not be a feature",
            Self::Label => "labels",
            Self::RowNumbers => "row numbers",
            Self::Dates => "dates or times",
            Self::Notes => "notes",
            Self::Words => "no numbers",
        }
    }
}

pub(super) fn assign(heading: &Heading, tallies: &[Tally]) -> Vec<Role> {
    if let [only] = tallies
        && only.numeric > 0
    {
        return vec![Role::Feature];
    }
    let mut roles = tallies.iter().enumerate().map(|(column, tally)| on_its_own(heading, column, tally)).collect_vec();
    let features = roles.iter().positions(|&role| role == Role::Feature).collect_vec();
    let is_headed = |column: usize, term: &str| heading.names(column).any(|name| Term::of(name).is(term));
    let has_words = roles.contains(&Role::Words);
    let has_axes = (features.len() > 2 || has_words)
        && features.iter().any(|&column| is_headed(column, "x") || is_headed(column, "z"));
    if !roles.contains(&Role::Label) {
        // Labels stand first or last.
        for &column in features.first().into_iter().chain(features.last()) {
            let may_be_label = heading.names(column).any(|name| Term::of(name).label_rank().is_some());
            if may_be_label && !(is_headed(column, "y") && has_axes) {
                roles[column] = Role::Doubtful;
            }
        }
    }
    // Beside words, a time or an id is in doubt even where it does not rise.
    for &column in features.iter().filter(|_| has_words) {
        if heading.names(column).any(|name| Term::of(name).is_counter()) {
            roles[column] = Role::Doubtful;
        }
    }
    roles
}

fn on_its_own(heading: &Heading, column: usize, tally: &Tally) -> Role {
    let terms = heading.names(column).map(Term::of).collect_vec();
    let is_headed = |test: fn(&Term) -> bool| terms.iter().any(test);
    let is_text = tally.numeric == 0 || tally.words.saturating_add(tally.stamps) > tally.numeric;
    // A column with no heading is pandas' index only where it comes first.
    let is_index = match heading.name(column) {
        Some("") => column == 0,
        Some(name) => {
            Term::of(name).is_row_number() && (column == 0 || name.contains(char::is_alphabetic)) && !tally.has_fraction
        }
        None => false,
    };
    if is_headed(Term::is_label) {
        Role::Label
    } else if is_index {
        Role::RowNumbers
    } else if (is_text && tally.stamps > tally.words)
        || (is_headed(Term::is_moment) && (is_text || !tally.falls || terms.iter().any(Term::is_known)))
    {
        Role::Dates
    } else if (is_headed(Term::is_notes) && (is_text || tally.words > 0)) || (is_text && is_headed(Term::is_file)) {
        Role::Notes
    } else if is_text {
        Role::Words
    } else if is_headed(Term::is_counter) && tally.rises && !tally.falls {
        Role::Doubtful
    } else {
        Role::Feature
    }
}

/// The columns that may be features.
pub(super) fn candidates(roles: &[Role]) -> Vec<usize> {
    roles.iter().positions(|role| matches!(role, Role::Feature | Role::Doubtful)).collect()
}

/// The columns of a sample of `elements`, if exactly one choice has as many.
pub(super) fn only_reading(roles: &[Role], elements: usize) -> Option<Vec<usize>> {
    let features = roles.iter().positions(|&role| role == Role::Feature).collect_vec();
    if features.len() == elements {
        return Some(features);
    }
    // Beside a column of words, the feature that is lacking may as well be that one.
    let all = candidates(roles);
    (all.len() == elements && !roles.contains(&Role::Words)).then_some(all)
}
