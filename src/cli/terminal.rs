//! Progress bars, warnings and summaries.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use quantize_graph::{Error, Result, printable};
use serde::Serialize;

use super::args::Voice;
use crate::files::is_standard_output;
use crate::{Progress, Warning};

/// Of the objects that `--json` prints. Fields may be added within a version.
const JSON_VERSION: u32 = 1;

pub(super) struct Terminal {
    voice: Voice,
    bar: ProgressBar,
    /// Whether one of the command's files goes to standard output, where a summary would spoil it.
    is_output_taken: bool,
}

impl Terminal {
    pub fn new(voice: Voice, destinations: &[&Path]) -> Self {
        let bar = if voice.quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        if !bar.is_hidden() {
            bar.set_style(ProgressStyle::default_spinner());
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        Self { voice, bar, is_output_taken: destinations.iter().any(|path| is_standard_output(path)) }
    }

    /// Prints a command's warnings, then its summary or its facts.
    pub fn conclude(&self, summary: &dyn Display, facts: &impl Serialize, warnings: &[Warning]) -> Result<()> {
        #[derive(Serialize)]
        struct Versioned<T> {
            version: u32,
            #[serde(flatten)]
            facts: T,
        }
        self.bar.finish_and_clear();
        if self.voice.json {
            let json = serde_json::to_string(&Versioned { version: JSON_VERSION, facts });
            self.say(&json.map_err(|error| Error::internal(error.to_string()))?)?;
        } else if !self.voice.quiet {
            self.say(summary)?;
        }
        warnings.iter().for_each(|warning| complain("warning", warning));
        Ok(())
    }

    fn say(&self, text: &dyn Display) -> Result<()> {
        if self.is_output_taken {
            let _ = writeln!(io::stderr(), "{text}");
            return Ok(());
        }
        print(format!("{text}\n").as_bytes())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

impl Progress for Terminal {
    fn begin(&self, stage: &str, steps: usize) {
        let template =
            if steps == 0 { "{spinner} {msg}" } else { "{spinner} {msg:24} {bar:32} {pos}/{len}  {eta} left" };
        self.bar.set_style(ProgressStyle::with_template(template).expect("a valid template"));
        self.bar.set_message(stage.to_owned());
        self.bar.set_length(steps as u64);
        self.bar.reset();
    }

    fn advance(&self) {
        self.bar.inc(1);
    }
}

/// Writes to standard output. A reader that has gone, as `head` does, is no failure.
pub(super) fn print(text: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::io(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn complain(level: &str, message: &dyn Display) {
    // With standard error closed, there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{level}: {message}");
}

/// Such a message quotes what was typed, or what a shell made of a file's name.
pub(super) fn complain_of_usage(usage: &clap::Error) {
    for line in usage.to_string().lines() {
        let _ = writeln!(io::stderr(), "{}", printable(line));
    }
}
