//! Rewrites that keep the float function, and only make sense on the way to integers.

mod affine;
mod embeddings;
mod fake_quant;
mod hard_swish;
mod masks;
mod roots;
mod sums;

pub(crate) use masks::{HUGE, MASKED, pads_maximum};
use quantize_graph::{Graph, Result, Rule, rewrite};
use quantize_targets::Profile;
pub(crate) use sums::is_long_sum;

use crate::Scheme;

/// Readies a simplified graph for [`calibrate`](crate::calibrate) and [`quantize`](crate::quantize).
pub fn prepare(graph: &mut Graph, scheme: Scheme, target: Profile) -> Result<()> {
    let mut rules = vec![Rule::new(fake_quant::fit_fake_quant_to_int8)];
    match scheme {
        Scheme::Int8 | Scheme::Int16x8 => {
            masks::tame_masks(graph)?;
            rules.extend([
                Rule::new(roots::keep_roots_real),
                Rule::new(sums::split_long_sum),
                Rule::new(affine::scale_channels_by_convolution),
            ]);
            rules.extend((!target.has_fast_hard_swish).then(|| Rule::new(hard_swish::spell_out_hard_swish)));
        }
        Scheme::Dynamic | Scheme::WeightOnly => rules.push(Rule::new(embeddings::look_up_embeddings)),
        Scheme::Float16 | Scheme::Float32 => {}
    }
    rewrite(graph, "prepare", &rules).map(drop)
}
