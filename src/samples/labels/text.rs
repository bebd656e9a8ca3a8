//! Labels in a table. It streams: of each row only the class is kept, and which file it names.

use std::path::Path;

use itertools::Itertools;
use quantize_graph::{Error, Result};

use super::file_names::{FileNames, Fit};
use super::layout::{Layout, Likelihood, NameColumn};
use super::{Labels, class_number, encoding_hint};
use crate::samples::origin::{self, SampleFile};
use crate::samples::table::{Cell, Contents, Row, Rows, Term, shortened};

/// One row's class.
struct Entry {
    line: u64,
    column: usize,
    text: String,
}

impl Entry {
    fn of(row: &Row, column: usize) -> Self {
        Self { line: row.line, column, text: row.text(column).to_owned() }
    }

    fn fault(&self, fault: &str) -> Error {
        Error::data(format!("line {}, column {}: \"{}\" {fault}", self.line, self.column + 1, shortened(&self.text)))
    }
}

pub(super) fn read(path: &Path, files: &[SampleFile<'_>]) -> Result<Labels> {
    let mut rows = Rows::open(path, Contents::Labels)?;
    let head = without_comments(rows.head()?);
    if let [only] = &head[..]
        && only.width() == origin::count(files)
    {
        let entries = (0..only.width()).map(|column| Entry::of(only, column)).collect_vec();
        return classes(&entries.iter().collect_vec(), &[])?.paired_by_row(files);
    }

    let layout = Layout::of(&head)?;
    let (names, mut entries) = (FileNames::new(files), Vec::new());
    let mut matches = layout.names.iter().map(|&column| Matches::new(column, files.len())).collect_vec();
    // As in `0 cat`, for as long as the rows count from 0.
    let (mut is_one_column, mut numbered_names) = (true, Some(Vec::new()));
    for row in head.into_iter().map(Ok).chain(rows).filter_ok(|row| !row.is_comment) {
        let row = row?;
        if entries.len() >= layout.skipped {
            matches.iter_mut().for_each(|matches| matches.add(&row, entries.len(), &names));
        }
        is_one_column &= row.width() == 1;
        numbered_names = numbered_names.filter(|names| class_number(row.text(0)) == Some(names.len()));
        numbered_names.iter_mut().for_each(|names| names.push(row.texts().skip(1).join(" ").trim_end().to_owned()));
        entries.push(Entry::of(&row, layout.label));
    }

    let numbered_names = numbered_names.iter().flatten().map(String::as_str).collect_vec();
    if let Ok(Some(labels)) = Labels::by_class_list(&numbered_names, files) {
        return Ok(labels);
    }
    // A first class such as `y` looks like a heading, until the rows are counted.
    let is_all_classes =
        is_one_column && entries.len() == origin::count(files) && entries.iter().all(|entry| entry.text.len() == 1);
    let body = &entries[if is_all_classes { 0 } else { layout.skipped }..];
    if is_one_column {
        let list = if layout.is_headed && entries.len() > 1 { [&entries[..], body].to_vec() } else { vec![body] };
        if let Some(labels) = class_list(&list, files)? {
            return Ok(labels);
        }
    }
    let Some(best) = matches.iter().filter(|matches| matches.applies(files)).max_by_key(|matches| matches.merit())
    else {
        return classes(&body.iter().collect_vec(), &[])?.paired_by_row(files);
    };
    // Rows of files that are not among the samples still show which classes there are.
    classes(&best.of_each_sample(&entries, files)?, if layout.is_headed { body } else { &[] })
}

/// All but one that heads the columns, as `np.savetxt` writes it.
fn without_comments(mut head: Vec<Row>) -> Vec<Row> {
    if let Some(first @ 1..) = head.iter().position(|row| !row.is_comment) {
        let is_heading = head[first - 1].width() == head[first].width()
            && head[first - 1].texts().any(|text| Term::of(text).is_label());
        head[first - 1].is_comment = !is_heading;
    }
    head.into_iter().filter(|row| !row.is_comment).collect()
}

/// Of the `readings` of one column, with its first word and without: that may be a heading, or a class such as `y`.
fn class_list(readings: &[&[Entry]], files: &[SampleFile<'_>]) -> Result<Option<Labels>> {
    let mut outcome = Ok(None);
    for entries in readings.iter().rev() {
        outcome = Labels::by_class_list(&entries.iter().map(|entry| entry.text.as_str()).collect_vec(), files);
        if matches!(outcome, Ok(Some(_))) {
            break;
        }
    }
    outcome
}

/// `others` may name more classes than `entries` do.
fn classes(entries: &[&Entry], others: &[Entry]) -> Result<Labels> {
    if let Some(entry) = entries.iter().find(|entry| entry.text.is_empty()) {
        return Err(entry.fault("is no label").help("give every sample its class"));
    }
    if entries.iter().all(|entry| Cell::of(&entry.text).number().is_none()) {
        let all = || entries.iter().copied().chain(others).filter(|entry| !entry.text.is_empty());
        if let Some(entry) = all().find(|entry| entry.text.contains([char::REPLACEMENT_CHARACTER, '\0'])) {
            return Err(entry.fault("is not UTF-8 text").help("save the file as CSV, in UTF-8"));
        }
        let names = entries.iter().map(|entry| entry.text.as_str()).collect_vec();
        return Ok(Labels::by_name(&names, &all().map(|entry| entry.text.as_str()).collect_vec()));
    }
    let number = |entry: &&Entry| {
        let fault = || entry.fault("is not a class number").help("give whole numbers, counted from 0");
        class_number(&entry.text).ok_or_else(fault)
    };
    entries.iter().map(number).try_collect().map(Labels::by_number)
}

/// The rows that name each file, in one column.
struct Matches {
    column: NameColumn,
    /// For each file, the places of the rows that fit it best.
    rows: Vec<Option<(Fit, Vec<usize>)>>,
    /// For each file, a line whose name fits another file just as well.
    shared_lines: Vec<Option<u64>>,
    /// A name that fits no file: one that did not decode, or else the first.
    stray: Option<String>,
}

impl Matches {
    fn new(column: NameColumn, files: usize) -> Self {
        Self { column, rows: vec![None; files], shared_lines: vec![None; files], stray: None }
    }

    fn add(&mut self, row: &Row, place: usize, names: &FileNames) {
        let text = row.text(self.column.column);
        match names.find(text)[..] {
            [] if self.stray.is_none() || text.contains(char::REPLACEMENT_CHARACTER) => self.stray = Some(text.into()),
            [(file, fit)] => match &mut self.rows[file] {
                Some((best, places)) if *best == fit => places.push(place),
                Some((best, _)) if *best > fit => {}
                slot => *slot = Some((fit, vec![place])),
            },
            ref several => several.iter().for_each(|&(file, _)| self.shared_lines[file] = Some(row.line)),
        }
    }

    fn named(&self) -> usize {
        self.rows.iter().flatten().count()
    }

    fn merit(&self) -> (usize, Likelihood) {
        (self.named(), self.column.likelihood)
    }

    /// Samples in one array have no names of their own, so any that the table gives are not theirs.
    fn applies(&self, files: &[SampleFile<'_>]) -> bool {
        let are_single = files.iter().all(|file| file.samples.len() == 1);
        let are_files = files.iter().all(|file| !file.origin.file.as_os_str().is_empty());
        match self.column.likelihood {
            _ if !are_files => false,
            Likelihood::Sure if files.len() == 1 && !are_single => {
                matches!(self.rows[0], Some((fit, _)) if fit.has_extension)
            }
            Likelihood::Sure => true,
            Likelihood::Likely => are_single && self.named() > 0,
            Likelihood::Possible => are_single && self.named() == files.len(),
        }
    }

    fn of_each_sample<'e>(&self, entries: &'e [Entry], files: &[SampleFile<'_>]) -> Result<Vec<&'e Entry>> {
        let mut of_samples = Vec::new();
        for (place, SampleFile { origin, samples }) in files.iter().enumerate() {
            let Some((_, rows)) = &self.rows[place] else { return Err(self.missing(place, &origin.file)) };
            let rows = rows.iter().map(|&row| &entries[row]).collect_vec();
            if rows.iter().map(|entry| &entry.text).all_equal() {
                of_samples.extend(std::iter::repeat_n(rows[0], samples.len()));
            } else if rows.len() == samples.len() {
                of_samples.extend(rows);
            } else {
                let lines = rows.iter().take(5).map(|entry| entry.line).join(", ");
                return Err(Error::data(format!("it has more than one label for {}", origin.file.display()))
                    .detail(format!("on lines {lines}"))
                    .help("list each sample once, by its path within the folder"));
            }
        }
        Ok(of_samples)
    }

    fn missing(&self, place: usize, file: &Path) -> Error {
        let (file, column) = (file.display(), self.column.column + 1);
        if let Some(line) = self.shared_lines[place] {
            return Error::data(format!("the name on line {line} fits {file} and another sample alike"))
                .help("list each sample by its whole path within the folder");
        }
        let hint = encoding_hint(self.stray.iter().map(String::as_str));
        let error = if self.named() == 0 {
            Error::data(format!("the names in column {column} match none of the samples, such as {file}")).help(
                format!("spell them as the files are named{hint}; to pair rows and files in order, delete that column"),
            )
        } else {
            Error::data(format!("it has no label for {file}"))
                .help(format!("list each sample once, by its path within the folder{hint}"))
        };
        self.stray.iter().map(|name| format!("no sample is named \"{}\"", shortened(name))).fold(error, Error::detail)
    }
}
