//! Selects the conversion of a member, and derives the keys of its outputs.

use s3unpack_core::split_extension;

use crate::options::{ConvertOptions, InputFormat, OutputFormat};

/// The conversion of one member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConversionPlan {
    /// `None` if the member keeps its format.
    pub output_format: Option<OutputFormat>,
    /// `None` if the conversion treats the member as bytes rather than as records.
    pub input_format: Option<InputFormat>,
    /// The maximum text length of a split file, or `None` if the member is not split.
    pub split_size: Option<u64>,
}

impl ConversionPlan {
    /// Returns the conversion of the member at `path`, or `None` if `options` do not apply to it.
    pub fn new(path: &str, input_format: Option<InputFormat>, options: &ConvertOptions) -> Option<Self> {
        let output_format = options.to.filter(|output_format| match output_format {
            // Loaders decompress only one layer.
            OutputFormat::Gzip | OutputFormat::Zstd => !is_compressed(path),
            OutputFormat::Jsonl => input_format == Some(InputFormat::Json),
            OutputFormat::Parquet => input_format.is_some_and(InputFormat::has_columns),
        });
        let is_splittable = input_format.is_some() && (output_format.is_some() || !options.is_parquet());
        let split_size = options.split_size.filter(|_| is_splittable);
        let reads_records = split_size.is_some() || output_format.is_some_and(OutputFormat::parses_records);
        let input_format = input_format.filter(|_| reads_records);
        (output_format.is_some() || reads_records).then_some(Self { output_format, input_format, split_size })
    }

    /// Returns the key of output `output_index` (from 0) of the member whose unconverted key is `key`.
    pub fn get_output_key(&self, key: &str, output_index: u64) -> String {
        let (stem, suffix) = split_extension(key);
        let number = if self.split_size.is_some() { format!("-{:05}", output_index + 1) } else { String::new() };
        let replace_suffix = |new_suffix: &str| {
            // An unknown suffix is kept, because it may be the only difference between file names: `sales.2026`,
            // `part.001`.
            let is_format_suffix = InputFormat::from_suffix(suffix).is_some() || suffix == new_suffix;
            format!("{}{number}{new_suffix}", if is_format_suffix { stem } else { key })
        };
        match self.output_format {
            None => format!("{stem}{number}{suffix}"),
            Some(OutputFormat::Gzip) => format!("{stem}{number}{suffix}.gz"),
            Some(OutputFormat::Zstd) => format!("{stem}{number}{suffix}.zst"),
            Some(OutputFormat::Jsonl) => replace_suffix(".jsonl"),
            Some(OutputFormat::Parquet) => replace_suffix(".parquet"),
        }
    }

    /// Returns the key that the member at `key` would have without `--split-size`, or `None` if it is not split.
    pub fn get_unsplit_key(&self, key: &str) -> Option<String> {
        self.split_size.map(|_| Self { split_size: None, ..*self }.get_output_key(key, 0))
    }
}

/// The list determines output keys, so it is independent of the formats that can be expanded.
fn is_compressed(path: &str) -> bool {
    let suffix = split_extension(path).1.to_ascii_lowercase();
    [".gz", ".tgz", ".zst", ".bz2", ".xz", ".lz4"].contains(&suffix.as_str())
}
