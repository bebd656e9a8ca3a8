//! Where an op came from: the source nodes that it stands for, and their stacks.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use crate::source_path::{FRAMEWORKS, shortened};

/// How far up a stack the project's folder is looked for.
const MAX_CALLERS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub file: Arc<str>,
    pub line: u32,
    pub column: u32,
    /// Empty when unknown.
    pub function: Arc<str>,
}

impl Frame {
    /// Whether this is a framework's own code, which says nothing about the user's model.
    pub fn is_framework(&self) -> bool {
        let path = format!("/{}", self.file.replace('\\', "/"));
        path.contains("/<") || FRAMEWORKS.iter().any(|framework| path.contains(framework))
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// One node or layer of the source model.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub name: Arc<str>,
    /// Its op or layer type in the source framework; empty when unknown.
    pub kind: Arc<str>,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

impl Source {
    /// The stack without framework code, unless there is nothing else.
    pub fn user_frames(&self) -> impl Iterator<Item = &Frame> {
        let only_framework = self.frames.iter().all(Frame::is_framework);
        self.frames.iter().filter(move |frame| only_framework || !frame.is_framework())
    }

    /// The same source as a model or a report may hold it: with no word of its author's folders.
    pub fn published(&self) -> Self {
        let publish = |(depth, frame): (usize, &Frame)| {
            let callers = self.frames[depth + 1..].iter().take(MAX_CALLERS).map(|caller| &*caller.file);
            Frame { file: shortened(&frame.file, callers).into(), ..frame.clone() }
        };
        Self {
            name: self.name.clone(),
            kind: self.kind.clone(),
            frames: self.frames.iter().enumerate().map(publish).collect(),
        }
    }
}

/// The sources of a node, in the order in which they ran. Empty for glue that we added.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    sources: Vec<Arc<Source>>,
    /// The builtins that stood in its place before they were expanded for a target or a precision.
    expanded_from: Vec<&'static str>,
}

impl Trace {
    pub fn new(name: &str, kind: &str, frames: Vec<Frame>) -> Self {
        let source = Source { name: name.into(), kind: kind.into(), frames };
        Self { sources: vec![Arc::new(source)], expanded_from: Vec::new() }
    }

    /// How many sources an op keeps. Without a limit, fusing a long chain into one op would take quadratic time.
    pub const MAX_SOURCES: usize = 128;

    /// The sources of all `traces`, each once, up to the limit.
    pub fn merged<'a>(traces: impl IntoIterator<Item = &'a Trace>) -> Self {
        let mut seen = HashSet::new();
        let traces = traces.into_iter().collect_vec();
        let sources = traces.iter().flat_map(|trace| &trace.sources).filter(|source| seen.insert(&source.name));
        Self {
            sources: sources.take(Self::MAX_SOURCES).cloned().collect(),
            expanded_from: traces.iter().flat_map(|trace| trace.expanded_from()).unique().collect(),
        }
    }

    pub fn expanded_from(&self) -> impl Iterator<Item = &'static str> {
        self.expanded_from.iter().copied()
    }

    pub(crate) fn note_builtin(&mut self, name: &'static str) {
        if self.expanded_from.is_empty() {
            self.expanded_from.push(name);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    pub fn sources(&self) -> impl ExactSizeIterator<Item = &Source> {
        self.sources.iter().map(Arc::as_ref)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.sources().map(|source| &*source.name)
    }

    /// The names joined with `;`, as Netron and Model Explorer expect of a fused op.
    pub fn joined_names(&self) -> String {
        self.names().collect::<Vec<_>>().join(";")
    }

    /// The innermost line of the user's own code.
    pub fn location(&self) -> Option<&Frame> {
        self.sources().find_map(|source| source.user_frames().next())
    }

    /// That line, with its path [as it may be shipped](Source::published).
    pub fn published_location(&self) -> Option<Frame> {
        self.sources().find_map(|source| source.published().user_frames().next().cloned())
    }

    /// One line for lists: the first source's name, and its `file:line` when known. Warnings end up in reports, so
    /// the path is short.
    pub fn label(&self) -> String {
        self.label_at(self.published_location().as_ref())
    }

    /// That line with the whole path, for errors.
    pub fn full_label(&self) -> String {
        self.label_at(self.location())
    }

    fn label_at(&self, location: Option<&Frame>) -> String {
        let name = self.names().next().unwrap_or("(unnamed)");
        match location {
            Some(frame) => format!("{name}  {frame}"),
            None => name.to_owned(),
        }
    }

    /// Every source and its stack, as the lines of an error.
    pub fn citation(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for source in self.sources() {
            lines.push(match &*source.kind {
                "" => format!("in {}", source.name),
                kind => format!("in {} ({kind})", source.name),
            });
            for (depth, frame) in source.user_frames().enumerate() {
                lines.push(format!("  {} {frame}", if depth == 0 { "at" } else { "called from" }));
            }
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(file: &str, line: u32) -> Frame {
        Frame { file: file.into(), line, column: 0, function: "".into() }
    }

    #[test]
    fn a_citation_skips_framework_frames() {
        let frames = vec![frame("lib/tensorflow/python/ops.py", 9), frame("net.py", 4), frame("main.py", 1)];
        let trace = Trace::new("conv", "Conv2D", frames);
        assert_eq!(trace.citation(), ["in conv (Conv2D)", "  at net.py:4", "  called from main.py:1"]);
    }

    #[test]
    fn merging_keeps_each_source_once_and_in_order() {
        let [a, b] = ["a", "b"].map(|name| Trace::new(name, "", vec![]));
        assert_eq!(Trace::merged([&b, &a, &b]).joined_names(), "b;a");
    }
}
