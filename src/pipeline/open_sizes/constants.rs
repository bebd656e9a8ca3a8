//! Constants that differ from size to size, such as positions, masks and counts. Ops take their place, whose own constants
//! are at most a few integers. Those the file computes from shapes.

use std::collections::HashMap;

use itertools::{Itertools, iproduct};
use quantize_graph::{
    Binary, Build, Comparison, DType, Graph, Node, Op, Patch, Result, Rule, Tensor, TensorType, Unary, ValueId,
    cannot_stay_open, rewrite, shape,
};

/// How far a float32 that the source computed may be from our formula, relatively.
const TOLERANCE: f64 = 1e-6;

/// One number for each size.
enum Number {
    Fixed(f64),
    /// `factor · whole^exponent`.
    Power {
        factor: f64,
        wholes: Vec<i32>,
        exponent: f64,
    },
}

enum Pattern {
    Uniform(Number),
    Progression {
        axis: usize,
        first: Number,
        step: Number,
    },
    /// Along the last two axes: `inside` where the column exceeds the row by at most `diagonal`.
    Triangle {
        diagonal: Number,
        inside: f64,
        outside: f64,
    },
}

/// `graphs` have the same ops and the same numbering.
pub(super) fn compute_varying(graphs: &mut [Graph]) -> Result<()> {
    let mut patterns = HashMap::new();
    for value in graphs[0].value_ids() {
        let (tensors, reader) =
            (graphs.iter().filter_map(|graph| graph.constant(value)).collect_vec(), graphs[0].users(value).next());
        let Some(reader) = reader.filter(|_| varies(&tensors) && !are_few_integers(&tensors)) else { continue };
        let refusal = || cannot_stay_open("it reads a table that is made for one size", &reader.trace);
        patterns.insert(value, Pattern::of(&tensors).ok_or_else(refusal)?);
    }
    for (size, graph) in graphs.iter_mut().enumerate() {
        let compute = |graph: &Graph, node: &Node| {
            let (old, pattern) = node.inputs.iter().find_map(|input| Some((*input, patterns.get(input)?)))?;
            graph.replace_many(&[node], |patch| {
                pattern.build(patch, graph.ty(old), size).map(|new| patch.replace(old, new))
            })
        };
        rewrite(graph, "open sizes", &[Rule::new(compute)])?;
    }
    Ok(())
}

fn varies(tensors: &[&Tensor]) -> bool {
    tensors.iter().any(|other| {
        other.ty() != tensors[0].ty()
            || (other.bytes().as_ptr() != tensors[0].bytes().as_ptr() && other.bytes() != tensors[0].bytes())
    })
}

fn are_few_integers(tensors: &[&Tensor]) -> bool {
    let ty = tensors[0].ty();
    matches!(ty.dtype, DType::I32 | DType::I64)
        && ty.elements() <= 2 * TensorType::MAX_RANK
        && tensors.iter().all(|other| other.ty() == ty)
}

fn is_near(a: f64, b: f64, magnitude: f64) -> bool {
    a == b || (a - b).abs() <= TOLERANCE * magnitude
}

impl Number {
    fn of(values: &[f64], dtype: DType) -> Option<Self> {
        if values.iter().all(|value| is_near(*value, values[0], values[0].abs())) {
            return Some(Self::Fixed(values[0]));
        }
        let mut forms = iproduct!([1.0, -1.0, 2.0, 0.5], [1.0, -1.0, 0.5, -0.5]).take(if dtype.is_float() {
            usize::MAX
        } else {
            1
        });
        forms.find_map(|(factor, exponent): (f64, f64)| {
            let whole = |&value: &f64| {
                let whole = (value / factor).powf(exponent.recip()).round() as i32;
                is_near(factor * f64::from(whole).powf(exponent), value, value.abs()).then_some(whole)
            };
            Some(Self::Power { factor, wholes: values.iter().map(whole).collect::<Option<_>>()?, exponent })
        })
    }

    fn build(&self, patch: &mut Patch<'_>, dtype: DType, size: usize) -> Result<ValueId> {
        let (factor, whole, exponent) = match *self {
            Self::Fixed(value) => return Ok(patch.literal(Tensor::from_f64(dtype, [], [value]))),
            Self::Power { factor, ref wholes, exponent } => {
                (factor, patch.literal(Tensor::scalar(wholes[size])), exponent)
            }
        };
        let mut power = patch.cast(whole, dtype)?;
        if exponent.abs() < 1.0 {
            power = patch.unary(Unary::Sqrt, power)?;
        }
        if exponent > 0.0 && factor == 1.0 {
            return Ok(power);
        }
        let factor = patch.number(factor, power);
        patch.binary(if exponent < 0.0 { Binary::Div } else { Binary::Mul }, factor, power)
    }
}

/// The elements of one size's constant.
struct Table<'t> {
    shape: &'t [usize],
    values: Vec<f64>,
}

impl Table<'_> {
    /// The place of each element along `axis`.
    fn places(&self, axis: usize) -> impl Iterator<Item = f64> {
        let stride = shape::strides(self.shape)[axis];
        (0..self.values.len()).map(move |element| (element / stride % self.shape[axis]) as f64)
    }

    /// How far each element's column exceeds its row.
    fn diagonals(&self) -> impl Iterator<Item = f64> {
        self.places(self.shape.len() - 1).zip(self.places(self.shape.len() - 2)).map(|(column, row)| column - row)
    }
}

impl Pattern {
    fn of(tensors: &[&Tensor]) -> Option<Self> {
        let (dtype, rank) = (tensors[0].dtype(), tensors[0].shape().len());
        let values = |tensor: &Tensor| {
            if dtype.is_float() {
                tensor.to_f32().iter().map(|&value| f64::from(value)).collect()
            } else {
                tensor.to_i64().into_iter().map(|value| value as f64).collect()
            }
        };
        let tables = tensors.iter().map(|tensor| Table { shape: tensor.shape(), values: values(tensor) }).collect_vec();
        let firsts: Vec<f64> = tables.iter().map(|table| table.values.first().copied()).collect::<Option<_>>()?;
        if tensors.iter().any(|tensor| tensor.shape().len() != rank || tensor.ty().is_quantized()) {
            return None;
        }
        if tables.iter().all(|table| table.values.iter().all_equal()) {
            return Number::of(&firsts, dtype).map(Self::Uniform);
        }
        let mut axes = (0..rank).filter(|_| dtype != DType::Bool);
        axes.find_map(|axis| Self::progression(&tables, &firsts, axis, dtype)).or_else(|| Self::triangle(&tables))
    }

    fn progression(tables: &[Table<'_>], firsts: &[f64], axis: usize, dtype: DType) -> Option<Self> {
        let step = |table: &Table<'_>| {
            Some((table.values.last()? - table.values[0]) / (table.shape[axis] - 1) as f64)
                .filter(|step| step.is_finite())
        };
        let usual = tables.iter().find_map(step)?;
        let steps = tables.iter().map(|table| step(table).unwrap_or(usual)).collect_vec();
        let fits = |(table, step): (&Table<'_>, &f64)| {
            let magnitude =
                if dtype.is_float() { table.values[0].abs() + step.abs() * table.shape[axis] as f64 } else { 0.0 };
            table
                .places(axis)
                .zip(&table.values)
                .all(|(place, &value)| is_near(table.values[0] + step * place, value, magnitude))
        };
        tables.iter().zip(&steps).all(fits).then_some(())?;
        Some(Self::Progression { axis, first: Number::of(firsts, dtype)?, step: Number::of(&steps, dtype)? })
    }

    fn triangle(tables: &[Table<'_>]) -> Option<Self> {
        let mixed = tables.iter().find(|table| table.shape.len() >= 2 && !table.values.iter().all_equal())?;
        let corners = mixed.diagonals().zip(&mixed.values).minmax_by(|a, b| a.0.total_cmp(&b.0)).into_option()?;
        let (inside, outside) = (*corners.0.1, *corners.1.1);
        let diagonal = |table: &Table<'_>| {
            let elements = || table.diagonals().zip(table.values.iter().copied());
            let last =
                elements().filter(|&(_, value)| value == inside).map(|(diagonal, _)| diagonal).reduce(f64::max)?;
            elements().all(|(diagonal, value)| value == if diagonal <= last { inside } else { outside }).then_some(last)
        };
        let diagonals: Vec<_> = tables.iter().map(diagonal).collect::<Option<_>>()?;
        Some(Self::Triangle { diagonal: Number::of(&diagonals, DType::I32)?, inside, outside })
    }

    fn build(&self, patch: &mut Patch<'_>, ty: &TensorType, size: usize) -> Result<ValueId> {
        let compact = match self {
            Self::Uniform(number) => number.build(patch, ty.dtype, size)?,
            Self::Progression { axis, first, step } => {
                let places = places_along(patch, &ty.shape, *axis)?;
                let (places, step) = (patch.cast(places, ty.dtype)?, step.build(patch, ty.dtype, size)?);
                let (rises, first) = (patch.binary(Binary::Mul, places, step)?, first.build(patch, ty.dtype, size)?);
                patch.binary(Binary::Add, rises, first)?
            }
            Self::Triangle { diagonal, inside, outside } => {
                let (rows, columns) =
                    (places_along(patch, &ty.shape, ty.rank() - 2)?, places_along(patch, &ty.shape, ty.rank() - 1)?);
                let (excess, diagonal) =
                    (patch.binary(Binary::Sub, columns, rows)?, diagonal.build(patch, DType::I32, size)?);
                let is_inside = patch.add(Op::Compare(Comparison::LessEqual), &[excess, diagonal])?;
                let [inside, outside] =
                    [*inside, *outside].map(|value| patch.literal(Tensor::from_f64(ty.dtype, [], [value])));
                patch.add(Op::Select, &[is_inside, inside, outside])?
            }
        };
        if ty.rank() == 0 {
            return Ok(compact);
        }
        let own = patch.shape_of(compact);
        let compact = if own.is_empty() { patch.reshape(compact, &vec![1; ty.rank()])? } else { compact };
        patch.add(Op::BroadcastTo { shape: ty.shape.clone() }, &[compact])
    }
}

/// 0, 1, 2 and so on along `axis` of `shape`, with every other axis of size 1. RANGE would make LiteRT plan its memory anew
/// in every call.
fn places_along(patch: &mut Patch<'_>, shape: &[usize], axis: usize) -> Result<ValueId> {
    let one = patch.literal(Tensor::new(vec![1; shape.len()], vec![1_i32]));
    let shape = (0..shape.len()).map(|other| if other == axis { shape[axis] } else { 1 }).collect();
    let ones = patch.add(Op::BroadcastTo { shape }, &[one])?;
    patch.add(Op::Cumsum { axis, exclusive: true, reverse: false }, &[ones])
}
