//! Restricts the locations that an invocation may read and write.

use s3unpack_core::{Error, Result};
use s3unpack_engine::Job;
use s3unpack_store::{Location, StoreOptions};
use url::{Origin, Url};

use crate::error::FrontendError;

pub(super) struct LocationPolicy {
    has_headers: bool,
    header_origin: Option<Origin>,
}

impl LocationPolicy {
    /// `header_origin` is any URL on the server that the headers in `store_options` may be sent to.
    pub fn new(store_options: &StoreOptions, header_origin: Option<&Url>) -> Self {
        Self {
            has_headers: !store_options.header.is_empty() || store_options.header_secret.is_some(),
            header_origin: header_origin.map(Url::origin),
        }
    }

    pub fn validate_job(&self, job: &Job) -> Result<()> {
        require_s3_location(&job.dest)?;
        match &job.source {
            // Without this check, a caller could obtain the secret headers by passing a URL that it controls.
            Location::Http(url) if self.has_headers && self.header_origin != Some(url.origin()) => {
                let expected =
                    self.header_origin.as_ref().map_or_else(|| "unset".into(), |origin| origin.ascii_serialization());
                let error = Error::usage(format!(
                    "cannot send the configured headers to {}: its origin is not S3UNPACK_HEADER_ORIGIN ({expected})",
                    job.source
                ));
                Err(error.with_hint("set S3UNPACK_HEADER_ORIGIN to the server that requires the configured headers"))
            }
            Location::Http(_) => Ok(()),
            source => require_s3_location(source),
        }
    }
}

/// Fails unless `location` is in S3. The function's file system is temporary and exposes its credentials.
pub(super) fn require_s3_location(location: &Location) -> Result<()> {
    match location {
        Location::S3 { .. } => Ok(()),
        _ => Err(FrontendError::NotInS3(location.to_string()).into()),
    }
}
