//! Classifies the errors of every AWS client by their types, HTTP statuses and error codes, never by message text.
//!
//! The S3 backend refines [`ServiceError::classify`] for the codes whose meaning depends on the S3 operation.

use std::error::Error as StdError;
use std::fmt;

use aws_credential_types::provider::error::CredentialsError;
use aws_runtime::retries::classifiers::{THROTTLING_ERRORS, TRANSIENT_ERRORS};
use aws_sdk_s3::error::{BoxError, ConnectorError, ErrorMetadata, ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::create_session::CreateSessionError;
use aws_sdk_sts::operation::assume_role::AssumeRoleError;
use aws_sdk_sts::operation::assume_role_with_web_identity::AssumeRoleWithWebIdentityError;
use aws_smithy_http::endpoint::ResolveEndpointError;
use s3unpack_core::{Error, ErrorKind};

use crate::error_chain::{find_source, format_error_chain, is_certificate_error, iter_sources};

const CREDENTIALS_HINT: &str = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass --profile (after `aws login` \
                                or `aws sso login`); for a public source, pass --no-sign-request";
const ASSUME_ROLE_HINT: &str = "the role must trust this identity for sts:AssumeRole";
const CREATE_SESSION_HINT: &str = "allow s3express:CreateSession on the directory bucket for this identity";
const ENDPOINT_HINT: &str = "check the region, the endpoint and the name of the resource";

/// The throttling codes that the SDK's `THROTTLING_ERRORS` lacks: those of KMS through S3, of SNS and of MinIO.
const EXTRA_THROTTLING_CODES: [&str; 5] =
    ["KMS.ThrottlingException", "KMSThrottling", "Throttled", "SlowDownRead", "SlowDownWrite"];
/// The codes that indicate a missing permission or invalid credentials. JSON protocols send them with status 400.
const DENIED_CODES: [&str; 10] = [
    "AccessDenied",
    "AccessDeniedException",
    "AuthorizationError",
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidClientTokenId",
    "InvalidSignatureException",
    "KMS.AccessDeniedException",
    "KMSAccessDenied",
    "UnrecognizedClientException",
];

/// An error response from an AWS service. Retrieve it with [`Error::find_source`].
#[derive(Debug, Default, thiserror::Error)]
pub struct ServiceError {
    /// The HTTP status.
    pub status: u16,
    /// The error code, such as `NoSuchKey`. Empty if the response has none, like any response to a HEAD.
    pub code: String,
    /// The service's message, which can be empty.
    pub message: String,
    #[source]
    pub(crate) sdk_error: Option<BoxError>,
}

impl fmt::Display for ServiceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.code.as_str(), self.message.as_str()) {
            ("", _) => write!(f, "HTTP status {}", self.status),
            (code, message) if message.is_empty() || message == code => f.write_str(code),
            (code, message) => write!(f, "{code}: {message}"),
        }
    }
}

impl ServiceError {
    /// Returns the service-independent `ErrorKind` for `status` and `code`.
    pub(crate) fn classify(&self) -> ErrorKind {
        match (self.status, self.code.as_str()) {
            (_, code) if is_throttling_code(code) => ErrorKind::Throttled,
            (429, _) => ErrorKind::Throttled,
            // The SDK corrects its clock skew from a `RequestTimeTooSkewed` response.
            (_, code) if TRANSIENT_ERRORS.contains(&code) || code == "RequestTimeTooSkewed" => ErrorKind::Transient,
            (_, code) if DENIED_CODES.contains(&code) => ErrorKind::Denied,
            (401 | 403, _) => ErrorKind::Denied,
            (501, _) => ErrorKind::Unsupported,
            // An operation can fail after its 200 status, and a truncated success response does not parse.
            (200..300 | 408 | 500.., _) => ErrorKind::Transient,
            // A redirect, or a 4xx without a code, comes from a wrong endpoint or a proxy and may be temporary.
            (..=399, _) | (_, "") => ErrorKind::Store,
            _ => ErrorKind::InvalidRequest,
        }
    }

    /// Returns the response in `error`, or `None` if the service sent no error response.
    fn from_sdk_error<E: ProvideErrorMetadata>(error: &SdkError<E>) -> Option<Self> {
        let SdkError::ServiceError(context) = error else { return None };
        Some(Self {
            status: context.raw().status().as_u16(),
            code: context.err().code().unwrap_or_default().to_owned(),
            message: context.err().message().unwrap_or_default().replace(char::is_control, " "),
            sdk_error: None,
        })
    }
}

fn is_throttling_code(code: &str) -> bool {
    THROTTLING_ERRORS.contains(&code) || EXTRA_THROTTLING_CODES.contains(&code)
}

/// Converts the error of an SDK call into an [`Error`] whose message is "could not `action`: " and the cause.
pub fn classify_sdk_error<E>(action: impl fmt::Display, sdk_error: SdkError<E>) -> Error
where
    E: ProvideErrorMetadata + StdError + Send + Sync + 'static,
{
    let error = match ServiceError::from_sdk_error(&sdk_error) {
        Some(response) => {
            Error::from_source(response.classify(), ServiceError { sdk_error: Some(sdk_error.into()), ..response })
        }
        None => classify_dispatch_error(sdk_error),
    };
    error.with_context(format_args!("could not {action}"))
}

/// Returns the error code, such as `EntityNotFoundException`, if an AWS error response caused `error`.
pub fn get_error_code(error: &Error) -> Option<&str> {
    error.find_source::<ServiceError>().map(|response| response.code.as_str()).filter(|code| !code.is_empty())
}

/// Classifies an SDK call that failed without an error response. The SDK reports failures to load credentials, to
/// create a directory bucket session and to resolve an endpoint as dispatch failures, like a broken connection.
pub(crate) fn classify_dispatch_error<E: StdError + Send + Sync + 'static>(sdk_error: SdkError<E>) -> Error {
    let message = format_error_chain(&sdk_error);
    let is_invalid_input = matches!(sdk_error, SdkError::ConstructionFailure(_))
        || find_source::<ResolveEndpointError>(&sdk_error).is_some();
    let error = if let Some(credentials_error) = find_source::<CredentialsError>(&sdk_error) {
        classify_credentials_error(credentials_error, message)
    } else if let Some(response) =
        find_source::<SdkError<CreateSessionError>>(&sdk_error).and_then(ServiceError::from_sdk_error)
    {
        let error = Error::new(response.classify(), format!("CreateSession failed: {response}"));
        if error.kind() == ErrorKind::Denied { error.with_hint(CREATE_SESSION_HINT) } else { error }
    } else if is_invalid_input {
        Error::usage(message).with_hint(ENDPOINT_HINT)
    } else {
        return classify_connection_error(sdk_error);
    };
    error.with_source(sdk_error)
}

/// Classifies a connection that could not be established, timed out or was interrupted.
pub(crate) fn classify_connection_error(cause: impl StdError + Send + Sync + 'static) -> Error {
    let message = format_error_chain(&cause);
    let error = if is_certificate_error(&cause) {
        Error::new(ErrorKind::Store, message)
            .with_hint("for a private certificate authority, set AWS_CA_BUNDLE to its PEM file")
    } else {
        Error::new(ErrorKind::Transient, message)
    };
    error.with_source(cause)
}

fn classify_credentials_error(error: &CredentialsError, message: String) -> Error {
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        return Error::new(ErrorKind::Denied, "no AWS credentials were found").with_hint(CREDENTIALS_HINT);
    }
    if is_certificate_error(error) {
        return Error::new(ErrorKind::Store, message);
    }
    if iter_sources(error).any(is_transient_provider_failure) {
        return Error::new(ErrorKind::Transient, message);
    }
    let is_from_assume_role = find_source::<SdkError<AssumeRoleError>>(error).is_some();
    Error::new(ErrorKind::Denied, message).with_hint(if is_from_assume_role {
        ASSUME_ROLE_HINT
    } else {
        CREDENTIALS_HINT
    })
}

/// Returns whether `error` itself is a timeout, a connection failure, throttling or a 5xx of a credentials provider.
fn is_transient_provider_failure(error: &(dyn StdError + 'static)) -> bool {
    matches!(error.downcast_ref(), Some(CredentialsError::ProviderTimedOut(_)))
        || error.downcast_ref::<ConnectorError>().is_some_and(|error| error.is_io() || error.is_timeout())
        || error.downcast_ref::<ErrorMetadata>().and_then(ErrorMetadata::code).is_some_and(is_throttling_code)
        || error.downcast_ref::<SdkError<AssumeRoleError>>().is_some_and(is_transient_sdk_error)
        || error.downcast_ref::<SdkError<AssumeRoleWithWebIdentityError>>().is_some_and(is_transient_sdk_error)
}

fn is_transient_sdk_error<E: ProvideErrorMetadata>(error: &SdkError<E>) -> bool {
    match ServiceError::from_sdk_error(error) {
        Some(response) => matches!(response.classify(), ErrorKind::Transient | ErrorKind::Throttled),
        None => matches!(error, SdkError::TimeoutError(_) | SdkError::ResponseError(_)),
    }
}

#[cfg(test)]
mod tests {
    use aws_sdk_s3::config::http::HttpResponse;
    use aws_sdk_s3::primitives::SdkBody;

    use super::*;

    fn build_sdk_error(status: u16, code: &str) -> SdkError<AssumeRoleError> {
        let metadata = ErrorMetadata::builder().code(code).message("details").build();
        SdkError::service_error(
            AssumeRoleError::generic(metadata),
            HttpResponse::new(status.try_into().unwrap(), SdkBody::empty()),
        )
    }

    #[test]
    fn error_response_is_classified_by_status_and_code_and_keeps_its_source() {
        for (status, code, expected_kind) in [
            (400, "ThrottlingException", ErrorKind::Throttled),
            (429, "Other", ErrorKind::Throttled),
            (500, "InternalError", ErrorKind::Transient),
            (400, "AccessDeniedException", ErrorKind::Denied),
            (403, "Other", ErrorKind::Denied),
            (400, "InvalidInputException", ErrorKind::InvalidRequest),
            (404, "ResourceNotFoundException", ErrorKind::InvalidRequest),
        ] {
            let error = classify_sdk_error("call", build_sdk_error(status, code));
            assert_eq!(error.kind(), expected_kind, "{status} {code}");
            assert_eq!(error.to_string(), format!("could not call: {code}: details"));
            assert_eq!(get_error_code(&error), Some(code));
            assert!(error.find_source::<SdkError<AssumeRoleError>>().is_some());
        }
    }

    #[test]
    fn credentials_failure_is_retryable_only_if_its_cause_is() {
        let timeout = SdkError::<AssumeRoleError>::timeout_error("timeout");
        for (cause, expected_kind) in [
            (CredentialsError::not_loaded_no_source(), ErrorKind::Denied),
            (CredentialsError::provider_error("cannot connect: timed out"), ErrorKind::Denied),
            (CredentialsError::provider_error(build_sdk_error(403, "AccessDenied")), ErrorKind::Denied),
            (CredentialsError::provider_error(build_sdk_error(400, "Throttling")), ErrorKind::Transient),
            (CredentialsError::provider_error(build_sdk_error(500, "InternalError")), ErrorKind::Transient),
            (CredentialsError::provider_error(timeout), ErrorKind::Transient),
        ] {
            let sdk_error = SdkError::<CreateSessionError>::dispatch_failure(ConnectorError::other(cause.into(), None));
            let error = classify_sdk_error("call", sdk_error);
            assert_eq!(error.kind(), expected_kind, "{error}");
        }
    }
}
