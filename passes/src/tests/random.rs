//! No pass changes a value of a random graph, simplifying adds no transpose, and the result survives export.
//!
//! Sizes are mostly equal, so that a mix-up of axes passes every shape check and shows only in the values.

use itertools::Itertools;
use quantize_graph::{
    Activation, Binary, Build, Graph, Op, PadMode, Padding, Pool, Reduction, Resize, Result, Tensor, Unary, ValueId,
    Window,
};
use quantize_op_examples::{described, read_back};
use quantize_targets::{Precision, Precisions, Profile, expand_missing};

use super::net::{Net, TO_NCHW, TO_NHWC, conv, depthwise};
use super::{PassOptions, Simplified, changed, simplified};
use crate::{canonical, fuse, layout, legalize, patterns, share};

/// Adds ops on `x`, which may also read the `earlier` values. It fails where they do not fit.
type Step = fn(&mut Net, ValueId, &[ValueId]) -> Result<ValueId>;

fn pick<T: Copy>(net: &mut Net, choices: &[T]) -> T {
    choices[net.rng.usize(..choices.len())]
}

fn axis(net: &mut Net, x: ValueId) -> usize {
    let rank = net.rank_of(x);
    net.rng.usize(..rank)
}

/// Runs `spatial` on `x`, half of the time as a channels-first image.
fn on_image(net: &mut Net, x: ValueId, spatial: fn(&mut Net, ValueId, Window) -> Result<ValueId>) -> Result<ValueId> {
    let window = Window::new([pick(net, &[1, 1, 2]); 2], pick(net, &[Padding::Same, Padding::Valid]));
    let [before, after] = pick(net, &[[TO_NHWC, TO_NCHW], [&[0, 1, 2, 3][..]; 2]]);
    let (x, sides, fill) =
        (net.transpose(x, before)?, pick(net, &[[0, 0], [0, 0], [1, 1], [0, 1]]), pick(net, &[0.0, 0.0, -3.0]));
    let y = net.border(x, sides, fill).and_then(|x| spatial(net, x, window))?;
    net.transpose(y, after)
}

fn layer(net: &mut Net, x: ValueId, _: &[ValueId]) -> Result<ValueId> {
    match net.rng.u8(..4) {
        0 => net.dense(x, 4),
        1 => on_image(net, x, |net, x, window| {
            let shape = [1, 3, 3, net.channels(x) * pick(net, &[1, 2])];
            net.layer(depthwise(window), x, &shape)
        }),
        _ => on_image(net, x, |net, x, window| {
            let shape = [4, pick(net, &[1, 3]), pick(net, &[1, 2, 3]), net.channels(x).div_ceil(pick(net, &[1, 1, 2]))];
            let op = conv(window)
                .with_activation(pick(net, &[Activation::None, Activation::None, Activation::Relu, Activation::Relu6]));
            net.layer(op.unwrap(), x, &shape)
        }),
    }
}

fn resample(net: &mut Net, x: ValueId, _: &[ValueId]) -> Result<ValueId> {
    on_image(net, x, |net, x, window| {
        let (pool, size, kind) = (
            pick(net, &[Pool::Max, Pool::Average]),
            pick(net, &[2, 3, 4]),
            pick(net, &[Resize::Bilinear, Resize::Nearest]),
        );
        match net.rng.u8(..4) {
            0 => net.add(Op::Resize { kind, size: [4, 4], align_corners: false, half_pixel_centers: true }, &[x]),
            _ => net.pool(pool, x, size, window),
        }
    })
}

fn with_constant(net: &mut Net, x: ValueId, _: &[ValueId]) -> Result<ValueId> {
    let (axis, own) = (axis(net, x), net.shape_of(x));
    let along_axis = [&own[axis..=axis], &vec![1; own.len() - axis - 1]].concat();
    let shape = pick(net, &[&[][..], &own[own.len() - 1..], &along_axis, &own[axis..]]).to_vec();
    let (kind, constant) = (pick(net, &[Binary::Add, Binary::Sub, Binary::Mul, Binary::Maximum]), net.weights(&shape));
    match net.rng.u8(..6) {
        0 => net.batch_norm(x, axis),
        1 => net.with_constant(Binary::Div, x, &shape),
        2 => net.with_constant(Binary::Mul, x, &shape),
        3 => net.binary(kind, constant, x),
        _ => net.binary(kind, x, constant),
    }
}

fn activate(net: &mut Net, x: ValueId, _: &[ValueId]) -> Result<ValueId> {
    let (min, max) =
        pick(net, &[(0.0, f32::INFINITY), (0.0, f32::INFINITY), (0.0, 6.0), (-1.0, 1.0), (0.0, 1.0), (-2.0, 0.5)]);
    let kind = pick(net, &[Unary::Tanh, Unary::Logistic, Unary::Abs, Unary::Neg, Unary::LeakyRelu(0.25)]);
    match net.rng.u8(..8) {
        0 => net.add(Op::Softmax { beta: 1.0 }, &[x]),
        1..4 => net.unary(kind, x),
        _ => net.clamp(x, min, max),
    }
}

fn join(net: &mut Net, x: ValueId, earlier: &[ValueId]) -> Result<ValueId> {
    let (other, axis) = (pick(net, earlier), axis(net, x));
    let kind = pick(net, &[Binary::Add, Binary::Add, Binary::Sub, Binary::Mul, Binary::Maximum]);
    match net.rng.u8(..6) {
        0 => net.matmul(x, other),
        1 | 2 => net.concat(&[other, x], axis),
        _ => net.binary(kind, x, other),
    }
}

fn transpose(net: &mut Net, x: ValueId, _: &[ValueId]) -> Result<ValueId> {
    let mut order = (0..net.rank_of(x)).collect_vec();
    net.rng.shuffle(&mut order);
    net.transpose(x, &order)
}

fn reshape(net: &mut Net, x: ValueId, _: &[ValueId]) -> Result<ValueId> {
    let (axis, mut shape) = (axis(net, x), net.shape_of(x));
    match net.rng.u8(..5) {
        0 => shape = vec![shape[0], shape[1..].iter().product()],
        1 => shape = vec![1, 4, 2, shape.iter().product::<usize>() / 8],
        2 if axis > 0 => shape[axis - 1] *= shape.remove(axis),
        3 => shape.insert(axis, 1),
        _ => drop(shape.splice(axis..=axis, [2, shape[axis] / 2])),
    }
    net.reshape(x, &shape)
}

fn along_axis(net: &mut Net, x: ValueId, _: &[ValueId]) -> Result<ValueId> {
    let (axis, shape) = (axis(net, x), net.shape_of(x));
    let (kind, keep_dims) =
        (pick(net, &[Reduction::Mean, Reduction::Sum, Reduction::Max]), net.rng.bool() || shape.len() == 1);
    let mut amounts = vec![[0, 0]; shape.len()];
    amounts[axis] = [1, 0];
    match net.rng.u8(..6) {
        0 => net.narrow(x, axis, shape[axis] / 2, shape[axis].div_ceil(2)),
        1 => Ok(net.split(x, axis, &[shape[axis] / 2; 2])?[1]),
        2 => net.pad(x, &amounts, PadMode::Constant(0.0)),
        3 => net.add(Op::Reverse { axis }, &[x]),
        _ => net.reduce(kind, x, &[axis], keep_dims),
    }
}

fn select(net: &mut Net, x: ValueId, _: &[ValueId]) -> Result<ValueId> {
    let (axis, mut multiples) = (axis(net, x), vec![1; net.rank_of(x)]);
    if net.shape(x)[axis] == 0 {
        return Ok(x);
    }
    multiples[axis] = 2;
    let indices = pick(net, &[[0, 1], [1, 0]]).map(|index| index % net.shape(x)[axis] as i32);
    let indices = net.literal(Tensor::vector(indices.to_vec()));
    match net.rng.u8(..3) {
        0 => net.add(Op::Tile { multiples }, &[x]),
        1 => net.add(Op::Cumsum { axis, exclusive: false, reverse: false }, &[x]),
        _ => net.add(Op::Gather { axis, batch_dims: 0 }, &[x, indices]),
    }
}

fn dilate(net: &mut Net, x: ValueId, earlier: &[ValueId]) -> Result<ValueId> {
    let mut margins = || (0..2).map(|_| [net.rng.usize(..3), net.rng.usize(..3)]).collect_vec();
    let (mut padding, crops) = (margins(), margins());
    for (sides, size) in padding.iter_mut().zip(&net.shape(x)[1..]) {
        sides[1] += (size + sides[0] + sides[1]) % 2;
    }
    let y = net.add(Op::SpaceToBatch { block: vec![2, 2], padding }, &[x])?;
    let (window, between) = (Window::new([1, 1], Padding::Valid), pick(net, &[activate as Step, with_constant]));
    let y = net.conv(y, 2, window).and_then(|y| between(net, y, earlier))?;
    net.add(Op::BatchToSpace { block: vec![2, 2], crops }, &[y])
}

/// The numbers that activations are spelled with, so that patterns are often matched, or nearly.
fn with_number(net: &mut Net, x: ValueId, _: &[ValueId]) -> Result<ValueId> {
    let kind = pick(net, &[Binary::Add, Binary::Mul, Binary::Mul, Binary::Maximum, Binary::Minimum]);
    let number = pick(net, &[0.0, 0.5, 1.0, -1.0, 3.0, 6.0, 1.0 / 6.0]);
    net.binary_number(kind, x, number)
}

fn random_graph(seed: u64, steps: &[Step]) -> Graph {
    const MAX_ELEMENTS: usize = 600;
    Net::build(seed, |net| {
        let batch = pick(net, &[1, 1, 4]);
        let mut values = vec![net.input(&[batch, 4, 4, 4])];
        for _ in 0..net.rng.usize(3..20) {
            let recent = &values[values.len().saturating_sub(pick(net, &[1, 1, 1, 3]))..];
            let (x, step) = (pick(net, recent), pick(net, steps));
            let made = step(net, x, &values).ok();
            values.extend(made.filter(|&y| net.ty(y).elements() <= MAX_ELEMENTS && net.rank_of(y) <= 6));
        }
        if net.rng.u8(..3) == 0 {
            let inner = pick(net, &values);
            net.output(inner);
        }
        Ok(values[values.len() - 1])
    })
}

fn check_random_graphs(steps: &[Step]) {
    const GRAPHS: u64 = 400;
    let transposes = |graph: &Graph| graph.nodes().filter(|node| node.op.name() == "TRANSPOSE").count();
    for seed in 0..GRAPHS {
        let mut source = random_graph(seed, steps);
        source.prune().unwrap();
        let options = PassOptions { channels_last: seed % 4 == 0, ..PassOptions::default() };
        let (graph, done) = simplified(&source, &options).unwrap_or_else(|failure| panic!("seed {seed}: {failure}"));
        let turned_ports = done.input_permutations.iter().chain(&done.output_permutations).flatten().count();
        assert!(transposes(&graph) <= transposes(&source) + turned_ports, "seed {seed}:\n{source}\n{graph}");
        assert!(graph.nodes().all(|node| !["BATCH_NORM", "CLAMP"].contains(&node.op.name())), "seed {seed}:\n{graph}");
    }
}

#[test]
fn fusing_keeps_values() {
    check_random_graphs(&[
        layer,
        layer,
        with_constant,
        with_constant,
        with_constant,
        activate,
        resample,
        join,
        reshape,
    ]);
}

#[test]
fn moving_transposes_keeps_values() {
    check_random_graphs(&[transpose, transpose, reshape, reshape, along_axis, select, join, layer, activate]);
}

#[test]
fn recovering_dilation_keeps_values() {
    check_random_graphs(&[dilate, with_constant, activate]);
}

#[test]
fn matching_patterns_keeps_values() {
    check_random_graphs(&[with_number, with_number, activate, join]);
}

#[test]
fn all_passes_together_keep_values() {
    check_random_graphs(&[
        layer,
        resample,
        with_constant,
        with_constant,
        activate,
        join,
        transpose,
        reshape,
        along_axis,
    ]);
}

const EVERY_STEP: [Step; 11] =
    [layer, resample, with_constant, with_number, activate, join, transpose, reshape, along_axis, select, dilate];

/// One pass cannot hide behind another that undoes its mistake, or that takes its matches first.
#[test]
fn each_pass_by_itself_keeps_values() {
    fn for_target(graph: &mut Graph, target: Profile) -> Result<()> {
        let precisions = Precisions {
            usual: Precision::Int8,
            has_integers: true,
            of: &|_| Precision::Int8,
            has_fine_weights: &|_| true,
        };
        expand_missing(graph, target, &precisions).map(drop)
    }
    type Pass = fn(&mut Graph) -> Result<()>;
    // Each pass, after those that leave the graph in the form that it expects.
    let (canonical, legalize): (Pass, Pass) = (canonical::run, |graph| legalize::run(graph).map(drop));
    let all: [(&str, &[Pass], Pass); 9] = [
        ("tidy", &[], |graph| crate::run(graph, "tidy", Vec::new()).map(drop)),
        ("share", &[], |graph| share::run(graph).map(drop)),
        ("canonical", &[], canonical),
        ("layout", &[canonical], |graph| layout::run(graph).map(drop)),
        ("patterns", &[canonical], |graph| patterns::run(graph, &PassOptions::default()).map(drop)),
        ("fuse", &[canonical], |graph| fuse::run(graph).map(drop)),
        ("legalize", &[canonical], legalize),
        ("micro", &[canonical, legalize], |graph| for_target(graph, Profile::MICRO)),
        ("ethos-u55", &[canonical, legalize], |graph| for_target(graph, Profile::ETHOS_U55)),
    ];
    for (name, before, pass) in all {
        let has_effect = |&seed: &u64| {
            let mut source = random_graph(seed, &EVERY_STEP);
            source.prune().unwrap();
            before.iter().for_each(|pass| pass(&mut source).unwrap());
            let result = changed(&source, |graph| pass(graph).map(|()| Simplified::nothing(graph)));
            let (graph, _) = result.unwrap_or_else(|failure| panic!("{name}, seed {seed}: {failure}"));
            graph.to_string() != source.to_string()
        };
        assert!((0..400).filter(has_effect).count() >= 3, "the graphs give {name} too little to do");
    }
}

#[test]
fn export_and_import_give_back_the_same_graph() {
    let graphs = (0..400).map(|seed| {
        let mut graph = random_graph(seed, &EVERY_STEP);
        crate::simplify(&mut graph, &PassOptions::default()).unwrap();
        graph
    });
    // The exporter adds a copy for any other output.
    let has_own_outputs = |graph: &Graph| {
        let values = || graph.outputs().iter().map(|port| port.value);
        values().all_unique() && values().all(|value| graph.producer(value).is_some())
    };
    let survives = |graph: &Graph| assert_eq!(described(&read_back(graph).unwrap()), described(graph));
    assert!(graphs.filter(has_own_outputs).inspect(survives).count() > 300);
}
