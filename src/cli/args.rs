//! The grammar of the command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use itertools::Itertools;

use crate::options::{GENERAL, MODEL, SAMPLES};
use crate::{Data, Kernels, Options, Shard};

const EXAMPLES: &str = "\
Examples:
  quantize mobilenet.pb --data photos/ --mean 127.5 --std 127.5 -o net.tflite
  quantize model.onnx --data samples.npz --min-sqnr 20 --report report.html
  quantize keywords.keras --data features.npy --target micro -o model.cc";

/// Turns a trained PyTorch, TensorFlow, TFLite, Keras or ONNX model into a small, fast, accurate .tflite
#[derive(Parser)]
#[command(name = "quantize", bin_name = "quantize", version, before_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, arg_required_else_help = true)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// A SavedModel, a language model's Hugging Face folder, a frozen graph, or a .pt2, .tflite, .keras, .h5 or .onnx file
    #[arg(required = true)]
    pub model: Option<PathBuf>,
    #[command(flatten)]
    pub products: Products,
    #[command(flatten)]
    pub common: Common,
}

/// The files that a conversion writes.
#[derive(Args)]
pub(super) struct Products {
    /// The .tflite to write, a .cc for a C array and its header, a .h for both in one, or a .litertlm for a language
    /// model with its tokenizer (default: STEM_SCHEME.tflite, or STEM_SCHEME.litertlm)
    #[arg(short, long, value_name = "OUT")]
    pub out: Option<PathBuf>,
    /// Write a page that shows what the conversion cost in accuracy, and where
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Write what this run chose, as a recipe that gives the same model again
    #[arg(long, value_name = "FILE.json")]
    pub save_recipe: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show a model's inputs, outputs, ops, parameters, arithmetic count and peak activation bytes
    Inspect {
        /// A model of any format
        model: PathBuf,
        #[command(flatten)]
        common: Common,
    },
    /// Run a model on samples, and save its outputs
    Run {
        /// A model of any format
        model: PathBuf,
        /// The file to write, with one array for each output
        #[arg(short, long, value_name = "OUT.npz")]
        out: PathBuf,
        /// Whose integer arithmetic to reproduce
        #[arg(long, default_value = "reference")]
        kernels: Kernels,
        #[command(flatten)]
        common: Common,
    },
    /// Measure a converted model against its source, by output and by layer
    Compare {
        /// The float model, of any format
        source: PathBuf,
        /// What this or any other converter made of it
        converted: PathBuf,
        /// Also write the result as a page
        #[arg(long, value_name = "FILE.html")]
        report: Option<PathBuf>,
        #[command(flatten)]
        common: Common,
    },
    /// Run the float model on samples, and save statistics for --stats
    Calibrate {
        /// A float model of any format
        model: PathBuf,
        /// The file to write
        #[arg(short, long, value_name = "STATS")]
        out: PathBuf,
        /// Take only the Ith of N equal parts of the samples, counted from 0 or from 1
        #[arg(long, value_name = "I/N")]
        shard: Option<Shard>,
        #[command(flatten)]
        common: Common,
    },
    /// Join the statistics of several shards
    Merge {
        /// Files from `quantize calibrate` or `merge`
        #[arg(required = true, value_name = "STATS")]
        parts: Vec<PathBuf>,
        /// The file to write
        #[arg(short, long, value_name = "STATS")]
        out: PathBuf,
        #[command(flatten)]
        voice: Voice,
    },
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell to write it for
        shell: Shell,
    },
}

#[derive(Args)]
pub(super) struct Common {
    /// Samples: .npz keyed by input name, .npy, .csv, or a folder of arrays, images or .wav files. KEY singles out a signature; repeatable
    #[arg(long, value_name = "[[KEY:]NAME=]PATH", help_heading = SAMPLES)]
    data: Vec<OsString>,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub voice: Voice,
}

/// What a command prints.
#[derive(Args, Clone, Copy)]
pub(super) struct Voice {
    /// Print one JSON object in place of the summary
    #[arg(long, help_heading = GENERAL)]
    pub json: bool,
    /// Print no summary and no progress; warnings and errors remain
    #[arg(short, long, help_heading = GENERAL)]
    pub quiet: bool,
}

/// The commands that only read a model, and so take no option of quantization.
const READERS: [&str; 3] = ["inspect", "run", "compare"];

pub(super) fn grammar() -> clap::Command {
    let applies =
        |arg: &clap::Arg| arg.get_help_heading().is_none_or(|heading| [SAMPLES, MODEL, GENERAL].contains(&heading));
    // The target chooses the kernels that a comparison runs on.
    let applies = |arg: &clap::Arg| applies(arg) || arg.get_id() == "target";
    let narrowed = |command: clap::Command| {
        let has_limits = command.get_name() == "compare";
        let is_limit = |arg: &clap::Arg| has_limits && ["min_sqnr", "max_drop"].contains(&arg.get_id().as_str());
        command.mut_args(|arg| if applies(&arg) || is_limit(&arg) { arg } else { arg.hide(true) })
    };
    READERS.iter().fold(Arguments::command(), |grammar, name| grammar.mut_subcommand(name, narrowed))
}

pub(super) fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Arguments, clap::Error> {
    let mut grammar = grammar();
    let matches = grammar.try_get_matches_from_mut(words)?;
    if let Some((name, given)) = matches.subcommand()
        && let Some(command) = grammar.find_subcommand_mut(name)
    {
        let is_given = |arg: &&clap::Arg| given.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
        let misplaced = command.get_arguments().filter(|arg| arg.is_hide_set()).find(is_given);
        if let Some(message) = misplaced.map(|arg| format!("`quantize {name}` does not take {arg}")) {
            return Err(command.error(ErrorKind::UnknownArgument, message));
        }
    }
    let mut arguments = Arguments::from_arg_matches(&matches)?;
    let options = &mut arguments.common_mut().options;
    let given = matches.subcommand().map_or(&matches, |(_, given)| given);
    options.signature = given.try_get_many::<String>("signature").ok().flatten().map(|mut keys| keys.join(","));
    if let Some(file) = options.output.iter().find(|name| name.ends_with(".tflite")) {
        let message = format!("--output names a tensor to end the model at; to name the file, use -o {file}");
        return Err(grammar.error(ErrorKind::InvalidValue, message));
    }
    options.check().map_err(|error| grammar.error(ErrorKind::ValueValidation, error))?;
    Ok(arguments)
}

impl Arguments {
    fn common_mut(&mut self) -> &mut Common {
        match &mut self.command {
            Some(
                Command::Inspect { common, .. }
                | Command::Run { common, .. }
                | Command::Compare { common, .. }
                | Command::Calibrate { common, .. },
            ) => common,
            _ => &mut self.common,
        }
    }
}

impl Common {
    pub fn data(&self) -> Data {
        let mut data = Data::new();
        self.data.iter().for_each(|word| data.add_argument(word));
        data
    }
}
