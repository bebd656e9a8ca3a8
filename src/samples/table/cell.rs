//! What one cell of a table holds.

use std::borrow::Cow;

/// What people and programs write where they have no value.
const BLANKS: [&str; 8] = ["", "-", "--", "?", "na", "n/a", "none", "null"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::samples) enum Cell {
    /// True and False count as 1 and 0.
    Number(f64, Mark),
    /// Meant for a number, but none that can be used: `1.234,5`, `12%`, `NaN`, `#DIV/0!`.
    Garbled,
    /// A date, or a time of day.
    Stamp,
    Word,
    Blank,
}

/// A number's decimal mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::samples) enum Mark {
    None,
    Point,
    Comma,
    /// As in `1,234`, where the comma may as well set off thousands.
    DoubtfulComma,
}

impl Cell {
    pub fn of(text: &str) -> Self {
        let plain = if text.contains([',', '\u{2212}']) {
            Cow::Owned(text.replace('\u{2212}', "-").replacen(',', ".", 1))
        } else {
            Cow::Borrowed(text)
        };
        match plain.parse::<f64>() {
            Ok(number) if number.is_finite() && !text.ends_with(',') => Self::Number(number, Mark::of(text)),
            Ok(_) => Self::Garbled,
            Err(_) if text.eq_ignore_ascii_case("true") => Self::Number(1.0, Mark::None),
            Err(_) if text.eq_ignore_ascii_case("false") => Self::Number(0.0, Mark::None),
            Err(_) if BLANKS.iter().any(|blank| text.eq_ignore_ascii_case(blank)) => Self::Blank,
            Err(_) if is_spreadsheet_error(text) => Self::Garbled,
            Err(_) if is_stamp(text) => Self::Stamp,
            Err(_) if text.contains(char::is_numeric) && !text.contains(char::is_alphabetic) => Self::Garbled,
            Err(_) => Self::Word,
        }
    }

    pub fn number(self) -> Option<f64> {
        if let Self::Number(number, _) = self { Some(number) } else { None }
    }

    /// Whether it is meant for a number, however badly written.
    pub fn is_numeric(self) -> bool {
        matches!(self, Self::Number(..) | Self::Garbled)
    }

    pub fn has_decimals(self) -> bool {
        matches!(self, Self::Number(_, mark) if mark != Mark::None)
    }
}

impl Mark {
    fn of(number: &str) -> Self {
        match number.trim_start_matches(['-', '+', '\u{2212}']).split_once(',') {
            Some((whole, fraction)) if fraction.len() == 3 && whole.len() <= 3 && !whole.starts_with('0') => {
                Self::DoubtfulComma
            }
            Some(_) => Self::Comma,
            None if number.contains('.') => Self::Point,
            None => Self::None,
        }
    }
}

/// `#N/A` and its kin.
fn is_spreadsheet_error(text: &str) -> bool {
    text.starts_with('#') && text.len() > 3 && !text.contains(char::is_lowercase)
}

/// `10:00`, `2024-01`, `1/31/24` and `31.01.2024`, but not `1.234.567`.
fn is_stamp(text: &str) -> bool {
    let joins_digits = |window: &[u8]| matches!(window, [before, b':' | b'-' | b'/', after] if before.is_ascii_digit() && after.is_ascii_digit());
    let is_dotted_date = text.matches('.').count() >= 2 && text.split('.').nth(1).is_some_and(|month| month.len() < 3);
    text.starts_with(|c: char| c.is_ascii_digit()) && (text.as_bytes().windows(3).any(joins_digits) || is_dotted_date)
}
