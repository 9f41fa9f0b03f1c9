//! The inverse Burrows-Wheeler transform (BWT).
//!
//! The last-to-first (LF) mapping maps each row of the last column to the row of the preceding byte in the original
//! data. Traversing that chain sequentially causes one cache miss per byte. The chain is therefore split into segments
//! at evenly spaced rows, independent lanes traverse many segments in an interleaved loop, and the segments are then
//! concatenated in order.

use super::buffer::get_scratch_slice;
use super::column::BwtColumn;

/// The number of segments that are traversed concurrently. Values from 32 to 56 measured about equally fast on Zen 5.
const LANE_COUNT: usize = 48;
/// The number of bytes per lane in a tile. An odd number of cache lines maps the lanes to different cache sets.
const STEPS_PER_TILE: usize = 17 * 64;
/// The extra tile capacity per lane, in segments of average length. Rows that do not fit are traversed sequentially.
const EXTRA_SEGMENTS_PER_LANE: usize = 10;
/// The minimum column length for interleaved traversal. A shorter column is traversed sequentially.
const MIN_INTERLEAVED_LEN: usize = 2048;
/// The first row of each segment is replaced with this flag and the index of the segment.
const SEGMENT_START_FLAG: u32 = 1 << 31;

/// The output of every lane for a range of steps. Steps count down, because the LF mapping produces bytes in reverse.
type OutputTile = [[u8; STEPS_PER_TILE]; LANE_COUNT];

/// A part of the LF chain.
#[derive(Clone, Copy, Default)]
struct ChainSegment {
    /// The row value at which traversal continues. Initially it is the value that [`SEGMENT_START_FLAG`] replaced; once
    /// the segment is fully traversed, it is the flagged start of the next segment.
    next_row: u32,
    /// The lane that traversed the segment. Its bytes are at `start_step..end_step` in that lane.
    lane: u32,
    start_step: u32,
    end_step: u32,
}

/// The segment list, whose allocation is reused for consecutive blocks.
#[derive(Default)]
pub struct InverseBwt {
    segments: Vec<ChainSegment>,
}

impl InverseBwt {
    /// Writes the original data to `output`, whose length must be `column.len`. `origin` is the index of the row that
    /// contains its last byte. The rows of `column` are overwritten.
    pub fn invert_column(&mut self, column: &mut BwtColumn, origin: usize, scratch: &mut Vec<u8>, output: &mut [u8]) {
        let len = column.len;
        let mut cumulative_counts = [0; 256];
        for byte in 1..256 {
            cumulative_counts[byte] = cumulative_counts[byte - 1] + (column.next_row_values[byte - 1] >> 8);
        }
        // A smaller `spacing` causes more branch mispredictions, and a larger `spacing` increases the idle time of
        // lanes at the end of the traversal.
        let spacing = len.isqrt() / 2 + 1;
        self.segments.clear();
        for row in column.rows[..len].iter_mut().skip(origin % spacing).step_by(spacing) {
            let next_row = std::mem::replace(row, SEGMENT_START_FLAG | self.segments.len() as u32);
            self.segments.push(ChainSegment { next_row, ..ChainSegment::default() });
        }
        let mut tiles: &mut [OutputTile] = &mut [];
        if len >= MIN_INTERLEAVED_LEN {
            // Idle lanes loop on a sentinel row that maps to itself.
            let sentinel_row = (len as u32) << 8;
            column.rows[len] = sentinel_row;
            let tile_count = (len / LANE_COUNT + EXTRA_SEGMENTS_PER_LANE * spacing).div_ceil(STEPS_PER_TILE);
            let tile_bytes = get_scratch_slice(scratch, tile_count * size_of::<OutputTile>());
            tiles = tile_bytes.as_chunks_mut().0.as_chunks_mut().0;
            self.traverse_segments(&column.rows, &cumulative_counts, origin as u32, sentinel_row, tiles);
        }
        let origin_row = SEGMENT_START_FLAG | (origin / spacing) as u32;
        self.concatenate_segments(&column.rows, &cumulative_counts, origin_row, tiles, output);
    }

    /// Traverses segments on all lanes until none remain or `tiles` is full. Not inlined, so that its loop has all
    /// registers available.
    #[inline(never)]
    fn traverse_segments(
        &mut self,
        rows: &[u32],
        cumulative_counts: &[u32; 256],
        origin: u32,
        sentinel_row: u32,
        tiles: &mut [OutputTile],
    ) {
        let mut scheduler = LaneScheduler {
            segments: &mut self.segments,
            active_segments: [None; _],
            next_segment_index: 0,
            active_lane_count: 0,
            sentinel_row,
        };
        // `origin` is a segment start, so every lane is assigned a segment in its first step.
        let mut row_indexes = [origin; LANE_COUNT];
        for (tile_index, tile) in tiles.iter_mut().enumerate().rev() {
            for step in (0..STEPS_PER_TILE).rev() {
                for lane in 0..LANE_COUNT {
                    let mut row = rows[row_indexes[lane] as usize];
                    if row & SEGMENT_START_FLAG != 0 {
                        row = scheduler.switch_segment(lane, row, tile_index * STEPS_PER_TILE + step + 1);
                    }
                    tile[lane][step] = row as u8;
                    row_indexes[lane] = apply_lf_mapping(row, cumulative_counts);
                    prefetch_row(rows, row_indexes[lane]);
                }
                if scheduler.active_lane_count == 0 {
                    return;
                }
            }
        }
        for (lane, &row_index) in row_indexes.iter().enumerate() {
            scheduler.finish_segment(lane, rows[row_index as usize], 0);
        }
    }

    /// Copies the segments from `tiles` to `output` in chain order, and traverses the rows that no lane reached.
    fn concatenate_segments(
        &self,
        rows: &[u32],
        cumulative_counts: &[u32; 256],
        origin_row: u32,
        tiles: &[OutputTile],
        output: &mut [u8],
    ) {
        let mut remaining_len = output.len();
        let mut row = origin_row;
        while row != origin_row || remaining_len == output.len() {
            if row & SEGMENT_START_FLAG == 0 {
                remaining_len -= 1;
                output[remaining_len] = row as u8;
                row = rows[apply_lf_mapping(row, cumulative_counts) as usize];
                continue;
            }
            let segment = self.segments[(row - SEGMENT_START_FLAG) as usize];
            let start_step = segment.start_step as usize;
            let mut end_step = segment.end_step as usize;
            while start_step < end_step {
                let tile_index = (end_step - 1) / STEPS_PER_TILE;
                let tile_start = tile_index * STEPS_PER_TILE;
                let lane_bytes = &tiles[tile_index][segment.lane as usize];
                let bytes = &lane_bytes[start_step.saturating_sub(tile_start)..end_step - tile_start];
                output[remaining_len - bytes.len()..remaining_len].copy_from_slice(bytes);
                remaining_len -= bytes.len();
                end_step -= bytes.len();
            }
            row = segment.next_row;
        }
        // The LF mapping is a permutation, so the chain always returns to the origin. If the data is periodic, that
        // happens after one period, which is then repeated.
        if remaining_len > 0 {
            output.copy_within(remaining_len.., 0);
            let mut filled_len = output.len() - remaining_len;
            while filled_len < output.len() {
                let copy_len = filled_len.min(output.len() - filled_len);
                output.copy_within(..copy_len, filled_len);
                filled_len += copy_len;
            }
        }
    }
}

/// Returns the index of the row that precedes `row` in the original data. `cumulative_counts[byte]` is the number of
/// bytes in the column that are less than `byte`.
#[inline(always)]
fn apply_lf_mapping(row: u32, cumulative_counts: &[u32; 256]) -> u32 {
    (row >> 8) + cumulative_counts[usize::from(row as u8)]
}

/// Prefetches `rows[index]` for the next step, which reduces the total decoding time by 20%.
#[inline(always)]
fn prefetch_row(rows: &[u32], index: u32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU supports SSE, and a prefetch does not access memory, so any address is valid.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(rows.as_ptr().wrapping_add(index as usize).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (rows, index);
}

/// Assigns segments to lanes.
struct LaneScheduler<'a> {
    segments: &'a mut [ChainSegment],
    /// For each lane, the index of the segment that it is traversing.
    active_segments: [Option<usize>; LANE_COUNT],
    next_segment_index: usize,
    active_lane_count: usize,
    sentinel_row: u32,
}

impl LaneScheduler<'_> {
    /// Finishes the segment of `lane` before `row`, and assigns the next segment. Returns that segment's first row, or
    /// the sentinel row if no segment remains.
    #[cold]
    fn switch_segment(&mut self, lane: usize, row: u32, step: usize) -> u32 {
        self.finish_segment(lane, row, step);
        let Some(segment) = self.segments.get_mut(self.next_segment_index) else { return self.sentinel_row };
        segment.lane = lane as u32;
        segment.end_step = step as u32;
        self.active_segments[lane] = Some(self.next_segment_index);
        self.next_segment_index += 1;
        self.active_lane_count += 1;
        segment.next_row
    }

    /// Records that the segment of `lane`, if it has one, stopped at `step` and continues at `next_row`.
    fn finish_segment(&mut self, lane: usize, next_row: u32, step: usize) {
        if let Some(segment_index) = self.active_segments[lane].take() {
            self.segments[segment_index].start_step = step as u32;
            self.segments[segment_index].next_row = next_row;
            self.active_lane_count -= 1;
        }
    }
}
