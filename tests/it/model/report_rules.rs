//! The rules that a run's reports, and the bucket at the end of the run, must satisfy.

use std::collections::BTreeMap;
use std::sync::Arc;

use s3unpack::{ArchiveReport, ArchiveStatus, Error, ErrorKind, Report};

use super::archive::{BUCKET, Source};
use super::outputs::Expansion;
use super::state::{
    Model, Provenance, RecordedOutputs, ReportedSuccess, RuleResult, RunId, RunRecord, Violation, check_rule,
};
use super::step::{FaultKind, MemberFilter, TriggerSpec};
use super::write_rules::{is_current_row, parse_manifest};

/// Ends the run `run_id` in the model, and records any violation.
pub fn check_finished_run(
    model: &mut Model,
    run_id: RunId,
    result: &Result<Report, Error>,
    archives: &[ArchiveReport],
) {
    for archive in archives {
        let error = archive.error.as_ref().map_or(String::new(), |error| format!(" {:?}: {error}", error.kind()));
        model.trace.push(format!("    [{run_id}] reports {:?} for {}{error}", archive.status, archive.source));
    }
    if let Err(error) = result {
        model.trace.push(format!("    [{run_id}] fails with {:?}: {error}", error.kind()));
    }
    model.runs[run_id].is_active = false;
    let result = match result {
        Ok(report) => check_reports(model, run_id, report, archives),
        Err(error) => check_job_error(&model.runs[run_id], error),
    };
    model.record_result(result);
}

fn check_job_error(run: &RunRecord, error: &Error) -> RuleResult {
    let options = run.spec.options;
    let may_fan_out = options.layout.is_nested || options.layout.split_row_count.is_some();
    let is_explained = match error.kind() {
        ErrorKind::Usage => options.prune && options.filter != MemberFilter::None && may_fan_out,
        ErrorKind::NotFound => {
            !run.spec.is_event() && run.spec.list_sources().iter().all(|source| run.absent_sources.contains(source))
        }
        ErrorKind::Stopped => run.injected_fault == Some(FaultKind::Stop),
        _ => run.has_crashed(),
    };
    check_rule(is_explained, "a job's error kind has a matching cause", || format!("{:?}: {error}", error.kind()))
}

fn check_reports(model: &mut Model, run_id: RunId, report: &Report, archives: &[ArchiveReport]) -> RuleResult {
    let mut archives_by_source = BTreeMap::new();
    for archive in archives {
        match (Source::from_suffix(&archive.source), &archive.error) {
            (Some(source), _) => _ = archives_by_source.insert(source, archive),
            (None, Some(error)) => check_job_error(&model.runs[run_id], error)?,
            (None, None) => {}
        }
    }
    let run = &model.runs[run_id];
    let spec = run.spec;
    let is_interrupted = run.has_crashed() || run.injected_fault == Some(FaultKind::Stop);
    let is_clean = run.is_isolated && !is_interrupted && spec.shard_index.is_none();
    for source in spec.list_sources() {
        let status = archives_by_source.get(&source).map(|archive| archive.status);
        match archives_by_source.get(&source) {
            Some(archive) => check_archive_report(model, run_id, source, archive)?,
            None if report.is_success() => check_unreported_source(model, run_id, source)?,
            None => {}
        }
        update_recorded_outputs(model, run_id, source, status);
        let is_absent = !model.current_versions.contains_key(&source);
        let is_finished = matches!(status, Some(ArchiveStatus::Expanded | ArchiveStatus::Unchanged));
        if is_clean && (is_absent || is_finished || status == Some(ArchiveStatus::Failed)) {
            check_cleanup(model, source, is_absent || is_finished)?;
        }
    }
    if is_clean && spec.source.is_none() && report.is_success() {
        let listing_key = model.state_writers.iter().find(|(key, writer)| {
            let writer_spec = model.runs[**writer].spec;
            key.contains(".listing") && writer_spec.options == spec.options && writer_spec.shard_index.is_none()
        });
        check_rule(listing_key.is_none(), "a finished prefix job deletes its listing", || format!("{listing_key:?}"))?;
    }
    Ok(())
}

/// A successful prefix job may omit a source only if it is assigned to another shard, or an earlier run finished it.
fn check_unreported_source(model: &mut Model, run_id: RunId, source: Source) -> RuleResult {
    let run = &model.runs[run_id];
    if run.absent_sources.contains(&source) || run.spec.shard_index.is_some() {
        return Ok(());
    }
    check_rule(run.continues_listing, "every source is reported", || source.file_name().into())?;
    model.increment_counter("outcome: archive skipped by a listing");
    check_success(model, run_id, source)
}

fn check_archive_report(model: &mut Model, run_id: RunId, source: Source, archive: &ArchiveReport) -> RuleResult {
    let run = &model.runs[run_id];
    let format_detail = || source.file_name().to_owned();
    match archive.status {
        ArchiveStatus::Expanded | ArchiveStatus::Unchanged => {
            model.increment_counter("outcome: success");
            check_success(model, run_id, source)?;
            check_stale_outputs(model, run_id, source)
        }
        ArchiveStatus::ShardDone => {
            check_rule(run.spec.shard_index.is_some(), "only a shard is partial", format_detail)
        }
        ArchiveStatus::Skipped => {
            let is_late_event = run
                .iter_expansions(source)
                .any(|(etag, _)| run.event_etag.as_ref().is_some_and(|event_etag| event_etag != etag));
            let is_explained = is_late_event || run.absent_sources.contains(&source);
            check_rule(is_explained, "only a deleted or replaced source is skipped", format_detail)
        }
        ArchiveStatus::Stopped => {
            let was_stopped = run.injected_fault == Some(FaultKind::Stop);
            model.increment_counter("outcome: stopped");
            check_rule(was_stopped, "a run stops only on request", format_detail)
        }
        ArchiveStatus::Failed => check_failure(model, run_id, source, archive.error.as_ref().unwrap()),
    }
}

fn check_failure(model: &mut Model, run_id: RunId, source: Source, error: &Error) -> RuleResult {
    let run = &model.runs[run_id];
    let was_absent = run.absent_sources.contains(&source);
    let has_changed = !run.is_isolated && (was_absent || run.iter_expansions(source).count() > 1);
    let is_corrupt = run.iter_expansions(source).any(|(_, expansion)| !expansion.is_valid(MemberFilter::None));
    let (counter, is_explained) = match error.kind() {
        ErrorKind::Corrupt => ("outcome: corrupt", is_corrupt),
        ErrorKind::Conflict => ("outcome: conflict", run.obstructed_sources.contains(&source)),
        ErrorKind::SourceChanged => ("outcome: source changed", has_changed),
        ErrorKind::NotFound => ("outcome: source not found", was_absent && !run.spec.is_event()),
        _ => ("outcome: other failure", false),
    };
    let is_explained = is_explained || (run.has_crashed() && error.kind() != ErrorKind::Internal);
    model.increment_counter(counter);
    check_rule(is_explained, "an archive's error kind has a matching cause", || format!("{:?}: {error}", error.kind()))
}

/// Returns the expansion of `source` if only one version existed while `run` was active.
fn find_only_expansion(run: &RunRecord, source: Source) -> Option<Arc<Expansion>> {
    let mut entries = run.expansions.iter().filter(|((other, _), _)| *other == source);
    let (_, expansion) = entries.next()?;
    entries.next().is_none().then(|| Arc::clone(expansion))
}

fn check_success(model: &mut Model, run_id: RunId, source: Source) -> RuleResult {
    let run = &model.runs[run_id];
    let filter = run.spec.options.filter;
    let has_valid_version = run.iter_expansions(source).any(|(_, expansion)| expansion.is_valid(filter));
    check_rule(has_valid_version, "a corrupt or missing source does not succeed", || source.file_name().into())?;
    let Some(expansion) = find_only_expansion(run, source) else { return Ok(()) };
    if run.is_isolated {
        let must_restore =
            run.spec.trigger == TriggerSpec::Request && run.spec.shard_index.is_none() && !run.continues_listing;
        let earliest_removal = if must_restore { run.start_trace_index } else { 0 };
        let mut has_missing_output = false;
        for output in expansion.iter_final_outputs(filter).filter(|output| !model.has_content(output)) {
            let was_removed = model.was_removed_since(source, output, earliest_removal);
            check_rule(was_removed, "success means that every selected member is at DEST", || output.key.clone())?;
            has_missing_output = true;
        }
        let lacks_manifest = run.spec.has_manifest(source) && !run.continues_listing && !model.has_manifest(source);
        check_rule(!lacks_manifest, "a successful run has a manifest", || source.file_name().into())?;
        if has_missing_output {
            let counter = if must_restore {
                "outcome: equal output removed by a sibling"
            } else {
                "outcome: consumed output not restored"
            };
            model.increment_counter(counter);
        }
    }
    if !model.runs[run_id].sources_with_other_layout.contains(&source) {
        model.successes.insert(source, ReportedSuccess { run_id, expansion });
    }
    Ok(())
}

/// After a success, the manifest lists every other output of the source as stale, and `--prune` has deleted those whose
/// member the filter selects.
fn check_stale_outputs(model: &Model, run_id: RunId, source: Source) -> RuleResult {
    let run = &model.runs[run_id];
    let manifest = model.s3.get_object(BUCKET, &source.to_manifest_key());
    let Some(manifest) = manifest.filter(|_| run.is_isolated && !run.has_crashed() && run.spec.has_manifest(source))
    else {
        return Ok(());
    };
    let (_, rows) = parse_manifest(&manifest);
    for (key, object) in &model.objects {
        let Some(provenance) = object.provenance.as_ref().filter(|provenance| provenance.source == source) else {
            continue;
        };
        let row = rows.iter().filter(|(row_key, _)| row_key == key).map(|(_, row)| row);
        if row.clone().any(is_current_row) || may_be_unlisted(model, provenance) {
            continue;
        }
        let detail = format!("{key} was written by run {}", provenance.run_id);
        if row.count() == 0 {
            return Err(Violation { rule: "a manifest lists the stale outputs of its source", detail });
        }
        if run.spec.options.prune && run.spec.options.filter.is_selected(&provenance.output.member_path) {
            return Err(Violation { rule: "--prune deletes the stale outputs that the filter selects", detail });
        }
    }
    Ok(())
}

/// Returns whether the guarantees allow that no manifest or checkpoint lists an output.
fn may_be_unlisted(model: &Model, provenance: &Provenance) -> bool {
    let writer = &model.runs[provenance.run_id];
    // A run does not record a verified output in advance if --prune is off, or if it is the only output of a stream.
    let is_recorded_in_advance =
        provenance.output.is_provisional || (writer.spec.options.prune && provenance.source != Source::Gz);
    let may_precede_checkpoint = writer.has_crashed() && !is_recorded_in_advance;
    let was_never_listed = !provenance.was_in_manifest
        && (!writer.spec.has_manifest(provenance.source) || !writer.is_isolated || may_precede_checkpoint);
    was_never_listed || provenance.is_untracked
}

/// Checks that no unverified output or upload of `source` remains, nor a checkpoint if `is_finished`.
fn check_cleanup(model: &Model, source: Source, is_finished: bool) -> RuleResult {
    let provenances = model.objects.values().filter_map(|object| object.provenance.as_ref());
    for provenance in provenances.filter(|provenance| provenance.source == source) {
        check_rule(
            !provenance.output.is_corrupt || provenance.is_untracked || model.runs[provenance.run_id].has_lost_lease,
            "no unverified output remains after a clean run",
            || format!("{} was written by run {}", provenance.output.key, provenance.run_id),
        )?;
    }
    let has_shard_state = model.has_shard_state(source);
    for upload in model.s3.export_uploads() {
        let upload_source = upload.headers.get("x-amz-meta-s3unpack-source").and_then(|url| Source::from_suffix(url));
        check_rule(upload_source != Some(source) || has_shard_state, "no upload remains after a clean run", || {
            upload.key.clone()
        })?;
    }
    for key in model.s3.list_keys(BUCKET, &source.to_state_prefix()) {
        let is_permitted = !is_finished || key == source.to_manifest_key() || key.contains(".shard-");
        check_rule(is_permitted, "no checkpoint remains after a clean run", || key.clone())?;
    }
    Ok(())
}

fn update_recorded_outputs(model: &mut Model, run_id: RunId, source: Source, status: Option<ArchiveStatus>) {
    let mut keys = model.recorded_outputs.remove(&source).map(|recorded| recorded.keys).unwrap_or_default();
    let run = &model.runs[run_id];
    let is_recording = run.is_isolated && !run.has_crashed() && run.spec.shard_index.is_none();
    let Some(expansion) = find_only_expansion(run, source).filter(|_| is_recording && run.spec.has_manifest(source))
    else {
        return;
    };
    let final_keys = expansion.iter_final_outputs(run.spec.options.filter).map(|output| output.key.clone());
    match status {
        Some(ArchiveStatus::Expanded | ArchiveStatus::Unchanged) => keys.extend(final_keys),
        Some(ArchiveStatus::Stopped) => {
            // A later member with the same path is a new output, so a continuation must write it.
            let is_repeated =
                |key: &str| expansion.outputs.iter().any(|output| output.is_superseded && output.key == key);
            keys.extend(
                final_keys.filter(|key| run.written_keys.contains(&(source, key.clone())) && !is_repeated(key)),
            );
        }
        _ => return,
    }
    model.recorded_outputs.insert(source, RecordedOutputs { run_id, keys });
}
