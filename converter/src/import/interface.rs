//! What a source says of the sizes of its inputs, and the names by which users single those sizes out.

use std::fmt;

use itertools::Itertools;
use quantize_graph::shape;

use super::options::plain_name;

/// A size of one input or of several. As text, `batch`, a name that the source gives, or `INPUT:AXIS`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// Unless the source has a size of that name, `batch` is the first axis of each input that counts samples.
    Named(String),
    Axis {
        input: String,
        axis: i64,
    },
}

const BATCH: &str = "batch";

impl Dimension {
    pub fn is_batch(&self) -> bool {
        matches!(self, Self::Named(name) if name == BATCH)
    }
}

impl From<&str> for Dimension {
    fn from(text: &str) -> Self {
        let numbered = text.rsplit_once(':').and_then(|(input, axis)| Some((input, axis.trim().parse().ok()?)));
        numbered.map_or(Self::Named(text.to_owned()), |(input, axis)| Self::Axis { input: input.to_owned(), axis })
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => f.write_str(name),
            Self::Axis { input, axis } => write!(f, "{input}:{axis}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeclaredAxis {
    /// Absent if the source leaves it open.
    pub size: Option<usize>,
    /// Open axes of one name have one size.
    pub name: Option<String>,
    /// The size that an open axis had when the model was saved.
    pub example: Option<usize>,
}

impl DeclaredAxis {
    pub(crate) fn unnamed(size: Option<usize>) -> Self {
        Self { size, ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredInput {
    pub name: String,
    /// Its name in the signature, where that is another one.
    pub alias: Option<String>,
    pub axes: Vec<DeclaredAxis>,
    /// The one that it was imported with, if it was.
    pub shape: Option<Vec<usize>>,
}

impl DeclaredInput {
    pub(crate) fn new(name: &str, axes: Vec<DeclaredAxis>) -> Self {
        Self { name: name.to_owned(), alias: None, axes, shape: None }
    }
}

/// An axis of one of the [`DeclaredInputs`], by their places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InputAxis {
    pub input: usize,
    pub axis: usize,
}

#[derive(Clone, Debug, Default)]
pub struct DeclaredInputs(pub Vec<DeclaredInput>);

impl DeclaredInputs {
    pub fn position(&self, name: &str) -> Option<usize> {
        self.0.iter().position(|input| {
            [&input.name].into_iter().chain(&input.alias).any(|known| plain_name(known) == plain_name(name))
        })
    }

    pub fn axis(&self, at: InputAxis) -> &DeclaredAxis {
        &self.0[at.input].axes[at.axis]
    }

    pub fn all_axes(&self) -> impl Iterator<Item = InputAxis> {
        let axes_of = |(input, declared): (usize, &DeclaredInput)| {
            (0..declared.axes.len()).map(move |axis| InputAxis { input, axis })
        };
        self.0.iter().enumerate().flat_map(axes_of)
    }

    /// `INPUT:AXIS`.
    pub fn dimension(&self, at: InputAxis) -> Dimension {
        Dimension::Axis { input: self.0[at.input].name.clone(), axis: at.axis as i64 }
    }

    /// Whether `dimension` means the axis `at`, or one that is tied to it.
    pub fn means(&self, dimension: &Dimension, at: InputAxis) -> bool {
        match dimension {
            Dimension::Named(name) if !dimension.is_batch() || self.axes_named(name).next().is_some() => {
                self.axis(at).name.as_ref() == Some(name)
            }
            Dimension::Named(_) => self.tied_to(at).any(|tied| self.is_batch(tied)),
            Dimension::Axis { input, axis } => {
                let Some(input) = self.position(input) else { return false };
                let axis = shape::axis(*axis, self.0[input].axes.len());
                axis.is_ok_and(|axis| self.are_tied(InputAxis { input, axis }, at))
            }
        }
    }

    pub fn axes_of(&self, dimension: &Dimension) -> Vec<InputAxis> {
        self.all_axes().filter(|&at| self.means(dimension, at)).collect()
    }

    /// The axes that have the size of `at`, with itself among them.
    pub(crate) fn tied_to(&self, at: InputAxis) -> Box<dyn Iterator<Item = InputAxis> + '_> {
        match &self.axis(at).name {
            Some(name) => Box::new(self.axes_named(name)),
            None => Box::new([at].into_iter()),
        }
    }

    fn are_tied(&self, a: InputAxis, b: InputAxis) -> bool {
        a == b || self.axis(a).name.is_some() && self.axis(a).name == self.axis(b).name
    }

    fn axes_named(&self, name: &str) -> impl Iterator<Item = InputAxis> {
        self.all_axes().filter(move |&at| self.axis(at).name.as_deref() == Some(name))
    }

    /// An open first axis is the batch, unless it has the size of a later axis of the first input, as positions have. A
    /// first axis of 1 is the batch of a model that leaves none open.
    pub fn is_batch(&self, at: InputAxis) -> bool {
        let is_open = |input: &DeclaredInput| input.axes.first().is_some_and(|first| first.size.is_none());
        match self.axis(at).size {
            _ if at.axis > 0 => false,
            None => at.input == 0 || !self.tied_to(at).any(|tied| tied.input == 0 && tied.axis > 0),
            Some(size) => size == 1 && self.0[at.input].axes.len() > 1 && !self.0.iter().any(is_open),
        }
    }

    /// Each input with its sizes, for messages.
    pub fn describe(&self) -> impl Iterator<Item = String> {
        let size = |axis: &DeclaredAxis| {
            axis.size.map(|size| size.to_string()).or(axis.name.clone()).unwrap_or("?".to_owned())
        };
        self.0.iter().map(move |input| format!("{} [{}]", input.name, input.axes.iter().map(size).join(", ")))
    }
}
