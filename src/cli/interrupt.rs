//! Writes a command's files so that Ctrl-C ends it at once, and leaves them as they were.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use quantize_graph::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::files::{Content, Transaction};

pub(super) const INTERRUPTED: u8 = 130;
const POLL: Duration = Duration::from_millis(20);

/// Writes all of `files`, and keeps them if `conclude` succeeds too. Before this a signal simply ends the process,
/// as nothing is on disk.
pub(super) fn write_all<C: Content + ?Sized>(
    files: &[(&Path, &C)],
    conclude: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (interrupted, done) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
    // Where a handler cannot be set, the files are still written whole.
    for signal in [SIGINT, SIGTERM] {
        let _ = flag::register(signal, interrupted.clone());
        let _ = flag::register_conditional_default(signal, done.clone());
    }
    // With a handler, passing the limit on file size is an error like a full disk, not a sudden end.
    #[cfg(unix)]
    let _ = flag::register(signal_hook::consts::SIGXFSZ, Arc::default());

    let transaction = Transaction::default();
    let abort_if_interrupted = || {
        if interrupted.load(Ordering::SeqCst) {
            transaction.abort(INTERRUPTED);
        }
    };
    let result = thread::scope(|scope| {
        let (_working, finished) = mpsc::channel::<()>();
        // A pipe can hold this thread for ever, so another one listens.
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            while finished.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                abort_if_interrupted();
            }
        });
        transaction.write(files)?;
        abort_if_interrupted();
        conclude().map(|()| transaction.keep())
    });
    drop(transaction);
    done.store(true, Ordering::SeqCst);
    result
}
