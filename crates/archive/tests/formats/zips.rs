//! Zip methods, encryption, directory layouts, names and resuming.

use std::io::{self, BufRead, BufReader, Read};
use std::slice;
use std::sync::atomic::Ordering::Relaxed;

use liblzma::stream::{LzmaOptions, Stream};
use memchr::memmem;
use s3unpack_archive::ArchiveError::*;
use s3unpack_archive::codec::{Decoder, ResumePoint};
use s3unpack_archive::format::zip::{ZipEntry, ZipIndex};
use s3unpack_archive::format::{RandomAccess, ReadConfig, SpecialFileKind};
use s3unpack_core::{Error, ErrorKind, Result};
use zip::AesMode;

use crate::support::assertions::{assert_archive_error, assert_files_equal, expand_archive, expand_with_options};
use crate::support::data::*;
use crate::support::harness::{BoundedResources, PASSWORD, WalkOptions, walk_archive};
use crate::support::zip_builder::*;

const GIB: u64 = 1 << 30;

fn read_index(source: &dyn RandomAccess) -> ZipIndex {
    ZipIndex::read_from(source, &ReadConfig::default(), &mut |_| Ok(())).unwrap()
}

fn with_decoder<T>(
    entry: &ZipEntry,
    input: &mut dyn BufRead,
    start_point: Option<&ResumePoint>,
    consume: impl FnOnce(&mut dyn Decoder) -> T,
) -> Result<T> {
    let WalkOptions { config, resources, .. } = WalkOptions::default();
    entry.with_decoder(input, start_point, &config, &resources, consume)
}

fn decode_to_vec(entry: &ZipEntry, input: &mut dyn BufRead, start_point: Option<&ResumePoint>) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    with_decoder(entry, input, start_point, |decoder| decoder.read_to_end(&mut content))??;
    Ok(content)
}

fn read_entry(source: &dyn RandomAccess, entry: &ZipEntry) -> Result<Vec<u8>> {
    decode_to_vec(entry, &mut source.open(entry.offset..entry.end)?, None)
}

/// Compresses `content` to zip's LZMA data: a version, the length of the properties, and an `.lzma` file without its
/// size field.
fn compress_zip_lzma(content: &[u8]) -> Vec<u8> {
    let stream = Stream::new_lzma_encoder(&LzmaOptions::new_preset(0).unwrap()).unwrap();
    let lzma_file = read_all_bytes(liblzma::read::XzEncoder::new_stream(content, stream));
    [&[9, 20, 5, 0], &lzma_file[..5], &lzma_file[13..]].concat()
}

#[test]
fn every_compression_method_decodes() {
    let content = generate_csv(1, 3000);
    let cases = [
        (0, content.clone()),
        (8, compress_deflate(&content)),
        // A deflate stream is also valid Deflate64 unless it has a match of 258 bytes.
        (9, compress_deflate(&content)),
        (12, compress_bzip2(&content)),
        (14, compress_zip_lzma(&content)),
        (93, compress_zstd(&content)),
        (95, compress_xz(&content)),
    ];
    for (method, stored_data) in cases {
        let lzma_end_marker_flag = if method == 14 { 2 } else { 0 };
        let entry =
            EntrySpec { flags: lzma_end_marker_flag, ..EntrySpec::with_method("a", method, stored_data, &content) };
        let archive = build_zip(&[entry, EntrySpec::with_method("empty", method, Vec::new(), b"")]);
        assert_files_equal(expand_archive("a.zip", &archive), &build_file_map([("a", &content[..]), ("empty", b"")]));
    }
    let files = generate_two_files();
    assert_files_equal(expand_archive("a.zipx", &build_zip_with_library(&files, create_ppmd_options())), &files);
}

#[test]
fn ppmd_model_over_the_memory_budget_is_rejected() {
    let parameters_with_256_mib_model = vec![0xf5, 0x0f, 0, 0, 0, 0];
    let archive = build_zip(&[EntrySpec::with_method("a", 98, parameters_with_256_mib_model, b"x")]);
    let options = WalkOptions { resources: BoundedResources::new(255 << 20), ..WalkOptions::default() };
    assert_eq!(expand_with_options("a.zip", &archive, &options).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn unsupported_method_or_cipher_fails_only_its_member() {
    let imploded = EntrySpec::with_method("imploded", 6, vec![1], b"x");
    let strongly_encrypted = EntrySpec { flags: 0x41, ..EntrySpec::new_stored("strong", b"x") };
    let archive = build_zip(&[imploded, strongly_encrypted, EntrySpec::new_stored("b", b"y")]);
    let members = walk_archive("a.zip", &archive, &WalkOptions::default()).unwrap().members;
    let errors = [
        assert_archive_error!(members[0].data.clone(), ZipMethodUnsupported { method: 6, name: "Implode" }),
        assert_archive_error!(members[1].data.clone(), ZipEncryptionUnsupported),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Unsupported; 2]);
    assert_eq!(members[2].data, Ok(b"y".to_vec()));
}

#[test]
fn encrypted_member_requires_the_correct_password() {
    let files = generate_two_files();
    let aes_options = [AesMode::Aes128, AesMode::Aes192, AesMode::Aes256].map(create_aes_options);
    for file_options in aes_options.into_iter().chain([create_zip_crypto_options()]) {
        let archive = build_zip_with_library(&files, file_options);
        assert_files_equal(expand_archive("a.zip", &archive), &files);
        for password in [None, Some("incorrect".to_owned().into())] {
            let options = WalkOptions::with_config(|config| config.password = password);
            assert_eq!(expand_with_options("a.zip", &archive, &options).unwrap_err().kind(), ErrorKind::Password);
        }
    }
}

/// Encrypts `content` with ZipCrypto (APPNOTE 6.1), with a header that ends with `check_byte`.
fn encrypt_zip_crypto(content: &[u8], check_byte: u8) -> Vec<u8> {
    let update_crc = |crc: u32, byte: u8| {
        let mut hasher = crc32fast::Hasher::new_with_initial(!crc);
        hasher.update(&[byte]);
        !hasher.finalize()
    };
    let mut keys = [0x1234_5678_u32, 0x2345_6789, 0x3456_7890];
    let encrypt_byte = |byte: u8| {
        let seed = keys[2] | 2;
        keys[0] = update_crc(keys[0], byte);
        keys[1] = keys[1].wrapping_add(keys[0] & 0xff).wrapping_mul(134_775_813).wrapping_add(1);
        keys[2] = update_crc(keys[2], (keys[1] >> 24) as u8);
        byte ^ (seed.wrapping_mul(seed ^ 1) >> 8) as u8
    };
    let encrypted: Vec<_> =
        [PASSWORD.as_bytes(), &[0; 11], &[check_byte], content].concat().into_iter().map(encrypt_byte).collect();
    encrypted[PASSWORD.len()..].to_vec()
}

#[test]
fn zip_crypto_check_byte_may_be_the_time_only_with_a_data_descriptor() {
    let crc_byte = (crc32fast::hash(b"data") >> 24) as u8;
    // As the high byte of a DOS time, `time_byte` encodes hour 31, which the `zip` crate would replace with 0.
    let time_byte = 0xf9;
    let cases = [(crc_byte, false, true), (crc_byte, true, true), (time_byte, true, true), (time_byte, false, false)];
    for (check_byte, has_descriptor, is_accepted) in cases {
        let mut entry = EntrySpec::with_method("a", 0, encrypt_zip_crypto(b"data", check_byte), b"data");
        entry.flags = if has_descriptor { 1 | FLAG_DATA_DESCRIPTOR } else { 1 };
        entry.modified_time = u16::from(time_byte) << 8;
        let result = expand_archive("a.zip", &build_zip(&[entry]));
        if is_accepted {
            assert_files_equal(result, &build_file_map([("a", "data")]));
        } else {
            assert_archive_error!(result, PasswordIncorrect);
        }
    }
}

#[test]
fn aes_code_is_verified_although_the_decompressor_stops_before_it() {
    let options = create_ppmd_options().with_aes_encryption(AesMode::Aes128, PASSWORD);
    let mut archive = build_zip_with_library(&generate_two_files(), options);
    let entry = read_index(&archive).get(0);
    let data_range = entry.locate_data(&mut &archive[..]).unwrap();
    archive[data_range.end as usize - 1] ^= 1;
    assert_archive_error!(
        read_entry(&archive, &entry),
        PasswordIncorrectOrDataCorrupt { source } if matches!(source.find_source(), Some(AuthenticationFailed))
    );
}

struct FailingSourceReader;

impl Read for FailingSourceReader {
    fn read(&mut self, _buffer: &mut [u8]) -> io::Result<usize> {
        Err(Error::new(ErrorKind::Transient, "the connection was reset").into())
    }
}

#[test]
fn source_error_at_any_offset_is_not_reported_as_corruption() {
    for file_options in [create_zip_crypto_options(), create_ppmd_options()] {
        let archive = build_zip_with_library(&build_file_map([("a", generate_csv(1, 90))]), file_options);
        let entry = read_index(&archive).get(0);
        // The PPMd decoder does not need the last bytes, which encode the end marker.
        for len in 0..entry.locate_data(&mut &archive[..]).unwrap().end as usize - 8 {
            let mut input = BufReader::new(archive[..len].chain(FailingSourceReader));
            assert_eq!(
                decode_to_vec(&entry, &mut input, None).unwrap_err().kind(),
                ErrorKind::Transient,
                "offset {len}"
            );
        }
    }
}

#[test]
fn abandoned_member_is_not_read_to_its_end() {
    for file_options in [create_zip_crypto_options(), create_ppmd_options()] {
        let archive = build_zip_with_library(&build_file_map([("a", generate_random_bytes(1, 150_000))]), file_options);
        let mut input = &archive[..];
        let entry = read_index(&archive).get(0);
        with_decoder(&entry, &mut input, None, |decoder| decoder.read_exact(&mut [0; 10])).unwrap().unwrap();
        assert!(input.len() > 75_000, "only {} bytes are unread", input.len());
    }
}

#[test]
fn stubs_comments_descriptors_and_trailing_data_are_ignored() {
    let entries = to_deflated_entries(&generate_two_files());
    let streamed_entries: Vec<_> = entries.iter().cloned().map(EntrySpec::with_data_descriptor).collect();
    let build_zip64 = |disk_count| {
        build_zip_with_layout(&entries, &ZipLayout { zip64_disk_count: Some(disk_count), ..ZipLayout::default() })
    };
    let build_with_comment = |comment| build_zip_with_layout(&entries, &ZipLayout { comment, ..ZipLayout::default() });
    let archive = build_zip(&entries);
    let other_archive = build_zip(&[EntrySpec::new_stored("other", b"x")]);
    let stub = [b"MZ".as_slice(), &generate_random_bytes(1, 70_000)].concat();
    let stub_layout = ZipLayout { stub: stub.clone(), ..ZipLayout::default() };
    let descriptor64_layout = ZipLayout { has_64_bit_descriptors: true, ..ZipLayout::default() };
    let (before_end_record, end_record) = archive.split_at(archive.len() - 22);
    let cases = [
        ("data descriptors", build_zip(&streamed_entries)),
        ("64-bit data descriptors", build_zip_with_layout(&streamed_entries, &descriptor64_layout)),
        ("Zip64", build_zip64(1)),
        ("Zip64 with a disk count of 0", build_zip64(0)),
        ("a stub that the offsets include", build_zip_with_layout(&entries, &stub_layout)),
        ("a stub that the offsets exclude", [&stub[..], &archive].concat()),
        ("a stub before Zip64", [b"#!/bin/sh\n", &build_zip64(1)[..]].concat()),
        ("a web server's warning", [b"<br /><b>Notice</b>", &archive[..]].concat()),
        ("a single-volume marker", [b"PK00", &archive[..]].concat()),
        ("trailing data", [&archive[..], b"\r\n--boundary--PK\x05\x06"].concat()),
        ("1 MiB of padding", [build_zip64(1), vec![0; 1 << 20]].concat()),
        ("padding that moves the Zip64 records out of the first read", [build_zip64(1), vec![0; 65_600]].concat()),
        ("padding after the directory", [before_end_record, &[0; 7], end_record].concat()),
        ("the longest comment", build_with_comment(vec![b'n'; 0xffff])),
        ("a truncated comment", build_with_comment(vec![b'n'; 9])[..archive.len() + 3].to_vec()),
        ("an end record in the comment", build_with_comment([b"a", &build_zip(&[])[..], b"b"].concat())),
        ("a zip in the comment", [b"stub", &build_with_comment(other_archive)[..], b"trailing"].concat()),
    ];
    for (description, archive) in cases {
        assert_eq!(expand_archive("a.zip", &archive), Ok(generate_two_files()), "{description}");
    }
    assert!(expand_archive("empty.zip", &build_zip(&[])).unwrap().is_empty());
}

#[test]
fn wrapped_entry_count_loses_no_entry() {
    let entries: Vec<_> =
        (0..65_540_u32).map(|index| EntrySpec::new_stored(index.to_string(), &index.to_le_bytes())).collect();
    let mut archive = build_zip(&entries);
    let index = read_index(&archive);
    assert_eq!(index.len(), 65_540);
    assert_eq!(read_entry(&archive, &index.get(65_539)).unwrap(), 65_539_u32.to_le_bytes());

    // The declared count is 4, so a corrupt fifth header must not be interpreted as the end of the directory.
    let fifth_header_offset = memmem::rfind_iter(&archive, b"PK\x01\x02").nth(65_535).unwrap();
    archive[fifth_header_offset] ^= 1;
    assert_archive_error!(expand_archive("a.zip", &archive), ZipDirectoryCorrupt { .. });
}

#[test]
fn wrapped_offsets_and_sizes_are_recovered() {
    let size_lists: [&[u64]; 5] =
        [&[3 * GIB, 3 * GIB, 3 * GIB], &[5 * GIB], &[4 * GIB, GIB, 9 * GIB, 0, 0, 13 * GIB], &[4 * GIB - 1], &[GIB; 9]];
    for (sizes, method, stub_len) in size_lists.iter().flat_map(|sizes| [(sizes, 0, 0), (sizes, 8, 100)]) {
        let mut specs = Vec::new();
        for (number, &size) in sizes.iter().enumerate() {
            let empty_entry = EntrySpec::new_stored(format!("{number}.bin"), b"").with_data_descriptor();
            specs.push(EntrySpec { method, trailing_zero_count: size, size, ..empty_entry });
            specs.push(EntrySpec::new_deflated(format!("{number}.csv"), &generate_csv(number as u64, 50)));
        }
        // If the last entry is large, only the directory's offset shows that its size has wrapped.
        specs.truncate(specs.len() - usize::from(stub_len > 0));
        let source = build_sparse_zip(&specs, &ZipLayout { stub: vec![b'#'; stub_len], ..ZipLayout::default() });
        let index = read_index(&source);
        assert!(source.open_count.load(Relaxed) < 30);
        assert_eq!(index.len(), specs.len());
        for (entry_index, spec) in specs.iter().enumerate() {
            let entry = index.get(entry_index);
            let data_range = entry.locate_data(&mut source.open(entry.offset..entry.end).unwrap()).unwrap();
            assert_eq!(entry.size, spec.size);
            assert_eq!(data_range.end - data_range.start, spec.trailing_zero_count + spec.stored_data.len() as u64);
            assert_eq!(entry.is_size_exact, spec.method == 0 || spec.trailing_zero_count == 0);
            if entry_index % 2 == 1 {
                assert_eq!(read_entry(&source, &entry).unwrap(), generate_csv(entry_index as u64 / 2, 50));
            }
        }
    }
}

#[test]
fn directory_of_an_inner_zip_is_never_used_for_the_outer_zip() {
    let inner_zip = build_zip(&to_deflated_entries(&generate_two_files()));
    let stored = EntrySpec::new_stored("inner.zip", &inner_zip);
    let in_stored_block = EntrySpec::with_method("inner.zip", 8, compress_deflate_at_level(0, &inner_zip), &inner_zip);
    for entry in [stored.clone(), stored.with_data_descriptor(), in_stored_block] {
        let archive = build_zip(&[entry, EntrySpec::new_stored("last", b"x")]);
        let expected = build_file_map([("inner.zip", &inner_zip[..]), ("last", b"x")]);
        assert_files_equal(expand_archive("a.zip", &archive), &expected);
        let inner_end = memmem::find(&archive, &inner_zip).unwrap() + inner_zip.len();
        for (len, stub) in (inner_end..archive.len()).flat_map(|len| [(len, ""), (len, "#!/bin/sh\n")]) {
            let result = expand_archive("a.zip", &[stub.as_bytes(), &archive[..len]].concat());
            assert_archive_error!(result, ZipTruncated { .. } | ZipEndRecordInvalid { .. });
        }
    }
    let concatenated_zips = [&inner_zip[..], &build_zip(&[EntrySpec::new_stored("b", b"x")])].concat();
    assert_archive_error!(expand_archive("a.zip", &concatenated_zips), ZipEndRecordInvalid { .. });
    assert_archive_error!(expand_archive("a.zip", &inner_zip.repeat(2)), ZipDirectoryCorrupt { .. });
}

#[test]
fn inconsistent_zip_is_rejected_with_its_cause() {
    let entry = EntrySpec::new_stored("a.csv", b"1,2\n");
    let expand_entries = |entries: &[EntrySpec]| expand_archive("a.zip", &build_zip(entries));
    let expand_with_alias = |offset| {
        let alias = EntrySpec { declared_offset: Some(offset), ..EntrySpec::new_stored("b.csv", b"1,2\n") };
        expand_entries(&[entry.clone(), alias])
    };
    assert_archive_error!(expand_with_alias(0), ZipEntriesOverlap { .. });
    assert_archive_error!(expand_with_alias(5000), ZipEntryOutOfBounds { .. });

    let expand_with_bytes = |changes: &[(usize, u8)]| {
        let mut archive = build_zip(slice::from_ref(&entry));
        for &(offset, value) in changes {
            archive[offset] = value;
        }
        expand_archive("a.zip", &archive)
    };
    assert_archive_error!(expand_with_bytes(&[(30, b'b')]), ZipLocalHeaderMismatch { field: "name", .. });
    assert_archive_error!(expand_with_bytes(&[(8, 8)]), ZipLocalHeaderMismatch { field: "compression method", .. });
    assert_archive_error!(expand_with_bytes(&[(14, 1), (22, 9)]), ZipLocalHeaderMismatch { field: "content", .. });
    assert_archive_error!(expand_with_bytes(&[(28, 1)]), ZipDataOverlapsNextEntry { .. });

    assert_archive_error!(
        expand_entries(&[EntrySpec { crc32: 0, ..entry.clone() }]),
        ChecksumMismatch { expected: 0, .. }
    );
    assert_archive_error!(
        expand_entries(&[EntrySpec { size: 3, ..entry.clone() }]),
        MemberTooLong { declared_size: 3 }
    );
    assert_archive_error!(
        expand_entries(&[EntrySpec { size: 5, ..entry.clone() }]),
        MemberSizeMismatch { declared_size: 5, actual_size: 4 }
    );

    let last_volume =
        build_zip_with_layout(slice::from_ref(&entry), &ZipLayout { disk_number: 2, ..ZipLayout::default() });
    assert_archive_error!(expand_archive("a.zip", &last_volume), SplitArchive { .. });
    let html_page = format!("<html>{}", " ".repeat(9000));
    assert_archive_error!(expand_archive("a.zip", html_page.as_bytes()), NotAZip { actual: "an HTML page" });
}

#[test]
fn member_and_memory_limits_stop_reading_the_directory() {
    let archive =
        build_zip(&(0..20_000).map(|index| EntrySpec::new_stored(format!("{index:040}"), b"")).collect::<Vec<_>>());
    let options = WalkOptions::with_config(|config| config.max_members = 19_999);
    let error =
        assert_archive_error!(expand_with_options("a.zip", &archive, &options), TooManyMembers { limit: 19_999, .. });
    assert_eq!(error.kind(), ErrorKind::Limit);

    let mut requested_sizes = Vec::new();
    let result = ZipIndex::read_from(&archive, &ReadConfig::default(), &mut |size| {
        requested_sizes.push(size);
        Err(Error::new(ErrorKind::Limit, "the memory budget is exhausted"))
    });
    assert!(result.is_err());
    assert!(matches!(requested_sizes[..], [..400_000]), "{requested_sizes:?}");
}

#[test]
fn names_are_decoded_before_backslashes_are_replaced() {
    let cases = [
        (EntrySpec::new_stored("d\\ü", b""), None, "d/ü"),
        (EntrySpec::new_stored(b"M\x81ller", b""), None, "Müller"),
        (EntrySpec::new_stored(b"\x95\x5c\\\x83\x5c", b""), Some("shift_jis"), "表/ソ"),
        (EntrySpec { flags: FLAG_UTF8, ..EntrySpec::new_stored("é", b"") }, Some("gbk"), "é"),
        (EntrySpec::new_stored("e", b"").with_unicode_path(b"e", "é"), None, "é"),
        (EntrySpec::new_stored("e", b"").with_unicode_path(b"name before a rename", "é"), None, "e"),
    ];
    for (entry, encoding, expected_path) in cases {
        let options =
            WalkOptions::with_config(|config| config.name_encoding = encoding.map(|label| label.parse().unwrap()));
        let output = walk_archive("a.zip", &build_zip(&[entry]), &options).unwrap();
        assert_eq!(output.members[0].path, expected_path);
        assert_eq!(
            output.warnings.iter().any(|warning| warning.contains("--name-encoding")),
            expected_path == "Müller"
        );
    }
}

#[test]
fn entry_with_data_is_a_file_unless_it_is_a_symlink_or_resource_fork() {
    let create_with_mode = |unix_mode, name, content| EntrySpec { unix_mode, ..EntrySpec::new_stored(name, content) };
    let archive = build_zip(&[
        EntrySpec::new_deflated("directory/", b""),
        create_with_mode(0o040755, "directory without a slash", b""),
        create_with_mode(0o120777, "link", b"target"),
        create_with_mode(0o010600, "-", b"piped"),
        EntrySpec::new_stored("__MACOSX/._a", b"fork"),
        EntrySpec::new_stored("slash/", b"data"),
    ]);
    assert_files_equal(expand_archive("a.zip", &archive), &build_file_map([("-", "piped"), ("slash", "data")]));
    assert_eq!(read_index(&archive).get(2).kind, SpecialFileKind::Symlink.into());
}

/// Reads `decoder`, which is at `offset` in `content`, up to its next resume point. Returns `None` at the end.
fn read_until_resume_point(decoder: &mut dyn Decoder, content: &[u8], mut offset: usize) -> Option<ResumePoint> {
    let mut buffer = [0; 50_001];
    loop {
        let len = decoder.read(&mut buffer).unwrap();
        assert!(buffer[..len] == content[offset..offset + len], "the output at offset {offset} differs");
        offset += len;
        if len == 0 {
            assert_eq!(offset, content.len());
            return None;
        }
        match decoder.take_resume_point() {
            None => decoder.request_resume_point(),
            point => return point,
        }
    }
}

#[test]
fn resumed_member_yields_the_remaining_bytes_and_verifies_the_full_crc() {
    let content = generate_csv(1, 600_000);
    let archive = build_zip(&[
        EntrySpec::new_stored("stored", &content),
        EntrySpec::new_deflated("deflate", &content),
        EntrySpec::with_method("bzip2", 12, compress_bzip2(&content), &content),
    ]);
    let index = read_index(&archive);
    for mut entry in (0..index.len()).map(|entry_index| index.get(entry_index)) {
        let mut point = ResumePoint { input: entry.offset, ..ResumePoint::default() };
        let mut resume_count = 0;
        loop {
            let mut input = &archive[point.input as usize..entry.end as usize];
            let read_to_point =
                |decoder: &mut dyn Decoder| read_until_resume_point(decoder, &content, point.output as usize);
            match with_decoder(&entry, &mut input, (resume_count > 0).then_some(&point), read_to_point).unwrap() {
                Some(next_point) => point = next_point,
                None => break,
            }
            resume_count += 1;
        }
        assert!(resume_count > 0, "{} has no resume point", entry.name);
        entry.crc32 = entry.crc32.map(|crc32| crc32 ^ 1);
        let mut input = &archive[point.input as usize..entry.end as usize];
        assert_archive_error!(decode_to_vec(&entry, &mut input, Some(&point)), ChecksumMismatch { .. });
    }
}
