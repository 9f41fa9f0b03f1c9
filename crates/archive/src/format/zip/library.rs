//! Decrypts ZipCrypto (6.1) and decodes PPMd (5.10) with the `zip` crate.
//!
//! The crate's streaming reader reads its parameters from a local header, but here the central directory is
//! authoritative. Each `LibraryTransform` therefore uses a synthetic local header that selects only that
//! transformation. The caller verifies the size and the CRC-32.

use std::cell::Cell;
use std::io::{self, Read};

use s3unpack_core::{Error, Result};
use zip::ZipReadOptions;
use zip::read::read_zipfile_from_stream_with_options;
use zip::result::ZipError;
use zip::unstable::format::extra_fields::ExtraFieldId;
use zip::unstable::format::flags::ZipFlags;

use super::spec::{LOCAL_HEADER_SIGNATURE, METHOD_PPMD, METHOD_STORED};
use crate::codec::Resources;
use crate::error::ArchiveError;
use crate::io::{InputErrorSlot, read_exact_data};

const ZIP_CRYPTO_HEADER_LEN: usize = 12;
/// The size that the synthetic header declares. The reader stops at the end of its input, before it reaches this size.
const UNLIMITED_SIZE: u64 = i64::MAX as u64;

/// The transformation that the `zip` crate applies to the data.
#[derive(Clone, Copy)]
enum LibraryTransform<'a> {
    /// The last byte of the decrypted 12-byte header must equal `check_byte`.
    DecryptZipCrypto {
        password: &'a [u8],
        check_byte: u8,
    },
    DecodePpmd,
}

/// Calls `consume` with a reader of the plaintext of `input`.
///
/// The password is accepted if the encryption header ends with any of `check_bytes`.
pub(super) fn with_zip_crypto_reader<T>(
    input: &mut dyn Read,
    password: &[u8],
    check_bytes: [u8; 2],
    consume: impl FnOnce(&mut dyn Read) -> T,
) -> Result<T> {
    let mut header = [0; ZIP_CRYPTO_HEADER_LEN];
    read_exact_data(input, &mut header, "ZipCrypto")?;
    // The `zip` crate accepts only one check byte, so if `check_bytes` differ, the first is tested against `header`
    // only.
    let [first, second] = check_bytes.map(|check_byte| LibraryTransform::DecryptZipCrypto { password, check_byte });
    let is_first_selected =
        check_bytes[0] == check_bytes[1] || with_library_reader(first, &mut header.as_slice(), |_| ()).is_ok();
    let transform = if is_first_selected { first } else { second };
    with_library_reader(transform, &mut header.chain(input), consume)
}

/// Reserves the memory of the PPMd model, and calls `consume` with a reader of the decoded `input`.
pub(super) fn with_ppmd_reader<T>(
    input: &mut dyn Read,
    resources: &dyn Resources,
    consume: impl FnOnce(&mut dyn Read) -> T,
) -> Result<T> {
    let mut parameters = [0; 2];
    read_exact_data(input, &mut parameters, "PPMd")?;
    // 5.10.4: bits 4 to 11 are the model's size in MiB, minus 1.
    let model_size = (u64::from((u16::from_le_bytes(parameters) >> 4) & 0xff) + 1) << 20;
    let _reservation = resources.reserve(model_size, "a PPMd model")?;
    with_library_reader(LibraryTransform::DecodePpmd, &mut parameters.chain(input), consume)
}

fn with_library_reader<T>(
    transform: LibraryTransform<'_>,
    data: &mut dyn Read,
    consume: impl FnOnce(&mut dyn Read) -> T,
) -> Result<T> {
    let (format, password) = match transform {
        LibraryTransform::DecryptZipCrypto { password, .. } => ("ZipCrypto", Some(password)),
        LibraryTransform::DecodePpmd => ("PPMd", None),
    };
    let state = InputState { format, is_closed: false.into(), error: InputErrorSlot::default() };
    let header = build_local_header(transform);
    let mut input = ZipCrateInput { inner: header.as_slice().chain(data), state: &state };
    let options = ZipReadOptions::new().password(password).ignore_crc32(true);
    let file = match read_zipfile_from_stream_with_options(&mut input, options) {
        Ok(file) => file.expect("the input starts with a local header"),
        Err(ZipError::InvalidPassword) => return Err(ArchiveError::PasswordIncorrect.into()),
        Err(error) => return Err(state.classify_error(error.into())),
    };
    Ok(consume(&mut ZipCrateOutput { inner: file, state: &state }))
}

/// Builds a Zip64 local header with an empty name (4.3.7, 4.5.3).
fn build_local_header(transform: LibraryTransform<'_>) -> Vec<u8> {
    let (flags, method, crc32) = match transform {
        // Without a data descriptor, the check byte is the high byte of the CRC-32.
        LibraryTransform::DecryptZipCrypto { check_byte, .. } => {
            (ZipFlags::Encrypted as u16, METHOD_STORED, [0, 0, 0, check_byte])
        }
        LibraryTransform::DecodePpmd => (0, METHOD_PPMD, [0; 4]),
    };
    let version_needed = 63_u16;
    let timestamp = [0; 4];
    let sizes_in_zip64_field = [0xff; 8];
    let name_len = 0_u16;
    let zip64_data_len = 16_u16;
    [
        LOCAL_HEADER_SIGNATURE,
        &version_needed.to_le_bytes(),
        &flags.to_le_bytes(),
        &method.to_le_bytes(),
        &timestamp,
        &crc32,
        &sizes_in_zip64_field,
        &name_len.to_le_bytes(),
        &(4 + zip64_data_len).to_le_bytes(),
        &ExtraFieldId::Zip64ExtendedInfo.as_u16().to_le_bytes(),
        &zip64_data_len.to_le_bytes(),
        &UNLIMITED_SIZE.to_le_bytes(),
        &UNLIMITED_SIZE.to_le_bytes(),
    ]
    .concat()
}

/// The state that [`ZipCrateInput`] and [`ZipCrateOutput`] share.
struct InputState {
    format: &'static str,
    is_closed: Cell<bool>,
    error: InputErrorSlot,
}

impl InputState {
    /// Returns the recorded error of the input, if any. Otherwise returns `source` as [`ArchiveError::DataCorrupt`].
    fn classify_error(&self, source: io::Error) -> Error {
        self.error.check().err().unwrap_or_else(|| ArchiveError::DataCorrupt { format: self.format, source }.into())
    }
}

struct ZipCrateInput<'a, R> {
    inner: R,
    state: &'a InputState,
}

impl<R: Read> Read for ZipCrateInput<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.state.is_closed.get() {
            return Ok(0);
        }
        self.inner.read(buffer).map_err(|error| self.state.error.record(error))
    }
}

struct ZipCrateOutput<'a, R> {
    inner: R,
    state: &'a InputState,
}

impl<R: Read> Read for ZipCrateOutput<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).map_err(|error| self.state.classify_error(error).into())
    }
}

impl<R> Drop for ZipCrateOutput<'_, R> {
    /// Closes the input, because a `ZipFile` drains its input on drop, which would download the member's unread bytes.
    fn drop(&mut self) {
        self.state.is_closed.set(true);
    }
}
