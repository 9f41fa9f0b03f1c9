//! Measures the length of one record without buffering it.
//!
//! [`Framing::find_record_boundary`] is faster, but needs the complete record in memory. This byte-at-a-time state
//! machine finds the same boundary. It runs only on a record that has exceeded the memory budget, and on the last one.

use crate::record::csv::CsvDialect;
use crate::record::framing::Framing;

/// Finds the end of the first record of a stream that is supplied in chunks.
pub(super) struct RecordScanner {
    framing: Framing,
    record_len: usize,
    is_complete: bool,
    csv_state: CsvState,
    json_state: JsonState,
}

#[derive(Clone, Copy)]
enum CsvState {
    FieldStart,
    Unquoted,
    Quoted,
    /// After a quote in a quoted field, which is either the closing quote or the first of a doubled pair.
    AfterQuote,
}

#[derive(Default)]
struct JsonState {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    previous_byte: Option<u8>,
}

impl RecordScanner {
    pub fn new(framing: Framing) -> Self {
        let csv_state = CsvState::FieldStart;
        Self { framing, record_len: 0, is_complete: false, csv_state, json_state: JsonState::default() }
    }

    /// Returns the length of the record, as far as it has been scanned.
    pub fn record_len(&self) -> usize {
        self.record_len
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Returns whether the scanned bytes end inside a quoted field or a JSON value.
    pub fn is_inside_value(&self) -> bool {
        matches!(self.csv_state, CsvState::Quoted) || self.json_state.is_in_string || self.json_state.depth > 0
    }

    /// Scans the next chunk of the stream. Bytes after the end of the record are ignored.
    pub fn scan_chunk(&mut self, chunk: &[u8]) {
        for &byte in chunk {
            if self.is_complete {
                return;
            }
            self.record_len += 1;
            self.is_complete = match self.framing {
                Framing::Bytes => true,
                Framing::Lines { newline } => byte == newline,
                Framing::Csv(dialect) => self.scan_csv_byte(byte, dialect),
                Framing::JsonArray | Framing::JsonValues => {
                    let starts_next_record = self.json_state.scan_byte(byte, self.framing == Framing::JsonArray);
                    self.record_len -= usize::from(starts_next_record);
                    starts_next_record
                }
            };
        }
    }

    /// Returns whether `byte` terminates the record.
    fn scan_csv_byte(&mut self, byte: u8, dialect: CsvDialect) -> bool {
        self.csv_state = match self.csv_state {
            CsvState::Quoted if byte == b'"' => CsvState::AfterQuote,
            CsvState::Quoted => CsvState::Quoted,
            CsvState::FieldStart | CsvState::AfterQuote if byte == b'"' && dialect.has_quoting => CsvState::Quoted,
            _ if byte == dialect.newline => return true,
            _ if byte == dialect.delimiter => CsvState::FieldStart,
            CsvState::FieldStart if byte == b' ' && dialect.skips_initial_space => CsvState::FieldStart,
            _ => CsvState::Unquoted,
        };
        false
    }
}

impl JsonState {
    /// Returns whether `byte` is the first byte of the next record.
    fn scan_byte(&mut self, byte: u8, is_array: bool) -> bool {
        let previous_byte = self.previous_byte.replace(byte);
        if self.is_in_string {
            self.is_in_string = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
            return false;
        }
        let starts_record = if is_array {
            self.depth == 1 && byte == b','
        } else {
            self.depth == 0 && (matches!(byte, b'{' | b'[') || previous_byte == Some(b'\n'))
        };
        match byte {
            b'"' => self.is_in_string = true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            // Every record of an array except the first starts with its comma.
            b',' if is_array && previous_byte.is_none() => self.depth = 1,
            _ => {}
        }
        starts_record && previous_byte.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scanner_agrees_with_find_record_boundary_on_random_input() {
        let dialect = CsvDialect { delimiter: b',', newline: b'\n', has_quoting: true, skips_initial_space: false };
        let framings = [
            Framing::Lines { newline: b'\n' },
            Framing::Csv(dialect),
            Framing::Csv(CsvDialect { has_quoting: false, ..dialect }),
            Framing::Csv(CsvDialect { skips_initial_space: true, ..dialect }),
            Framing::JsonArray,
            Framing::JsonValues,
        ];
        let mut rng = fastrand::Rng::with_seed(11);
        for _ in 0..5000 {
            let input: Vec<u8> = (0..rng.usize(1..30)).map(|_| *rng.choice(b"a \"\",,\n\\{}[]").unwrap()).collect();
            for framing in framings {
                let mut scanner = RecordScanner::new(framing);
                input.chunks(rng.usize(1..5)).for_each(|chunk| scanner.scan_chunk(chunk));
                let actual = scanner.is_complete().then_some(scanner.record_len());
                let expected = framing.find_record_boundary(&input, 0);
                assert_eq!(actual, expected, "{framing:?} on {:?}", String::from_utf8_lossy(&input));
            }
        }
    }
}
