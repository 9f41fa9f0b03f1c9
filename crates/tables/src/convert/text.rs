//! Runs every conversion except Parquet.
//!
//! The calling thread splits the input into blocks, worker threads convert them, and the calling thread writes the
//! results in order. The last output is finished only after the input has returned end of file.

use std::io::Read;

use s3unpack_archive::codec::{Resources, build_gzip_trailer};
use s3unpack_core::Result;
use s3unpack_engine::sink::{Conversion, ConversionOutcome, MemberOutputs};
use serde_json::Value;

use crate::convert::compress::{Compressor, GzipChecksum};
use crate::convert::plan::ConversionPlan;
use crate::memory::{BLOCK_LEN, BLOCKS_PER_THREAD};
use crate::options::{OutputFormat, TableOptions};
use crate::record::block::Block;
use crate::record::framing::Framing;
use crate::record::json;
use crate::record::splitter::{RecordSplitter, validate_last_record};
use crate::workers::WorkerReservation;

const BASE_MEMORY: u64 = 8 * BLOCK_LEN as u64;
const THREAD_MEMORY: u64 = ((BLOCKS_PER_THREAD + 2) * BLOCK_LEN) as u64;
/// The memory per input byte for a member that fits in one block.
const SHORT_INPUT_FACTOR: u64 = 4;

/// The conversion of one member to gzip, Zstandard, JSON Lines or split files.
pub(crate) struct TextConversion {
    pub plan: ConversionPlan,
    /// The key that the member would have without a conversion.
    pub key: String,
    pub options: TableOptions,
}

impl Conversion for TextConversion {
    fn get_output_key(&self, output_index: u64) -> String {
        self.plan.get_output_key(&self.key, output_index)
    }

    fn get_unsplit_key(&self) -> Option<String> {
        self.plan.get_unsplit_key(&self.key)
    }

    fn is_gzip_of_member(&self) -> bool {
        self.plan.output_format == Some(OutputFormat::Gzip) && self.plan.input_format.is_none()
    }

    fn write_member(
        &self,
        input: &mut dyn Read,
        _: Option<&Value>,
        resources: &dyn Resources,
        outputs: &mut dyn MemberOutputs,
    ) -> Result<ConversionOutcome> {
        let mut splitter = match self.plan.input_format {
            Some(format) => RecordSplitter::from_records(input, format, &self.options, resources)?,
            None => RecordSplitter::from_bytes(Box::new(input), resources)?,
        };
        splitter.set_split_size(self.plan.split_size);
        let framing = splitter.framing;
        let header = std::mem::take(&mut splitter.header);
        let compressor = Compressor::new(self.plan.output_format);
        let workers = match splitter.remaining_len() {
            Some(input_len) => WorkerReservation::new(resources, SHORT_INPUT_FACTOR * input_len as u64, 0, 0)?,
            // Splitting without a format conversion needs no worker threads.
            None if self.plan.output_format.is_none() => WorkerReservation::new(resources, BASE_MEMORY, 0, 0)?,
            None => {
                let thread_count = resources.thread_count().min(compressor.max_thread_count());
                WorkerReservation::new(resources, BASE_MEMORY, THREAD_MEMORY, thread_count)?
            }
        };
        splitter.pending_memory.fixed_bytes = workers.missing_bytes();

        let convert_block = |mut block: Block| {
            self.format_block(&mut block, framing, &header)?;
            let checksum = compressor.compress_block(&mut block)?;
            Ok((block, checksum))
        };
        let mut file_checksum = GzipChecksum::default();
        let write_block = |(block, checksum): (Block, Option<GzipChecksum>)| {
            outputs.write(&block.bytes)?;
            if let Some(checksum) = checksum {
                file_checksum.append(&checksum);
                if block.ends_file {
                    let GzipChecksum { crc, len } = std::mem::take(&mut file_checksum);
                    outputs.write(&build_gzip_trailer(crc.finalize(), len))?;
                }
            }
            if block.ends_file { outputs.finish_output() } else { Ok(()) }
        };
        workers.map_ordered(|| splitter.next_block(), convert_block, write_block)?;
        Ok(ConversionOutcome::Written)
    }
}

impl TextConversion {
    /// Rewrites `block` as JSON Lines, or adds the CSV `header` or the brackets that each split file needs.
    fn format_block(&self, block: &mut Block, framing: Framing, header: &[u8]) -> Result<()> {
        let is_array = framing == Framing::JsonArray;
        // JSON Lines output parses every record.
        if block.is_last && self.plan.output_format != Some(OutputFormat::Jsonl) {
            validate_last_record(block, framing)?;
        }
        if self.plan.output_format == Some(OutputFormat::Jsonl) {
            json::complete_block(block, is_array);
            let mut lines = Vec::with_capacity(block.bytes.len() + 1);
            for record in json::parse_records(block, is_array, self.options.records.as_deref())? {
                json::append_minified(record, &mut lines);
                lines.push(b'\n');
            }
            block.bytes = lines;
        } else if is_array {
            if block.starts_file {
                json::open_array(block);
            }
            if block.ends_file {
                json::close_array(block);
            }
        } else if block.starts_file {
            block.bytes.splice(..0, header.iter().copied());
        }
        Ok(())
    }
}
