//! Reads secrets from Secrets Manager.

use aws_config::SdkConfig;
use s3unpack_core::{Error, ErrorKind, Result, Secret};

use super::errors::classify_sdk_error;

const SECRET_HINT: &str =
    "the secret must be a string secret in this region, and the identity needs secretsmanager:GetSecretValue";

pub(crate) async fn read_secret(config: &SdkConfig, name_or_arn: &str) -> Result<Secret> {
    let request = aws_sdk_secretsmanager::Client::new(config).get_secret_value().secret_id(name_or_arn);
    let output = request.send().await.map_err(|sdk_error| {
        let error = classify_sdk_error(format_args!("read the secret {name_or_arn}"), sdk_error);
        let is_rejected = matches!(error.kind(), ErrorKind::Denied | ErrorKind::InvalidRequest);
        if is_rejected && error.hint().is_none() { error.with_hint(SECRET_HINT) } else { error }
    })?;
    output.secret_string.map(Into::into).ok_or_else(|| {
        Error::usage(format!("the secret {name_or_arn} has a binary value, expected a string")).with_hint(SECRET_HINT)
    })
}
