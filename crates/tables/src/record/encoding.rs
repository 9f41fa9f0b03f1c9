//! Transcodes text to UTF-8. A byte sequence that is invalid in the source encoding is an error, and is never replaced
//! with U+FFFD.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use s3unpack_core::{Error, Result};

use crate::error::TableError;

const MAX_BOM_LEN: u64 = 3;
const INPUT_BUFFER_LEN: usize = 256 << 10;

/// Returns `input` as UTF-8, without its byte-order mark. A byte-order mark overrides `encoding`. UTF-8 input is not
/// validated here.
pub(super) fn decode_to_utf8<'a>(
    input: &'a mut dyn Read,
    encoding: Option<&'static Encoding>,
) -> Result<Box<dyn Read + 'a>> {
    let mut prefix = Vec::new();
    input.take(MAX_BOM_LEN).read_to_end(&mut prefix)?;
    let (encoding, bom_len) = Encoding::for_bom(&prefix).unwrap_or((encoding.unwrap_or(UTF_8), 0));
    let input = Cursor::new(prefix.split_off(bom_len)).chain(input);
    if encoding == UTF_8 {
        return Ok(Box::new(input));
    }
    let reader = TranscodingReader {
        input: BufReader::with_capacity(INPUT_BUFFER_LEN, input),
        decoder: encoding.new_decoder_without_bom_handling(),
        input_offset: bom_len,
        is_at_eof: false,
    };
    // The decoder needs space for a complete character, which this buffer provides even for a one-byte read.
    Ok(Box::new(BufReader::new(reader)))
}

struct TranscodingReader<R> {
    input: R,
    decoder: Decoder,
    input_offset: usize,
    is_at_eof: bool,
}

impl<R: BufRead> Read for TranscodingReader<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        while !self.is_at_eof {
            let bytes = self.input.fill_buf()?;
            self.is_at_eof = bytes.is_empty();
            let (result, read_len, written_len) =
                self.decoder.decode_to_utf8_without_replacement(bytes, output, self.is_at_eof);
            self.input.consume(read_len);
            self.input_offset += read_len;
            if let DecoderResult::Malformed(..) = result {
                let encoding = self.decoder.encoding().name();
                return Err(Error::from(TableError::InvalidEncodedText { offset: self.input_offset, encoding }).into());
            }
            if written_len > 0 {
                return Ok(written_len);
            }
        }
        Ok(0)
    }
}
