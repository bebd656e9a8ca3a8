//! The flatbuffer's tables, with every index checked.

use std::borrow::Cow;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use bytes::Bytes;
use itertools::Itertools;
use planus::{ReadAsRoot, Vector, VectorRead};
use quantize_graph::{Error, Result};
use quantize_schemas::{builtin, tflite};

/// Tables can share their lists and names, so a small file could stand for any amount of them.
/// Reading stops at this many times the file's size.
pub(in crate::tflite) const MAX_EXPANSION: usize = 64;

/// Each is read with all of the file's source locations.
const MAX_SUBGRAPHS: usize = 4096;

/// One subgraph of a model.
pub(in crate::tflite) struct File<'f> {
    bytes: &'f Bytes,
    pub size: usize,
    pub tensors: Vec<StoredTensor<'f>>,
    pub operators: Vec<StoredOperator<'f>>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub signature: Signature,
    /// The keys of the model's other signatures.
    pub other_signatures: Vec<String>,
    pub metadata: Vec<(String, Bytes)>,
    pub debug_index: i32,
}

pub(in crate::tflite) struct StoredTensor<'f> {
    pub table: tflite::TensorRef<'f>,
    pub name: &'f str,
    /// Empty unless it is constant.
    pub data: Bytes,
}

pub(in crate::tflite) struct StoredOperator<'f> {
    pub table: tflite::OperatorRef<'f>,
    pub name: Cow<'f, str>,
    pub is_custom: bool,
    pub version: i32,
    pub custom_options: Bytes,
    /// `None` is an optional tensor that was left out.
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<Option<usize>>,
}

#[derive(Default)]
pub(in crate::tflite) struct Signature {
    pub key: Option<String>,
    pub subgraph: usize,
    /// Names, and the tensors that they stand for.
    pub inputs: Vec<(String, usize)>,
    pub outputs: Vec<(String, usize)>,
}

/// Any error of reading, so that `?` takes planus's too.
pub(in crate::tflite) struct Fault(pub Error);

pub(super) type Read<T> = std::result::Result<T, Fault>;

impl From<planus::Error> for Fault {
    fn from(error: planus::Error) -> Self {
        damaged(error.to_string().replacen("In", "in", 1))
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        fault.0
    }
}

pub(super) fn damaged(detail: impl Into<String>) -> Fault {
    Fault(Error::model("the .tflite file is damaged or cut short").detail(detail).help("copy or download it again"))
}

/// The items of a list that may be absent.
pub(super) fn items<'f, T: VectorRead<'f>>(
    list: planus::Result<Option<Vector<'f, T>>>,
) -> Read<impl Iterator<Item = T> + use<'f, T>> {
    Ok(list?.into_iter().flatten())
}

/// How many more bytes or items may be read.
pub(super) struct Budget(usize);

impl Budget {
    pub fn for_size(size: usize) -> Self {
        Self(size.saturating_mul(MAX_EXPANSION))
    }

    pub fn spend(&mut self, amount: usize) -> Read<()> {
        let exceeded = || damaged(format!("its tables stand for over {MAX_EXPANSION} times its size"));
        self.0 = self.0.checked_sub(amount).ok_or_else(exceeded)?;
        Ok(())
    }

    pub fn text<'f>(&mut self, text: planus::Result<Option<&'f str>>) -> Read<&'f str> {
        let text = text?.unwrap_or_default();
        self.spend(text.len()).map(|()| text)
    }
}

struct Reader<'f> {
    bytes: &'f Bytes,
    model: tflite::ModelRef<'f>,
    budget: Budget,
}

impl<'f> File<'f> {
    /// Reads the subgraph of the signature `key`, or the main one.
    pub fn read(bytes: &'f Bytes, key: Option<&str>) -> Read<Self> {
        let model = tflite::ModelRef::read_as_root(bytes)?;
        if model.version()? != 3 {
            return Err(damaged(format!("its format version is {}, not 3", model.version()?)));
        }
        let mut reader = Reader { bytes, model, budget: Budget::for_size(bytes.len()) };
        let mut signatures = reader.signatures()?;
        let signature = take_chosen(&mut signatures, key)?;
        let other_signatures = signatures.into_iter().filter_map(|other| other.key).collect();
        let main = signature.subgraph;
        let file = reader.subgraph(main)?;
        file.metadata.iter().try_for_each(|(_, data)| reader.budget.spend(data.len()))?;
        Ok(Self { signature, other_signatures, ..file })
    }

    /// Reads the subgraphs that `self` runs, at any depth, by their indices.
    pub fn inner_subgraphs(&self) -> Read<HashMap<usize, Self>> {
        let model = tflite::ModelRef::read_as_root(self.bytes)?;
        let mut reader = Reader { bytes: self.bytes, model, budget: Budget::for_size(self.size) };
        let (mut pending, mut inner) = (self.called()?, HashMap::new());
        while let Some(index) = pending.pop() {
            if inner.len() == MAX_SUBGRAPHS {
                return Err(Error::unsupported(format!("the model has more than {MAX_SUBGRAPHS} subgraphs")).into());
            }
            if let Entry::Vacant(entry) = inner.entry(index) {
                pending.extend(entry.insert(reader.subgraph(index)?).called()?);
            }
        }
        Ok(inner)
    }

    fn called(&self) -> Read<Vec<usize>> {
        self.operators.iter().map(StoredOperator::subgraphs).flatten_ok().collect()
    }

    pub fn entry(&self, name: &str) -> Option<&Bytes> {
        self.metadata.iter().find(|(known, _)| known == name).map(|(_, data)| data)
    }
}

impl StoredOperator<'_> {
    /// The indices of those that it runs: a loop's condition and body, or a branch's true and false side.
    pub fn subgraphs(&self) -> Read<Vec<usize>> {
        use tflite::BuiltinOptionsRef::{CallOnceOptions, IfOptions, WhileOptions};
        let runs_some = !self.is_custom && ["WHILE", "IF", "CALL_ONCE"].contains(&&*self.name);
        let indices = match runs_some.then(|| self.table.builtin_options()).transpose()?.flatten() {
            Some(WhileOptions(it)) => vec![it.cond_subgraph_index()?, it.body_subgraph_index()?],
            Some(IfOptions(it)) => vec![it.then_subgraph_index()?, it.else_subgraph_index()?],
            Some(CallOnceOptions(it)) => vec![it.init_subgraph_index()?],
            _ => Vec::new(),
        };
        Ok(indices.into_iter().map(|index| usize::try_from(index).unwrap_or(usize::MAX)).collect())
    }
}

impl<'f> Reader<'f> {
    fn subgraph(&mut self, index: usize) -> Read<File<'f>> {
        let (bytes, model, reader) = (self.bytes, self.model, self);
        let subgraph = item(model.subgraphs()?, index, "subgraph")?;
        let tensors: Vec<_> = items(subgraph.tensors())?.map(|table| reader.tensor(table?)).try_collect()?;
        let count = tensors.len();
        let operators = items(subgraph.operators())?.map(|table| reader.operator(table?, count)).try_collect()?;
        let inputs = items(subgraph.inputs())?.map(|index| tensor_index(index, count)).try_collect()?;
        let outputs = items(subgraph.outputs())?.map(|index| tensor_index(index, count)).try_collect()?;
        let entry = |entry: planus::Result<tflite::MetadataRef<'f>>| -> Read<_> {
            let data = reader.buffer(entry?.buffer()?)?;
            reader.budget.spend(size_of::<(String, Bytes)>())?;
            Ok((reader.budget.text(entry?.name())?.to_owned(), data))
        };
        let metadata = items(model.metadata())?.map(entry).try_collect()?;
        let debug_index = subgraph.debug_metadata_index()?;
        let (signature, other_signatures) = Default::default();
        Ok(File {
            bytes,
            size: bytes.len(),
            tensors,
            operators,
            inputs,
            outputs,
            signature,
            other_signatures,
            metadata,
            debug_index,
        })
    }

    fn signatures(&mut self) -> Read<Vec<Signature>> {
        let mut signatures = Vec::new();
        for table in items(self.model.signature_defs())? {
            let mut entries = |list| -> Read<Vec<_>> {
                let entry = |entry: planus::Result<tflite::TensorMapRef<'f>>| {
                    self.budget.spend(size_of::<(String, usize)>())?;
                    Ok((self.budget.text(entry?.name())?.to_owned(), entry?.tensor_index()? as usize))
                };
                items(list)?.map(entry).collect()
            };
            let (inputs, outputs) = (entries(table?.inputs())?, entries(table?.outputs())?);
            let key = Some(self.budget.text(table?.signature_key())?.to_owned()).filter(|key| !key.is_empty());
            signatures.push(Signature { key, subgraph: table?.subgraph_index()? as usize, inputs, outputs });
        }
        Ok(signatures)
    }

    fn tensor(&mut self, table: tflite::TensorRef<'f>) -> Read<StoredTensor<'f>> {
        let scales = table.quantization()?.map(|parameters| parameters.scale()).transpose()?.flatten();
        self.budget.spend(scales.map_or(0, Vector::len))?;
        Ok(StoredTensor { table, name: self.budget.text(table.name())?, data: self.buffer(table.buffer()?)? })
    }

    fn operator(&mut self, table: tflite::OperatorRef<'f>, tensor_count: usize) -> Read<StoredOperator<'f>> {
        let opcode = item(self.model.operator_codes()?, table.opcode_index()? as usize, "operator code")?;
        let code = opcode.builtin_code()?.max(opcode.deprecated_builtin_code()?.into());
        let (name, is_custom) = match builtin::name(code) {
            Some("CUSTOM") => (self.budget.text(opcode.custom_code())?.into(), true),
            Some(name) => (name.into(), false),
            None => (format!("builtin {code}").into(), false),
        };
        let mut indices = |list| -> Read<Vec<_>> {
            let index = |index| {
                self.budget.spend(size_of::<Option<usize>>())?;
                (index != -1).then(|| tensor_index(index, tensor_count)).transpose()
            };
            items(list)?.map(index).collect()
        };
        let (inputs, outputs) = (indices(table.inputs())?, indices(table.outputs())?);
        let custom_options = self.data(
            table.custom_options()?,
            table.large_custom_options_offset()?,
            table.large_custom_options_size()?,
        )?;
        Ok(StoredOperator { table, name, is_custom, version: opcode.version()?, custom_options, inputs, outputs })
    }

    fn buffer(&self, index: u32) -> Read<Bytes> {
        if index == 0 {
            return Ok(Bytes::new());
        }
        let buffer = item(self.model.buffers()?, index as usize, "buffer")?;
        self.data(buffer.data()?, buffer.offset()?, buffer.size()?)
    }

    /// Bytes that are in the flatbuffer, or else at an `offset` above 1 in the file.
    fn data(&self, inline: Option<&[u8]>, offset: u64, size: u64) -> Read<Bytes> {
        if offset <= 1 {
            return Ok(self.bytes.slice_ref(inline.unwrap_or_default()));
        }
        match offset.checked_add(size).filter(|&end| end <= self.bytes.len() as u64) {
            Some(end) => Ok(self.bytes.slice(offset as usize..end as usize)),
            None => Err(damaged(format!("{size} bytes at offset {offset} lie beyond its end"))),
        }
    }
}

fn take_chosen(signatures: &mut Vec<Signature>, key: Option<&str>) -> Result<Signature> {
    let keys = signatures.iter().filter_map(|signature| signature.key.as_deref()).join(", ");
    let is_wanted =
        |signature: &Signature| key.map_or(signature.subgraph == 0, |key| signature.key.as_deref() == Some(key));
    match (signatures.iter().position(is_wanted), key) {
        (Some(position), _) => Ok(signatures.remove(position)),
        (None, None) => Ok(Signature::default()),
        (None, Some(key)) => {
            let help = if keys.is_empty() { "leave out --signature".to_owned() } else { format!("choose from {keys}") };
            Err(Error::options(format!("the model has no signature {key}")).help(help))
        }
    }
}

fn item<'f, T>(list: Option<Vector<'f, planus::Result<T>>>, index: usize, what: &str) -> Read<T>
where
    planus::Result<T>: VectorRead<'f>,
{
    Ok(list.and_then(|list| list.get(index)).ok_or_else(|| damaged(format!("it has no {what} {index}")))??)
}

pub(super) fn tensor_index(index: i32, count: usize) -> Read<usize> {
    usize::try_from(index)
        .ok()
        .filter(|&index| index < count)
        .ok_or_else(|| damaged(format!("it has no tensor {index}")))
}
