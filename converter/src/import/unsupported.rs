//! Gathers every op that cannot be converted, so that the user hears of them all at once.

use quantize_graph::{Error, Result, Trace};

/// Which cuts around the refused ops would keep four fifths of the weights. Another leaves a useless fragment.
#[derive(Clone, Copy)]
pub(crate) struct UsefulCuts {
    pub ends_before: bool,
    pub starts_after: bool,
}

#[derive(Default)]
pub(crate) struct Unsupported {
    rows: Vec<[String; 4]>,
}

impl Unsupported {
    /// Notes the source node of `trace`. `reason` may be empty for an op that we do not know at all.
    pub fn add(&mut self, trace: &Trace, reason: &str) {
        let (kind, name) = trace.sources().next().map_or(("", ""), |source| (&source.kind, &source.name));
        let location = trace.location().map(ToString::to_string).unwrap_or_default();
        self.rows.push([kind.to_owned(), name.to_owned(), location, reason.to_owned()]);
    }

    /// Fails with a table of all that was noted, and the remedy that `help` gives.
    pub fn check(self, help: impl FnOnce() -> String) -> Result<()> {
        self.fail_with(["has no TFLite form", "have no TFLite form"], help)
    }

    /// Likewise for TFLite's own operators, where it is we who lack them.
    pub fn check_own_operators(self, help: impl FnOnce() -> String) -> Result<()> {
        self.fail_with(["is not supported", "are not supported"], help)
    }

    fn fail_with(self, [of_one, of_several]: [&str; 2], help: impl FnOnce() -> String) -> Result<()> {
        let message = match self.rows.len() {
            0 => return Ok(()),
            1 => format!("1 operator {of_one}"),
            count => format!("{count} operators {of_several}"),
        };
        let widths =
            [0, 1, 2, 3].map(|column| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        let line = |row: &[String; 4]| {
            let cells = row.iter().zip(widths).filter(|(_, width)| *width > 0);
            cells.map(|(cell, width)| format!("{cell:0$}  ", width.min(80))).collect::<String>().trim_end().to_owned()
        };
        Err(self.rows.iter().map(line).fold(Error::unsupported(message), Error::detail).help(help()))
    }
}
