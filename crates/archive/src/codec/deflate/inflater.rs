//! Wraps `sirocco`'s decoder to track the state that it does not expose, and to recover the valid output that precedes
//! an error.

use s3unpack_core::Result;
use sirocco::inflate::Decoder as SiroccoDecoder;

use super::block_header::MAX_HEADER_LEN;
use crate::codec::error::Corruption;
use crate::codec::input::CompressedInput;

/// A `sirocco` decoder and its position in the stream.
pub(super) struct Inflater {
    pub decoder: Box<SiroccoDecoder>,
    /// The index in the output buffer at which `decoder` writes next.
    pub write_index: usize,
    pub has_started: bool,
    pub has_ended: bool,
    /// A copy of `decoder` from before its last call. A failed call does not report how much valid output it wrote, so
    /// it is retried from this copy with half the input, until only the invalid byte remains.
    snapshot: Option<Box<SiroccoDecoder>>,
    /// The maximum input length of one call. Each failed call halves it.
    max_input_len: usize,
    /// The first [`MAX_HEADER_LEN`] bytes of the stream, or of a resumed stream's preamble and the bytes after it.
    pub stream_prefix: Vec<u8>,
    /// The bit offset in `stream_prefix` at which a block header starts.
    pub first_header_bit_offset: usize,
}

impl Default for Inflater {
    fn default() -> Self {
        Self {
            decoder: Box::new(SiroccoDecoder::new(sirocco::Format::Deflate)),
            write_index: 0,
            has_started: false,
            has_ended: false,
            snapshot: None,
            max_input_len: usize::MAX,
            stream_prefix: Vec::new(),
            first_header_bit_offset: 0,
        }
    }
}

impl Inflater {
    /// Prepares for a new stream. `decoder` itself is reset by the next [`inflate_slice`](Self::inflate_slice).
    pub fn reset(&mut self) {
        self.write_index = 0;
        self.has_started = false;
        self.has_ended = false;
        self.max_input_len = usize::MAX;
        self.stream_prefix.clear();
        self.first_header_bit_offset = 0;
    }

    /// Decodes one slice of `input`, up to `stop_offset`, into `buffer[self.write_index..]`, which must not be empty.
    pub fn inflate_slice(&mut self, input: &mut CompressedInput, stop_offset: u64, buffer: &mut [u8]) -> Result<()> {
        let max_len = (stop_offset - input.offset()).min(self.max_input_len as u64);
        let data = input.fill_buf()?;
        let data = &data[..max_len.min(data.len() as u64) as usize];
        match &mut self.snapshot {
            _ if !self.has_started => self.decoder.reset(),
            Some(snapshot) => snapshot.clone_from(&self.decoder),
            None => self.snapshot = Some(self.decoder.clone()),
        }
        // The end-of-input argument is always `false`: with `true`, a truncated stream fails without reporting output.
        let progress = match self.decoder.decompress(data, buffer, false) {
            Ok(progress) => progress,
            Err(error) => {
                if let Some(snapshot) = &mut self.snapshot {
                    std::mem::swap(&mut self.decoder, snapshot);
                }
                self.max_input_len = data.len() / 2;
                if self.max_input_len == 0 {
                    return Err(input.to_corrupt_error(Corruption::from_decoder_error(error)));
                }
                return Ok(());
            }
        };
        if data.is_empty() && progress.output.is_empty() && !progress.done {
            return Err(input.to_truncated_error());
        }
        self.has_started = true;
        self.has_ended = progress.done;
        self.write_index += progress.output.len();
        if !self.has_ended {
            let missing_prefix_len = MAX_HEADER_LEN.saturating_sub(self.stream_prefix.len());
            self.stream_prefix.extend_from_slice(&data[..progress.consumed.min(missing_prefix_len)]);
        }
        input.consume(progress.consumed);
        Ok(())
    }

    /// Moves the window to the start of `buffer`, and the write position to the end of the window.
    pub fn compact_buffer(&mut self, buffer: &mut [u8]) {
        self.write_index -= self.decoder.make_room(buffer);
    }
}
