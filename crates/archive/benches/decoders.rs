//! Measures the throughput of each decoder on generated CSV data in memory.
//!
//! Run it with `cargo bench -p s3unpack-archive --bench decoders [FILTER]`, where `FILTER` is part of a case name.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use liblzma::stream::{Check, MtStreamBuilder};
use lz4_flex::frame::{FrameEncoder, FrameInfo};
use s3unpack_archive::codec::{Codec, UnlimitedResources};

const DATA_LEN: usize = 64 << 20;
/// The buffer length of each read, which equals the engine's read buffer length.
const READ_LEN: usize = 1 << 20;
const RUN_COUNT: usize = 5;

type EncodeFn = fn(&[u8]) -> io::Result<Vec<u8>>;

struct BenchmarkCase {
    name: &'static str,
    codec: Codec,
    encode_member: EncodeFn,
    /// The uncompressed length of each member of the file.
    member_len: usize,
}

impl BenchmarkCase {
    const fn new(name: &'static str, codec: Codec, encode_member: EncodeFn, member_len: usize) -> Self {
        Self { name, codec, encode_member, member_len }
    }
}

const CASES: &[BenchmarkCase] = &[
    BenchmarkCase::new("gzip", Codec::Gzip, encode_gzip, DATA_LEN),
    BenchmarkCase::new("gzip, 64 KiB members", Codec::Gzip, encode_gzip, 64 << 10),
    BenchmarkCase::new("gzip, 200-byte members", Codec::Gzip, encode_gzip, 200),
    BenchmarkCase::new("bzip2", Codec::Bzip2, encode_bzip2, DATA_LEN),
    BenchmarkCase::new("xz, 3 MiB blocks", Codec::Xz, encode_xz, DATA_LEN),
    BenchmarkCase::new("zstd", Codec::Zstd, encode_zstd, DATA_LEN),
    BenchmarkCase::new("zstd, 2 MiB frames", Codec::Zstd, encode_zstd, 2 << 20),
    BenchmarkCase::new("lz4", Codec::Lz4, encode_lz4, DATA_LEN),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Only `cargo bench` passes `--bench`. Without this check, `cargo test --all-targets` would run unoptimized cases.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let name_filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let core_count = std::thread::available_parallelism()?.get();
    let data = generate_csv()?;
    println!("MB/s of output, best of {RUN_COUNT}");
    println!("{:24}{:>10}{:>12}", "", "1 thread", format!("{core_count} threads"));
    for case in CASES.iter().filter(|case| case.name.contains(&name_filter)) {
        let file = data.chunks(case.member_len).map(case.encode_member).collect::<io::Result<Vec<_>>>()?.concat();
        let sequential_throughput = measure_throughput(case.codec, &file, 1)?;
        let parallel_throughput = measure_throughput(case.codec, &file, core_count)?;
        println!("{:24}{sequential_throughput:>10.0}{parallel_throughput:>12.0}", case.name);
    }
    Ok(())
}

/// Decodes `file` [`RUN_COUNT`] times, and returns the throughput of the fastest run in MB of output per second.
fn measure_throughput(codec: Codec, file: &[u8], thread_count: usize) -> s3unpack_core::Result<f64> {
    let resources = UnlimitedResources { thread_count };
    let mut buffer = vec![0; READ_LEN];
    let mut min_duration = Duration::MAX;
    for _ in 0..RUN_COUNT {
        let start_time = Instant::now();
        let mut decoder = codec.create_decoder(file, None, &resources)?;
        let mut output_len = 0;
        while let read_len @ 1.. = decoder.read(black_box(&mut buffer))? {
            output_len += read_len;
        }
        min_duration = min_duration.min(start_time.elapsed());
        assert_eq!(output_len, DATA_LEN);
    }
    Ok(DATA_LEN as f64 / 1e6 / min_duration.as_secs_f64())
}

fn generate_csv() -> io::Result<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut csv = Vec::new();
    let mut order_id = 0;
    while csv.len() < DATA_LEN {
        order_id += 1;
        let customer_id = rng.u32(..50_000);
        let month = rng.u8(1..13);
        let day = rng.u8(1..29);
        let total_cents = rng.u32(..99_999);
        let status = ["placed", "paid", "shipped", "returned"][rng.usize(..4)];
        let dollars = total_cents / 100;
        let cents = total_cents % 100;
        writeln!(csv, "{order_id},customer-{customer_id},2026-{month:02}-{day:02},{status},{dollars}.{cents:02}")?;
    }
    csv.truncate(DATA_LEN);
    Ok(csv)
}

fn read_to_vec(mut reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn encode_gzip(data: &[u8]) -> io::Result<Vec<u8>> {
    read_to_vec(flate2::bufread::GzEncoder::new(data, flate2::Compression::default()))
}

fn encode_bzip2(data: &[u8]) -> io::Result<Vec<u8>> {
    read_to_vec(bzip2::bufread::BzEncoder::new(data, bzip2::Compression::best()))
}

fn encode_xz(data: &[u8]) -> io::Result<Vec<u8>> {
    let stream = MtStreamBuilder::new().preset(1).threads(2).check(Check::Crc64).encoder()?;
    read_to_vec(liblzma::bufread::XzEncoder::new_stream(data, stream))
}

fn encode_zstd(data: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = zstd::stream::read::Encoder::with_buffer(data, 3)?;
    encoder.include_checksum(true)?;
    read_to_vec(encoder)
}

fn encode_lz4(data: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = FrameEncoder::with_frame_info(FrameInfo::new().content_checksum(true), Vec::new());
    encoder.write_all(data)?;
    Ok(encoder.finish()?)
}
