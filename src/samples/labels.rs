//! Each sample's class: from an array, a text file, or the names of subfolders.

use std::collections::HashMap;
use std::path::Path;

use itertools::Itertools;
use quantize_graph::{Error, Result};

use super::chunk::subfolder;
use super::folder::Kind;
use super::npy::{NpyFile, Spools};
use super::table::{self, Row};

/// How far down a file the heading of its columns may be.
const MAX_TITLE_ROWS: usize = 20;

#[derive(Debug, PartialEq)]
pub(crate) struct Labels {
    /// One for each sample.
    pub classes: Vec<usize>,
    /// How many names there were, if classes are places among sorted names. That holds only if all are there.
    name_count: Option<usize>,
}

impl Labels {
    /// `files` has each sample's path within its folder.
    pub(super) fn read(path: &Path, files: &[&Path]) -> Result<Self> {
        let kind = Kind::of(path)?;
        let read = || {
            let labels = match kind {
                Kind::Npy => from_array(&NpyFile::open(path)?)?,
                Kind::Npz => from_array(&labels_in(NpyFile::open_all(path)?)?)?,
                _ => from_rows(table::rows(path)?.try_collect()?, files)?,
            };
            if labels.classes.len() != files.len() {
                let message = format!("it has {} labels, for {} samples", labels.classes.len(), files.len());
                return Err(Error::data(message).help("give one class number for each sample, in the same order"));
            }
            Ok(labels)
        };
        read().map_err(|error| error.context(path.display()))
    }

    pub(super) fn of_subfolders(files: &[&Path]) -> Option<Self> {
        let names: Vec<_> = files.iter().map(|file| subfolder(file)).collect::<Option<_>>()?;
        let numbers = names.iter().map(|name| name.parse().ok()).collect::<Option<_>>();
        (!names.iter().all_equal()).then(|| numbers.map_or_else(|| Self::by_name(&names), Self::by_number))
    }

    fn by_number(classes: Vec<usize>) -> Self {
        Self { classes, name_count: None }
    }

    /// Classes are numbered in the order of their names, as Keras and torchvision do.
    fn by_name(names: &[&str]) -> Self {
        let sorted = names.iter().sorted().dedup().collect_vec();
        let classes = names.iter().map(|name| sorted.partition_point(|known| *known < name)).collect();
        Self { classes, name_count: Some(sorted.len()) }
    }

    /// Whether these can be the classes of an output that scores `count` of them.
    pub fn fit(&self, count: usize) -> bool {
        self.name_count.is_none_or(|names| names == count) && self.classes.iter().all(|&class| class < count)
    }

    pub fn describe(&self) -> String {
        match self.name_count {
            Some(count) => format!("name {count} classes"),
            None => format!("go up to class {}", self.classes.iter().max().unwrap_or(&0)),
        }
    }
}

fn labels_in(arrays: Vec<(String, Result<NpyFile>)>) -> Result<NpyFile> {
    let (is_alone, keys) = (arrays.len() == 1, arrays.iter().map(|(key, _)| key).join(", "));
    let found = arrays.into_iter().find(|(key, _)| is_alone || ["labels", "label", "y"].contains(&key.as_str()));
    let missing =
        || Error::data(format!("none of its arrays ({keys}) is named labels")).help("save them under that key");
    found.ok_or_else(missing)?.1
}

/// Class numbers, or one-hot rows.
fn from_array(file: &NpyFile) -> Result<Labels> {
    let array = file.load(&Spools::default())?;
    let (element, bytes) = array.element.little_endian(array.storage.read(0, array.elements() * array.element.size)?);
    let class = |row: &[f64]| match row {
        [number] => whole(*number),
        _ => row.iter().positions(|&value| value != 0.0).exactly_one().ok(),
    };
    let width = array.shape.iter().skip(1).product::<usize>().max(1);
    let classes = element.reals(&bytes).chunks(width).map(class).collect::<Option<_>>();
    classes.map(Labels::by_number).ok_or_else(|| {
        Error::data("it holds neither class numbers nor one-hot rows").help("give whole numbers, counted from 0")
    })
}

fn whole(number: f64) -> Option<usize> {
    (number >= 0.0 && number.fract() == 0.0).then_some(number as usize)
}

fn class_number(cell: &str) -> Option<usize> {
    whole(cell.strip_suffix(",0").unwrap_or(cell).parse().ok()?)
}

fn from_rows(mut rows: Vec<Row>, files: &[&Path]) -> Result<Labels> {
    if let [Row { line, cells }] = &rows[..]
        && cells.len() == files.len()
    {
        rows = cells.iter().map(|cell| Row { line: *line, cells: vec![cell.clone()] }).collect();
    }
    if let Some(labels) = by_class_list(&rows, files) {
        return Ok(labels);
    }
    let (body, column) = label_column(&rows)?;
    let body = in_sample_order(body, column, files)?;
    if let Some(row) = body.iter().find(|row| row.cell(column).is_empty()) {
        return Err(row.fault(column, "is no label").help("give every sample its class"));
    }
    if body.iter().all(|row| row.cell(column).parse::<f64>().is_err()) {
        return Ok(Labels::by_name(&body.iter().map(|row| row.cell(column)).collect_vec()));
    }
    let number = |row: &&Row| {
        let fault = || row.fault(column, "is not a class number").help("give whole numbers, counted from 0");
        class_number(row.cell(column)).ok_or_else(fault)
    };
    body.iter().map(number).try_collect().map(Labels::by_number)
}

/// A list of class names, in the model's order, for samples in subfolders of those names.
fn by_class_list(rows: &[Row], files: &[&Path]) -> Option<Labels> {
    let places: HashMap<&str, usize> = rows.iter().enumerate().map(|(place, row)| (row.cell(0), place)).collect();
    let is_name =
        |row: &Row| row.cells.len() == 1 && row.label_column().is_none() && class_number(row.cell(0)).is_none();
    if places.len() != rows.len() || !rows.iter().all(is_name) {
        return None;
    }
    let classes = files.iter().map(|file| places.get(subfolder(file)?).copied()).collect::<Option<_>>()?;
    Some(Labels { classes, name_count: Some(rows.len()) })
}

/// The rows under the heading, and the column that holds their classes.
fn label_column(rows: &[Row]) -> Result<(&[Row], usize)> {
    let mut top = rows.iter().take(MAX_TITLE_ROWS);
    if let Some((place, column)) = top.clone().enumerate().find_map(|(place, row)| Some((place, row.label_column()?))) {
        return Ok((&rows[place + 1..], column));
    }
    let body = &rows[top.position(|row| row.cells.iter().any(|cell| class_number(cell).is_some())).unwrap_or(0)..];
    let Some(first) = body.first() else { return Ok((body, 0)) };
    let filled = first.cells.iter().positions(|cell| !cell.is_empty()).collect_vec();
    let numeric = filled.iter().copied().filter(|&column| class_number(first.cell(column)).is_some()).collect_vec();
    let counts_rows = |column| {
        (0..2).any(|start| (start..).zip(body).all(|(place, row)| class_number(row.cell(column)) == Some(place)))
    };
    match (&filled[..], &numeric[..]) {
        (&[column], _) | (_, &[column]) | (&[_, column], []) => Ok((body, column)),
        (_, &[index, column]) if counts_rows(index) => Ok((body, column)),
        _ => Err(Error::data(format!("line {} has {} columns, and none is headed label", first.line, filled.len()))
            .help("add a heading, or keep only the column of class numbers")),
    }
}

/// The row of each sample: by its file's name, if a column has those, and otherwise in order.
fn in_sample_order<'r>(body: &'r [Row], label: usize, files: &[&Path]) -> Result<Vec<&'r Row>> {
    // A file goes by its path, by any end of it, or by its stem.
    let spellings = |file: &Path| {
        let parts = file.to_string_lossy().split(['/', '\\']).map(str::to_owned).collect_vec();
        let ends = (0..parts.len()).map(|start| parts[start..].join("/")).collect_vec();
        ends.into_iter().chain(file.file_stem().map(|stem| stem.to_string_lossy().into_owned()))
    };
    let columns = (0..body.first().map_or(0, |row| row.cells.len())).filter(|&column| column != label);
    for column in columns.filter(|_| files.iter().all_unique()) {
        let mut by_name: HashMap<String, Vec<&Row>> = HashMap::new();
        for row in body {
            let name = Path::new(row.cell(column));
            spellings(name).dedup().for_each(|spelling| by_name.entry(spelling).or_default().push(row));
        }
        let find = |file: &Path| spellings(file).find_map(|spelling| by_name.get(&spelling));
        if files.iter().any(|file| find(file).is_some()) {
            let row_of = |file: &&Path| match find(file).map(Vec::as_slice) {
                Some([first, rest @ ..]) if rest.iter().all(|row| row.cell(label) == first.cell(label)) => Ok(*first),
                found => Err(Error::data(format!(
                    "it has {} label for {}",
                    if found.is_some() { "more than one" } else { "no" },
                    file.display()
                ))
                .help("list each sample once, by its path within the folder")),
            };
            return files.iter().map(row_of).collect();
        }
    }
    Ok(body.iter().collect())
}
