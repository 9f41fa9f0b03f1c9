//! Reader adapters that report progress and emulate skipping.

use std::io::{self, BufRead, Read};

use super::visitor::Visitor;
use crate::io::{SkipRead, discard_bytes};

/// Reports every byte that is read or skipped to [`Visitor::on_source_consumed`].
pub(super) struct ProgressReader<'a, R> {
    inner: R,
    visitor: &'a dyn Visitor,
}

impl<'a, R> ProgressReader<'a, R> {
    pub fn new(inner: R, visitor: &'a dyn Visitor) -> Self {
        Self { inner, visitor }
    }
}

impl<R: Read> Read for ProgressReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|len| self.visitor.on_source_consumed(*len as u64))
    }
}

impl<R: BufRead> BufRead for ProgressReader<'_, R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.inner.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.visitor.on_source_consumed(len as u64);
        self.inner.consume(len);
    }
}

impl<R: SkipRead> SkipRead for ProgressReader<'_, R> {
    fn skip(&mut self, len: u64) -> io::Result<u64> {
        self.inner.skip(len).inspect(|skipped_len| self.visitor.on_source_consumed(*skipped_len))
    }
}

/// Implements [`SkipRead`] for a reader that cannot seek, such as a decoder, by discarding bytes.
pub(super) struct UnseekableReader<R>(pub R);

impl<R: Read> Read for UnseekableReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R: Read> SkipRead for UnseekableReader<R> {
    fn skip(&mut self, len: u64) -> io::Result<u64> {
        discard_bytes(&mut self.0, len)
    }
}
