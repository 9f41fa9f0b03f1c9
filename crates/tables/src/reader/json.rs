//! Parses blocks of JSON into columns.
//!
//! Each nesting level is split into columns of raw JSON text, which are then typed like CSV columns. Numbers therefore
//! keep their digits, and a column with values of mixed kinds can be kept as JSON text.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, StructArray, new_null_array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use s3unpack_core::Result;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::error::TableError;
use crate::memory::table::MAX_COLUMN_COUNT;
use crate::options::TableOptions;
use crate::reader::parsed::{ColumnSelection, ParsedBlock};
use crate::reader::scalar::{CellSyntax, ValueFormat, handle_type_mismatch};
use crate::record::block::Block;
use crate::record::json;
use crate::schema::column::{PlannedColumn, check_column_count};
use crate::schema::inferred::{InferredSchema, MAX_STRUCT_FIELD_COUNT};
use crate::schema::names::PATH_SEPARATOR;
use crate::schema::stats::{LIST, OBJECT, TEXT};

/// Deeper values are kept as JSON text. Each level parses its text again, so this also bounds the work per byte.
const MAX_DEPTH: usize = 16;
/// The key of the column for records that are not objects.
const NON_OBJECT_KEY: &str = "value";

/// The row index and the JSON text of each non-null value of one column, in row order.
type SparseValues<'a> = Vec<(usize, &'a str)>;

pub(super) fn parse_json_block(
    block: &mut Block,
    is_array: bool,
    options: &TableOptions,
    value_format: &ValueFormat,
    selection: ColumnSelection,
) -> Result<ParsedBlock> {
    json::complete_block(block, is_array);
    let records = json::parse_records(block, is_array, options.records.as_deref())?;
    let flatten_depth = if options.flatten { MAX_DEPTH } else { 0 };
    let mut raw_columns = RawColumns::default();
    for (row_index, &record) in records.iter().enumerate() {
        if record.starts_with('{') {
            raw_columns.add_object(block, row_index, record, "", flatten_depth)?;
        } else {
            let column_index = raw_columns.find_or_add_column(NON_OBJECT_KEY.into());
            raw_columns.columns[column_index].1.extend((record != "null").then_some((row_index, record)));
        }
        check_column_count(raw_columns.columns.len())?;
    }
    let mut schema = InferredSchema::default();
    let converter = ColumnConverter { block, value_format, depth: 0 };
    let arrays = converter.convert_fields(raw_columns, records.len(), selection, &mut schema)?;
    Ok(ParsedBlock { row_count: records.len(), schema, arrays })
}

/// The members of a sequence of objects, grouped by key.
#[derive(Default)]
struct RawColumns<'a> {
    columns: Vec<(Cow<'a, str>, SparseValues<'a>)>,
    index_by_key: HashMap<Cow<'a, str>, usize>,
    /// The column index of the previous key, plus 1. Most objects have the same key order, so this avoids a hash
    /// lookup.
    predicted_index: usize,
}

impl<'a> RawColumns<'a> {
    fn find_or_add_column(&mut self, key: Cow<'a, str>) -> usize {
        let predicted_index = self.predicted_index % self.columns.len().max(1);
        let index = match self.columns.get(predicted_index) {
            Some((predicted_key, _)) if *predicted_key == key => predicted_index,
            _ => *self.index_by_key.entry(key).or_insert_with_key(|key| {
                self.columns.push((key.clone(), Vec::new()));
                self.columns.len() - 1
            }),
        };
        self.predicted_index = index + 1;
        index
    }

    /// Adds the members of `object`, with `key_prefix` before each key. Nested objects are flattened for up to
    /// `flatten_depth` levels.
    fn add_object(
        &mut self,
        block: &Block,
        row_index: usize,
        object: &'a str,
        key_prefix: &str,
        flatten_depth: usize,
    ) -> Result<()> {
        let ObjectMembers(members) = parse_json_slice(block, object)?;
        for (JsonString(key), value) in members {
            let key = if key_prefix.is_empty() { key } else { format!("{key_prefix}{key}").into() };
            let value = value.get();
            if flatten_depth > 0 && value.starts_with('{') {
                self.add_object(block, row_index, value, &format!("{key}{PATH_SEPARATOR}"), flatten_depth - 1)?;
            } else if self.columns.len() <= MAX_COLUMN_COUNT {
                let column_index = self.find_or_add_column(key);
                let (key, values) = &mut self.columns[column_index];
                match values.last() {
                    // A key that is repeated with the same value is unambiguous.
                    Some(last_value) if *last_value == (row_index, value) => {}
                    Some((last_row_index, _)) if *last_row_index == row_index => {
                        let line = block.get_line_of(value);
                        return Err(TableError::DuplicateJsonKey { line, key: key.to_string() }.into());
                    }
                    _ => values.extend((value != "null").then_some((row_index, value))),
                }
            }
        }
        Ok(())
    }
}

/// Converts the columns of one nesting level.
///
/// Each method records the values in `schema`. It returns `None` if `column` is `None`, or if a value does not match a
/// column whose type can be widened.
#[derive(Clone, Copy)]
struct ColumnConverter<'a> {
    block: &'a Block,
    value_format: &'a ValueFormat,
    depth: usize,
}

impl ColumnConverter<'_> {
    fn convert_fields(
        self,
        raw_columns: RawColumns,
        row_count: usize,
        selection: ColumnSelection,
        schema: &mut InferredSchema,
    ) -> Result<Option<Vec<ArrayRef>>> {
        // Maps the index of a raw column to its index in `selection`.
        let mut selection_indexes = vec![None; raw_columns.columns.len()];
        let mut arrays = Vec::new();
        for (selection_index, column) in selection.columns.iter().enumerate() {
            let raw_index = raw_columns.index_by_key.get(column.key.as_str());
            arrays.push(raw_index.is_none().then(|| new_null_array(column.field.data_type(), row_count)));
            if let Some(raw_index) = raw_index {
                selection_indexes[*raw_index] = Some(selection_index);
            }
        }
        for ((key, values), selection_index) in raw_columns.columns.into_iter().zip(selection_indexes) {
            let mut field_schema = InferredSchema::default();
            if let Some(index) = selection_index {
                let column = Some(&selection.columns[index]);
                arrays[index] = self.convert_column(&values, row_count, column, &mut field_schema)?;
            } else if selection.observes_all_columns {
                self.convert_column(&values, row_count, None, &mut field_schema)?;
            }
            schema.fields.push((key.into_owned(), field_schema));
        }
        Ok(arrays.into_iter().collect())
    }

    fn convert_column(
        self,
        values: &SparseValues,
        row_count: usize,
        column: Option<&PlannedColumn>,
        schema: &mut InferredSchema,
    ) -> Result<Option<ArrayRef>> {
        let struct_column = column.filter(|column| matches!(column.field.data_type(), DataType::Struct(_)));
        let list_column = column.filter(|column| matches!(column.field.data_type(), DataType::List(_)));
        let scalar_column = column.filter(|_| struct_column.is_none() && list_column.is_none());
        // The children are parsed only if all values are objects or all are arrays. Any other mixture is text. Both
        // flags are true if there are no values.
        let all_start_with =
            |bracket| self.depth < MAX_DEPTH && values.iter().all(|(_, text)| text.starts_with(bracket));
        let are_objects = all_start_with('{');
        let are_arrays = all_start_with('[');
        let child_converter = Self { depth: self.depth + 1, ..self };
        if are_objects && (struct_column.is_some() || !values.is_empty()) {
            let array = child_converter.convert_objects(values, row_count, struct_column, schema)?;
            if struct_column.is_some() {
                return Ok(array);
            }
        } else if are_arrays && (list_column.is_some() || !values.is_empty()) {
            let array = child_converter.convert_arrays(values, row_count, list_column, schema)?;
            if list_column.is_some() {
                return Ok(array);
            }
        }

        let is_nested = are_objects || are_arrays;
        if is_nested && scalar_column.is_none() {
            return column.map_or(Ok(None), |column| handle_type_mismatch(self.block, values[0].1, column));
        }
        // Nested values are already recorded in `schema`, and must not also be recorded as text.
        let mut discarded_stats = schema.stats;
        let stats = if is_nested { &mut discarded_stats } else { &mut schema.stats };
        let decoded_values = values.iter().map(|(_, text)| self.decode_value(text)).collect::<Result<Vec<_>>>()?;
        let cells = decoded_values.iter().map(|(text, syntax)| Some((text.as_ref(), *syntax)));
        let Some(scalar_column) = scalar_column else {
            self.value_format.observe_cells(cells, stats);
            let expected_bracket = if list_column.is_some() { '[' } else { '{' };
            let mismatch = values.iter().find(|(_, text)| !text.starts_with(expected_bracket)).or(values.first());
            let value = mismatch.map_or("", |(_, text)| text);
            return column.map_or(Ok(None), |column| handle_type_mismatch(self.block, value, column));
        };
        let mut dense_cells = vec![None; row_count];
        for ((row_index, _), cell) in values.iter().zip(cells) {
            dense_cells[*row_index] = cell;
        }
        self.value_format.convert_cells(dense_cells.iter().copied(), scalar_column, stats).map(Some).or_else(
            |row_index| {
                let (_, value) = values[values.partition_point(|(index, _)| *index < row_index)];
                handle_type_mismatch(self.block, value, scalar_column)
            },
        )
    }

    fn convert_objects(
        self,
        values: &SparseValues,
        row_count: usize,
        column: Option<&PlannedColumn>,
        schema: &mut InferredSchema,
    ) -> Result<Option<ArrayRef>> {
        if !values.is_empty() {
            schema.stats.kind_flags |= OBJECT;
        }
        let mut raw_columns = RawColumns::default();
        for (row_index, object) in values {
            raw_columns.add_object(self.block, *row_index, object, "", 0)?;
            if raw_columns.columns.len() > MAX_STRUCT_FIELD_COUNT {
                schema.stats.kind_flags |= TEXT;
                return column.map_or(Ok(None), |column| handle_type_mismatch(self.block, object, column));
            }
        }
        let selection = ColumnSelection::with_all_stats(column.map_or(&[], |column| &column.children));
        let arrays = self.convert_fields(raw_columns, row_count, selection, schema)?;
        Ok(column.zip(arrays).map(|(column, arrays)| {
            let fields = column.children.iter().map(|child| child.field.clone()).collect();
            Arc::new(StructArray::new(fields, arrays, Some(build_null_buffer(values, row_count)))) as ArrayRef
        }))
    }

    fn convert_arrays(
        self,
        values: &SparseValues,
        row_count: usize,
        column: Option<&PlannedColumn>,
        schema: &mut InferredSchema,
    ) -> Result<Option<ArrayRef>> {
        if !values.is_empty() {
            schema.stats.kind_flags |= LIST;
        }
        let mut items = SparseValues::new();
        let mut item_count = 0;
        let mut list_lengths = vec![0; if column.is_some() { row_count } else { 0 }];
        for (row_index, array) in values {
            let first_item_index = item_count;
            for item in json::parse_array_items(array).into_iter().flatten() {
                items.extend((item != "null").then_some((item_count, item)));
                item_count += 1;
            }
            if let Some(list_length) = list_lengths.get_mut(*row_index) {
                *list_length = item_count - first_item_index;
            }
        }
        let item_column = column.map(|column| &column.children[0]);
        let item_array = self.convert_column(&items, item_count, item_column, schema.items.get_or_insert_default())?;
        Ok(item_column.zip(item_array).map(|(item_column, item_array)| {
            let field = Arc::new(item_column.field.clone());
            let offsets = OffsetBuffer::from_lengths(list_lengths);
            Arc::new(ListArray::new(field, offsets, item_array, Some(build_null_buffer(values, row_count)))) as ArrayRef
        }))
    }

    /// Returns the unescaped content of a string, or the minified JSON text of any other value.
    fn decode_value<'v>(self, value: &'v str) -> Result<(Cow<'v, str>, CellSyntax)> {
        Ok(match value.as_bytes()[0] {
            b'"' if !value.contains('\\') => (value[1..value.len() - 1].into(), CellSyntax::JsonString),
            b'"' => {
                let JsonString(text) = parse_json_slice(self.block, value)?;
                (text, CellSyntax::JsonString)
            }
            b'{' | b'[' => {
                let mut minified = Vec::new();
                json::append_minified(value, &mut minified);
                let text = String::from_utf8(minified).expect("minifying removes only ASCII bytes");
                (text.into(), CellSyntax::JsonLiteral)
            }
            _ => (value.into(), CellSyntax::JsonLiteral),
        })
    }
}

fn build_null_buffer(values: &SparseValues, row_count: usize) -> NullBuffer {
    let mut validity = vec![false; row_count];
    for (row_index, _) in values {
        validity[*row_index] = true;
    }
    validity.into()
}

/// Deserializes `text`, which must borrow from `block`.
#[inline]
fn parse_json_slice<'a, T: Deserialize<'a>>(block: &Block, text: &'a str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|source| TableError::InvalidJson { line: block.get_line_of(text), source }.into())
}

/// A string that is copied only if it contains escapes.
#[derive(Deserialize)]
struct JsonString<'a>(#[serde(borrow)] Cow<'a, str>);

/// The members of an object in their original order, including duplicate keys.
struct ObjectMembers<'a>(Vec<(JsonString<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for ObjectMembers<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ObjectMembers(Vec::with_capacity(16)))
    }
}

impl<'de> Visitor<'de> for ObjectMembers<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
