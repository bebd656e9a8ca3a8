//! The words with which people head columns that are no features.

/// Of classes, the surest first.
const LABELS: [&str; 8] = ["label", "labels", "label id", "class id", "class index", "class", "target", "targets"];
/// Of classes, or of a feature.
const POSSIBLE_LABELS: [&str; 2] = ["category", "y"];
/// As pandas, R and people head row numbers.
const ROW_NUMBERS: [&str; 7] = ["", "unnamed 0", "index", "idx", "id", "row", "row id"];
/// Any one word of a heading.
const MOMENTS: [&str; 4] = ["timestamp", "datetime", "date", "unixtime"];
const COUNTERS: [&str; 14] = [
    "time", "t", "ts", "seconds", "ms", "millis", "micros", "epoch", "elapsed", "frame", "step", "sample", "id",
    "index",
];
const NOTES: [&str; 7] = ["note", "notes", "comment", "comments", "remark", "remarks", "description"];
const FILES: [&str; 9] = ["file", "filename", "fname", "filepath", "path", "image", "img", "photo", "name"];
const TOTALS: [&str; 6] = ["total", "totals", "grand total", "sum", "average", "mean"];

/// A heading, without regard to case and punctuation.
pub(in crate::samples) struct Term(String);

impl Term {
    pub fn of(heading: &str) -> Self {
        let words = heading.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        Self(words.collect::<Vec<_>>().join(" ").to_lowercase())
    }

    pub fn is(&self, term: &str) -> bool {
        self.0 == term
    }

    /// How surely it heads classes, where 0 is surest.
    pub fn label_rank(&self) -> Option<usize> {
        LABELS.iter().chain(&POSSIBLE_LABELS).position(|term| self.is(term))
    }

    pub fn is_label(&self) -> bool {
        LABELS.contains(&self.0.as_str())
    }

    /// As `class_name` does.
    pub fn mentions_label(&self) -> bool {
        self.has_any(&LABELS) || self.has_any(&POSSIBLE_LABELS)
    }

    pub fn is_row_number(&self) -> bool {
        ROW_NUMBERS.contains(&self.0.as_str())
    }

    pub fn is_identifier(&self) -> bool {
        self.has_any(&["id"])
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
