//! Chooses part sizes. Parts are as small as S3's limit of 10,000 parts allows, because a fixed amount of memory then
//! supports more concurrent uploads.

use s3unpack_archive::walker::WalkSource;
use s3unpack_core::Result;
use s3unpack_store::Part;

use crate::memory::{BufferPool, MIB, MIN_PART_SIZE, build_memory_limit_error};
use crate::source::SourceContent;

const MAX_PART_COUNT: u64 = 10_000;
const MAX_PART_SIZE: u64 = 5 << 30;
/// The maximum size of a single PUT. Up to this size, the three additional round trips of a multipart upload take
/// longer than parallel parts save.
const MAX_PUT_SIZE: u64 = 8 * MIB;
/// A pool below this capacity uses no PUT buffer larger than `MIN_PART_SIZE`.
const MIN_POOL_FOR_LARGE_PUT: u64 = 16 * MAX_PUT_SIZE;
/// The target part count of a server-side copy. Copied parts use no memory, so the count only has to allow parallelism.
const COPY_PART_COUNT: u64 = 2000;
/// Extra bytes in the last buffer. Decoders are faster with spare capacity, which also detects a member that is longer
/// than declared.
const SPARE_CAPACITY: u64 = 512;

/// Returns whether an object of `size` bytes is always written as a multipart upload.
pub(crate) fn requires_multipart(size: u64) -> bool {
    size > MAX_PUT_SIZE
}

pub(super) struct PartSizer<'a> {
    pool: &'a BufferPool,
    exact_size: Option<u64>,
    min_size: u64,
    /// Set if the output is the source's entire content, so that the read position predicts the output's size.
    pub source: Option<&'a SourceContent>,
    sent_len: u64,
    sent_part_count: u64,
}

impl<'a> PartSizer<'a> {
    pub fn new(pool: &'a BufferPool, exact_size: Option<u64>, min_size: u64, stored_parts: &[Part]) -> Self {
        Self {
            pool,
            exact_size,
            min_size,
            source: None,
            sent_len: stored_parts.iter().map(|part| part.size).sum(),
            sent_part_count: stored_parts.len() as u64,
        }
    }

    pub fn sent_len(&self) -> u64 {
        self.sent_len
    }

    pub fn add_part(&mut self, len: u64) {
        self.sent_len += len;
        self.sent_part_count += 1;
    }

    pub fn compute_copy_size(&self) -> u64 {
        (self.exact_size.unwrap_or(0) / COPY_PART_COUNT).clamp(MIN_PART_SIZE, MAX_PART_SIZE)
    }

    /// Returns the capacity of the next buffer.
    pub fn compute_buffer_size(&self) -> Result<u64> {
        let remaining_len = self.exact_size.map(|size| size.saturating_sub(self.sent_len));
        let source_size = self.source.and_then(|source| source.info.size).unwrap_or(0);
        let may_be_one_put = self.sent_part_count == 0
            && self.pool.capacity() >= MIN_POOL_FOR_LARGE_PUT
            && !requires_multipart(self.min_size.max(source_size));
        let max_last_buffer_size = if may_be_one_put { MAX_PUT_SIZE } else { MIN_PART_SIZE };
        match remaining_len {
            Some(remaining_len) if remaining_len < max_last_buffer_size => return Ok(remaining_len + SPARE_CAPACITY),
            None if may_be_one_put => return Ok(MAX_PUT_SIZE),
            _ => {}
        }
        let max_buffer_size = self.pool.compute_max_buffer_size().min(MAX_PART_SIZE);
        let part_size = match remaining_len {
            Some(remaining_len) => self.divide_among_remaining_parts(remaining_len),
            // `MAX_PART_COUNT` is reached, so request a size that fails below with a hint to raise `--memory`.
            None if self.sent_part_count >= MAX_PART_COUNT => 4 * max_buffer_size,
            None => self.compute_size_for_unknown_length(max_buffer_size),
        };
        if part_size > max_buffer_size.max(MIN_PART_SIZE) {
            return Err(build_memory_limit_error("two parts of this member", part_size.saturating_mul(2)));
        }
        Ok(part_size)
    }

    /// Returns the next part size for an output of unknown length. The size doubles at most every 1,000 parts, which is
    /// enough for terabytes. `estimate_remaining_len` allows smaller parts, and if it underestimates, the size doubles
    /// every 300 parts over the last 3,000.
    fn compute_size_for_unknown_length(&self, max_buffer_size: u64) -> u64 {
        let doubling_size = MIN_PART_SIZE << (self.sent_part_count / 1000);
        let late_doubling_size = MIN_PART_SIZE << (self.sent_part_count.saturating_sub(7000) / 300);
        let estimated_size = match self.estimate_remaining_len() {
            Some(remaining_len) => self.divide_among_remaining_parts(remaining_len.saturating_add(remaining_len / 2)),
            None => doubling_size,
        };
        let min_size = self.divide_among_remaining_parts(self.min_size.saturating_sub(self.sent_len));
        estimated_size.max(late_doubling_size).min(doubling_size).min(max_buffer_size).max(min_size)
    }

    fn divide_among_remaining_parts(&self, byte_count: u64) -> u64 {
        let remaining_part_count = MAX_PART_COUNT.saturating_sub(self.sent_part_count).max(1);
        byte_count.div_ceil(remaining_part_count).div_ceil(MIB).saturating_mul(MIB).max(MIN_PART_SIZE)
    }

    /// Estimates the remaining output length, assuming that the unread source bytes have the same compression ratio as
    /// the bytes read so far.
    fn estimate_remaining_len(&self) -> Option<u64> {
        if self.min_size > 0 {
            return self.min_size.checked_sub(self.sent_len);
        }
        let source = self.source?;
        let read_len = source.furthest_offset();
        let unread_len = source.info.size?.saturating_sub(read_len);
        Some((self.sent_len as f64 * unread_len as f64 / read_len.max(1) as f64) as u64)
    }
}

#[cfg(test)]
mod tests {
    use s3unpack_core::ErrorKind;

    use super::*;

    fn count_parts(total_size: u64, is_declared: bool, pool_capacity: u64) -> Result<u64> {
        let pool = BufferPool::new(pool_capacity);
        let mut sizer = PartSizer::new(&pool, is_declared.then_some(total_size), 0, &[]);
        while sizer.sent_len < total_size {
            let part_size = sizer.compute_buffer_size()?;
            assert!(part_size >= MIN_PART_SIZE || sizer.sent_len + part_size >= total_size);
            sizer.add_part(part_size);
        }
        Ok(sizer.sent_part_count)
    }

    #[test]
    fn large_output_stays_within_the_part_limit() {
        for (total_size, is_declared, pool_capacity) in
            [(200 << 30, false, 52 * MIB), (850 << 30, false, 292 * MIB), (1 << 40, true, 292 * MIB)]
        {
            assert!(count_parts(total_size, is_declared, pool_capacity).unwrap() <= MAX_PART_COUNT);
        }
    }

    #[test]
    fn parts_that_exceed_the_pool_are_a_limit_error() {
        assert_eq!(count_parts(4 << 40, true, 292 * MIB).unwrap_err().kind(), ErrorKind::Limit);
        assert_eq!(count_parts(4 << 40, false, 292 * MIB).unwrap_err().kind(), ErrorKind::Limit);
    }
}
