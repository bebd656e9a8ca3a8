//! Quantizes a decoder stage by stage, so that only one stage's weights are floats at a time.
//!
//! A [`survey`] chooses the rotations, and ranks the layers. Then the text [`flows`] through the float and the quantized
//! model side by side. Each stage is fitted to it by a [`regression`], and the held-out passages end in a [`score`].

mod flows;
mod regression;
mod score;
mod survey;

use flows::{Passing, Step, Stepped, token_weights, weighted};
use itertools::{Itertools, izip};
use quantize_graph::{Error, Result, Tensor, Warning};
use quantize_quantizer::{Progress, Settings, Technique, decibels, noise_share};
use regression::{Regression, Solver};
pub use score::Score;
use survey::{Survey, Surveyor};

use crate::forms::Forms;
use crate::stages::{EMBEDDINGS, Stage};
use crate::weights::{Group, Layer, Rotation, signal_and_noise};
use crate::{Form, LanguageModel, Passages, Weights};

/// One fitted passage in so many only chooses how far the regression goes.
const LEFT_OUT_SHARE: usize = 8;

pub struct Quantizer<'a> {
    model: &'a LanguageModel,
    passages: &'a Passages,
    settings: &'a Settings,
    progress: &'a dyn Progress,
    forms: Forms,
    survey: Survey,
}

pub struct Quantized {
    pub weights: Weights,
    pub widened: Vec<Widened>,
    pub steps: Vec<Technique>,
    /// Absent without text.
    pub score: Option<Score>,
}

/// A layer that got eight bits where the scheme has four.
pub struct Widened {
    pub name: String,
    /// Of the stream after it when it alone has four or, without text, of its weights.
    pub sqnr_alone: f64,
}

/// Every passage in the two models, the held-out ones first.
struct Flows {
    float: Vec<Passing>,
    quantized: Vec<Passing>,
}

impl<'a> Quantizer<'a> {
    pub fn new(
        model: &'a LanguageModel,
        passages: &'a Passages,
        settings: &'a Settings,
        progress: &'a dyn Progress,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let forms = Forms::new(model, settings, warnings)?;
        let survey = Surveyor { model, forms: &forms, settings }.survey(&passages.fitted, progress)?;
        Ok(Self { model, passages, settings, progress, forms, survey })
    }

    /// Where no text has ranked the layers, ranks them by what four bits leave of their weights.
    pub fn rank_layers(&mut self) -> Result<()> {
        if self.survey.noises.is_empty() {
            let noise = |name: &String| {
                let sqnr = Layer::rounded(self.model, name, self.forms.of(name), None, None)?.weight_sqnr;
                self.progress.poll().map(|()| (name.clone(), sqnr.map_or(0.0, noise_share)))
            };
            self.survey.noises = self.forms.open.iter().map(noise).try_collect()?;
        }
        Ok(())
    }

    /// The layers that lose most for their size, until a `share` of the blocks' weights has more than four bits.
    pub fn widened(&self, share: f64) -> Vec<Widened> {
        let size = |name: &str| self.model.checkpoint.weights(name).shape.iter().product::<usize>();
        let worth = |(name, noise): &&(String, f64)| noise / size(name) as f64;
        let mut spared = self.forms.spared;
        let ranked = self.survey.noises.iter().sorted_by(|a, b| worth(b).total_cmp(&worth(a)));
        let affordable = ranked.take_while(|(name, _)| {
            spared += size(name);
            spared as f64 <= share * self.forms.weights as f64
        });
        affordable.map(|(name, noise)| Widened { name: name.clone(), sqnr_alone: decibels(1.0, *noise) }).collect()
    }

    pub fn quantize(&self, widened: Vec<Widened>) -> Result<Quantized> {
        let (model, stages, mut forms) = (self.model, self.model.decoder.stages(), self.forms.clone());
        widened.iter().for_each(|layer| forms.widen(&layer.name));
        self.progress.begin(if self.fits() { "fitting layers" } else { "quantizing layers" }, stages.len());
        let mut head = self.group(Stage::Head, self.survey.rotations[stages.len() - 1].as_ref(), &forms, None)?;
        let embeddings = self.embeddings(&head)?;
        let fitted = if self.fits() { &self.passages.fitted[..] } else { &[] };
        let passages = self.passages.held_out.iter().chain(fitted).collect_vec();
        let mut flows = match passages.is_empty() {
            true => None,
            false => Some(Flows {
                float: flows::start_in_float(model, &passages)?,
                quantized: flows::start(model, &embeddings, &passages)?,
            }),
        };

        let mut groups = Vec::new();
        for (&stage, rotation) in stages[..stages.len() - 1].iter().zip(&self.survey.rotations) {
            groups.push(match &mut flows {
                Some(flows) => self.take_through(stage, rotation.as_ref(), &forms, flows)?,
                None => self.group(stage, rotation.as_ref(), &forms, None)?,
            });
            self.progress.advance()?;
        }
        let score = flows.map(|flows| self.score(&head, &flows)).transpose()?;
        head.layers[0].sqnr = score.as_ref().map(|score| score.sqnr);
        groups.push(head);
        let weights = Weights { embeddings, groups };
        Ok(Quantized { steps: self.steps(&weights), weights, widened, score })
    }

    fn fits(&self) -> bool {
        !self.passages.fitted.is_empty() && self.settings.allows(Technique::WeightRefit)
    }

    fn embeddings(&self, head: &Group) -> Result<Group> {
        if self.model.decoder.is_tied {
            let table = Layer { name: EMBEDDINGS.to_owned(), ..head.layers[0].clone() };
            return Ok(Group { rotation: head.rotation.clone(), layers: vec![table] });
        }
        Ok(Group { rotation: None, layers: vec![self.rounded(EMBEDDINGS, self.forms.of(EMBEDDINGS), None)?] })
    }

    fn rounded(&self, name: &str, form: Form, rotation: Option<&Rotation>) -> Result<Layer> {
        let even = vec![1.0; self.model.checkpoint.weights(name).width()];
        let costs = self.settings.allows(Technique::RangeSelection).then_some(&even[..]);
        Layer::rounded(self.model, name, form, rotation, costs)
    }

    /// The layers of `stage`: fitted by the `solver`, or else just rounded.
    fn group(
        &self,
        stage: Stage,
        rotation: Option<&Rotation>,
        forms: &Forms,
        solver: Option<&Solver>,
    ) -> Result<Group> {
        let searches_scales = self.settings.allows(Technique::RangeSelection);
        let mut layers = Vec::new();
        for (place, shape) in self.model.decoder.layers(stage).iter().enumerate() {
            let form = forms.of(&shape.name);
            layers.push(match solver.filter(|_| form.is_integer()) {
                Some(solver) => solver.fit(self.model, (place, &shape.name), form, rotation, searches_scales)?,
                None => self.rounded(&shape.name, form, rotation)?,
            });
        }
        Ok(Group { rotation: rotation.cloned(), layers })
    }

    /// Moves the float model's flows on, fits the stage to them, and moves the quantized model's on through that.
    fn take_through(
        &self,
        stage: Stage,
        rotation: Option<&Rotation>,
        forms: &Forms,
        flows: &mut Flows,
    ) -> Result<Group> {
        let (model, rows, held_out) = (self.model, self.passages.length(), self.passages.held_out.len());
        let (shapes, float) = (model.decoder.layers(stage), Group::float(model, stage)?);
        let is_fitted = self.fits() && shapes.iter().any(|shape| forms.of(&shape.name).is_integer());
        let (mut regression, mut wanted) = (is_fitted.then(|| Regression::new(&shapes)), Vec::new());
        Step::new(model, stage, &float, rows)?.advance(&mut flows.float, |place, before, stepped| {
            if place == 0 {
                wanted.clone_from(&stepped.results);
            }
            if let Some(regression) = regression.as_mut().filter(|_| place >= held_out) {
                let (own, weights) = (&flows.quantized[place], token_weights(model, stage, stepped));
                let mut inputs = weighted(own.input.to_f32().into_owned(), &weights);
                rotation.iter().for_each(|rotation| rotation.turn_inputs(&mut inputs));
                let targets = self.targets(stage, &float, [before, own], stepped);
                let targets = targets.into_iter().map(|targets| weighted(targets, &weights)).collect_vec();
                regression.add(&inputs, &targets, (place - held_out) % LEFT_OUT_SHARE == 1);
            }
            self.progress.poll()
        })?;
        drop(float);

        let mut group = self.group(stage, rotation, forms, regression.and_then(Regression::finish).as_ref())?;
        Step::new(model, stage, &group, rows)?.advance(&mut flows.quantized, |place, _, stepped| {
            for (layer, wanted, got) in izip!(&mut group.layers, &wanted, &stepped.results).filter(|_| place == 0) {
                let [signal, noise] = signal_and_noise(&wanted.to_f32(), got.to_f32().iter().copied());
                layer.sqnr = Some(decibels(signal, noise));
            }
            self.progress.poll()
        })?;
        Ok(group)
    }

    /// What each layer is to give, less its bias. One that adds to the stream also makes up for how that has drifted.
    fn targets(&self, stage: Stage, float: &Group, [before, own]: [&Passing; 2], stepped: &Stepped) -> Vec<Vec<f32>> {
        let mends_stream = stage.writes() && !self.model.decoder.family.normalizes_results;
        let of_layer = |(layer, results): (&Layer, &Tensor)| {
            let mut targets = results.to_f32().into_owned();
            if let Some(bias) = &layer.bias {
                targets.iter_mut().zip(bias.to_f32().iter().cycle()).for_each(|(target, bias)| *target -= bias);
            }
            if mends_stream {
                let (wanted, got) = (before.stream.to_f32(), own.stream.to_f32());
                for (target, wanted, got) in izip!(&mut targets, wanted.iter(), got.iter()) {
                    *target += wanted - got;
                }
            }
            targets
        };
        float.layers.iter().zip(&stepped.results).map(of_layer).collect()
    }

    fn score(&self, head: &Group, Flows { float, quantized }: &Flows) -> Result<Score> {
        let heads = [&Group::float(self.model, Stage::Head)?, head];
        let score = Score::new(self.model, heads, [float, quantized], &self.passages.held_out, self.progress)?;
        if !score.perplexities[0].is_finite() {
            return Err(Error::model("the float model itself gives NaN or infinity on this text")
                .help("check that it runs in transformers"));
        }
        Ok(score)
    }

    fn steps(&self, weights: &Weights) -> Vec<Technique> {
        let has = |wanted: fn(Form) -> bool| weights.layers().any(|layer| wanted(layer.form));
        let searches_scales = self.settings.allows(Technique::RangeSelection);
        let taken = [
            (self.survey.rotations.iter().any(Option::is_some), Technique::Rotation),
            (self.survey.has_equalized, Technique::Equalization),
            (searches_scales && has(|form| matches!(form, Form::FourBits { .. })), Technique::RangeSelection),
            (self.fits() && has(Form::is_integer), Technique::WeightRefit),
        ];
        taken.into_iter().filter(|(is_taken, _)| *is_taken).map(|(_, step)| step).collect()
    }
}
