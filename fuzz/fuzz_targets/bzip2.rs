//! Compares the bzip2 decoder with the `bzip2` crate: on arbitrary bytes, and on those bytes compressed, with and
//! without a flipped bit.
#![no_main]

use std::io::{self, BufReader, Read};

use bzip2::Compression;
use bzip2::bufread::{BzDecoder, BzEncoder, MultiBzDecoder};
use s3unpack_archive::codec::{Codec, UnlimitedResources};
use s3unpack_core::{Error, ErrorKind};

/// Output beyond this length is not compared.
const MAX_OUTPUT_LEN: u64 = 2 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"BZh") {
        compare_decoders(bytes);
    } else if let [repeat_counts, bit_index_high, bit_index_low, data @ ..] = bytes {
        let content = data.repeat(1 + usize::from(repeat_counts % 4));
        let mut stream = Vec::new();
        BzEncoder::new(&content[..], Compression::fast()).read_to_end(&mut stream).unwrap();
        // A file with enough streams is decoded on worker threads.
        let mut file = stream.repeat(1 + usize::from(repeat_counts / 32));
        compare_decoders(&file);
        let bit_index = usize::from(u16::from_be_bytes([*bit_index_high, *bit_index_low])) % (file.len() * 8);
        file[bit_index / 8] ^= 1 << (bit_index % 8);
        compare_decoders(&file);
    }
});

fn compare_decoders(file: &[u8]) {
    let resources = UnlimitedResources { thread_count: 1 + file.len() % 3 };
    let input = BufReader::with_capacity(1 + file.len() % 997, file);
    let decoder = Codec::Bzip2.create_decoder(input, None, &resources).unwrap();
    let mut actual = Vec::new();
    let actual_result = decoder.take(MAX_OUTPUT_LEN).read_to_end(&mut actual);
    let mut expected = Vec::new();
    let expected_result = MultiBzDecoder::new(file).take(MAX_OUTPUT_LEN).read_to_end(&mut expected);
    // The reference decoder returns a block's bytes before it verifies them, and discards the bytes of a failed read.
    assert!(actual.starts_with(&expected) || expected.starts_with(&actual));
    if expected.len() as u64 == MAX_OUTPUT_LEN {
        return;
    }
    match (actual_result.map_err(Error::from), expected_result) {
        (Ok(actual_len), Ok(expected_len)) => assert_eq!(actual_len, expected_len),
        (Err(error), Err(_)) => assert!(matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::TrailingData)),
        (Err(error), Ok(_)) => panic!("the reference decoder accepts the file, but Codec::Bzip2 fails: {error}"),
        // The reference decoder does not accept padding.
        (Ok(_), Err(error)) => assert!(has_padding(file), "only the reference decoder rejects the file: {error}"),
    }
}

/// Returns whether padding follows the streams that the reference decoder accepts one at a time.
fn has_padding(mut file: &[u8]) -> bool {
    while io::copy(&mut BzDecoder::new(&mut file), &mut io::sink()).is_ok() {
        match file.first() {
            Some(byte) if *byte == 0 || byte.is_ascii_whitespace() => return true,
            Some(_) => {}
            None => break,
        }
    }
    false
}
