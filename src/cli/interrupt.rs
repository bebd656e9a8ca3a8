//! Keeps Ctrl-C from leaving a temporary file behind.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use quantize_graph::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::files::Staged;
use crate::progress::cancelled;

/// Writes all of `files` or none. Until then a signal simply ends the process, as nothing is on disk.
pub(super) fn write_all(files: &[(&Path, &[u8])]) -> Result<()> {
    let [interrupted, done] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    // Where a handler cannot be set, the files are still written whole.
    for signal in [SIGINT, SIGTERM] {
        let _ = flag::register(signal, interrupted.clone());
        let _ = flag::register_conditional_default(signal, done.clone());
    }
    // With a handler, passing the limit on file size is an error like a full disk, not a sudden end.
    #[cfg(unix)]
    let _ = flag::register(signal_hook::consts::SIGXFSZ, Arc::default());

    let write = || {
        let mut staged = Staged::default();
        files.iter().try_for_each(|(path, bytes)| staged.add(path, bytes))?;
        if interrupted.load(Ordering::SeqCst) { Err(cancelled()) } else { staged.commit() }
    };
    let result = write();
    done.store(true, Ordering::SeqCst);
    result
}
