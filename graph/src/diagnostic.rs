//! Errors and warnings that read like a compiler's: what, where, and what to do.

use std::borrow::Cow;
use std::fmt;

use crate::Trace;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The model is damaged or inconsistent.
    Model,
    /// The model is sound, but needs something that we, TFLite or the target lack.
    Unsupported,
    /// The samples are missing, damaged or do not fit the model.
    Data,
    /// The options contradict each other or the model.
    Options,
    /// The accuracy asked for is out of reach.
    Accuracy,
    Io,
    Cancelled,
    /// A bug of ours.
    Internal,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// Indented lines under the message, such as source locations.
    pub details: Vec<String>,
    pub help: Option<String>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), details: Vec::new(), help: None }
    }

    pub fn model(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Model, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn data(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    pub fn options(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Options, message)
    }

    pub fn io(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Io, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message).help("this is a bug in quantize; please report it")
    }

    /// States the remedy.
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// States the remedy, unless a more specific one is already there.
    pub fn or_help(mut self, help: impl Into<String>) -> Self {
        self.help.get_or_insert_with(|| help.into());
        self
    }

    pub fn detail(mut self, line: impl Into<String>) -> Self {
        self.details.push(line.into());
        self
    }

    /// Puts `what: ` before the message.
    pub fn context(mut self, what: impl fmt::Display) -> Self {
        self.message = format!("{what}: {}", self.message);
        self
    }

    /// Cites the source nodes of `trace`, with their stacks.
    pub fn at(mut self, trace: &Trace) -> Self {
        self.details.extend(trace.citation());
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_diagnostic(f, &self.message, &self.details, self.help.as_deref())
    }
}

impl std::error::Error for Error {}

/// Something the user should know about a result that is still usable.
#[derive(Clone, Debug, PartialEq)]
pub struct Warning {
    pub message: String,
    pub details: Vec<String>,
    pub help: Option<String>,
}

impl Warning {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), details: Vec::new(), help: None }
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Adds one detail for each of the first few `lines`, and counts the rest.
    pub fn listing(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        const SHOWN: usize = 12;
        let mut lines = lines.into_iter();
        self.details.extend(lines.by_ref().take(SHOWN));
        match lines.count() {
            0 => {}
            rest => self.details.push(format!("and {rest} more")),
        }
        self
    }
}

/// What would have been refused, where the user has allowed it or it does no harm.
impl From<Error> for Warning {
    fn from(Error { message, details, help, .. }: Error) -> Self {
        Self { message, details, help }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_diagnostic(f, &self.message, &self.details, self.help.as_deref())
    }
}

fn write_diagnostic(f: &mut fmt::Formatter<'_>, message: &str, details: &[String], help: Option<&str>) -> fmt::Result {
    f.write_str(&printable(message))?;
    for line in details {
        write!(f, "\n  {}", printable(line))?;
    }
    help.map_or(Ok(()), |help| write!(f, "\nhelp: {}", printable(help)))
}

/// Escapes control characters, so that text from a model cannot steer a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return Cow::Borrowed(text);
    }
    text.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The candidate that `name` most resembles, for "did you mean" hints.
pub fn nearest_name<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&name, &candidate.to_lowercase()), candidate))
        .max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1)))
        .map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_model_cannot_steer_the_terminal() {
        let error = Error::model("bad \x1b[2Jname").detail("two\nlines").help("rename it");
        assert_eq!(error.to_string(), "bad \\u{1b}[2Jname\n  two\\nlines\nhelp: rename it");
    }

    #[test]
    fn the_nearest_name_ignores_case() {
        assert_eq!(nearest_name("LOGIT", ["image", "logits", "loss"]), Some("logits"));
    }
}
