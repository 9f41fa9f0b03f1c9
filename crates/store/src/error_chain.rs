//! Inspects and formats the nested errors that HTTP clients return.

use std::error::Error as StdError;
use std::io;

/// The messages of the SDK's wrapper errors, which add no information to their source.
const WRAPPER_MESSAGES: [&str; 5] = ["dispatch failure", "service error", "unhandled error", "other", "io error"];

/// Iterates over `error` and its sources, outermost first.
pub(crate) fn iter_sources<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        // `io::Error::source` skips the wrapped error and returns that error's source.
        Some(io_error) => io_error.get_ref().map(|wrapped| wrapped as _),
        None => error.source(),
    })
}

/// Returns the outermost error of type `T` among `error` and its sources.
pub(crate) fn find_source<'a, T: StdError + 'static>(error: &'a (dyn StdError + 'static)) -> Option<&'a T> {
    iter_sources(error).find_map(|error| error.downcast_ref())
}

/// Returns whether TLS certificate verification caused `error`, in which case a retry cannot succeed.
pub(crate) fn is_certificate_error(error: &(dyn StdError + 'static)) -> bool {
    matches!(find_source(error), Some(rustls::Error::InvalidCertificate(_)))
}

/// Formats `error` and its sources as one line, without repeated messages.
pub fn format_error_chain(error: &(dyn StdError + 'static)) -> String {
    let mut line = String::new();
    for message in iter_sources(error).map(ToString::to_string) {
        let is_wrapper = WRAPPER_MESSAGES.contains(&message.as_str()) || message.starts_with("client error (");
        if !is_wrapper && !line.contains(&message) {
            line += if line.is_empty() { "" } else { ": " };
            line += &message;
        }
    }
    line.replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn certificate_error_is_found_inside_nested_io_errors() {
        let tls_error = rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer);
        assert!(is_certificate_error(&io::Error::other(io::Error::other(tls_error))));
        assert!(!is_certificate_error(&io::Error::other("invalid peer certificate")));
    }
}
