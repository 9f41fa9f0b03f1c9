//! Input traits and small read helpers that the container parsers and the walker share.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::OnceLock;

use s3unpack_core::{Error, Result};

use crate::error::ArchiveError;

const MIN_DISCARD_BUFFER_LEN: u64 = 4 << 10;
/// The maximum buffer length of [`discard_bytes`], which is large enough for the decoders' fast paths.
const MAX_DISCARD_BUFFER_LEN: u64 = 512 << 10;

/// Bytes that can be read from any offset.
pub trait RandomAccess: Sync {
    /// Returns the number of bytes.
    fn size(&self) -> u64;

    /// Streams `range`. Each call may cost a network round trip, so callers open few, exact ranges, one at a time.
    fn open(&self, range: Range<u64>) -> Result<Box<dyn BufRead + '_>>;
}

impl RandomAccess for [u8] {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn open(&self, range: Range<u64>) -> Result<Box<dyn BufRead + '_>> {
        Ok(Box::new(slice_range(self, range)))
    }
}

impl RandomAccess for Vec<u8> {
    fn size(&self) -> u64 {
        self[..].size()
    }

    fn open(&self, range: Range<u64>) -> Result<Box<dyn BufRead + '_>> {
        self[..].open(range)
    }
}

/// A reader that may be able to skip bytes without fetching them.
pub trait SkipRead: Read {
    /// Skips `len` bytes, and returns the number skipped, which is less than `len` only at the end of the input.
    fn skip(&mut self, len: u64) -> io::Result<u64>;
}

impl SkipRead for &[u8] {
    fn skip(&mut self, len: u64) -> io::Result<u64> {
        let skipped_len = clamp_len(self.len(), len);
        *self = &self[skipped_len..];
        Ok(skipped_len as u64)
    }
}

impl<R: SkipRead + ?Sized> SkipRead for Box<R> {
    #[inline]
    fn skip(&mut self, len: u64) -> io::Result<u64> {
        (**self).skip(len)
    }
}

/// Reads and discards up to `max_len` bytes, and returns the number discarded.
pub fn discard_bytes(reader: &mut dyn Read, max_len: u64) -> io::Result<u64> {
    let mut buffer = Vec::new();
    let mut discarded_len = 0_u64;
    while discarded_len < max_len {
        // Most calls discard few bytes or none, so `buffer` grows in proportion to `discarded_len`.
        let buffer_len = discarded_len.saturating_mul(2).clamp(MIN_DISCARD_BUFFER_LEN, MAX_DISCARD_BUFFER_LEN);
        buffer.resize(buffer_len.min(max_len - discarded_len) as usize, 0);
        match reader.read(&mut buffer)? {
            0 => break,
            len => discarded_len += len as u64,
        }
    }
    Ok(discarded_len)
}

/// The reader of a member that cannot be decoded. Every read returns the wrapped error.
pub(crate) struct FailingReader(pub Error);

impl Read for FailingReader {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(self.0.clone().into())
    }
}

/// Records the first error of an input that a library reads.
///
/// Libraries wrap I/O errors in their own types, so without this record an error of the store would be reported as
/// corrupt data.
#[derive(Default)]
pub(crate) struct InputErrorSlot(OnceLock<Error>);

impl InputErrorSlot {
    /// Records `error` unless an error is already recorded, and returns the recorded error.
    pub fn record(&self, error: impl Into<Error>) -> io::Error {
        self.0.get_or_init(|| error.into()).clone().into()
    }

    /// Fails with the recorded error, if any.
    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}

/// Reads all of `range` into memory. The caller bounds its length.
pub(crate) fn read_range(source: &dyn RandomAccess, range: Range<u64>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    if !bytes.is_empty() {
        source.open(range)?.read_exact(&mut bytes)?;
    }
    Ok(bytes)
}

/// Fills `buffer` from a member's data. If `input` ends first, the error states that the `format` data is corrupt.
pub(crate) fn read_exact_data(input: &mut dyn Read, buffer: &mut [u8], format: &'static str) -> Result<()> {
    input.read_exact(buffer).map_err(|source| match source.kind() {
        io::ErrorKind::UnexpectedEof => ArchiveError::DataCorrupt { format, source }.into(),
        _ => source.into(),
    })
}

/// Returns the part of `range` that lies within `bytes`.
pub(crate) fn slice_range(bytes: &[u8], range: Range<u64>) -> &[u8] {
    let end = clamp_len(bytes.len(), range.end);
    &bytes[clamp_len(end, range.start)..end]
}

/// Reads the `N`-byte little-endian integer at `offset`. Panics if `bytes` is too short.
pub(crate) fn read_le<const N: usize>(bytes: &[u8], offset: usize) -> u64 {
    let mut padded_bytes = [0; 8];
    padded_bytes[..N].copy_from_slice(&bytes[offset..offset + N]);
    u64::from_le_bytes(padded_bytes)
}

/// Returns the smaller of `len` and `max_len`.
#[inline]
pub(crate) fn clamp_len(len: usize, max_len: u64) -> usize {
    max_len.min(len as u64) as usize
}
