//! Test doubles for a decoder's input and resources, and functions that read a decoder to its end.

use std::fmt::Debug;
use std::io::{self, BufRead, Read};

use fastrand::Rng;
use parking_lot::Mutex;
use s3unpack_core::{Error, ErrorKind, Result};

use crate::codec::{Codec, CompressionMethod, Decoder, Reservation, Resources, ResumePoint, UnlimitedResources};

pub const SINGLE_THREAD: &UnlimitedResources = &UnlimitedResources { thread_count: 1 };

/// A [`Codec`] or a [`CompressionMethod`], so that one test can cover both.
#[derive(Clone, Copy, Debug)]
pub enum StreamFormat {
    File(Codec),
    ZipMember(CompressionMethod),
}

impl StreamFormat {
    pub fn create_decoder<'a>(
        self,
        input: impl BufRead + 'a,
        resume_point: Option<&ResumePoint>,
        resources: &'a dyn Resources,
    ) -> Box<dyn Decoder + 'a> {
        match self {
            Self::File(codec) => codec.create_decoder(input, resume_point, resources).unwrap(),
            Self::ZipMember(method) => method.create_decoder(input, resume_point, resources).unwrap(),
        }
    }

    pub fn decode_bytes(self, input: &[u8], resources: &dyn Resources) -> DecodeResult {
        read_output(self.create_decoder(input, None, resources), || 256 << 10)
    }
}

/// Decodes `file` on one thread with no memory limit.
pub fn decode_file(codec: Codec, file: &[u8]) -> DecodeResult {
    StreamFormat::File(codec).decode_bytes(file, SINGLE_THREAD)
}

/// A reader whose `fill_buf` returns slices of random lengths.
pub struct RandomSliceReader<'a> {
    pub remaining: &'a [u8],
    slice_len: usize,
    max_slice_len: usize,
    rng: Rng,
}

impl<'a> RandomSliceReader<'a> {
    pub fn new(data: &'a [u8], max_slice_len: usize, seed: u64) -> Self {
        Self { remaining: data, slice_len: 0, max_slice_len, rng: Rng::with_seed(seed) }
    }
}

impl Read for RandomSliceReader<'_> {
    fn read(&mut self, _buffer: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("a decoder must call `fill_buf`, not `read`"))
    }
}

impl BufRead for RandomSliceReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.slice_len == 0 {
            self.slice_len = self.rng.usize(1..=self.max_slice_len).min(self.remaining.len());
        }
        Ok(&self.remaining[..self.slice_len])
    }

    fn consume(&mut self, len: usize) {
        self.slice_len -= len;
        self.remaining = &self.remaining[len..];
    }
}

/// Creates a reader that returns `data` and then fails with `error`.
pub fn create_failing_reader(data: &[u8], error: Error) -> impl BufRead {
    struct FailingReader(Error);

    impl Read for FailingReader {
        fn read(&mut self, _buffer: &mut [u8]) -> io::Result<usize> {
            Err(self.0.clone().into())
        }
    }

    data.chain(io::BufReader::new(FailingReader(error)))
}

/// The output, resume points and error that a decoder returned.
#[derive(Default)]
pub struct DecodeResult {
    pub output: Vec<u8>,
    pub error: Option<Error>,
    pub points: Vec<ResumePoint>,
}

impl DecodeResult {
    pub fn get_error_kind(&self) -> Option<ErrorKind> {
        self.error.as_ref().map(Error::kind)
    }

    /// Returns the source of type `T` of `self.error`, if any.
    pub fn find_error_source<T: std::error::Error + 'static>(&self) -> Option<&T> {
        self.error.as_ref()?.find_source()
    }

    /// Asserts that decoding succeeded with the output `expected`. `case` identifies the test case in the message.
    #[track_caller]
    pub fn assert_output(&self, expected: &[u8], case: impl Debug) {
        assert_eq!(self.error, None, "{case:?}");
        let actual_len = self.output.len();
        assert!(self.output == expected, "{case:?}: output differs ({actual_len} bytes, expected {})", expected.len());
    }
}

/// Reads `decoder` to its end. `next_read_len` returns the buffer length of each read.
pub fn read_output(decoder: impl Decoder, next_read_len: impl FnMut() -> usize) -> DecodeResult {
    run_decoder(decoder, next_read_len, false)
}

/// Like [`read_output`], and requests a resume point before each read.
pub fn read_output_with_points(decoder: impl Decoder, next_read_len: impl FnMut() -> usize) -> DecodeResult {
    run_decoder(decoder, next_read_len, true)
}

/// Reads `decoder` to its end, and asserts that one additional read returns the same result as the last read.
fn run_decoder(
    mut decoder: impl Decoder,
    mut next_read_len: impl FnMut() -> usize,
    should_request_points: bool,
) -> DecodeResult {
    let mut result = DecodeResult::default();
    let mut buffer = Vec::new();
    loop {
        if should_request_points {
            decoder.request_resume_point();
        }
        let read_len = next_read_len();
        if buffer.len() < read_len {
            buffer = vec![0; read_len];
        }
        match decoder.read(&mut buffer[..read_len]).map_err(Error::from) {
            Ok(len @ 1..) => result.output.extend_from_slice(&buffer[..len]),
            final_result => {
                assert_eq!(decoder.read(&mut buffer).map_err(Error::from), final_result);
                return DecodeResult { error: final_result.err(), ..result };
            }
        }
        result.points.extend(decoder.take_resume_point());
    }
}

/// Returns a generator of lengths from 1 to `max_len`, in which small lengths are as frequent as large lengths.
pub fn generate_read_lens(seed: u64, max_len: usize) -> impl FnMut() -> usize {
    let mut rng = Rng::with_seed(seed);
    move || {
        let shift = rng.u32(..3) * 6;
        rng.usize(1..=(max_len >> shift).max(1))
    }
}

/// Grants every reservation of at most `max_reservation_bytes`, and records the sizes.
pub struct RecordingResources {
    thread_count: usize,
    max_reservation_bytes: u64,
    /// The sizes passed to `reserve`, including rejected sizes.
    pub required_sizes: Mutex<Vec<u64>>,
    /// The sizes that `try_reserve` granted.
    pub optional_sizes: Mutex<Vec<u64>>,
}

impl RecordingResources {
    pub fn new(thread_count: usize, max_reservation_bytes: u64) -> Self {
        Self { thread_count, max_reservation_bytes, required_sizes: Mutex::default(), optional_sizes: Mutex::default() }
    }
}

impl Resources for RecordingResources {
    fn thread_count(&self) -> usize {
        self.thread_count
    }

    fn reserve(&self, bytes: u64, purpose: &str) -> Result<Reservation> {
        self.required_sizes.lock().push(bytes);
        if bytes <= self.max_reservation_bytes { Ok(Box::new(())) } else { Err(Error::new(ErrorKind::Limit, purpose)) }
    }

    fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        (bytes <= self.max_reservation_bytes).then(|| {
            self.optional_sizes.lock().push(bytes);
            Box::new(()) as Reservation
        })
    }
}
