//! Reads the text that a language model is fitted to and judged on.

use std::io::Read;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use quantize_graph::{Error, Result, Warning};
use quantize_language::{LanguageModel, Passages};
use quantize_quantizer::{Effort, Technique};
use walkdir::WalkDir;

use crate::error::cannot_read;
use crate::files::open_text;
use crate::{Data, Job};

/// Hundreds of times what is used. Each file gives its start, up to an even share of this.
const MOST_BYTES: usize = 32 << 20;
const LEAST_BYTES_OF_A_FILE: usize = 4 << 10;
/// Those that count in a folder.
const EXTENSIONS: [&str; 4] = ["txt", "md", "rst", "jsonl"];
/// With fewer, a layer has hardly more tokens to go by than it has inputs.
const FEW_TOKENS: usize = 4096;
const TEXT_FILES: &str = "give a text file in UTF-8, a .jsonl with a \"text\" in each line, or a folder of those";

/// Empty if the job has no text.
pub(super) fn passages(job: &Job, model: &LanguageModel, warnings: &mut Vec<Warning>) -> Result<Passages> {
    let (data, validation, options) = (text_of(&job.data)?, text_of(&job.validation_data())?, &job.options);
    if data.is_none() && validation.is_none() {
        if options.min_sqnr.is_some() || (options.max_drop.is_some() && job.metric.is_none()) {
            return Err(Error::data("--min-sqnr and --max-drop need text to measure on").help("give some with --data"));
        }
        return Ok(Passages::default());
    }
    let settings = options.settings();
    let passages = Passages::new(model, data.as_deref(), validation.as_deref(), settings.effort, options.samples)?;
    let is_to_fit = data.is_some() && settings.effort != Effort::Fast && settings.allows(Technique::WeightRefit);
    if is_to_fit && passages.fitted_tokens() < FEW_TOKENS {
        let warning = Warning::new(format!(
            "the weights are fitted to only {} tokens that are not held out",
            passages.fitted_tokens()
        ));
        warnings.push(warning.help("give 100 kB of text or more, like that which the model will meet"));
    }
    Ok(passages)
}

fn text_of(data: &Data) -> Result<Option<String>> {
    if data.has_arrays() {
        return Err(Error::data("a language model takes text, not arrays").help(TEXT_FILES));
    }
    let files: Vec<_> = data.paths().map(|path| files_in(path)).flatten_ok().try_collect()?;
    let share = (MOST_BYTES / files.len().max(1)).max(LEAST_BYTES_OF_A_FILE);
    let chosen = quantize_quantizer::spread(files.len(), MOST_BYTES / share);
    let texts: Vec<_> = chosen.into_iter().map(|place| read(&files[place], share)).try_collect()?;
    Ok((!texts.is_empty()).then(|| texts.join("\n\n")))
}

fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let is_visible =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.');
    let mut files = Vec::new();
    for entry in WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_visible) {
        let entry = entry.map_err(|error| cannot_read(path, error.into()))?;
        if entry.file_type().is_file() && EXTENSIONS.iter().any(|extension| has_extension(entry.path(), extension)) {
            files.push(entry.into_path());
        }
    }
    if files.is_empty() {
        return Err(Error::data(format!("{} has no file that ends in .{}", path.display(), EXTENSIONS.join(", .")))
            .help(TEXT_FILES));
    }
    Ok(files)
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

fn read(path: &Path, most: usize) -> Result<String> {
    let refuse = |what: &str| Error::data(format!("{} {what}", path.display())).help(TEXT_FILES);
    let (mut reader, mut bytes) = (std::io::BufReader::new(open_text(path)?), Vec::new());
    // Up to the end of a line, so that no character and no record is cut.
    let filled = reader.by_ref().take(most as u64).read_to_end(&mut bytes);
    filled
        .and_then(|_| std::io::BufRead::read_until(&mut reader, b'\n', &mut bytes))
        .map_err(|error| cannot_read(path, error))?;
    let text =
        String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(|| refuse("is not UTF-8 text"))?;
    if !has_extension(path, "jsonl") {
        return Ok(text.replace("\r\n", "\n"));
    }
    let record = |(number, line): (usize, &str)| {
        let record = serde_json::from_str::<serde_json::Value>(line).unwrap_or_default();
        record["text"].as_str().map(str::to_owned).ok_or_else(|| refuse(&format!("has no \"text\" in line {number}")))
    };
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    Ok(lines.map(record).collect::<Result<Vec<_>>>()?.join("\n\n"))
}
