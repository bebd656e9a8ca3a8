//! Writes each example as a `.tflite` into a folder, and prints as JSON where it should run and what it should give.

use std::error::Error;
use std::path::PathBuf;

use quantize_engine::{Kernels, Program};
use quantize_graph::Tensor;
use quantize_op_examples::{examples, written};
use quantize_targets::{Place, Profile};
use serde_json::json;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("name a folder to write to")?);
    let levels = |tensors: &[Tensor]| -> Vec<serde_json::Value> {
        let raw =
            |tensor: &Tensor| if tensor.dtype().is_float() { json!(tensor.to_f32()) } else { json!(tensor.to_i64()) };
        tensors.iter().map(raw).collect()
    };
    let mut rows = Vec::new();
    for example in examples() {
        for (dtype, case) in example.cases() {
            let path = folder.join(format!("{}.tflite", rows.len()));
            std::fs::write(&path, written(&case.graph)?)?;
            let runs_on = |target: Profile| {
                case.graph.nodes().all(|node| !matches!(target.place(&case.graph, node), Place::Missing(_)))
            };
            if !runs_on(Profile::LITERT) && !runs_on(Profile::MICRO) {
                continue;
            }
            let results = Program::new(&case.graph, Kernels::Reference)?.session().run(&case.inputs)?;
            rows.push(json!({
                "name": format!("{:?} of {dtype}", example.op),
                "path": path,
                "litert": runs_on(Profile::LITERT),
                "micro": runs_on(Profile::MICRO),
                "inputs": levels(&case.inputs),
                "outputs": levels(&results),
            }));
        }
    }
    println!("{}", json!(rows));
    Ok(())
}
