//! Writes a query's result to its output location atomically, or buffers it for the caller.

use std::io::{Seek, Write};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_engine::Engine;
use s3unpack_store::Location;
use serde::Serialize;
use tempfile::SpooledTempFile;
use tokio::runtime::Handle;
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;

use crate::error::QueryError;
use crate::query::csv::RecordCounter;
use crate::query::script::Script;

/// The maximum length of a result that is buffered in memory. A longer result spills to a temporary file.
const MAX_IN_MEMORY_RESULT_LEN: usize = 8 << 20;

/// The result of a script.
#[derive(Debug)]
pub struct QueryResult {
    /// The statistics of the run.
    pub summary: QuerySummary,
    /// The complete CSV result, if the script has one and no output location was given.
    pub csv: Option<SpooledTempFile>,
}

/// The statistics of a finished script. The Lambda function returns them as JSON.
#[derive(Clone, Debug, Default, Serialize)]
pub struct QuerySummary {
    /// The number of rows in the result, excluding the header.
    #[serde(rename = "rows")]
    pub row_count: u64,
    /// The location that the result was written to.
    pub output: Option<String>,
    /// The number of bytes that Athena scanned, which determines the query's cost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_scanned: Option<u64>,
    /// The ID of each Athena query execution.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub query_ids: Vec<String>,
}

/// A result as CSV. Chunks need not end at record boundaries.
pub(super) type CsvStream = BoxStream<'static, Result<Bytes>>;

/// Converts the failure of a task, which has panicked or has been cancelled by a runtime shutdown.
pub(super) fn convert_join_error(error: JoinError) -> Error {
    Error::from_source(if error.is_panic() { ErrorKind::Internal } else { ErrorKind::Stopped }, error)
}

/// Rejects an `output` that cannot receive the result of `script`, before any work is done.
pub(super) fn validate_output(script: &Script, output: Option<&Location>) -> Result<(), QueryError> {
    let Some(output) = output else { return Ok(()) };
    let is_file = match output {
        Location::S3 { .. } => !output.to_string().ends_with('/'),
        Location::Local(path) => !path.is_dir() && !output.to_string().ends_with('/'),
        Location::Http(_) => false,
    };
    if !is_file {
        return Err(QueryError::InvalidOutput { output: output.to_string() });
    }
    if script.find_result_index().is_none() {
        return Err(QueryError::NoResultForOutput { output: output.to_string() });
    }
    Ok(())
}

/// Writes `chunks` to `output` atomically, or to a spooled temporary file if there is no `output`. Sets the row count
/// and the output location of `summary`.
pub(super) async fn write_result(
    engine: &Engine,
    mut chunks: CsvStream,
    output: Option<&Location>,
    summary: QuerySummary,
    stop: &CancellationToken,
) -> Result<QueryResult> {
    let runtime = Handle::current();
    let stop = stop.child_token();
    let _cancel_on_drop = stop.clone().drop_guard();
    let record_counter = Arc::new(Mutex::new(RecordCounter::default()));
    let mut copy_chunks = {
        let record_counter = Arc::clone(&record_counter);
        move |writer: &mut dyn Write| -> Result<()> {
            while let Some(chunk) =
                runtime.block_on(stop.run_until_cancelled(chunks.next())).ok_or(QueryError::Interrupted)?
            {
                let chunk = chunk?;
                record_counter.lock().add_chunk(&chunk);
                writer.write_all(&chunk)?;
            }
            Ok(())
        }
    };
    let csv = if let Some(output) = output {
        engine.write_object(output, "text/csv; charset=utf-8", copy_chunks).await?;
        None
    } else {
        let spool_result = move || -> Result<_> {
            let mut file = SpooledTempFile::new(MAX_IN_MEMORY_RESULT_LEN);
            copy_chunks(&mut file)?;
            file.rewind()?;
            Ok(file)
        };
        Some(tokio::task::spawn_blocking(spool_result).await.map_err(convert_join_error)??)
    };
    // The first record is the header.
    let rows = record_counter.lock().record_count().saturating_sub(1);
    Ok(QueryResult {
        summary: QuerySummary { row_count: rows, output: output.map(Location::to_string), ..summary },
        csv,
    })
}
