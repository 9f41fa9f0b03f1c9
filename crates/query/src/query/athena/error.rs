//! Classifies the errors of Athena API calls.

use aws_sdk_athena::error::{ProvideErrorMetadata, SdkError};
use s3unpack_core::{Error, ErrorKind};
use s3unpack_store::aws;

/// Classifies `sdk_error`. `action` describes the request in the error message. Athena reports invalid SQL as
/// `InvalidRequestException`, which becomes [`ErrorKind::Query`].
pub(super) fn classify_athena_error<E>(action: &str, sdk_error: SdkError<E>) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
{
    let is_invalid_query = sdk_error.code() == Some("InvalidRequestException");
    let error = aws::classify_sdk_error(action, sdk_error);
    if is_invalid_query { Error::from_source(ErrorKind::Query, error) } else { error }
}
