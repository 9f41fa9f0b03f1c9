//! The rules that each write and deletion of a run must satisfy when it is executed.

use std::io::Read;

use bytes::Bytes;
use flate2::read::GzDecoder;
use s3sim::{Operation, Request, Response, StoredObject};
use serde_json::Value;

use super::archive::{BUCKET, DEST_PREFIX, Source};
use super::outputs::{Expansion, ExpectedOutput};
use super::state::{DestObject, Model, Provenance, RuleResult, RunId, RunRecord, Violation, check_rule, is_state_key};
use super::step::{FaultKind, MemberFilter};

/// Why a run may delete an output.
#[derive(Clone, Copy, PartialEq)]
enum DeletionReason {
    Pruned,
    SurplusSplitFile,
    Unverified,
    FailedMember,
}

/// Executes `request` for the run `run_id`, updates the model, and records any violation.
pub fn execute_checked_request(model: &mut Model, run_id: RunId, request: &Request) -> Response {
    let operation = Operation::from_request(request);
    let key = request.key.as_str();
    let existed = model.s3.get_object(BUCKET, key).is_some();
    let response = model.s3.execute_request(request);
    let is_success = response.status() < 300;
    let mut line = format!("    [{run_id}] {operation:?} {key} -> {}", response.status());
    if operation == Operation::PutObject && key.ends_with(".checkpoint") {
        line += &summarize_checkpoint(&request.get_body_text());
    }
    model.trace.push(line);
    if !is_success || !operation.is_write() {
        return response;
    }
    let result = match operation {
        Operation::PutObject | Operation::CopyObject | Operation::CompleteMultipartUpload if is_state_key(key) => {
            record_state_write(model, run_id, key);
            Ok(())
        }
        Operation::PutObject | Operation::CopyObject | Operation::CompleteMultipartUpload => {
            check_output_write(model, run_id, key)
        }
        Operation::CreateMultipartUpload => {
            model.increment_counter("outcome: multipart upload");
            Ok(())
        }
        Operation::UploadPart | Operation::UploadPartCopy | Operation::AbortMultipartUpload => Ok(()),
        Operation::DeleteObject if !existed => Ok(()),
        Operation::DeleteObject if is_state_key(key) => {
            record_state_deletion(model, run_id, key);
            Ok(())
        }
        Operation::DeleteObject if key.starts_with(DEST_PREFIX) => check_output_deletion(model, run_id, key),
        Operation::DeleteObject => check_source_deletion(model, run_id, key),
        _ => Err(Violation { rule: "the model supports every write operation", detail: format!("{operation:?}") }),
    };
    model.record_result(result);
    model.update_active_runs();
    response
}

fn summarize_checkpoint(json: &str) -> String {
    let checkpoint: Value = serde_json::from_str(json).unwrap_or_default();
    let format_row = |row: &Value| format!("{}:{}", row["key"], row["outcome"]).replace('"', "");
    let rows: Vec<_> = checkpoint["rows"].as_array().into_iter().flatten().map(format_row).collect();
    format!(" (lease: {}, rows: [{}])", !checkpoint["lease"].is_null(), rows.join(" "))
}

/// Returns the rows of a manifest with their complete keys, and its header.
pub fn parse_manifest(manifest: &StoredObject) -> (Value, Vec<(String, Value)>) {
    let bytes = manifest.to_bytes();
    let mut lines = serde_json::Deserializer::from_slice(&bytes).into_iter::<Value>().map(Result::unwrap);
    let header = lines.next().unwrap();
    (header, lines.filter_map(|row| Some((format!("{DEST_PREFIX}{}", row["key"].as_str()?), row))).collect())
}

/// Returns whether a manifest row describes an object of the manifest's version.
pub fn is_current_row(row: &Value) -> bool {
    matches!(row["outcome"].as_str(), Some("created" | "replaced" | "unchanged"))
}

fn record_state_write(model: &mut Model, run_id: RunId, key: &str) {
    model.state_writers.insert(key.into(), run_id);
    if let Some(source) = key.strip_suffix(".checkpoint").and_then(Source::from_suffix) {
        untrack_outputs_if_source_is_deleted(model, run_id, source);
    }
    let Some(source) = key.strip_suffix(".manifest.jsonl").and_then(Source::from_suffix) else { return };
    let (_, rows) = parse_manifest(&model.s3.get_object(BUCKET, key).unwrap());
    for (key, object) in &mut model.objects {
        let Some(provenance) = object.provenance.as_mut().filter(|provenance| provenance.source == source) else {
            continue;
        };
        provenance.is_current_in_manifest = rows.iter().any(|(row_key, row)| row_key == key && is_current_row(row));
        provenance.is_verified |= provenance.is_current_in_manifest;
        if rows.iter().any(|(row_key, _)| row_key == key) {
            provenance.was_in_manifest = true;
            provenance.is_untracked = false;
        }
    }
}

fn record_state_deletion(model: &mut Model, run_id: RunId, key: &str) {
    model.state_writers.remove(key);
    let Some(source) = key.strip_suffix(".checkpoint").and_then(Source::from_suffix) else { return };
    untrack_outputs_if_source_is_deleted(model, run_id, source);
    // Without --prune, the checkpoint can be deleted concurrently with a write of the manifest that then fails.
    let spec = model.runs[run_id].spec;
    let may_crash = spec.fault.is_some_and(|fault| matches!(fault.kind, FaultKind::Kill | FaultKind::AccessDenied));
    if may_crash && !spec.options.prune {
        model.mark_untracked(source, |provenance| !provenance.was_in_manifest && !provenance.output.is_corrupt);
    }
}

/// The checkpoint of a deleted source is discarded even if it is the only record of verified outputs.
fn untrack_outputs_if_source_is_deleted(model: &mut Model, run_id: RunId, source: Source) {
    if model.runs[run_id].absent_sources.contains(&source) {
        let has_manifest = model.has_manifest(source);
        model.mark_untracked(source, |provenance| {
            !(provenance.output.is_corrupt || (has_manifest && provenance.was_in_manifest))
        });
    }
}

fn has_expected_bytes(output: &ExpectedOutput, bytes: &[u8]) -> bool {
    if !output.is_gzip {
        return output.content == bytes;
    }
    let mut content = Vec::new();
    GzDecoder::new(bytes).read_to_end(&mut content).is_ok() && output.content == content
}

/// Identifies the object that `run_id` wrote to `key` by its metadata and its bytes.
fn identify_output(model: &Model, run_id: RunId, key: &str) -> Option<Provenance> {
    let run = &model.runs[run_id];
    let object = model.s3.get_object(BUCKET, key)?;
    let source = Source::from_suffix(object.headers.get("x-amz-meta-s3unpack-source")?)?;
    let version_etag = object.headers.get("x-amz-meta-s3unpack-version")?.clone();
    let bytes = Bytes::from(object.to_bytes());
    let is_match = |output: &&ExpectedOutput| {
        output.key == key
            && run.spec.options.filter.is_selected(&output.member_path)
            && has_expected_bytes(output, &bytes)
    };
    let output = run.expansions.get(&(source, version_etag.clone()))?.outputs.iter().rfind(is_match)?.clone();
    let is_verified = !output.is_provisional;
    Some(Provenance {
        source,
        version_etag,
        run_id,
        output,
        is_verified,
        was_in_manifest: false,
        is_current_in_manifest: false,
        is_untracked: false,
        has_etag_of_other_writer: false,
    })
}

fn check_output_write(model: &mut Model, run_id: RunId, key: &str) -> RuleResult {
    let Some(mut provenance) = identify_output(model, run_id, key) else {
        let bytes = model.s3.get_object(BUCKET, key).unwrap().to_bytes();
        let detail = format!("{key} contains {:.200}", bytes.escape_ascii().to_string());
        return Err(Violation { rule: "an output has the key and the bytes of a selected member", detail });
    };
    let source = provenance.source;
    let output = provenance.output.clone();
    let short_name = source.file_name();
    *model.trace.last_mut().unwrap() += &format!(" (from {short_name} {})", provenance.version_etag);
    let is_verified_or_provisional = output.is_provisional || !output.is_corrupt;
    check_rule(is_verified_or_provisional, "only a provisional output precedes its checksum", || key.into())?;
    match model.objects.get(key).cloned() {
        Some(existing) => {
            let is_same_version = existing
                .provenance
                .as_ref()
                .is_some_and(|earlier| earlier.source == source && earlier.version_etag == provenance.version_etag);
            check_rule(is_same_version || !output.is_corrupt, "corrupt data replaces nothing", || key.into())?;
            provenance.is_verified |= !is_same_version;
            provenance.has_etag_of_other_writer = existing.content == output.content
                && existing.provenance.as_ref().is_none_or(|earlier| earlier.source != source);
            check_replacement(model, run_id, &provenance, &existing)?;
            model.increment_counter("outcome: output replaced");
            if existing.content != output.content {
                model.record_removal(key, Some(source));
            }
        }
        None => {
            let is_recorded = model.recorded_outputs.get(&source).is_some_and(|recorded| recorded.keys.contains(key));
            let rule = "an event or a continuation does not restore a recorded output";
            check_rule(!is_recorded || !model.runs[run_id].is_isolated, rule, || key.into())?;
        }
    }
    model.revoke_removal_exemption(source, &output);
    model.runs[run_id].written_keys.insert((source, key.into()));
    model.objects.insert(key.into(), DestObject { content: output.content, provenance: Some(provenance) });
    Ok(())
}

fn check_replacement(model: &mut Model, run_id: RunId, new: &Provenance, existing: &DestObject) -> RuleResult {
    let run = &model.runs[run_id];
    let key = &new.output.key;
    let Some(earlier) = &existing.provenance else {
        return check_rule(run.spec.options.overwrite, "only --overwrite replaces a foreign object", || key.clone());
    };
    if earlier.source == new.source {
        return Ok(());
    }
    let is_sibling = !run.spec.options.layout.is_named && !run.absent_sources.contains(&earlier.source);
    // The guarantees state this exception for two siblings that replace one foreign object concurrently.
    let is_concurrent_overwrite = earlier.has_etag_of_other_writer && (earlier.run_id == run_id || !run.is_isolated);
    if run.spec.options.overwrite && (!is_sibling || is_concurrent_overwrite) {
        return Ok(());
    }
    let is_takeover = existing.content == new.output.content
        && earlier.output.is_provisional
        && (!earlier.is_current_in_manifest || run.sources_without_manifest.contains(&earlier.source));
    model.increment_counter("outcome: provisional output of another source taken over");
    check_rule(is_takeover, "an output of another source is not replaced", || {
        format!("{key} belongs to {}", earlier.source.file_name())
    })
}

fn find_deletion_reason(model: &Model, run: &RunRecord, provenance: &Provenance) -> Option<DeletionReason> {
    let Provenance { source, output, .. } = provenance;
    let filter = run.spec.options.filter;
    // Returns whether `expansion` lacks `output.key`, is valid, and has all of its selected outputs at DEST.
    let is_complete_replacement = |expansion: &Expansion| {
        let is_present = |output| !run.is_isolated || model.is_present_or_removed(*source, output);
        !expansion.has_final_key(&output.key)
            && expansion.is_valid(filter)
            && expansion.iter_final_outputs(filter).all(is_present)
    };
    let remakes_member = |expansion: &Expansion| {
        let is_replacement = |other: &ExpectedOutput| other.unsplit_key == output.unsplit_key && !other.is_corrupt;
        !expansion.has_final_key(&output.key) && expansion.iter_final_outputs(filter).any(is_replacement)
    };
    let has_expansion = |predicate: &dyn Fn(&Expansion) -> bool| {
        run.iter_expansions(*source).any(|(_, expansion)| predicate(expansion))
    };
    let may_have_failed = run.obstructed_sources.contains(source) || run.has_crashed();
    let is_current_version = run.expansions.contains_key(&(*source, provenance.version_etag.clone()));
    if output.is_corrupt {
        Some(DeletionReason::Unverified)
    } else if has_expansion(&remakes_member) {
        Some(DeletionReason::SurplusSplitFile)
    } else if run.spec.options.prune
        && filter.is_selected(&output.member_path)
        && has_expansion(&is_complete_replacement)
    {
        Some(DeletionReason::Pruned)
    } else if output.is_split_file() && is_current_version && may_have_failed {
        Some(DeletionReason::FailedMember)
    } else {
        (!provenance.is_verified).then_some(DeletionReason::Unverified)
    }
}

fn check_output_deletion(model: &mut Model, run_id: RunId, key: &str) -> RuleResult {
    let run = &model.runs[run_id];
    let Some(provenance) = model.objects.get(key).and_then(|object| object.provenance.clone()) else {
        return Err(Violation { rule: "a foreign object is not deleted", detail: key.into() });
    };
    let source = provenance.source;
    // A concurrent rollback can delete an object that was just adopted. The adopting run must then write it again.
    let has_other_source = run.spec.list_sources().iter().any(|other| *other != source);
    if provenance.has_etag_of_other_writer && model.runs[provenance.run_id].is_active && has_other_source {
        model.objects.remove(key);
        return Ok(());
    }
    let format_detail = || format!("{key} was written by run {} from {}", provenance.run_id, source.file_name());
    check_rule(run.spec.list_sources().contains(&source), "an output of another source is not deleted", format_detail)?;
    let Some(reason) = find_deletion_reason(model, run, &provenance) else {
        return Err(Violation { rule: "every deletion of an output is justified", detail: format_detail() });
    };
    model.increment_counter(match reason {
        DeletionReason::Pruned => "outcome: output pruned",
        DeletionReason::SurplusSplitFile => "outcome: surplus split file deleted",
        DeletionReason::Unverified => "outcome: output rolled back",
        DeletionReason::FailedMember => "outcome: split file of a failed member deleted",
    });
    // Another source may rely on an equal object only if that object was verified.
    if provenance.is_verified || matches!(reason, DeletionReason::Pruned | DeletionReason::SurplusSplitFile) {
        model.record_removal(key, Some(source));
    }
    if !provenance.was_in_manifest {
        model.restore_removal_exemption(source, &provenance.output);
    }
    if reason == DeletionReason::FailedMember {
        model.successes.remove(&source);
    }
    model.objects.remove(key);
    Ok(())
}

fn check_source_deletion(model: &mut Model, run_id: RunId, key: &str) -> RuleResult {
    model.increment_counter("outcome: source deleted");
    let source = Source::from_suffix(key).unwrap();
    let version = model.current_versions.remove(&source).unwrap();
    model.recorded_outputs.remove(&source);
    let run = &model.runs[run_id];
    let options = run.spec.options;
    let expansion = run.expansions.get(&(source, version.etag.clone()));
    let is_permitted = options.delete_source && options.filter == MemberFilter::None;
    let Some(expansion) = expansion.filter(|expansion| is_permitted && expansion.is_valid(options.filter)) else {
        return Err(Violation { rule: "only a valid source is deleted, with no filter", detail: key.into() });
    };
    for output in expansion.iter_final_outputs(options.filter) {
        let provenance = model.objects.get(&output.key).and_then(|object| object.provenance.as_ref());
        let belongs_to_other_source = provenance.is_some_and(|provenance| provenance.source != source);
        let is_confirmed = model.has_content(output) && !belongs_to_other_source;
        // A client can remove an output between its confirmation and the deletion of the source.
        let was_just_removed = !run.is_isolated && model.was_removed_since(source, output, run.start_trace_index);
        // Another source's `--overwrite` can also replace it in that interval.
        let is_later_overwrite = |writer_id: RunId| writer_id > run_id && model.runs[writer_id].spec.options.overwrite;
        let was_just_overwritten = provenance.is_some_and(|provenance| is_later_overwrite(provenance.run_id));
        let has_other_layout = run.sources_with_other_layout.contains(&source);
        check_rule(
            is_confirmed || was_just_removed || was_just_overwritten || has_other_layout,
            "a deleted source's members are at DEST",
            || format!("{} (belongs to another source: {belongs_to_other_source})", output.key),
        )?;
    }
    Ok(())
}
