//! Starts one Athena query, polls it until it finishes, and cancels it on request.
//!
//! Only a read-only statement is retried, because a failed `INSERT` may have written some of its rows.

use std::time::Duration;

use aws_sdk_athena::Client;
use aws_sdk_athena::error::ProvideErrorMetadata;
use aws_sdk_athena::types::{QueryExecution, QueryExecutionState};
use s3unpack_core::{Error, ErrorKind, Result};
use tokio_util::sync::CancellationToken;

use crate::error::QueryError;
use crate::query::athena::error::classify_athena_error;
use crate::query::athena::options::AthenaOptions;
use crate::query::output::QuerySummary;
use crate::query::script::Statement;

const INITIAL_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(3);
/// The timeout for cancelling the running query after `stop` is cancelled.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(4);
/// The maximum number of attempts if Athena reports a query's failure as retryable.
const MAX_ATTEMPTS: u32 = 3;

pub(super) struct StatementExecutor<'a> {
    pub client: Client,
    pub options: &'a AthenaOptions,
    pub stop: &'a CancellationToken,
    /// Accumulates the query IDs and scanned bytes of every attempt.
    pub summary: QuerySummary,
}

impl StatementExecutor<'_> {
    /// Runs `statement`, and returns its successful execution.
    pub async fn execute_statement(&mut self, statement: &Statement, statement_index: usize) -> Result<QueryExecution> {
        let mut attempt = 1;
        loop {
            let request_token = self.options.derive_request_token(statement, statement_index, attempt);
            let execution = self.run_attempt(statement, request_token).await?;
            let scanned_bytes = execution.statistics().and_then(|statistics| statistics.data_scanned_in_bytes);
            *self.summary.bytes_scanned.get_or_insert(0) += scanned_bytes.unwrap_or(0).max(0) as u64;
            self.summary.query_ids.extend(execution.query_execution_id.clone());
            let Some(error) = get_execution_error(&execution) else { return Ok(execution) };
            if error.kind() != ErrorKind::Transient || !statement.is_read_only() || attempt == MAX_ATTEMPTS {
                return Err(error.into());
            }
            attempt += 1;
        }
    }

    /// Returns the execution in its final state, which may be a failure.
    async fn run_attempt(&self, statement: &Statement, request_token: Option<String>) -> Result<QueryExecution> {
        let create_interrupted_error = || Error::from(QueryError::Interrupted);
        if self.stop.is_cancelled() {
            return Err(create_interrupted_error());
        }
        let run_query = async {
            // `stop` does not abort this request, because its response has the ID of the query to cancel.
            let query_id = self.start_query(statement, request_token).await?;
            if let Some(result) = self.stop.run_until_cancelled(self.wait_for_query(&query_id)).await {
                return result
                    .map_err(|error| error.with_context(format_args!("query {query_id} may still be running")));
            }
            let cancel_result = self.client.stop_query_execution().query_execution_id(&query_id).send().await;
            cancel_result.map_err(|error| classify_athena_error(&format!("cancel query {query_id}"), error))?;
            Err(create_interrupted_error().with_context(format_args!("query {query_id} was cancelled")))
        };
        let cancel_timeout = async {
            self.stop.cancelled().await;
            tokio::time::sleep(CANCEL_TIMEOUT).await;
        };
        tokio::select! {
            result = run_query => result,
            () = cancel_timeout => {
                let context = format!("Athena did not respond in {CANCEL_TIMEOUT:?}; the query may still be running");
                Err(create_interrupted_error().with_context(context))
            }
        }
    }

    /// Returns the query execution ID.
    async fn start_query(&self, statement: &Statement, request_token: Option<String>) -> Result<String> {
        // If `request_token` is `None`, the SDK generates a token and reuses it for its own retries.
        let request = (self.client.start_query_execution())
            .query_string(&statement.text)
            .set_execution_parameters(Some(statement.literals.clone()).filter(|literals| !literals.is_empty()))
            .set_client_request_token(request_token)
            .set_query_execution_context(self.options.build_execution_context())
            .set_work_group(self.options.workgroup.clone())
            .set_result_configuration(self.options.build_result_configuration()?);
        let response = request.send().await.map_err(|sdk_error| {
            // Only the message distinguishes a missing result location from other invalid requests.
            let needs_result_location = sdk_error.message().is_some_and(|message| message.contains("output location"));
            let error = classify_athena_error("start the query", sdk_error);
            if needs_result_location { error.with_hint("pass --result-location") } else { error }
        })?;
        Ok(response.query_execution_id.ok_or(QueryError::MissingQueryId)?)
    }

    async fn wait_for_query(&self, query_id: &str) -> Result<QueryExecution> {
        use QueryExecutionState::{Cancelled, Failed, Succeeded};
        let mut poll_interval = INITIAL_POLL_INTERVAL;
        loop {
            let result = self.client.get_query_execution().query_execution_id(query_id).send().await;
            let response =
                result.map_err(|error| classify_athena_error(&format!("get the status of query {query_id}"), error))?;
            // A running query can return to the queue, so only the final states are significant.
            if let Some(execution) = response.query_execution
                && matches!(execution.status().and_then(|status| status.state()), Some(Succeeded | Failed | Cancelled))
            {
                return Ok(execution);
            }
            tokio::time::sleep(poll_interval).await;
            poll_interval = MAX_POLL_INTERVAL.min(poll_interval * 3 / 2);
        }
    }
}

/// Returns the failure of a finished execution, with Athena's reason, or `None` if it succeeded.
fn get_execution_error(execution: &QueryExecution) -> Option<QueryError> {
    let status = execution.status()?;
    let outcome = match status.state()? {
        QueryExecutionState::Succeeded => return None,
        QueryExecutionState::Cancelled => "was cancelled",
        _ => "failed",
    };
    let athena_error = status.athena_error();
    let reason = status.state_change_reason().or(athena_error.and_then(|error| error.error_message()));
    Some(QueryError::AthenaQueryFailed {
        query_id: execution.query_execution_id().unwrap_or_default().into(),
        outcome,
        reason: reason.unwrap_or("Athena reported no reason").into(),
        is_retryable: athena_error.is_some_and(|error| error.retryable),
    })
}
