//! The record delimiting rule (framing) of a stream.

use memchr::{memchr, memrchr};

use crate::record::csv::CsvDialect;
use crate::record::json;

/// The offsets at which a stream may be split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    /// At any offset.
    Bytes,
    /// After each `newline` byte.
    Lines { newline: u8 },
    /// After each line terminator that is outside quotes.
    Csv(CsvDialect),
    /// Before each comma of the top-level array.
    JsonArray,
    /// Between top-level JSON values.
    JsonValues,
}

impl Framing {
    /// Returns the last record boundary in `bytes[..limit]` or, if there is none, the first one after it.
    pub fn find_record_boundary(self, bytes: &[u8], limit: usize) -> Option<usize> {
        match self {
            Self::Bytes => Some(limit),
            Self::Lines { newline } => {
                memrchr(newline, &bytes[..limit]).or_else(|| memchr(newline, bytes)).map(|offset| offset + 1)
            }
            Self::Csv(dialect) => dialect.find_record_boundary(bytes, limit),
            Self::JsonArray => json::find_record_boundary(bytes, limit, true),
            Self::JsonValues => json::find_record_boundary(bytes, limit, false),
        }
    }
}
