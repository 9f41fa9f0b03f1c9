//! Searches for resume points, because `sirocco` does not report block boundaries.
//!
//! Most streams start a stored or dynamic block every few tens of KiB, and a scan of the input detects those headers.
//! The scan cannot detect fixed blocks, and some fast encoders (zlib-ng at level 1, igzip at level 0) write a file as a
//! single block. The search therefore also tests whether the decoder is inside a fixed block, or inside a block with
//! the same header as the stream's first block.

use super::block_header::{BlockHeader, find_header_candidate};
use super::inflater::Inflater;
use super::point::DeflateResumePoint;
use super::probe::ResumePointProbe;

/// The maximum number of input bytes that are scanned ahead of the decoder.
const MAX_LOOKAHEAD_BYTES: usize = 32 << 10;
/// The maximum length of a match: a length code, a distance code and their extra bits. Any range of this many bits
/// contains a symbol boundary.
const MAX_SYMBOL_BITS: usize = 48;
/// The number of scanned bytes between attempts to find a point inside the current block.
const MID_BLOCK_PROBE_INTERVAL_BYTES: usize = 256 << 10;
/// The cost of a failed probe, as the number of bytes that can be scanned in about the same time.
const PROBE_COST_BYTES: usize = 2 << 10;
/// After scanning this many bytes without a result, the search skips [`BACKOFF_BYTES`] of input. That bounds its
/// overhead on a stream that has no resume points.
const MAX_SCAN_BYTES: usize = 1 << 20;
const BACKOFF_BYTES: u64 = 64 << 20;

/// The state of the search for one resume point.
#[derive(Default)]
pub(super) struct ResumePointSearch {
    /// The input offset at which the search continues.
    next_offset: u64,
    /// The cost of the search so far: the bytes scanned, plus [`PROBE_COST_BYTES`] per probed candidate.
    cost_bytes: usize,
    /// The value of `cost_bytes` at which the next mid-block probe runs.
    next_mid_block_probe_cost: usize,
}

impl ResumePointSearch {
    /// Returns the input offset at which a decoder that is at `input_offset` must pause for the search.
    pub fn get_stop_offset(&self, input_offset: u64) -> u64 {
        if self.next_offset > input_offset { self.next_offset } else { u64::MAX }
    }

    /// Searches `input`, which starts at `input_offset` and which `inflater` decodes next. `window` is the inflater's
    /// most recent output.
    pub fn search_input(
        &mut self,
        inflater: &Inflater,
        window: &[u8],
        input: &[u8],
        input_offset: u64,
    ) -> Option<DeflateResumePoint> {
        if input_offset < self.next_offset {
            return None;
        }
        let create_probe = || ResumePointProbe::new(&inflater.decoder, window, input, input_offset);
        let mut point = None;
        if self.cost_bytes >= self.next_mid_block_probe_cost {
            self.next_mid_block_probe_cost = self.cost_bytes + MID_BLOCK_PROBE_INTERVAL_BYTES;
            point = find_mid_block_point(inflater, create_probe(), (8 * input.len()).min(MAX_SYMBOL_BITS));
        }
        let mut scanned_len = input.len().min(MAX_LOOKAHEAD_BYTES);
        if point.is_none()
            && let Some(candidate) = find_header_candidate(input, scanned_len)
        {
            // A candidate is probed only once the decoder has advanced to its first byte.
            scanned_len = candidate.byte_index.max(1);
            if candidate.byte_index == 0 {
                point = create_probe().verify_point(candidate.body_bit_offset, &candidate.header);
                self.cost_bytes += PROBE_COST_BYTES;
            }
        }
        self.cost_bytes += scanned_len;
        self.next_offset = input_offset + scanned_len as u64;
        if point.is_some() {
            *self = Self::default();
        } else if self.cost_bytes > MAX_SCAN_BYTES {
            *self = Self { next_offset: input_offset + BACKOFF_BYTES, ..Self::default() };
        }
        point
    }
}

/// Probes each bit offset up to `max_bit_offset` with the fixed block headers and the stream's first block header.
fn find_mid_block_point(
    inflater: &Inflater,
    mut probe: ResumePointProbe,
    max_bit_offset: usize,
) -> Option<DeflateResumePoint> {
    // A probe tests only the codewords of the candidate header. If its distance code is incomplete, the actual block
    // could have additional codewords and still pass.
    let first_header = BlockHeader::parse_dynamic(&inflater.stream_prefix, inflater.first_header_bit_offset)
        .filter(|header| header.codes.as_ref().is_some_and(|codes| codes.distance_code.is_complete()));
    let mut headers = [BlockHeader::new_fixed(false), BlockHeader::new_fixed(true)].into_iter().chain(first_header);
    headers.find_map(|header| (0..=max_bit_offset).find_map(|bit_offset| probe.verify_point(bit_offset, &header)))
}
