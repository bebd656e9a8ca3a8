//! Options as a versioned JSON file.

use std::io::Read;
use std::path::Path;

use quantize_graph::{Error, Result};
use serde_json::{Map, Value, json};
use serde_path_to_error::Segment;

use super::Options;
use crate::error::{cannot_read, suggesting};
use crate::files::open_text;

const VERSION: u64 = 1;
const MAX_BYTES: u64 = 64 << 20;
/// Options that belong to one run on one machine, not to the model that it makes.
const NOT_IN_RECIPES: [&str; 5] = ["recipe", "labels", "stats", "validation", "threads"];

type Object = Map<String, Value>;

pub(super) fn read(path: &Path) -> Result<Options> {
    let mut text = Vec::new();
    open_text(path)?.take(MAX_BYTES + 1).read_to_end(&mut text).map_err(|error| cannot_read(path, error))?;
    if text.len() as u64 > MAX_BYTES {
        let size = path.metadata().map_or(0, |file| file.len()).max(text.len() as u64);
        let message =
            format!("{} has {size} bytes, and the limit for a recipe is {} MiB", path.display(), MAX_BYTES >> 20);
        return Err(
            Error::options(message).help("check that it is the recipe, and select layers by patterns such as head/*")
        );
    }
    let text = String::from_utf8(text)
        .map_err(|_| Error::options("it is not UTF-8 text").help("save the recipe as JSON, in UTF-8"));
    text.and_then(|text| parse(&text)).map_err(|error| error.context(path.display()))
}

fn parse(text: &str) -> Result<Options> {
    let mut object = parse_object(text)?;
    match object.shift_remove("version") {
        Some(version) if version.as_f64() == Some(VERSION as f64) => {}
        Some(version) => {
            return Err(Error::options(format!("its version is {version}, but this quantize reads version {VERSION}"))
                .help(format!(r#"upgrade quantize, or write "version": {VERSION}"#)));
        }
        None => return Err(Error::options("it has no version").help(format!(r#"add "version": {VERSION}"#))),
    }
    match NOT_IN_RECIPES.iter().find(|&&key| object.contains_key(key)) {
        Some(key) => Err(Error::options(format!("{key} does not belong in a recipe")).help(format!("use --{key}"))),
        None => from_object(object),
    }
}

pub(super) fn parse_object(text: &str) -> Result<Object> {
    serde_json::from_str(text).map_err(|error| {
        Error::options(format!("it is not a JSON object: {error}"))
            .help(r"JSON has straight double quotes, \\ for a backslash, and no comments or trailing commas")
    })
}

pub(super) fn from_object(mut object: Object) -> Result<Options> {
    // Some writers of JSON have no integers.
    for value in object.values_mut().filter(|value| value.is_f64()) {
        if let Some(whole) = value.as_f64().filter(|&number| number == f64::from(number as u32)) {
            *value = json!(whole as u32);
        }
    }
    serde_path_to_error::deserialize(Value::Object(object)).map_err(|failure| {
        let error = explain(failure.inner());
        match failure.path().iter().collect::<Vec<_>>()[..] {
            [Segment::Map { key }, Segment::Seq { index }, ..] if key == "rules" => {
                error.context(format!("rule {}", index + 1))
            }
            [Segment::Map { key }, ..] if !error.message.starts_with("unknown key") => error.context(key),
            _ => error,
        }
    })
}

/// Serde lists every name that it would have taken, in backticks. This keeps the nearest.
fn explain(error: &serde_json::Error) -> Error {
    let text = error.to_string();
    let mut names = text.split('`').skip(1).step_by(2);
    let what =
        [("unknown field", "key"), ("unknown variant", "value")].into_iter().find(|kind| text.starts_with(kind.0));
    match (what, names.next()) {
        (Some((_, what)), Some(name)) => suggesting(Error::options(format!("unknown {what} {name}")), name, names),
        _ => Error::options(&text).help("see `quantize --help` for the values of each option"),
    }
}

/// The options that are set.
pub(super) fn to_object(options: &Options) -> Object {
    // By way of text, where an f32 keeps its shortest spelling.
    let text = serde_json::to_string(options).expect("options without paths are plain data");
    let mut object: Object = serde_json::from_str(&text).expect("options are an object");
    object.retain(|_, value| ![json!(null), json!(false), json!([])].contains(value));
    object
}

/// `options` without those that belong to one run.
pub(super) fn portable(options: &Options) -> Options {
    let validation = Vec::new();
    Options {
        recipe: None,
        labels: None,
        stats: None,
        validation,
        threads: None,
        debug_info: None,
        class_names: None,
        ..options.clone()
    }
}

pub(super) fn overlay(recipe: Options, given: &Options) -> Result<Options> {
    let mut object = to_object(&portable(&recipe));
    object.extend(to_object(&portable(given)));
    let Options { recipe: path, labels, stats, validation, threads, debug_info, class_names, rules, .. } =
        given.clone();
    let class_names = class_names.or(recipe.class_names);
    let (debug_info, rules) = (debug_info.or(recipe.debug_info), [recipe.rules, rules].concat());
    Ok(Options {
        recipe: path,
        labels,
        stats,
        validation,
        threads,
        debug_info,
        class_names,
        rules,
        ..from_object(object)?
    })
}

impl Options {
    /// The text of a recipe that holds these options.
    pub(crate) fn to_recipe(&self) -> String {
        let mut object = Object::from_iter([("version".to_owned(), json!(VERSION))]);
        for (key, path) in [("debug_info", &self.debug_info), ("class_names", &self.class_names)] {
            object.extend(path.iter().map(|path| (key.to_owned(), json!(path.to_string_lossy()))));
        }
        object.extend(to_object(&portable(self)));
        format!("{:#}\n", Value::Object(object))
    }
}
