//! Each sample's class: from an array, a text file, a labelled data set, or the names of subfolders.

mod array;
mod file_names;
mod layout;
mod text;

use std::collections::HashMap;
use std::path::Path;

use itertools::Itertools;
use quantize_graph::{Error, Result, Warning};

use super::array::StoredArray;
use super::folder::Kind;
use super::order::PADDING_HELP;
use super::origin::{self, SampleFile};
use super::spelling::folded;
use super::table::{Cell, shortened};

#[derive(Debug, PartialEq)]
pub(crate) struct Labels {
    /// One for each sample.
    pub classes: Vec<usize>,
    /// How many names there were, if classes are places among names. That holds only if all are there.
    name_count: Option<usize>,
}

impl Labels {
    pub(super) fn read(path: &Path, files: &[SampleFile<'_>]) -> Result<Self> {
        let labels = match Kind::of(path)? {
            Kind::Npy => array::load_npy(path).and_then(|arrays| array::read(&arrays, files)),
            Kind::Npz => array::load_npz(path).and_then(|arrays| array::read(&arrays, files)),
            Kind::Image | Kind::Sound | Kind::Other => text::read(path, files),
        };
        labels.map_err(|error| error.context(path.display()))
    }

    /// What a data set gives beside its `count` samples, if that is a class for each out of at most `classes`.
    pub(super) fn of_data_set(arrays: &[StoredArray], count: usize, classes: usize) -> Option<Self> {
        array::beside_samples(arrays, count, classes)
    }

    pub(super) fn of_subfolders(files: &[SampleFile<'_>]) -> Option<Self> {
        let names = subfolders(files).filter(|names| !names.iter().all_equal())?;
        let numbers = names.iter().map(|name| name.parse().ok()).collect::<Option<_>>();
        Some(numbers.map_or_else(|| Self::by_name(&names, &names), Self::by_number))
    }

    /// The name of each of `count` classes. `labels` overrule the alphabet.
    pub(super) fn names_of_subfolders(
        labels: Option<&Self>,
        files: &[SampleFile<'_>],
        count: usize,
    ) -> Option<Vec<String>> {
        let names = subfolders(files).filter(|names| names.iter().any(|name| class_number(name).is_none()))?;
        let classes = labels.map_or_else(|| Self::by_name(&names, &names).classes, |labels| labels.classes.clone());
        let (classes, names): (Vec<_>, Vec<_>) = classes.into_iter().zip(names).unique().sorted().unzip();
        (classes.into_iter().eq(0..count) && names.iter().all_unique())
            .then(|| names.into_iter().map(str::to_owned).collect())
    }

    fn by_number(classes: Vec<usize>) -> Self {
        Self { classes, name_count: None }
    }

    /// Classes are numbered in the order of `all` their names, as Keras and torchvision do.
    fn by_name(names: &[&str], all: &[&str]) -> Self {
        let sorted = all.iter().unique().sorted().collect_vec();
        let classes = names.iter().map(|name| sorted.partition_point(|known| *known < name)).collect();
        Self { classes, name_count: Some(sorted.len()) }
    }

    /// From a list of class names in the model's order, for samples in subfolders of those names.
    /// It is none if `list` is no such list, and may hold each sample's class instead.
    fn by_class_list(list: &[&str], files: &[SampleFile<'_>]) -> Result<Option<Self>> {
        let may_be_by_row = list.len() == origin::count(files);
        let has_numbers = list.iter().any(|name| class_number(name).is_some());
        let is_list = list.iter().all_unique() && !(has_numbers && may_be_by_row);
        let Some(subfolders) = subfolders(files).filter(|_| is_list) else { return Ok(None) };

        let exact: HashMap<&str, usize> = list.iter().copied().zip(0..).collect();
        let loose = list.iter().map(|name| folded(name)).zip(0..).into_group_map();
        let place =
            |name: &str| exact.get(name).or_else(|| loose.get(&folded(name))?.iter().exactly_one().ok()).copied();
        match subfolders.iter().find(|name| place(name).is_none()) {
            None => {
                let classes = subfolders.iter().filter_map(|name| place(name)).collect();
                Ok(Some(Self { classes, name_count: Some(list.len()) }))
            }
            Some(name) if !has_numbers && subfolders.iter().any(|name| place(name).is_some()) => {
                Err(Error::data(format!("it lists class names, but not that of the subfolder {}", shortened(name)))
                    .help(format!("spell each as its subfolder does{}", encoding_hint(list.iter().copied()))))
            }
            Some(_) => Ok(None),
        }
    }

    /// Checks labels that are paired with the samples by their places alone.
    fn paired_by_row(self, files: &[SampleFile<'_>]) -> Result<Self> {
        let (found, wanted) = (self.classes.len(), origin::count(files));
        if found != wanted {
            let hint = if found == wanted + 1 { ", and write any heading as `label`" } else { "" };
            return Err(Error::data(format!("it has {found} labels, for {wanted} samples"))
                .help(format!("give one class for each sample, in the same order{hint}")));
        }
        let in_other_order = origin::in_numeric_order(files).into_iter().map(|sample| self.classes[sample]);
        match origin::first_swap(files).filter(|_| !in_other_order.eq(self.classes.iter().copied())) {
            Some(swap) => Err(Error::data("it names no files, and the samples could be in either of two orders")
                .detail(swap.to_string())
                .help(format!("put each file's name beside its class, as in 2.png,7; or {PADDING_HELP}"))),
            None => Ok(self),
        }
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

/// Says how subfolders such as `2` and `10` were taken, since Keras and torchvision would number them otherwise.
pub(super) fn numbered_subfolders_notice(files: &[SampleFile<'_>]) -> Option<Warning> {
    let names = subfolders(files)?.into_iter().unique().sorted();
    let numbers: Vec<usize> = names.map(|name| name.parse().ok()).collect::<Option<_>>()?;
    (!numbers.is_sorted()).then(|| {
        Warning::new("each subfolder's number was taken as its class, though Keras and torchvision put 10 before 2")
            .help("if they numbered the model's classes, give --labels a file that lists the subfolders in their order")
    })
}

/// Of each sample.
fn subfolders<'a>(files: &[SampleFile<'a>]) -> Option<Vec<&'a str>> {
    files.iter().flat_map(|file| file.samples.clone().map(|_| file.origin.subfolder())).collect()
}

fn whole(number: f64) -> Option<usize> {
    (number >= 0.0 && number.fract() == 0.0).then_some(number as usize)
}

fn class_number(text: &str) -> Option<usize> {
    whole(Cell::of(text).number()?)
}

/// The end of a remedy, if some of `texts` did not decode.
fn encoding_hint<'t>(mut texts: impl Iterator<Item = &'t str>) -> &'static str {
    if texts.any(|text| text.contains(char::REPLACEMENT_CHARACTER)) {
        ", and save the file as UTF-8, which it is not"
    } else {
        ""
    }
}
