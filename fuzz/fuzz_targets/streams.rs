//! Decodes arbitrary bytes as a compressed stream or as a stored resume point. The output must not depend on the chunk
//! length, on the thread count or on resuming.
#![no_main]

use std::io::{BufRead, BufReader, Read};
use std::sync::LazyLock;

use s3unpack_archive::codec::{Codec, CompressionMethod, Reservation, Resources, ResumePoint};
use s3unpack_core::{Error, ErrorKind, Result};

const MAX_OUTPUT_LEN: usize = 2 << 20;
const MAX_RESERVATION_SIZE: u64 = 20 << 20;
const STORED_BLOCK_HEADER: [u8; 5] = [0, 0, 0x80, 0xff, 0x7f];
/// The header of an LZ4 frame with linked blocks and no checksums.
const LZ4_FRAME_HEADER: &[u8] = b"\x04\x22\x4d\x18\x40\x40\xc0";

/// Enough bytes to fill the deflate window. A stream has no resume points before its window is full.
static WINDOW_BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = fastrand::Rng::with_seed(0);
    (0..32 << 10).map(|_| rng.u8(..)).collect()
});

/// Enough gzip members to start the worker threads.
static GZIP_MEMBERS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut member = Vec::new();
    flate2::read::GzEncoder::new(&[0; 64 << 10][..], flate2::Compression::default()).read_to_end(&mut member).unwrap();
    member.repeat(17)
});

struct FuzzResources {
    thread_count: usize,
}

impl Resources for FuzzResources {
    fn thread_count(&self) -> usize {
        self.thread_count
    }

    fn reserve(&self, bytes: u64, purpose: &str) -> Result<Reservation> {
        self.try_reserve(bytes).ok_or_else(|| Error::new(ErrorKind::Limit, purpose))
    }

    fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        (bytes <= MAX_RESERVATION_SIZE).then(|| Box::new(()) as Reservation)
    }
}

#[derive(Default)]
struct DecodeResult {
    output: Vec<u8>,
    has_failed: bool,
    resume_points: Vec<ResumePoint>,
}

/// Decodes `input` with `codec`, or as raw deflate if that is `None`.
/// Returns `None` if `start_point` is rejected, or if the output is too long to compare.
fn decode_stream(
    codec: Option<Codec>,
    input: impl BufRead,
    start_point: Option<&ResumePoint>,
    thread_count: usize,
    buffer_len: usize,
) -> Option<DecodeResult> {
    let resources = FuzzResources { thread_count };
    let mut decoder = match codec {
        Some(codec) => codec.create_decoder(input, start_point, &resources).ok()?,
        None => CompressionMethod::Deflate.create_decoder(input, start_point, &resources).ok()?,
    };
    let mut result = DecodeResult::default();
    let mut buffer = vec![0; buffer_len];
    while result.output.len() < MAX_OUTPUT_LEN {
        if start_point.is_none() && result.resume_points.len() < 2 {
            decoder.request_resume_point();
        }
        match decoder.read(&mut buffer) {
            Ok(len @ 1..) => result.output.extend_from_slice(&buffer[..len]),
            last_read => return Some(DecodeResult { has_failed: last_read.is_err(), ..result }),
        }
        result.resume_points.extend(decoder.take_resume_point());
    }
    None
}

/// Asserts that `actual` equals `expected`. If `has_failed`, either may instead be a prefix of the other.
fn assert_same_output(expected: &[u8], actual: &[u8], has_failed: bool) {
    assert!(expected == actual || (has_failed && (expected.starts_with(actual) || actual.starts_with(expected))));
}

fn check_stream(codec: Option<Codec>, file: &[u8], chunk_len: usize) -> Option<()> {
    let unchunked = decode_stream(codec, file, None, 1, 200_000)?;
    let chunked = decode_stream(codec, BufReader::with_capacity(chunk_len, file), None, 2, 7 * chunk_len)?;
    assert_eq!(unchunked.has_failed, chunked.has_failed);
    assert_same_output(&unchunked.output, &chunked.output, unchunked.has_failed);
    for original in [&unchunked, &chunked] {
        for point in &original.resume_points {
            let resumed = decode_stream(codec, &file[point.input as usize..], Some(point), 1, 5000)?;
            assert_eq!(original.has_failed, resumed.has_failed);
            assert_same_output(&original.output[point.output as usize..], &resumed.output, original.has_failed);
        }
    }
    if codec.is_none() && !unchunked.has_failed {
        let mut expected = Vec::new();
        flate2::bufread::DeflateDecoder::new(file).read_to_end(&mut expected).unwrap();
        assert!(unchunked.output == expected);
    }
    Some(())
}

/// Resumes a gzip stream from a state whose header bit offset is `state_byte`, and whose preamble is the first
/// `prefix_len` bytes of `bytes`. The remaining bytes are the input.
fn resume_from_arbitrary_state(bytes: &[u8], state_byte: u8, prefix_len: usize) -> Option<()> {
    let (prefix, input) = bytes.split_at(prefix_len.min(bytes.len()));
    let state = [&[0; 8][..], &[1, state_byte], &WINDOW_BYTES, prefix].concat();
    decode_stream(Some(Codec::Gzip), input, Some(&ResumePoint { input: 99, output: 99, state }), 1, 5000).map(drop)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [mode, chunk_len_root, bytes @ ..] = bytes else { return };
    let chunk_len = 1 + usize::from(*chunk_len_root).pow(2);
    match mode % 8 {
        0 => check_stream(None, &[&STORED_BLOCK_HEADER[..], &WINDOW_BYTES, bytes].concat(), chunk_len.max(300)),
        1 => check_stream(Some(Codec::Gzip), bytes, chunk_len),
        2 => check_stream(Some(Codec::Gzip), &[&GZIP_MEMBERS, bytes].concat(), chunk_len.max(300)),
        3 => check_stream(Some(Codec::Lz4), bytes, chunk_len),
        4 => check_stream(Some(Codec::Lz4), &[LZ4_FRAME_HEADER, bytes].concat(), chunk_len),
        5 => check_stream(Some(Codec::Xz), bytes, chunk_len),
        6 => check_stream(Some(Codec::Zstd), bytes, chunk_len),
        _ => resume_from_arbitrary_state(bytes, *mode, chunk_len),
    };
});
