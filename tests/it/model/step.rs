//! The steps of a sequence. Every step is valid in every state, so a sequence can be shrunk by removing steps.

use std::fmt;

use super::archive::{ArchiveSpec, Source};

#[derive(Clone, Debug)]
pub enum Step {
    Upload(Source, ArchiveSpec),
    /// Uploads an earlier version again. The index is taken modulo the version count, and the output indexes below
    /// modulo the output count.
    Revert(Source, usize),
    DeleteSource(Source),
    /// A loader deletes the output with this index, or every output.
    ConsumeOutput(Option<usize>),
    /// Another client writes to the key of an output of `source`, with equal or different content.
    PutForeignObject {
        source: Source,
        layout: OutputLayout,
        output_index: usize,
        is_equal: bool,
    },
    Run(RunSpec),
    /// Resumes the paused run, and waits until it finishes.
    Resume,
}

/// The options that determine the keys and the bytes of outputs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OutputLayout {
    /// True if SOURCE is one object and there is no source prefix.
    pub is_named: bool,
    pub key_template: Option<&'static str>,
    /// The number of rows in a split file.
    pub split_row_count: Option<usize>,
    pub is_gzip: bool,
    pub is_nested: bool,
}

/// A member filter with the glob [`MemberFilter::GLOB`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MemberFilter {
    #[default]
    None,
    Include,
    Exclude,
}

impl MemberFilter {
    pub const GLOB: &str = "*q*";

    pub fn is_selected(self, member_path: &str) -> bool {
        match self {
            Self::None => true,
            Self::Include => member_path.contains('q'),
            Self::Exclude => !member_path.contains('q'),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RunOptions {
    pub layout: OutputLayout,
    pub filter: MemberFilter,
    pub overwrite: bool,
    pub prune: bool,
    pub delete_source: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TriggerSpec {
    Request,
    Continuation,
    EventWithoutEtag,
    /// An event with the ETag of the upload that preceded the latest by this many uploads.
    Event {
        upload_age: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    /// No further request of the run has an effect.
    Kill,
    /// The run's stop token is cancelled.
    Stop,
    LostResponse,
    /// One request is rejected with `AccessDenied`.
    AccessDenied,
    /// Every request of the run is blocked until the run is resumed.
    Pause,
    /// One request is blocked until the run is resumed.
    Delay,
}

#[derive(Clone, Copy, Debug)]
pub struct FaultSpec {
    pub kind: FaultKind,
    /// The number of counted requests that precede the fault.
    pub request_index: usize,
    pub counts_only_writes: bool,
    /// The fault occurs between the execution of the request and its response.
    pub is_after_execution: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct RunSpec {
    /// `None` means the prefix that contains every source.
    pub source: Option<Source>,
    pub has_source_prefix: bool,
    pub trigger: TriggerSpec,
    /// The index of one of two shards.
    pub shard_index: Option<u32>,
    pub options: RunOptions,
    pub fault: Option<FaultSpec>,
    /// If true, the lease of a paused run has expired. Otherwise the paused run is resumed when the new run reads the
    /// lease.
    pub finds_lease_expired: bool,
}

impl RunSpec {
    pub fn list_sources(&self) -> Vec<Source> {
        self.source.map_or(Source::ALL.to_vec(), |source| vec![source])
    }

    pub fn is_event(&self) -> bool {
        matches!(self.trigger, TriggerSpec::EventWithoutEtag | TriggerSpec::Event { .. })
    }

    /// Returns whether a success for `source` writes a manifest.
    pub fn has_manifest(&self, source: Source) -> bool {
        let layout = self.options.layout;
        let may_fan_out = layout.is_gzip || layout.is_nested || layout.split_row_count.is_some();
        source != Source::Gz || self.has_source_prefix || may_fan_out
    }
}

impl fmt::Display for RunSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RunOptions { layout, filter, overwrite, prune, delete_source } = self.options;
        write!(f, "{:?} in/{}", self.trigger, self.source.map_or("", Source::file_name))?;
        let arguments = [
            self.has_source_prefix.then(|| "--source-prefix in/".to_owned()),
            self.shard_index.map(|index| format!("--shard {index}/2")),
            layout.key_template.map(|template| format!("--key-template {template}")),
            layout.split_row_count.map(|count| format!("--split-size ({count} rows)")),
            layout.is_gzip.then(|| "--to gzip".into()),
            layout.is_nested.then(|| "--nested 1".into()),
            (filter != MemberFilter::None).then(|| format!("--{filter:?} {}", MemberFilter::GLOB).to_lowercase()),
            overwrite.then(|| "--overwrite".into()),
            prune.then(|| "--prune".into()),
            delete_source.then(|| "--delete-source".into()),
        ];
        arguments.iter().flatten().try_for_each(|argument| write!(f, " {argument}"))
    }
}
