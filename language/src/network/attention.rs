//! Grouped-query attention, over a cache or over the tokens at hand.
//!
//! The heads that share keys are folded into the rows of one product, so no key is repeated. All that depends on a
//! position is looked up by it, since XNNPACK computes on no integers.

use std::sync::Arc;

use itertools::iproduct;
use quantize_graph::{Binary, Build, DType, Op, Result, Tensor, TensorType, ValueId};

use super::Network;
use super::signatures::cache_names;
use crate::config::Rotary;
use crate::stages::name_in;

/// The axis along which tokens lie, in a cache of keys and in one of values.
pub(crate) const SEQUENCE_AXES: [usize; 2] = [2, 3];
/// Added to a score, it leaves no probability.
const MASKED: f64 = -1e9;

/// What all blocks know of where the tokens stand. Each part is added when the first one needs it.
#[derive(Default)]
pub(super) struct Tokens {
    positions: Option<ValueId>,
    /// By window.
    masks: Vec<(Option<usize>, ValueId)>,
    /// The cosines, and the sines with the sign that each half of a head gets.
    turns: Vec<(Arc<Rotary>, [ValueId; 2])>,
    /// Where they go in the two caches. Absent without caches.
    starts: Option<[ValueId; 2]>,
}

impl Network<'_> {
    /// Makes the positions and the mask inputs, and gives each block caches from here on.
    pub(super) fn use_caches(&mut self) -> Result<()> {
        let context = self.model.context;
        let positions = self.graph.add_input("input_pos", TensorType::new(DType::I32, [self.rows]))?;
        let mask = self.graph.add_input("mask", TensorType::f32([1, 1, self.rows, context]))?;
        self.within("model.cache", "Cache");
        let first = self.first_of(positions)?;
        let mut starts_along = |axis: usize| {
            let start = |(position, place): (usize, usize)| if place == axis { position as i32 } else { 0 };
            let table = self.literal(Tensor::new([context, 4], iproduct!(0..context, 0..4).map(start).collect()));
            self.look_up(table, first)
        };
        let starts = Some([starts_along(SEQUENCE_AXES[0])?, starts_along(SEQUENCE_AXES[1])?]);
        self.tokens = Tokens { positions: Some(positions), masks: vec![(None, mask)], turns: Vec::new(), starts };
        Ok(())
    }

    pub(super) fn attend(&mut self, block: usize, [queries, keys, values]: [ValueId; 3]) -> Result<ValueId> {
        let (decoder, rows, span) = (&self.model.decoder, self.rows, self.span());
        let (key_heads, depth, group) = (decoder.key_heads, decoder.head_width, decoder.heads / decoder.key_heads);
        let [query_norm, key_norm] = decoder.head_norms(block);
        let mask = self.mask(decoder.blocks[block].window)?;
        let queries = self.positioned_heads(block, queries, query_norm)?;
        let keys = self.positioned_heads(block, keys, key_norm)?;

        let queries = self.binary_number(Binary::Mul, queries, decoder.query_scale)?;
        let queries = self.rearrange(queries, &[1, rows, decoder.heads, depth], &[0, 2, 1, 3])?;
        let queries = self.reshape(queries, &[1, key_heads, group * rows, depth])?;
        let keys = self.rearrange(keys, &[1, rows, key_heads, depth], &[0, 2, 1, 3])?;
        let values = self.rearrange(values, &[1, rows, key_heads, depth], &[0, 2, 3, 1])?;
        let [keys, values] = self.cached(block, [keys, values])?;

        let scores = self.times_cache(queries, keys)?;
        let scores = self.reshape(scores, &[1, decoder.heads, rows, span])?;
        let scores = self.binary(Binary::Add, scores, mask)?;
        let shares = self.add(Op::Softmax { beta: 1.0 }, &[scores])?;
        let shares = self.reshape(shares, &[1, key_heads, group * rows, span])?;
        let weighted = self.times_cache(shares, values)?;
        let joined = self.rearrange(weighted, &[1, decoder.heads, rows, depth], &[0, 2, 1, 3])?;
        self.reshape(joined, &[rows, decoder.heads * depth])
    }

    /// `x · cacheᵀ`. XNNPACK repacks a right operand in every call, which for one token takes longer than the product.
    fn times_cache(&mut self, x: ValueId, cache: ValueId) -> Result<ValueId> {
        let product = Op::BatchMatMul { transpose_a: false, transpose_b: true };
        if self.rows > 1 {
            return self.add(product, &[x, cache]);
        }
        let transposed = self.add(product, &[cache, x])?;
        self.rearrange(transposed, &self.shape_of(transposed), &[0, 1, 3, 2])
    }

    /// How many tokens each one is scored against.
    fn span(&self) -> usize {
        if self.tokens.starts.is_some() { self.model.context } else { self.rows }
    }

    /// `[tokens, heads, depth]`, normalized and rotated.
    fn positioned_heads(&mut self, block: usize, x: ValueId, norm: Option<String>) -> Result<ValueId> {
        let (decoder, name) = (&self.model.decoder, name_in(block, "self_attn"));
        let depth = decoder.head_width;
        let turns = decoder.blocks[block].rotary.as_ref().map(|rotary| self.turns(rotary)).transpose()?;
        self.within(&name, "Attention");
        let heads = self.reshape(x, &[self.rows, self.shape_of(x)[1] / depth, depth])?;
        let heads = self.normalize(norm, heads)?;
        self.within(&name, "Attention");
        let Some([cosines, sines]) = turns else { return Ok(heads) };
        let halves = [self.narrow(heads, 2, depth / 2, depth / 2)?, self.narrow(heads, 2, 0, depth / 2)?];
        let swapped = self.concat(&halves, 2)?;
        let (kept, crossed) = (self.binary(Binary::Mul, heads, cosines)?, self.binary(Binary::Mul, swapped, sines)?);
        self.binary(Binary::Add, kept, crossed)
    }

    fn turns(&mut self, rotary: &Arc<Rotary>) -> Result<[ValueId; 2]> {
        if let Some((_, turns)) = self.tokens.turns.iter().find(|(known, _)| known == rotary) {
            return Ok(*turns);
        }
        self.within("model.rotary_emb", "RotaryEmbedding");
        let mut of_pairs = |wave: fn(f64) -> f64| {
            // The angle is rounded to float32, as in training.
            let entry =
                |(position, frequency): (usize, &f32)| rotary.gain * wave((position as f32 * frequency).into()) as f32;
            let table = iproduct!(0..self.span(), &rotary.frequencies).map(entry).collect();
            self.by_position(Tensor::new([self.span(), 1, rotary.frequencies.len()], table))
        };
        let (cosines, sines) = (of_pairs(f64::cos)?, of_pairs(f64::sin)?);
        let negated = self.binary_number(Binary::Mul, sines, -1.0)?;
        let turns = [self.concat(&[cosines, cosines], 2)?, self.concat(&[negated, sines], 2)?];
        self.tokens.turns.push((rotary.clone(), turns));
        Ok(turns)
    }

    /// LiteRT-LM gives only the causal one, so a window is added to that.
    fn mask(&mut self, window: Option<usize>) -> Result<ValueId> {
        let (span, window) = (self.span(), window.filter(|&window| window < self.span()));
        if let Some((_, mask)) = self.tokens.masks.iter().find(|(known, _)| *known == window) {
            return Ok(*mask);
        }
        let mask = match window {
            None => {
                let term = |(query, key)| if key > query { MASKED as f32 } else { 0.0 };
                self.literal(Tensor::new([1, 1, span, span], iproduct!(0..span, 0..span).map(term).collect()))
            }
            Some(window) => {
                let causal = self.mask(None)?;
                self.within("model.sliding_window", "Mask");
                let oldest = (0..span).map(|position| position as f32 + 1.0 - window as f32).collect();
                let oldest = self.by_position(Tensor::new([span, 1], oldest))?;
                let keys = self.literal(Tensor::vector((0..span).map(|position| position as f32).collect()));
                let overdue = self.binary(Binary::Sub, oldest, keys)?;
                let overdue = self.clamp(overdue, 0.0, f32::INFINITY)?;
                let penalty = self.binary_number(Binary::Mul, overdue, MASKED)?;
                self.binary(Binary::Add, causal, penalty)?
            }
        };
        self.tokens.masks.push((window, mask));
        Ok(mask)
    }

    /// The keys and the values of all tokens so far.
    fn cached(&mut self, block: usize, mut new: [ValueId; 2]) -> Result<[ValueId; 2]> {
        let Some(starts) = self.tokens.starts else { return Ok(new) };
        for (which, name) in cache_names(block).iter().enumerate() {
            let mut shape = self.shape_of(new[which]);
            shape[SEQUENCE_AXES[which]] = self.model.context;
            let cache = self.graph.add_input(name, TensorType::f32(shape))?;
            new[which] = self.add(Op::UpdateSlice, &[starts[which], cache, new[which]])?;
            self.graph.add_output(name, new[which]);
        }
        Ok(new)
    }

    /// Each token's row of a `table` that has one for each position.
    fn by_position(&mut self, table: Tensor) -> Result<ValueId> {
        let table = self.literal(table);
        self.tokens.positions.map_or(Ok(table), |positions| self.look_up(table, positions))
    }

    /// A reshape and a transpose, or one reshape where no element moves, as for a single token.
    fn rearrange(&mut self, x: ValueId, shape: &[usize], permutation: &[usize]) -> Result<ValueId> {
        if permutation.iter().filter(|&&axis| shape[axis] > 1).is_sorted() {
            return self.reshape(x, &permutation.iter().map(|&axis| shape[axis]).collect::<Vec<_>>());
        }
        let shaped = self.reshape(x, shape)?;
        self.transpose(shaped, permutation)
    }
}
