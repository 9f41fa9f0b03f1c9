//! Checks that the walker's heap usage stays within its reservations for inputs with very long names.
//!
//! The allocator's peak is global, so this binary has a single test.

mod support;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use peak_alloc::PeakAlloc;
use s3unpack_archive::format::Format;
use s3unpack_archive::walker::{Member, MemberAction, MemberBody, NestedVisitor, Visitor, discard_bytes};
use s3unpack_core::{Error, Result};

use self::support::harness::{ChunkedSource, WalkOptions, walk_with_visitor};
use self::support::sevenz_builder::{COPY, build_7z};
use self::support::tar_builder::{END_MARKER, build_file_entry, build_long_name_entry, build_pax_header};
use self::support::zip_builder::{EntrySpec, build_zip};

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

/// The heap usage that is allowed without a reservation: the fixed buffers of the walker and of two worker threads.
const UNRESERVED_MEMORY_LIMIT: u64 = 2 << 20;

/// Reads every file, and retains only the number of members.
#[derive(Default)]
struct DiscardingVisitor {
    member_count: AtomicU64,
}

impl Visitor for DiscardingVisitor {
    fn is_selected(&self, _member: &Member) -> bool {
        true
    }

    fn select_action(&self, member: &Member) -> Result<MemberAction> {
        self.member_count.fetch_add(1, Relaxed);
        Ok(if member.is_readable() { MemberAction::Read(None) } else { MemberAction::Skip })
    }

    fn read_member(&self, _member: &Member, body: MemberBody<'_>) -> Result<()> {
        discard_bytes(body.reader, u64::MAX)?;
        Ok(())
    }

    fn warn(&self, _message: &str) {}
}

impl NestedVisitor for DiscardingVisitor {
    fn may_open(&self, _member: &Member) -> bool {
        true
    }

    fn on_inner_archive_failed(&self, _archive: &Member, _member_prefix: &str, error: Error) -> Result<()> {
        Err(error)
    }
}

fn assert_heap_within_reservations(description: &str, format: Format, archive: Vec<u8>, expected_member_count: u64) {
    let max_depth = if format == Format::Tar { 8 } else { 0 };
    let options = WalkOptions { max_depth, worker_count: 2, ..WalkOptions::default() };
    let source = ChunkedSource::new(archive, &options);
    let visitor = DiscardingVisitor::default();
    let initial_usage = ALLOCATOR.current_usage();
    ALLOCATOR.reset_peak_usage();
    walk_with_visitor(format, "archive", source, &options, &visitor).unwrap();
    let peak_usage = (ALLOCATOR.peak_usage() - initial_usage) as u64;
    let reserved_bytes = options.resources.peak_reserved_bytes();
    println!("{description}: allocated {peak_usage} bytes, reserved {reserved_bytes}");
    assert!(peak_usage <= reserved_bytes + UNRESERVED_MEMORY_LIMIT, "{description} exceeds its reservations");
    assert_eq!(visitor.member_count.into_inner(), expected_member_count, "{description}");
}

/// Builds a zip whose long names are only in the central directory, so that all members fit in one batch.
fn build_zip_with_long_names(get_path: impl Fn(u32) -> String) -> Vec<u8> {
    let create_entry =
        |index: u32| EntrySpec::new_stored("a", &index.to_le_bytes()).with_unicode_path(b"a", &get_path(index));
    build_zip(&(0..150).map(create_entry).collect::<Vec<_>>())
}

#[test]
fn heap_usage_stays_within_the_reservations() {
    let zip_name = "x".repeat(65_000);
    let distinct_names = build_zip_with_long_names(|index| format!("{zip_name}{index}"));
    assert_heap_within_reservations("zip with long names", Format::Zip, distinct_names, 150);
    let duplicate_names = build_zip_with_long_names(|_| zip_name.clone());
    assert_heap_within_reservations("zip with long duplicate names", Format::Zip, duplicate_names, 150);

    let pairs: Vec<_> =
        (0..40_000_u32).map(|index| EntrySpec::new_stored((index / 2).to_string(), &index.to_le_bytes())).collect();
    assert_heap_within_reservations("zip with many duplicate names", Format::Zip, build_zip(&pairs), 40_000);

    let sevenz_name = "表".repeat(500_000);
    let sevenz = build_7z([(&sevenz_name, "1"), (&sevenz_name, "2")], COPY, 1);
    assert_heap_within_reservations("7z with long duplicate names", Format::SevenZ, sevenz, 2);

    // Percent-encoding triples the length of these names.
    let long_name = build_long_name_entry(b'L', &vec![0xff; 400_000]);
    let flat_tar = [&[&long_name[..], &build_file_entry("a", b"")].concat().repeat(3), END_MARKER].concat();
    assert_heap_within_reservations("tar with long names", Format::Tar, flat_tar, 3);

    let sparse_map = vec!["0,0"; 250_000].join(",");
    let sparse_header = build_pax_header(b'x', &[("GNU.sparse.size", "0"), ("GNU.sparse.map", &sparse_map)]);
    let sparse_tar = [&sparse_header, &build_file_entry("a", b""), END_MARKER].concat();
    assert_heap_within_reservations("tar with a long sparse map", Format::Tar, sparse_tar, 1);

    let long_name = build_long_name_entry(b'L', "x".repeat(200_000).as_bytes());
    let wrap_in_tar = |content: Vec<u8>| [&long_name, &build_file_entry("a", &content), END_MARKER].concat();
    let nested_tar = (0..9).fold(b"data".to_vec(), |content, _| wrap_in_tar(content));
    assert_heap_within_reservations("nested tars with long names", Format::Tar, nested_tar, 1);
}
