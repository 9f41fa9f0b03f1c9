//! The compressed input of a decoder: a buffered reader with an offset, lookahead across slices, and pushback.

use std::io::{self, BufRead};

use s3unpack_core::{Error, Result};

use super::error::{CodecError, Corruption};

/// A reader of compressed bytes that tracks its offset in the stream.
pub(super) struct CompressedInput<'a> {
    source: StickyErrorReader<'a>,
    /// Bytes already consumed from `source`. `lookahead[lookahead_start..]` is returned before `source` is read again.
    lookahead: Vec<u8>,
    lookahead_start: usize,
    offset: u64,
    format: &'static str,
}

impl<'a> CompressedInput<'a> {
    /// Wraps `reader`, which starts at `offset` in the stream. `format` names the compression format in error messages.
    pub fn new(reader: impl BufRead + 'a, offset: u64, format: &'static str) -> Self {
        let source = StickyErrorReader { reader: Box::new(reader), error: None };
        Self { source, lookahead: Vec::new(), lookahead_start: 0, offset, format }
    }

    /// Returns the offset of the next byte in the stream.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Returns the name of the compression format.
    pub fn format(&self) -> &'static str {
        self.format
    }

    /// Returns the next bytes without consuming them. The slice is empty only at the end of the input.
    pub fn fill_buf(&mut self) -> Result<&[u8]> {
        if self.lookahead_start < self.lookahead.len() {
            Ok(&self.lookahead[self.lookahead_start..])
        } else {
            self.source.fill_buf()
        }
    }

    /// Consumes `len` of the bytes that the last [`fill_buf`](Self::fill_buf) or [`peek`](Self::peek) returned.
    pub fn consume(&mut self, len: usize) {
        self.offset += len as u64;
        if self.lookahead_start < self.lookahead.len() {
            self.lookahead_start += len;
        } else {
            self.source.reader.consume(len);
        }
    }

    /// Returns the next `len` bytes, or fewer at the end of the input. They are copied only if they span slices.
    pub fn peek(&mut self, len: usize) -> Result<&[u8]> {
        if len == 0 {
            return Ok(&[]);
        }
        if self.fill_buf()?.len() < len {
            self.discard_consumed_lookahead();
            self.lookahead.reserve_exact(len - self.lookahead.len());
            while self.lookahead.len() < len {
                let data = self.source.fill_buf()?;
                let copied_len = data.len().min(len - self.lookahead.len());
                if copied_len == 0 {
                    return Ok(&self.lookahead);
                }
                self.lookahead.extend_from_slice(&data[..copied_len]);
                self.source.reader.consume(copied_len);
            }
        }
        Ok(&self.fill_buf()?[..len])
    }

    /// Returns exactly `len` bytes without consuming them, or fails with [`CodecError::Truncated`].
    pub fn peek_exact(&mut self, len: usize) -> Result<&[u8]> {
        let available_len = self.peek(len)?.len();
        if available_len < len {
            self.consume(available_len);
            return Err(self.to_truncated_error());
        }
        self.peek(len)
    }

    /// Reads exactly `N` bytes.
    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.peek_exact(N)?);
        self.consume(N);
        Ok(bytes)
    }

    /// Reads a little-endian 32-bit integer.
    pub fn read_u32_le(&mut self) -> Result<u32> {
        self.read_array().map(u32::from_le_bytes)
    }

    /// Consumes `len` bytes without buffering them.
    pub fn skip_bytes(&mut self, len: u64) -> Result<()> {
        let mut remaining_len = len;
        while remaining_len > 0 {
            let skipped_len = remaining_len.min(self.fill_buf()?.len() as u64);
            if skipped_len == 0 {
                return Err(self.to_truncated_error());
            }
            self.consume(skipped_len as usize);
            remaining_len -= skipped_len;
        }
        Ok(())
    }

    /// Pushes back `bytes`, which must be the most recently consumed bytes, so that they are read again.
    pub fn unread_bytes(&mut self, mut bytes: Vec<u8>) {
        self.offset -= bytes.len() as u64;
        bytes.extend_from_slice(&self.lookahead[self.lookahead_start..]);
        self.lookahead = bytes;
        self.lookahead_start = 0;
    }

    /// Frees the memory of pushed-back bytes that have been consumed again.
    pub fn shrink_to_fit(&mut self) {
        self.discard_consumed_lookahead();
        self.lookahead.shrink_to_fit();
    }

    /// Returns a [`CodecError::Truncated`] at the current offset.
    #[cold]
    pub fn to_truncated_error(&self) -> Error {
        CodecError::Truncated { format: self.format, offset: self.offset }.into()
    }

    /// Returns a [`CodecError::Corrupt`] at the current offset.
    #[cold]
    pub fn to_corrupt_error(&self, source: Corruption) -> Error {
        CodecError::Corrupt { format: self.format, offset: self.offset, source }.into()
    }

    fn discard_consumed_lookahead(&mut self) {
        self.lookahead.drain(..self.lookahead_start);
        self.lookahead_start = 0;
    }
}

/// A reader that returns its first error from every later call. A decoder can therefore ignore an error during
/// read-ahead, and report it after it has returned the output that precedes it.
struct StickyErrorReader<'a> {
    reader: Box<dyn BufRead + 'a>,
    error: Option<Error>,
}

impl StickyErrorReader<'_> {
    fn fill_buf(&mut self) -> Result<&[u8]> {
        loop {
            if let Some(error) = &self.error {
                return Err(error.clone());
            }
            match self.reader.fill_buf() {
                Ok([]) => return Ok(&[]),
                // The borrow checker rejects returning the first call's slice from inside the loop.
                Ok(_) => return Ok(self.reader.fill_buf()?),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => self.error = Some(error.into()),
            }
        }
    }
}
