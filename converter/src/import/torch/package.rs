//! The archive: one root folder, with the program as JSON and each storage as a raw file.

use bytes::Bytes;
use itertools::Itertools;
use quantize_graph::{Error, Result};
use serde::de::DeserializeOwned;

use super::schema::{MAJOR_VERSION, Program, Versioned};
use crate::import::ModelSource;
use crate::import::archive::Archive;

const MAX_JSON_BYTES: usize = 1 << 30;

pub(super) const EXPORT_AGAIN: &str =
    "export the model again with PyTorch 2.9 or later, and save it with torch.export.save";

/// The error for a file that has weights, or code that only PyTorch runs.
pub(in crate::import) fn needs_export(name: &str, what: &str) -> Error {
    Error::model(format!("{name} is {what}, which holds no graph that can be read without the model's own code"))
        .detail("model = MyModel()")
        .detail(r#"model.load_state_dict(torch.load("weights.pt"))"#)
        .detail(r#"torch.export.save(torch.export.export(model.eval(), (example,)), "model.pt2")"#)
        .help("make a .pt2 with those lines of Python, and convert that; or give the model itself to quantize.convert")
}

/// Whether a ZIP archive is an exported program. PyTorch's other archives are refused.
pub(in crate::import) fn is_own_archive(source: &ModelSource) -> Result<bool> {
    let archive = Archive::open(source)?;
    let has =
        |member: &str| archive.names().any(|name| name.split_once('/').map_or(name, |(_, inner)| inner) == member);
    if has("archive_format") {
        return Ok(true);
    }
    if has("serialized_exported_program.json") {
        return Err(pickled_weights(source));
    }
    if has("data.pkl") {
        let what = if has("constants.pkl") { "TorchScript" } else { "a PyTorch checkpoint" };
        return Err(needs_export(&source.name(), what));
    }
    Ok(false)
}

fn pickled_weights(source: &ModelSource) -> Error {
    Error::unsupported(format!("{} was saved by PyTorch 2.8 or earlier, which pickles the weights", source.name()))
        .help(EXPORT_AGAIN)
}

pub(super) struct Package<'s> {
    source: &'s ModelSource,
    archive: Archive<'s>,
    /// With its slash.
    root: String,
    /// The name of its one program.
    pub model: String,
}

impl<'s> Package<'s> {
    pub fn open(source: &'s ModelSource) -> Result<(Self, Program)> {
        let archive = Archive::open(source)?;
        let root =
            archive.names().filter_map(|name| name.strip_suffix("archive_format")).min().unwrap_or_default().to_owned();
        let models =
            archive.names().filter_map(|name| name.strip_prefix(&root)?.strip_prefix("models/")?.strip_suffix(".json"));
        let model = match &models.sorted().collect_vec()[..] {
            [only] => only.to_string(),
            [] => {
                return Err(Error::model(format!("{} holds no exported program, as after AOTInductor", source.name()))
                    .help(EXPORT_AGAIN));
            }
            several => {
                let message = format!("{} holds several programs: {}", source.name(), several.join(", "));
                return Err(Error::unsupported(message).help("save each on its own, with torch.export.save"));
            }
        };
        let mut package = Self { source, archive, root, model };
        if package.optional("byteorder")?.is_some_and(|order| order != "little") {
            return Err(
                Error::unsupported(format!("{} is big-endian", source.name())).help("export it on another machine")
            );
        }
        let path = format!("models/{}.json", package.model);
        let text = package.member(&path)?;
        let Versioned { schema_version: version, torch_version } = package.parse(&path, &text)?;
        if version.major != MAJOR_VERSION {
            let (name, major, minor) = (source.name(), version.major, version.minor);
            let message = format!(
                "{name} has the schema {major}.{minor} of PyTorch {torch_version}, and we read {MAJOR_VERSION}.x"
            );
            return Err(
                Error::unsupported(message).help("upgrade quantize, or export the model with PyTorch 2.9 to 2.16")
            );
        }
        package.parse(&path, &text).map(|program| (package, program))
    }

    pub fn member(&mut self, path: &str) -> Result<Bytes> {
        let missing = Error::model(format!("{} is damaged: it has no {path}", self.source.name())).help(EXPORT_AGAIN);
        self.optional(path)?.ok_or(missing)
    }

    /// A table of weights or constants, which the releases that pickle them lack.
    pub fn table<T: DeserializeOwned>(&mut self, path: &str) -> Result<T> {
        let text = self.optional(path)?.ok_or_else(|| pickled_weights(self.source))?;
        self.parse(path, &text)
    }

    fn optional(&mut self, path: &str) -> Result<Option<Bytes>> {
        let member = self.archive.member(&format!("{}{path}", self.root));
        member.map_err(|error| error.or_help("give the file as torch.export.save wrote it, without compression"))
    }

    fn parse<T: DeserializeOwned>(&self, path: &str, text: &[u8]) -> Result<T> {
        if text.len() > MAX_JSON_BYTES {
            let message = format!("{path} has {} bytes, and the limit is {MAX_JSON_BYTES}", text.len());
            return Err(Error::unsupported(message).help("export the model without unrolling its long loops"));
        }
        serde_json::from_slice(text).map_err(|error| {
            Error::model(format!("{path} in {} is damaged, or is not of a program for inference", self.source.name()))
                .detail(error.to_string())
                .help(EXPORT_AGAIN)
        })
    }
}
