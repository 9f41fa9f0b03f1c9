//! Guarantee 6: a stopped or killed run resumes from its checkpoint, and needs no disk.

use flate2::{Compress, Compression, FlushCompress};
use rustix::process::Signal;

use super::common::{
    LARGE_MEMBER, READ_PATH_ARCHIVES, SMALL_MEMBER, assert_manifest_lists, generate_members, list_part_numbers,
    list_written_keys, match_part_request, spawn_blocked_after_three_parts, stop_after_three_parts,
};
use crate::support::fixtures::{
    TarBuilder, ZipBuilder, build_archive, build_stored_zip, build_tar, compress_bzip2, compress_gzip,
    compress_gzip_at_level, generate_csv, random_bytes,
};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, FileMap, MIB, Operation, RequestMatcher, TestCommand, build_file_map,
    match_request,
};

/// The size of the large member: five full parts of 8 MiB and a smaller sixth.
const LARGE_SIZE: usize = 42 * MIB;

/// Returns CSV data and its encoding as one deflate stream, in which back-references cross most block boundaries.
///
/// The stream repeats one compressed megabyte, because compressing all of the data is slow in a debug build.
fn generate_deflated_csv() -> (Vec<u8>, Vec<u8>) {
    const EMPTY_FINAL_BLOCK: [u8; 2] = [3, 0];
    let chunk = generate_csv(1, 1_000_003);
    let mut deflated_chunk = Vec::with_capacity(MIB);
    Compress::new(Compression::new(2), false).compress_vec(&chunk, &mut deflated_chunk, FlushCompress::Sync).unwrap();
    let repeat_count = LARGE_SIZE / chunk.len();
    (chunk.repeat(repeat_count), [&deflated_chunk.repeat(repeat_count)[..], &EMPTY_FINAL_BLOCK].concat())
}

/// Stops a run after three parts, and asserts that the rerun neither reads nor uploads the start of the member again.
#[track_caller]
fn assert_resumes_within_member(archive_name: &str, archive: &[u8], members: &FileMap) {
    let fixture = ExpandFixture::with_s3_dest(archive_name);
    stop_after_three_parts(fixture.upload_source(archive), members);
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(members);
    assert!(!list_part_numbers(&fixture).contains(&1), "the rerun uploaded part 1 again");
    assert_fetched_less_than(&fixture, archive.len() * 3 / 4 + MIB);
}

#[track_caller]
fn assert_fetched_less_than(fixture: &ExpandFixture, byte_limit: usize) {
    let fetched_bytes = fixture.count_fetched_bytes();
    assert!(fetched_bytes < byte_limit, "fetched {fetched_bytes} bytes, expected fewer than {byte_limit}");
}

/// Returns the total size of the state, which for a local DEST includes partially written files.
fn count_state_bytes(fixture: &ExpandFixture) -> usize {
    fixture.read_state().values().map(Vec::len).sum()
}

/// Returns a fixture whose run on a gzip stream was stopped after three parts, and the expected outputs.
fn create_stopped_stream_fixture() -> (ExpandFixture, FileMap) {
    let fixture = ExpandFixture::with_s3_dest("large.bin.gz");
    let members = build_file_map([(LARGE_MEMBER, random_bytes(1, LARGE_SIZE))]);
    stop_after_three_parts(fixture.upload_members(&members), &members);
    (fixture, members)
}

#[test]
fn stopped_run_resumes_within_gzip_member() {
    let (data, deflated_data) = generate_deflated_csv();
    let header = &compress_gzip("")[..10];
    let trailer = [crc32fast::hash(&data), data.len() as u32].map(u32::to_le_bytes).concat();
    let archive = [header, &deflated_data, &trailer].concat();
    assert_resumes_within_member("large.bin.gz", &archive, &build_file_map([(LARGE_MEMBER, data)]));
}

#[test]
fn stopped_run_resumes_within_gzip_of_stored_blocks() {
    let data = random_bytes(1, LARGE_SIZE);
    let archive = compress_gzip_at_level(0, &data);
    assert_resumes_within_member("large.bin.gz", &archive, &build_file_map([(LARGE_MEMBER, data)]));
}

#[test]
fn stopped_run_resumes_within_multi_member_gzip() {
    let chunk = generate_csv(1, 700_001);
    let archive = compress_gzip(&chunk).repeat(60);
    assert_resumes_within_member("large.bin.gz", &archive, &build_file_map([(LARGE_MEMBER, chunk.repeat(60))]));
}

#[test]
fn stopped_run_resumes_within_bzip2_stream() {
    // Runs of 250 equal bytes encode to few blocks, which keeps a debug build fast.
    let data = random_bytes(1, LARGE_SIZE / 250).into_iter().map(|byte| [byte; 250]).collect::<Vec<_>>().concat();
    assert_resumes_within_member("large.bin.bz2", &compress_bzip2(&data), &build_file_map([(LARGE_MEMBER, data)]));
}

#[test]
fn stopped_run_resumes_within_deflated_zip_member() {
    let (data, deflated_data) = generate_deflated_csv();
    let archive = ZipBuilder::default()
        .add_stored("a", "a")
        .add_raw(LARGE_MEMBER, 8, &deflated_data, crc32fast::hash(&data), data.len())
        .add_stored("z", "z")
        .finish();
    let members = build_file_map([("a", &b"a"[..]), (LARGE_MEMBER, &data), ("z", b"z")]);
    assert_resumes_within_member("a.zip", &archive, &members);
}

#[test]
fn stopped_run_resumes_within_compressed_tar_member() {
    let members = build_file_map([
        ("a", random_bytes(1, 100)),
        (LARGE_MEMBER, random_bytes(2, LARGE_SIZE)),
        ("z", random_bytes(3, 100)),
    ]);
    assert_resumes_within_member("a.tar.gz", &compress_gzip_at_level(0, build_tar(&members)), &members);
}

#[test]
fn stopped_run_resumes_within_stored_member_if_copy_is_denied() {
    let members = build_file_map([(LARGE_MEMBER, random_bytes(1, LARGE_SIZE))]);
    for (archive_name, archive) in [("a.zip", build_stored_zip(&members)), ("a.tar", build_tar(&members))] {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        fixture.upload_source(&archive);
        fixture
            .inject_persistent_fault(RequestMatcher::from_operation(Operation::UploadPartCopy), Fault::ACCESS_DENIED);
        let blocked_reads = fixture.block_requests(fixture.match_source_reads(LARGE_SIZE * 2 / 3..LARGE_SIZE - MIB));
        let mut process = fixture.build_expand_command().spawn();
        process.wait_until(|| fixture.count_requests(Operation::UploadPart) >= 2);
        process.terminate().assert_exit_code(75);
        blocked_reads.discard_requests();

        fixture.clear_request_log();
        fixture.assert_expand_succeeds(&[]);
        fixture.assert_complete(&members);
        assert_fetched_less_than(&fixture, LARGE_SIZE * 9 / 10);
    }
}

#[test]
fn run_stopped_by_sigint_resumes_within_local_file() {
    let fixture = ExpandFixture::with_local_dest("large.bin.gz");
    let data = random_bytes(1, LARGE_SIZE);
    fixture.upload_source(compress_gzip_at_level(0, &data));
    let blocked_reads = fixture.block_requests(fixture.match_source_reads(LARGE_SIZE * 2 / 3..LARGE_SIZE));
    let mut process = fixture.build_expand_command().spawn();
    process.wait_until(|| count_state_bytes(&fixture) >= 24 * MIB);
    process.send_signal(Signal::INT);
    process.wait().assert_exit_code(75);
    fixture.assert_outputs(&FileMap::new());
    blocked_reads.discard_requests();

    fixture.clear_request_log();
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(&build_file_map([(LARGE_MEMBER, data)]));
    assert_fetched_less_than(&fixture, LARGE_SIZE * 9 / 10);
}

#[test]
fn stopped_run_resumes_between_members() {
    let members = build_file_map((0..120).map(|index| (format!("{index:03}.bin"), random_bytes(index, 300_000))));
    for archive_name in ["a.zip", "a.tar", "a.tar.gz"] {
        let archive = build_archive(archive_name, &members);
        for fixture in ExpandFixture::iter_simulated_dests(archive_name) {
            fixture.upload_source(&archive);
            let blocked_reads = fixture.block_requests(fixture.match_source_reads(20 * MIB..33 * MIB));
            let mut process = fixture.build_expand_command().spawn();
            process.wait_until(|| fixture.read_outputs().keys().take_while(|key| key.as_str() < "050").count() == 50);
            process.terminate().assert_exit_code(75);
            blocked_reads.discard_requests();
            fixture.assert_incomplete(&members);

            fixture.clear_request_log();
            fixture.assert_expand_succeeds(&[]);
            fixture.assert_complete(&members);
            assert_manifest_lists(&fixture, &members);
            assert_fetched_less_than(&fixture, archive.len() * 9 / 10);
        }
    }
}

#[test]
fn resumed_tar_resolves_duplicates_and_hard_links_to_members_before_checkpoint() {
    let large_data = random_bytes(1, LARGE_SIZE);
    let archive = TarBuilder::default()
        .add_file("duplicate", "1")
        .add_file("target", "t")
        .add_file(LARGE_MEMBER, &large_data)
        .add_file("duplicate", "2")
        .add_hard_link("link", "target")
        .finish();
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    fixture.upload_source(compress_gzip_at_level(0, archive));
    let blocked_reads = fixture.block_requests(fixture.match_source_reads(LARGE_SIZE * 2 / 3..LARGE_SIZE));
    let mut process = fixture.build_expand_command().spawn();
    process.wait_until(|| list_part_numbers(&fixture).contains(&2));
    process.terminate().assert_exit_code(75);
    blocked_reads.discard_requests();

    fixture.assert_expand_succeeds(&[]);
    let expected = [("duplicate", &b"2"[..]), ("target", b"t"), ("link", b"t"), (LARGE_MEMBER, &large_data)];
    fixture.assert_complete(&build_file_map(expected));
}

#[test]
fn member_that_failed_before_checkpoint_fails_resumed_run() {
    let members = build_file_map([(SMALL_MEMBER, random_bytes(1, 9)), (LARGE_MEMBER, random_bytes(2, LARGE_SIZE))]);
    for archive_name in ["a.zip", "a.tar.gz"] {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        fixture.put_foreign_object(SMALL_MEMBER, "foreign");
        let (process, blocked_parts) = spawn_blocked_after_three_parts(fixture.upload_members(&members));
        assert_ne!(process.terminate().exit_code, 0);
        blocked_parts.discard_requests();
        fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_stderr_contains(SMALL_MEMBER);
        assert_eq!(fixture.read_manifest(), None);
    }
}

#[test]
fn stopped_run_resumes_from_checkpoint_with_journal() {
    // The rows of 1,900 members do not fit in the checkpoint object, so the older rows are in the journal.
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let members = build_file_map((0..2000).map(|index| (format!("{index:04}"), index.to_string())));
    fixture.upload_members(&members);
    let blocked_writes = fixture.block_requests(match_request(Operation::PutObject, "out/19"));
    let mut process = fixture.build_expand_command().spawn();
    process.wait_until(|| fixture.bucket.list_keys("out/").len() >= 1900);
    process.send_signal(Signal::TERM);
    blocked_writes.discard_requests();
    let output = process.wait();
    assert!([0, 75].contains(&output.exit_code), "{}", output.format_summary());

    fixture.clear_request_log();
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(&members);
    let request_count = fixture.server().get_request_log().len();
    assert!(request_count < 400, "sent {request_count} requests");
    assert_eq!(fixture.read_manifest().unwrap().lines().count(), 1 + members.len());
}

#[test]
fn upload_aborted_by_lifecycle_rule_after_stop_is_restarted() {
    let (fixture, members) = create_stopped_stream_fixture();
    fixture.server().abort_all_uploads();
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(&members);
}

#[test]
fn reupload_after_stop_discards_checkpoint_and_its_upload() {
    let (fixture, _) = create_stopped_stream_fixture();
    fixture.upload_source(compress_gzip("new")).assert_expand_succeeds(&[]);
    fixture.assert_complete(&build_file_map([(LARGE_MEMBER, "new")]));
}

#[test]
fn option_change_after_stop_discards_checkpoint_and_its_upload() {
    let (fixture, members) = create_stopped_stream_fixture();
    fixture.assert_expand_succeeds(&["--key-template", "other/{name}"]);
    fixture.assert_complete(&build_file_map([("other/large.bin", &members[LARGE_MEMBER])]));
}

#[test]
fn stopped_run_completes_with_lower_memory_limit() {
    let (fixture, members) = create_stopped_stream_fixture();
    fixture.assert_expand_succeeds(&["--memory", "64MiB"]);
    fixture.assert_complete(&members);
}

#[test]
fn checkpoint_with_flipped_bit_does_not_corrupt_output() {
    let (fixture, members) = create_stopped_stream_fixture();
    let (key, mut checkpoint) = fixture.read_state().pop_first().unwrap();
    let middle_index = checkpoint.len() / 2;
    checkpoint[middle_index] ^= 1;
    fixture.put_foreign_object(&format!("_s3unpack/{key}"), checkpoint);
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(&members);
}

#[test]
fn time_limit_exits_with_75_after_progress_and_with_1_without_progress() {
    let (fixture, members) = create_stopped_stream_fixture();
    let blocked_parts = fixture.block_requests(match_part_request());
    let exit_codes = [(); 3].map(|()| fixture.build_expand_command().args(["--time-limit", "1s"]).run().exit_code);
    assert!(exit_codes.iter().all(|code| [1, 75].contains(code)) && exit_codes.contains(&1), "{exit_codes:?}");
    blocked_parts.discard_requests();
    fixture.assert_expand_succeeds(&["--time-limit", "1h"]);
    fixture.assert_complete(&members);
}

#[test]
fn rerun_aborts_or_completes_uploads_of_killed_run() {
    // The cases run concurrently, because each may have to wait for the killed run's lease to expire.
    std::thread::scope(|scope| {
        for archive_name in READ_PATH_ARCHIVES {
            scope.spawn(move || {
                let fixture = ExpandFixture::with_s3_dest(archive_name);
                let members = generate_members(archive_name, 1);
                let blocked_completion =
                    fixture.block_requests(RequestMatcher::from_operation(Operation::CompleteMultipartUpload));
                let mut process = fixture.upload_members(&members).build_expand_command().spawn();
                process.wait_for_fault(&blocked_completion);
                process.kill();
                blocked_completion.discard_requests();
                fixture.assert_incomplete(&members);
                fixture.assert_expand_succeeds(&[]);
                fixture.assert_complete(&members);
            });
        }
    });
}

#[test]
fn upload_completed_immediately_before_kill_is_not_repeated() {
    let fixture = ExpandFixture::with_s3_dest("large.bin.gz");
    let members = generate_members("large.bin.gz", 1);
    let completion = RequestMatcher::from_operation(Operation::CompleteMultipartUpload);
    let blocked_response = fixture.inject_fault(completion, Fault::BlockResponse);
    let mut process = fixture.upload_members(&members).build_expand_command().spawn();
    process.wait_for_fault(&blocked_response);
    process.kill();
    blocked_response.discard_requests();

    fixture.clear_request_log();
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(&members);
    assert_eq!(list_written_keys(&fixture), [""; 0]);
}

#[test]
fn rerun_removes_temporary_files_of_killed_run_in_local_dest() {
    let fixture = ExpandFixture::with_local_dest("a.tar.gz");
    let members = generate_members("a.tar.gz", 1);
    fixture.upload_members(&members);
    let blocked_reads = fixture.block_requests(fixture.match_source_reads(12 * MIB..17 * MIB));
    let mut process = fixture.build_expand_command().spawn();
    process.wait_until(|| count_state_bytes(&fixture) >= MIB);
    process.kill();
    blocked_reads.discard_requests();
    fixture.assert_incomplete(&members);
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(&members);
}

#[test]
fn expand_to_s3_succeeds_with_file_size_limit_of_zero() {
    for archive_name in ["a.zip", "a.tar.gz"] {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        let members = generate_members(archive_name, 1);
        fixture.upload_members(&members);
        let expand_command = fixture.build_expand_command().args(["--memory", "64MiB"]).into_command();
        // `into_command().output()` captures through pipes, which the file size limit does not affect.
        let output = TestCommand::new("sh")
            .with_endpoint(&fixture.bucket.endpoint())
            .args(["-c", "ulimit -f 0; exec \"$@\"", "sh"])
            .arg(expand_command.get_program())
            .args(expand_command.get_args())
            .into_command()
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        fixture.assert_complete(&members);
    }
}

#[test]
fn nested_zip_larger_than_memory_limit_fails_and_names_option() {
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    let inner_zip = build_stored_zip([("a", vec![0; 70 * MIB])]);
    fixture.upload_source(compress_gzip_at_level(0, build_tar([("inner.zip", inner_zip)])));
    let output = fixture.assert_expand_fails(&["--nested", "1", "--memory", "64MiB"], ErrorKind::Limit);
    output.assert_stderr_contains("--memory");
    fixture.assert_outputs(&FileMap::new());
}

#[test]
fn nested_stream_without_suffix_resumes_with_decoded_bytes() {
    // The member and its decoded output have the same key, so the upload could be resumed with the undecoded bytes.
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let data = random_bytes(1, LARGE_SIZE);
    fixture.upload_source(build_tar([(LARGE_MEMBER, compress_gzip_at_level(0, &data))]));
    let third_part =
        match_part_request().with_predicate(|_, request| request.get_query_parameter("partNumber") == Some("3"));
    let blocked_part = fixture.block_requests(third_part);
    let mut process = fixture.build_expand_command().args(["--nested", "1"]).spawn();
    process.wait_for_fault(&blocked_part);
    process.terminate().assert_exit_code(75);
    blocked_part.discard_requests();
    fixture.assert_expand_succeeds(&["--nested", "1"]);
    fixture.assert_complete(&build_file_map([(LARGE_MEMBER, data)]));
}
