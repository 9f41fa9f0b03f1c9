//! Decodes one block, and splits its output into entries.
//!
//! A block with a single common method uses the decoders of [`crate::codec`], which are faster and support Deflate64.
//! `sevenz-rust2` decodes filter chains and encryption.

use std::collections::VecDeque;
use std::io::{self, Read, Seek, SeekFrom};

use liblzma::bufread::XzDecoder;
use liblzma::stream::{Filters, Stream};
use s3unpack_core::{Error, ErrorKind, Result};
use sevenz_rust2::{Block, BlockDecoder, Coder, EncoderMethod};

use super::catalog::Catalog;
use super::errors::{convert_decoder_error, convert_library_error};
use super::input::{ErrorCapturingSource, SequentialInput, WINDOWED_INPUT_MEMORY, WindowedInput};
use crate::codec::{CompressionMethod, Reservation, Resources};
use crate::error::{ArchiveError, map_to_password_error};
use crate::format::verify::{CrcVerifier, DeclaredContent};
use crate::io::{FailingReader, read_le};

/// A decoder may use this many bytes without a reservation.
const UNRESERVED_MEMORY: u64 = 1 << 20;

/// Receives the index of an entry and a reader of its data.
pub type EntryConsumerFn<'a> = dyn FnMut(usize, &mut dyn Read) -> Result<()> + 'a;

/// Reads one block up to its last requested entry.
pub(super) struct BlockReader<'a, 'f> {
    catalog: &'a Catalog,
    block_index: usize,
    source: &'a ErrorCapturingSource<'a>,
    consume_entry: &'a mut EntryConsumerFn<'f>,
    pending_entries: VecDeque<PendingEntry>,
    /// Whether an entry has no CRC-32, and therefore depends on the block's CRC-32, which is verified at the block's
    /// end.
    requires_block_crc: bool,
    /// The error of `consume_entry`, which `sevenz-rust2` would otherwise wrap.
    consumer_error: Option<Error>,
}

#[derive(Clone, Copy)]
struct PendingEntry {
    index: usize,
    is_requested: bool,
}

impl<'a, 'f> BlockReader<'a, 'f> {
    pub fn new(
        catalog: &'a Catalog,
        block_index: usize,
        source: &'a ErrorCapturingSource<'a>,
        is_requested: &dyn Fn(usize) -> bool,
        consume_entry: &'a mut EntryConsumerFn<'f>,
    ) -> Self {
        let entry_indexes = catalog.iter_block_entries(block_index);
        let mut pending_entries: VecDeque<_> =
            entry_indexes.map(|index| PendingEntry { index, is_requested: is_requested(index) }).collect();
        let requires_block_crc = catalog.header.blocks[block_index].has_crc
            && pending_entries.iter().any(|entry| catalog.entries[entry.index].crc32.is_none());
        if !requires_block_crc {
            let last_requested = pending_entries.iter().rposition(|entry| entry.is_requested);
            pending_entries.truncate(last_requested.map_or(0, |position| position + 1));
        }
        Self { catalog, block_index, source, consume_entry, pending_entries, requires_block_crc, consumer_error: None }
    }

    /// Passes each requested entry to `consume_entry`. If decoding fails, the remaining entries are passed with a
    /// [`FailingReader`].
    pub fn read_entries(mut self, input: &mut SequentialInput<'_>, resources: &dyn Resources) -> Result<()> {
        let result = self.decode_block(input, resources);
        self.consumer_error.take().map_or(Ok(()), Err)?;
        self.source.error.check()?;
        let Err(error) = result.map_err(|error| classify_error(error, self.source, self.block())) else {
            return Ok(());
        };
        let is_block_scoped = matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Password | ErrorKind::Unsupported);
        // Without the block's CRC-32, entries that were already consumed are unverified, so the archive must fail.
        if !is_block_scoped || self.requires_block_crc {
            return Err(error);
        }
        let mut unread_entries = self.pending_entries.iter().filter(|entry| entry.is_requested);
        unread_entries.try_for_each(|entry| (self.consume_entry)(entry.index, &mut FailingReader(error.clone())))
    }

    fn block(&self) -> &'a Block {
        &self.catalog.header.blocks[self.block_index]
    }

    fn decode_block(&mut self, input: &mut SequentialInput<'_>, resources: &dyn Resources) -> Result<()> {
        let block = self.block();
        let packed_range = self.catalog.get_packed_range(self.block_index);
        if let [coder] = &block.coders[..]
            && !self.requires_block_crc
        {
            input.seek(SeekFrom::Start(packed_range.start))?;
            let packed_data = input.by_ref().take(packed_range.end - packed_range.start);
            if let Some(method) = get_builtin_method(coder) {
                return self.split_output(&mut method.create_decoder(packed_data, None, resources)?);
            }
            if coder.encoder_method_id() == EncoderMethod::ID_LZMA2 {
                // The pages of the window beyond the block's size are never written, so they occupy no memory.
                let _reservation = reserve_window(resources, get_window_len(coder).min(block.get_unpack_size()))?;
                return self.split_output(&mut XzDecoder::new_stream(packed_data, create_lzma2_stream(coder)?));
            }
        }
        let total_window_len: u64 = block.coders.iter().map(get_window_len).sum();
        if self.catalog.get_packed_streams(self.block_index).len() == 1 {
            let _reservation = reserve_window(resources, total_window_len)?;
            return self.decode_with_library(input);
        }
        input.close_stream();
        let _reservation = reserve_window(resources, total_window_len + WINDOWED_INPUT_MEMORY)?;
        self.decode_with_library(&mut WindowedInput::new(self.source, packed_range.end))
    }

    /// Splits the block's `output` into its entries. A checksum mismatch in one entry does not affect the next entry.
    fn split_output(&mut self, output: &mut dyn Read) -> Result<()> {
        while let Some(entry) = self.pending_entries.front() {
            let mut entry_data = output.take(self.catalog.entries[entry.index].size);
            self.process_next_entry(&mut entry_data)?;
            if !self.pending_entries.is_empty() {
                io::copy(&mut entry_data, &mut io::sink()).map_err(convert_decoder_error)?;
            }
        }
        Ok(())
    }

    fn decode_with_library(&mut self, input: &mut (impl Read + Seek)) -> Result<()> {
        let Catalog { header, password, .. } = self.catalog;
        let thread_count = 1;
        let decoder = BlockDecoder::new(thread_count, self.block_index, header, password, input);
        let result = decoder.for_each_entries(&mut |file, entry_data| {
            if file.has_stream {
                self.process_next_entry(entry_data).map_err(io::Error::from)?;
            }
            Ok(self.requires_block_crc || !self.pending_entries.is_empty())
        });
        result.map_err(convert_library_error)?;
        match self.pending_entries.len() {
            0 => Ok(()),
            remaining_entry_count => {
                Err(ArchiveError::SevenZBlockEndedEarly { block_index: self.block_index, remaining_entry_count }.into())
            }
        }
    }

    /// Passes the next entry to `consume_entry` if it is requested. Fails if the block cannot be read any further.
    fn process_next_entry(&mut self, entry_data: &mut dyn Read) -> Result<()> {
        let Some(PendingEntry { index, is_requested: true }) = self.pending_entries.pop_front() else { return Ok(()) };
        let entry = &self.catalog.entries[index];
        let mut reader = VerifyingReader {
            inner: entry_data,
            verifier: CrcVerifier::new(DeclaredContent { size: entry.size, is_size_exact: true, crc32: entry.crc32 }),
            source: self.source,
            block: self.block(),
            error: None,
            has_decoder_failed: false,
        };
        if let Err(error) = (self.consume_entry)(index, &mut reader) {
            return Err(self.consumer_error.insert(error).clone());
        }
        reader.error.filter(|_| reader.has_decoder_failed).map_or(Ok(()), Err)
    }
}

fn get_builtin_method(coder: &Coder) -> Option<CompressionMethod> {
    match coder.encoder_method_id() {
        EncoderMethod::ID_COPY => Some(CompressionMethod::Stored),
        EncoderMethod::ID_DEFLATE => Some(CompressionMethod::Deflate),
        EncoderMethod::ID_DEFLATE64 => Some(CompressionMethod::Deflate64),
        EncoderMethod::ID_BZIP2 => Some(CompressionMethod::Bzip2),
        EncoderMethod::ID_ZSTD => Some(CompressionMethod::Zstd),
        _ => None,
    }
}

fn create_lzma2_stream(coder: &Coder) -> Result<Stream> {
    let result =
        Filters::new().lzma2_properties(coder.properties()).and_then(|filters| Stream::new_raw_decoder(filters));
    result.map_err(|error| ArchiveError::DataCorrupt { format: "LZMA2", source: error.into() }.into())
}

fn reserve_window(resources: &dyn Resources, window_len: u64) -> Result<Option<Reservation>> {
    (window_len > UNRESERVED_MEMORY).then(|| resources.reserve(window_len, "a 7z block's window")).transpose()
}

/// Returns the size in bytes of the dictionary, model or block buffer of `coder`.
fn get_window_len(coder: &Coder) -> u64 {
    match (coder.encoder_method_id(), coder.properties()) {
        (EncoderMethod::ID_LZMA | EncoderMethod::ID_PPMD, properties @ [_, _, _, _, _, ..]) => {
            read_le::<4>(properties, 1)
        }
        (EncoderMethod::ID_LZMA2, &[size_code @ ..=40, ..]) => u64::from(2 | (size_code & 1)) << (size_code / 2 + 11),
        (EncoderMethod::ID_BZIP2 | EncoderMethod::ID_LZ4, _) => 16 << 20,
        // The largest window that libzstd accepts by default.
        (EncoderMethod::ID_ZSTD, _) => 128 << 20,
        _ => 0,
    }
}

/// Returns the recorded error of `source`, if any. Otherwise returns `error`, as a password error if `block` is
/// encrypted.
fn classify_error(error: Error, source: &ErrorCapturingSource<'_>, block: &Block) -> Error {
    let is_aes = |coder: &Coder| coder.encoder_method_id() == EncoderMethod::ID_AES256_SHA256;
    match source.error.check() {
        Err(source_error) => source_error,
        Ok(()) if block.coders.iter().any(is_aes) => map_to_password_error(error),
        Ok(()) => error,
    }
}

/// Verifies the size and the CRC-32 of one entry, and repeats its first error.
struct VerifyingReader<'a> {
    inner: &'a mut dyn Read,
    verifier: CrcVerifier,
    source: &'a ErrorCapturingSource<'a>,
    block: &'a Block,
    error: Option<Error>,
    /// Whether `error` came from the block's decoder, in which case later entries cannot be read.
    has_decoder_failed: bool,
}

impl VerifyingReader<'_> {
    fn read_and_verify(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let len =
            self.inner.read(buffer).map_err(convert_decoder_error).inspect_err(|_| self.has_decoder_failed = true)?;
        self.verifier.update(&buffer[..len])?;
        if len == 0 && !buffer.is_empty() {
            self.verifier.finish()?;
        }
        Ok(len)
    }
}

impl Read for VerifyingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.error.clone().map_or(Ok(()), Err)?;
        self.read_and_verify(buffer)
            .map_err(|error| self.error.insert(classify_error(error, self.source, self.block)).clone().into())
    }
}
