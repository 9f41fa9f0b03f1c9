//! The CSV tokenizer (RFC 4180).
//!
//! Unlike the `csv` crate, it rejects a quote that is never closed or is followed by more text, because accepting
//! either would change values silently. It can also find record boundaries without tokenizing fields.

use std::ops::Range;

use memchr::{memchr, memrchr};

/// The syntax of one CSV file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CsvDialect {
    /// The byte between fields.
    pub delimiter: u8,
    /// The line terminator: LF, in which case CRs before it are dropped, or CR.
    pub newline: u8,
    /// Whether a field can be enclosed in double quotes.
    pub has_quoting: bool,
    /// Whether the spaces at the start of a field are padding rather than part of the value.
    pub skips_initial_space: bool,
}

/// The byte range of a field's value in its block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FieldSpan {
    start: u32,
    end: u32,
}

impl FieldSpan {
    #[inline]
    pub fn to_range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// Invalid quoting in the field whose opening quote is at `offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QuoteError {
    Unclosed { offset: usize },
    TrailingText { offset: usize },
}

impl CsvDialect {
    /// Returns the last record boundary in `bytes[..limit]` or, if there is none, the first one after it. `bytes` must
    /// start at a record boundary.
    pub(crate) fn find_record_boundary(self, bytes: &[u8], limit: usize) -> Option<usize> {
        let mut boundary = None;
        // Each iteration searches the unquoted text in `start..end`, then skips one quoted field.
        let mut start = 0;
        loop {
            let end = self.find_opening_quote(bytes, start).unwrap_or(bytes.len());
            // Quoted fields are usually separated by just a delimiter, which needs no search for `newline`.
            if bytes[start..end] != [self.delimiter] {
                let within_limit = &bytes[start.min(limit)..end.min(limit)];
                boundary = memrchr(self.newline, within_limit).map(|offset| start + offset + 1).or(boundary);
            }
            if end >= limit {
                boundary =
                    boundary.or_else(|| memchr(self.newline, &bytes[start..end]).map(|offset| start + offset + 1));
                if boundary.is_some() {
                    return boundary;
                }
            }
            match find_closing_quote(bytes, end) {
                Some((closing_offset, _)) => start = closing_offset + 1,
                None => return boundary,
            }
        }
    }

    /// Returns the offset of the first quote from `start` that begins a field. The quote in `5" pipe` is literal text.
    fn find_opening_quote(self, bytes: &[u8], mut start: usize) -> Option<usize> {
        if !self.has_quoting {
            return None;
        }
        loop {
            let offset = start + memchr(b'"', &bytes[start..])?;
            let previous_byte = bytes[..offset].iter().rfind(|byte| !(self.skips_initial_space && **byte == b' '));
            if previous_byte.is_none_or(|byte| *byte == self.delimiter || *byte == self.newline) {
                return Some(offset);
            }
            start = offset + 1;
        }
    }

    /// Appends the fields of the record at `offset` to `fields`, and returns the offset of the next record. Doubled
    /// quotes are unescaped in place.
    #[inline]
    pub(crate) fn parse_record(
        self,
        bytes: &mut [u8],
        mut offset: usize,
        fields: &mut Vec<FieldSpan>,
    ) -> Result<usize, QuoteError> {
        loop {
            while self.skips_initial_space && bytes.get(offset) == Some(&b' ') {
                offset += 1;
            }
            let is_quoted = self.has_quoting && bytes.get(offset) == Some(&b'"');
            let (mut value, terminator_offset) = if is_quoted {
                self.parse_quoted_field(bytes, offset)?
            } else {
                let terminator_offset = find_either_byte(bytes, offset, self.delimiter, self.newline);
                (offset..terminator_offset, terminator_offset)
            };
            let is_last_field = bytes.get(terminator_offset) != Some(&self.delimiter);
            while is_last_field && !is_quoted && bytes[value.clone()].ends_with(b"\r") {
                value.end -= 1;
            }
            fields.push(FieldSpan { start: value.start as u32, end: value.end as u32 });
            offset = terminator_offset + 1;
            if is_last_field {
                return Ok(offset.min(bytes.len()));
            }
        }
    }

    /// Returns the range of the value whose opening quote is at `offset`, and the offset of the delimiter or line
    /// terminator after it.
    fn parse_quoted_field(self, bytes: &mut [u8], offset: usize) -> Result<(Range<usize>, usize), QuoteError> {
        let (closing_offset, has_doubled_quotes) =
            find_closing_quote(bytes, offset).ok_or(QuoteError::Unclosed { offset })?;
        let terminator_offset = find_either_byte(bytes, closing_offset + 1, self.delimiter, self.newline);
        if !bytes[closing_offset + 1..terminator_offset].trim_ascii().is_empty() {
            return Err(QuoteError::TrailingText { offset });
        }
        let mut value_end = closing_offset;
        if has_doubled_quotes {
            let mut read_offset = offset + 1;
            value_end = read_offset;
            while read_offset < closing_offset {
                bytes[value_end] = bytes[read_offset];
                read_offset += 1 + usize::from(bytes[value_end] == b'"');
                value_end += 1;
            }
            // Stale bytes after the shortened value could be invalid UTF-8, or be counted as line terminators.
            bytes[value_end..closing_offset].fill(b' ');
        }
        Ok((offset + 1..value_end, terminator_offset))
    }
}

/// Returns whether every field is empty or whitespace, as in a blank line or a line of delimiters.
#[inline]
pub(crate) fn is_blank_record(bytes: &[u8], fields: &[FieldSpan]) -> bool {
    fields.iter().all(|field| bytes[field.to_range()].iter().all(u8::is_ascii_whitespace))
}

/// Returns the offset of the quote that closes the one at `opening_offset`, and whether the field has doubled quotes.
#[inline]
fn find_closing_quote(bytes: &[u8], opening_offset: usize) -> Option<(usize, bool)> {
    let mut start = opening_offset + 1;
    loop {
        let offset = start + memchr(b'"', bytes.get(start..)?)?;
        if bytes.get(offset + 1) != Some(&b'"') {
            return Some((offset, start > opening_offset + 1));
        }
        start = offset + 2;
    }
}

/// Returns the offset of the next `first` or `second` byte from `offset`, or `bytes.len()` if there is none.
///
/// It compares eight bytes at a time. Fields are too short to amortize the call overhead of `memchr2`.
#[inline]
fn find_either_byte(bytes: &[u8], mut offset: usize, first: u8, second: u8) -> usize {
    const LOW_BITS: u64 = u64::from_ne_bytes([1; 8]);
    let mark_zero_bytes = |word: u64| word.wrapping_sub(LOW_BITS) & !word & (LOW_BITS << 7);
    while let Some(word) = bytes[offset..].first_chunk() {
        let word = u64::from_le_bytes(*word);
        let match_bits = mark_zero_bytes(word ^ (LOW_BITS * u64::from(first)))
            | mark_zero_bytes(word ^ (LOW_BITS * u64::from(second)));
        if match_bits != 0 {
            return offset + match_bits.trailing_zeros() as usize / 8;
        }
        offset += 8;
    }
    let distance = bytes[offset..].iter().position(|byte| *byte == first || *byte == second);
    distance.map_or(bytes.len(), |distance| offset + distance)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RFC_4180: CsvDialect =
        CsvDialect { delimiter: b',', newline: b'\n', has_quoting: true, skips_initial_space: false };

    /// The fields of a record, and its end offset.
    type ParsedRecord = (Vec<Vec<u8>>, usize);

    fn parse_records(text: &[u8]) -> Result<Vec<ParsedRecord>, QuoteError> {
        let mut bytes = text.to_vec();
        let mut offset = 0;
        let mut records = Vec::new();
        while offset < bytes.len() {
            let mut fields = Vec::new();
            offset = RFC_4180.parse_record(&mut bytes, offset, &mut fields)?;
            records.push((fields.iter().map(|field| bytes[field.to_range()].to_vec()).collect(), offset));
        }
        Ok(records)
    }

    fn generate_field(rng: &mut fastrand::Rng) -> Vec<u8> {
        (0..rng.usize(..12)).map(|_| b"ab \",\n\r"[rng.usize(..7)]).collect()
    }

    #[test]
    fn output_of_the_csv_crate_is_parsed_and_split_at_record_boundaries() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let rows: Vec<Vec<Vec<u8>>> = (0..6).map(|_| (0..3).map(|_| generate_field(&mut rng)).collect()).collect();
            let terminator = if rng.bool() { ::csv::Terminator::CRLF } else { ::csv::Terminator::Any(b'\n') };
            let mut writer = ::csv::WriterBuilder::new().terminator(terminator).from_writer(Vec::new());
            rows.iter().for_each(|row| writer.write_record(row).unwrap());
            let text = writer.into_inner().unwrap();

            let (actual_rows, end_offsets): (Vec<_>, Vec<_>) = parse_records(&text).unwrap().into_iter().unzip();
            assert_eq!(actual_rows, rows);
            for limit in 1..text.len() {
                let expected = end_offsets.iter().rfind(|end| **end <= limit).unwrap_or(&end_offsets[0]);
                assert_eq!(RFC_4180.find_record_boundary(&text, limit), Some(*expected));
            }
        }
    }

    #[test]
    fn quote_inside_an_unquoted_field_is_literal_text() {
        let text = b"5\" pipe,1\nrod,2\n";
        assert_eq!(parse_records(text).unwrap()[0].0[0], b"5\" pipe");
        assert_eq!(RFC_4180.find_record_boundary(text, 12), Some(10));
    }

    #[test]
    fn invalid_quoting_is_rejected_with_the_offset_of_the_opening_quote() {
        assert_eq!(parse_records(b"a,\"b\nc,d\n"), Err(QuoteError::Unclosed { offset: 2 }));
        assert_eq!(parse_records(b"a,\"b\"c\n"), Err(QuoteError::TrailingText { offset: 2 }));
    }
}
