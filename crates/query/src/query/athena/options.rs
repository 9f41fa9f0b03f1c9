//! The Athena options, and their conversion to the parameters of StartQueryExecution.

use aws_sdk_athena::types::{EncryptionConfiguration, EncryptionOption, QueryExecutionContext, ResultConfiguration};
use s3unpack_core::Result;
use s3unpack_store::Location;
use sha2::{Digest, Sha256};

use crate::error::QueryError;
use crate::query::script::Statement;

/// The options of `query --engine athena`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", command(next_help_heading = "Athena"))]
pub struct AthenaOptions {
    /// The default database for unqualified table names
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub database: Option<String>,
    /// The data catalog [default: AwsDataCatalog]
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub catalog: Option<String>,
    /// The workgroup [default: primary]
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub workgroup: Option<String>,
    /// The prefix for Athena's query result files [default: the workgroup's setting]
    #[cfg_attr(feature = "clap", arg(long, value_name = "S3_PREFIX"))]
    pub result_location: Option<Location>,
    /// The encryption of the query result files [default: sse-kms with --result-kms-key, otherwise the workgroup's]
    #[cfg_attr(feature = "clap", arg(long, value_name = "KIND"))]
    pub result_encryption: Option<ResultEncryption>,
    /// The KMS key for the query result files
    #[cfg_attr(feature = "clap", arg(long, value_name = "ID_OR_ARN"))]
    pub result_kms_key: Option<String>,
    /// An idempotency token: a rerun with the same token and SQL attaches to the earlier query, even if that failed
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEXT"))]
    pub token: Option<String>,
}

/// The encryption of Athena's query result files.
// The discriminants are hashed into request tokens, so the order of the variants must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum ResultEncryption {
    /// Server-side encryption with S3 managed keys
    SseS3,
    /// Server-side encryption with a KMS key
    SseKms,
    /// Client-side encryption by Athena with a KMS key
    CseKms,
}

impl AthenaOptions {
    /// Rejects invalid combinations of options and `output`, before any query is billed.
    pub fn validate(&self, output: Option<&Location>) -> Result<()> {
        self.build_encryption_configuration()?;
        let Some(prefix) = self.get_result_prefix()? else { return Ok(()) };
        let is_directly_in_prefix =
            |output: &Location| output.to_string().strip_prefix(&prefix).is_some_and(|name| !name.contains('/'));
        if let Some(output) = output.filter(|output| is_directly_in_prefix(output)) {
            return Err(QueryError::OutputInResultLocation { output: output.to_string(), prefix }.into());
        }
        Ok(())
    }

    /// Formats the options that are set for an error message, with their values except that of `--token`.
    pub fn format_options(&self) -> String {
        let encryption_name = self.result_encryption.map(|encryption| match encryption {
            ResultEncryption::SseS3 => "sse-s3",
            ResultEncryption::SseKms => "sse-kms",
            ResultEncryption::CseKms => "cse-kms",
        });
        let options = [
            self.database.as_ref().map(|name| format!("--database {name:?}")),
            self.catalog.as_ref().map(|name| format!("--catalog {name:?}")),
            self.workgroup.as_ref().map(|name| format!("--workgroup {name:?}")),
            self.result_location.as_ref().map(|location| format!("--result-location {location}")),
            encryption_name.map(|name| format!("--result-encryption {name}")),
            self.result_kms_key.as_ref().map(|kms_key| format!("--result-kms-key {kms_key}")),
            self.token.as_ref().map(|_| "--token".to_owned()),
        ];
        options.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    /// Returns `None` if no option overrides the defaults.
    pub(super) fn build_execution_context(&self) -> Option<QueryExecutionContext> {
        (self.database.is_some() || self.catalog.is_some()).then(|| {
            QueryExecutionContext::builder()
                .set_database(self.database.clone())
                .set_catalog(self.catalog.clone())
                .build()
        })
    }

    /// Returns `None` if no option overrides the workgroup's settings.
    pub(super) fn build_result_configuration(&self) -> Result<Option<ResultConfiguration>> {
        let location = self.get_result_prefix()?;
        let encryption = self.build_encryption_configuration()?;
        Ok((location.is_some() || encryption.is_some()).then(|| {
            ResultConfiguration::builder()
                .set_output_location(location)
                .set_encryption_configuration(encryption)
                .build()
        }))
    }

    /// Derives the `ClientRequestToken` of one attempt from `token`. Athena rejects a token that is reused with
    /// different parameters, so every parameter is hashed into it.
    pub(super) fn derive_request_token(
        &self,
        statement: &Statement,
        statement_index: usize,
        attempt: u32,
    ) -> Option<String> {
        let parameters = serde_json::json!([
            self.token.as_ref()?,
            [statement_index, attempt as usize],
            statement.text,
            statement.literals,
            [&self.database, &self.catalog, &self.workgroup, &self.result_kms_key],
            self.result_location.as_ref().map(Location::to_string),
            self.result_encryption.map(|encryption| encryption as u8),
        ]);
        Some(Sha256::digest(parameters.to_string()).iter().map(|byte| format!("{byte:02x}")).collect())
    }

    fn get_result_prefix(&self) -> Result<Option<String>, QueryError> {
        match &self.result_location {
            None => Ok(None),
            Some(location @ Location::S3 { .. }) => {
                Ok(Some(format!("{}/", location.to_string().trim_end_matches('/'))))
            }
            Some(location) => Err(QueryError::ResultLocationNotInS3 { location: location.to_string() }),
        }
    }

    fn build_encryption_configuration(&self) -> Result<Option<EncryptionConfiguration>, QueryError> {
        let encryption_option = match (self.result_encryption, &self.result_kms_key) {
            (None, None) => return Ok(None),
            (Some(ResultEncryption::SseS3), None) => EncryptionOption::SseS3,
            (None | Some(ResultEncryption::SseKms), Some(_)) => EncryptionOption::SseKms,
            (Some(ResultEncryption::CseKms), Some(_)) => EncryptionOption::CseKms,
            (Some(ResultEncryption::SseS3), Some(kms_key)) => {
                return Err(QueryError::UnexpectedResultKmsKey { kms_key: kms_key.clone() });
            }
            (Some(ResultEncryption::SseKms), None) => {
                return Err(QueryError::MissingResultKmsKey { encryption: "sse-kms" });
            }
            (Some(ResultEncryption::CseKms), None) => {
                return Err(QueryError::MissingResultKmsKey { encryption: "cse-kms" });
            }
        };
        let builder = EncryptionConfiguration::builder()
            .encryption_option(encryption_option)
            .set_kms_key(self.result_kms_key.clone());
        Ok(Some(builder.build().expect("the encryption option is set")))
    }
}
