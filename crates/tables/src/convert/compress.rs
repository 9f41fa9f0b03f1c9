//! Compresses blocks. Each output is one gzip member or one Zstandard frame, because some loaders read only the first.

use std::io::{self, Write};

use parking_lot::Mutex;
use s3unpack_archive::codec::GZIP_HEADER;
use s3unpack_core::Result;
use sirocco::deflate::{Encoder, Flush, Level, compress_bound};

use crate::error::TableError;
use crate::options::OutputFormat;
use crate::record::block::Block;

const GZIP_LEVEL: Level = Level::new(4);
/// On the benchmark's CSV, level 3 takes three times as long and reduces the size by 1%.
const ZSTD_LEVEL: i32 = 1;
/// `compress_bound` does not include the empty deflate block that a sync flush appends.
const FLUSH_OVERHEAD: usize = 64;

type ZstdEncoder = zstd::Encoder<'static, Vec<u8>>;

/// The compressor for the blocks of one member.
pub(super) enum Compressor {
    None,
    /// Blocks are deflated independently and end on byte boundaries, so their outputs can be concatenated.
    Gzip,
    /// A frame has one encoder state, so blocks must be compressed in order. The encoder is `None` between frames.
    Zstd(Mutex<Option<ZstdEncoder>>),
}

/// The CRC-32 and length of uncompressed data, which the gzip trailer contains.
#[derive(Default)]
pub(super) struct GzipChecksum {
    pub crc: crc32fast::Hasher,
    pub len: u64,
}

impl GzipChecksum {
    pub fn append(&mut self, next: &Self) {
        self.crc.combine(&next.crc);
        self.len += next.len;
    }
}

impl Compressor {
    pub fn new(output_format: Option<OutputFormat>) -> Self {
        match output_format {
            Some(OutputFormat::Gzip) => Self::Gzip,
            Some(OutputFormat::Zstd) => Self::Zstd(Mutex::default()),
            _ => Self::None,
        }
    }

    pub fn max_thread_count(&self) -> usize {
        if matches!(self, Self::Zstd(_)) { 1 } else { usize::MAX }
    }

    /// Replaces the bytes of `block` with their compressed form. For gzip, returns the checksum of the original bytes.
    pub fn compress_block(&self, block: &mut Block) -> Result<Option<GzipChecksum>> {
        match self {
            Self::None => Ok(None),
            Self::Gzip => {
                let mut checksum = GzipChecksum { crc: crc32fast::Hasher::new(), len: block.bytes.len() as u64 };
                checksum.crc.update(&block.bytes);
                block.bytes = deflate_block(block)?;
                Ok(Some(checksum))
            }
            Self::Zstd(open_frame) => {
                let mut open_frame = open_frame.lock();
                let mut encoder = open_frame.take().map_or_else(|| start_zstd_frame(block), Ok)?;
                encoder.write_all(&block.bytes)?;
                block.bytes = if block.ends_file {
                    encoder.finish()?
                } else {
                    std::mem::take(open_frame.insert(encoder).get_mut())
                };
                Ok(None)
            }
        }
    }
}

fn start_zstd_frame(first_block: &Block) -> io::Result<ZstdEncoder> {
    let mut encoder = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
    encoder.include_checksum(true)?;
    // If the frame's length is known, zstd chooses a smaller window for a small member.
    encoder.set_pledged_src_size(first_block.ends_file.then_some(first_block.bytes.len() as u64))?;
    Ok(encoder)
}

fn deflate_block(block: &Block) -> Result<Vec<u8>> {
    let header = if block.starts_file { &GZIP_HEADER[..] } else { &[] };
    let max_len = header.len() + compress_bound(sirocco::Format::Deflate, block.bytes.len()) + FLUSH_OVERHEAD;
    let mut output = vec![0; max_len];
    output[..header.len()].copy_from_slice(header);
    let flush = if block.ends_file { Flush::Finish } else { Flush::Sync };
    let mut encoder = Encoder::new(sirocco::Format::Deflate, GZIP_LEVEL);
    let progress = encoder.compress(&block.bytes, &mut output[header.len()..], flush);
    if progress.full {
        return Err(TableError::BrokenInvariant { invariant: "deflate output exceeds compress_bound" }.into());
    }
    let output_len = header.len() + progress.output.len();
    output.truncate(output_len);
    Ok(output)
}
