//! Fits a stage's layers, so that from the quantized model's inputs they give what the float model has.
//!
//! A ridge regression moves the weights towards that, as far as tokens left out of it confirm. They are then rounded so
//! that their errors cancel (GPTQ).

use faer::{Mat, MatRef};
use itertools::Itertools;
use quantize_graph::Result;
use quantize_quantizer::algebra::{accumulate, add_gram, cholesky, columns, product, solve};
use quantize_quantizer::{round_compensating, spread};
use rayon::prelude::*;

use crate::stages::LayerShape;
use crate::weights::{Grid, Layer, Rotation, rotated, signal_and_noise};
use crate::{Form, LanguageModel};

/// Ridge strengths, relative to the inputs' mean energy.
const DAMPINGS: [f32; 4] = [0.02, 0.1, 0.5, 2.5];
/// How many outputs of a layer it takes to tell which is best.
const TRIED_OUTPUTS: usize = 128;

/// What the tokens have shown so far.
pub(super) struct Regression {
    /// `x · xᵀ`, of which only the lower triangle is complete.
    gram: Mat<f32>,
    tokens: usize,
    /// The inputs of the tokens that are left out, one after another.
    left_out: Vec<f32>,
    layers: Vec<Targets>,
}

struct Targets {
    /// `x · targetsᵀ`.
    cross: Mat<f32>,
    tried: Vec<usize>,
    /// Those outputs, for each token that is left out.
    left_out: Vec<f32>,
}

impl Regression {
    pub fn new(shapes: &[LayerShape]) -> Self {
        let targets = |shape: &LayerShape| Targets {
            cross: Mat::zeros(shape.inputs, shape.outputs),
            tried: spread(shape.outputs, TRIED_OUTPUTS),
            left_out: Vec::new(),
        };
        let (width, layers) = (shapes[0].inputs, shapes.iter().map(targets).collect());
        Self { gram: Mat::zeros(width, width), tokens: 0, left_out: Vec::new(), layers }
    }

    /// `inputs` and each layer's `targets` have a row for each token.
    pub fn add(&mut self, inputs: &[f32], targets: &[Vec<f32>], is_left_out: bool) {
        let x = columns(inputs, self.gram.nrows());
        if is_left_out {
            self.left_out.extend(inputs);
        } else {
            add_gram(self.gram.as_mut(), x);
            self.tokens += x.ncols();
        }
        for (layer, targets) in self.layers.iter_mut().zip(targets) {
            let outputs = layer.cross.ncols();
            if is_left_out {
                let rows = targets.chunks_exact(outputs);
                layer.left_out.extend(rows.flat_map(|row| layer.tried.iter().map(|&output| row[output])));
            } else {
                accumulate(layer.cross.as_mut(), x, columns(targets, outputs).transpose(), 1.0);
            }
        }
    }

    /// Fills in the upper triangle, and factors it with each damping. Absent if the inputs were not finite.
    pub fn finish(mut self) -> Option<Solver> {
        let width = self.gram.nrows();
        for (row, column) in (0..width).tuple_combinations() {
            self.gram[(row, column)] = self.gram[(column, row)];
        }
        let energies = (0..width).map(|input| self.gram[(input, input)]).collect_vec();
        let mean_energy = Some(energies.iter().sum::<f32>() / width as f32).filter(|mean| mean.is_normal())?;
        let dampings = if self.left_out.is_empty() { &[] } else { &DAMPINGS[..] };
        let factors = dampings.par_iter().filter_map(|it| cholesky(self.gram.as_ref(), it * mean_energy)).collect();
        Some(Solver { regression: self, energies, mean_energy, factors })
    }
}

pub(super) struct Solver {
    regression: Regression,
    /// Of each input.
    energies: Vec<f32>,
    mean_energy: f32,
    /// Cholesky's, for each damping.
    factors: Vec<Mat<f32>>,
}

impl Solver {
    /// The layer at `place` in its stage, in an integer `form`.
    pub fn fit(
        &self,
        model: &LanguageModel,
        (place, name): (usize, &str),
        form: Form,
        rotation: Option<&Rotation>,
        searches_scales: bool,
    ) -> Result<Layer> {
        let Regression { gram, tokens, layers, .. } = &self.regression;
        let (width, mut rows) = (gram.nrows(), rotated(model.checkpoint.weights(name).to_vec(), rotation));
        if let Some(change) = self.change(&layers[place], columns(&rows, width)) {
            let changes = change.col_iter().flat_map(|column| column.iter());
            rows.iter_mut().zip(changes).for_each(|(weight, change)| *weight += change);
        }

        // The fewer tokens there are, the less the covariance can be trusted.
        let damping = self.mean_energy * (0.01 + 0.3 * width as f32 / *tokens as f32);
        let costs = self.energies.iter().map(|energy| energy + damping).collect_vec();
        let grid = Grid { form, width, costs: searches_scales.then_some(&costs) };
        let scales: Vec<_> = rows.par_chunks(width).flat_map_iter(|row| grid.scales(row)).collect();
        let of_each =
            Mat::from_fn(width, rows.len() / width, |input, output| scales[(output * width + input) / grid.run()]);
        let levels = round_compensating(columns(&rows, width), of_each.as_ref(), gram.as_ref(), damping, grid.levels());
        let levels = levels.col_iter().flat_map(|column| column.iter().map(|&level| level as i8)).collect_vec();
        let energies = signal_and_noise(&rows, grid.values(&levels, &scales));
        Layer::of_levels(model, name, grid, &levels, scales, energies)
    }

    /// What to add to `weights`, which have a column for each output. Absent if they do best as they are.
    fn change(&self, targets: &Targets, weights: MatRef<'_, f32>) -> Option<Mat<f32>> {
        let Regression { gram, left_out, .. } = &self.regression;
        self.factors.first()?;
        let mut unexplained = targets.cross.clone();
        accumulate(unexplained.as_mut(), gram.as_ref(), weights, -1.0);

        let tried = |matrix: MatRef<'_, f32>| {
            Mat::from_fn(matrix.nrows(), targets.tried.len(), |input, place| matrix[(input, targets.tried[place])])
        };
        let x = columns(left_out, gram.nrows());
        let residuals = columns(&targets.left_out, targets.tried.len()) - product(tried(weights).transpose(), x);
        let error = |factor: &Mat<f32>| {
            let change = solve(factor.as_ref(), tried(unexplained.as_ref()).as_ref());
            (&residuals - product(change.transpose(), x)).squared_norm_l2()
        };
        let errors: Vec<_> = self.factors.par_iter().map(error).collect();
        let better = errors.iter().zip(&self.factors).filter(|(error, _)| **error < residuals.squared_norm_l2());
        let (_, best) = better.min_by(|a, b| a.0.total_cmp(b.0))?;
        Some(solve(best.as_ref(), unexplained.as_ref()))
    }
}
