//! PyTorch's tensors, which change in place and share their elements with views, as values that never change.
//!
//! A write to a view is put back into the tensor that owns the elements. Any other view of that is then out of date, and
//! is taken anew when it is next read.

use std::collections::BTreeSet;
use std::rc::Rc;

use quantize_graph::{Error, Result, Trace, ValueId};

use super::view::{Step, follow, put_back};
use crate::import::builder::Builder;

/// How many views of views a write may pass through.
const MAX_WRITTEN_DEPTH: usize = 256;

/// One of PyTorch's tensors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Handle(usize);

/// The refused nodes that something depends on, by their places among all refusals.
pub(super) type Causes = Rc<BTreeSet<usize>>;

#[derive(Default)]
pub(super) struct Memory {
    tensors: Vec<Tensor>,
}

struct Tensor {
    /// The tensor that owns its elements, which may be itself.
    owner: Handle,
    view: Option<View>,
    value: ValueId,
    /// How many writes `value` has seen. The owner has seen all.
    writes: usize,
    /// Set on an owner that a refused node may have written to.
    lost: Option<Causes>,
}

struct View {
    of: Handle,
    steps: Vec<Step>,
    trace: Trace,
}

impl Memory {
    pub fn own(&mut self, value: ValueId) -> Handle {
        let owner = Handle(self.tensors.len());
        self.tensors.push(Tensor { owner, view: None, value, writes: 0, lost: None });
        owner
    }

    pub fn view(&mut self, b: &mut Builder, of: Handle, steps: Vec<Step>, trace: &Trace) -> Result<Handle> {
        if steps.is_empty() {
            return Ok(of);
        }
        let value = self.read(b, of).and_then(|x| follow(b, x, &steps))?;
        let Tensor { owner, writes, .. } = self.tensors[of.0];
        self.tensors.push(Tensor {
            owner,
            view: Some(View { of, steps, trace: trace.clone() }),
            value,
            writes,
            lost: None,
        });
        Ok(Handle(self.tensors.len() - 1))
    }

    pub fn read(&mut self, b: &mut Builder, tensor: Handle) -> Result<ValueId> {
        let writes = self.owner(tensor).writes;
        let stale: Vec<_> = self.lineage(tensor).take_while(|view| self.tensors[view.0].writes < writes).collect();
        for Handle(place) in stale.into_iter().rev() {
            let Some(View { of, steps, trace }) = &self.tensors[place].view else { continue };
            let value = b.within(trace, |b| follow(b, self.tensors[of.0].value, steps))?;
            (self.tensors[place].value, self.tensors[place].writes) = (value, writes);
        }
        Ok(self.tensors[tensor.0].value)
    }

    /// `value` has the type of `tensor`.
    pub fn write(&mut self, b: &mut Builder, tensor: Handle, mut value: ValueId) -> Result<()> {
        let lineage: Vec<_> = self.lineage(tensor).take(MAX_WRITTEN_DEPTH + 1).collect();
        if lineage.len() > MAX_WRITTEN_DEPTH {
            return Err(Error::unsupported(format!("it writes through more than {MAX_WRITTEN_DEPTH} views")));
        }
        self.read(b, tensor)?;
        let mut values = vec![value];
        for View { of, steps, .. } in lineage.iter().filter_map(|view| self.tensors[view.0].view.as_ref()) {
            value = put_back(b, self.tensors[of.0].value, steps, value)?;
            values.push(value);
        }
        let writes = self.owner(tensor).writes + 1;
        for (Handle(place), value) in lineage.into_iter().zip(values) {
            (self.tensors[place].value, self.tensors[place].writes) = (value, writes);
        }
        Ok(())
    }

    pub fn is_written(&self, tensor: Handle) -> bool {
        self.owner(tensor).writes > 0 || self.lost(tensor).is_some()
    }

    pub fn lose(&mut self, tensor: Handle, causes: Causes) {
        let Handle(owner) = self.tensors[tensor.0].owner;
        self.tensors[owner].lost = Some(causes);
    }

    pub fn lost(&self, tensor: Handle) -> Option<&Causes> {
        self.owner(tensor).lost.as_ref()
    }

    fn owner(&self, tensor: Handle) -> &Tensor {
        &self.tensors[self.tensors[tensor.0].owner.0]
    }

    /// `tensor`, the one that it is a view of, and so on up to the owner.
    fn lineage(&self, tensor: Handle) -> impl Iterator<Item = Handle> {
        std::iter::successors(Some(tensor), |tensor| Some(self.tensors[tensor.0].view.as_ref()?.of))
    }
}
