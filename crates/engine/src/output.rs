//! Writes one object from a blocking thread: with one PUT if it is small, and as a multipart upload otherwise.
//!
//! Nothing is visible before [`ObjectWriter::finish`], which callers reach only after the data's checksum has been
//! verified. Every write is conditional on the object that its [`WritePolicy`] examined.

mod compare;
mod part_sizer;
mod policy;
mod publish;
mod single_object;
mod writer;

pub(crate) use part_sizer::requires_multipart;
pub(crate) use policy::{ContentSummary, OutputSpec, PublishedObject, WriteDecision, WriteOutcome, WritePolicy};
pub(crate) use single_object::write_single_object;
pub(crate) use writer::{ObjectWriter, PendingOutput, WriteContext};
