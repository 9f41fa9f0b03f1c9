//! Reads 7z archives with `sevenz-rust2`.
//!
//! A 7z is a sequence of blocks ("folders" in its specification). Each block decodes independently, and contains the
//! data of one entry or, if it is solid, of many. Memory is reserved before the library allocates it, for the header
//! and for each block's decoders.

mod archive;
mod block;
mod catalog;
mod errors;
mod header;
mod input;
mod scanner;

pub use self::archive::Archive;
pub use self::block::EntryConsumerFn;
pub use self::catalog::SevenZEntry;
