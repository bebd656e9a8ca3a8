//! Which signatures a job is about: those of the source, each at every length that `--size` lists. Each gets a job of its
//! own, with the options and the samples that are meant for it.

use itertools::Itertools;
use quantize_converter::{DEFAULT_SIGNATURE, Dimension, Module, SignatureOutline};
use quantize_graph::{Error, Graph, Port, Result, SignatureId, Warning};

use crate::samples::{Catalog, same_name};
use crate::{Data, Job, Options, Statistics};

pub(crate) struct Signatures<'j> {
    job: &'j Job,
    statistics: Option<&'j Statistics>,
    outlines: Vec<SignatureOutline>,
    /// Empty for all that differ.
    chosen: Vec<String>,
}

/// One signature as the file has it, and the lists of its samples.
pub(crate) struct Opened {
    pub id: SignatureId,
    pub job: Job,
    pub literal: Module,
    pub catalog: Catalog,
    pub validation: Catalog,
    /// Whether those two were given for this signature by name.
    pub are_own: [bool; 2],
}

impl<'j> Signatures<'j> {
    pub fn of(job: &'j Job, statistics: Option<&'j Statistics>) -> Result<Self> {
        let outlines = job.model.signatures()?;
        let chosen = match &job.options.signature {
            Some(key) if outlines.iter().any(|outline| outline.key == *key) => vec![key.clone()],
            keys => keys.iter().flat_map(|keys| keys.split(',')).map(|key| key.trim().to_owned()).unique().collect(),
        };
        Ok(Self { job, statistics, outlines, chosen })
    }

    /// The first, for a command that takes one. It warns of the others.
    pub fn open_first(&self) -> Result<Opened> {
        let mut first = self.open(SignatureId::default(), self.chosen.first(), 0)?;
        check_dimensions(&self.job.options, &[&first.literal])?;
        if let [own, others @ ..] = &self.keys(&first.literal)[..]
            && !others.is_empty()
        {
            let warning = Warning::new(format!("only the signature {own} was read"));
            first
                .literal
                .warnings
                .push(warning.help(format!("choose another with --signature: {}", others.join(", "))));
        }
        if self.job.options.size_count() > 1 {
            first
                .literal
                .warnings
                .push(Warning::new("only the first value of --size was used").help("give one at a time"));
        }
        Ok(first)
    }

    /// All of them. `on_fault` hears of each but the first that cannot be read, and may pass over it.
    pub fn open_all(&self, mut on_fault: impl FnMut(Error) -> Result<()>) -> Result<Vec<Opened>> {
        let options = &self.job.options;
        let mut first = Some(self.open(SignatureId::default(), self.chosen.first(), 0)?);
        let keys = first.as_ref().map_or(Vec::new(), |first| self.keys(&first.literal));
        let written_key = |key: Option<&String>, size: usize| match (key, options.size_key(size)) {
            (Some(key), Some(size)) if keys.len() > 1 => Some(format!("{key}_{size}")),
            (key, size) => size.or(key.cloned()),
        };
        let mut all: Vec<Opened> = Vec::new();
        for key in keys.iter().map(Some).pad_using(1, |_| None) {
            for size in 0..options.size_count() {
                let id = SignatureId { place: all.len(), key: written_key(key, size) };
                let mut opened = match first.take().map_or_else(|| self.open(id.clone(), key, size), Ok) {
                    Ok(opened) => opened,
                    Err(error) if size > 0 => return Err(about(&id, error)),
                    Err(error) => {
                        on_fault(about(&id, error).detail(format!("--signature {} leaves this one out", keys[0])))?;
                        break;
                    }
                };
                let is_listed =
                    |size: &crate::Size| size.values.len() > 1 && has_dimension(&opened.literal, &size.dimension);
                let is_sized = options.size.iter().any(is_listed);
                opened.id = if is_sized { id } else { SignatureId { key: key.cloned(), ..id } };
                opened.literal.signature_key.clone_from(&opened.id.key);
                all.push(opened);
                if !is_sized {
                    break;
                }
            }
        }
        check_dimensions(options, &all.iter().map(|opened| &opened.literal).collect_vec())?;
        Ok(all)
    }

    /// Those of the source, given its first.
    fn keys(&self, first: &Module) -> Vec<String> {
        if self.chosen.is_empty() {
            first.signature_key.iter().chain(&first.unread_signatures).cloned().collect()
        } else {
            self.chosen.clone()
        }
    }

    fn open(&self, id: SignatureId, key: Option<&String>, size: usize) -> Result<Opened> {
        let outline = self.outlines.iter().find(|outline| key.is_none_or(|key| outline.key == *key));
        let has = |outline: &SignatureOutline, name: &str| outline.inputs.iter().any(|input| same_name(input, name));
        let is_foreign = |name: &str| {
            !outline.is_some_and(|own| has(own, name)) && self.outlines.iter().any(|other| has(other, name))
        };
        let mut options = Options {
            signature: key.cloned(),
            size: self.job.options.sizes_at(size),
            validation: Vec::new(),
            ..self.job.options.clone()
        };
        options.input.retain(|input| !is_foreign(&input.name));
        options.value.retain(|value| !is_foreign(&value.name));

        let own_keys = self.spellings(outline.map_or(DEFAULT_SIGNATURE, |outline| &outline.key), size);
        let source_keys = self.outlines.iter().map(|outline| outline.key.as_str()).pad_using(1, |_| DEFAULT_SIGNATURE);
        let all = source_keys.cartesian_product(0..self.job.options.size_count());
        let all_keys = all.flat_map(|(key, size)| self.spellings(key, size)).unique().collect_vec();
        let share = |data: &Data| -> Result<(Data, bool)> {
            let own = data.named_for(&own_keys, &all_keys)?;
            Ok(own.map_or_else(|| (data.for_any_signature(&all_keys, is_foreign), false), |own| (own, true)))
        };
        let ((data, has_own_data), (validation_data, has_own_validation)) =
            (share(&self.job.data)?, share(&self.job.validation_data())?);

        let mut catalog = Catalog::open(&data, &options)?;
        let own_shape = |(name, shape): (&String, &Vec<usize>)| {
            Some((name.strip_prefix(&id.qualified(""))?.to_owned(), shape.clone()))
        };
        catalog
            .known_shapes
            .extend(self.statistics.into_iter().flat_map(Statistics::input_shapes).filter_map(own_shape));
        let mut validation = Catalog::open(&validation_data, &options).map_err(about_validation)?;
        (catalog.is_beside_images, validation.is_beside_images) = (validation.has_images(), catalog.has_images());
        let gives_shapes = if data.is_empty() && self.statistics.is_none() { &validation } else { &catalog };
        let literal = self.job.model.import(&options, gives_shapes)?;
        options.signature = options.signature.or(literal.signature_key.clone());
        let job = self.job.clone().options(options).data(data).validation(validation_data);
        Ok(Opened { id, job, literal, catalog, validation, are_own: [has_own_data, has_own_validation] })
    }

    /// What the source's signature `key` may be called at one of the sizes, the most particular first.
    pub fn spellings(&self, key: &str, size: usize) -> Vec<String> {
        let sized = self.job.options.size_key(size).map(|size| [format!("{key}_{size}"), size]);
        sized.into_iter().flatten().chain([key.to_owned()]).collect()
    }
}

impl Opened {
    /// Brings arrays to the lengths that `--size` sets, or that those of `--resizable` have in the file.
    pub fn bring_samples_to_size(&mut self) -> Result<()> {
        let (graph, declared): (&Graph, _) = (&self.literal.graph, &self.literal.declared_inputs);
        let free = dimensions(&self.job.options).flat_map(|(_, dimension)| declared.axes_of(&dimension.into()));
        let free = free.filter(|&at| !declared.is_batch(at)).collect_vec();
        let free_axes = |port: &Port| {
            free.iter().filter(|at| declared.position(&port.name) == Some(at.input)).map(|at| at.axis).collect()
        };
        self.catalog.bring_to_size(graph, free_axes)?;
        self.validation.bring_to_size(graph, free_axes).map_err(about_validation)
    }
}

/// Each `DIM`, with the option that names it.
fn dimensions(options: &Options) -> impl Iterator<Item = (&'static str, &str)> {
    let fixed = options.size.iter().map(|size| ("--size", size.dimension.as_str()));
    fixed.chain(options.resizable.iter().map(|dimension| ("--resizable", dimension.as_str())))
}

fn has_dimension(model: &Module, dimension: &str) -> bool {
    !model.declared_inputs.axes_of(&Dimension::from(dimension)).is_empty()
}

fn check_dimensions(options: &Options, models: &[&Module]) -> Result<()> {
    match dimensions(options).find(|(_, dimension)| !models.iter().any(|model| has_dimension(model, dimension))) {
        Some((option, dimension)) => {
            let error = Error::options(format!("{option} names {dimension}, but no input has such a size"))
                .help("give a name that stands in these shapes, or INPUT:AXIS with axes counted from 0");
            Err(models.iter().flat_map(|model| model.declared_inputs.describe()).unique().fold(error, Error::detail))
        }
        None => Ok(()),
    }
}

pub(super) fn about(id: &SignatureId, error: Error) -> Error {
    id.key.iter().fold(error, |error, key| error.context(format!("signature {key}")))
}

pub(super) fn about_validation(error: Error) -> Error {
    error.context("--validation")
}
