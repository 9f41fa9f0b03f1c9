//! Decodes a file that is a sequence of independent members.
//!
//! The start of every member is a resume point with an empty state. The first members are decoded on the calling
//! thread. Their sizes determine the buffer sizes for decoding the remaining members in parallel.

mod parallel;

use s3unpack_core::Result;

use self::parallel::{MemberSizeStats, ParallelDecoder};
use super::driver::DecoderStateMachine;
use super::input::CompressedInput;
use super::member_decoder::{MemberDecoder, seek_next_member};
use super::memory::DecoderMemory;
use super::output::OutputBuffer;
use super::resources::Resources;

/// After parallel decoding stops, this multiple of its discarded read-ahead is decoded sequentially. That limits the
/// discarded work to a small fraction of the total.
const SEQUENTIAL_BACKOFF_FACTOR: u64 = 4;

/// The offsets at which a member starts.
#[derive(Clone, Copy)]
struct MemberStart {
    input_offset: u64,
    output_offset: u64,
}

/// Decodes all members of a file, sequentially or in parallel.
pub(super) struct MultiMemberDecoder<'a, M> {
    member_decoder: M,
    /// The member that `member_decoder` is decoding. `None` between members.
    current_member: Option<MemberStart>,
    size_stats: MemberSizeStats,
    parallel_decoder: Option<ParallelDecoder<M>>,
    /// The input offset before which parallel decoding is not attempted.
    next_parallel_offset: u64,
    memory: DecoderMemory<'a>,
}

impl<'a, M: MemberDecoder> MultiMemberDecoder<'a, M> {
    /// Starts inside the member that `resumed_member` is decoding, or between members if it is `None`.
    pub fn new(resumed_member: Option<M>, resources: &'a dyn Resources) -> Self {
        // The start of a resumed member is unknown. With these offsets, its sizes saturate to 0.
        let unknown_start = MemberStart { input_offset: u64::MAX, output_offset: u64::MAX };
        Self {
            current_member: resumed_member.is_some().then_some(unknown_start),
            member_decoder: resumed_member.unwrap_or_default(),
            size_stats: MemberSizeStats::default(),
            parallel_decoder: None,
            next_parallel_offset: 0,
            memory: DecoderMemory::new(resources),
        }
    }

    /// Starts parallel decoding if possible, and otherwise starts the next member on the calling thread.
    fn start_member(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<()> {
        if input.offset() >= self.next_parallel_offset {
            input.shrink_to_fit();
            self.memory.optional_reservations.clear();
            self.parallel_decoder = ParallelDecoder::try_new(&self.size_stats, &self.memory);
            self.next_parallel_offset = input.offset() + self.size_stats.estimate_chunk_input_len();
        }
        if self.parallel_decoder.is_none() {
            if input.offset() > 0 {
                output.record_stateless_point(input.offset());
            }
            self.current_member = Some(MemberStart { input_offset: input.offset(), output_offset: output.offset() });
            self.member_decoder.start_member(input, &mut self.memory)?;
        }
        Ok(())
    }
}

impl<M: MemberDecoder> DecoderStateMachine for MultiMemberDecoder<'_, M> {
    fn decode_step(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<bool> {
        if let Some(member_start) = self.current_member {
            if self.member_decoder.decode_step(input, output, &mut self.memory)? {
                let input_len = input.offset().saturating_sub(member_start.input_offset);
                let output_len = output.offset().saturating_sub(member_start.output_offset);
                self.size_stats.record_member(input_len, output_len);
                self.current_member = None;
            }
        } else if let Some(mut parallel_decoder) = self.parallel_decoder.take() {
            if parallel_decoder.decode_step(input, output)? {
                let read_ahead_offset = input.offset();
                self.memory.optional_reservations.push(parallel_decoder.unread_remaining_input(input)?);
                let discarded_len = read_ahead_offset - input.offset();
                self.next_parallel_offset = input.offset() + SEQUENTIAL_BACKOFF_FACTOR * discarded_len.max(1);
            } else {
                self.parallel_decoder = Some(parallel_decoder);
            }
        } else if seek_next_member::<M>(input)? {
            self.start_member(input, output)?;
        } else {
            return Ok(true);
        }
        Ok(false)
    }
}
