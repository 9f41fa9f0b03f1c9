//! Finds source objects and reads them. All reads of one source come from the version that its first read returned.

mod content;
mod lister;
mod object;
mod prefetcher;
mod remote;
mod response_stream;

pub(crate) use content::{FirstReadSize, SourceContent};
pub(crate) use lister::{
    SourceLister, add_archive_report, find_implicit_prefix, is_prefix, process_sources, warn_of_empty_prefix,
};
pub(crate) use object::{SourceObject, is_candidate_path};
pub(crate) use remote::ReadScheduler;
