//! `quantize._native`: the library's jobs, with options and reports as JSON. What makes them pleasant to call from
//! Python is written in Python, in `python/quantize/`.

mod error;
mod job;
mod results;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::job::{Data, Job};
    #[pymodule_export]
    use crate::results::{Conversion, Statistics, inspection_text, report_html, report_text};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn command_line(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| quantize::command_line(arguments))
    }
}
