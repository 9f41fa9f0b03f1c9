//! The model: the simulated bucket, and the history that the rules evaluate.
//!
//! Every change to the bucket is made under the model's lock, so the rules evaluate the changes in execution order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use s3sim::SimulatedS3;

use super::archive::{ArchiveSpec, BUCKET, DEST_PREFIX, Source};
use super::outputs::{Expansion, ExpectedOutput};
use super::step::{FaultKind, OutputLayout, RunSpec, TriggerSpec};

/// A lease that is older than S3's maximum clock skew of 15 minutes has expired on any machine.
const EXPIRED_LEASE_AGE: Duration = Duration::from_secs(17 * 60);

/// An index into [`Model::runs`].
pub type RunId = usize;

pub struct Violation {
    pub rule: &'static str,
    pub detail: String,
}

pub type RuleResult = Result<(), Violation>;

/// Returns a violation of `rule` unless `condition` is true.
pub fn check_rule(condition: bool, rule: &'static str, format_detail: impl FnOnce() -> String) -> RuleResult {
    if condition { Ok(()) } else { Err(Violation { rule, detail: format_detail() }) }
}

pub struct SourceVersion {
    /// The ETag, without quotes.
    pub etag: String,
    pub archive: ArchiveSpec,
    bytes: Bytes,
}

/// An object under DEST that is not state.
#[derive(Clone)]
pub struct DestObject {
    /// The content, decompressed if a run wrote it with `--to gzip`.
    pub content: Bytes,
    /// `None` for a foreign object.
    pub provenance: Option<Provenance>,
}

#[derive(Clone)]
pub struct Provenance {
    pub source: Source,
    pub version_etag: String,
    pub run_id: RunId,
    pub output: ExpectedOutput,
    /// The output is known to be verified: a manifest listed it, or it replaced another object.
    pub is_verified: bool,
    pub was_in_manifest: bool,
    /// The latest manifest of the source listed the output as current, rather than as stale.
    pub is_current_in_manifest: bool,
    /// Later runs need not find the output, because its only record is the state of an abandoned shard, or a checkpoint
    /// that was legitimately deleted.
    pub is_untracked: bool,
    /// The output replaced another writer's object with equal bytes, so that object's ETag still matches.
    pub has_etag_of_other_writer: bool,
}

/// Records that a client or another source legitimately deleted or replaced an object.
pub struct RemovalRecord {
    key: String,
    content: Bytes,
    /// The sources that need not have this output. A source is removed when it writes the output again.
    exempt_sources: BTreeSet<Source>,
    trace_index: usize,
}

pub struct RunRecord {
    pub spec: RunSpec,
    pub event_etag: Option<String>,
    pub start_trace_index: usize,
    pub is_active: bool,
    /// No other run and no client acted while this run was active.
    pub is_isolated: bool,
    pub injected_fault: Option<FaultKind>,
    /// The run was suspended for longer than its lease.
    pub has_lost_lease: bool,
    /// A stopped prefix job's listing state existed when the run started.
    pub continues_listing: bool,
    /// The outputs of each version that was current while the run was active, by source and ETag.
    pub expansions: BTreeMap<(Source, String), Arc<Expansion>>,
    /// The sources that did not exist at some time while the run was active.
    pub absent_sources: BTreeSet<Source>,
    /// The sources that had no manifest at some time while the run was active.
    pub sources_without_manifest: BTreeSet<Source>,
    /// The sources for which another writer's object was at the key of an output at some time.
    pub obstructed_sources: BTreeSet<Source>,
    /// The sources that an overlapping run expanded with another layout.
    pub sources_with_other_layout: BTreeSet<Source>,
    pub written_keys: BTreeSet<(Source, String)>,
}

impl RunRecord {
    pub fn iter_expansions(&self, source: Source) -> impl Iterator<Item = (&str, &Expansion)> {
        let entries = self.expansions.iter().filter(move |((other, _), _)| *other == source);
        entries.map(|((_, etag), expansion)| (etag.as_str(), &**expansion))
    }

    /// Returns whether an injected fault may have prevented the run from recording or cleaning up its work.
    pub fn has_crashed(&self) -> bool {
        matches!(self.injected_fault, Some(FaultKind::Kill | FaultKind::AccessDenied))
    }
}

/// A success whose outputs must remain until the source or the layout changes.
pub struct ReportedSuccess {
    pub run_id: RunId,
    pub expansion: Arc<Expansion>,
}

/// The outputs that a finished or stopped run must have recorded in its manifest or checkpoint.
pub struct RecordedOutputs {
    pub run_id: RunId,
    pub keys: BTreeSet<String>,
}

#[derive(Default)]
pub struct Model {
    pub s3: SimulatedS3,
    /// Every upload of each source, oldest first.
    pub uploads: BTreeMap<Source, Vec<Arc<SourceVersion>>>,
    pub current_versions: BTreeMap<Source, Arc<SourceVersion>>,
    pub objects: BTreeMap<String, DestObject>,
    /// The last writer of each state object.
    pub state_writers: BTreeMap<String, RunId>,
    pub runs: Vec<RunRecord>,
    pub successes: BTreeMap<Source, ReportedSuccess>,
    pub recorded_outputs: BTreeMap<Source, RecordedOutputs>,
    removals: Vec<RemovalRecord>,
    pub counters: BTreeMap<&'static str, u64>,
    /// One line for each step, request and report.
    pub trace: Vec<String>,
    pub first_violation: Option<Violation>,
}

pub fn is_state_key(key: &str) -> bool {
    key.contains("_s3unpack/")
}

impl Model {
    pub fn increment_counter(&mut self, name: &'static str) {
        *self.counters.entry(name).or_default() += 1;
    }

    pub fn record_result(&mut self, result: RuleResult) {
        if let (Err(violation), None) = (result, &self.first_violation) {
            self.trace.push(format!("VIOLATION of \"{}\": {}", violation.rule, violation.detail));
            self.first_violation = Some(violation);
        }
    }

    pub fn has_active_run(&self) -> bool {
        self.runs.iter().any(|run| run.is_active)
    }

    pub fn has_manifest(&self, source: Source) -> bool {
        self.state_writers.contains_key(&source.to_manifest_key())
    }

    pub fn has_shard_state(&self, source: Source) -> bool {
        !self.s3.list_keys(BUCKET, &(source.to_state_prefix() + "shard-")).is_empty()
    }

    /// Marks the outputs of `source` for which `predicate` returns true as untracked.
    pub fn mark_untracked(&mut self, source: Source, predicate: impl Fn(&Provenance) -> bool) {
        for provenance in self.objects.values_mut().filter_map(|object| object.provenance.as_mut()) {
            provenance.is_untracked |= provenance.source == source && predicate(provenance);
        }
    }

    pub fn has_content(&self, output: &ExpectedOutput) -> bool {
        self.objects.get(&output.key).is_some_and(|object| object.content == output.content)
    }

    /// Returns whether a client or another source removed `output` at or after `trace_index`.
    pub fn was_removed_since(&self, source: Source, output: &ExpectedOutput, trace_index: usize) -> bool {
        self.removals.iter().any(|removal| {
            removal.key == output.key
                && removal.trace_index >= trace_index
                && removal.exempt_sources.contains(&source)
                && removal.content == output.content
        })
    }

    pub fn is_present_or_removed(&self, source: Source, output: &ExpectedOutput) -> bool {
        self.has_content(output) || self.was_removed_since(source, output, 0)
    }

    pub fn was_key_removed(&self, key: &str) -> bool {
        self.removals.iter().any(|removal| removal.key == key)
    }

    /// Exempts every source except `remover` from having the object that is at `key` now.
    pub fn record_removal(&mut self, key: &str, remover: Option<Source>) {
        let Some(object) = self.objects.get(key) else { return };
        self.removals.push(RemovalRecord {
            key: key.into(),
            content: object.content.clone(),
            exempt_sources: Source::ALL.into_iter().filter(|source| Some(*source) != remover).collect(),
            trace_index: self.trace.len(),
        });
    }

    /// Undoes [`Self::revoke_removal_exemption`] after the rollback of an output that a run had restored.
    pub fn restore_removal_exemption(&mut self, source: Source, output: &ExpectedOutput) {
        for removal in &mut self.removals {
            if removal.key == output.key && removal.content == output.content {
                removal.exempt_sources.insert(source);
            }
        }
    }

    pub fn revoke_removal_exemption(&mut self, source: Source, output: &ExpectedOutput) {
        for removal in &mut self.removals {
            if removal.key == output.key && removal.content == output.content {
                removal.exempt_sources.remove(&source);
            }
        }
    }

    pub fn upload_archive(&mut self, source: Source, archive: &ArchiveSpec) {
        let bytes = Bytes::from(archive.encode(source));
        let scratch_key = "scratch";
        self.s3.put_object(BUCKET, scratch_key, bytes.clone());
        let etag = self.s3.get_object(BUCKET, scratch_key).unwrap().etag().trim_matches('"').to_owned();
        self.s3.delete_object(BUCKET, scratch_key);
        // The simulator's ETag is a CRC-32, which is equal for all uncompressed gzip streams of one length.
        let is_collision = |version: &Arc<SourceVersion>| version.etag == etag && version.bytes != bytes;
        if !self.uploads.entry(source).or_default().iter().any(is_collision) {
            self.upload_version(source, Arc::new(SourceVersion { etag, archive: archive.clone(), bytes }));
        }
    }

    pub fn upload_version(&mut self, source: Source, version: Arc<SourceVersion>) {
        self.trace.push(format!("upload {} with ETag {}: {:?}", source.file_name(), version.etag, version.archive));
        self.s3.put_object(BUCKET, &source.to_key(), version.bytes.clone());
        self.uploads.entry(source).or_default().push(Arc::clone(&version));
        self.current_versions.insert(source, version);
        self.successes.remove(&source);
        self.recorded_outputs.remove(&source);
        self.record_client_action();
    }

    pub fn delete_source(&mut self, source: Source) {
        self.trace.push(format!("delete {}", source.file_name()));
        self.s3.delete_object(BUCKET, &source.to_key());
        self.current_versions.remove(&source);
        self.recorded_outputs.remove(&source);
        self.record_client_action();
    }

    pub fn consume_output(&mut self, key: &str) {
        self.trace.push(format!("consume {key}"));
        self.record_removal(key, None);
        self.objects.remove(key);
        self.s3.delete_object(BUCKET, key);
        self.record_client_action();
    }

    pub fn put_foreign_object(&mut self, source: Source, layout: OutputLayout, output_index: usize, is_equal: bool) {
        let Some(version) = self.current_versions.get(&source) else { return };
        let outputs = Expansion::new(source, &version.archive, layout).outputs;
        let output = &outputs[output_index % outputs.len()];
        // An equal object has the same ETag, so no precondition of a paused request could detect it.
        let is_equal = is_equal && !output.is_gzip && !self.has_active_run();
        let content = if is_equal { output.content.clone() } else { format!("foreign {}", self.trace.len()).into() };
        self.trace.push(format!("put a foreign object at {} (equal content: {is_equal})", output.key));
        self.record_removal(&output.key, None);
        self.s3.put_object(BUCKET, &output.key, content.clone());
        self.objects.insert(output.key.clone(), DestObject { content, provenance: None });
        self.record_client_action();
    }

    pub fn expire_lease(&self, checkpoint_key: &str) {
        self.s3.set_last_modified(BUCKET, checkpoint_key, SystemTime::now() - EXPIRED_LEASE_AGE);
    }

    fn record_client_action(&mut self) {
        for run in self.runs.iter_mut().filter(|run| run.is_active) {
            run.is_isolated = false;
        }
        self.update_active_runs();
    }

    pub fn start_run(&mut self, spec: RunSpec) -> RunId {
        let run_id = self.runs.len();
        let event_etag = match (spec.trigger, spec.source.and_then(|source| self.uploads.get(&source))) {
            (TriggerSpec::Event { upload_age }, Some(uploads)) => {
                Some(uploads[(uploads.len() - 1).saturating_sub(upload_age)].etag.clone())
            }
            _ => None,
        };
        let etag_text = event_etag.as_ref().map_or(String::new(), |etag| format!(" (ETag {etag})"));
        self.trace.push(format!("run {run_id}: {spec}{etag_text}"));
        let mut run = RunRecord {
            spec,
            event_etag,
            start_trace_index: self.trace.len(),
            is_active: true,
            is_isolated: !self.has_active_run(),
            injected_fault: None,
            has_lost_lease: false,
            continues_listing: spec.source.is_none()
                && self.list_state_keys().iter().any(|key| key.contains(".listing")),
            expansions: BTreeMap::new(),
            absent_sources: BTreeSet::new(),
            sources_without_manifest: BTreeSet::new(),
            obstructed_sources: BTreeSet::new(),
            sources_with_other_layout: BTreeSet::new(),
            written_keys: BTreeSet::new(),
        };
        for other_run in self.runs.iter_mut().filter(|other_run| other_run.is_active) {
            other_run.is_isolated = false;
            if other_run.spec.options.layout != spec.options.layout {
                other_run.sources_with_other_layout.extend(spec.list_sources());
                run.sources_with_other_layout.extend(other_run.spec.list_sources());
            }
        }
        for source in spec.list_sources() {
            self.discard_outdated_expectations(source, &run);
            let is_sharded = spec.source.is_some() && spec.shard_index.is_some();
            // Shards and an unsharded run do not read each other's active state.
            let ignores_state =
                if is_sharded { !run.is_isolated } else { self.has_shard_state(source) && !self.has_manifest(source) };
            if ignores_state {
                self.mark_untracked(source, |provenance| !(is_sharded && provenance.output.is_corrupt));
            }
            if self.may_resume_conflict(source) {
                run.obstructed_sources.insert(source);
            }
        }
        self.runs.push(run);
        self.update_active_runs();
        run_id
    }

    /// Returns whether a checkpoint of `source` may record a conflict, which the run that continues it reports again.
    fn may_resume_conflict(&self, source: Source) -> bool {
        self.state_writers.iter().any(|(key, writer_id)| {
            let writer = &self.runs[*writer_id];
            let was_interrupted = writer.injected_fault.is_some_and(|fault| fault != FaultKind::LostResponse);
            key.starts_with(&source.to_state_prefix())
                && key.ends_with(".checkpoint")
                && was_interrupted
                && writer.obstructed_sources.contains(&source)
        })
    }

    /// Discards the expectations for `source` that `run` may invalidate: the outputs of another layout, and the records
    /// of another job.
    fn discard_outdated_expectations(&mut self, source: Source, run: &RunRecord) {
        let options = run.spec.options;
        let get_options = |run_id: RunId| self.runs[run_id].spec.options;
        if self.successes.get(&source).is_some_and(|success| get_options(success.run_id).layout != options.layout) {
            self.successes.remove(&source);
        }
        let is_same_job = |recorded: &RecordedOutputs| {
            let earlier_options = get_options(recorded.run_id);
            earlier_options.layout == options.layout && earlier_options.filter == options.filter
        };
        let may_restore = run.spec.trigger == TriggerSpec::Request || run.spec.shard_index.is_some();
        if may_restore || !run.is_isolated || !self.recorded_outputs.get(&source).is_some_and(is_same_job) {
            self.recorded_outputs.remove(&source);
        }
    }

    pub fn list_state_keys(&self) -> Vec<String> {
        self.s3.list_keys(BUCKET, &format!("{DEST_PREFIX}_s3unpack/"))
    }

    /// Records the current state of the bucket as observable in the `RunRecord` of each active run.
    pub fn update_active_runs(&mut self) {
        let sources_without_manifest: Vec<_> =
            Source::ALL.into_iter().filter(|source| !self.has_manifest(*source)).collect();
        for run in self.runs.iter_mut().filter(|run| run.is_active) {
            run.sources_without_manifest.extend(&sources_without_manifest);
            for source in Source::ALL {
                let Some(version) = self.current_versions.get(&source) else {
                    run.absent_sources.insert(source);
                    continue;
                };
                if run.spec.source.is_none_or(|run_source| run_source == source) {
                    let expand = || Arc::new(Expansion::new(source, &version.archive, run.spec.options.layout));
                    run.expansions.entry((source, version.etag.clone())).or_insert_with(expand);
                }
            }
            for ((source, _), expansion) in &run.expansions {
                let is_obstructed = |output: &ExpectedOutput| {
                    self.objects.get(&output.key).is_some_and(|object| {
                        let is_replaceable = match &object.provenance {
                            Some(provenance) => provenance.source == *source,
                            None => run.spec.options.overwrite,
                        };
                        // Two gzip encoders can produce different bytes for the same content.
                        !is_replaceable && (output.is_gzip || object.content != output.content)
                    })
                };
                if expansion.outputs.iter().any(is_obstructed) {
                    run.obstructed_sources.insert(*source);
                }
            }
        }
    }
}
