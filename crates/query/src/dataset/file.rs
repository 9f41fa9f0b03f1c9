//! One open file of a dataset, and its format.

use std::io::Read;

use s3unpack_archive::codec::Resources;
use s3unpack_core::split_extension;
use s3unpack_tables::{InputFormat, TableOptions};

/// A format that stores the rows of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileFormat {
    Text(InputFormat),
    Parquet,
    Avro,
}

impl FileFormat {
    /// Returns the format of the uncompressed file at `path`. `options` apply only to text formats.
    pub fn from_path(path: &str, options: &TableOptions) -> Option<Self> {
        match split_extension(path).1.to_ascii_lowercase().as_str() {
            ".parquet" | ".parq" => Some(Self::Parquet),
            ".avro" => Some(Self::Avro),
            _ => InputFormat::from_path(path, options).filter(|format| format.has_columns()).map(Self::Text),
        }
    }

    /// Returns the name of the format. TSV counts as CSV, because the delimiter is detected for each file.
    pub fn family_name(self) -> &'static str {
        match self {
            Self::Text(InputFormat::Json) => "JSON",
            Self::Text(_) => "CSV",
            Self::Parquet => "Parquet",
            Self::Avro => "Avro",
        }
    }
}

/// A file of a dataset, positioned at its first decompressed byte.
pub(crate) struct DataFile<'a> {
    /// The object's location, followed by `!` and the member's path if the object is an archive.
    pub name: &'a str,
    pub format: FileFormat,
    pub input: &'a mut dyn Read,
    /// The memory budget and thread count for parsing.
    pub resources: &'a dyn Resources,
}
