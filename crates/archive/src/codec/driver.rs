//! Adapts a codec's state machine to [`Decoder`], and enforces the invariants that all decoders share: output is
//! returned before the error that follows it, and the final result is repeated by every later read.

use std::io::{self, BufRead, Read};

use s3unpack_core::Result;

use super::decoder::{Decoder, ResumePoint};
use super::input::CompressedInput;
use super::output::{OutputBuffer, ResumePointRequest};

/// The codec-specific part of a decoder.
pub(super) trait DecoderStateMachine {
    /// Consumes some input or produces some output, and returns whether the stream has ended. `output` is not full.
    /// Bytes written to `output` reach the caller even if this call then fails.
    fn decode_step(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<bool>;
}

/// Creates a decoder that runs `state_machine` on `input`, starting from the offsets of `resume_point` or from 0.
pub(super) fn drive_decoder<'a>(
    state_machine: impl DecoderStateMachine + 'a,
    format: &'static str,
    input: impl BufRead + 'a,
    resume_point: Option<&ResumePoint>,
) -> Box<dyn Decoder + 'a> {
    Box::new(StateMachineDriver {
        state_machine,
        input: CompressedInput::new(input, resume_point.map_or(0, |point| point.input), format),
        output_offset: resume_point.map_or(0, |point| point.output),
        point_request: ResumePointRequest::Inactive,
        final_result: None,
    })
}

struct StateMachineDriver<'a, S> {
    state_machine: S,
    input: CompressedInput<'a>,
    /// The offset in the uncompressed stream of the next byte that `read` returns.
    output_offset: u64,
    point_request: ResumePointRequest,
    /// Set when the stream has ended or failed.
    final_result: Option<Result<()>>,
}

impl<S: DecoderStateMachine> Read for StateMachineDriver<'_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut output = OutputBuffer::new(buffer, self.output_offset, std::mem::take(&mut self.point_request));
        while self.final_result.is_none() && !output.is_full() {
            match self.state_machine.decode_step(&mut self.input, &mut output) {
                Ok(false) => {}
                Ok(true) => self.final_result = Some(Ok(())),
                Err(error) => self.final_result = Some(Err(error)),
            }
        }
        let filled_len = output.filled().len();
        self.output_offset = output.offset();
        self.point_request = output.into_point_request();
        match &self.final_result {
            Some(Err(error)) if filled_len == 0 => Err(error.clone().into()),
            _ => Ok(filled_len),
        }
    }
}

impl<S: DecoderStateMachine> Decoder for StateMachineDriver<'_, S> {
    fn request_resume_point(&mut self) {
        if let ResumePointRequest::Inactive = self.point_request {
            self.point_request = ResumePointRequest::Pending;
        }
    }

    fn take_resume_point(&mut self) -> Option<ResumePoint> {
        match std::mem::take(&mut self.point_request) {
            ResumePointRequest::Fulfilled(point) if point.output <= self.output_offset => Some(point),
            point_request => {
                self.point_request = point_request;
                None
            }
        }
    }
}
