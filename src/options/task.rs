//! What `--task` means for the other options.

use quantize_graph::{DType, Error, Result};

use super::{Options, Task};

impl Options {
    pub(crate) fn takes_raw_input(&self) -> bool {
        self.raw_input || self.task.is_some()
    }

    pub(crate) fn is_channels_last(&self) -> bool {
        self.channels_last || self.task.is_some()
    }

    pub(crate) fn states_scaling(&self) -> bool {
        !self.mean.is_empty() || !self.std.is_empty()
    }

    pub(super) fn check_task(&self) -> Result<()> {
        let Some(task) = self.task else { return Ok(()) };
        let (message, help) = match self.integer_io() {
            _ if self.is_for_microcontroller() => {
                ("MediaPipe does not run on a microcontroller".to_owned(), "use --raw-input in the place of --task")
            }
            _ if !self.resizable.is_empty() || self.size_count() > 1 => {
                ("MediaPipe runs a model at one size".to_owned(), "leave out --resizable, and give --size one value")
            }
            Some(io) if io != DType::U8 || task == Task::Segmentation => (
                format!("MediaPipe takes no {io} outputs for {task}"),
                "leave out --io: the input is uint8 all the same",
            ),
            _ => return Ok(()),
        };
        Err(Error::options(message).help(help))
    }
}
