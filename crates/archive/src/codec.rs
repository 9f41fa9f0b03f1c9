//! Decompressors behind one blocking, resumable interface. They read bytes and do not depend on containers or stores.
//!
//! Invariants of every decoder:
//! - `read` returns `Ok(0)` only after every checksum of the stream has been verified.
//! - All valid output is returned before an error, and every later `read` returns the same error.
//! - Errors are [`s3unpack_core::Error`]s inside `io::Error`s. An error of the input reader is returned unchanged; an
//!   error in the compressed data has a [`CodecError`] as its source.

mod bzip2;
mod decoder;
mod deflate;
mod deflate64;
mod driver;
mod error;
mod framing;
mod gzip;
mod input;
mod lz4;
mod member_decoder;
mod memory;
mod multi_member;
mod output;
mod resources;
mod stored;
#[cfg(test)]
mod tests;
mod xz;
mod zstd;

use std::io::BufRead;

use s3unpack_core::Result;

use self::bzip2::Bzip2Decoder;
pub use self::decoder::{Decoder, ResumePoint};
use self::deflate::DeflateDecoder;
use self::deflate64::Deflate64Decoder;
use self::driver::drive_decoder;
pub use self::error::{CodecError, Corruption};
use self::gzip::GzipDecoder;
use self::lz4::Lz4Decoder;
use self::member_decoder::MemberDecoder;
use self::memory::DecoderMemory;
use self::multi_member::MultiMemberDecoder;
pub use self::resources::{Reservation, Resources, UnlimitedResources};
use self::stored::StoredDecoder;
pub(crate) use self::xz::LZMA_FILE_PREFIX;
use self::xz::{LzmaFileDecoder, XzDecoder, ZipLzmaDecoder};
use self::zstd::ZstdDecoder;

/// A gzip header with no file name and no modification time, so that equal input produces equal files.
pub const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 255];

/// Returns the gzip trailer for `len` uncompressed bytes whose CRC-32 is `crc`. RFC 1952 stores `len` modulo 2^32.
pub fn build_gzip_trailer(crc: u32, len: u64) -> [u8; 8] {
    (u64::from(crc) | (len << 32)).to_le_bytes()
}

/// The compression format of a standalone file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// gzip, with any number of members.
    Gzip,
    /// bzip2, with any number of streams.
    Bzip2,
    /// xz, with any number of streams.
    Xz,
    /// Zstandard, with any number of frames.
    Zstd,
    /// LZ4 frames, modern or legacy.
    Lz4,
    /// The legacy `.lzma` format.
    Lzma,
}

/// The compression method of a zip member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompressionMethod {
    /// No compression. Uncompressed tars use this method too.
    Stored,
    /// Deflate.
    Deflate,
    /// Deflate with a 64 KiB window, which Windows uses for large files.
    Deflate64,
    /// bzip2.
    Bzip2,
    /// LZMA, preceded by the header that zip defines for it (APPNOTE 5.8).
    Lzma {
        /// Whether the data ends with an end-of-stream marker (bit 1 of the member's flags).
        ends_with_marker: bool,
        /// The declared uncompressed size in bytes.
        size: u64,
    },
    /// xz.
    Xz,
    /// Zstandard.
    Zstd,
}

impl Codec {
    /// Creates a decoder for a complete file. If `resume_point` is set, `input` must start at its `input` offset.
    ///
    /// Zeros and whitespace after the last member are skipped as padding. Any other byte there causes a
    /// [`CodecError::TrailingData`].
    pub fn create_decoder<'a>(
        self,
        input: impl BufRead + 'a,
        resume_point: Option<&ResumePoint>,
        resources: &'a dyn Resources,
    ) -> Result<Box<dyn Decoder + 'a>> {
        match self {
            Self::Gzip => create_multi_member_decoder::<GzipDecoder>(input, resume_point, resources),
            Self::Bzip2 => {
                let state_machine = Bzip2Decoder::new(resume_point, resources)?;
                Ok(drive_decoder(state_machine, Bzip2Decoder::FORMAT_NAME, input, resume_point))
            }
            Self::Xz => create_multi_member_decoder::<XzDecoder>(input, resume_point, resources),
            Self::Zstd => create_multi_member_decoder::<ZstdDecoder>(input, resume_point, resources),
            Self::Lzma => create_multi_member_decoder::<LzmaFileDecoder>(input, resume_point, resources),
            Self::Lz4 => create_multi_member_decoder::<Lz4Decoder>(input, resume_point, resources),
        }
    }
}

impl CompressionMethod {
    /// Creates a decoder for one member's data. If `resume_point` is set, `input` must start at its `input` offset.
    ///
    /// The caller must verify the member's CRC-32 and length.
    pub fn create_decoder<'a>(
        self,
        input: impl BufRead + 'a,
        resume_point: Option<&ResumePoint>,
        resources: &'a dyn Resources,
    ) -> Result<Box<dyn Decoder + 'a>> {
        match self {
            Self::Stored if get_decoder_state(resume_point).is_some() => {
                Err(CodecError::UnsupportedResumeState { format: "stored" }.into())
            }
            Self::Stored => Ok(drive_decoder(StoredDecoder, "stored", input, resume_point)),
            Self::Deflate => {
                let resumed_decoder = resume_point.map(|point| DeflateDecoder::from_state(&point.state)).transpose()?;
                Ok(drive_decoder(resumed_decoder.unwrap_or_default(), "deflate", input, resume_point))
            }
            Self::Bzip2 => Codec::Bzip2.create_decoder(input, resume_point, resources),
            Self::Xz => Codec::Xz.create_decoder(input, resume_point, resources),
            Self::Zstd => Codec::Zstd.create_decoder(input, resume_point, resources),
            Self::Deflate64 if resume_point.is_some() => {
                Err(CodecError::UnsupportedResumeState { format: "Deflate64" }.into())
            }
            Self::Lzma { .. } if resume_point.is_some() => {
                Err(CodecError::UnsupportedResumeState { format: "LZMA" }.into())
            }
            Self::Deflate64 => Ok(drive_decoder(Deflate64Decoder::new(), "Deflate64", input, None)),
            Self::Lzma { ends_with_marker, size } => {
                let state_machine = ZipLzmaDecoder::new(ends_with_marker, size, DecoderMemory::new(resources));
                Ok(drive_decoder(state_machine, "LZMA", input, None))
            }
        }
    }
}

/// Returns the `state` of `resume_point`, or `None` if there is no point or its state is empty.
fn get_decoder_state(resume_point: Option<&ResumePoint>) -> Option<&[u8]> {
    resume_point.map(|point| point.state.as_slice()).filter(|state| !state.is_empty())
}

fn create_multi_member_decoder<'a, M: MemberDecoder>(
    input: impl BufRead + 'a,
    resume_point: Option<&ResumePoint>,
    resources: &'a dyn Resources,
) -> Result<Box<dyn Decoder + 'a>> {
    let resumed_member = get_decoder_state(resume_point).map(M::from_state).transpose()?;
    Ok(drive_decoder(MultiMemberDecoder::new(resumed_member, resources), M::FORMAT_NAME, input, resume_point))
}
