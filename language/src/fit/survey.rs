//! A first pass of a little text through the float model: where a rotation pays, and which layers need eight bits.

use itertools::Itertools;
use quantize_engine::vector::fake_quantize;
use quantize_graph::Result;
use quantize_quantizer::algebra::{columns, product};
use quantize_quantizer::{Precision, Progress, Settings, Technique, spread};
use rayon::prelude::*;

use super::flows::{Passing, Step, energy, start_in_float, token_weights, weighted};
use crate::forms::Forms;
use crate::stages::Stage;
use crate::weights::{Grid, Group, Layer, Rotation, rotated};
use crate::{Form, LanguageModel};

const SURVEYED_TOKENS: usize = 1024;
/// A rotation is tried on so many tokens, and on so many rows of each layer.
const TRIED: usize = 128;
/// It must leave at most this share of the error, to be worth its ops.
const WORTHWHILE: f32 = 0.95;

pub(super) struct Survey {
    /// By stage.
    pub rotations: Vec<Option<Rotation>>,
    /// For each layer that may get eight bits: what four add to the stream, as a share of its energy.
    pub noises: Vec<(String, f64)>,
    pub has_equalized: bool,
}

pub(super) struct Surveyor<'a> {
    pub model: &'a LanguageModel,
    pub forms: &'a Forms,
    pub settings: &'a Settings,
}

impl Surveyor<'_> {
    /// Without text, every stage that can be rotated is.
    pub fn survey(&self, passages: &[Vec<i32>], progress: &dyn Progress) -> Result<Survey> {
        let (model, stages) = (self.model, self.model.decoder.stages());
        let mut survey = Survey { rotations: Vec::new(), noises: Vec::new(), has_equalized: false };
        let Some(rows) = passages.first().map(Vec::len) else {
            survey.rotations = stages.into_iter().map(|stage| self.plain_rotation(stage)).collect();
            return Ok(survey);
        };
        progress.begin("surveying layers", stages.len());
        let chosen = spread(passages.len(), SURVEYED_TOKENS.div_ceil(rows)).into_iter().map(|place| &passages[place]);
        let mut flows = start_in_float(model, &chosen.collect_vec())?;
        for pair in stages.as_chunks::<2>().0 {
            let groups = [Group::float(model, pair[0])?, Group::float(model, pair[1])?];
            let steps = [Step::new(model, pair[0], &groups[0], rows)?, Step::new(model, pair[1], &groups[1], rows)?];
            let mut firsts = vec![flows[0].clone()];
            for (&stage, step) in pair.iter().zip(&steps) {
                let mut inputs = Vec::new();
                step.advance(&mut flows, |_, before, stepped| {
                    inputs.extend(weighted(before.input.to_f32().into_owned(), &token_weights(model, stage, stepped)));
                    Ok(())
                })?;
                survey.rotations.push(self.paying_rotation(stage, &inputs));
                firsts.push(flows[0].clone());
                progress.advance()?;
            }
            let rotations = &survey.rotations[survey.rotations.len() - 2..];
            let open =
                [0, 1].into_iter().flat_map(|which| groups[which].layers.iter().map(move |layer| (which, layer)));
            let open = open.filter(|(_, layer)| self.forms.open.contains(&layer.name)).collect_vec();
            let noise = |&(which, layer): &(usize, &Layer)| {
                let alone = self.with_one_rounded(pair[which], &layer.name, rotations[which].as_ref())?;
                let mut after = Step::new(model, pair[which], &alone, rows)?.run(&firsts[which])?.next;
                if which == 0 {
                    after = steps[1].run(&after)?.next;
                }
                Ok((layer.name.clone(), relative_noise(&firsts[2], &after)))
            };
            survey.noises.extend(open.par_iter().map(noise).collect::<Result<Vec<_>>>()?);
        }
        let inputs = flows.iter().flat_map(|flow| flow.input.to_f32().into_owned()).collect_vec();
        survey.rotations.push(self.paying_rotation(Stage::Head, &inputs));
        survey.has_equalized =
            self.settings.allows(Technique::Equalization) && survey.rotations.iter().any(Option::is_some);
        Ok(survey)
    }

    fn plain_rotation(&self, stage: Stage) -> Option<Rotation> {
        let layers = self.model.decoder.layers(stage);
        let rounds = layers.iter().any(|layer| self.forms.of(&layer.name).is_integer());
        Rotation::new(layers[0].inputs).filter(|_| rounds && self.settings.allows(Technique::Rotation))
    }

    /// `inputs` has a row for each token.
    fn paying_rotation(&self, stage: Stage, inputs: &[f32]) -> Option<Rotation> {
        let (mut rotation, layers) = (self.plain_rotation(stage)?, self.model.decoder.layers(stage));
        let width = layers[0].inputs;
        let (mut rows, mut of_weights) = (Vec::new(), vec![0.0; width]);
        for layer in &layers {
            let stored = self.model.checkpoint.weights(&layer.name);
            let (mut row, tried) = (vec![0.0; width], spread(layer.outputs, TRIED));
            for output in 0..layer.outputs {
                stored.read_rows(output, &mut row);
                add_squares(&mut of_weights, &row);
                if tried.binary_search(&output).is_ok() {
                    rows.extend(&row);
                }
            }
            stored.release();
        }
        if self.settings.allows(Technique::Equalization) {
            let mut of_input = vec![0.0; width];
            inputs.chunks_exact(width).for_each(|token| add_squares(&mut of_input, token));
            rotation = rotation.equalized(&of_input, &of_weights);
        }
        let tokens =
            spread(inputs.len() / width, TRIED).into_iter().flat_map(|token| &inputs[token * width..][..width]);
        let tokens = tokens.copied().collect_vec();
        // A recipe that widens some layers must come to the same rotations as the run that chose them.
        let form = if stage == Stage::Head { self.forms.of(&layers[0].name) } else { self.forms.usual(width) };
        let grid = Grid { form, width, costs: None };
        let error = |rotation: Option<&Rotation>| rounding_error(grid, rows.clone(), tokens.clone(), rotation);
        (error(Some(&rotation)) < WORTHWHILE * error(None)).then_some(rotation)
    }

    fn with_one_rounded(&self, stage: Stage, rounded: &str, rotation: Option<&Rotation>) -> Result<Group> {
        let layer = |name: &str| {
            let form = if name == rounded { self.forms.of(name) } else { Form::Float32 };
            Layer::rounded(self.model, name, form, rotation, None)
        };
        let layers = self.model.decoder.layers(stage).iter().map(|shape| layer(&shape.name)).try_collect()?;
        Ok(Group { rotation: rotation.cloned(), layers })
    }
}

fn add_squares(sums: &mut [f32], row: &[f32]) {
    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * value);
}

/// The squared error of `rows` times `tokens`, when both are rounded as a layer of that grid rounds them.
fn rounding_error(grid: Grid<'_>, rows: Vec<f32>, mut tokens: Vec<f32>, rotation: Option<&Rotation>) -> f32 {
    let times =
        |rows: &[f32], tokens: &[f32]| product(columns(rows, grid.width).transpose(), columns(tokens, grid.width));
    let (wanted, rows) = (times(&rows, &tokens), rotated(rows, rotation));
    rotation.iter().for_each(|rotation| rotation.turn_inputs(&mut tokens));
    if grid.form.precision() == Precision::Dynamic {
        for token in tokens.chunks_exact_mut(grid.width) {
            let (min, max) = token.iter().fold((0.0f32, 0.0f32), |(min, max), &it| (min.min(it), max.max(it)));
            let scale = ((max - min) / 255.0).max(f32::MIN_POSITIVE);
            fake_quantize(token, scale, (-min / scale).round() as i32, (0, 255));
        }
    }
    let scales = grid.scales(&rows);
    let rounded = grid.values(&grid.round(&rows, &scales), &scales).collect_vec();
    (times(&rounded, &tokens) - wanted).squared_norm_l2()
}

/// The mean over tokens of the stream's squared error, as a share of its energy.
fn relative_noise(wanted: &Passing, got: &Passing) -> f64 {
    let (width, rows) = (wanted.stream.shape()[1], wanted.rows());
    let (wanted, got) = (wanted.stream.to_f32(), got.stream.to_f32());
    let share = |(wanted, got): (&[f32], &[f32])| {
        let noise: f32 = wanted.iter().zip(got).map(|(wanted, got)| (wanted - got).powi(2)).sum();
        f64::from(noise / energy(wanted).max(f32::MIN_POSITIVE))
    };
    wanted.chunks_exact(width).zip(got.chunks_exact(width)).map(share).sum::<f64>() / rows as f64
}
