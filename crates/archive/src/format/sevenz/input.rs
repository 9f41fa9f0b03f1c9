//! Adapts a source to the `Read + Seek` input of `sevenz-rust2`, without a network round trip for each seek.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read, Seek, SeekFrom};

use s3unpack_core::Result;

use crate::io::{InputErrorSlot, RandomAccess, read_range};

/// The maximum forward seek that discards bytes of the open ranged read, which is faster than a new request.
const MAX_GAP_LEN: u64 = 1 << 20;
const WINDOW_LEN: u64 = 2 << 20;
/// The maximum number of cached windows. BCJ2 alternates between four streams.
const MAX_WINDOW_COUNT: usize = 4;
/// The number of bytes that a [`WindowedInput`] occupies.
pub(super) const WINDOWED_INPUT_MEMORY: u64 = WINDOW_LEN * MAX_WINDOW_COUNT as u64;

/// A source that records its first read error in `error`.
pub(super) struct ErrorCapturingSource<'a> {
    inner: &'a dyn RandomAccess,
    pub error: InputErrorSlot,
}

impl<'a> ErrorCapturingSource<'a> {
    pub fn new(inner: &'a dyn RandomAccess) -> Self {
        Self { inner, error: InputErrorSlot::default() }
    }

    /// Returns the offset after applying `seek` at `offset`.
    fn resolve_seek(&self, offset: u64, seek: SeekFrom) -> io::Result<u64> {
        let new_offset = match seek {
            SeekFrom::Start(new_offset) => Some(new_offset),
            SeekFrom::Current(delta) => offset.checked_add_signed(delta),
            SeekFrom::End(delta) => self.inner.size().checked_add_signed(delta),
        };
        Ok(new_offset.ok_or(io::ErrorKind::InvalidInput)?)
    }
}

/// The input for reads that only move forward. It keeps one ranged read open, up to `end`.
pub(super) struct SequentialInput<'a> {
    source: &'a ErrorCapturingSource<'a>,
    offset: u64,
    end: u64,
    stream: Option<OpenStream<'a>>,
}

struct OpenStream<'a> {
    reader: Box<dyn BufRead + 'a>,
    /// The offset in the source of the next byte of `reader`.
    offset: u64,
}

impl<'a> SequentialInput<'a> {
    pub fn new(source: &'a ErrorCapturingSource<'a>, end: u64) -> Self {
        Self { source, offset: 0, end, stream: None }
    }

    /// Closes the ranged read, because a [`RandomAccess`] is read one range at a time.
    pub fn close_stream(&mut self) {
        self.stream = None;
    }

    /// Returns a reader at `self.offset`. Reuses `self.stream` if it is at most [`MAX_GAP_LEN`] bytes before that
    /// offset, and otherwise opens a new ranged read.
    fn position_reader(&mut self) -> Result<&mut Box<dyn BufRead + 'a>> {
        let offset = self.offset;
        let is_reusable = |stream: &OpenStream| offset.checked_sub(stream.offset).is_some_and(|gap| gap <= MAX_GAP_LEN);
        let reader = match self.stream.take().filter(is_reusable) {
            Some(stream) if stream.offset == offset => stream.reader,
            Some(mut stream) => {
                io::copy(&mut stream.reader.by_ref().take(offset - stream.offset), &mut io::sink())?;
                stream.reader
            }
            None => self.source.inner.open(offset..self.end)?,
        };
        Ok(&mut self.stream.insert(OpenStream { reader, offset }).reader)
    }
}

impl BufRead for SequentialInput<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.offset >= self.end {
            return Ok(&[]);
        }
        let error_slot = &self.source.error;
        let reader = self.position_reader().map_err(|error| error_slot.record(error))?;
        reader.fill_buf().map_err(|error| error_slot.record(error))
    }

    fn consume(&mut self, len: usize) {
        if let Some(stream) = &mut self.stream {
            stream.reader.consume(len);
            stream.offset += len as u64;
            self.offset += len as u64;
        }
    }
}

impl Read for SequentialInput<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

impl Seek for SequentialInput<'_> {
    fn seek(&mut self, seek: SeekFrom) -> io::Result<u64> {
        self.offset = self.source.resolve_seek(self.offset, seek)?;
        Ok(self.offset)
    }
}

/// The input for reads that alternate between a few offsets. It caches a window at each offset, and keeps no ranged
/// read open.
pub(super) struct WindowedInput<'a> {
    source: &'a ErrorCapturingSource<'a>,
    offset: u64,
    end: u64,
    /// The cached windows, most recently used first.
    windows: VecDeque<CachedWindow>,
}

struct CachedWindow {
    start: u64,
    bytes: Vec<u8>,
}

impl CachedWindow {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl<'a> WindowedInput<'a> {
    pub fn new(source: &'a ErrorCapturingSource<'a>, end: u64) -> Self {
        Self { source, offset: 0, end, windows: VecDeque::new() }
    }

    /// Removes the window that contains `self.offset` from the cache, or else fetches it.
    fn take_window(&mut self) -> io::Result<CachedWindow> {
        let offset = self.offset;
        let index = self.windows.iter().position(|window| (window.start..window.end()).contains(&offset));
        if let Some(window) = index.and_then(|index| self.windows.remove(index)) {
            return Ok(window);
        }
        // A window that ends at `offset` is exhausted, so it is evicted before the windows of other streams.
        self.windows.retain(|window| window.end() != offset);
        self.windows.truncate(MAX_WINDOW_COUNT - 1);
        let range = offset..self.end.min(offset + WINDOW_LEN);
        let bytes = read_range(self.source.inner, range).map_err(|error| self.source.error.record(error))?;
        Ok(CachedWindow { start: offset, bytes })
    }
}

impl Read for WindowedInput<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.offset >= self.end {
            return Ok(0);
        }
        let window = self.take_window()?;
        let len = (&window.bytes[(self.offset - window.start) as usize..]).read(buffer)?;
        self.windows.push_front(window);
        self.offset += len as u64;
        Ok(len)
    }
}

impl Seek for WindowedInput<'_> {
    fn seek(&mut self, seek: SeekFrom) -> io::Result<u64> {
        self.offset = self.source.resolve_seek(self.offset, seek)?;
        Ok(self.offset)
    }
}
