//! Loops and branches of any format. The states that the model keeps go through them like any other value.

use itertools::Itertools;
use quantize_graph::{Build, Comparison, DType, Error, Op, OpenLoop, Result, ValueId};

use crate::import::builder::Builder;

/// An importer, whose values may be more than tensors.
pub(crate) trait Importer {
    type Datum: Clone;

    fn builder(&mut self) -> &mut Builder;

    /// Whether the two are one and the same, so that a loop or a branch need not hand them on.
    fn is_same(&mut self, a: &Self::Datum, b: &Self::Datum) -> bool;

    /// Whether it comes of a node that could not be imported.
    fn is_lost(_: &Self::Datum) -> bool {
        false
    }

    /// `datum` as one tensor. It changes places with `other`, which may know more of their shape.
    fn packed(&mut self, datum: &Self::Datum, other: &Self::Datum) -> Result<ValueId>;

    fn unpacked(value: ValueId, like: &Self::Datum) -> Self::Datum;
}

impl Importer for Builder {
    type Datum = ValueId;

    fn builder(&mut self) -> &mut Builder {
        self
    }

    fn is_same(&mut self, a: &ValueId, b: &ValueId) -> bool {
        a == b || self.constant_of(*a).is_some_and(|constant| self.constant_of(*b) == Some(constant))
    }

    fn packed(&mut self, datum: &ValueId, _: &ValueId) -> Result<ValueId> {
        Ok(*datum)
    }

    fn unpacked(value: ValueId, _: &ValueId) -> ValueId {
        value
    }
}

/// What one step of a loop gives.
pub(crate) struct Stepped<D> {
    pub next: Vec<D>,
    /// Absent if it is always true.
    pub goes_on: Option<ValueId>,
    pub rows: Vec<ValueId>,
}

/// Adds a loop of at most `steps`, whose `body` takes the int32 number of the step and the current values. Gives the last
/// values, and the stacked rows.
///
/// Sources carry their weights and lengths along with their state, and those must stay constants. So the body is tried
/// with all values as they begin, and again with those that changed as variables, until no further one changes.
pub(crate) fn repeat<I: Importer>(
    importer: &mut I,
    begins: Option<ValueId>,
    steps: Option<usize>,
    initial: &[I::Datum],
    mut body: impl FnMut(&mut I, ValueId, &[I::Datum]) -> Result<Stepped<I::Datum>>,
) -> Result<(Vec<I::Datum>, Vec<ValueId>)> {
    let (mut values, before) = (initial.to_vec(), importer.builder().memory());
    // The places of the values that change, each with its first value as a tensor.
    let mut changing: Vec<(usize, ValueId)> = Vec::new();
    loop {
        let b = importer.builder();
        b.set_memory(&before);
        let memory = b.memory();
        let open =
            OpenLoop::new(b, begins, &changing.iter().map(|&(_, first)| first).chain(memory.clone()).collect_vec())?;
        b.set_memory(&open.current[changing.len()..]);
        for (&(place, _), &current) in changing.iter().zip(&open.current) {
            values[place] = I::unpacked(current, &values[place]);
        }
        let Stepped { next, goes_on, rows } = body(importer, open.step, &values)?;
        if next.len() != values.len() {
            return Err(Error::model(format!("its body takes {} values, and gives {}", values.len(), next.len())));
        }

        let mut is_settled = importer.builder().memory().len() == memory.len();
        for (place, next) in next.iter().enumerate() {
            let is_known = changing.iter().any(|&(known, _)| known == place);
            if I::is_lost(next) && !I::is_lost(&values[place]) {
                changing.retain(|&(known, _)| known != place);
                (values[place], is_settled) = (next.clone(), false);
            } else if !is_known && !I::is_lost(&values[place]) && !importer.is_same(&values[place], next) {
                changing.push((place, importer.packed(&values[place], next)?));
                is_settled = false;
            }
        }
        if !is_settled {
            continue;
        }

        let mut carried: Vec<_> =
            changing.iter().map(|&(place, _)| importer.packed(&next[place], &values[place])).try_collect()?;
        let b = importer.builder();
        carried.extend(b.memory());
        if carried.is_empty() && rows.is_empty() {
            return Ok((values, rows));
        }
        let (last, stacked) = open.close(b, goes_on, steps, &carried, &rows)?;
        b.set_memory(&last[changing.len()..]);
        for (&(place, _), &last) in changing.iter().zip(&last) {
            values[place] = I::unpacked(last, &values[place]);
        }
        return Ok((values, stacked));
    }
}

/// Adds a branch on a `condition` that is computed at run time. `side` imports the true side or the false one.
pub(crate) fn choose<I: Importer>(
    importer: &mut I,
    condition: ValueId,
    mut side: impl FnMut(&mut I, bool) -> Result<Vec<I::Datum>>,
) -> Result<Vec<I::Datum>> {
    let before = importer.builder().memory();
    let if_true = side(importer, true)?;
    let mut memory_if_true = importer.builder().memory();
    importer.builder().set_memory(&before);
    let if_false = side(importer, false)?;
    if if_true.len() != if_false.len() {
        return Err(Error::model("its branches give different numbers of results"));
    }
    let b = importer.builder();
    let memory_if_false = b.memory();
    b.set_memory(&memory_if_true);
    memory_if_true = b.memory();

    let (mut results, mut places, mut pairs) = (if_true.clone(), Vec::new(), Vec::new());
    for (place, (yes, no)) in if_true.iter().zip(&if_false).enumerate().filter(|(_, (yes, _))| !I::is_lost(yes)) {
        if I::is_lost(no) {
            results[place] = no.clone();
        } else if !importer.is_same(yes, no) {
            places.push(place);
            pairs.push((importer.packed(yes, no)?, importer.packed(no, yes)?));
        }
    }
    let changed =
        (0..memory_if_true.len()).filter(|&state| memory_if_true[state] != memory_if_false[state]).collect_vec();
    pairs.extend(changed.iter().map(|&state| (memory_if_true[state], memory_if_false[state])));
    if pairs.is_empty() {
        return Ok(results);
    }
    let b = importer.builder();
    if pairs.iter().any(|&(yes, no)| b.type_of(yes) != b.type_of(no)) {
        return Err(Error::unsupported(
            "its branches give different shapes or types, and its condition is computed at run time",
        )
        .help("if an input decides the condition, fix it with --value"));
    }
    let (yes, no): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    let chosen = b.add_multi(Op::If, &[vec![condition], yes, no].concat())?;
    changed.iter().zip(&chosen[places.len()..]).for_each(|(&state, &value)| memory_if_true[state] = value);
    b.set_memory(&memory_if_true);
    places.iter().zip(chosen).for_each(|(&place, value)| results[place] = I::unpacked(value, &if_true[place]));
    Ok(results)
}

/// One boolean, from one number of any type.
pub(crate) fn condition(b: &mut impl Build, value: ValueId) -> Result<ValueId> {
    if b.type_of(value).elements() != 1 {
        return Err(Error::unsupported("its condition is not a scalar"));
    }
    if b.dtype_of(value) == DType::Bool {
        return Ok(value);
    }
    let zero = b.number(0.0, value);
    b.add(Op::Compare(Comparison::NotEqual), &[value, zero])
}

/// The slice of `x` at the scalar `index` of `axis`, without that axis.
pub(crate) fn row(b: &mut impl Build, x: ValueId, axis: usize, index: ValueId) -> Result<ValueId> {
    let index = b.reshape(index, &[])?;
    b.add(Op::Gather { axis, batch_dims: 0 }, &[x, index])
}
