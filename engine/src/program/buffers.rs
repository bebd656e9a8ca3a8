//! Hands out buffers, and takes them back when their values die.

use std::collections::BTreeMap;

use super::Place;

#[derive(Default)]
pub(super) struct Buffers {
    pub sizes: Vec<usize>,
    /// How many live values each buffer holds.
    tenants: Vec<usize>,
    /// By size, the most recently freed last: it is the likeliest to be in cache.
    free: BTreeMap<usize, Vec<usize>>,
}

impl Buffers {
    /// The smallest free buffer that fits; else the largest, grown; else a new one.
    pub fn take(&mut self, bytes: usize) -> Place {
        let size = self.free.range(bytes..).next().or(self.free.last_key_value()).map(|(&size, _)| size);
        let reused = size.and_then(|size| {
            let mut peers = self.free.remove(&size)?;
            let index = peers.pop();
            self.free.extend((!peers.is_empty()).then_some((size, peers)));
            index
        });
        let index = reused.unwrap_or_else(|| {
            self.sizes.push(0);
            self.tenants.push(0);
            self.sizes.len() - 1
        });
        self.sizes[index] = self.sizes[index].max(bytes);
        self.tenants[index] = 1;
        Place::Buffer { index, bytes }
    }

    pub fn share(&mut self, place: &Place) {
        if let Place::Buffer { index, .. } = *place {
            self.tenants[index] += 1;
        }
    }

    pub fn release(&mut self, place: &Place) {
        if let Place::Buffer { index, .. } = *place {
            self.tenants[index] -= 1;
            if self.tenants[index] == 0 {
                self.free.entry(self.sizes[index]).or_default().push(index);
            }
        }
    }
}
