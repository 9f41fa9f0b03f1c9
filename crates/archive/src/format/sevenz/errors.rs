//! Converts the errors of `sevenz-rust2` and of its decoders.

use std::io;

use s3unpack_core::Error;

use crate::error::ArchiveError;

pub(super) fn convert_library_error(source: sevenz_rust2::Error) -> Error {
    use sevenz_rust2::Error::*;
    let feature = match source {
        UnsupportedCompressionMethod(ref method) => method.clone(),
        Unsupported(ref feature) => feature.to_string(),
        UnsupportedVersion { .. } | ExternalUnsupported => source.to_string(),
        PasswordRequired => return ArchiveError::PasswordMissing.into(),
        Io(error, _) | MaybeBadPassword(error) => return convert_decoder_error(error),
        _ => return ArchiveError::SevenZCorrupt { source }.into(),
    };
    ArchiveError::SevenZUnsupported { feature, source }.into()
}

/// Unwraps the [`Error`] or `sevenz_rust2::Error` in `error`. Any other `error` is from a decoder that detected corrupt
/// data, and becomes [`ArchiveError::DataCorrupt`].
pub(super) fn convert_decoder_error(error: io::Error) -> Error {
    error.downcast::<Error>().unwrap_or_else(|error| match error.downcast::<sevenz_rust2::Error>() {
        Ok(library_error) => convert_library_error(library_error),
        Err(source) => ArchiveError::DataCorrupt { format: "7z", source }.into(),
    })
}
