//! Classifies file system errors.

use std::io;

use s3unpack_core::{Error, ErrorKind};

/// Converts a `NotFound` error into `None`.
pub(super) fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Converts `cause` into an error whose message starts with `path`.
pub(super) fn classify_io_error(cause: io::Error, path: impl std::fmt::Display) -> Error {
    let error = match cause.kind() {
        io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, "no such file").with_source(cause),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::from_source(ErrorKind::Store, cause)
            .with_context("the disk is full")
            .with_hint("free disk space, then run again"),
        io::ErrorKind::InvalidFilename => {
            Error::new(ErrorKind::BadName, "the file name is too long for this file system").with_source(cause)
        }
        io::ErrorKind::ReadOnlyFilesystem => Error::from_source(ErrorKind::Denied, cause),
        _ => cause.into(),
    };
    error.with_context(path)
}
