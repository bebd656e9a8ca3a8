//! Each operator's trace: from `debug_metadata`, or else from the name of its output.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use planus::ReadAsRoot;
use quantize_graph::{Frame, Trace, Warning};
use quantize_schemas::debug_metadata::{DebugMetadataRef, LocationTypeRef};

use super::file::{Budget, File, Read, StoredOperator, damaged, items};
use crate::tflite::{TRACE_TAG, TRACE_VERSION, entry};

pub(super) fn of_operators(file: &File<'_>, warnings: &mut Vec<Warning>) -> Vec<Trace> {
    let version = file.entry(entry::TRACE_VERSION);
    let stored = match file.entry(entry::TRACES) {
        Some(_) if version.is_some_and(|version| version != TRACE_VERSION) => {
            Err("are from a newer release of quantize")
        }
        Some(bytes) => stored_traces(file, bytes, version.is_some()).map_err(|_| "are damaged"),
        None => Ok(Vec::new()),
    };
    let mut stored = stored
        .inspect_err(|fault| {
            warnings.push(Warning::new(format!("the model's source locations {fault}, and are not read")))
        })
        .unwrap_or_default()
        .into_iter();
    // In our own files, an operator has no trace exactly when it had none.
    let trace = |operator| {
        stored.next().filter(|trace| version.is_some() || !trace.is_empty()).unwrap_or_else(|| named(file, operator))
    };
    file.operators.iter().map(trace).collect()
}

fn named(file: &File<'_>, operator: &StoredOperator<'_>) -> Trace {
    let joined = operator.outputs.iter().flatten().next().map_or("", |&output| file.tensors[output].name);
    let names = joined.split(';').filter(|name| !name.is_empty());
    Trace::merged(&names.map(|name| Trace::new(name, &operator.name, Vec::new())).collect_vec())
}

/// Indices are of earlier locations, so every walk ends.
enum Location {
    Call { callee: usize, caller: usize },
    Line(Frame),
    Fused(Vec<usize>),
    Named { name: Arc<str>, child: usize },
    Unknown,
}

struct Pool {
    locations: Vec<Location>,
    budget: Budget,
    /// By kind and location, since the steps of an unrolled layer all have the same source.
    sources: HashMap<(Arc<str>, usize), Trace>,
    is_ours: bool,
}

fn stored_traces(file: &File<'_>, bytes: &[u8], is_ours: bool) -> Read<Vec<Trace>> {
    let root = DebugMetadataRef::read_as_root(bytes)?;
    let mut members = items(root.debug_metadata())?.zip(root.debug_metadata_type()?.unwrap_or_default());
    let conversion = members.find(|(_, tag)| **tag == TRACE_TAG).ok_or_else(|| damaged("it has no locations"))?.0?;
    let Some(subgraph) = conversion.subgraphs_debug_metadata()?.and_then(|list| list.get(file.debug_index as usize))
    else {
        return Ok(Vec::new());
    };
    let mut pool =
        Pool { locations: Vec::new(), budget: Budget::for_size(bytes.len()), sources: HashMap::new(), is_ours };
    for (attribute, &tag) in items(conversion.attributes())?.zip(conversion.attributes_type()?.unwrap_or_default()) {
        pool.push(if tag == TRACE_TAG { attribute?.location()? } else { None })?;
    }
    let entries = subgraph?.operators_debug_metadata()?;
    let trace = |operator: &StoredOperator<'_>| {
        let index = operator.table.debug_metadata_index()? as usize;
        let Some(entry) = entries.and_then(|entries| entries.get(index)) else { return Ok(Trace::default()) };
        let roots = items(entry?.attribute_metadata_indexes())?.map(|index| pool.earlier(index)).try_collect()?;
        pool.trace(roots)
    };
    file.operators.iter().map(trace).collect()
}

impl Pool {
    fn earlier(&self, index: u32) -> Read<usize> {
        Some(index as usize)
            .filter(|&index| index < self.locations.len())
            .ok_or_else(|| damaged("a location is out of order"))
    }

    fn push(&mut self, stored: Option<LocationTypeRef<'_>>) -> Read<()> {
        let location = match stored {
            Some(LocationTypeRef::CallSiteLoc(call)) => Location::Call {
                callee: self.earlier(call.callee_index()?)?,
                caller: self.earlier(call.caller_index()?)?,
            },
            Some(LocationTypeRef::FileLineColLoc(line)) => {
                let file = self.budget.text(line.filename())?.into();
                Location::Line(Frame { file, line: line.line()?, column: line.column()?, function: "".into() })
            }
            Some(LocationTypeRef::FusedLoc(fused)) => {
                let parts: Vec<_> = items(fused.location_indexes())?.map(|index| self.earlier(index)).try_collect()?;
                self.budget.spend(size_of_val(&parts[..]))?;
                Location::Fused(parts)
            }
            Some(LocationTypeRef::NameLoc(named)) => Location::Named {
                name: self.budget.text(named.name())?.into(),
                child: self.earlier(named.child_index()?)?,
            },
            _ => Location::Unknown,
        };
        self.locations.push(location);
        Ok(())
    }

    /// The named locations under `pending`, where one that ends in `:` gives the kind of the next.
    fn trace(&mut self, roots: Vec<usize>) -> Read<Trace> {
        let (mut sources, mut kind) = (Vec::new(), None);
        let mut pending = roots.into_iter().rev().map(|root| (root, None)).collect_vec();
        while let Some((index, rest_of_stack)) = pending.pop() {
            self.budget.spend(1 + if let Location::Fused(parts) = &self.locations[index] { parts.len() } else { 0 })?;
            match &self.locations[index] {
                Location::Fused(parts) => pending.extend(parts.iter().rev().map(|&part| (part, None))),
                // Around a name, this is the rest of its stack. Around anything else, an inlined function's call.
                Location::Call { callee, caller } => pending.push((*callee, Some(*caller))),
                Location::Named { name, .. } if kind.is_none() && name.ends_with(':') => kind = Some(name.clone()),
                Location::Named { name, child } => {
                    let key = (kind.take().unwrap_or_default(), index);
                    if !self.sources.contains_key(&key) {
                        let mut frames = stack(&self.locations, *child, &mut self.budget)?;
                        // Only TensorFlow splits a stack so, and it starts with the outermost frame.
                        if let Some(rest) = rest_of_stack {
                            frames.extend(stack(&self.locations, rest, &mut self.budget)?);
                            frames.reverse();
                        }
                        let name = if self.is_ours { name } else { name.split('@').next().unwrap_or(name) };
                        self.budget.spend(name.len() + key.0.len())?;
                        let source = Trace::new(name, key.0.strip_suffix(':').unwrap_or_default(), frames);
                        self.sources.insert(key.clone(), source);
                    }
                    sources.push(self.sources[&key].clone());
                }
                Location::Line(_) | Location::Unknown => {}
            }
        }
        Ok(Trace::merged(&sources))
    }
}

/// The frames under `root`, innermost first. A name around a line is its function's.
fn stack(locations: &[Location], root: usize, budget: &mut Budget) -> Read<Vec<Frame>> {
    let (mut frames, mut pending) = (Vec::new(), vec![(root, None)]);
    while let Some((index, function)) = pending.pop() {
        budget.spend(1)?;
        match &locations[index] {
            Location::Call { callee, caller } => pending.extend([(*caller, None), (*callee, function)]),
            Location::Line(frame) => {
                frames.push(Frame { function: function.unwrap_or(&frame.function).clone(), ..frame.clone() })
            }
            Location::Named { name, child } => pending.push((*child, Some(name))),
            Location::Fused(parts) => pending.extend(parts.first().map(|&first| (first, function))),
            Location::Unknown => {}
        }
    }
    Ok(frames)
}
