//! The CSV format of results.
//!
//! As in Athena's result files, null is an empty field and the empty string is `""`. The `csv` crate cannot make that
//! distinction.

use bytes::Bytes;

/// Encodes rows into a byte buffer.
#[derive(Default)]
pub(super) struct CsvEncoder {
    bytes: Vec<u8>,
    /// The number of fields in the current row.
    field_count: usize,
    /// The offset of the current row in `bytes`.
    row_offset: usize,
}

impl CsvEncoder {
    pub fn write_field(&mut self, value: Option<&str>) {
        if self.field_count > 0 {
            self.bytes.push(b',');
        }
        self.field_count += 1;
        match value {
            Some(text) if text.is_empty() || text.contains([',', '"', '\n', '\r']) => {
                self.bytes.push(b'"');
                self.bytes.extend_from_slice(text.replace('"', "\"\"").as_bytes());
                self.bytes.push(b'"');
            }
            Some(text) => self.bytes.extend_from_slice(text.as_bytes()),
            None => {}
        }
    }

    pub fn end_row(&mut self) {
        // A row with a single null would be a blank line, which most readers drop.
        if self.bytes.len() == self.row_offset {
            self.bytes.extend_from_slice(b"\"\"");
        }
        self.bytes.push(b'\n');
        self.field_count = 0;
        self.row_offset = self.bytes.len();
    }

    pub fn write_row<'a>(&mut self, values: impl IntoIterator<Item = Option<&'a str>>) {
        for value in values {
            self.write_field(value);
        }
        self.end_row();
    }

    pub fn into_bytes(self) -> Bytes {
        self.bytes.into()
    }
}

/// Counts the records of a CSV file that arrives in chunks.
#[derive(Default)]
pub(super) struct RecordCounter {
    record_count: u64,
    is_in_quotes: bool,
}

impl RecordCounter {
    pub fn add_chunk(&mut self, chunk: &[u8]) {
        for offset in memchr::memchr2_iter(b'"', b'\n', chunk) {
            self.is_in_quotes ^= chunk[offset] == b'"';
            self.record_count += u64::from(chunk[offset] == b'\n' && !self.is_in_quotes);
        }
    }

    pub fn record_count(&self) -> u64 {
        self.record_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_empty_and_quoted_values_are_encoded_distinctly() {
        let mut encoder = CsvEncoder::default();
        encoder.write_row([None, Some(""), Some("a b"), Some("x,\"y\"\r\n")]);
        encoder.write_row([None]);
        let bytes = encoder.into_bytes();
        assert_eq!(bytes, ",\"\",a b,\"x,\"\"y\"\"\r\n\"\n\"\"\n");

        let mut counter = RecordCounter::default();
        bytes.chunks(3).for_each(|chunk| counter.add_chunk(chunk));
        assert_eq!(counter.record_count(), 2);
    }
}
