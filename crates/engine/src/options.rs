//! The job options that the engine interprets. Each sink defines its options separately.

use std::collections::BTreeMap;
use std::path::PathBuf;

use s3unpack_core::Secret;
use s3unpack_store::Location;
use serde_json::{Value, json};

const DEFAULT_MAX_MEMBERS: u64 = 10_000_000;
const DEFAULT_MAX_METADATA: u64 = 1 << 20;

/// How sources are selected and decoded.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", command(next_help_heading = "Reading"))]
pub struct ReadOptions {
    /// Select only members whose path matches this glob (repeatable; `*` also matches `/`)
    #[cfg_attr(feature = "clap", arg(long, value_name = "GLOB"))]
    pub include: Vec<String>,
    /// Exclude members whose path matches this glob (repeatable)
    #[cfg_attr(feature = "clap", arg(long, value_name = "GLOB"))]
    pub exclude: Vec<String>,
    /// Under a prefix and in events, select only objects whose path below the prefix matches this glob (repeatable)
    #[cfg_attr(feature = "clap", arg(long, value_name = "GLOB"))]
    pub source_glob: Vec<String>,
    /// Open archives inside archives, this many levels deep
    #[cfg_attr(feature = "clap", arg(long, value_name = "DEPTH", default_value_t = 0))]
    #[cfg_attr(feature = "clap", arg(value_parser = clap::value_parser!(u8).range(0..=8)))]
    pub nested: u8,
    /// The encoding of member names that are not marked as UTF-8, such as shift_jis, gbk or cp866
    #[cfg_attr(feature = "clap", arg(long, value_name = "ENCODING"))]
    pub name_encoding: Option<String>,
    /// The password of encrypted archives. Set the variable instead: other users can see arguments
    #[cfg_attr(feature = "clap", arg(long, hide = true))]
    pub password: Option<Secret>,
    /// Read the password from this file's first line (or set S3UNPACK_PASSWORD)
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub password_file: Option<PathBuf>,
    /// Read the password from this Secrets Manager secret
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME_OR_ARN"))]
    pub password_secret: Option<String>,
    /// Accept an uncompressed tar that has no end marker, although it may be truncated
    #[cfg_attr(feature = "clap", arg(long))]
    pub allow_missing_end_marker: bool,
    /// Reject an archive that expands past this size [default: 16GiB + 1100 x its size]
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = s3unpack_core::parse_size))]
    pub max_output: Option<u64>,
    /// Reject an archive with more entries than this
    #[cfg_attr(feature = "clap", arg(long, value_name = "COUNT", default_value_t = DEFAULT_MAX_MEMBERS))]
    pub max_members: u64,
    /// Reject a member with more metadata (long name, PAX records, sparse map) than this
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", default_value = "1MiB"))]
    #[cfg_attr(feature = "clap", arg(value_parser = s3unpack_core::parse_size))]
    pub max_metadata: u64,
}

impl ReadOptions {
    /// Formats the `--include` and `--exclude` patterns as command-line arguments, for a message.
    pub(crate) fn format_member_filters(&self) -> String {
        let include_arguments = self.include.iter().map(|pattern| format!("--include {pattern:?}"));
        let exclude_arguments = self.exclude.iter().map(|pattern| format!("--exclude {pattern:?}"));
        include_arguments.chain(exclude_arguments).collect::<Vec<_>>().join(" ")
    }
}

/// How outputs are named and written.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", command(next_help_heading = "Writing"))]
pub struct WriteOptions {
    /// Remove this many leading directories from member paths
    #[cfg_attr(feature = "clap", arg(long, value_name = "COUNT", default_value_t = 0))]
    pub strip_components: usize,
    /// Name outputs by a template of {folder} {archive} {path} {dir} {name} {stem} {ext} {date} {time} {date:FORMAT}
    #[cfg_attr(feature = "clap", arg(long, value_name = "TEMPLATE"))]
    pub key_template: Option<String>,
    /// Copy objects that are not archives, instead of skipping them
    #[cfg_attr(feature = "clap", arg(long))]
    pub copy_plain: bool,
    /// Replace objects that were not written from this source
    #[cfg_attr(feature = "clap", arg(long))]
    pub overwrite: bool,
    /// Delete outputs of earlier versions whose members this version lacks
    #[cfg_attr(feature = "clap", arg(long))]
    pub prune: bool,
    /// Delete the source after a complete, unfiltered success with no warning, once every output is confirmed
    #[cfg_attr(feature = "clap", arg(long))]
    pub delete_source: bool,
    /// Keep the complete members of a corrupt compressed tar
    #[cfg_attr(feature = "clap", arg(long))]
    pub keep_partial: bool,
    /// Store manifests and checkpoints under this prefix [default: DEST/_s3unpack/]
    #[cfg_attr(feature = "clap", arg(long, value_name = "PREFIX"))]
    pub state: Option<Location>,
    /// Show what would be written and deleted, and change nothing
    #[cfg_attr(feature = "clap", arg(long))]
    pub dry_run: bool,
}

impl Default for ReadOptions {
    fn default() -> Self {
        Self {
            include: Vec::new(),
            exclude: Vec::new(),
            source_glob: Vec::new(),
            nested: 0,
            name_encoding: None,
            password: None,
            password_file: None,
            password_secret: None,
            allow_missing_end_marker: false,
            max_output: None,
            max_members: DEFAULT_MAX_MEMBERS,
            max_metadata: DEFAULT_MAX_METADATA,
        }
    }
}

/// Collects the named `options` whose values are not null, 0, false or an empty list.
pub fn omit_default_options<const N: usize>(options: [(&str, Value); N]) -> BTreeMap<String, Value> {
    let default_values = [json!(null), json!(0), json!(false), json!([])];
    let changed_options = options.into_iter().filter(|(_, value)| !default_values.contains(value));
    changed_options.map(|(name, value)| (name.into(), value)).collect()
}
