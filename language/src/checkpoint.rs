//! The safetensors of a folder: mapped, and checked against the decoder that they are for.

use std::collections::BTreeMap;

use bytes::Bytes;
use half::{bf16, f16};
use itertools::Itertools;
use quantize_graph::{Error, Result, Tensor, TensorType, storage};
use safetensors::{Dtype, SafeTensors};

use crate::config::Decoder;
use crate::folder::Folder;
use crate::stages::{EMBEDDINGS, HEAD};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(crate) struct Checkpoint {
    tensors: BTreeMap<String, Stored>,
    is_tied: bool,
    pub bytes: usize,
}

/// A tensor in its file.
#[derive(Clone, PartialEq)]
pub(crate) struct Stored {
    pub shape: Vec<usize>,
    dtype: Dtype,
    data: Bytes,
}

impl Checkpoint {
    pub fn open(folder: &Folder, decoder: &Decoder) -> Result<Self> {
        let mut checkpoint = Self { tensors: BTreeMap::new(), is_tied: decoder.is_tied, bytes: 0 };
        for shard in shards(folder)? {
            checkpoint.add_shard(folder, &shard)?;
        }
        // Older releases saved the frequencies, which follow from the config.
        checkpoint.tensors.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        checkpoint.check(decoder).map_err(|error| error.context(folder.0.display()))?;
        Ok(checkpoint)
    }

    fn add_shard(&mut self, folder: &Folder, shard: &str) -> Result<()> {
        const LENGTH_BYTES: usize = 8;
        let file = folder.bytes(shard)?;
        let (header, listed) = SafeTensors::read_metadata(&file).map_err(|error| folder.damaged(shard, error))?;
        let data = file.slice(LENGTH_BYTES + header..);
        for (name, info) in listed.tensors().into_iter().sorted_by(|a, b| a.0.cmp(&b.0)) {
            let (start, end) = info.data_offsets;
            let stored = Stored { shape: info.shape.clone(), dtype: info.dtype, data: data.slice(start..end) };
            if self.tensors.insert(name.clone(), stored).is_some() {
                return Err(folder.damaged(shard, format!("another shard has {name} too")));
            }
        }
        self.bytes += file.len();
        Ok(())
    }

    fn check(&mut self, decoder: &Decoder) -> Result<()> {
        const SAME_MODEL: &str = "check that config.json and the weights are of the same model";
        let mut wanted = BTreeMap::from_iter(decoder.tensors());
        if self.is_tied {
            let [table, head] = [EMBEDDINGS, HEAD].map(|layer| format!("{layer}.weight"));
            wanted.remove(&head);
            // A file may have either of the two, or both.
            if let Some(head) = self.tensors.remove(&head) {
                if *self.tensors.entry(table).or_insert_with(|| head.clone()) != head {
                    return Err(Error::model("config.json ties the embeddings to the head, but their weights differ")
                        .help("set tie_word_embeddings to false, or delete lm_head.weight"));
                }
                head.release();
            }
        }
        for (name, shape) in &wanted {
            let stored = self.tensors.get(name);
            let stored = stored.ok_or_else(|| Error::model(format!("the weights lack {name}")).help(SAME_MODEL))?;
            if !matches!(stored.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32) {
                return Err(Error::unsupported(format!("{name} is of type {}", stored.dtype))
                    .help("give weights of bfloat16, float16 or float32"));
            }
            if stored.shape != *shape {
                let message = format!("{name} has the shape {:?}, where config.json gives {shape:?}", stored.shape);
                return Err(Error::model(message).help(SAME_MODEL));
            }
        }
        match self.tensors.keys().find(|name| !wanted.contains_key(*name)) {
            Some(name) => Err(Error::model(format!("config.json has no place for the tensor {name}")).help(SAME_MODEL)),
            None => Ok(()),
        }
    }

    /// The weights of one of the decoder's layers, or the gains of a norm.
    pub fn weights(&self, layer: &str) -> &Stored {
        let layer = if layer == HEAD && self.is_tied { EMBEDDINGS } else { layer };
        &self.tensors[&format!("{layer}.weight")]
    }

    pub fn bias(&self, layer: &str) -> Option<&Stored> {
        self.tensors.get(&format!("{layer}.bias"))
    }

    pub fn parameters(&self) -> usize {
        self.tensors.values().map(|tensor| tensor.shape.iter().product::<usize>()).sum()
    }
}

fn shards(folder: &Folder) -> Result<Vec<String>> {
    if folder.has(WHOLE) {
        return Ok(vec![WHOLE.to_owned()]);
    }
    if !folder.has(INDEX) {
        let help = match folder.has("pytorch_model.bin") || folder.has("pytorch_model.bin.index.json") {
            true => "its weights are pickled; load them with transformers, and call save_pretrained",
            false => "download it with the model's other files",
        };
        return Err(Error::model(format!("{} has neither {WHOLE} nor {INDEX}", folder.0.display())).help(help));
    }
    let index = folder.json(INDEX)?;
    let files = index.get("weight_map").and_then(|map| map.as_object()).into_iter().flat_map(|map| map.values());
    let shards = files.filter_map(|file| file.as_str()).unique().sorted().map(str::to_owned).collect_vec();
    if let Some(path) = shards.iter().find(|shard| shard.contains(['/', '\\'])) {
        return Err(folder.damaged(INDEX, format!("it names {path}, which is outside the folder")));
    }
    match shards.iter().filter(|shard| !folder.has(shard)).collect_vec()[..] {
        [] => Ok(shards),
        ref missing => {
            let message = format!("{} lacks a shard: {}", folder.0.display(), missing.iter().join(", "));
            Err(Error::model(message).help("download the rest of the model"))
        }
    }
}

impl Stored {
    pub fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Fills `values` with whole rows, from the row `first` on.
    pub fn read_rows(&self, first: usize, values: &mut [f32]) {
        let data = &self.data[first * self.width() * self.dtype.bitsize() / 8..];
        match self.dtype {
            Dtype::BF16 => widen(data, values, |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)),
            Dtype::F16 => widen(data, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
            _ => widen(data, values, f32::from_le_bytes),
        }
    }

    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read_rows(0, &mut values);
        self.release();
        values
    }

    /// In float32. A large one may lie in a temporary file.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let ty = TensorType::f32(self.shape.clone());
        match self.dtype {
            Dtype::BF16 => Tensor::converted(ty, &self.data, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F16 => Tensor::converted(ty, &self.data, |bytes| f16::from_le_bytes(bytes).to_f32()),
            _ => Tensor::from_bytes(ty, self.data.clone()),
        }
    }

    /// Gives back the memory that reading it took.
    pub fn release(&self) {
        storage::release(&self.data);
    }
}

fn widen<const N: usize>(data: &[u8], values: &mut [f32], value_of: impl Fn([u8; N]) -> f32) {
    values.iter_mut().zip(data.as_chunks().0).for_each(|(value, bytes)| *value = value_of(*bytes));
}
