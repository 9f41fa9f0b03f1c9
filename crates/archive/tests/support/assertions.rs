//! Expands archives to file maps, and asserts on the results.

use s3unpack_archive::format::MemberKind;
use s3unpack_core::Result;

use super::data::FileMap;
use super::harness::{WalkOptions, walk_archive};

/// Returns the files of an archive, or its first error.
pub fn expand_archive(file_name: &str, bytes: &[u8]) -> Result<FileMap> {
    expand_with_options(file_name, bytes, &WalkOptions::default())
}

pub fn expand_with_options(file_name: &str, bytes: &[u8], options: &WalkOptions) -> Result<FileMap> {
    let mut files = FileMap::new();
    for member in walk_archive(file_name, bytes, options)?.members {
        let data = member.data?;
        if member.kind == MemberKind::File {
            files.insert(member.path, data);
        }
    }
    Ok(files)
}

/// Asserts that `result` is `Ok(expected)`. On a mismatch it prints sizes and checksums instead of contents.
#[track_caller]
pub fn assert_files_equal(result: Result<FileMap>, expected: &FileMap) {
    let summarize_files = |files: &FileMap| -> Vec<_> {
        files.iter().map(|(path, data)| (path.clone(), data.len(), crc32fast::hash(data))).collect()
    };
    let actual = result.unwrap();
    assert!(actual == *expected, "expected {:?}, got {:?}", summarize_files(expected), summarize_files(&actual));
}

/// Asserts that a `Result` is an error whose source is an `ArchiveError` that matches a pattern, and returns the error.
#[allow(unused_macros)]
macro_rules! assert_archive_error {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {{
        let error: s3unpack_core::Error = $result.map(drop).expect_err(stringify!($pattern));
        let source = error.find_source::<s3unpack_archive::ArchiveError>();
        assert!(matches!(source, Some($pattern) $(if $guard)?), "expected {}, got {error:?}", stringify!($pattern));
        error
    }};
}
#[allow(unused_imports)]
pub(crate) use assert_archive_error;
