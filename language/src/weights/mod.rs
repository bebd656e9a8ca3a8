//! The weights of a decoder's layers, in the forms that they are written in.

mod grid;
mod rotation;

pub(crate) use grid::Grid;
use half::f16;
use itertools::Itertools;
use quantize_graph::{Buffer, DType, Error, Result, Tensor, TensorType, storage};
use quantize_quantizer::{decibels, largest_magnitude};
use rayon::prelude::*;
pub(crate) use rotation::Rotation;

use crate::config::Decoder;
use crate::stages::{EMBEDDINGS, LayerShape, Stage};
use crate::{Form, LanguageModel};

/// So many rows are rounded together.
const BAND: usize = 64;

#[derive(Clone)]
pub struct Layer {
    pub name: String,
    pub form: Form,
    /// A row for each output.
    pub weights: Tensor,
    pub(crate) bias: Option<Tensor>,
    /// What rounding leaves of integer weights.
    pub weight_sqnr: Option<f64>,
    /// Of its results on held-out text, with the error of all layers before it.
    pub sqnr: Option<f64>,
}

/// The layers of a stage, or the table of embeddings, and the rotation that their rows have had.
#[derive(Clone)]
pub(crate) struct Group {
    pub rotation: Option<Rotation>,
    pub layers: Vec<Layer>,
}

pub struct Weights {
    pub(crate) embeddings: Group,
    /// By stage.
    pub(crate) groups: Vec<Group>,
}

impl Weights {
    pub(crate) fn zeros(decoder: &Decoder) -> Result<Self> {
        let shapes = decoder.stages().into_iter().map(|stage| decoder.layers(stage)).collect_vec();
        let type_of = |shape: &LayerShape| TensorType::f32([shape.outputs, shape.inputs]);
        let largest = shapes.iter().flatten().map(|shape| type_of(shape).bytes()).max().unwrap_or(0);
        let zeros = bytes::Bytes::from_owner(Buffer::zeroed(largest)?);
        let layer = |shape: &LayerShape| {
            let weights = Tensor::from_bytes(type_of(shape), zeros.slice(..type_of(shape).bytes()))?;
            Ok(Layer {
                name: shape.name.clone(),
                form: Form::Float32,
                weights,
                bias: None,
                weight_sqnr: None,
                sqnr: None,
            })
        };
        let group = |shapes: &[LayerShape]| {
            Ok(Group { rotation: None, layers: shapes.iter().map(layer).collect::<Result<_>>()? })
        };
        let groups = shapes.iter().map(|shapes| group(shapes)).collect::<Result<_>>()?;
        Ok(Self { embeddings: group(&[decoder.embeddings()])?, groups })
    }

    /// In the order of execution.
    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        [&self.embeddings].into_iter().chain(&self.groups).flat_map(|group| &group.layers)
    }
}

impl Group {
    /// As the checkpoint has it.
    pub fn float(model: &LanguageModel, stage: Stage) -> Result<Self> {
        let layer = |shape: LayerShape| Layer::rounded(model, &shape.name, Form::Float32, None, None);
        Ok(Self { rotation: None, layers: model.decoder.layers(stage).into_iter().map(layer).try_collect()? })
    }
}

impl Layer {
    /// Whether its rows are looked up.
    pub fn is_table(&self) -> bool {
        self.name == EMBEDDINGS
    }

    /// With each weight on its nearest level. `costs` are as for a [`Grid`].
    pub(crate) fn rounded(
        model: &LanguageModel,
        name: &str,
        form: Form,
        rotation: Option<&Rotation>,
        costs: Option<&[f32]>,
    ) -> Result<Self> {
        let stored = model.checkpoint.weights(name);
        if !form.is_integer() {
            let weights = match rotation {
                Some(rotation) => Tensor::new(stored.shape.clone(), rotated(stored.to_vec(), Some(rotation))),
                None => stored.to_tensor()?,
            };
            return Self::of_floats(model, name, form, weights);
        }
        let grid = Grid { form, width: stored.width(), costs };
        let mut levels = vec![0; stored.shape.iter().product()];
        let round_band = |(band, levels): (usize, &mut [i8])| {
            let mut rows = vec![0.0; levels.len()];
            stored.read_rows(band * BAND, &mut rows);
            let rows = rotated(rows, rotation);
            let scales = grid.scales(&rows);
            levels.copy_from_slice(&grid.round(&rows, &scales));
            let energies = signal_and_noise(&rows, grid.values(levels, &scales));
            (scales, energies)
        };
        let (scales, energies): (Vec<_>, Vec<_>) =
            levels.par_chunks_mut(BAND * grid.width).enumerate().map(round_band).unzip();
        stored.release();
        let energies = [0, 1].map(|which| energies.iter().map(|band| band[which]).sum());
        Self::of_levels(model, name, grid, &levels, scales.concat(), energies)
    }

    /// `energies` are those of the float weights, and of their difference from these.
    pub(crate) fn of_levels(
        model: &LanguageModel,
        name: &str,
        grid: Grid<'_>,
        levels: &[i8],
        scales: Vec<f32>,
        [signal, noise]: [f64; 2],
    ) -> Result<Self> {
        if !scales.iter().all(|scale| scale.is_finite()) {
            return Err(not_finite(name));
        }
        let layer = Self::new(model, name, grid.form, grid.tensor(levels, scales)?)?;
        Ok(Self { weight_sqnr: Some(decibels(signal, noise)), ..layer })
    }

    fn of_floats(model: &LanguageModel, name: &str, form: Form, weights: Tensor) -> Result<Self> {
        let largest = largest_magnitude(&weights.to_f32());
        storage::release(weights.bytes());
        if largest.is_infinite() {
            return Err(not_finite(name));
        }
        if form == Form::Float32 || largest > f16::MAX.to_f32() {
            return Self::new(model, name, Form::Float32, weights);
        }
        let ty = TensorType::new(DType::F16, weights.shape());
        Self::new(
            model,
            name,
            form,
            Tensor::converted(ty, weights.bytes(), |it| f16::from_f32(f32::from_le_bytes(it)))?,
        )
    }

    fn new(model: &LanguageModel, name: &str, form: Form, weights: Tensor) -> Result<Self> {
        let bias = model.checkpoint.bias(name).map(|bias| Tensor::vector(bias.to_vec()));
        if !bias.iter().all(Tensor::is_finite) {
            return Err(not_finite(name));
        }
        Ok(Self { name: name.to_owned(), form, weights, bias, weight_sqnr: None, sqnr: None })
    }
}

pub(crate) fn rotated(mut rows: Vec<f32>, rotation: Option<&Rotation>) -> Vec<f32> {
    if let Some(rotation) = rotation {
        rotation.turn_weights(&mut rows);
    }
    rows
}

pub(crate) fn signal_and_noise(wanted: &[f32], got: impl Iterator<Item = f32>) -> [f64; 2] {
    let (mut wanted, mut sums) = (wanted.iter(), [0.0; 2]);
    got.for_each(|got| {
        let wanted = wanted.next().copied().unwrap_or_default();
        sums = [sums[0] + f64::from(wanted * wanted), sums[1] + f64::from((wanted - got) * (wanted - got))];
    });
    sums
}

pub(crate) fn not_finite(name: &str) -> Error {
    Error::model(format!("{name} holds NaN or infinity")).help("check the checkpoint, which training may have spoiled")
}
