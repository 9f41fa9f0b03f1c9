//! Decodes one Deflate64 stream with the `deflate64` crate. It produces no resume points.

use deflate64::InflaterManaged;
use s3unpack_core::Result;

use super::driver::DecoderStateMachine;
use super::error::Corruption;
use super::input::CompressedInput;
use super::output::OutputBuffer;

pub(super) struct Deflate64Decoder {
    inflater: Box<InflaterManaged>,
}

impl Deflate64Decoder {
    pub fn new() -> Self {
        Self { inflater: Box::new(InflaterManaged::new()) }
    }
}

impl DecoderStateMachine for Deflate64Decoder {
    fn decode_step(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<bool> {
        let progress = self.inflater.inflate(input.fill_buf()?, output.unfilled_mut());
        input.consume(progress.bytes_consumed);
        output.advance(progress.bytes_written);
        if self.inflater.available_output() > 0 {
            Ok(false)
        } else if self.inflater.errored() {
            Err(input.to_corrupt_error(Corruption::from_decoder_error("the inflater rejected a Deflate64 block")))
        } else if progress.bytes_consumed + progress.bytes_written == 0 && !self.inflater.finished() {
            Err(input.to_truncated_error())
        } else {
            Ok(self.inflater.finished())
        }
    }
}
