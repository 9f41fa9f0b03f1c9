//! A local directory as a store, in which a key is a relative path.
//!
//! Writes are atomic: a file is linked or renamed to its final path only after it is complete. In a DEST, no symlink
//! below the root is followed.

mod backend;
mod blocking;
mod errors;
mod listing;
mod metadata;
mod reader;
mod staging;
mod tree;

pub(crate) use backend::LocalBackend;
