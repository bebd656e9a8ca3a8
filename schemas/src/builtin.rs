//! The names and codes of TFLite's builtin operators.

use std::sync::LazyLock;

/// In the order of their codes.
static NAMES: LazyLock<Vec<&str>> =
    LazyLock::new(|| include_str!("../flatbuffers/builtins.txt").split_whitespace().collect());

pub fn name(code: i32) -> Option<&'static str> {
    NAMES.get(usize::try_from(code).ok()?).copied()
}

pub fn code(name: &str) -> Option<i32> {
    NAMES.iter().position(|known| *known == name).map(|code| code as i32)
}
