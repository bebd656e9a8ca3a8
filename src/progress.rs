//! Tells the caller how far a job has come, and lets it cancel.

use std::sync::Arc;

use quantize_graph::{Error, ErrorKind, Result};

/// Watches a [`Job`](crate::Job). Its methods are called from worker threads.
pub trait Progress: Send + Sync {
    /// A stage of `steps` steps begins, and the one before it is over. Zero steps means an unknown number.
    fn begin(&self, _stage: &str, _steps: usize) {}

    /// One step is done.
    fn advance(&self) {}

    /// Asked after each step. Once true, the job fails with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
    fn is_cancelled(&self) -> bool {
        false
    }
}

/// The caller's [`Progress`], if any, in the form that the inner crates take.
#[derive(Clone, Default)]
pub(crate) struct Watcher(pub Option<Arc<dyn Progress>>);

impl quantize_quantizer::Progress for Watcher {
    fn begin(&self, stage: &str, steps: usize) {
        if let Some(progress) = &self.0 {
            progress.begin(stage, steps);
        }
    }

    fn advance(&self) -> Result<()> {
        self.0.iter().for_each(|progress| progress.advance());
        self.poll()
    }

    fn poll(&self) -> Result<()> {
        if self.0.as_ref().is_some_and(|progress| progress.is_cancelled()) { Err(cancelled()) } else { Ok(()) }
    }
}

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "cancelled")
}
