//! The command line: a thin caller of [`Job`].

mod args;
mod interrupt;
mod terminal;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use args::{Arguments, Command, Common, Products, Voice};
use interrupt::{INTERRUPTED, write_all};
use quantize_graph::{ErrorKind, Result, printable};
use serde_json::json;
use terminal::Terminal;

use crate::files::check_destinations;
use crate::language::{check_bundle, is_language_model};
use crate::pipeline::ModelFiles;
use crate::report::table;
use crate::{Job, Kernels, Model, Scheme, Shard, Statistics, Warning};

/// Does what the `quantize` command does, and returns its exit status: 0 done, 1 failed, 2 wrong usage.
///
/// The first of `arguments` is the program's name. This is for a program's `main`: it prints, and takes
/// over Ctrl-C when it writes files.
pub fn command_line(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    match args::parse(arguments.into_iter().map(Into::into)).map(dispatch) {
        Ok(Ok(())) => 0,
        Ok(Err(crate::Error(error))) => {
            terminal::complain("error", &error);
            if error.kind == ErrorKind::Cancelled { INTERRUPTED } else { 1 }
        }
        Err(usage) if usage.use_stderr() => {
            terminal::complain_of_usage(&usage);
            2
        }
        Err(help) => {
            let _ = help.print();
            0
        }
    }
}

type Outcome = Result<(), crate::Error>;

fn dispatch(Arguments { command, model, products, common }: Arguments) -> Outcome {
    match command {
        None => convert(&model.unwrap_or_default(), products, &common),
        Some(Command::Inspect { model, common }) => inspect(&model, &common),
        Some(Command::Run { model, out, kernels, common }) => run(&model, &out, kernels, &common),
        Some(Command::Compare { source, converted, report, common }) => {
            compare(&source, &converted, report.as_deref(), &common)
        }
        Some(Command::Calibrate { model, out, shard, common }) => {
            calibrate(&model, &out, shard.unwrap_or(Shard::WHOLE), &common)
        }
        Some(Command::Merge { parts, out, voice }) => merge(&parts, &out, voice),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut args::grammar(), "quantize", &mut script);
            terminal::print(&script).map_err(crate::Error)
        }
    }
}

fn open(model: &Path, common: &Common) -> Result<Job, crate::Error> {
    Ok(Job::new(Model::open(model)?).options(common.options.clone()).data(common.data()))
}

/// Refuses bad destinations before the work, not after it.
fn begin(voice: Voice, destinations: &[&Path], inputs: &[PathBuf]) -> Result<Arc<Terminal>, crate::Error> {
    check_destinations(destinations.iter().copied(), inputs).map_err(crate::Error)?;
    Ok(Arc::new(Terminal::new(voice, destinations)))
}

fn convert(model: &Path, Products { out, report, save_recipe }: Products, common: &Common) -> Outcome {
    let job = open(model, common)?;
    let scheme = job.options.resolved().map_err(crate::Error)?.scheme;
    let out = out.unwrap_or_else(|| default_name(model, scheme, is_language_model(&job.model)));
    let model_files = ModelFiles::at(&out).map_err(crate::Error)?;
    if let ModelFiles::Bundle(_) = model_files {
        check_bundle(&job).map_err(crate::Error)?;
    }
    let mut destinations = model_files.paths();
    destinations.extend(report.as_deref().into_iter().chain(save_recipe.as_deref()));
    let terminal = begin(common.voice, &destinations, &job.inputs())?;

    let job = job.progress(terminal.clone()).measure_layers(report.is_some() || common.voice.json);
    let mut conversion = match job.convert_or_refuse()? {
        Ok(conversion) => conversion,
        Err(mut refusal) => {
            refusal.report.converted.path = Some(format!("{} (not written)", out.display()));
            if let Some(path) = &report {
                write_all(&[(path, refusal.report.to_html().as_bytes())], || Ok(())).map_err(crate::Error)?;
            }
            return Err(refusal.error);
        }
    };
    conversion.report.converted.path = Some(out.display().to_string());
    if let (ModelFiles::Bundle(_), Some(opening)) = (&model_files, conversion.bundle_opening()) {
        conversion.report.converted.bytes += opening.len() as u64;
    }
    let mut contents = model_files.contents(&conversion).map_err(crate::Error)?;
    contents.extend(report.iter().map(|_| conversion.report.to_html().into_bytes().into()));
    contents.extend(save_recipe.iter().map(|_| conversion.recipe().as_bytes().into()));
    let files: Vec<(&Path, &[u8])> = destinations.into_iter().zip(contents.iter().map(AsRef::as_ref)).collect();
    let report = &conversion.report;
    write_all(&files, || terminal.conclude(report, report, &report.warnings)).map_err(crate::Error)
}

/// `STEM_SCHEME.tflite` or `STEM_SCHEME.litertlm`, in the current folder.
fn default_name(model: &Path, scheme: Option<Scheme>, is_language_model: bool) -> PathBuf {
    let whole = if model.ends_with("saved_model.pb") { model.with_file_name(".") } else { model.to_owned() };
    let folder = whole.canonicalize().ok().filter(|path| path.is_dir());
    let stem = folder.as_deref().map_or(model.file_stem(), Path::file_name);
    let mut name = stem.unwrap_or("model".as_ref()).to_owned();
    let (usual, extension) = if is_language_model { (Scheme::Dynamic, "litertlm") } else { (Scheme::Int8, "tflite") };
    name.push(format!("_{}.{extension}", scheme.unwrap_or(usual)));
    name.into()
}

fn inspect(model: &Path, common: &Common) -> Outcome {
    let terminal = Arc::new(Terminal::new(common.voice, &[]));
    let inspection = open(model, common)?.progress(terminal.clone()).inspect()?;
    terminal.conclude(&inspection, &inspection, &inspection.warnings).map_err(crate::Error)
}

fn run(model: &Path, out: &Path, kernels: Kernels, common: &Common) -> Outcome {
    let job = open(model, common)?;
    let terminal = begin(common.voice, &[out], &job.inputs())?;
    let outputs = job.progress(terminal.clone()).run(kernels)?;

    let arrays = outputs.arrays.iter();
    let rows = arrays
        .clone()
        .map(|(name, array)| vec![name.clone(), array.dtype().to_owned(), format!("{:?}", array.shape())]);
    let summary = format!("{}\n{}", wrote(out), table(rows).trim_end());
    let listed: Vec<_> =
        arrays.map(|(name, array)| json!({"name": name, "dtype": array.dtype(), "shape": array.shape()})).collect();
    let facts = json!({"path": out.display().to_string(), "outputs": listed, "warnings": outputs.warnings});
    let npz = outputs.to_npz().map_err(crate::Error)?;
    write_all(&[(out, &npz[..])], || terminal.conclude(&summary, &facts, &outputs.warnings)).map_err(crate::Error)
}

fn compare(source: &Path, converted: &Path, page: Option<&Path>, common: &Common) -> Outcome {
    let (job, other) = (open(source, common)?, Model::open(converted)?);
    let terminal = begin(common.voice, page.as_slice(), &[job.inputs(), other.files()].concat())?;
    let report = job.progress(terminal.clone()).compare(&other)?;
    let html = page.map(|_| report.to_html());
    let file = page.zip(html.as_ref().map(String::as_bytes));
    write_all(file.as_slice(), || terminal.conclude(&report, &report, &report.warnings)).map_err(crate::Error)?;
    report.check_limits()
}

fn calibrate(model: &Path, out: &Path, shard: Shard, common: &Common) -> Outcome {
    let job = open(model, common)?;
    let terminal = begin(common.voice, &[out], &job.inputs())?;
    let statistics = job.progress(terminal.clone()).calibrate(shard)?;
    save_statistics(&statistics, out, statistics.warnings(), &terminal)
}

fn merge(parts: &[PathBuf], out: &Path, voice: Voice) -> Outcome {
    let terminal = begin(voice, &[out], parts)?;
    let mut merged = Statistics::open(&parts[0])?;
    for path in &parts[1..] {
        merged.merge(&Statistics::open(path)?).map_err(|error| crate::Error(error.0.context(path.display())))?;
    }
    save_statistics(&merged, out, &Warning::all(merged.gaps().map(Into::into)), &terminal)
}

fn save_statistics(statistics: &Statistics, out: &Path, warnings: &[Warning], terminal: &Terminal) -> Outcome {
    let summary = format!("{}: {statistics:?}", wrote(out));
    let facts = json!({"path": out.display().to_string(), "samples": statistics.samples(), "warnings": warnings});
    write_all(&[(out, statistics)], || terminal.conclude(&summary, &facts, warnings)).map_err(crate::Error)
}

fn wrote(path: &Path) -> String {
    format!("Wrote {}", printable(&path.to_string_lossy()))
}
