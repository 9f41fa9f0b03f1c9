//! Constants that tests and support modules share.

/// The number of bytes in a mebibyte.
pub const MIB: usize = 1 << 20;
/// The prefix under DEST that contains manifests and checkpoints.
pub const STATE_PREFIX: &str = "_s3unpack/";
