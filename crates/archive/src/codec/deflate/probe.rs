//! Verifies a candidate resume point by running copies of the decoder on synthetic input.
//!
//! The hypothesis is that at a given bit offset the decoder is between two symbols of a given block. Two runs test it:
//!
//! 1. A copy of the decoder receives the real input up to that offset, followed by an end of stream. The length of its
//!    output is the amount of output that precedes the offset.
//! 2. A second copy, whose window contains random bytes, receives the same input with a test sequence inserted before
//!    the end of stream: every symbol of the block's Huffman codes, in random order. It produces exactly those symbols'
//!    bytes at exactly that output offset only if it decodes with the same codes from the same bit offset.

use std::ops::Range;

use fastrand::Rng;
use sirocco::inflate::Decoder as SiroccoDecoder;

use super::bits::BitWriter;
use super::block_header::{BlockCodes, BlockHeader, END_OF_BLOCK_SYMBOL, HuffmanCode};
use super::point::{DeflateResumePoint, WINDOW_LEN};

/// The buffer capacity for each of two outputs: the output that precedes the candidate, and that of the test sequence.
const OUTPUT_CAPACITY: usize = WINDOW_LEN;
/// The test sequence of a small code is repeated up to this many bits, so that a false candidate cannot match by
/// chance.
const MIN_TEST_SEQUENCE_BITS: usize = 512;

/// Verifies candidate points for one decoder, whose write position must be [`WINDOW_LEN`].
pub(super) struct ResumePointProbe<'a> {
    decoder: &'a SiroccoDecoder,
    scratch_decoder: Box<SiroccoDecoder>,
    /// The decoder's window, followed by the real output up to the candidate.
    real_output: Vec<u8>,
    /// The input that the decoder receives next.
    input: &'a [u8],
    /// The offset of `input` in the compressed stream.
    input_offset: u64,
}

/// A decoded deflate symbol.
#[derive(Clone, Copy)]
enum Lz77Token {
    Literal(u8),
    Match { len: usize, distance: usize },
}

impl<'a> ResumePointProbe<'a> {
    pub fn new(decoder: &'a SiroccoDecoder, window: &[u8], input: &'a [u8], input_offset: u64) -> Self {
        let mut real_output = window.to_vec();
        real_output.resize(WINDOW_LEN + OUTPUT_CAPACITY, 0);
        Self { decoder, scratch_decoder: Box::new(decoder.clone()), real_output, input, input_offset }
    }

    /// Returns the resume point at `bit_offset` of the input, if at that offset the decoder is between two symbols of a
    /// block that has `header`.
    pub fn verify_point(&mut self, bit_offset: usize, header: &BlockHeader) -> Option<DeflateResumePoint> {
        let real_prefix = BitWriter::from_bit_range(self.input, 0..bit_offset);
        let mut terminated_input = real_prefix.clone();
        push_end_of_stream(&mut terminated_input, header, &[]);
        let pending_output_len =
            decode_with_copy(&mut self.scratch_decoder, self.decoder, &terminated_input, &mut self.real_output)?;

        let mut rng = Rng::with_seed(0);
        let mut test_output = vec![0; WINDOW_LEN + pending_output_len + OUTPUT_CAPACITY];
        rng.fill(&mut test_output[..WINDOW_LEN]);
        let mut test_input = real_prefix;
        let expected_tokens = match &header.codes {
            Some(codes) => {
                let tokens = push_test_sequence(&mut test_input, codes, &mut rng);
                push_end_of_stream(&mut test_input, header, &[]);
                tokens
            }
            None => {
                let random_bytes = &test_output[..MIN_TEST_SEQUENCE_BITS / 8];
                push_end_of_stream(&mut test_input, header, random_bytes);
                random_bytes.iter().copied().map(Lz77Token::Literal).collect()
            }
        };
        let test_output_len = decode_with_copy(&mut self.scratch_decoder, self.decoder, &test_input, &mut test_output)?;
        let test_output = &test_output[..WINDOW_LEN + test_output_len];
        matches_tokens(test_output, WINDOW_LEN + pending_output_len, &expected_tokens)
            .then(|| self.build_point(bit_offset, header, pending_output_len))
    }

    fn build_point(&self, bit_offset: usize, header: &BlockHeader, pending_output_len: usize) -> DeflateResumePoint {
        let unread_bits = BitWriter::from_bit_range(self.input, bit_offset..bit_offset.next_multiple_of(8));
        let mut preamble = BitWriter::with_alignment_blocks(header.bits.bit_len() + unread_bits.bit_len());
        let header_bit_offset = preamble.bit_len() as u8;
        preamble.append(&header.bits);
        preamble.append(&unread_bits);
        DeflateResumePoint {
            input_offset: self.input_offset + bit_offset.div_ceil(8) as u64,
            window: self.real_output[pending_output_len..][..WINDOW_LEN].to_vec(),
            pending_output_len,
            preamble: preamble.bytes().to_vec(),
            header_bit_offset,
        }
    }
}

/// Copies `decoder` to `scratch_decoder` and decodes `input` into `buffer`. Returns the output length if the stream
/// ends exactly at the end of `input`.
fn decode_with_copy(
    scratch_decoder: &mut SiroccoDecoder,
    decoder: &SiroccoDecoder,
    input: &BitWriter,
    buffer: &mut [u8],
) -> Option<usize> {
    scratch_decoder.clone_from(decoder);
    let progress = scratch_decoder.decompress(input.bytes(), buffer, false).ok()?;
    (progress.done && progress.consumed == input.bytes().len()).then_some(progress.output.len())
}

/// Appends the end of the block that has `header`, and the end of the stream. A stored block contains `stored_data`.
fn push_end_of_stream(writer: &mut BitWriter, header: &BlockHeader, stored_data: &[u8]) {
    match &header.codes {
        Some(codes) => push_symbol(writer, &codes.literal_length_code, END_OF_BLOCK_SYMBOL, 0),
        None => writer.push_stored_body(stored_data),
    }
    if !header.is_final() {
        writer.push_stored_block(true, &[]);
    }
}

/// Appends the codeword of `symbol`, followed by `extra_bit_count` zero bits.
fn push_symbol(writer: &mut BitWriter, code: &HuffmanCode, symbol: usize, extra_bit_count: usize) {
    let codeword = code.codewords[symbol];
    writer.push_bits(codeword.bits, codeword.bit_len + extra_bit_count);
}

/// Appends every symbol of both `codes` in random order, with all extra bits zero. Returns the tokens that they encode.
fn push_test_sequence(writer: &mut BitWriter, codes: &BlockCodes, rng: &mut Rng) -> Vec<Lz77Token> {
    let length_symbols = list_used_symbols(&codes.literal_length_code, 257..286);
    let distance_symbols = list_used_symbols(&codes.distance_code, 0..30);
    let match_count = length_symbols.len().max(distance_symbols.len());
    let matches = length_symbols.iter().copied().cycle().zip(distance_symbols.iter().copied().cycle());
    let literals = list_used_symbols(&codes.literal_length_code, 0..256).into_iter().map(|literal| (literal, 0));
    let mut symbol_pairs: Vec<_> = literals.chain(matches.take(match_count)).collect();

    let start_bit = writer.bit_len();
    let mut tokens = Vec::new();
    let mut output_len = 0;
    // One iteration produces at most 8 KiB, so the output stays within `OUTPUT_CAPACITY`.
    while !symbol_pairs.is_empty()
        && writer.bit_len() - start_bit < MIN_TEST_SEQUENCE_BITS
        && output_len < OUTPUT_CAPACITY / 2
    {
        rng.shuffle(&mut symbol_pairs);
        for &(symbol, distance_symbol) in &symbol_pairs {
            if let Ok(literal) = u8::try_from(symbol) {
                push_symbol(writer, &codes.literal_length_code, symbol, 0);
                tokens.push(Lz77Token::Literal(literal));
                output_len += 1;
            } else {
                let (len, length_extra_bits) = decode_length_symbol(symbol);
                let (distance, distance_extra_bits) = decode_distance_symbol(distance_symbol);
                push_symbol(writer, &codes.literal_length_code, symbol, length_extra_bits);
                push_symbol(writer, &codes.distance_code, distance_symbol, distance_extra_bits);
                tokens.push(Lz77Token::Match { len, distance });
                output_len += len;
            }
        }
    }
    tokens
}

/// Returns the members of `symbols` that have a codeword in `code`.
fn list_used_symbols(code: &HuffmanCode, symbols: Range<usize>) -> Vec<usize> {
    symbols.filter(|symbol| code.codewords.get(*symbol).is_some_and(|codeword| codeword.bit_len > 0)).collect()
}

/// Returns the base length and the number of extra bits of a length symbol, 257 to 285 (RFC 1951, section 3.2.5).
fn decode_length_symbol(symbol: usize) -> (usize, usize) {
    match symbol {
        ..265 => (symbol - 254, 0),
        285 => (258, 0),
        _ => {
            let extra_bit_count = (symbol - 261) / 4;
            (((4 + (symbol - 261) % 4) << extra_bit_count) + 3, extra_bit_count)
        }
    }
}

/// Returns the base distance and the number of extra bits of a distance symbol, 0 to 29 (RFC 1951, section 3.2.5).
fn decode_distance_symbol(symbol: usize) -> (usize, usize) {
    if symbol < 2 {
        return (1 + symbol, 0);
    }
    let extra_bit_count = symbol / 2 - 1;
    (1 + ((2 + symbol % 2) << extra_bit_count), extra_bit_count)
}

/// Returns whether `tokens` is not empty and `output[start_index..]` is exactly the output that it encodes.
fn matches_tokens(output: &[u8], start_index: usize, tokens: &[Lz77Token]) -> bool {
    let mut index = start_index;
    for token in tokens {
        let expected = match token {
            Lz77Token::Literal(byte) => Some(std::slice::from_ref(byte)),
            Lz77Token::Match { len, distance } => output.get(index - distance..index - distance + len),
        };
        match expected {
            Some(expected) if output.get(index..index + expected.len()) == Some(expected) => index += expected.len(),
            _ => return false,
        }
    }
    index == output.len() && !tokens.is_empty()
}
