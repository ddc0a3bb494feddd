//! Reading what a unit's programs write, with secrets masked.

mod echo;
mod failure;
mod file;
mod reader;

pub use echo::start_echo;
pub use failure::describe_failure;
pub use reader::LogReader;
