//! Format detection, codecs, containers and the member walker. All code in this crate is blocking, and operates only on
//! bytes.

pub mod codec;
mod error;
pub mod format;
mod io;
pub mod packed;
pub mod pool;
pub mod walker;

pub use error::{ArchiveError, TarLocation};
