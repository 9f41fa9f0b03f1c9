//! The options of stores. An option such as `--region` applies to both the source and DEST, and `--source-region` or
//! `--dest-region` overrides it for that location. The command-line and environment variable names are derived from the
//! field names.

use s3unpack_core::{Error, Result, Secret};
use url::Url;

#[cfg(feature = "clap")]
const ENCRYPTION_TYPES: [&str; 3] = ["AES256", "aws:kms", "aws:kms:dsse"];
#[cfg(feature = "clap")]
const CANNED_ACLS: [&str; 7] = [
    "private",
    "public-read",
    "public-read-write",
    "authenticated-read",
    "aws-exec-read",
    "bucket-owner-read",
    "bucket-owner-full-control",
];

/// The connection settings of stores, and the settings of output objects.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", command(next_help_heading = "Buckets"))]
pub struct StoreOptions {
    /// The AWS profile. This option and the next four have --source-… and --dest-… variants for one side
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub profile: Option<String>,
    /// Assume this role for S3 requests
    #[cfg_attr(feature = "clap", arg(long, value_name = "ARN"))]
    pub role_arn: Option<String>,
    /// The external ID that the role's trust policy requires
    #[cfg_attr(feature = "clap", arg(long, value_name = "ID"))]
    pub external_id: Option<Secret>,
    /// The region to try first. A bucket in another region is detected automatically
    #[cfg_attr(feature = "clap", arg(long, value_name = "REGION"))]
    pub region: Option<String>,
    /// The URL of an S3-compatible store
    #[cfg_attr(feature = "clap", arg(long, value_name = "URL"))]
    pub endpoint_url: Option<String>,

    /// The profile for sources
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME", hide_short_help = true))]
    pub source_profile: Option<String>,
    /// The role for sources
    #[cfg_attr(feature = "clap", arg(long, value_name = "ARN", hide_short_help = true))]
    pub source_role_arn: Option<String>,
    /// The external ID for sources
    #[cfg_attr(feature = "clap", arg(long, value_name = "ID", hide_short_help = true))]
    pub source_external_id: Option<Secret>,
    /// The region for sources
    #[cfg_attr(feature = "clap", arg(long, value_name = "REGION", hide_short_help = true))]
    pub source_region: Option<String>,
    /// The endpoint for sources
    #[cfg_attr(feature = "clap", arg(long, value_name = "URL", hide_short_help = true))]
    pub source_endpoint_url: Option<String>,

    /// The profile for outputs
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME", hide_short_help = true))]
    pub dest_profile: Option<String>,
    /// The role for outputs
    #[cfg_attr(feature = "clap", arg(long, value_name = "ARN", hide_short_help = true))]
    pub dest_role_arn: Option<String>,
    /// The external ID for outputs
    #[cfg_attr(feature = "clap", arg(long, value_name = "ID", hide_short_help = true))]
    pub dest_external_id: Option<Secret>,
    /// The region for outputs
    #[cfg_attr(feature = "clap", arg(long, value_name = "REGION", hide_short_help = true))]
    pub dest_region: Option<String>,
    /// The endpoint for outputs
    #[cfg_attr(feature = "clap", arg(long, value_name = "URL", hide_short_help = true))]
    pub dest_endpoint_url: Option<String>,

    /// Read sources without credentials, from a public bucket
    #[cfg_attr(feature = "clap", arg(long))]
    pub no_sign_request: bool,
    /// Accept the charges of a requester-pays bucket
    #[cfg_attr(feature = "clap", arg(long))]
    pub requester_pays: bool,
    /// Send this header to a URL source (repeatable). Arguments are visible to other users, so pass secrets in
    /// S3UNPACK_HEADER
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME: VALUE"))]
    pub header: Vec<Secret>,
    /// Send the headers in this Secrets Manager secret, one per line
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME_OR_ARN", hide_short_help = true))]
    pub header_secret: Option<String>,

    /// The server-side encryption of outputs and state [default: the bucket's default encryption]
    #[cfg_attr(feature = "clap", arg(long, value_name = "KIND", value_parser = ENCRYPTION_TYPES))]
    pub sse: Option<String>,
    /// Encrypt with this KMS key (implies --sse aws:kms)
    #[cfg_attr(feature = "clap", arg(long, value_name = "KEY"))]
    pub sse_kms_key_id: Option<String>,
    /// The storage class of outputs, such as STANDARD_IA or INTELLIGENT_TIERING
    #[cfg_attr(feature = "clap", arg(long, value_name = "CLASS"))]
    pub storage_class: Option<String>,
    /// The canned ACL of outputs, such as bucket-owner-full-control
    #[cfg_attr(feature = "clap", arg(long, value_name = "ACL", value_parser = CANNED_ACLS))]
    #[cfg_attr(feature = "clap", arg(hide_possible_values = true))]
    pub acl: Option<String>,
    /// Tag outputs and state objects (repeatable, or separated by commas)
    #[cfg_attr(feature = "clap", arg(long, value_name = "KEY=VALUE", value_delimiter = ','))]
    pub tag: Vec<String>,
    /// The Cache-Control header of outputs
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT"))]
    pub cache_control: Option<String>,

    /// The checksum that the store verifies on upload. Use md5 for a store that rejects CRC-32 headers
    #[cfg_attr(feature = "clap", arg(long, value_enum, default_value_t, hide_short_help = true))]
    pub checksum: ChecksumAlgorithm,
    /// For a store without conditional writes: check each key with a HEAD before writing. Safe only with a single
    /// writer
    #[cfg_attr(feature = "clap", arg(long, hide_short_help = true))]
    pub look_before_write: bool,
}

/// The checksum that a store verifies on upload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum ChecksumAlgorithm {
    /// A CRC-32 of each part and of the full object
    #[default]
    Crc32,
    /// A Content-MD5 of each part
    Md5,
}

/// Selects the source's or DEST's credentials, region and endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LocationRole {
    /// The settings for reading and deleting sources.
    Source,
    /// The settings for outputs and state.
    Dest,
}

impl LocationRole {
    /// Returns `source` or `dest` according to this role, or `shared` if that value is `None`.
    pub(crate) fn select_option<T: Clone>(self, shared: &Option<T>, source: &Option<T>, dest: &Option<T>) -> Option<T> {
        let role_value = if self == Self::Source { source } else { dest };
        role_value.as_ref().or(shared.as_ref()).cloned()
    }
}

impl StoreOptions {
    pub(crate) fn get_endpoint(&self, role: LocationRole) -> Option<String> {
        role.select_option(&self.endpoint_url, &self.source_endpoint_url, &self.dest_endpoint_url)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for endpoint in
            [LocationRole::Source, LocationRole::Dest].into_iter().filter_map(|role| self.get_endpoint(role))
        {
            normalize_endpoint(&endpoint)?;
        }
        for region in [&self.region, &self.source_region, &self.dest_region].into_iter().flatten() {
            if region.is_empty() || !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
                return Err(Error::usage(format!("invalid region {region:?}: expected a name such as eu-west-1")));
            }
        }
        let has_source_role = self.role_arn.is_some() || self.source_role_arn.is_some();
        let has_dest_role = self.role_arn.is_some() || self.dest_role_arn.is_some();
        for (option, external_id, has_role, role_options) in [
            (
                "--external-id",
                &self.external_id,
                has_source_role || has_dest_role,
                "--role-arn, --source-role-arn or --dest-role-arn",
            ),
            ("--source-external-id", &self.source_external_id, has_source_role, "--role-arn or --source-role-arn"),
            ("--dest-external-id", &self.dest_external_id, has_dest_role, "--role-arn or --dest-role-arn"),
        ] {
            if external_id.is_some() && !has_role {
                return Err(Error::usage(format!("{option} requires a role to assume: expected {role_options}"))
                    .with_hint("add --role-arn"));
            }
        }
        if self.no_sign_request
            && let Some(role_arn) = &self.source_role_arn
        {
            return Err(Error::usage(format!("--no-sign-request cannot be used with --source-role-arn {role_arn}")));
        }
        Ok(())
    }
}

/// Validates and normalizes an endpoint URL, so that equal endpoints compare equal. The error omits `text`, which can
/// contain a password.
pub(crate) fn normalize_endpoint(text: &str) -> Result<String> {
    let reason = match Url::parse(text) {
        Err(error) => error.to_string(),
        // Without `://`, the parsed scheme can be a username, so it is omitted.
        Ok(url) if !matches!(url.scheme(), "http" | "https") => "the URL has another scheme".to_owned(),
        Ok(url) if !url.username().is_empty() || url.password().is_some() => "the URL has userinfo".to_owned(),
        Ok(url) if url.query().is_some() => "the URL has a query".to_owned(),
        Ok(url) => return Ok(url.as_str().trim_end_matches('/').to_owned()),
    };
    let message = format!("the S3 endpoint must be an http:// or https:// URL with no userinfo or query: {reason}");
    Err(Error::usage(message)
        .with_hint("set --endpoint-url or AWS_ENDPOINT_URL to a URL such as http://127.0.0.1:9000"))
}
