//! Parses and formats the location of a SOURCE or a DEST.
//!
//! A URL's userinfo and query can be secrets, so no formatted location or parse error contains them.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use s3unpack_core::{Error, ErrorKind, Result};
use url::Url;

/// The schemes for which `scheme:path` and `scheme//path` are rejected as malformed URLs.
const KNOWN_SCHEMES: [&str; 5] = ["s3", "s3a", "s3n", "http", "https"];

/// The query parameters that authorize a request without selecting its content, as space-separated lowercase names.
/// Each list applies only if the query contains its first name, because `policy` or `st` alone can select content.
const SIGNATURE_PARAMETERS: [&str; 5] = [
    // AWS Signature Version 4
    "x-amz-signature x-amz-algorithm x-amz-credential x-amz-date x-amz-expires x-amz-signedheaders \
     x-amz-security-token x-amz-s3session-token x-amz-content-sha256 x-amz-region-set x-amz-checksum-mode \
     x-amz-user-agent x-id",
    // Google Cloud Storage V4
    "x-goog-signature x-goog-algorithm x-goog-credential x-goog-date x-goog-expires x-goog-signedheaders",
    // AWS Signature Version 2, CloudFront, Google Cloud Storage V2 and Cloud CDN
    "signature expires awsaccesskeyid x-amz-security-token policy key-pair-id hash-algorithm googleaccessid keyname \
     urlprefix",
    // Azure shared access signatures
    "sig sv ss srt sr sp st se sip spr si sdd ses skoid sktid skt ske sks skv saoid suoid scid",
    // OAuth 2.0 bearer tokens (RFC 6750, section 2.3)
    "access_token",
];

/// An S3 object or prefix, a local path, or a URL.
#[derive(Clone, PartialEq, Eq)]
pub enum Location {
    /// `s3://bucket/key`. The key is literal: it is not URL-decoded.
    S3 {
        /// The bucket's name.
        bucket: String,
        /// An object's key, or a prefix.
        key: String,
    },
    /// A local file or directory.
    Local(PathBuf),
    /// An `http` or `https` URL.
    Http(Url),
}

impl Location {
    /// Returns the part of a URL's query that selects its content: the parameters sorted by name, without those of a
    /// signature. Two presigned URLs for one object therefore have the same value, and `?page=1` and `?page=2` do not.
    ///
    /// Returns `None` if no parameter remains or the location is not a URL. The value can contain secrets.
    pub fn query_identity(&self) -> Option<String> {
        let Self::Http(url) = self else { return None };
        let get_name = |parameter: &str| parameter.split('=').next().unwrap_or_default().to_ascii_lowercase();
        let mut parameters: Vec<&str> = url.query()?.split('&').filter(|parameter| !parameter.is_empty()).collect();
        let names: Vec<String> = parameters.iter().copied().map(get_name).collect();
        for list in SIGNATURE_PARAMETERS {
            let signature_names: Vec<&str> = list.split(' ').collect();
            if names.iter().any(|name| name == signature_names[0]) {
                parameters.retain(|parameter| !signature_names.contains(&get_name(parameter).as_str()));
            }
        }
        // The sort is stable, because the order of a repeated parameter's values can be significant.
        parameters.sort_by_key(|parameter| get_name(parameter));
        (!parameters.is_empty()).then(|| parameters.join("&"))
    }
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.is_empty() {
            return Err(Error::usage("the location is empty: expected s3://bucket/key, a URL or a path"));
        }
        let Some((scheme, remainder)) = text.split_once("://").filter(|(scheme, _)| is_scheme(scheme)) else {
            reject_mistyped_url(text)?;
            return Ok(Self::Local(text.into()));
        };
        match scheme.to_ascii_lowercase().as_str() {
            "s3" => match remainder.split_once('/').unwrap_or((remainder, "")) {
                ("", _) => Err(Error::usage("the S3 location has no bucket: expected s3://bucket/key")),
                (bucket, key) => Ok(Self::S3 { bucket: bucket.into(), key: key.into() }),
            },
            "http" | "https" => Url::parse(text)
                .map(Self::Http)
                .map_err(|error| Error::from_source(ErrorKind::Usage, error).with_context("invalid URL")),
            _ => Err(Error::usage(format!("{scheme}:// is not supported: use s3://, http(s):// or a path"))),
        }
    }
}

fn is_scheme(text: &str) -> bool {
    text.chars().all(is_scheme_char)
}

fn is_scheme_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '+'
}

/// Rejects text such as `s3:/bucket`. As a local DEST it would receive the outputs that were intended for a bucket.
fn reject_mistyped_url(text: &str) -> Result<()> {
    let text = text.trim_start().to_ascii_lowercase();
    let (scheme, remainder) = text.split_at(text.find(|character| !is_scheme_char(character)).unwrap_or(text.len()));
    let has_url_separator = [":", "//", ";//"].iter().any(|separator| remainder.starts_with(separator));
    let message = if KNOWN_SCHEMES.contains(&scheme) && has_url_separator {
        format!("malformed URL: expected the location to start with {scheme}://")
    } else if scheme == "arn" && remainder.starts_with(":aws") {
        "an ARN is not a valid location: expected s3://bucket/key".to_owned()
    } else if !scheme.is_empty() && remainder.starts_with(":/") {
        "malformed URL: expected the location to start with s3://, http:// or https://".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::usage(message).with_hint("if this is a local path, start it with ./"))
}

/// Omits a URL's userinfo and query.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::S3 { bucket, key } => write!(f, "s3://{bucket}/{key}"),
            Self::Local(path) => path.display().fmt(f),
            Self::Http(url) => write!(f, "{}{}", url.origin().ascii_serialization(), url.path()),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn s3_key_is_not_url_decoded() {
        let location: Location = "s3://b/a b+c%3A?.zip".parse().unwrap();
        assert_eq!(location, Location::S3 { bucket: "b".into(), key: "a b+c%3A?.zip".into() });
    }

    #[test]
    fn formatted_url_omits_user_password_and_query() {
        let location: Location = "https://me:pw@example.com:8443/a.zip?token=t#f".parse().unwrap();
        assert_eq!(format!("{location} {location:?}"), "https://example.com:8443/a.zip https://example.com:8443/a.zip");
    }

    #[test]
    fn malformed_url_is_a_usage_error_without_secrets() {
        for text in [
            "gs://b/k",
            "gs:/b/k",
            "s3:/x",
            "s3:x",
            "S3:/x",
            "s3//x",
            "s3;//x",
            " s3://b/k",
            "s3:///k",
            "arn:aws:s3:::b/k",
            "https:/u:SECRET@h/x?sig=SECRET",
            "https//u:SECRET@h/x",
            "htps://h/a.zip?X-Amz-Signature=SECRET",
            "http://u:SECRET@h:99999/a.zip",
        ] {
            let error = text.parse::<Location>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Usage, "{text}");
            assert!(!format!("{error:?}").to_uppercase().contains("SECRET"), "{error:?}");
        }
    }

    #[test]
    fn path_that_resembles_a_scheme_is_local() {
        for text in ["s3", "s3/x", "./s3:/x", "s3.zip", "http-logs/a", "data//a", "12:30.zip", "/tmp/s3://x"] {
            assert_eq!(text.parse::<Location>().unwrap(), Location::Local(text.into()));
        }
    }

    #[test]
    fn query_identity_is_sorted_and_omits_signature_parameters() {
        for (query, expected) in [
            ("", None),
            ("X-Amz-Signature=a&X-Amz-Date=1&X-Amz-Credential=c&X-Amz-Expires=9&X-Amz-Security-Token=t", None),
            ("versionId=7&X-Amz-Signature=a&X-Amz-Date=1", Some("versionId=7")),
            ("AWSAccessKeyId=k&Expires=1&Signature=s", None),
            ("Policy=p&Signature=s&Key-Pair-Id=k&date=2", Some("date=2")),
            ("X-Goog-Signature=s&X-Goog-Date=1&generation=3", Some("generation=3")),
            ("sv=1&se=2&sp=r&sig=s&snapshot=4", Some("snapshot=4")),
            ("page=2&id=9&id=1", Some("id=9&id=1&page=2")),
            ("st=TX&policy=12&expires=2027", Some("expires=2027&policy=12&st=TX")),
        ] {
            let location: Location = format!("https://example.com/a?{query}").parse().unwrap();
            assert_eq!(location.query_identity().as_deref(), expected, "{query}");
        }
    }
}
