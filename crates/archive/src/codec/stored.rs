//! Copies uncompressed data. Every offset is a resume point with an empty state.

use s3unpack_core::Result;

use super::driver::DecoderStateMachine;
use super::input::CompressedInput;
use super::output::OutputBuffer;

pub(super) struct StoredDecoder;

impl DecoderStateMachine for StoredDecoder {
    fn decode_step(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<bool> {
        output.record_stateless_point(input.offset());
        let copied_len = output.write_bytes(input.fill_buf()?);
        input.consume(copied_len);
        Ok(copied_len == 0)
    }
}
