//! Converts a deflated zip member to a gzip file without recompressing it.
//!
//! The deflate stream is copied unchanged. It is inflated only to verify its length and CRC-32, and the gzip trailer is
//! written only after that verification.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

use s3unpack_core::Result;

use super::context::Walker;
use crate::codec::{Decoder, GZIP_HEADER, build_gzip_trailer};
use crate::error::ArchiveError;
use crate::format::zip::ZipEntry;

/// The maximum number of bytes that one step inflates.
const MAX_STEP_LEN: u64 = 512 << 10;
/// The upper bound on the compressed bytes that are buffered while [`MAX_STEP_LEN`] bytes are inflated.
const MAX_PENDING_LEN: usize = 8 << 20;

/// The bytes of the gzip file that have been produced but not yet read.
type PendingOutput = RefCell<VecDeque<u8>>;

/// Calls `consume` with a reader of `entry` as a gzip file. `input` starts at the local header of `entry`.
pub(super) fn with_gzip_reader<T>(
    entry: &ZipEntry,
    input: &mut dyn BufRead,
    walker: &Walker<'_>,
    consume: impl FnOnce(&mut dyn Read) -> T,
) -> Result<T> {
    let pending_output = &PendingOutput::default();
    entry.with_decoder(&mut TeeReader { input, pending_output }, None, walker.config, &*walker.resources, |decoder| {
        // Only the zip's local header has been consumed so far. The gzip header replaces it.
        pending_output.replace(GZIP_HEADER.into());
        consume(&mut GzipRewrapReader {
            decoder: Some(decoder),
            pending_output,
            inflate_buffer: vec![0; entry.size.saturating_add(1024).min(MAX_STEP_LEN) as usize],
            crc32: entry.crc32.unwrap_or(0),
            inflated_len: 0,
        })
    })
}

struct GzipRewrapReader<'a> {
    /// The member's decoder, or `None` after the member has been verified.
    decoder: Option<&'a mut dyn Decoder>,
    pending_output: &'a PendingOutput,
    inflate_buffer: Vec<u8>,
    crc32: u32,
    inflated_len: u64,
}

impl Read for GzipRewrapReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = self.decoder.as_mut().filter(|_| self.pending_output.borrow().is_empty()) {
            let len = decoder.read(&mut self.inflate_buffer)?;
            self.inflated_len += len as u64;
            if len == 0 {
                self.decoder = None;
                self.pending_output.borrow_mut().extend(build_gzip_trailer(self.crc32, self.inflated_len));
            }
        }
        self.pending_output.borrow_mut().read(buffer)
    }
}

/// Copies the bytes that the decoder consumes, which are exactly the deflate stream, to `pending_output`.
struct TeeReader<'a> {
    input: &'a mut dyn BufRead,
    pending_output: &'a PendingOutput,
}

impl BufRead for TeeReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.pending_output.borrow().len() > MAX_PENDING_LEN {
            return Err(ArchiveError::DeflateStreamStalled { input_len: MAX_PENDING_LEN }.into());
        }
        self.input.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        // The bytes are already buffered, so `fill_buf` does no I/O and cannot fail.
        if let Some(Ok(bytes)) = (len > 0).then(|| self.input.fill_buf()) {
            self.pending_output.borrow_mut().extend(&bytes[..len]);
        }
        self.input.consume(len);
    }
}

impl Read for TeeReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}
