//! What jobs give back.

use std::path::PathBuf;

use pyo3::prelude::*;
use quantize::{Inspection, Report, Warning};
use serde_json::{Value, from_str, from_value, to_string};

use crate::error::Result;

pub fn texts(warnings: &[Warning]) -> Vec<String> {
    warnings.iter().map(ToString::to_string).collect()
}

/// What a [`Conversion`] is pickled as.
type Parts<'a> = (&'a [u8], String, &'a str, Option<&'a [u8]>);

#[pyclass(frozen, module = "quantize._native")]
pub struct Conversion(pub quantize::Conversion);

#[pymethods]
impl Conversion {
    #[new]
    #[pyo3(signature = (model, report, recipe, bundle_opening = None))]
    fn new(model: &[u8], report: &str, recipe: String, bundle_opening: Option<&[u8]>) -> Result<Self> {
        let opening = bundle_opening.map(<[u8]>::to_vec);
        Ok(Self(quantize::Conversion::from_parts(model.to_vec(), read_report(report)?, recipe, opening)))
    }

    fn __getnewargs__(&self) -> Result<Parts<'_>> {
        Ok((self.model(), self.report()?, self.recipe(), self.0.bundle_opening()))
    }

    fn model(&self) -> &[u8] {
        self.0.model()
    }

    fn report(&self) -> Result<String> {
        Ok(to_string(&self.0.report)?)
    }

    fn recipe(&self) -> &str {
        self.0.recipe()
    }

    fn warnings(&self) -> Vec<String> {
        texts(&self.0.report.warnings)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        Ok(py.detach(|| self.0.save(path))?)
    }
}

#[pyclass(frozen, str = "{0:?}", module = "quantize._native")]
pub struct Statistics(pub quantize::Statistics);

#[pymethods]
impl Statistics {
    #[new]
    fn new(content: &[u8]) -> Result<Self> {
        Ok(Self(quantize::Statistics::from_bytes(content)?))
    }

    fn __getnewargs__(&self) -> (Vec<u8>,) {
        (self.0.to_bytes(),)
    }

    #[staticmethod]
    fn open(path: PathBuf) -> Result<Self> {
        Ok(Self(quantize::Statistics::open(path)?))
    }

    fn merged(&self, py: Python<'_>, other: &Self) -> Result<Self> {
        let mut merged = self.0.clone();
        py.detach(|| merged.merge(&other.0))?;
        Ok(Self(merged))
    }

    fn samples(&self) -> u64 {
        self.0.samples()
    }

    fn warnings(&self) -> Vec<String> {
        texts(self.0.warnings())
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        Ok(py.detach(|| self.0.save(path))?)
    }
}

#[pyfunction]
pub fn inspection_text(json: &str) -> Result<String> {
    Ok(from_str::<Inspection>(json)?.to_string())
}

#[pyfunction]
pub fn report_text(json: &str) -> Result<String> {
    Ok(read_report(json)?.to_string())
}

#[pyfunction]
pub fn report_html(json: &str) -> Result<String> {
    Ok(read_report(json)?.to_html())
}

/// A report that 0.1.0 pickled was judged by the plain SQNR alone.
fn read_report(json: &str) -> Result<Report> {
    let mut report: Value = from_str(json)?;
    let outputs = report.get_mut("outputs").and_then(Value::as_array_mut).into_iter().flatten();
    for output in outputs.filter(|output| output.get("judged_sqnr").is_none()) {
        output["judged_sqnr"] = output["sqnr"].clone();
    }
    Ok(from_value(report)?)
}
