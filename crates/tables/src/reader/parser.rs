//! Dispatches a block to the CSV or JSON parser. Worker threads share one [`BlockParser`].

use s3unpack_core::Result;

use crate::options::TableOptions;
use crate::reader::csv::CsvParser;
use crate::reader::json::parse_json_block;
use crate::reader::parsed::{ColumnSelection, ParsedBlock};
use crate::reader::scalar::ValueFormat;
use crate::record::block::Block;

pub(crate) struct BlockParser<'a> {
    pub options: &'a TableOptions,
    pub(super) syntax: RecordSyntax,
    pub(super) value_format: ValueFormat,
}

pub(super) enum RecordSyntax {
    Csv(CsvParser),
    Json { is_array: bool },
}

impl BlockParser<'_> {
    /// Parses `block`, which is modified in place and cannot be parsed again.
    pub fn parse_block(&self, block: &mut Block, selection: ColumnSelection) -> Result<ParsedBlock> {
        match &self.syntax {
            RecordSyntax::Csv(parser) => parser.parse_block(block, &self.value_format, selection),
            RecordSyntax::Json { is_array } => {
                parse_json_block(block, *is_array, self.options, &self.value_format, selection)
            }
        }
    }
}
