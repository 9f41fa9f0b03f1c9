//! Decodes one member: decryption, decompression, and verification of the size, the CRC-32 and any AES code.
//!
//! The stages borrow from each other, so they are allocated on the stack, and the caller receives the decoder in a
//! closure.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, Read};

use s3unpack_core::{Error, Result};
use serde::{Deserialize, Serialize};
use zip::unstable::format::flags::ZipFlags;

use super::aes::AesDecryptor;
use super::entry::{Encryption, ZipEntry};
use super::library::{with_ppmd_reader, with_zip_crypto_reader};
use super::local_header::{LocalHeader, read_local_header};
use super::spec::{self, has_flag};
use crate::codec::{CompressionMethod, Decoder, Resources, ResumePoint};
use crate::error::{ArchiveError, map_to_password_error};
use crate::format::config::ReadConfig;
use crate::format::verify::{CrcVerifier, DeclaredContent};
use crate::io::clamp_len;

const PLAINTEXT_BUFFER_LEN: usize = 64 << 10;

/// The `state` of a member's [`ResumePoint`]. It is stored in checkpoints with postcard, so the field order is fixed.
#[derive(Serialize, Deserialize)]
struct ResumeState<'a> {
    data_start: u64,
    crc32: u32,
    decompressor_state: &'a [u8],
}

impl ZipEntry {
    /// Calls `consume` with a decoder of the member. Returns `Err` only if the member cannot be opened.
    ///
    /// `input` is the range `offset..end` of the archive, or `start_point.input..end` to resume. The decoder returns no
    /// more than an exact declared size, and returns `Ok(0)` only after verification. The input offsets of its resume
    /// points are relative to the start of the archive. An encrypted member has no resume points.
    pub fn with_decoder<T>(
        &self,
        input: &mut dyn BufRead,
        start_point: Option<&ResumePoint>,
        config: &ReadConfig,
        resources: &dyn Resources,
        consume: impl FnOnce(&mut dyn Decoder) -> T,
    ) -> Result<T> {
        if let Some(start_point) = start_point {
            return self.with_resumed_decoder(input, start_point, resources, consume);
        }
        let header = read_local_header(self, input)?;
        let mut data = input.take(self.encoding.stored_len);
        let password = config.password.as_ref().map(|secret| secret.expose().as_bytes());
        match (self.encoding.encryption, password) {
            (Encryption::None, _) => self.with_decompressor(data, None, resources, |decompressor| {
                let verifier = CrcVerifier::new(self.get_declared_content());
                consume(&mut VerifyingDecoder::new(decompressor, verifier, header.data_range.start))
            }),
            (Encryption::Unsupported, _) => Err(ArchiveError::ZipEncryptionUnsupported.into()),
            (_, None) => Err(ArchiveError::PasswordMissing.into()),
            (Encryption::ZipCrypto, Some(password)) => {
                with_zip_crypto_reader(&mut data, password, self.get_check_bytes(&header), |plaintext| {
                    self.with_plaintext_decoder(plaintext, &header, resources, consume)
                })?
            }
            (Encryption::Aes { key_len }, Some(password)) => {
                let mut plaintext = AesDecryptor::new(data, password, key_len.into())?;
                self.with_plaintext_decoder(&mut plaintext, &header, resources, consume)
            }
        }
    }

    fn with_resumed_decoder<T>(
        &self,
        input: &mut dyn BufRead,
        start_point: &ResumePoint,
        resources: &dyn Resources,
        consume: impl FnOnce(&mut dyn Decoder) -> T,
    ) -> Result<T> {
        let create_error = || Error::from(ArchiveError::ZipResumePointInvalid { offset: start_point.input });
        let state: ResumeState = postcard::from_bytes(&start_point.state).map_err(|_| create_error())?;
        let consumed_len = start_point.input.checked_sub(state.data_start).ok_or_else(create_error)?;
        let remaining_len = self.encoding.stored_len.checked_sub(consumed_len).ok_or_else(create_error)?;
        let decompressor_point =
            ResumePoint { input: consumed_len, output: start_point.output, state: state.decompressor_state.to_vec() };
        self.with_decompressor(input.take(remaining_len), Some(&decompressor_point), resources, |decompressor| {
            let verifier = CrcVerifier::resume(self.get_declared_content(), start_point.output, state.crc32);
            consume(&mut VerifyingDecoder::new(decompressor, verifier, state.data_start))
        })
    }

    fn with_plaintext_decoder<T>(
        &self,
        plaintext: &mut dyn Read,
        header: &LocalHeader,
        resources: &dyn Resources,
        consume: impl FnOnce(&mut dyn Decoder) -> T,
    ) -> Result<T> {
        let plaintext = RefCell::new(plaintext);
        let buffer_len = clamp_len(PLAINTEXT_BUFFER_LEN, self.encoding.stored_len);
        let input = BufReader::with_capacity(buffer_len, SharedReader(&plaintext));
        let result = self.with_decompressor(input, None, resources, |decompressor| {
            let verifier = CrcVerifier::new(self.get_declared_content());
            let mut decoder = VerifyingDecoder::new(decompressor, verifier, header.data_range.start);
            decoder.plaintext = Some(SharedReader(&plaintext));
            consume(&mut decoder)
        });
        result.map_err(map_to_password_error)
    }

    fn with_decompressor<T>(
        &self,
        mut input: impl BufRead,
        start_point: Option<&ResumePoint>,
        resources: &dyn Resources,
        consume: impl FnOnce(&mut dyn Decoder) -> T,
    ) -> Result<T> {
        let method = match self.encoding.method {
            // Some writers declare a compression method for an empty file, but store no stream.
            _ if self.size == 0 && start_point.is_none() && input.fill_buf()?.is_empty() => CompressionMethod::Stored,
            spec::METHOD_STORED => CompressionMethod::Stored,
            spec::METHOD_DEFLATE => CompressionMethod::Deflate,
            spec::METHOD_DEFLATE64 => CompressionMethod::Deflate64,
            spec::METHOD_BZIP2 => CompressionMethod::Bzip2,
            spec::METHOD_LZMA => {
                CompressionMethod::Lzma { ends_with_marker: self.encoding.has_lzma_end_marker, size: self.size }
            }
            spec::METHOD_ZSTD | spec::METHOD_ZSTD_DEPRECATED => CompressionMethod::Zstd,
            spec::METHOD_XZ => CompressionMethod::Xz,
            spec::METHOD_PPMD => {
                // A PPMd stream need not have an end marker, so the output is limited to the declared `size`.
                let consume_output = |output: &mut dyn Read| consume(&mut UnresumableDecoder(output.take(self.size)));
                return with_ppmd_reader(&mut input, resources, consume_output);
            }
            method => return Err(ArchiveError::ZipMethodUnsupported { method, name: get_method_name(method) }.into()),
        };
        Ok(consume(&mut *method.create_decoder(input, start_point, resources)?))
    }

    fn get_declared_content(&self) -> DeclaredContent {
        DeclaredContent { size: self.size, is_size_exact: self.is_size_exact, crc32: self.crc32 }
    }

    /// Returns the valid values of ZipCrypto's password check byte: the high byte of the CRC-32 or, from a streaming
    /// writer that had not computed the CRC-32 yet, the high byte of the modification time.
    fn get_check_bytes(&self, header: &LocalHeader) -> [u8; 2] {
        let crc_byte = (self.crc32.unwrap_or(0) >> 24) as u8;
        let time_byte = (header.block.last_mod_time >> 8) as u8;
        [crc_byte, if has_flag(header.block.flags, ZipFlags::UsingDataDescriptor) { time_byte } else { crc_byte }]
    }
}

fn get_method_name(method: u16) -> &'static str {
    match method {
        1 => "Shrink",
        2..=5 => "Reduce",
        6 | 10 => "Implode",
        16 | 18 | 19 => "IBM mainframe",
        92 | 94 | 96 | 97 => "WinZip",
        _ => "unknown",
    }
}

struct UnresumableDecoder<R>(R);

impl<R: Read> Read for UnresumableDecoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R: Read> Decoder for UnresumableDecoder<R> {}

/// Lets both the decompressor and [`VerifyingDecoder`] read the plaintext.
struct SharedReader<'a>(&'a RefCell<dyn Read + 'a>);

impl Read for SharedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.borrow_mut().read(buffer)
    }
}

/// Verifies a decompressor's output, and adds the running CRC-32 to its resume points.
struct VerifyingDecoder<'a, 'p> {
    decompressor: &'a mut dyn Decoder,
    /// Set if the member is encrypted. The decompressor may stop before the end of the plaintext, where the AES code is
    /// verified, so this decoder reads the remainder.
    plaintext: Option<SharedReader<'p>>,
    verifier: CrcVerifier,
    data_start: u64,
    pending_point: Option<ResumePoint>,
    /// Set at the end of the member or by the first error, and then returned by every read.
    final_result: Option<Result<()>>,
}

impl<'a> VerifyingDecoder<'a, '_> {
    fn new(decompressor: &'a mut dyn Decoder, verifier: CrcVerifier, data_start: u64) -> Self {
        Self { decompressor, plaintext: None, verifier, data_start, pending_point: None, final_result: None }
    }

    fn read_and_verify(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let len = self.decompressor.read(buffer)?;
        let mut unhashed_bytes = &buffer[..len];
        if let Some(point) = self.decompressor.take_resume_point() {
            // The CRC-32 at the point can be computed only if the point is within the bytes of this read.
            let len_before_point = point.output.checked_sub(self.verifier.byte_count());
            match len_before_point.and_then(|len| unhashed_bytes.split_off(..len as usize)) {
                Some(bytes_before_point) => {
                    self.verifier.update(bytes_before_point)?;
                    self.pending_point = Some(self.to_member_point(&point));
                }
                None => self.decompressor.request_resume_point(),
            }
        }
        self.verifier.update(unhashed_bytes)?;
        if len == 0 {
            if let Some(plaintext) = &mut self.plaintext {
                io::copy(plaintext, &mut io::sink())?;
            }
            self.verifier.finish()?;
            self.final_result = Some(Ok(()));
        }
        Ok(len)
    }

    fn to_member_point(&self, point: &ResumePoint) -> ResumePoint {
        let state =
            ResumeState { data_start: self.data_start, crc32: self.verifier.crc32(), decompressor_state: &point.state };
        let state = postcard::to_stdvec(&state).expect("serializing into a Vec cannot fail");
        ResumePoint { input: self.data_start + point.input, output: point.output, state }
    }
}

impl Read for VerifyingDecoder<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &self.final_result {
            Some(result) => Ok(result.clone().map(|()| 0)?),
            None if buffer.is_empty() => Ok(0),
            None => self.read_and_verify(buffer).map_err(|error| {
                let error = if self.plaintext.is_some() { map_to_password_error(error) } else { error };
                self.final_result = Some(Err(error.clone()));
                error.into()
            }),
        }
    }
}

impl Decoder for VerifyingDecoder<'_, '_> {
    fn request_resume_point(&mut self) {
        if self.plaintext.is_none() {
            self.decompressor.request_resume_point();
        }
    }

    fn take_resume_point(&mut self) -> Option<ResumePoint> {
        self.pending_point.take()
    }
}
