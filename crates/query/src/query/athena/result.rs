//! Streams the rows of a finished Athena query as CSV.
//!
//! Athena's own CSV file is read from S3 where possible, because GetQueryResults returns only 1,000 rows per call.

use aws_sdk_athena::Client;
use aws_sdk_athena::operation::get_query_results::GetQueryResultsOutput;
use aws_sdk_athena::types::{EncryptionOption, QueryExecution};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use s3unpack_core::Result;
use s3unpack_engine::Engine;
use s3unpack_store::{LocationRole, ObjectReader};

use crate::error::QueryError;
use crate::query::athena::error::classify_athena_error;
use crate::query::csv::CsvEncoder;
use crate::query::output::{CsvStream, convert_join_error};
use crate::query::script::Statement;

const RANGE_LEN: u64 = 8 << 20;
const MAX_CONCURRENT_RANGES: usize = 4;
const MAX_PAGE_SIZE: i32 = 1000;

pub(super) async fn stream_result(
    engine: &Engine,
    client: Client,
    statement: &Statement,
    execution: &QueryExecution,
) -> Result<CsvStream> {
    // The workgroup can override the requested configuration, so use the configuration that `execution` reports.
    let configuration = execution.result_configuration();
    let is_client_side_encrypted = configuration
        .and_then(|configuration| configuration.encryption_configuration())
        .is_some_and(|encryption| encryption.encryption_option == EncryptionOption::CseKms);
    match configuration.and_then(|configuration| configuration.output_location()) {
        Some(url) if url.starts_with("s3://") && url.ends_with(".csv") && !is_client_side_encrypted => {
            stream_result_file(engine, url).await
        }
        _ => Ok(stream_result_pages(client, execution, !statement.is_metadata_query())),
    }
}

async fn stream_result_file(engine: &Engine, url: &str) -> Result<CsvStream> {
    let object_ref = engine.open(&url.parse()?, LocationRole::Source).await?;
    let Some(info) = object_ref.store.head(&object_ref.key).await? else {
        return Err(QueryError::ResultFileNotFound { url: url.into() }.into());
    };
    let reader = ObjectReader::new(object_ref, info);
    let requests = stream::iter((0..reader.size).step_by(RANGE_LEN as usize)).map(move |start| {
        let reader = reader.clone();
        // Without a task, a slow consumer would not poll the response, which would then exceed the stall timeout.
        let task = tokio::spawn(async move { reader.read(start..reader.size.min(start + RANGE_LEN)).await });
        async { task.await.map_err(convert_join_error)? }
    });
    Ok(requests.buffered(MAX_CONCURRENT_RANGES).boxed())
}

/// If `may_have_header_row`, a first row that equals the column names is dropped.
fn stream_result_pages(client: Client, execution: &QueryExecution, may_have_header_row: bool) -> CsvStream {
    let request = client.get_query_results().set_query_execution_id(execution.query_execution_id.clone());
    let pages = stream::unfold(request.into_paginator().page_size(MAX_PAGE_SIZE).send(), |mut pages| async {
        pages.next().await.map(|page| (page, pages))
    });
    let action = format!("get the results of query {}", execution.query_execution_id().unwrap_or_default());
    let chunks = pages.enumerate().map(move |(page_index, page)| {
        let page = page.map_err(|error| classify_athena_error(&action, error))?;
        Ok(encode_page(&page, page_index == 0, may_have_header_row))
    });
    chunks.boxed()
}

fn encode_page(page: &GetQueryResultsOutput, is_first_page: bool, may_have_header_row: bool) -> Bytes {
    let Some(result_set) = page.result_set() else { return Bytes::new() };
    let columns = result_set.result_set_metadata().map_or(&[][..], |metadata| metadata.column_info());
    let column_names: Vec<_> = columns.iter().map(|column| Some(column.name())).collect();
    let mut encoder = CsvEncoder::default();
    if is_first_page && !column_names.is_empty() {
        encoder.write_row(column_names.iter().copied());
    }
    for (row_index, row) in result_set.rows().iter().enumerate() {
        let mut values: Vec<_> = row.data().iter().map(|datum| datum.var_char_value()).collect();
        if is_first_page && row_index == 0 && may_have_header_row && values == column_names {
            continue;
        }
        // DESCRIBE returns each row as one value, with padded fields separated by tabs.
        if let [Some(line)] = values[..]
            && column_names.len() > 1
        {
            values = line.splitn(column_names.len(), '\t').map(|value| Some(value.trim())).collect();
        }
        values.resize(values.len().max(column_names.len()), None);
        encoder.write_row(values);
    }
    encoder.into_bytes()
}
