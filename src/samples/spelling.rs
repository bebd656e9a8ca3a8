//! Names as different systems spell them.

use caseless::Caseless;
use unicode_normalization::UnicodeNormalization;

/// Without regard to case, or to whether accents are characters of their own, as macOS stores them.
pub(super) fn folded(name: &str) -> String {
    if name.is_ascii() { name.to_ascii_lowercase() } else { name.nfd().default_case_fold().nfd().collect() }
}
