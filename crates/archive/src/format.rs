//! Format detection and the parsers of the zip, tar and 7z containers.
//!
//! Every reader here has the invariants of [`crate::codec`]: it returns `Ok(0)` only after the member's length and
//! checksum are verified, it keeps failing after its first error, and it passes an error of its input through
//! unchanged.

mod config;
mod detect;
mod kind;
mod names;
pub mod sevenz;
pub mod tar;
mod verify;
pub mod zip;

pub use self::config::{ReadConfig, ReserveMemoryFn};
pub(crate) use self::detect::get_codec_suffix;
pub use self::detect::{
    DETECTION_LEN, Format, contains_tar, describe_content, detect_format, get_archive_stem, get_stream_name,
    has_archive_suffix, has_container_suffix,
};
pub use self::kind::{MemberKind, SpecialFileKind, is_metadata_only_kind};
pub use self::names::{NameEncoding, clean_path};
pub use crate::io::RandomAccess;
