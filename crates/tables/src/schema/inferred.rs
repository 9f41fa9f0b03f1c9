//! The structure and value statistics that have been observed in a stream of records.
//!
//! The checkpoint of a deferred member stores an [`InferredSchema`] as JSON, so the serialized field names must not
//! change.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::schema::names::format_dotted_key;
use crate::schema::stats::ColumnStats;

/// A nested object with more distinct keys than this is a map rather than a struct, and is kept as JSON text.
pub(crate) const MAX_STRUCT_FIELD_COUNT: usize = 500;

/// The columns of a table, or the content of one column, with statistics of their values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InferredSchema {
    #[serde(rename = "seen")]
    pub(crate) stats: ColumnStats,
    /// The columns, or the fields of objects, by key in order of first appearance.
    #[serde(rename = "fields")]
    pub(crate) fields: Vec<(String, InferredSchema)>,
    /// The items of lists.
    #[serde(rename = "items")]
    pub(crate) items: Option<Box<InferredSchema>>,
    /// Whether keys are matched case-insensitively. This is set for CSV, where no two keys differ only in case.
    #[serde(rename = "ignores_case")]
    pub(crate) ignores_case: bool,
}

impl InferredSchema {
    pub(crate) fn from_stats(stats: ColumnStats) -> Self {
        Self { stats, ..Self::default() }
    }

    /// Widens this schema to also describe the values of `other`. Columns are matched by key.
    pub fn merge(&mut self, other: &Self) {
        self.stats.merge(other.stats);
        self.ignores_case |= other.ignores_case;
        let fold_case = |key| if self.ignores_case { Cow::Owned(str::to_lowercase(key)) } else { Cow::Borrowed(key) };
        let index_by_key: HashMap<_, _> = self.fields.iter().map(|(key, _)| fold_case(key)).zip(0_usize..).collect();
        let matching_indexes: Vec<_> =
            other.fields.iter().map(|(key, _)| index_by_key.get(&fold_case(key)).copied()).collect();
        for ((key, field), matching_index) in other.fields.iter().zip(matching_indexes) {
            match matching_index {
                Some(index) => self.fields[index].1.merge_nested(field),
                None => self.fields.push((key.clone(), field.clone())),
            }
        }
        if let Some(items) = &other.items {
            self.items.get_or_insert_default().merge_nested(items);
        }
    }

    fn merge_nested(&mut self, other: &Self) {
        self.merge(other);
        // Widening to text is irreversible. Discarding the column's `fields` and `items` bounds the size of the schema.
        if self.fields.len() > MAX_STRUCT_FIELD_COUNT || self.stats.is_text() || self.stats.has_mixed_nesting() {
            *self = Self::from_stats(ColumnStats::TEXT_ONLY);
        }
    }

    /// Searches every depth for a key of `file` that differs only in case from a key of `self` that `file` lacks.
    /// Returns the key of `file`, then that of `self`.
    pub fn find_case_mismatch(&self, file: &Self) -> Option<[String; 2]> {
        if file.ignores_case {
            return None;
        }
        let file_fields: HashMap<_, _> = file.fields.iter().map(|(key, field)| (key, field)).collect();
        let missing_keys: HashMap<_, _> = (self.fields.iter())
            .filter(|(key, _)| !file_fields.contains_key(key))
            .map(|(key, _)| (key.to_lowercase(), key))
            .collect();
        let mismatch = file.fields.iter().find_map(|(key, _)| Some([key, missing_keys.get(&key.to_lowercase())?]));
        mismatch
            .map(|keys| keys.map(|key| format_dotted_key(key)))
            .or_else(|| self.fields.iter().find_map(|(key, field)| field.find_case_mismatch(file_fields.get(key)?)))
            .or_else(|| self.items.as_ref()?.find_case_mismatch(file.items.as_ref()?))
    }

    /// Returns the keys of two columns, or else of two fields of one object, that differ only in case.
    pub fn find_case_collision(&self) -> Option<[String; 2]> {
        let mut key_by_lowercase = HashMap::new();
        let collision =
            self.fields.iter().find_map(|(key, _)| Some([key_by_lowercase.insert(key.to_lowercase(), key)?, key]));
        collision.map(|keys| keys.map(|key| format_dotted_key(key))).or_else(|| self.find_nested_case_collision())
    }

    /// Like [`Self::find_case_collision`], but ignores collisions between top-level columns.
    pub fn find_nested_case_collision(&self) -> Option<[String; 2]> {
        self.fields.iter().map(|(_, field)| field).chain(self.items.as_deref()).find_map(Self::find_case_collision)
    }
}
