//! A model's config as a tree of layers. The spellings of different Keras versions end here.

use quantize_graph::{Error, Result};

use super::argument::{Argument, Arguments};
use super::file::Dataset;
use super::kind::Kind;
use super::recorded::{self, Shape};
use super::version::Version;

/// An index into [`Network::layers`].
pub(super) type LayerId = usize;

pub(super) struct Network {
    /// The model itself comes first, and each layer before those inside it.
    pub layers: Vec<Layer>,
    /// The Keras that saved it.
    pub version: Version,
}

pub(super) struct Layer {
    pub name: String,
    /// `Dense` for a layer, `ops.Add` for an op of Keras 3, and `tf.math.add` for one of Keras 2.
    pub class: String,
    /// Absent for what we cannot import.
    pub kind: Option<&'static Kind>,
    pub config: Argument,
    pub body: Body,
    /// The layers inside it, each with the attribute that holds it.
    pub children: Vec<(&'static str, LayerId)>,
    /// The arguments of each call to it, if it is in a Functional model.
    pub calls: Argument,
    /// Its own variables, in the order in which it made them.
    pub weights: Vec<Dataset>,
    /// LoRA's two factors, where the file holds them apart from the first variable.
    pub adapters: Option<[Dataset; 2]>,
    /// The tokens of a lookup, where the file holds them apart from its config.
    pub vocabulary: Option<Vec<i64>>,
    /// The shape of its input when it was built, if the file states that.
    pub built_for: Option<Shape>,
}

pub(super) enum Body {
    Leaf,
    Sequential,
    Functional { inputs: Argument, outputs: Argument },
    TimeDistributed,
}

impl Layer {
    pub fn child(&self, attribute: &str) -> Option<LayerId> {
        self.children.iter().find(|(holder, _)| *holder == attribute).map(|&(_, child)| child)
    }

    pub fn child_ids(&self) -> impl Iterator<Item = LayerId> + Clone {
        self.children.iter().map(|&(_, child)| child)
    }

    /// The name of its dtype policy.
    pub fn policy(&self) -> Option<&str> {
        let policy = self.config.get("dtype");
        policy.text().or(policy.get("config").get("name").text())
    }

    /// Whether it casts the floats that `source` gives to another width.
    pub fn recasts(&self, source: &Self) -> bool {
        let [own, given] = [self, source].map(|layer| layer.policy().map(|name| name.trim_start_matches("mixed_")));
        own.is_some() && given.is_some() && own != given
    }

    /// How many variables of its own it has that can be trained, and how many that cannot.
    pub fn variables(&self) -> [usize; 2] {
        self.kind.map_or([0, 0], |kind| (kind.variables)(&self.config))
    }
}

impl Network {
    pub fn parse(json: &[u8], keras_version: &str) -> Result<Self> {
        let version = Version::parse(keras_version)?;
        let mut model = Argument::parse(json)?;
        add_missing_input(&mut model);
        let mut network = Self { layers: Vec::new(), version };
        network.add(model)?;
        Ok(network)
    }

    /// Whether any layer states this `data_format`.
    pub fn has_layers_in(&self, data_format: &str) -> bool {
        self.layers.iter().any(|layer| layer.config.get("data_format").text() == Some(data_format))
    }

    fn add(&mut self, mut object: Argument) -> Result<LayerId> {
        let class = class_of(&object).ok_or_else(|| Error::model("the model's config has a layer with no class"))?;
        let kind = Kind::named(&class);
        let mut config = object.take("config");
        let name = object.get("name").text().or(config.get("name").text()).unwrap_or(&class).to_owned();
        let body = match &class[..] {
            "Sequential" => Body::Sequential,
            "Functional" | "Model" if !config.get("layers").is_none() => {
                Body::Functional { inputs: config.take("input_layers"), outputs: config.take("output_layers") }
            }
            "TimeDistributed" => Body::TimeDistributed,
            _ => Body::Leaf,
        };
        let inner = if kind.is_some() { take_inner_layers(&class, &mut config) } else { Vec::new() };
        let (id, calls) = (self.layers.len(), object.take("inbound_nodes"));
        let built_for = recorded::shape(object.get("build_config").get("input_shape"));
        let (children, weights) = (Vec::new(), Vec::new());
        self.layers.push(Layer {
            name,
            class,
            kind,
            config,
            body,
            children,
            calls,
            weights,
            adapters: None,
            vocabulary: None,
            built_for,
        });
        for (attribute, object) in inner {
            let child = self.add(object)?;
            self.layers[id].children.push((attribute, child));
        }
        Ok(id)
    }
}

/// A class from outside Keras gets its module in front, so that it is never taken for its namesake.
fn class_of(object: &Argument) -> Option<String> {
    let (class, config) = (object.get("class_name").text()?, object.get("config"));
    let names_module = matches!(object, Argument::Dict(fields) if fields.contains_key("module"));
    let module = object.get("module").text().unwrap_or("__main__");
    let is_builtin = ["keras.", "tf_keras.", "tensorflow."].iter().any(|root| format!("{module}.").starts_with(root));
    if names_module && !is_builtin {
        return Some(format!("{module}.{class}"));
    }
    if let ("TFOpLambda" | "SlicingOpLambda", Some(function)) = (class, config.get("function").text()) {
        return Some(format!("tf.{function}"));
    }
    // An `.h5` file names no modules, but an op never says whether it is trainable, and most layers do.
    let has_new_calls = object.get("inbound_nodes").items().iter().any(|call| !call.get("args").is_none());
    let is_op = has_new_calls && config.get("trainable").is_none();
    let is_op = is_op && (Kind::named(&format!("ops.{class}")).is_some() || Kind::named(class).is_none());
    let is_op =
        if names_module { module.contains(".ops.") || module.contains(".activations.activations") } else { is_op };
    Some(if is_op { format!("ops.{class}") } else { class.to_owned() })
}

fn take_inner_layers(class: &str, config: &mut Argument) -> Vec<(&'static str, Argument)> {
    match class {
        "Sequential" | "Functional" | "Model" => {
            // Up to Keras 2.2, a Sequential's config was just the list.
            let is_bare = matches!(config, Argument::List(_));
            match if is_bare { std::mem::take(config) } else { config.take("layers") } {
                Argument::List(layers) => layers.into_iter().map(|layer| ("layers", layer)).collect(),
                _ => Vec::new(),
            }
        }
        "TimeDistributed" => vec![("layer", config.take("layer"))],
        "RNN" => vec![("cell", config.take("cell"))],
        "Bidirectional" => {
            let forward = config.take("layer");
            let backward = match config.take("backward_layer") {
                Argument::None => mirrored(forward.clone()),
                given => given,
            };
            vec![("forward_layer", forward), ("backward_layer", backward)]
        }
        _ if config.get("activation").get("class_name").text().is_some_and(|class| class != "function") => {
            vec![("activation", config.take("activation"))]
        }
        _ => Vec::new(),
    }
}

/// The backward half of a Bidirectional layer that states only its forward half.
fn mirrored(mut layer: Argument) -> Argument {
    let mut config = layer.take("config");
    config.set("go_backwards", Argument::Bool(!config.is_set("go_backwards", false)));
    config.set("name", Argument::Text(format!("backward_{}", config.get("name").text().unwrap_or_default())));
    // Copying a wrapper, which is refused later anyway, would double the config at each level.
    config.take("layer");
    layer.set("config", config);
    layer
}

/// Gives a Sequential model the InputLayer that older versions of Keras left out.
fn add_missing_input(model: &mut Argument) {
    fn first_layer(model: &Argument) -> Option<&Argument> {
        let config = model.get("config");
        let layers = if let Argument::List(layers) = config { layers } else { config.get("layers").items() };
        layers.first()
    }
    let class_is = |object: &Argument, class| object.get("class_name").text() == Some(class);
    let Some(first) =
        first_layer(model).filter(|first| class_is(model, "Sequential") && !class_is(first, "InputLayer"))
    else {
        return;
    };
    let innermost = std::iter::successors(Some(first), |layer| first_layer(layer)).last().unwrap_or(first);
    let shapes = [
        innermost.get("config").get("batch_input_shape"),
        innermost.get("config").get("batch_shape"),
        model.get("config").get("build_input_shape"),
        model.get("build_config").get("input_shape"),
    ];
    let dict = |fields: [(&str, Argument); 3]| {
        Argument::Dict(fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect::<Arguments>())
    };
    let name = Argument::Text(format!("{}_input", first.get("config").get("name").text().unwrap_or("model")));
    let shape = shapes.into_iter().find(|shape| !shape.is_none()).cloned().unwrap_or_default();
    let dtype = innermost.get("config").get("dtype").text().map(|dtype| Argument::Text(dtype.to_owned()));
    let config = dict([("name", name.clone()), ("batch_shape", shape), ("dtype", dtype.unwrap_or_default())]);
    let input = dict([("name", name), ("class_name", Argument::Text("InputLayer".into())), ("config", config)]);

    let mut config = model.take("config");
    let layers = if let Argument::List(_) = config { config } else { config.take("layers") };
    model.set("config", Argument::List([&[input], layers.items()].concat()));
}
