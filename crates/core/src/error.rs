//! The error type that crosses crate boundaries. Callers branch on its kind and never on its text.
//!
//! Each crate describes its failures in its own error enum, and converts them with [`Error::from_source`]. The enum,
//! with its values, stays available through [`Error::find_source`]. One outer type is needed because an error of a
//! store passes through decoders, inside an `io::Error`, and is stored in checkpoints.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::text::truncate_text;

/// Longer messages are truncated, because a message can contain a member name of any length.
const MAX_MESSAGE_LEN: usize = 4096;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of a failure. The serialized names appear in JSON output and in checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The options or arguments are invalid.
    Usage,
    /// The input is corrupt or truncated, or its content does not match its suffix.
    Corrupt,
    /// A complete compressed stream is followed by bytes that are not padding.
    TrailingData,
    /// The input or the store requires a feature that is not implemented.
    Unsupported,
    /// The password is missing or incorrect.
    Password,
    /// A member's name cannot be mapped to a key.
    BadName,
    /// The input exceeds a limit that an option sets.
    Limit,
    /// The memory reservation fits in the budget, but other archives have reserved that memory.
    #[serde(rename = "crowded")]
    MemoryContention,
    /// An object from another writer already exists at the output key.
    Conflict,
    /// The source was replaced or deleted while it was read.
    SourceChanged,
    /// The object does not exist.
    NotFound,
    /// The object is in an archive storage class and must be restored first.
    Archived,
    /// The identity lacks a permission, or has no credentials.
    Denied,
    /// The precondition of a request failed.
    Precondition,
    /// The multipart upload no longer exists, or must be restarted.
    UploadLost,
    /// The service rejected the request because of its rate limit.
    Throttled,
    /// A 5xx response, a broken connection or a timeout.
    Transient,
    /// Any other failure of a store or a service.
    Store,
    /// A service rejected the request as invalid, so a retry gets the same response.
    InvalidRequest,
    /// The SQL is invalid, or cannot be applied to the data.
    Query,
    /// The job was cancelled.
    Stopped,
    /// A bug in s3unpack or in a library, such as a panic. It does not indicate that the input is corrupt.
    Internal,
}

impl ErrorKind {
    /// Returns whether the same job could succeed later with the same input and options.
    pub fn is_retryable(self) -> bool {
        use ErrorKind::*;
        matches!(self, MemoryContention | Precondition | UploadLost | Throttled | Transient | Store | Stopped)
    }

    /// Returns the Lambda function's `errorType` for this kind. State machines match on these names.
    pub fn to_error_type(self) -> &'static str {
        match self {
            Self::Usage => "Usage",
            Self::Corrupt => "Corrupt",
            Self::TrailingData => "TrailingData",
            Self::Unsupported => "Unsupported",
            Self::Password => "Password",
            Self::BadName => "BadName",
            Self::Limit => "Limit",
            Self::MemoryContention => "Crowded",
            Self::Conflict => "Conflict",
            Self::SourceChanged => "SourceChanged",
            Self::NotFound => "NotFound",
            Self::Archived => "Archived",
            Self::Denied => "Denied",
            Self::Precondition => "Precondition",
            Self::UploadLost => "UploadLost",
            Self::Throttled => "Throttled",
            Self::Transient => "Transient",
            Self::Store => "Store",
            Self::InvalidRequest => "InvalidRequest",
            Self::Query => "Query",
            Self::Stopped => "Stopped",
            Self::Internal => "Internal",
        }
    }
}

/// A failure: its kind, its message, an optional hint for the user, and the error that caused it.
///
/// Equality and serialization cover the kind, the message and the hint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
    #[serde(skip)]
    retry_after: Option<Duration>,
    #[serde(skip)]
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Error {
    /// Creates an error with no hint and no source.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: format_message(message), hint: None, retry_after: None, source: None }
    }

    /// Creates an error whose message is that of `source`.
    pub fn from_source(kind: ErrorKind, source: impl StdError + Send + Sync + 'static) -> Self {
        Self::new(kind, &source).with_source(source)
    }

    /// Creates an [`ErrorKind::Corrupt`].
    pub fn corrupt(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Corrupt, message)
    }

    /// Creates an [`ErrorKind::Unsupported`].
    pub fn unsupported(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// Creates an [`ErrorKind::Usage`].
    pub fn usage(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// Sets the hint, which tells the user how to resolve the error.
    pub fn with_hint(mut self, hint: impl fmt::Display) -> Self {
        self.hint = Some(hint.to_string());
        self
    }

    /// Sets the error that caused this one. The message is unchanged.
    pub fn with_source(mut self, source: impl StdError + Send + Sync + 'static) -> Self {
        self.source = Some(Arc::new(source));
        self
    }

    /// Sets the delay from a server's `Retry-After` header.
    pub fn with_retry_after(mut self, delay: Duration) -> Self {
        self.retry_after = Some(delay);
        self
    }

    /// Prefixes the message with `context`, such as the URL of the object that the error concerns.
    pub fn with_context(mut self, context: impl fmt::Display) -> Self {
        self.message = format_message(format_args!("{context}: {}", self.message));
        self
    }

    /// Returns the minimum delay before another attempt, if the server specified one.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Returns the category of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns the hint, which tells the user how to resolve the error.
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    /// Returns the first error of type `T` in the chain of sources.
    pub fn find_source<T: StdError + 'static>(&self) -> Option<&T> {
        std::iter::successors(self.source(), |&error| error.source()).find_map(|error| error.downcast_ref())
    }

    /// Formats the message and the hint as one line.
    pub fn to_single_line(&self) -> String {
        match &self.hint {
            Some(hint) => format!("{} (hint: {hint})", self.message),
            None => self.message.clone(),
        }
    }
}

fn format_message(message: impl fmt::Display) -> String {
    truncate_text(&message.to_string(), MAX_MESSAGE_LEN).into_owned()
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message && self.hint == other.hint
    }
}

impl Eq for Error {}

/// Lets an [`Error`] pass through `Read` and `Write` without losing its kind.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        io::Error::other(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast::<Error>().unwrap_or_else(|error| {
            let kind = match error.kind() {
                io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => ErrorKind::Corrupt,
                io::ErrorKind::NotFound => ErrorKind::NotFound,
                io::ErrorKind::PermissionDenied => ErrorKind::Denied,
                _ => ErrorKind::Store,
            };
            Self::from_source(kind, error)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_kinds_keep_their_json_names_and_error_types() {
        let released_names = [
            ("usage", "Usage"),
            ("corrupt", "Corrupt"),
            ("trailing_data", "TrailingData"),
            ("unsupported", "Unsupported"),
            ("password", "Password"),
            ("bad_name", "BadName"),
            ("limit", "Limit"),
            ("crowded", "Crowded"),
            ("conflict", "Conflict"),
            ("source_changed", "SourceChanged"),
            ("not_found", "NotFound"),
            ("archived", "Archived"),
            ("denied", "Denied"),
            ("precondition", "Precondition"),
            ("upload_lost", "UploadLost"),
            ("throttled", "Throttled"),
            ("transient", "Transient"),
            ("store", "Store"),
            ("query", "Query"),
            ("stopped", "Stopped"),
        ];
        for (json_name, error_type) in released_names {
            let kind: ErrorKind = serde_json::from_value(json_name.into()).unwrap();
            assert_eq!(kind.to_error_type(), error_type);
            assert_eq!(serde_json::to_value(kind).unwrap(), json_name);
        }
    }

    #[test]
    fn kind_and_source_survive_a_round_trip_through_io_error() {
        let parse_error = "x".parse::<u8>().unwrap_err();
        let original = Error::from_source(ErrorKind::Password, parse_error.clone()).with_context("a.zip");
        let converted = Error::from(io::Error::from(original));
        assert_eq!(converted.kind(), ErrorKind::Password);
        assert_eq!(converted.find_source(), Some(&parse_error));
    }

    #[test]
    fn long_context_is_truncated_and_the_cause_is_kept() {
        let message = Error::corrupt("simulated I/O error").with_context("x".repeat(1 << 20)).to_string();
        assert!(message.len() < MAX_MESSAGE_LEN + 64);
        assert!(message.ends_with(": simulated I/O error"));
    }
}
