//! Visits the members of a zip in offset order. Adjacent members form a batch that shares one ranged read, and batches
//! are decoded in parallel.
//!
//! A queued batch refers to its members by index, so its memory does not depend on the length of their names.

use std::io::{BufRead, Read};
use std::mem;
use std::ops::Range;

use s3unpack_core::Result;

use super::context::{Shard, Walker};
use super::delivery::{deliver_body, deliver_range, deliver_unresumable_body};
use super::directory::{Directory, RenameFn};
use super::gzip_rewrap::with_gzip_reader;
use super::member::Member;
use super::parallel::run_jobs;
use super::readers::ProgressReader;
use super::resources::{GrowableReservation, ReadPermit};
use super::resume::{RecordingDecoder, ResumeHandle};
use super::source::{RandomAccessSource, SourceReader, WalkSource};
use super::visitor::{MemberAction, MemberBody, Visitor};
use crate::codec::ResumePoint;
use crate::format::zip::{ZipEntry, ZipIndex};
use crate::io::{FailingReader, SkipRead};

/// Fetching and discarding up to this many bytes between two members takes less CPU time than another request.
const MAX_GAP_LEN: u64 = 32 << 10;
/// The maximum output length of a batch. One thread decodes a batch, so with much larger batches the other threads
/// would be idle.
const MAX_BATCH_OUTPUT_LEN: u64 = 8 << 20;
const MAX_BATCH_MEMBER_COUNT: usize = 512;
/// The length of the first batch, which is small so that uploads start early. The length doubles with each batch.
const FIRST_BATCH_LEN: u64 = 256 << 10;
const MAX_SINGLE_THREADED_BATCH_LEN: u64 = 1 << 20;
/// The length of a local header with the longest name and extra field.
const MAX_LOCAL_HEADER_LEN: u64 = 30 + 2 * 0xffff;
/// The fixed cost of a member when shards are balanced: one upload request takes as long as this many bytes.
const MEMBER_OVERHEAD_WEIGHT: u64 = 16 << 10;

pub(super) struct ZipDirectory<'a> {
    source: &'a dyn WalkSource,
    index: ZipIndex,
    _reservation: Box<dyn GrowableReservation>,
}

/// The job that processes one member.
struct MemberJob {
    index: usize,
    /// The bytes of the source that `operation` reads.
    range: Range<u64>,
    operation: MemberOperation,
}

enum MemberOperation {
    Read(Option<Box<ResumePoint>>),
    Locate,
    RewrapAsGzip,
}

/// The jobs of adjacent members, with a reader that is already fetching their bytes.
struct MemberBatch<'a> {
    jobs: Vec<MemberJob>,
    reader: Box<dyn SourceReader + 'a>,
    queued_read_permit: Option<ReadPermit<'a>>,
}

impl<'a> ZipDirectory<'a> {
    pub fn open(walker: &Walker<'_>, source: &'a dyn WalkSource) -> Result<Self> {
        let mut reservation = walker.resources.create_growable_reservation();
        let index =
            ZipIndex::read_from(&RandomAccessSource(source), walker.config, &mut |size| reservation.grow_to(size))?;
        Ok(Self { source, index, _reservation: reservation })
    }

    /// Returns the indexes of the members of `shard`. They are adjacent, so a shard fetches only its part of the zip.
    fn get_shard_range(&self, shard: Option<Shard>) -> Range<usize> {
        let member_count = self.index.len();
        let Some(shard) = shard.filter(|_| member_count > 0) else { return 0..member_count };
        let get_weight_before = |index: usize| self.index.get(index).offset + index as u64 * MEMBER_OVERHEAD_WEIGHT;
        let total_weight = self.index.get(member_count - 1).end + member_count as u64 * MEMBER_OVERHEAD_WEIGHT;
        let find_shard_start = |shard_index: u32| {
            let weight = (u128::from(total_weight) * u128::from(shard_index) / u128::from(shard.count)) as u64;
            (0..member_count).find(|index| get_weight_before(*index) >= weight).unwrap_or(member_count)
        };
        find_shard_start(shard.index)..find_shard_start(shard.index + 1)
    }

    /// Calls [`Visitor::select_action`] for each member, and passes the resulting batches to `submit_batch`.
    fn produce_batches<'b>(
        &'b self,
        walker: &Walker<'b>,
        rename: &RenameFn<'_>,
        visitor: &dyn Visitor,
        submit_batch: &mut dyn FnMut(MemberBatch<'b>) -> Result<()>,
    ) -> Result<()> {
        let max_batch_len = walker.parallel_reads.map_or(MAX_SINGLE_THREADED_BATCH_LEN, |reads| reads.range_len());
        let mut batch_len = FIRST_BATCH_LEN;
        let mut batch_output_len = 0_u64;
        let mut jobs: Vec<MemberJob> = Vec::new();
        for index in self.get_shard_range(walker.shard) {
            walker.resources.check_cancellation()?;
            let entry = self.index.get(index);
            let mut member = to_member(&entry, index);
            rename(&mut member);
            let (range, operation) = match visitor.select_action(&member)? {
                MemberAction::Stop => break,
                MemberAction::Skip => {
                    visitor.on_source_consumed(entry.end - entry.offset);
                    continue;
                }
                MemberAction::Locate => {
                    (entry.offset..entry.end.min(entry.offset + MAX_LOCAL_HEADER_LEN), MemberOperation::Locate)
                }
                MemberAction::RewrapAsGzip => (entry.offset..entry.end, MemberOperation::RewrapAsGzip),
                MemberAction::Read(start_point) => {
                    let start_point = start_point.filter(|point| (entry.offset..=entry.end).contains(&point.input));
                    let start_offset = start_point.as_ref().map_or(entry.offset, |point| point.input);
                    (start_offset..entry.end, MemberOperation::Read(start_point.map(Box::new)))
                }
            };
            visitor.on_source_consumed((entry.end - entry.offset) - (range.end - range.start));
            if let (Some(first_job), Some(last_job)) = (jobs.first(), jobs.last())
                && (range.end - first_job.range.start > batch_len
                    || range.start - last_job.range.end > MAX_GAP_LEN
                    || batch_output_len.saturating_add(entry.size) > MAX_BATCH_OUTPUT_LEN
                    || jobs.len() == MAX_BATCH_MEMBER_COUNT)
            {
                submit_batch(self.open_batch(walker, mem::take(&mut jobs))?)?;
                batch_output_len = 0;
                batch_len = (2 * batch_len).min(max_batch_len);
            }
            batch_output_len = batch_output_len.saturating_add(entry.size);
            jobs.push(MemberJob { index, range, operation });
        }
        if jobs.is_empty() { Ok(()) } else { submit_batch(self.open_batch(walker, jobs)?) }
    }

    /// Waits for capacity in the queue, and starts fetching the bytes of `jobs`, which must not be empty.
    fn open_batch<'b>(&'b self, walker: &Walker<'b>, jobs: Vec<MemberJob>) -> Result<MemberBatch<'b>> {
        let range = jobs[0].range.start..jobs[jobs.len() - 1].range.end;
        let jobs_memory = (jobs.capacity() * size_of::<MemberJob>()) as u64;
        let queued_read_permit = walker.parallel_reads.map(|reads| {
            let prefetch_len = (range.end - range.start).min(reads.range_len());
            reads.acquire_queued_read_permit(prefetch_len + jobs_memory)
        });
        let queued_read_permit = queued_read_permit.transpose()?;
        Ok(MemberBatch { jobs, reader: self.source.open_range(range)?, queued_read_permit })
    }

    fn process_batch(
        &self,
        walker: &Walker<'_>,
        batch: MemberBatch<'_>,
        rename: &RenameFn<'_>,
        visitor: &dyn Visitor,
    ) -> Result<()> {
        let MemberBatch { jobs, reader, queued_read_permit } = batch;
        drop(queued_read_permit);
        let mut reader = ProgressReader::new(reader, visitor);
        let mut reader_offset = jobs[0].range.start;
        for MemberJob { index, range, operation } in jobs {
            walker.resources.check_cancellation()?;
            reader.skip(range.start - reader_offset)?;
            let entry = self.index.get(index);
            let mut member = to_member(&entry, index);
            rename(&mut member);
            let mut input = reader.by_ref().take(range.end - range.start);
            process_member(walker, &entry, &member, operation, &mut input, visitor)?;
            reader_offset = range.end - input.limit();
        }
        Ok(())
    }
}

impl Directory for ZipDirectory<'_> {
    fn label(&self) -> &'static str {
        "zip"
    }

    fn member_count(&self) -> usize {
        self.index.len()
    }

    fn get_member(&self, index: usize) -> Member {
        to_member(&self.index.get(index), index)
    }

    fn get_listing_position(&self, index: usize) -> u64 {
        self.index.get(index).listing_position
    }

    fn warnings(&self) -> &[String] {
        self.index.warnings()
    }

    fn visit_members(&self, walker: &Walker<'_>, rename: &RenameFn<'_>, visitor: &dyn Visitor) -> Result<()> {
        run_jobs(
            walker,
            |submit_batch| self.produce_batches(walker, rename, visitor, submit_batch),
            |walker, batch| self.process_batch(walker, batch, rename, visitor),
        )
    }
}

fn to_member(entry: &ZipEntry, index: usize) -> Member {
    Member {
        is_size_exact: entry.is_size_exact,
        is_stored: entry.is_stored_unencrypted() && entry.is_size_exact,
        is_deflated: entry.is_deflated_unencrypted() && entry.crc32.is_some(),
        ..Member::new(index as u64, &entry.name, entry.kind.clone(), Some(entry.size), entry.crc32)
    }
}

/// Applies `operation` to `member`. If the member cannot be opened, `visitor` receives a reader that returns the error.
fn process_member(
    walker: &Walker<'_>,
    entry: &ZipEntry,
    member: &Member,
    operation: MemberOperation,
    input: &mut dyn BufRead,
    visitor: &dyn Visitor,
) -> Result<()> {
    let open_result = match operation {
        MemberOperation::Locate => {
            entry.locate_data(input).map(|range| deliver_range(walker, visitor, member, range, ResumeHandle::default()))
        }
        MemberOperation::RewrapAsGzip => {
            with_gzip_reader(entry, input, walker, |reader| deliver_unresumable_body(walker, visitor, member, reader))
        }
        MemberOperation::Read(start_point) => {
            entry.with_decoder(input, start_point.as_deref(), walker.config, &*walker.resources, |decoder| {
                let reader = &mut RecordingDecoder::new(decoder, start_point.as_deref().cloned(), walker);
                let start_offset = reader.output_offset();
                let resume_handle = ResumeHandle::for_zip_member(reader.history().clone());
                deliver_body(visitor, member, MemberBody { reader, start_offset, resume_handle, walker }).map(drop)
            })
        }
    };
    open_result.unwrap_or_else(|error| deliver_unresumable_body(walker, visitor, member, &mut FailingReader(error)))
}
