//! The `--include`, `--exclude` and `--source-glob` patterns.

use globset::{Glob, GlobSet, GlobSetBuilder};
use s3unpack_archive::format::has_archive_suffix;
use s3unpack_core::{Error, ErrorKind, Result};

use crate::options::ReadOptions;

pub(crate) struct GlobFilters {
    include: GlobSet,
    exclude: GlobSet,
    sources: GlobSet,
}

impl GlobFilters {
    pub fn new(options: &ReadOptions) -> Result<Self> {
        Ok(Self {
            include: compile_globs("--include", &options.include)?,
            exclude: compile_globs("--exclude", &options.exclude)?,
            sources: compile_globs("--source-glob", &options.source_glob)?,
        })
    }

    pub fn has_member_filters(&self) -> bool {
        !self.include.is_empty() || !self.exclude.is_empty()
    }

    pub fn is_member_selected(&self, path: &str) -> bool {
        (self.include.is_empty() || self.include.is_match(path)) && !self.is_member_excluded(path)
    }

    /// Returns whether the member at `path` may contain selected members, although `--include` does not match it.
    pub fn may_contain_selected_members(&self, path: &str) -> bool {
        has_archive_suffix(path) && !self.is_member_excluded(path)
    }

    pub fn is_source_selected(&self, path: &str) -> bool {
        self.sources.is_empty() || self.sources.is_match(path)
    }

    fn is_member_excluded(&self, path: &str) -> bool {
        !self.exclude.is_empty() && self.exclude.is_match(path)
    }
}

/// A pattern that matches a directory also matches its contents, as in tar.
fn compile_globs(option_name: &str, patterns: &[String]) -> Result<GlobSet> {
    let convert_error = |error: globset::Error| Error::from_source(ErrorKind::Usage, error).with_context(option_name);
    let mut builder = GlobSetBuilder::new();
    for pattern in patterns {
        let pattern = pattern.trim_start_matches("./").trim_end_matches('/');
        builder.add(Glob::new(pattern).map_err(convert_error)?);
        builder.add(Glob::new(&format!("{pattern}/**")).map_err(convert_error)?);
    }
    builder.build().map_err(convert_error)
}
