//! Writes a run's resolved rows as a manifest, or as a shard's report.

use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::time::SystemTime;

use s3unpack_core::Result;
use s3unpack_store::{Attributes, Condition, ObjectInfo, ObjectRef};

use crate::output::{PublishedObject, WriteDecision, write_single_object};
use crate::provenance::Provenance;
use crate::report::{Outcome, Totals};
use crate::run::ArchiveRun;
use crate::state::{
    FORMAT_VERSION, ManifestHeader, ManifestRow, ResolvedRows, build_state_attributes, write_json_line,
};

pub(super) fn count_outcomes(run: &ArchiveRun, resolved_rows: &ResolvedRows) -> Totals {
    let mut totals = Totals::default();
    for row in resolved_rows.iter(&run.context.log.read_rows()) {
        totals.count(row.outcome, row.size);
    }
    totals
}

/// Writes the manifest to `object`, replacing the version with `loaded_etag`, which existed at the start of the run. If
/// another run has written `object` since, that manifest is kept if it has this run's identity. Otherwise this run
/// restarts.
pub(super) async fn write_manifest(
    run: &Arc<ArchiveRun>,
    object: ObjectRef,
    loaded_etag: Option<&str>,
    source_format: &str,
    resolved_rows: ResolvedRows,
) -> Result<PublishedObject> {
    let context = &run.context;
    let identity = context.identity;
    let provenance = Provenance {
        origin: identity.origin,
        member: identity.filters,
        job_id: context.job.id,
        ..Provenance::default()
    };
    let interrupt = Arc::clone(&context.interrupt);
    let loaded_etag = loaded_etag.map(str::to_owned);
    let decide_write = move |existing: Option<ObjectInfo>| {
        let is_equivalent =
            |existing: Provenance| existing.origin.matches(&provenance.origin) && existing.member == provenance.member;
        std::future::ready(match existing {
            None => Ok(WriteDecision::Write(Condition::Absent)),
            Some(existing) if Some(&existing.etag) == loaded_etag.as_ref() => {
                Ok(WriteDecision::Write(Condition::Matches(existing.etag)))
            }
            // Each manifest write triggers the user's loaders, so an equivalent manifest is not rewritten.
            Some(existing) if Provenance::from_object(&existing).is_some_and(is_equivalent) => {
                Ok(WriteDecision::Keep(PublishedObject {
                    outcome: Outcome::Unchanged,
                    size: 0,
                    crc32: 0,
                    etag: existing.etag,
                }))
            }
            Some(_) => Err(interrupt.mark_state_outdated()),
        })
    };
    let attributes = Attributes {
        metadata: run.build_metadata(None, &provenance),
        ..build_state_attributes("application/x-ndjson")
    };
    let write_lines = {
        let run = Arc::clone(run);
        let source_format = source_format.to_owned();
        move |output: &mut dyn Write| write_manifest_lines(&run, source_format, &resolved_rows, output)
    };
    write_single_object(run.write_context.clone(), object, attributes, decide_write, write_lines).await
}

fn write_manifest_lines(
    run: &ArchiveRun,
    source_format: String,
    resolved_rows: &ResolvedRows,
    output: &mut dyn Write,
) -> Result<()> {
    let mut output = BufWriter::with_capacity(64 << 10, output);
    write_json_line(&mut output, &build_header(run, source_format, resolved_rows))?;
    let mut next_index = 0;
    loop {
        // Rows are copied in batches, so that the log is not locked while the writer waits for an upload.
        let rows = resolved_rows.copy_batch(&run.context.log.read_rows(), &mut next_index, |_| true);
        if rows.is_empty() {
            return Ok(output.flush()?);
        }
        for (_, row) in rows {
            write_json_line(&mut output, &ManifestRow { is_unverified: false, ..row })?;
        }
    }
}

fn build_header(run: &ArchiveRun, source_format: String, resolved_rows: &ResolvedRows) -> ManifestHeader {
    let context = &run.context;
    let info = &run.opened.info;
    let mut header = ManifestHeader {
        format: FORMAT_VERSION,
        source: context.source.url.clone(),
        source_etag: info.etag.clone(),
        version_id: info.version_id.clone(),
        source_size: info.size,
        source_format,
        dest: context.job.dest.url(),
        options: context.job.options.get_manifest_options(),
        identity: context.identity,
        finish_time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        object_count: 0,
        byte_count: 0,
        row_count: 0,
        warnings: context.log.get_warnings(),
    };
    for row in resolved_rows.iter(&context.log.read_rows()) {
        header.row_count += 1;
        if row.is_present() {
            header.object_count += 1;
            header.byte_count = header.byte_count.saturating_add(row.size);
        }
    }
    header
}
