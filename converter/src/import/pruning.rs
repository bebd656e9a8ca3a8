//! A pruning wrapper multiplies its variable by a mask in every call. That is no state, since a second time changes nothing.

use quantize_graph::{Binary, Build, Graph, Node, Op, Result, Rewrite, Rule, rewrite};
use quantize_passes::matching::{either_order, operands, require};

pub(super) fn apply_masks_once(graph: &mut Graph) -> Result<()> {
    if graph.kept_states().next().is_some() {
        rewrite(graph, "pruning", &[Rule::new(mask_first_value)])?;
    }
    Ok(())
}

fn mask_first_value(graph: &Graph, product: &Node) -> Rewrite {
    let factors = operands(product, Binary::Mul).filter(|_| graph.is_output(product.output()))?;
    let state = graph.kept_states().find(|state| graph.outputs()[state.output].value == product.output())?;
    let variable = graph.inputs()[state.input].value;
    let [_, mask] = either_order(factors).into_iter().find(|[first, _]| *first == variable)?;
    let mask = graph.constant(mask).filter(|mask| mask.to_f32().iter().all(|&kept| kept == 0.0 || kept == 1.0))?;
    require!(graph.sole_user(variable).is_some());
    let masked = quantize_passes::fold(&Op::binary(Binary::Mul), &[&graph.initial_value(state), mask]).transpose()?;
    graph.replace(&[product], |patch| Ok(patch.literal(masked?.swap_remove(0))))
}
