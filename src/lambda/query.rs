//! The function's configured Athena query. An event can start it and set its parameters, but not its SQL.

use std::time::Instant;

use chrono::{DateTime, Utc};
use clap::Args;
use s3unpack_core::{Error, ErrorKind, Result, replace_template_fields};
use s3unpack_engine::SourcePrefix;
use s3unpack_query::query::Script;
use s3unpack_query::query::athena::{self, AthenaOptions};
use s3unpack_store::Location;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::locations::require_s3_location;
use crate::engine::Engine;
use crate::error::FrontendError;
use crate::events::contains_location;
use crate::options::Options;

#[derive(Args, Clone)]
pub(super) struct QueryOptions {
    /// The SQL parameters, one per line, because an environment variable cannot be repeated.
    #[arg(long = "param")]
    parameter_lines: Option<String>,
    /// A location in which `{date}` and `{time}` are replaced.
    #[arg(long = "output")]
    output_template: Option<String>,
    #[command(flatten)]
    athena: AthenaOptions,
}

impl QueryOptions {
    /// Rejects a configuration with which `sql` could never succeed.
    pub fn validate(&self, sql: &str) -> Result<()> {
        let output = self.resolve_output(Utc::now())?;
        output.iter().try_for_each(require_s3_location)?;
        self.athena.validate(output.as_ref())?;
        if self.athena.token.is_some() {
            return Err(Error::usage(
                "S3UNPACK_TOKEN is not supported in the Lambda function: every invocation would reuse the first query",
            ));
        }
        if Script::has_result(sql)? && output.is_none() {
            return Err(Error::usage("S3UNPACK_SQL returns rows, but S3UNPACK_OUTPUT is not set"));
        }
        Ok(())
    }

    /// Validates a query that runs after each archive: every parameter of `sql` must have a value, and the query's
    /// output must not trigger the function.
    pub fn validate_after_archive(
        &self,
        sql: &str,
        engine_options: &Options,
        source_prefix: &SourcePrefix,
        dest: Option<&Location>,
    ) -> Result<()> {
        Script::new(sql, &self.get_parameters())?;
        let is_source = |location: &Location| {
            let Location::S3 { key, .. } = location else { return false };
            let is_under_dest = dest.is_some_and(|dest| contains_location(dest, location));
            source_prefix.strip_from(&format!("{key}/")).is_some() && !is_under_dest
        };
        // Without S3UNPACK_RESULT_LOCATION, the workgroup's result location is unknown and may be a source.
        let writes_sources = self.athena.result_location.as_ref().is_none_or(is_source)
            || self.resolve_output(Utc::now())?.as_ref().is_some_and(is_source);
        let accepts_csv_sources = engine_options.write.copy_plain || engine_options.convert.converts_members();
        if writes_sources && accepts_csv_sources {
            let message = format!(
                "the query's CSV files may be under source prefix {:?}, and would trigger the query recursively",
                source_prefix.as_str()
            );
            return Err(Error::usage(message).with_hint(
                "set S3UNPACK_RESULT_LOCATION, and keep it and S3UNPACK_OUTPUT under DEST or outside the source prefix",
            ));
        }
        Ok(())
    }

    fn get_parameters(&self) -> Vec<String> {
        self.parameter_lines.iter().flat_map(|lines| lines.lines()).map(String::from).collect()
    }

    fn resolve_output(&self, time: DateTime<Utc>) -> Result<Option<Location>> {
        let format_field = |name: &str| match name {
            "date" => Some(time.format("%Y-%m-%d").to_string()),
            "time" => Some(time.format("%H%M%S%3f").to_string()),
            _ => None,
        };
        self.output_template
            .as_ref()
            .map(|template| replace_template_fields(template, format_field).parse())
            .transpose()
    }
}

/// The value of an event's `query` field.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct QueryRequest {
    params: Option<Vec<String>>,
    /// The time for `{date}` and `{time}` in the output's name, in RFC 3339 format.
    time: Option<String>,
}

pub(super) struct ConfiguredQuery {
    engine: Engine,
    sql: String,
    options: QueryOptions,
}

impl ConfiguredQuery {
    pub fn new(engine: Engine, sql: String, options: QueryOptions) -> Self {
        Self { engine, sql, options }
    }

    /// Runs the query and returns the invocation's response, or fails at `deadline`.
    ///
    /// `request_id` is Athena's idempotency token. Lambda keeps it when it retries an event, so the retry waits for the
    /// running query instead of starting a second one.
    pub async fn run(&self, request: &RawValue, request_id: &str, deadline: Instant) -> Result<Value> {
        let request: QueryRequest = serde_json::from_str(request.get()).map_err(|source| {
            Error::from(FrontendError::InvalidEvent { subject: "query event", source })
                .with_hint(r#"send {"query": {}} or {"query": {"params": ["x"]}}"#)
        })?;
        let time = match request.time {
            Some(text) => match DateTime::parse_from_rfc3339(&text) {
                Ok(time) => time.to_utc(),
                Err(source) => return Err(FrontendError::InvalidTime { text, source }.into()),
            },
            None => Utc::now(),
        };
        let output = self.options.resolve_output(time)?;
        let script = Script::new(&self.sql, &request.params.unwrap_or_else(|| self.options.get_parameters()))?;
        let athena_options = AthenaOptions { token: Some(request_id.into()), ..self.options.athena.clone() };
        // `stop` is never cancelled, because that would also cancel the query in Athena.
        let stop = CancellationToken::new();
        let query = athena::run_script(self.engine.inner(), &athena_options, &script, output.as_ref(), &stop);
        let Ok(result) = tokio::time::timeout_at(deadline.into(), query).await else {
            let message = "the query is still running at the invocation's deadline; a retry of this event waits for it";
            return Err(Error::new(ErrorKind::Transient, message));
        };
        let summary = result?.summary;
        tracing::info!(
            rows = summary.row_count,
            bytes_scanned = summary.bytes_scanned,
            output = summary.output,
            "query"
        );
        Ok(json!({"status": "done", "query": summary}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loop_check_matches_complete_segments_of_the_source_prefix() {
        let mut engine_options = Options::default();
        engine_options.write.copy_plain = true;
        let athena = AthenaOptions { result_location: Some("s3://b/athena/".parse().unwrap()), ..Default::default() };
        for (output, is_accepted) in [("s3://b/internal/{date}.csv", true), ("s3://b/in/{date}.csv", false)] {
            let options =
                QueryOptions { parameter_lines: None, output_template: Some(output.into()), athena: athena.clone() };
            let result = options.validate_after_archive("SELECT 1", &engine_options, &"in".parse().unwrap(), None);
            assert_eq!(result.is_ok(), is_accepted, "{output}");
        }
    }
}
