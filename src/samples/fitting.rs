//! Suits a catalog to one signature: leaves out what is for the others, and brings arrays to the lengths that it has.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use itertools::{Itertools, izip};
use quantize_graph::{Error, Graph, Port, Result, Warning, shape};

use super::array::StoredArray;
use super::chunk::{Chunk, Content};
use super::npy::Spools;
use super::set::fed_inputs;
use super::storage::Spool;
use super::{Catalog, names};

/// Tells a chunk in the catalogs of all signatures.
type Mark = (String, Option<Vec<usize>>);

/// What one signature made of the samples that any may take.
#[derive(Default)]
pub(crate) struct Fit {
    used: HashSet<Mark>,
    misfits: Vec<(Mark, Error)>,
    /// Why it has no samples, if some were given.
    lack: Option<Error>,
}

impl Catalog {
    /// Cuts or repeats the arrays that differ from their input only along its `free_axes`.
    pub fn bring_to_size(&mut self, graph: &Graph, free_axes: impl Fn(&Port) -> Vec<usize>) -> Result<()> {
        let (spool, spools, mut resized) = (Arc::<Spool>::default(), Spools::default(), HashMap::new());
        for (port, chunks) in self.chunks_of_inputs(graph) {
            let (shape, axes) = (graph.shape(port.value), free_axes(port));
            for chunk in chunks.into_iter().filter(|chunk| !axes.is_empty() && !fits(chunk, shape)) {
                let Some(wanted) = chunk.shape().and_then(|given| suited_shape(given, shape, &axes)) else { continue };
                let array = match chunk.content()? {
                    Content::Array(array) => array.clone(),
                    Content::Npy(file) => file.load(&spools)?,
                    _ => continue,
                };
                resized.insert(std::ptr::from_ref(chunk), cut_or_repeated(&array, wanted, &spool)?);
            }
        }
        if !resized.is_empty() {
            let warning = Warning::new("samples of other sizes than the model's were cut or repeated to fit");
            self.warnings.push(warning.help("for ranges and figures from real inputs alone, give samples of one size, or of each signature with --data KEY:NAME=PATH"));
        }
        for chunk in &mut self.chunks {
            if let Some(array) = resized.remove(&std::ptr::from_ref(chunk)) {
                chunk.content = Ok(Content::Array(array));
            }
        }
        Ok(())
    }

    /// Drops the chunks that do not fit their input in `graph`, and all if an input is left with none.
    pub fn keep_fitting(&mut self, graph: &Graph) -> Fit {
        let (mut fit, mut dropped) = (Fit::default(), HashSet::new());
        let inputs = self.chunks_of_inputs(graph);
        let shares_tables = inputs.len() > 1 && self.has_tables();
        for (port, chunks) in inputs.into_iter().filter(|_| !self.chunks.is_empty()) {
            let shape = graph.shape(port.value);
            let (fitting, misfits): (Vec<_>, Vec<_>) = chunks.into_iter().partition(|chunk| fits(chunk, shape));
            if fitting.is_empty() && !shares_tables {
                fit.lack.get_or_insert_with(|| self.missing(port));
            }
            fit.used.extend(fitting.into_iter().map(mark));
            for chunk in misfits.into_iter().filter(|chunk| !chunk.has_rivals) {
                dropped.insert(std::ptr::from_ref(chunk));
                fit.misfits.push((mark(chunk), chunk.misfit(&port.name, shape, shape.iter().product())));
            }
        }
        if fit.lack.is_some() {
            let known_shapes = std::mem::take(&mut self.known_shapes);
            *self = Self::default();
            self.known_shapes = known_shapes;
            fit.used.clear();
        }
        self.chunks =
            self.chunks.iter().filter(|chunk| !dropped.contains(&std::ptr::from_ref(*chunk))).cloned().collect();
        fit
    }

    fn chunks_of_inputs<'g>(&self, graph: &'g Graph) -> Vec<(&'g Port, Vec<&Chunk>)> {
        let fed = fed_inputs(graph);
        let chunks = |(position, &(_, port)): (usize, &(usize, &'g Port))| {
            (port, self.chunks_for(&names(port), Some(position), fed.len() == 1))
        };
        fed.iter().enumerate().map(chunks).collect()
    }
}

/// Samples that no signature takes are a mistake.
pub(crate) fn check_all_used(fits: &[Fit]) -> Result<()> {
    let is_used = |mark: &Mark| fits.iter().any(|fit| fit.used.contains(mark));
    let unused = fits.iter().flat_map(|fit| &fit.misfits).find(|(mark, _)| !is_used(mark)).map(|(_, error)| error);
    let lack = fits.first().and_then(|fit| fit.lack.as_ref()).filter(|_| fits.iter().all(|fit| fit.used.is_empty()));
    unused.or(lack).map_or(Ok(()), |error| Err(error.clone().detail("no other signature takes these samples either")))
}

fn mark(chunk: &Chunk) -> Mark {
    (chunk.title.clone(), chunk.shape().map(<[usize]>::to_vec))
}

/// As whole inputs, or as single samples of a batch. One that cannot be read has its fault told when it is bound.
fn fits(chunk: &Chunk, shape: &[usize]) -> bool {
    let holds = |shape: &[usize]| !matches!(chunk.count(shape, false), Ok(None));
    holds(shape) || (shape.len() > 1 && holds(&shape[1..]))
}

/// What an array of shape `given` must become for an input of `shape`. Their last axes correspond, and the array's first
/// one counts samples unless it is the only one.
fn suited_shape(given: &[usize], shape: &[usize], free_axes: &[usize]) -> Option<Vec<usize>> {
    let mut wanted = given.to_vec();
    let is_one_sample = given.len() < shape.len();
    for (size, axis) in wanted.iter_mut().skip(usize::from(!is_one_sample)).rev().zip((0..shape.len()).rev()) {
        if free_axes.contains(&axis) && *size > 0 {
            *size = shape[axis];
        } else if *size != shape[axis] {
            return None;
        }
    }
    (wanted != given).then_some(wanted)
}

fn cut_or_repeated(array: &StoredArray, shape: Vec<usize>, spool: &Arc<Spool>) -> Result<StoredArray> {
    let last_changed = izip!(&array.shape, &shape).rposition(|(given, wanted)| given != wanted).unwrap_or(0);
    let (strides, wanted_strides) = (shape::strides(&array.shape), shape::strides(&shape[..last_changed]));
    let (given_length, length) =
        (array.shape[last_changed] * strides[last_changed], shape[last_changed] * strides[last_changed]);
    let row = |number: usize| {
        let offsets = (0..last_changed)
            .map(|axis| number / wanted_strides[axis] % shape[axis] % array.shape[axis] * strides[axis]);
        let given = array.bytes(offsets.sum(), given_length.min(length))?;
        Ok(given.iter().copied().cycle().take(length * array.element.size).collect_vec())
    };
    let (storage, _) = spool.append((0..shape[..last_changed].iter().product()).map(row))?;
    Ok(StoredArray { element: array.element, shape, storage })
}
