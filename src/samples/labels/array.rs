//! Labels in arrays: class numbers, one-hot rows, or class names.

use std::path::Path;

use itertools::Itertools;
use quantize_graph::{Error, Result};

use super::{Labels, class_number, whole};
use crate::samples::array::StoredArray;
use crate::samples::npy::{NpyFile, Spools};
use crate::samples::origin::{self, SampleFile};

pub(super) fn load_npy(path: &Path) -> Result<Vec<StoredArray>> {
    let spools = Spools::default();
    NpyFile::open(path)?.iter().map(|array| array.load(&spools)).collect()
}

pub(super) fn load_npz(path: &Path) -> Result<Vec<StoredArray>> {
    let arrays = NpyFile::open_all(path)?;
    let (is_alone, keys) = (arrays.len() == 1, arrays.iter().map(|(key, _)| key).join(", "));
    let found = arrays.into_iter().find(|(key, _)| is_alone || ["labels", "label", "y"].contains(&key.as_str()));
    let missing =
        || Error::data(format!("none of its arrays ({keys}) is named labels")).help("save them under that key");
    Ok(vec![found.ok_or_else(missing)?.1?.load(&Spools::default())?])
}

pub(super) fn read(arrays: &[StoredArray], files: &[SampleFile<'_>]) -> Result<Labels> {
    if arrays.iter().all(|array| array.element.is_text()) {
        let names = texts(arrays)?;
        let names = names.iter().map(String::as_str).collect_vec();
        return Labels::by_class_list(&names, files)?.map_or_else(|| of_texts(&names).paired_by_row(files), Ok);
    }
    let elements: usize = arrays.iter().map(StoredArray::elements).sum();
    let count = origin::count(files);
    let width = match arrays {
        [only] if elements != count => only.shape.iter().skip(1).product(),
        _ if elements.is_multiple_of(count) => elements / count,
        _ => 1,
    };
    let labels = of_numbers(arrays, width.max(1))?.ok_or_else(|| {
        Error::data("it holds neither class numbers nor one-hot rows").help("give whole numbers, counted from 0")
    })?;
    labels.paired_by_row(files)
}

/// A data set may as well pair its samples with masks or measurements, which are no labels and no fault.
pub(super) fn beside_samples(arrays: &[StoredArray], count: usize, classes: usize) -> Option<Labels> {
    let elements: usize = arrays.iter().map(StoredArray::elements).sum();
    if elements == count && arrays.iter().all(|array| array.element.is_text()) {
        return Some(of_texts(&texts(arrays).ok()?.iter().map(String::as_str).collect_vec()));
    }
    let width = elements / count;
    if !elements.is_multiple_of(count) || !(1..=classes).contains(&width) {
        return None;
    }
    of_numbers(arrays, width).ok()?.filter(|labels| labels.classes.len() == count)
}

fn texts(arrays: &[StoredArray]) -> Result<Vec<String>> {
    arrays
        .iter()
        .map(|array| array.bytes(0, array.elements()).map(|bytes| array.element.texts(bytes)))
        .flatten_ok()
        .collect()
}

fn of_texts(names: &[&str]) -> Labels {
    let numbers = names.iter().map(|name| class_number(name)).collect::<Option<_>>();
    numbers.map_or_else(|| Labels::by_name(names, names), Labels::by_number)
}

/// From class numbers, or one-hot rows of `width`.
fn of_numbers(arrays: &[StoredArray], width: usize) -> Result<Option<Labels>> {
    const BLOCK_ELEMENTS: usize = 1 << 16;
    let block = BLOCK_ELEMENTS.next_multiple_of(width);
    let mut classes = Vec::new();
    for array in arrays {
        if array.element.is_text() || !array.elements().is_multiple_of(width) {
            return Ok(None);
        }
        for start in (0..array.elements()).step_by(block) {
            let (element, bytes) =
                array.element.little_endian(array.bytes(start, block.min(array.elements() - start))?);
            let Some(found) = element.reals(&bytes).chunks(width).map(class_of).collect::<Option<Vec<_>>>() else {
                return Ok(None);
            };
            classes.extend(found);
        }
    }
    Ok(Some(Labels::by_number(classes)))
}

fn class_of(row: &[f64]) -> Option<usize> {
    match row {
        [number] => whole(*number),
        _ => row.iter().positions(|&value| value != 0.0).exactly_one().ok(),
    }
}
