//! Takes passages through one stage at a time.

use itertools::Itertools;
use quantize_engine::{Kernels, Program, run_by_node};
use quantize_graph::{Result, Tensor};
use rayon::prelude::*;

use crate::LanguageModel;
use crate::network::{Flow, Network};
use crate::stages::{EMBEDDINGS, Stage};
use crate::weights::Group;

/// A passage, as it comes to a stage's layers.
pub(super) type Passing = Flow<Tensor>;

impl Passing {
    fn of(outputs: &[Tensor]) -> Self {
        Self { stream: outputs[0].clone(), input: outputs[1].clone() }
    }

    pub fn rows(&self) -> usize {
        self.stream.shape()[0]
    }
}

/// With the checkpoint's own embeddings, of which only those rows are read.
pub(super) fn start_in_float(model: &LanguageModel, passages: &[&Vec<i32>]) -> Result<Vec<Passing>> {
    let (table, width) = (model.checkpoint.weights(EMBEDDINGS), model.decoder.width);
    let embed = |tokens: &&Vec<i32>| {
        let mut rows = vec![0.0; tokens.len() * width];
        rows.chunks_exact_mut(width).zip(*tokens).for_each(|(row, &token)| table.read_rows(token as usize, row));
        vec![Tensor::new([tokens.len(), width], rows)]
    };
    let mut network = Network::new(model, passages[0].len());
    let embeddings = network.add_input("embeddings", width)?;
    let Flow { stream, input } = network.open(embeddings)?;
    let graph = network.finish([("stream", stream), ("input", input)])?;
    let outputs = run_by_node(&graph, Kernels::Reference, &passages.iter().map(embed).collect_vec())?;
    Ok(outputs.iter().map(|outputs| Passing::of(outputs)).collect())
}

pub(super) fn start(model: &LanguageModel, embeddings: &Group, passages: &[&Vec<i32>]) -> Result<Vec<Passing>> {
    let mut network = Network::new(model, passages[0].len());
    let Flow { stream, input } = network.embed(embeddings)?;
    let graph = network.finish([("stream", stream), ("input", input)])?;
    let tokens = passages.iter().map(|&tokens| vec![Tensor::new([1, tokens.len()], tokens.clone())]).collect_vec();
    Ok(run_by_node(&graph, Kernels::Reference, &tokens)?.iter().map(|outputs| Passing::of(outputs)).collect())
}

/// A stage's layers, and the float ops from there to the next stage's.
pub(super) struct Step(Program);

pub(super) struct Stepped {
    pub next: Passing,
    /// Of each layer.
    pub results: Vec<Tensor>,
}

impl Step {
    pub fn new(model: &LanguageModel, stage: Stage, group: &Group, rows: usize) -> Result<Self> {
        let mut network = Network::new(model, rows);
        let stream = network.add_input("stream", model.decoder.width)?;
        let input = network.add_input("input", group.layers[0].weights.shape()[1])?;
        let results = network.layers(group, input)?;
        let next = network.advance(stage, stream, &results)?;
        let of_layers = group.layers.iter().map(|layer| layer.name.as_str()).zip(results);
        let graph =
            network.finish([("next_stream", next.stream), ("next_input", next.input)].into_iter().chain(of_layers))?;
        Program::new(&graph, Kernels::Reference).map(Self)
    }

    pub fn run(&self, passing: &Passing) -> Result<Stepped> {
        let mut outputs = self.0.session().run(&[passing.stream.clone(), passing.input.clone()])?;
        Ok(Stepped { next: Passing::of(&outputs), results: outputs.split_off(2) })
    }

    /// Moves all `passages` on, a few at a time. `visit` gets each in order, with its place and as it was before.
    pub fn advance(
        &self,
        passages: &mut [Passing],
        mut visit: impl FnMut(usize, &Passing, &Stepped) -> Result<()>,
    ) -> Result<()> {
        let together = rayon::current_num_threads();
        for (chunk, passages) in passages.chunks_mut(together).enumerate() {
            let stepped: Vec<_> = passages.par_iter().map(|passing| self.run(passing)).collect::<Result<_>>()?;
            for (place, (passing, stepped)) in passages.iter_mut().zip(stepped).enumerate() {
                visit(chunk * together + place, passing, &stepped)?;
                *passing = stepped.next;
            }
        }
        Ok(())
    }
}

/// What an error in each token's results counts for. A norm will divide it by the size of what it ends up in, which for a
/// few tokens is hundreds of times the usual.
pub(super) fn token_weights(model: &LanguageModel, stage: Stage, stepped: &Stepped) -> Vec<f32> {
    let normalized = match (stage.writes(), model.decoder.family.normalizes_results) {
        (false, _) => return vec![1.0; stepped.next.rows()],
        (true, true) => &stepped.results[0],
        (true, false) => &stepped.next.stream,
    };
    let size = |row: &[f32]| (energy(row) / row.len() as f32 + model.decoder.epsilon as f32).sqrt();
    normalized.to_f32().chunks_exact(model.decoder.width).map(|row| size(row).recip()).collect()
}

pub(super) fn weighted(mut rows: Vec<f32>, weights: &[f32]) -> Vec<f32> {
    let width = rows.len() / weights.len();
    for (row, weight) in rows.chunks_exact_mut(width).zip(weights) {
        row.iter_mut().for_each(|value| *value *= weight);
    }
    rows
}

pub(super) fn energy(values: &[f32]) -> f32 {
    quantize_quantizer::dot(values, values)
}
