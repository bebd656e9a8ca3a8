//! The `.h5` format. Each layer of the outermost model has one list of weights, which includes those of
//! every layer inside it. Keras assigns them by order, and their names prove nothing.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{Error, Result};

use super::hdf5::{Dataset, Hdf5};
use super::weights_only;
use crate::import::ModelSource;
use crate::import::keras::network::{Layer, LayerId, Network};
use crate::import::keras::version::Habit;

const WEIGHTS: &str = "/model_weights";

pub(super) fn read(source: &ModelSource) -> Result<Network> {
    let file = Hdf5::open(source.bytes.clone())?;
    let Some(config) = file.strings("", "model_config")?.pop() else {
        let has_weights = ["/layers", "/vars", WEIGHTS].iter().any(|group| file.has_group(group));
        if has_weights || !names(&file, "", "layer_names")?.is_empty() {
            return Err(weights_only(source));
        }
        return Err(Error::model(format!("{} is an HDF5 file with no Keras model in it", source.name()))
            .help("give a file that Keras wrote with model.save"));
    };
    let stated = |attribute| Ok([names(&file, "", attribute)?, names(&file, WEIGHTS, attribute)?].concat().pop());
    if let Some(backend @ ("theano" | "cntk")) = stated("backend")?.as_deref() {
        return Err(Error::unsupported(format!("the model was trained with {backend}, whose kernels differ"))
            .help("load it in Keras 2.2 with the TensorFlow backend, and save it again"));
    }
    let version: Result<_> = stated("keras_version");
    let mut network = Network::parse(&config, &version?.unwrap_or_default())?;
    for id in network.layers[0].child_ids().collect_vec() {
        let group = format!("{WEIGHTS}/{}", network.layers[id].name);
        let dataset = |name: &String| {
            let missing = || Error::model(format!("the file lists a weight {name}, but does not hold it"));
            file.datasets.get(&format!("{group}/{name}")).cloned().ok_or_else(missing)
        };
        let mut weights = Vec::new();
        for name in names(&file, &group, "weight_names")? {
            weights.push((dataset(&name)?, name));
        }
        assign_adapted(&mut network, id, &mut weights);
        assign(&mut network, id, weights.into_iter().map(|(dataset, _)| dataset).collect());
    }
    Ok(network)
}

/// A list that is too long for one attribute continues in `name0`, `name1` and so on.
fn names(file: &Hdf5, group: &str, name: &str) -> Result<Vec<String>> {
    let mut names = file.strings(group, name)?;
    for part in 0.. {
        match file.strings(group, &format!("{name}{part}"))? {
            more if more.is_empty() => break,
            more => names.extend(more),
        }
    }
    Ok(names.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect())
}

/// Gives the layers that use LoRA, in or under `id`, their weights out of `weights`. These go by name: LoRA freezes the
/// kernel, which moves it down the list, and the config does not say whether it was thawed since.
fn assign_adapted(network: &mut Network, id: LayerId, weights: &mut Vec<(Dataset, String)>) {
    for child in network.layers[id].child_ids().collect_vec() {
        assign_adapted(network, child, weights);
    }
    let layer = &mut network.layers[id];
    if !uses_lora(layer) {
        return;
    }
    let mut take = |variable: &str| {
        let ending = format!("/{}/{variable}", layer.name);
        let positions = weights.iter().positions(|(_, name)| format!("/{name}").ends_with(&ending));
        let position = positions.exactly_one().ok()?;
        Some(weights.remove(position).0)
    };
    let main = if layer.class == "Embedding" { "embeddings" } else { "kernel" };
    if let (Some(kernel), Some(down), Some(up)) =
        (take(main), take(&format!("lora_{main}_a")), take(&format!("lora_{main}_b")))
    {
        layer.weights = [kernel].into_iter().chain(take("bias")).collect();
        layer.adapters = Some([down, up]);
    }
}

fn uses_lora(layer: &Layer) -> bool {
    layer.config.is_set("lora_rank", false)
}

/// One variable of a layer.
#[derive(Clone, Copy)]
struct Slot {
    layer: LayerId,
    index: usize,
    is_trainable: bool,
}

/// Leaves the layers without weights if the count is wrong, which they report when they need them.
fn assign(network: &mut Network, id: LayerId, weights: Vec<Dataset>) {
    if network.layers[id].children.is_empty() && !uses_lora(&network.layers[id]) {
        network.layers[id].weights = weights;
        return;
    }
    let mut slots = slots(network, id);
    if network.layers[id].config.is_set("trainable", true) {
        slots.sort_by_key(|slot| !slot.is_trainable);
    }
    // A layer that several inner models share is in the config for each of them, but stored once.
    let is_shared = slots.len() != weights.len();
    let identity = |slot: &Slot| {
        let layer = &network.layers[slot.layer];
        ((!is_shared).then_some(slot.layer), layer.name.clone(), layer.class.clone(), slot.index)
    };
    let identities = slots.iter().map(identity).collect_vec();
    if identities.iter().unique().count() == weights.len() {
        let stored: HashMap<_, _> = identities.iter().unique().zip(weights).collect();
        for (slot, identity) in slots.iter().zip(&identities).sorted_by_key(|(slot, _)| slot.index) {
            network.layers[slot.layer].weights.push(stored[identity].clone());
        }
    }
}

/// The variables of a layer and of all inside it, in the order of `layer.weights`.
fn slots(network: &Network, id: LayerId) -> Vec<Slot> {
    let layer = &network.layers[id];
    let [trainable, fixed] = if uses_lora(layer) { [0, 0] } else { layer.variables() };
    let is_trainable = layer.config.is_set("trainable", true);
    let own =
        (0..trainable + fixed).map(|index| Slot { layer: id, index, is_trainable: is_trainable && index < trainable });
    let mut slots = own.chain(layer.child_ids().flat_map(|child| slots(network, child))).collect_vec();
    // In Keras 2 a frozen model hides what is trainable inside it, but still lists that first.
    if network.version.has(Habit::FrozenModelsHideTrainables) && !is_trainable {
        slots.sort_by_key(|slot| !slot.is_trainable);
        slots.iter_mut().for_each(|slot| slot.is_trainable = false);
    }
    slots
}
