//! Holds a finished graph against its target, and says what a microcontroller needs to run it.

mod arena;
mod c_array;
mod check;
mod resolver;

pub use arena::arena_bytes;
pub use c_array::CArray;
pub use check::check_target;
pub use resolver::op_resolver;
