//! Lists the chunks that the sources hold, and tells which input each is for.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use quantize_graph::{Error, Graph, Port, Result, Warning};

use super::array::StoredArray;
use super::chunk::{Chunk, Content};
use super::folder::{self, Kind};
use super::growth::check_growth;
use super::npy::NpyFile;
use super::origin::Origin;
use super::set::fed_inputs;
use super::sound::Clip;
use super::table::{Table, Term};
use super::{Binding, Data, SampleSet, Source, order, rivals};
use crate::Options;

#[derive(Default)]
pub(crate) struct Catalog {
    pub(super) chunks: Vec<Chunk>,
    /// The bindings that the user spelled out. Unlike a spare key of an archive, each must find its input.
    pub(super) stated: Vec<Binding>,
    /// Input shapes from saved statistics, which stand in for samples.
    pub known_shapes: BTreeMap<String, Vec<usize>>,
    /// Whether the job's other samples have images, which `--mean` and `--std` may be meant for.
    pub is_beside_images: bool,
    /// Where sizes stay open, the largest sample gives them, so that none is cut.
    prefers_largest: bool,
    pub(super) warnings: Vec<Warning>,
}

impl Catalog {
    pub fn open(data: &Data, options: &Options) -> Result<Self> {
        let mut catalog = Self { prefers_largest: !options.resizable.is_empty(), ..Self::default() };
        for (place, (binding, source)) in data.sources.iter().enumerate() {
            match source {
                Source::Array(array) => {
                    let origin =
                        Origin { folder: Path::new("").into(), file: PathBuf::new(), numeric_place: (place, 0) };
                    catalog.add(binding.clone(), "the array".to_owned(), &origin, Ok(Content::Array(array.clone())));
                }
                Source::Path(path) => {
                    catalog.add_path(binding, path, place, options)?;
                    catalog.stated.push(binding.clone());
                }
            }
        }
        Ok(catalog)
    }

    pub fn has_tables(&self) -> bool {
        self.chunks.iter().any(|chunk| is_table(&chunk.origin.file))
    }

    /// Images that share a folder with arrays do not count, since they may be plots.
    pub fn has_images(&self) -> bool {
        self.chunks.iter().any(|chunk| chunk.is_image() && !chunk.has_rivals)
    }

    /// `source` is the path's place among all that were given.
    fn add_path(&mut self, binding: &Binding, path: &Path, source: usize, options: &Options) -> Result<()> {
        let whole = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        if !path.is_dir() {
            let (folder, file) =
                (whole.parent().unwrap_or(&whole).into(), whole.file_name().unwrap_or_default().into());
            return self.add_file(
                binding,
                path,
                Kind::of(path)?,
                &Origin { folder, file, numeric_place: (source, 0) },
                options,
            );
        }
        let files = folder::list(path, &mut self.warnings)?;
        let inner = files.iter().map(|(file, _)| file.strip_prefix(path).unwrap_or(file)).collect_vec();
        let (first, folder) = (self.chunks.len(), Arc::<Path>::from(whole));
        for (((file, kind), &inner), place) in files.iter().zip(&inner).zip(order::numeric_places(&inner)) {
            let origin = Origin { folder: folder.clone(), file: inner.into(), numeric_place: (source, place) };
            self.add_file(binding, file, *kind, &origin, options)?;
        }
        let has_both_kinds = !self.chunks[first..].iter().map(rivals::is_recording).all_equal();
        self.chunks[first..].iter_mut().for_each(|chunk| chunk.has_rivals = has_both_kinds);
        Ok(())
    }

    fn add(&mut self, binding: Binding, title: String, origin: &Origin, content: Result<Content>) {
        self.chunks.push(Chunk { binding, title, origin: origin.clone(), has_rivals: false, content });
    }

    fn add_file(
        &mut self,
        binding: &Binding,
        path: &Path,
        kind: Kind,
        origin: &Origin,
        options: &Options,
    ) -> Result<()> {
        let title = path.display().to_string();
        let mut add = |binding, title, content| self.add(binding, title, origin, content);
        match kind {
            Kind::Image => add(binding.clone(), title, Ok(Content::Image(path.into()))),
            Kind::Sound => add(binding.clone(), title, Clip::open(path).map(Content::Sound)),
            Kind::Npy => match NpyFile::open(path) {
                Ok(arrays) => {
                    let is_alone = arrays.len() == 1;
                    for (number, array) in (1..).zip(arrays) {
                        let title = if is_alone { title.clone() } else { format!("array {number} in {title}") };
                        add(binding.clone(), title, Ok(Content::Npy(array)));
                    }
                }
                Err(error) => add(binding.clone(), title, Err(error)),
            },
            Kind::Npz => {
                let arrays = NpyFile::open_all(path).map_err(|error| error.context(&title))?;
                let is_alone = arrays.len() == 1;
                for (key, array) in arrays {
                    let bound = match binding {
                        // What np.savez calls an array that it was given no name for.
                        Binding::Auto if is_alone && key == "arr_0" => Binding::Auto,
                        Binding::Auto => Binding::Name(key.clone()),
                        Binding::Name(name) if !is_alone && !same_name(name, &key) => continue,
                        stated => stated.clone(),
                    };
                    add(bound, format!("{key} in {title}"), array.map(Content::Npy));
                }
            }
            Kind::Other if is_table(path) => {
                add(binding.clone(), title, Table::read(path, &options.columns).map(Content::Table))
            }
            Kind::Other => {
                return Err(Error::data(format!("{title} holds no samples in a known format")).help(
                    "give an .npz, .npy or .csv file, or a folder of arrays, images or .wav files; save a spreadsheet as CSV",
                ));
            }
        }
        Ok(())
    }

    /// The chunks for an input that goes by `names`: those bound to it, else those in a file or subfolder
    /// of its name, else, if `takes_unnamed`, those bound to nothing.
    pub(super) fn chunks_for(&self, names: &[&str], position: Option<usize>, takes_unnamed: bool) -> Vec<&Chunk> {
        let is_named = |name: &str| names.iter().any(|known| same_name(known, name));
        let is_bound = |chunk: &Chunk| match &chunk.binding {
            Binding::Name(name) => is_named(name),
            Binding::Position(place) => position == Some(*place),
            Binding::Auto => false,
        };
        let is_filed = |chunk: &Chunk| {
            let stem =
                chunk.origin.file.file_stem().and_then(|stem| stem.to_str()).filter(|_| !rivals::is_recording(chunk));
            chunk.binding == Binding::Auto && stem.into_iter().chain(chunk.origin.subfolder()).any(is_named)
        };
        // A folder that has samples under the input's name has other things under other names.
        let source = |chunk: &Chunk| chunk.origin.numeric_place.0;
        let sorted: HashSet<_> = self.chunks.iter().filter(|chunk| is_filed(chunk)).map(source).collect();
        let is_unnamed = |chunk: &Chunk| chunk.binding == Binding::Auto && !sorted.contains(&source(chunk));
        let takes = |chunk: &&Chunk| is_bound(chunk) || is_filed(chunk) || (takes_unnamed && is_unnamed(chunk));
        self.chunks.iter().filter(takes).collect()
    }

    /// The `declared` shape of an input, with its unknown sizes taken from the first sample.
    pub fn shape_hint(&self, name: &str, declared: Option<&[Option<usize>]>) -> Option<Vec<usize>> {
        if let Some((_, shape)) = self.known_shapes.iter().find(|(known, _)| same_name(known, name)) {
            return Some(shape.clone()).filter(|shape| declared.is_none_or(|declared| declared.len() == shape.len()));
        }
        let agrees = |shape: &Vec<usize>| {
            let sizes = |declared: &[Option<usize>]| {
                declared.iter().zip(shape).skip(1).all(|(known, size)| known.is_none_or(|known| known == *size))
            };
            declared.is_none_or(|declared| declared.len() == shape.len() && sizes(declared))
        };
        // An input's place and signature name are not known yet. A wrong guess fails when the samples are bound.
        let mut candidates = self.chunks_for(&[name], None, false);
        if candidates.is_empty() {
            candidates = self.chunks.iter().collect();
        }
        // Where a folder has both kinds, an array of images comes before a plot, and a photo before labels.
        candidates.sort_by_key(|chunk| match chunk.shape() {
            _ if !chunk.has_rivals => 0,
            Some(shape) if shape.len() >= 3 => 0,
            None => 1,
            Some(_) => 2,
        });
        let kind = |chunk: &Chunk| (chunk.binding.clone(), rivals::is_recording(chunk));
        let suggested = |chunk: &Chunk| chunk.suggested_shapes().into_iter().find(agrees);
        let (first, mut shape) =
            candidates.iter().unique_by(|chunk| kind(chunk)).find_map(|chunk| Some((chunk, suggested(chunk)?)))?;
        if self.prefers_largest && !rivals::is_recording(first) {
            let shapes =
                candidates.iter().filter(|chunk| kind(chunk) == kind(first)).filter_map(|chunk| suggested(chunk));
            shape = shapes.max_by_key(|shape| shape.iter().product::<usize>())?;
        }
        let known = |axis: usize| declared.and_then(|declared| declared[axis]);
        Some(shape.iter().enumerate().map(|(axis, &size)| known(axis).unwrap_or(size)).collect())
    }

    /// The samples for the inputs of `graph`, unless none were given.
    pub fn bind(&self, graph: &Graph, options: &Options, warnings: &mut Vec<Warning>) -> Result<Option<SampleSet>> {
        if self.chunks.is_empty() && self.stated.is_empty() {
            return Ok(None);
        }
        check_growth(graph)?;
        let inputs = graph.visible_inputs();
        let all_names = || inputs.iter().map(|port| &port.name).join(", ");
        for binding in &self.stated {
            if let Binding::Name(name) = binding
                && !inputs.iter().flat_map(names).any(|known| same_name(known, name))
            {
                return Err(Error::data(format!("--data names {name}, but the model has no such input"))
                    .help(format!("its inputs are {}", all_names())));
            }
        }
        let fed = fed_inputs(graph);
        let (shares, mut columns) = (self.shares_of_tables(graph, &fed)?, Vec::new());
        // A data set may list its frames alone, or with states that are then not used.
        let lists_states =
            self.chunks.iter().any(|chunk| chunk.binding == Binding::Position(inputs.len().saturating_sub(1)));
        for (position, &(place, port)) in fed.iter().enumerate() {
            let mut chunks =
                self.chunks_for(&names(port), Some(if lists_states { place } else { position }), fed.len() == 1);
            chunks.extend(shares.iter().filter(|share| share.binding == Binding::Position(position)));
            let others = if fed.len() == 1 { self.chunks.iter().collect() } else { Vec::new() };
            rivals::drop_strays(&mut chunks, &others, graph.shape(port.value));
            if chunks.is_empty() {
                return Err(self.missing(port).detail(format!("the model's inputs: {}", all_names())));
            }
            columns.push(chunks);
        }
        warnings.extend(self.warnings.iter().cloned());
        warnings.extend(self.passed_over(&columns));
        let samples = SampleSet::new(graph, &columns, self.is_beside_images, options, warnings)?;
        Ok(Some(samples.with_companions(self.companions(&columns))))
    }

    /// Where one table holds the samples of several inputs, each takes the next of the columns that the user selected.
    fn shares_of_tables(&self, graph: &Graph, fed: &[(usize, &Port)]) -> Result<Vec<Chunk>> {
        let ports = || fed.iter().map(|&(_, port)| port);
        let sizes = ports().map(|port| graph.ty(port.value).elements()).collect_vec();
        let is_filed = |chunk: &Chunk| {
            let mut filed = ports().flat_map(|port| self.chunks_for(&names(port), None, false));
            filed.any(|other| std::ptr::eq(chunk, other))
        };
        let mut shares = Vec::new();
        let tables = self.chunks.iter().filter(|chunk| sizes.len() > 1 && is_table(&chunk.origin.file));
        for chunk in tables.filter(|chunk| chunk.binding == Binding::Auto && !is_filed(chunk)) {
            let Content::Table(table) = chunk.content()? else { continue };
            let wanted: usize = sizes.iter().sum();
            if table.selected() != Some(wanted) {
                let inputs = ports().zip(&sizes).map(|(port, size)| format!("{size} for {}", port.name));
                let message =
                    format!("the model's inputs take {wanted} values together, from the columns of {}", chunk.title);
                return Err(
                    Error::data(message).help(format!("name as many with --columns: {}", inputs.format(", then ")))
                );
            }
            let mut start = 0;
            for (position, size) in sizes.iter().enumerate() {
                let content = Ok(Content::Table(table.part(start..start + size)));
                shares.push(Chunk { binding: Binding::Position(position), content, ..chunk.clone() });
                start += size;
            }
        }
        Ok(shares)
    }

    /// What a data set gives beside the inputs: the item that follows them, or else one whose key says that it is labels.
    fn companions(&self, columns: &[Vec<&Chunk>]) -> Vec<StoredArray> {
        let used: HashSet<&Binding> = columns.iter().flatten().map(|chunk| &chunk.binding).collect();
        let rank = |binding: &Binding| match binding {
            _ if used.contains(binding) => None,
            Binding::Position(place) => Some((0, *place)),
            Binding::Name(key) => Some((1, Term::of(key).label_rank()?)),
            Binding::Auto => None,
        };
        let arrays = self.chunks.iter().filter_map(|chunk| match &chunk.content {
            Ok(Content::Array(array)) => Some((rank(&chunk.binding)?, array)),
            _ => None,
        });
        arrays.min_set_by_key(|(rank, _)| *rank).into_iter().map(|(_, array)| array.clone()).collect()
    }

    /// Lists the files that lost to their rivals.
    fn passed_over(&self, columns: &[Vec<&Chunk>]) -> Option<Warning> {
        let used: HashSet<&Path> = columns.iter().flatten().map(|chunk| chunk.origin.file.as_path()).collect();
        let contested = self.chunks.iter().filter(|chunk| chunk.has_rivals).map(|chunk| chunk.origin.file.as_path());
        let strays = contested.filter(|file| !used.contains(file)).dedup().collect_vec();
        (!strays.is_empty()).then(|| folder::stray_warning(strays))
    }

    pub fn bind_required(&self, graph: &Graph, options: &Options, warnings: &mut Vec<Warning>) -> Result<SampleSet> {
        self.bind(graph, options, warnings)?.ok_or_else(none_given)
    }

    pub(super) fn missing(&self, port: &Port) -> Error {
        let name = &port.name;
        let given = self.chunks.iter().map(|chunk| &chunk.binding).unique().take(20).map(|binding| match binding {
            Binding::Name(name) => name.clone(),
            Binding::Position(place) => format!("position {place}"),
            Binding::Auto => "no name".to_owned(),
        });
        let error = Error::data(format!("there are no samples for input {name}"))
            .help(format!("inputs bind by name: use {name} as the key in an .npz, or give --data {name}=PATH"));
        match given.collect_vec() {
            given if given.is_empty() => error,
            given => error.detail(format!("the samples have: {}", given.join(", "))),
        }
    }
}

fn is_table(path: &Path) -> bool {
    path.extension().is_some_and(|end| ["csv", "tsv", "txt"].iter().any(|known| end.eq_ignore_ascii_case(known)))
}

pub(crate) fn none_given() -> Error {
    Error::data("there are no samples").help("give some with --data")
}

/// What a port is called in the tensor list and in the signature.
pub(crate) fn names(port: &Port) -> Vec<&str> {
    [Some(port.name.as_str()), port.alias.as_deref()].into_iter().flatten().collect()
}

pub(crate) fn same_name(a: &str, b: &str) -> bool {
    a.strip_suffix(":0").unwrap_or(a) == b.strip_suffix(":0").unwrap_or(b)
}
