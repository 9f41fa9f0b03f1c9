//! Maps from paths to contents, which describe both the members of an archive and the outputs in DEST.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use super::constants::STATE_PREFIX;

/// An assertion message prints contents longer than this as a size and a CRC-32.
const MAX_PRINTED_LEN: usize = 200;
const MAX_PRINTED_DIFFERENCES: usize = 20;

/// File contents by `/`-separated relative path.
pub type FileMap = BTreeMap<String, Vec<u8>>;

/// Builds a map from path and content pairs, as in `build_file_map([("a.csv", "1,2\n")])`.
pub fn build_file_map(entries: impl IntoIterator<Item = (impl Into<String>, impl AsRef<[u8]>)>) -> FileMap {
    entries.into_iter().map(|(path, data)| (path.into(), data.as_ref().to_vec())).collect()
}

/// Asserts that `actual` and `expected` have the same paths and contents. The message omits large contents.
#[track_caller]
pub fn assert_files_equal(actual: &FileMap, expected: &FileMap) {
    let all_paths: BTreeSet<_> = actual.keys().chain(expected.keys()).collect();
    let differences: Vec<_> = all_paths
        .into_iter()
        .filter(|path| actual.get(*path) != expected.get(*path))
        .map(|path| {
            format!("{path}: expected {}, got {}", format_file(expected.get(path)), format_file(actual.get(path)))
        })
        .collect();
    let printed_differences = &differences[..differences.len().min(MAX_PRINTED_DIFFERENCES)];
    assert!(differences.is_empty(), "{} files differ:\n{}", differences.len(), printed_differences.join("\n"));
}

fn format_file(data: Option<&Vec<u8>>) -> String {
    match data {
        None => "no file".into(),
        Some(data) if data.len() <= MAX_PRINTED_LEN => format!("\"{}\"", data.escape_ascii()),
        Some(data) => format!("{} bytes with CRC-32 {:08x}", data.len(), crc32fast::hash(data)),
    }
}

/// Reads every regular file under `root`, except those under [`STATE_PREFIX`]. Returns an empty map if `root` does not
/// exist.
pub fn read_directory(root: impl AsRef<Path>) -> FileMap {
    read_directory_filtered(root.as_ref(), |directory| directory != STATE_PREFIX)
}

/// Reads every regular file under `root`, entering only the subdirectories that `should_enter` accepts.
///
/// `should_enter` receives a path that is relative to `root` and ends in `/`.
pub(super) fn read_directory_filtered(root: &Path, should_enter: impl Fn(&str) -> bool) -> FileMap {
    let mut files = FileMap::new();
    let mut pending_directories = vec![String::new()];
    while let Some(directory) = pending_directories.pop() {
        for entry in fs::read_dir(root.join(&directory)).into_iter().flatten().map(Result::unwrap) {
            let path = format!("{directory}{}", entry.file_name().display());
            let file_type = entry.file_type().unwrap();
            if file_type.is_file() {
                files.insert(path, fs::read(entry.path()).unwrap());
            } else if file_type.is_dir() && should_enter(&format!("{path}/")) {
                pending_directories.push(path + "/");
            }
        }
    }
    files
}

/// Returns a copy of `files` without `excluded_paths`.
pub fn exclude_files(files: &FileMap, excluded_paths: &[&str]) -> FileMap {
    build_file_map(files.iter().filter(|(path, _)| !excluded_paths.contains(&path.as_str())))
}

/// Returns the union of `base` and `overrides`. A path that is in both has the content from `overrides`.
pub fn merge_files(base: &FileMap, overrides: &FileMap) -> FileMap {
    build_file_map(base.iter().chain(overrides))
}
