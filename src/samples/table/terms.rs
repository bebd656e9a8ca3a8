//! The words with which people head columns that are no features.

/// Of classes, the surest first.
const LABELS: [&str; 5] = ["label", "labels", "class", "target", "targets"];
/// What may follow one of those, as in `class_id`.
const LABEL_FORMS: [&str; 7] = ["id", "idx", "index", "num", "number", "encoded", "name"];
/// Of classes, or of a feature.
const POSSIBLE_LABELS: [&str; 5] = ["category", "category id", "y", "outcome", "output"];
/// As pandas, R and people head row numbers.
const ROW_NUMBERS: [&str; 7] = ["", "unnamed 0", "index", "idx", "id", "row", "row id"];
/// Any one word of a heading.
const MOMENTS: [&str; 5] = ["timestamp", "stamp", "datetime", "date", "unixtime"];
const COUNTERS: [&str; 14] = [
    "time", "t", "ts", "seconds", "ms", "millis", "micros", "epoch", "elapsed", "frame", "step", "sample", "id",
    "index",
];
const NOTES: [&str; 7] = ["note", "notes", "comment", "comments", "remark", "remarks", "description"];
const FILES: [&str; 9] = ["file", "filename", "fname", "filepath", "path", "image", "img", "photo", "name"];
const TOTALS: [&str; 6] = ["total", "totals", "grand total", "sum", "average", "mean"];

/// A heading, as words in lower case: `ImageId` is `image id`.
pub(in crate::samples) struct Term(String);

impl Term {
    pub fn of(heading: &str) -> Self {
        let mut spaced = String::new();
        for (before, letter) in std::iter::once(' ').chain(heading.chars()).zip(heading.chars()) {
            if before.is_lowercase() && letter.is_uppercase() {
                spaced.push(' ');
            }
            spaced.push(if letter.is_alphanumeric() { letter } else { ' ' });
        }
        Self(spaced.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase())
    }

    pub fn is(&self, term: &str) -> bool {
        self.0 == term
    }

    /// How surely it heads classes, where 0 is surest.
    pub fn label_rank(&self) -> Option<usize> {
        let plain =
            self.0.split_once(' ').filter(|(_, form)| LABEL_FORMS.contains(form)).map_or(&*self.0, |(plain, _)| plain);
        let possible = || POSSIBLE_LABELS.iter().position(|term| self.is(term)).map(|rank| LABELS.len() + rank);
        LABELS.iter().position(|term| plain == *term).or_else(possible)
    }

    pub fn is_label(&self) -> bool {
        self.label_rank().is_some_and(|rank| rank < LABELS.len())
    }

    /// As `true_class` does.
    pub fn mentions_label(&self) -> bool {
        self.has_any(&LABELS) || self.has_any(&POSSIBLE_LABELS)
    }

    pub fn is_row_number(&self) -> bool {
        ROW_NUMBERS.contains(&self.0.as_str())
    }

    pub fn is_identifier(&self) -> bool {
        self.has_any(&["id", "sample"])
    }

    pub fn is_moment(&self) -> bool {
        self.has_any(&MOMENTS)
    }

    /// Whether it may count time or rows, though it may as well be a feature.
    pub fn is_counter(&self) -> bool {
        self.has_any(&COUNTERS)
    }

    pub fn is_notes(&self) -> bool {
        self.has_any(&NOTES)
    }

    pub fn is_file(&self) -> bool {
        self.has_any(&FILES)
    }

    pub fn is_total(&self) -> bool {
        TOTALS.contains(&self.0.as_str())
    }

    /// Whether it is a heading as a whole, which a sample's own text would hardly be.
    pub fn is_known(&self) -> bool {
        let is_listed = [&MOMENTS[..], &COUNTERS, &NOTES, &FILES].iter().any(|terms| terms.contains(&self.0.as_str()));
        is_listed || self.label_rank().is_some()
    }

    fn has_any(&self, terms: &[&str]) -> bool {
        self.0.split(' ').any(|word| terms.contains(&word))
    }
}
