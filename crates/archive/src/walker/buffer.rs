//! Copies a zip or 7z that arrives as a stream into memory, because its directory is at its end.

use std::io::Read;

use memmap2::MmapMut;
use parking_lot::Mutex;
use s3unpack_core::Result;

use super::context::Walker;
use super::source::MemorySource;
use crate::codec::Reservation;
use crate::error::ArchiveError;

/// The size of each reservation for an archive of unknown size.
const RESERVATION_STEP: u64 = 4 << 20;
const RESERVATION_PURPOSE: &str = "a zip or 7z that can only be read sequentially";

/// The bytes of an archive and their memory reservations.
pub(super) struct ArchiveBuffer {
    mapping: MmapMut,
    len: usize,
    /// The reservations that cover `mapping`. The mutex only makes the buffer `Sync`.
    reservations: Mutex<Vec<Reservation>>,
}

impl AsRef<[u8]> for ArchiveBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.mapping[..self.len]
    }
}

/// Reads `reader` to its end. Fails if the memory cannot be reserved, or if the data exceeds `declared_size`.
pub(super) fn buffer_archive(
    walker: &Walker<'_>,
    reader: &mut dyn Read,
    declared_size: Option<u64>,
) -> Result<MemorySource<ArchiveBuffer>> {
    let resources = &*walker.resources;
    // The extra reserved byte allows the last read to detect the end of the input.
    let mut reserved_len = declared_size.map_or(RESERVATION_STEP, |size| size.saturating_add(1));
    let reservations = Mutex::new(vec![resources.reserve(reserved_len, RESERVATION_PURPOSE)?]);
    // A page occupies memory only once it is written, so without `declared_size` the mapping covers the largest
    // possible reservation.
    let mapping_len = declared_size.map_or(resources.max_reservation_size() + RESERVATION_STEP, |_| reserved_len);
    let mut buffer = ArchiveBuffer { mapping: MmapMut::map_anon(mapping_len as usize)?, len: 0, reservations };
    loop {
        if buffer.len as u64 == reserved_len {
            if let Some(declared_size) = declared_size {
                return Err(ArchiveError::MemberTooLong { declared_size }.into());
            }
            buffer.reservations.get_mut().push(resources.reserve(RESERVATION_STEP, RESERVATION_PURPOSE)?);
            reserved_len += RESERVATION_STEP;
            if reserved_len > mapping_len {
                return Err(ArchiveError::BufferTooLarge {
                    limit: resources.max_reservation_size(),
                    buffer_len: reserved_len,
                }
                .into());
            }
        }
        match reader.read(&mut buffer.mapping[buffer.len..reserved_len as usize])? {
            0 => return Ok(MemorySource(buffer)),
            len => buffer.len += len,
        }
    }
}
