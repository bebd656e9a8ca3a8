//! The choices that steer quantization.

use quantize_graph::{DType, Graph, Result, Warning};
use quantize_targets::{self as targets, Precision, Precisions, Profile};

use crate::Raised;
use crate::selectors::{Matchers, Ruling, Selector};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scheme {
    #[default]
    Int8,
    Int16x8,
    Dynamic,
    WeightOnly,
    Float16,
    Float32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Plain min/max.
    Fast,
    #[default]
    Balanced,
    Best,
}

/// A way to choose an activation's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    MinMax,
    Percentile,
    Mse,
    Entropy,
}

/// A way to recover accuracy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Technique {
    Equalization,
    RangeSelection,
    BiasCorrection,
    /// Builds on bias correction.
    WeightRefit,
    Int16Stream,
    /// These two build on the int16 stream.
    HotNeurons,
    AttentionBalance,
    Rotation,
}

impl Technique {
    pub fn name(self) -> &'static str {
        match self {
            Self::Equalization => "equalization",
            Self::RangeSelection => "range-selection",
            Self::BiasCorrection => "bias-correction",
            Self::WeightRefit => "weight-refit",
            Self::Int16Stream => "int16-stream",
            Self::HotNeurons => "hot-neurons",
            Self::AttentionBalance => "attention-balance",
            Self::Rotation => "rotation",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub scheme: Scheme,
    pub four_bit_weights: bool,
    pub block_size: Option<usize>,
    pub per_tensor: bool,
    /// The integer type that float inputs and outputs take on.
    pub io: Option<DType>,
    pub effort: Effort,
    /// Chosen for each tensor when absent.
    pub method: Option<Method>,
    /// Techniques not to try.
    pub without: Vec<Technique>,
    /// Later ones win.
    pub selectors: Vec<Selector>,
    pub target: Profile,
    /// Stops before lowering.
    pub keep_qdq: bool,
}

impl Settings {
    /// Spells out the ops of a simplified graph that the target lacks, in the precisions that are asked for.
    pub fn expand_missing(&self, graph: &mut Graph) -> Result<Option<Warning>> {
        self.with_precisions(graph, targets::expand_missing)
    }

    /// Then gives each op the form that suits its precision. Unless [`Self::needs_ranges`], the graph computes the same.
    pub fn expand_for_precisions(&self, graph: &mut Graph) -> Result<()> {
        self.with_precisions(graph, targets::expand_for_precisions)
    }

    fn with_precisions<T>(
        &self,
        graph: &mut Graph,
        expand: fn(&mut Graph, Profile, &Precisions<'_>) -> Result<T>,
    ) -> Result<T> {
        if !self.selectors.is_empty() {
            graph.note_builtins();
        }
        let (usual, matchers) = (self.scheme.precision(), Matchers::new(&self.selectors, graph));
        let of = &|node: &_| matchers.precision_of(node).unwrap_or(usual);
        let has_fine_weights =
            &|node: &_| !self.per_tensor && !matchers.has_four_bits(node).unwrap_or(self.four_bit_weights);
        expand(graph, self.target, &Precisions { usual, has_integers: self.needs_ranges(), of, has_fine_weights })
    }

    /// These settings, with the precision of each of some layers stated by its name.
    pub fn raising<'n>(&self, layers: impl Iterator<Item = (&'n str, Precision)>) -> Self {
        self.with_selectors(layers.map(|(name, precision)| Selector::raising(name, precision, false)))
    }

    /// These settings, with what a search has `raised` stated.
    pub fn with_raised(&self, raised: &[Raised]) -> Self {
        self.with_selectors(raised.iter().map(|it| Selector::raising(&it.name, it.precision, it.widens_weights)))
    }

    pub(crate) fn with_selectors(&self, later: impl Iterator<Item = Selector>) -> Self {
        Self { selectors: self.selectors.iter().cloned().chain(later).collect(), ..self.clone() }
    }

    /// Both expansions.
    pub fn expanded(&self, simplified: &Graph) -> Result<Graph> {
        let mut graph = simplified.clone();
        self.expand_missing(&mut graph)?;
        self.expand_for_precisions(&mut graph)?;
        Ok(graph)
    }

    /// The form of a simplified graph that is calibrated: every layer as in integers, if any is to have them. So one
    /// calibration serves every choice of precisions.
    pub(crate) fn expanded_for_calibration(&self, simplified: &Graph) -> Result<Graph> {
        let integer = self.precisions().filter(|precision| precision.integer_type().is_some()).last();
        self.expanded_evenly(simplified, integer.unwrap_or(self.scheme.precision()))
    }

    /// The form in which every layer has one `precision`.
    pub(crate) fn expanded_evenly(&self, simplified: &Graph, precision: Precision) -> Result<Graph> {
        let has_fine_weights = &|_: &_| !self.per_tensor && !self.four_bit_weights;
        let precisions =
            Precisions { usual: self.scheme.precision(), has_integers: true, of: &|_| precision, has_fine_weights };
        let mut graph = simplified.clone();
        graph.note_builtins();
        targets::expand_missing(&mut graph, self.target, &precisions)?;
        targets::expand_for_precisions(&mut graph, self.target, &precisions)?;
        Ok(graph)
    }

    /// Every precision that is asked for.
    pub(crate) fn precisions(&self) -> impl Iterator<Item = Precision> {
        self.selectors.iter().filter_map(|selector| selector.precision).chain([self.scheme.precision()])
    }

    /// Whether any activation is to be an integer.
    pub fn needs_ranges(&self) -> bool {
        self.io.is_some() || self.precisions().any(|precision| precision.integer_type().is_some())
    }

    pub(crate) fn wants_recovery(&self) -> bool {
        self.effort > Effort::Fast && self.precisions().any(|precision| precision < Precision::Float16)
    }

    /// Whether accuracy recovery is tried on `graph`. It takes several times the model's size in memory.
    pub(crate) fn recovers(&self, graph: &Graph) -> bool {
        self.wants_recovery() && (self.needs_ranges() || self.effort == Effort::Best || !graph.is_large())
    }

    /// What the selectors say of each node. It is an error if one matches nothing.
    pub fn rulings(&self, graph: &Graph) -> Result<Vec<Ruling>> {
        let matchers = Matchers::new(&self.selectors, graph);
        matchers.check(graph, || Ok(graph.clone()))?;
        let ruling =
            |node| Ruling { precision: matchers.precision_of(node), four_bit_weights: matchers.has_four_bits(node) };
        Ok(graph.nodes().map(ruling).collect())
    }

    pub fn allows(&self, technique: Technique) -> bool {
        !self.without.contains(&technique)
    }
}

impl Scheme {
    /// The precision of layers that no selector singles out.
    pub fn precision(self) -> Precision {
        match self {
            Self::Int8 => Precision::Int8,
            Self::Int16x8 => Precision::Int16,
            Self::Dynamic => Precision::Dynamic,
            Self::WeightOnly => Precision::WeightOnly,
            Self::Float16 => Precision::Float16,
            Self::Float32 => Precision::Float32,
        }
    }
}
