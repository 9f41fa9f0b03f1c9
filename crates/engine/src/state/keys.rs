//! The keys of one source's state objects.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use s3unpack_store::{ObjectRef, Store};

use crate::job::Shard;
use crate::provenance::Fingerprint;

/// The prefix under DEST that contains the state, unless `--state` is set.
pub const STATE_DIRECTORY: &str = "_s3unpack";
const CHECKPOINT_SUFFIX: &str = ".checkpoint";
/// The maximum length of a key stem, so that the longest suffix fits within S3's limit of 1,024 bytes for a key.
const MAX_STEM_KEY_LEN: usize = 940;
/// The maximum length of a path segment, so that the longest suffix fits within the limit of 255 bytes for a file name.
const MAX_SEGMENT_LEN: usize = 200;

/// The common key prefix of one source's state objects.
#[derive(Clone)]
pub(crate) struct StateKeys {
    stem: ObjectRef,
}

impl StateKeys {
    /// Maps `source_url` to keys under `state_prefix`: `s3://bucket/in/a.zip` to `bucket/in/a.zip`, a file to `_file/`
    /// and a URL to `_url/`.
    pub fn new(state_prefix: &ObjectRef, source_url: &str) -> Self {
        let path = get_state_path(source_url);
        let is_valid_segment = |segment: &str| !matches!(segment, "" | "." | "..") && segment.len() <= MAX_SEGMENT_LEN;
        if path.split('/').all(is_valid_segment) && state_prefix.key.len() + path.len() <= MAX_STEM_KEY_LEN {
            return Self { stem: state_prefix.join(&path) };
        }
        const ESCAPED_CHARACTERS: &AsciiSet = &CONTROLS.add(b'%');
        let file_name = utf8_percent_encode(path.rsplit('/').next().unwrap_or(""), ESCAPED_CHARACTERS).to_string();
        let hash = String::from(Fingerprint::from_text(source_url));
        Self { stem: state_prefix.join(&format!("_hashed/{hash}-{file_name:.40}")) }
    }

    /// Returns the prefix that contains the state of the sources under `source_prefix_url`, except hashed keys.
    pub fn get_directory(state_prefix: &ObjectRef, source_prefix_url: &str) -> ObjectRef {
        state_prefix.join(&get_state_path(source_prefix_url)).into_prefix()
    }

    /// If `key` is a checkpoint in `directory`, returns its source's path below the source prefix.
    pub fn parse_checkpoint_key<'a>(directory: &ObjectRef, key: &'a str) -> Option<&'a str> {
        key.strip_prefix(&directory.key)?.strip_suffix(CHECKPOINT_SUFFIX)
    }

    /// Returns hashed keys that include `qualifier`, for a source whose default keys belong to another source with the
    /// same URL.
    pub fn with_qualifier(&self, state_prefix: &ObjectRef, qualifier: Fingerprint) -> Self {
        let hash = Fingerprint::from_text(&format!("{}\0{}", self.stem.key, qualifier.0));
        Self { stem: state_prefix.join(&format!("_hashed/{}", String::from(hash))) }
    }

    /// Returns the keys of `shard`, which writes a report instead of a manifest.
    pub fn with_shard(&self, shard: Shard) -> Self {
        Self { stem: self.stem.join(&format!(".shard-{}-of-{}", shard.index(), shard.count())) }
    }

    /// Returns the same keys, accessed through the store handle that `map_store` derives.
    pub fn with_store(&self, map_store: impl FnOnce(&Store) -> Store) -> Self {
        Self { stem: ObjectRef { store: map_store(&self.stem.store), key: self.stem.key.clone() } }
    }

    pub fn get_manifest_ref(&self) -> ObjectRef {
        self.stem.join(".manifest.jsonl")
    }

    pub fn get_report_ref(&self) -> ObjectRef {
        self.stem.join(".report")
    }

    pub(super) fn get_checkpoint_ref(&self) -> ObjectRef {
        self.stem.join(CHECKPOINT_SUFFIX)
    }

    pub(super) fn get_journal_prefix(&self) -> ObjectRef {
        self.stem.join(".journal/")
    }

    pub(super) fn get_timestamps_ref(&self) -> ObjectRef {
        self.stem.join(".times")
    }
}

fn get_state_path(source_url: &str) -> String {
    match source_url.split_once("://") {
        Some(("s3", path)) => path.to_owned(),
        Some((_, path)) => format!("_url/{path}"),
        None => format!("_file/{}", source_url.trim_start_matches('/')),
    }
}
