//! The `.keras` format, zipped or as a folder.
//!
//! A layer's weights are at `layers/<class>[_n]/vars/<i>`, where `n` grows with each layer of that class
//! in the model. Versions of Keras differ in how it grows, so only the order of the numbers is used.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use itertools::Itertools;
use quantize_graph::{Error, Result};

use super::hdf5::{Dataset, Hdf5};
use super::weights_only;
use crate::import::ModelSource;
use crate::import::archive::Archive;
use crate::import::keras::argument::Argument;
use crate::import::keras::network::{Layer, LayerId, Network};
use crate::import::source::read_file;

/// Where layers keep variables of their own, in the order in which they use them.
const HOLDERS: [&str; 5] = ["cell", "querydense", "keydense", "valuedense", "outputdense"];

pub(super) fn read(source: &ModelSource) -> Result<Network> {
    let (config, weights) = match (member(source, "config.json")?, member(source, "model.weights.h5")?) {
        (Some(config), Some(weights)) => (config, weights),
        (None, Some(_)) => return Err(weights_only(source)),
        (Some(_), None) => {
            return Err(Error::unsupported(format!("{} has a config, but no model.weights.h5", source.name()))
                .help("save it again with model.save(\"model.keras\"), without shards or another weights format"));
        }
        (None, None) => {
            return Err(Error::model(format!("{} is a ZIP archive, but not a Keras model", source.name()))
                .help("unpack it, and give the model inside"));
        }
    };
    let metadata = member(source, "metadata.json")?.ok_or_else(|| Error::model("the model has no metadata.json"))?;
    let mut network =
        Network::parse(&config, Argument::parse(&metadata)?.get("keras_version").text().unwrap_or_default())?;

    let mut root = Folder::default();
    for (path, dataset) in Hdf5::open(weights)?.datasets {
        root.insert(&path, dataset);
    }
    Assignment::new(&mut network).finish(&root);
    read_vocabularies(source, &mut network, 0, "assets")?;
    Ok(network)
}

/// Those of the layers of the model `id`, whose assets are in `folder`.
fn read_vocabularies(source: &ModelSource, network: &mut Network, id: LayerId, folder: &str) -> Result<()> {
    let mut counts: HashMap<&str, usize> = HashMap::new();
    for child in network.layers[id].child_ids().collect_vec() {
        let name = match &network.layers[child].class[..] {
            "IntegerLookup" => "integer_lookup",
            "Sequential" => "sequential",
            "Functional" => "functional",
            _ => continue,
        };
        let folder = match *counts.entry(name).and_modify(|count| *count += 1).or_default() {
            0 => format!("{folder}/layers/{name}"),
            number => format!("{folder}/layers/{name}_{number}"),
        };
        if !network.layers[child].children.is_empty() {
            read_vocabularies(source, network, child, &folder)?;
        } else if let Some(text) = member(source, &format!("{folder}/vocabulary.txt"))? {
            let tokens = String::from_utf8_lossy(&text).lines().map(|line| line.trim().parse()).try_collect();
            network.layers[child].vocabulary =
                Some(tokens.map_err(|_| Error::model(format!("the vocabulary in {folder} is damaged")))?);
        }
    }
    Ok(())
}

fn member(source: &ModelSource, name: &str) -> Result<Option<Bytes>> {
    if let Some(folder) = source.path.as_ref().filter(|path| path.is_dir()) {
        return Some(folder.join(name)).filter(|path| path.is_file()).map(|path| read_file(&path)).transpose();
    }
    Archive::open(source)?
        .member(name)
        .map_err(|error| error.or_help("unzip the model into a folder, and convert that"))
}

/// A group with variables somewhere inside it.
#[derive(Default)]
struct Folder {
    variables: BTreeMap<usize, Dataset>,
    /// By plain name, and then by number.
    inner: HashMap<String, BTreeMap<usize, Folder>>,
}

impl Folder {
    fn insert(&mut self, path: &str, dataset: Dataset) {
        const MAX_DEPTH: usize = 256;
        let Some((path, Ok(index))) = path.rsplit_once("/vars/").map(|(path, index)| (path, index.parse())) else {
            return;
        };
        let folder = path.split('/').skip(1).take(MAX_DEPTH).fold(self, |folder, name| {
            let numbered = name.rsplit_once('_').and_then(|(name, number)| Some((name, number.parse().ok()?)));
            let (name, number) = numbered.unwrap_or((name, 0));
            // Keras 2.12 and 2.13 reached the layers through this attribute.
            let name = if name == "_layer_checkpoint_dependencies" { "layers" } else { name };
            folder.inner.entry(plain(name)).or_default().entry(number).or_default()
        });
        folder.variables.insert(index, dataset);
    }

    fn all(&self, name: &str) -> impl Iterator<Item = &Folder> {
        self.inner.get(&plain(name)).into_iter().flat_map(BTreeMap::values)
    }
}

/// Makes `Conv2DTranspose` and `conv2d_transpose` the same.
fn plain(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

/// Gives the layers their weights. Those that it finds none for report that when they need them.
///
/// A layer that several nested models share is in the config of each, but stored only with the first.
struct Assignment<'a> {
    network: &'a mut Network,
    /// For each layer, whether it has variables, and whether an earlier namesake could hold them all.
    has_variables: Vec<bool>,
    may_be_shared: Vec<bool>,
    shared: Vec<LayerId>,
}

impl<'a> Assignment<'a> {
    fn new(network: &'a mut Network) -> Self {
        let layers = &network.layers;
        let mut may_be_shared = vec![true; layers.len()];
        for (id, _) in layers.iter().enumerate().unique_by(|(_, layer)| (&layer.name, &layer.class)) {
            may_be_shared[id] = false;
        }
        let mut has_variables = vec![false; layers.len()];
        for (id, layer) in layers.iter().enumerate().rev() {
            let has_own = layer.variables() != [0, 0];
            has_variables[id] = has_own || layer.child_ids().any(|child| has_variables[child]);
            may_be_shared[id] = (may_be_shared[id] || !has_own) && layer.child_ids().all(|child| may_be_shared[child]);
        }
        Self { network, has_variables, may_be_shared, shared: Vec::new() }
    }

    fn finish(mut self, root: &Folder) {
        self.assign(0, root);
        let layers = &mut self.network.layers;
        let identity = |layer: &Layer| (layer.name.clone(), layer.class.clone());
        let stored = layers.iter().filter(|layer| !layer.weights.is_empty());
        let stored = stored.map(|layer| (identity(layer), layer.weights.clone())).into_group_map();
        while let Some(id) = self.shared.pop() {
            if let Some([only]) = stored.get(&identity(&layers[id])).map(Vec::as_slice) {
                layers[id].weights = only.clone();
            }
            self.shared.extend(layers[id].child_ids());
        }
    }

    fn assign(&mut self, id: LayerId, folder: &Folder) {
        let layer = &mut self.network.layers[id];
        let holders =
            HOLDERS.iter().filter(|holder| layer.child(holder).is_none()).flat_map(|holder| folder.all(holder));
        layer.weights = holders.chain([folder]).flat_map(|folder| folder.variables.values()).cloned().collect();

        let (layers, children) = (&self.network.layers, &self.network.layers[id].children);
        let places = children.iter().filter(|&&(_, child)| self.has_variables[child]).map(|&(attribute, child)| {
            ((attribute, (attribute == "layers").then(|| layers[child].class.clone())), child)
        });
        for ((attribute, class), mut children) in places.into_group_map() {
            let folders = match class {
                Some(class) => folder.all(attribute).flat_map(|layers| layers.all(&class)).collect_vec(),
                None => folder.all(attribute).collect_vec(),
            };
            let mut shared = Vec::new();
            if folders.len() < children.len() {
                (shared, children) = children.into_iter().partition(|&child| self.may_be_shared[child]);
            }
            if folders.len() == children.len() {
                self.shared.extend(shared);
                children.into_iter().zip(folders).for_each(|(child, folder)| self.assign(child, folder));
            }
        }
    }
}
