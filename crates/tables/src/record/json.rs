//! JSON records, which are the items of one top-level array or a sequence of top-level values.
//!
//! Records are handled as slices of the input text, so no number is ever rounded.

use std::collections::HashMap;

use memchr::memchr2;
use s3unpack_core::Result;
use serde_json::value::RawValue;

use crate::error::TableError;
use crate::record::block::Block;

/// Returns the last record boundary in `bytes[..limit]` or, if there is none, the first one after it.
///
/// In an array the boundary is before the comma, so every block except the first starts with a comma.
pub(super) fn find_record_boundary(bytes: &[u8], limit: usize, is_array: bool) -> Option<usize> {
    let mut depth = usize::from(is_array && bytes.starts_with(b","));
    let mut boundary = None;
    let mut offset = 0;
    while let Some(&byte) = bytes.get(offset).filter(|_| offset <= limit || boundary.is_none()) {
        let is_boundary = if is_array {
            depth == 1 && byte == b',' && offset > 0
        } else {
            depth == 0 && offset > 0 && (matches!(byte, b'{' | b'[') || bytes[offset - 1] == b'\n')
        };
        if is_boundary {
            boundary = Some(offset);
        }
        match byte {
            b'"' => offset = find_closing_quote(bytes, offset),
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        offset += 1;
    }
    boundary
}

/// Returns the offset of the quote that closes the one at `opening_offset`, or `bytes.len()` if there is none.
fn find_closing_quote(bytes: &[u8], opening_offset: usize) -> usize {
    let mut offset = opening_offset + 1;
    while let Some(distance) = bytes.get(offset..).and_then(|remaining| memchr2(b'"', b'\\', remaining)) {
        if bytes[offset + distance] == b'"' {
            return offset + distance;
        }
        offset += distance + 2;
    }
    bytes.len()
}

/// Replaces the leading comma of a block of array items with `[`. The first block already has its bracket.
pub(crate) fn open_array(block: &mut Block) {
    if let Some(first_byte @ b',') = block.bytes.first_mut() {
        *first_byte = b'[';
    }
}

/// Appends `]` to a block of array items. The last block already has its bracket.
pub(crate) fn close_array(block: &mut Block) {
    if !block.is_last {
        block.bytes.reserve_exact(1);
        block.bytes.push(b']');
    }
}

/// Makes `block` a standalone JSON text, as [`parse_records`] requires.
pub(crate) fn complete_block(block: &mut Block, is_array: bool) {
    if is_array && !block.bytes.is_empty() {
        open_array(block);
        close_array(block);
    }
}

/// Returns the text of each record in a completed block. With `records_path`, the records are the items of the array
/// at that dot-separated path in each top-level value.
pub(crate) fn parse_records<'a>(block: &'a Block, is_array: bool, records_path: Option<&str>) -> Result<Vec<&'a str>> {
    let text = block.to_str()?;
    let values: serde_json::Result<Vec<&RawValue>> = if is_array && !text.is_empty() {
        serde_json::from_str(text)
    } else {
        serde_json::Deserializer::from_str(text).into_iter().collect()
    };
    let values = values.map_err(|source| {
        let line = block.first_line + source.line().saturating_sub(1) as u64;
        TableError::InvalidJson { line, source }
    })?;
    let values = values.into_iter().map(RawValue::get);
    let Some(path) = records_path else { return Ok(values.collect()) };
    let mut records = Vec::new();
    for value in values {
        let Some(items) = path.split('.').try_fold(value, get_object_member).and_then(parse_array_items) else {
            return Err(TableError::RecordsPathNotFound { line: block.get_line_of(value), path: path.into() }.into());
        };
        records.extend(items);
    }
    Ok(records)
}

fn get_object_member<'a>(object: &'a str, key: &str) -> Option<&'a str> {
    let members: HashMap<String, &RawValue> = serde_json::from_str(object).ok()?;
    members.get(key).map(|member| member.get())
}

/// Returns the text of each item of `value`, or `None` if `value` is not an array.
pub(crate) fn parse_array_items(value: &str) -> Option<impl Iterator<Item = &str>> {
    Some(serde_json::from_str::<Vec<&RawValue>>(value).ok()?.into_iter().map(RawValue::get))
}

/// Appends `value`, which must be valid JSON, to `output` without the whitespace between its tokens.
pub(crate) fn append_minified(value: &str, output: &mut Vec<u8>) {
    let bytes = value.as_bytes();
    let mut offset = 0;
    while let Some(&byte) = bytes.get(offset) {
        let last_offset = if byte == b'"' { find_closing_quote(bytes, offset) } else { offset };
        if !byte.is_ascii_whitespace() {
            output.extend_from_slice(&bytes[offset..=last_offset]);
        }
        offset = last_offset + 1;
    }
}
