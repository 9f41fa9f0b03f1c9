//! The function's configuration: the CLI's options and the Lambda-specific options, read from `S3UNPACK_` variables.

use clap::{Args, Command, FromArgMatches};
use s3unpack_core::{Error, Result};
use s3unpack_engine::SourcePrefix;
use s3unpack_store::Location;
use url::Url;

use super::batch::BatchOptions;
use super::locations::require_s3_location;
#[cfg(feature = "athena")]
use super::query::QueryOptions;
use crate::environment::add_environment_variables;
use crate::error::FrontendError;
use crate::notification::NotificationOptions;
use crate::options::Options;
use crate::redact::redact_message;

const MIB: u64 = 1 << 20;
/// The memory that the process may use in addition to its budget.
const PROCESS_OVERHEAD: u64 = 48 * MIB;
/// One eighth of the function's memory is reserved for Lambda's agent and the kernel's socket buffers.
const MARGIN_DIVISOR: u64 = 8;

#[derive(Args)]
pub(super) struct LambdaSettings {
    #[arg(long)]
    pub dest: Option<Location>,
    #[arg(long, default_value = "")]
    pub source_prefix: SourcePrefix,
    #[arg(long = "max-hops", default_value_t = 100)]
    pub max_continuations: u32,
    #[arg(long)]
    pub header_origin: Option<Url>,
    #[arg(long)]
    pub sql: Option<String>,
    #[arg(long)]
    pub query_after_archive: bool,
    #[cfg(feature = "athena")]
    #[command(flatten)]
    pub query: QueryOptions,
    #[command(flatten)]
    pub batch: BatchOptions,
    #[command(flatten)]
    pub notification: NotificationOptions,
    #[command(flatten)]
    pub engine: Options,
}

impl LambdaSettings {
    /// Reads and validates the settings, and sets the memory budget from the function's memory size.
    pub fn from_environment() -> Result<Self> {
        let matches = Self::build_command().try_get_matches_from(["bootstrap"]);
        let mut settings = matches.and_then(|matches| Self::from_arg_matches(&matches)).map_err(convert_clap_error)?;
        settings.dest.iter().chain(&settings.engine.write.state).try_for_each(require_s3_location)?;
        if settings.engine.write.dry_run {
            return Err(Error::usage(
                "S3UNPACK_DRY_RUN is not supported in Lambda: events would be acknowledged without writing outputs",
            ));
        }
        let size_text = std::env::var("AWS_LAMBDA_FUNCTION_MEMORY_SIZE").unwrap_or_default();
        let memory_size_mb = size_text.parse::<u32>().map_err(|_| {
            Error::usage(format!("invalid AWS_LAMBDA_FUNCTION_MEMORY_SIZE {size_text:?}: expected an integer"))
        })?;
        settings.engine.resources.memory = Some(compute_budget(memory_size_mb, settings.engine.resources.memory)?);
        settings.validate_query()?;
        Ok(settings)
    }

    fn build_command() -> Command {
        add_environment_variables(Self::augment_args(Command::new("s3unpack-lambda")))
    }

    fn validate_query(&self) -> Result<()> {
        match &self.sql {
            None if self.query_after_archive => {
                Err(FrontendError::MissingQuery { subject: "S3UNPACK_QUERY_AFTER_ARCHIVE" }.into())
            }
            None => Ok(()),
            Some(_) if self.query_after_archive && self.batch.is_enabled() => Err(Error::usage(format!(
                "S3UNPACK_QUERY_AFTER_ARCHIVE conflicts with S3UNPACK_BATCH_JOB_QUEUE {:?}: Batch jobs run no query",
                self.batch.job_queue().unwrap_or_default()
            ))
            .with_hint("run the query on a schedule, or unset S3UNPACK_BATCH_JOB_QUEUE")),
            #[cfg(feature = "athena")]
            Some(sql) => {
                self.query.validate(sql)?;
                if self.query_after_archive {
                    self.query.validate_after_archive(sql, &self.engine, &self.source_prefix, self.dest.as_ref())?;
                }
                Ok(())
            }
            #[cfg(not(feature = "athena"))]
            Some(_) => Err(Error::from(FrontendError::MissingFeature { subject: "S3UNPACK_SQL", feature: "athena" })
                .with_hint("run deploy/package --features athena")),
        }
    }
}

/// Converts `error`, keeping only the first paragraph of its message. The other paragraphs are command-line usage.
fn convert_clap_error(error: clap::Error) -> Error {
    let message = redact_message(&error.to_string());
    let cause = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    Error::usage(format!("invalid setting: {cause}"))
        .with_hint("--some-option is set by S3UNPACK_SOME_OPTION")
        .with_source(error)
}

fn compute_budget(memory_size_mb: u32, requested_budget: Option<u64>) -> Result<u64> {
    let memory_size = u64::from(memory_size_mb) * MIB;
    let max_budget = (memory_size - memory_size / MARGIN_DIVISOR).saturating_sub(PROCESS_OVERHEAD);
    match requested_budget {
        Some(budget) if budget > max_budget => {
            let message = format!(
                "S3UNPACK_MEMORY is {} MiB, but the maximum for a {memory_size_mb} MB function is {} MiB",
                budget.div_ceil(MIB),
                max_budget / MIB
            );
            Err(Error::usage(message).with_hint("unset S3UNPACK_MEMORY, or raise the function's memory"))
        }
        _ => Ok(requested_budget.unwrap_or(max_budget)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::environment::format_arguments;

    #[test]
    fn budget_is_limited_by_the_function_memory_size() {
        assert_eq!(compute_budget(128, None), Ok(64 * MIB));
        assert_eq!(compute_budget(1024, Some(100 * MIB)), Ok(100 * MIB));
        assert!(compute_budget(128, Some(100 * MIB)).is_err());
    }

    #[test]
    fn environment_variables_and_defaults_match_snapshot() {
        let name = if cfg!(feature = "athena") { "settings_with_athena" } else { "settings" };
        insta::assert_snapshot!(name, format_arguments(&LambdaSettings::build_command()));
    }
}
