//! The command line: a thin caller of [`Job`].

mod args;
mod interrupt;
mod terminal;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use args::{Arguments, Command, Common, Products, Voice};
use interrupt::write_all;
use quantize_graph::{Error, ErrorKind, Result};
use serde_json::json;
use terminal::Terminal;

use crate::files::check_destination;
use crate::pipeline::header_of;
use crate::report::table;
use crate::{Job, Kernels, Model, Scheme, Shard, Statistics, Warning};

/// Does what the `quantize` command does, and returns its exit status: 0 done, 1 failed, 2 wrong usage.
///
/// The first of `arguments` is the program's name. This is for a program's `main`: it prints, and takes
/// over Ctrl-C when it writes files.
pub fn command_line(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    const INTERRUPTED: u8 = 130;
    match args::parse(arguments.into_iter().map(Into::into)).map(dispatch) {
        Ok(Ok(())) => 0,
        Ok(Err(crate::Error(error))) => {
            terminal::complain("error", &error);
            if error.kind == ErrorKind::Cancelled { INTERRUPTED } else { 1 }
        }
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { 2 } else { 0 }
        }
    }
}

type Outcome = Result<(), crate::Error>;

fn dispatch(Arguments { command, model, products, common }: Arguments) -> Outcome {
    match command {
        None => convert(&model.unwrap_or_default(), products, &common),
        Some(Command::Inspect { model, common }) => inspect(&model, &common),
        Some(Command::Run { model, out, kernels, common }) => run(&model, &out, kernels, &common),
        Some(Command::Compare { source, converted, report, common }) => compare(&source, converted, report, &common),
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

fn start(model: &Path, common: &Common) -> Result<(Job, Arc<Terminal>), crate::Error> {
    let terminal = Arc::new(Terminal::new(common.voice));
    let job = Job::new(Model::open(model)?).options(common.options.clone()).data(common.data());
    Ok((job.progress(terminal.clone()), terminal))
}

/// Refuses bad destinations before the work, not after it.
fn check_destinations(paths: &[&PathBuf], inputs: &[PathBuf]) -> Outcome {
    let check = |(index, path): (usize, &&PathBuf)| {
        if paths[..index].iter().any(|other| std::path::absolute(other).ok() == std::path::absolute(path).ok()) {
            return Err(Error::options(format!("{} would be written twice", path.display()))
                .help("give each file its own name"));
        }
        check_destination(path, inputs)
    };
    paths.iter().enumerate().try_for_each(check).map_err(crate::Error)
}

fn convert(model: &Path, Products { out, report, save_recipe }: Products, common: &Common) -> Outcome {
    let (job, terminal) = start(model, common)?;
    let scheme = job.options.resolved().map_err(crate::Error)?.scheme();
    let out = out.unwrap_or_else(|| default_name(model, scheme));
    let header = header_of(&out);
    let destinations: Vec<_> = [&out].into_iter().chain(&header).chain(&report).chain(&save_recipe).collect();
    check_destinations(&destinations, &job.inputs())?;

    let mut conversion = match job.measure_layers(report.is_some() || common.voice.json).convert_or_refuse()? {
        Ok(conversion) => conversion,
        Err(mut refusal) => {
            refusal.report.converted.path = Some(format!("{} (not written)", out.display()));
            if let Some(path) = report {
                write_all(&[(&path, refusal.report.to_html().as_bytes())]).map_err(crate::Error)?;
            }
            return Err(refusal.error);
        }
    };
    conversion.report.converted.path = Some(out.display().to_string());
    let page = report.map(|path| (path, conversion.report.to_html()));
    let model_files = conversion.files(&out).map_err(crate::Error)?;
    let mut files: Vec<_> = model_files.iter().map(|(path, bytes)| (path.as_path(), &**bytes)).collect();
    files.extend(save_recipe.as_deref().map(|path| (path, conversion.recipe().as_bytes())));
    files.extend(page.iter().map(|(path, html)| (path.as_path(), html.as_bytes())));
    let report = &conversion.report;
    write_all(&files).and_then(|()| terminal.conclude(report, report, &report.warnings)).map_err(crate::Error)
}

/// `STEM_SCHEME.tflite`, in the current folder.
fn default_name(model: &Path, scheme: Scheme) -> PathBuf {
    let whole = if model.ends_with("saved_model.pb") { model.with_file_name(".") } else { model.to_owned() };
    let folder = whole.canonicalize().ok().filter(|path| path.is_dir());
    let stem = folder.as_deref().map_or(model.file_stem(), Path::file_name);
    let mut name = stem.unwrap_or("model".as_ref()).to_owned();
    name.push(format!("_{scheme}.tflite"));
    name.into()
}

fn inspect(model: &Path, common: &Common) -> Outcome {
    let (job, terminal) = start(model, common)?;
    let inspection = job.inspect()?;
    terminal.conclude(&inspection, &inspection, &inspection.warnings).map_err(crate::Error)
}

fn run(model: &Path, out: &PathBuf, kernels: Kernels, common: &Common) -> Outcome {
    let (job, terminal) = start(model, common)?;
    check_destinations(&[out], &job.inputs())?;
    let outputs = job.run(kernels)?;
    outputs.to_npz().and_then(|npz| write_all(&[(out, &npz)])).map_err(crate::Error)?;

    let arrays = outputs.arrays.iter();
    let rows = arrays
        .clone()
        .map(|(name, array)| vec![name.clone(), array.dtype().to_owned(), format!("{:?}", array.shape())]);
    let summary = format!("Wrote {}\n{}", out.display(), table(rows).trim_end());
    let listed: Vec<_> =
        arrays.map(|(name, array)| json!({"name": name, "dtype": array.dtype(), "shape": array.shape()})).collect();
    let facts = json!({"path": out.display().to_string(), "outputs": listed, "warnings": outputs.warnings});
    terminal.conclude(&summary, &facts, &outputs.warnings).map_err(crate::Error)
}

fn compare(source: &Path, converted: PathBuf, page: Option<PathBuf>, common: &Common) -> Outcome {
    let (job, terminal) = start(source, common)?;
    let other = Model::open(&converted)?;
    check_destinations(&Vec::from_iter(&page), &[job.inputs(), other.files()].concat())?;
    let report = job.compare(&other)?;
    let written = page.map_or(Ok(()), |path| write_all(&[(&path, report.to_html().as_bytes())]));
    written.and_then(|()| terminal.conclude(&report, &report, &report.warnings)).map_err(crate::Error)
}

fn calibrate(model: &Path, out: &PathBuf, shard: Shard, common: &Common) -> Outcome {
    let (job, terminal) = start(model, common)?;
    check_destinations(&[out], &job.inputs())?;
    let statistics = job.calibrate(shard)?;
    save_statistics(&statistics, out, statistics.warnings(), &terminal)
}

fn merge(parts: &[PathBuf], out: &PathBuf, voice: Voice) -> Outcome {
    check_destinations(&[out], parts)?;
    let mut merged = Statistics::open(&parts[0])?;
    for path in &parts[1..] {
        merged.merge(&Statistics::open(path)?).map_err(|error| crate::Error(error.0.context(path.display())))?;
    }
    save_statistics(&merged, out, &Warning::all(merged.gaps().map(Into::into)), &Terminal::new(voice))
}

fn save_statistics(statistics: &Statistics, out: &Path, warnings: &[Warning], terminal: &Terminal) -> Outcome {
    write_all(&[(out, &statistics.to_bytes())]).map_err(crate::Error)?;
    let facts = json!({"path": out.display().to_string(), "samples": statistics.samples(), "warnings": warnings});
    terminal.conclude(&format!("Wrote {}: {statistics:?}", out.display()), &facts, warnings).map_err(crate::Error)
}
