//! Converts the keys of the input to column names.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::Fields;

use crate::schema::hive;

/// Separates the path segments in the key of a flattened column. Unlike the `_` in the column's name, it cannot be
/// confused with part of a segment. A key that starts with it belongs to a CSV column with an empty name.
pub(crate) const PATH_SEPARATOR: char = '\u{1f}';

/// Allocates names that are unique case-insensitively, because SQL engines ignore case.
#[derive(Default)]
pub struct UniqueNames {
    lowercase_names: HashSet<String>,
}

impl UniqueNames {
    /// Returns `name` if it is unused, and otherwise the first unused name among `name_2`, `name_3` and so on.
    pub fn allocate_name(&mut self, name: &str) -> String {
        let numbered_names = (2_usize..).map(|number| format!("{name}_{number}"));
        std::iter::once(name.to_owned())
            .chain(numbered_names)
            .find(|candidate| self.lowercase_names.insert(candidate.to_lowercase()))
            .expect("the sequence of candidates is unbounded")
    }
}

/// Returns the path segments of `key`.
pub(crate) fn split_key_path(key: &str) -> Vec<String> {
    key.split(PATH_SEPARATOR).map(String::from).collect()
}

/// Formats `key` for a message, such as `location.lat`.
pub(crate) fn format_dotted_key(key: &str) -> String {
    key.replace(PATH_SEPARATOR, ".")
}

/// Returns the column name of `key` when there is no Glue table, such as `location_lat`.
pub(super) fn to_default_name(key: &str) -> String {
    key.trim_start_matches(PATH_SEPARATOR).replace(PATH_SEPARATOR, "_")
}

/// Returns the column name of `key` in a Glue table, if no other key has the same name.
pub(super) fn to_normalized_name(key: &str) -> String {
    hive::to_column_name(&to_default_name(key))
}

/// Returns the column name of `key` in a Glue table, if another key also has `normalized_name`.
pub(super) fn to_hashed_name(key: &str, normalized_name: &str) -> String {
    let prefix = if normalized_name.is_empty() { "column" } else { normalized_name };
    format!("{prefix}_{:08x}", crc32fast::hash(key.as_bytes()))
}

/// Returns the Glue column name of each of `keys`, which are the keys of one nesting level.
pub(super) fn assign_glue_names(keys: &[&str], existing_fields: Option<&Fields>) -> Vec<String> {
    let normalized_names: Vec<_> = keys.iter().map(|key| to_normalized_name(key)).collect();
    let mut use_counts = HashMap::new();
    for name in &normalized_names {
        *use_counts.entry(name).or_insert(0) += 1;
    }
    let existing_names: HashSet<_> = existing_fields.into_iter().flatten().map(|field| field.name()).collect();
    let select_name = |(key, normalized_name): (&&str, &String)| {
        // Numbering by position instead would swap `a b` and `a-b` in a file that lists them in the other order.
        let collides = use_counts[normalized_name] > 1 && normalized_name != key && !key.starts_with(PATH_SEPARATOR);
        let hashed_name = to_hashed_name(key, normalized_name);
        if collides || existing_names.contains(&hashed_name) { hashed_name } else { normalized_name.clone() }
    };
    keys.iter().zip(&normalized_names).map(select_name).collect()
}

/// Returns whether `declared_name` in `--schema` refers to the column with `key`.
pub(super) fn matches_declared_name(declared_name: &str, key: &str) -> bool {
    let normalized_name = hive::to_column_name(declared_name);
    declared_name == key || (!normalized_name.is_empty() && normalized_name == hive::to_column_name(key))
}
