//! Generates the steps of a sequence from its seed.
//!
//! Most runs repeat the options of the previous run, because such a run reuses the stored state.

use fastrand::Rng;

use super::archive::{
    ArchiveSpec, CSV_PATHS, CSV_VARIANTS, EntryContent, INNER_ARCHIVE_PATH, LARGE_MEMBER_PATH, Source,
};
use super::step::{FaultKind, FaultSpec, MemberFilter, RunOptions, RunSpec, Step, TriggerSpec};

/// One sequence in this many has a member that needs a multipart upload. Such a sequence takes about ten times as long.
const LARGE_MEMBER_SEED_INTERVAL: u64 = 40;
/// With this template, equal paths in different sources have the same key.
const SHARED_KEY_TEMPLATE: &str = "{path}";
const KEY_TEMPLATES: [Option<&str>; 3] = [None, Some(SHARED_KEY_TEMPLATE), Some("v/{archive}/{path}")];

/// How a run specifies its sources.
#[derive(Clone, Copy, PartialEq)]
enum RunMode {
    NamedObject,
    Prefix,
    /// An event, or a request with a source prefix.
    SourcePrefix,
}

struct StepGenerator {
    rng: Rng,
    sources: Vec<Source>,
    has_large_members: bool,
    mode: RunMode,
    options: RunOptions,
    steps: Vec<Step>,
}

pub fn generate_steps(seed: u64) -> Vec<Step> {
    let mut rng = Rng::with_seed(seed);
    let has_large_members = seed.is_multiple_of(LARGE_MEMBER_SEED_INTERVAL);
    let mut sources = Source::ALL.to_vec();
    sources.retain(|source| !has_large_members || *source != Source::Gz);
    rng.shuffle(&mut sources);
    sources.truncate(if has_large_members { 1 } else { rng.choice([1, 1, 1, 2, 2, 3]).unwrap() });
    let mode = RunMode::NamedObject;
    let options = RunOptions::default();
    StepGenerator { rng, sources, has_large_members, mode, options, steps: Vec::new() }.generate_sequence()
}

impl StepGenerator {
    fn generate_sequence(mut self) -> Vec<Step> {
        self.change_mode();
        for _ in 0..self.rng.usize(0..=3) {
            self.change_option();
        }
        if self.sources.len() > 1 && self.sample_percent(40) {
            self.options.layout.key_template = Some(SHARED_KEY_TEMPLATE);
        }
        for source in self.sources.clone() {
            self.push_upload(source);
        }
        let run_count = if self.has_large_members { 3 } else { self.rng.usize(4..=9) };
        for _ in 0..run_count {
            self.push_run();
            for _ in 0..self.rng.choice([0, 1, 1, 1, 2]).unwrap() {
                self.push_client_action();
            }
            if self.sample_percent(20) {
                self.change_option();
            }
            if self.sample_percent(8) {
                self.change_mode();
            }
        }
        self.steps.push(Step::Resume);
        let final_run = self.generate_run();
        self.steps.push(Step::Run(final_run));
        self.steps
    }

    /// Returns true with a probability of `percent`.
    fn sample_percent(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    fn choose_source(&mut self) -> Source {
        *self.rng.choice(&self.sources).unwrap()
    }

    fn change_mode(&mut self) {
        use RunMode::*;
        self.mode = self.rng.choice([NamedObject, NamedObject, Prefix, SourcePrefix, SourcePrefix]).unwrap();
        self.options.layout.is_named = self.mode == NamedObject;
    }

    fn change_option(&mut self) {
        use MemberFilter::{Exclude, Include};
        let options = &mut self.options;
        let layout = &mut options.layout;
        match self.rng.u32(..15) {
            0..3 => options.prune = !options.prune,
            3..5 => options.delete_source = !options.delete_source,
            5 => options.overwrite = !options.overwrite,
            6..8 => options.filter = self.rng.choice([MemberFilter::None, Include, Exclude]).unwrap(),
            8..11 => layout.split_row_count = self.rng.choice([None, Some(2), Some(2), Some(3)]).unwrap(),
            11 => layout.is_gzip = !layout.is_gzip && !self.has_large_members,
            12 => layout.is_nested = !layout.is_nested,
            _ => layout.key_template = self.rng.choice(KEY_TEMPLATES).unwrap(),
        }
    }

    fn push_upload(&mut self, source: Source) {
        let archive = ArchiveSpec { entries: self.generate_entries(source), is_corrupt: self.sample_percent(15) };
        self.steps.push(Step::Upload(source, archive));
    }

    fn generate_csv_variant(&mut self) -> usize {
        // The first variant is the most frequent, so that sources often have equal members.
        self.rng.usize(..=CSV_VARIANTS.len()) % CSV_VARIANTS.len()
    }

    fn generate_entries(&mut self, source: Source) -> Vec<(&'static str, EntryContent)> {
        let mut paths = CSV_PATHS.to_vec();
        if source == Source::Gz {
            paths.truncate(1);
        } else {
            self.rng.shuffle(&mut paths);
            paths.truncate(self.rng.choice([1, 2, 2, 3]).unwrap());
        }
        let mut entries: Vec<_> =
            paths.iter().map(|path| (*path, EntryContent::Csv(self.generate_csv_variant()))).collect();
        if source == Source::Gz {
            return entries;
        }
        if source.is_tar() && self.sample_percent(20) {
            let link_path = self.rng.choice(CSV_PATHS.iter().filter(|path| **path != paths[0]).collect::<Vec<_>>());
            entries.push((link_path.unwrap(), EntryContent::HardLink(paths[0])));
        }
        if self.sample_percent(20) {
            entries.push((paths[0], EntryContent::Csv(self.generate_csv_variant())));
        }
        if self.sample_percent(if self.options.layout.is_nested { 70 } else { 5 }) {
            let csv_variant = self.generate_csv_variant();
            let content = EntryContent::InnerArchive { csv_variant, is_corrupt: self.sample_percent(20) };
            entries.insert(self.rng.usize(..=entries.len()), (INNER_ARCHIVE_PATH, content));
        }
        if self.has_large_members {
            entries.push((LARGE_MEMBER_PATH, EntryContent::Large(self.rng.u8(..2))));
        }
        entries
    }

    fn push_client_action(&mut self) {
        let source = self.choose_source();
        let index = self.rng.usize(..60);
        let step = match self.rng.u32(..100) {
            0..40 => return self.push_upload(source),
            40..55 => Step::Revert(source, index),
            55..62 => Step::DeleteSource(source),
            62..74 => Step::ConsumeOutput(Some(index)),
            74..82 => Step::ConsumeOutput(None),
            82..92 => {
                let is_equal = self.sample_percent(40);
                Step::PutForeignObject { source, layout: self.options.layout, output_index: index, is_equal }
            }
            _ => Step::Resume,
        };
        self.steps.push(step);
    }

    fn push_run(&mut self) {
        let run = self.generate_run();
        if !run.is_event() && self.sample_percent(10) {
            let first_index = self.rng.u32(..2);
            for shard_index in [first_index, 1 - first_index] {
                let fault = self.sample_percent(30).then(|| self.generate_fault());
                self.steps.push(Step::Run(RunSpec { shard_index: Some(shard_index), fault, ..run }));
            }
        } else {
            let fault =
                self.sample_percent(if self.has_large_members { 90 } else { 55 }).then(|| self.generate_fault());
            self.steps.push(Step::Run(RunSpec { fault, ..run }));
        }
    }

    fn generate_run(&mut self) -> RunSpec {
        use TriggerSpec::*;
        let trigger = match (self.mode, self.rng.u32(..10)) {
            (RunMode::SourcePrefix, 0..5) => Event { upload_age: 0 },
            (RunMode::SourcePrefix, 5) => Event { upload_age: 1 },
            (RunMode::SourcePrefix, 6..8) => EventWithoutEtag,
            (RunMode::NamedObject | RunMode::Prefix, 0..3) => Continuation,
            _ => Request,
        };
        let is_prefix = match self.mode {
            RunMode::NamedObject => false,
            RunMode::Prefix => true,
            RunMode::SourcePrefix => trigger == Request && self.sample_percent(40),
        };
        RunSpec {
            source: (!is_prefix).then(|| self.choose_source()),
            has_source_prefix: self.mode == RunMode::SourcePrefix,
            trigger,
            shard_index: None,
            options: self.options,
            fault: None,
            finds_lease_expired: self.sample_percent(35),
        }
    }

    fn generate_fault(&mut self) -> FaultSpec {
        use FaultKind::*;
        let kinds = [Kill, Kill, Kill, Stop, Stop, LostResponse, AccessDenied, Pause, Pause, Delay, Delay];
        let counts_only_writes = self.sample_percent(70);
        let max_index = if counts_only_writes { self.rng.choice([2, 4, 7]).unwrap() } else { 12 };
        FaultSpec {
            kind: self.rng.choice(kinds).unwrap(),
            request_index: self.rng.usize(..=max_index),
            counts_only_writes,
            is_after_execution: self.rng.bool(),
        }
    }
}
