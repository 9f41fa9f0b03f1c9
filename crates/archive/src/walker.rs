//! Walks an archive of any format on blocking threads, and passes its members to a [`Visitor`].
//!
//! Expanding, listing and verifying are all visitors, so they use the same member paths, duplicate resolution and
//! limits. The caller supplies the bytes ([`WalkSource`]), the memory ([`WalkResources`]) and the threads
//! ([`ParallelReadLimiter`]).
//!
//! Invariants:
//! - A member's reader returns `Ok(0)` only after the member's length and checksum have been verified.
//! - Every byte that a visitor reads counts against the [`OutputLimiter`], at every nesting depth.
//! - Memory that grows with the input (directories, long names, buffered inner archives) is reserved first.

mod buffer;
mod context;
mod delivery;
mod directory;
mod dispatch;
mod duplicates;
mod gzip_rewrap;
mod limits;
mod member;
mod nested;
mod parallel;
mod readers;
mod resources;
mod resume;
mod sequential;
mod sevenz;
mod source;
mod visitor;
mod zip;

pub use self::context::{Shard, Walker};
pub use self::limits::OutputLimiter;
pub use self::member::{ContainerInfo, Member};
pub use self::resources::{
    GrowableReservation, NoopParallelReadLimiter, ParallelReadLimiter, ReadPermit, WalkResources,
};
pub use self::resume::{Cursor, ResumeHandle, SavedResumePoint};
pub use self::source::{MemorySource, SourceReader, WalkSource};
pub use self::visitor::{MemberAction, MemberBody, NestedVisitor, Visitor, is_member_scoped};
pub use crate::io::{SkipRead, discard_bytes};
