//! Walks the sources that are read from start to end: tars, compressed streams and objects that are not archives.
//!
//! All members share one stream, so a read error ends the walk: later members can be neither located nor trusted.

use std::io::{BufRead, Read};
use std::ops::Range;
use std::sync::Arc;

use s3unpack_core::{Error, ErrorKind, Result};

use super::context::Walker;
use super::delivery::{deliver_body, deliver_range};
use super::member::{ContainerInfo, Member};
use super::readers::{ProgressReader, UnseekableReader};
use super::resume::{Cursor, RecordingDecoder, ResumeHandle, ResumePointHistory};
use super::source::WalkSource;
use super::visitor::{MemberAction, MemberBody, Visitor};
use crate::codec::Codec;
use crate::error::ArchiveError;
use crate::format::{self, MemberKind, tar};
use crate::io::{SkipRead, discard_bytes};

/// The number of decoded bytes used to detect a tar. Two blocks are sufficient, even for an empty tar.
const TAR_DETECTION_LEN: u64 = 1024;

/// How the walk of a tar's entries ended.
enum TarEnd {
    EndMarker,
    MissingEndMarker {
        member_count: u64,
    },
    /// The zeros in this range of the tar are longer than an end marker and its padding.
    ExcessZeros(Range<u64>),
    /// The visitor selected [`MemberAction::Stop`].
    Stopped,
}

/// Visits `source` itself as the only member.
pub(super) fn walk_non_archive(
    walker: &Walker<'_>,
    source: &dyn WalkSource,
    file_name: &str,
    cursor: Option<&Cursor>,
    visitor: &dyn Visitor,
) -> Result<()> {
    visitor.on_container(&ContainerInfo::for_single_member("plain"))?;
    let mut member = Member::new(0, file_name, MemberKind::File, source.size(), None);
    member.is_stored = source.has_random_access();
    let resume_handle = ResumeHandle::for_single_member(ResumePointHistory::default());
    match visitor.select_action(&member)? {
        MemberAction::Read(_) | MemberAction::RewrapAsGzip => {
            let start_offset = cursor.map_or(0, |cursor| cursor.offset);
            let reader = &mut ProgressReader::new(source.open_range(start_offset..u64::MAX)?, visitor);
            deliver_body(visitor, &member, MemberBody { reader, start_offset, resume_handle, walker }).map(drop)
        }
        MemberAction::Locate => deliver_range(walker, visitor, &member, 0..member.size.unwrap_or(0), resume_handle),
        MemberAction::Skip | MemberAction::Stop => Ok(()),
    }
}

/// Walks a tar whose `input` starts at `cursor`. `locatable_len` is the tar's length if it is the source itself and the
/// source has random access.
pub(super) fn walk_uncompressed_tar(
    walker: &Walker<'_>,
    input: impl SkipRead,
    cursor: Option<&Cursor>,
    locatable_len: Option<u64>,
    visitor: &dyn Visitor,
) -> Result<()> {
    visitor.on_container(&ContainerInfo::for_uncompressed_tar())?;
    let history = ResumePointHistory::default();
    // An uncompressed tar has no file checksum, so only its end distinguishes it from a truncated tar.
    let error = match walk_tar_entries(walker, input, cursor, &history, locatable_len, visitor)? {
        TarEnd::EndMarker | TarEnd::Stopped => return Ok(()),
        TarEnd::MissingEndMarker { member_count } => ArchiveError::TarEndMarkerMissing { member_count },
        TarEnd::ExcessZeros(zeros) => ArchiveError::TarEndsWithExcessZeros { start: zeros.start, end: zeros.end },
    };
    if !walker.config.allow_missing_end_marker {
        return Err(error.into());
    }
    visitor.warn(&error.to_string());
    Ok(())
}

/// Walks a compressed tar or a single compressed file. `input` starts at the resume point of `cursor`.
pub(super) fn walk_compressed_stream(
    walker: &Walker<'_>,
    codec: Codec,
    input: &mut dyn BufRead,
    file_name: &str,
    cursor: Option<&Cursor>,
    visitor: &dyn Visitor,
) -> Result<()> {
    let start_point = cursor.and_then(Cursor::get_resume_point);
    let mut decoder = codec.create_decoder(input, start_point.as_ref(), &*walker.resources)?;
    let mut decoder = RecordingDecoder::new(&mut *decoder, start_point, walker);
    let history = decoder.history().clone();
    let start_offset = decoder.output_offset();
    let mut head = Vec::new();
    let contains_tar = match cursor {
        Some(cursor) => cursor.entry.is_some(),
        None => {
            head.reserve_exact(TAR_DETECTION_LEN as usize);
            decoder.by_ref().take(TAR_DETECTION_LEN).read_to_end(&mut head)?;
            format::contains_tar(file_name, &head)?
        }
    };
    let reader = &mut head.as_slice().chain(decoder);
    let suffix = format::get_codec_suffix(codec);

    if !contains_tar {
        visitor.on_container(&ContainerInfo::for_single_member(suffix))?;
        let member = Member::new(0, &format::get_stream_name(file_name), MemberKind::File, None, None);
        if let MemberAction::Read(_) = visitor.select_action(&member)? {
            let resume_handle = ResumeHandle::for_single_member(history);
            deliver_body(visitor, &member, MemberBody { reader, start_offset, resume_handle, walker })?;
        }
        return Ok(());
    }

    visitor.on_container(&ContainerInfo::for_compressed_tar(suffix))?;
    discard_bytes(reader, cursor.map_or(0, Cursor::get_stream_offset).saturating_sub(start_offset))?;
    match walk_tar_entries(walker, UnseekableReader(&mut *reader), cursor, &history, None, visitor)? {
        TarEnd::Stopped => return Ok(()),
        // The stream's checksum verifies that the tar was not truncated after it was compressed.
        TarEnd::MissingEndMarker { member_count } => {
            visitor.warn(&ArchiveError::TarEndMarkerMissing { member_count }.to_string())
        }
        TarEnd::EndMarker | TarEnd::ExcessZeros(_) => {}
    }
    // The decoder verifies the checksum only after any bytes that follow the end marker.
    match discard_bytes(reader, u64::MAX).map_err(Error::from) {
        Err(error) if error.kind() == ErrorKind::TrailingData => {
            visitor.warn(&format!("ignored the data after the tar's last member: {error}"));
            Ok(())
        }
        result => result.map(drop),
    }
}

fn walk_tar_entries(
    walker: &Walker<'_>,
    input: impl SkipRead,
    cursor: Option<&Cursor>,
    history: &ResumePointHistory,
    locatable_len: Option<u64>,
    visitor: &dyn Visitor,
) -> Result<TarEnd> {
    let mut resumed_entry = cursor.and_then(|cursor| Some((Arc::new(cursor.entry.clone()?), cursor.offset)));
    let mut reader = match &resumed_entry {
        Some((entry, offset)) => tar::TarReader::resume(input, Arc::clone(entry), *offset, walker.config),
        None => tar::TarReader::new(input, walker.config),
    };
    let mut metadata_reservation = walker.resources.create_growable_reservation();
    let first_index = cursor.map_or(0, |cursor| cursor.index);
    walker.limiter.add_members(first_index)?;
    let mut member_count = first_index;
    for index in first_index.. {
        walker.resources.check_cancellation()?;
        let (entry, start_offset) = match resumed_entry.take() {
            Some(resumed_entry) => resumed_entry,
            None => match reader.next_entry(&mut |size| metadata_reservation.grow_to(size))? {
                Some(entry) => (entry, 0),
                None => break,
            },
        };
        walker.limiter.add_members(1)?;
        member_count = index + 1;
        let size = entry.size;
        let data_range = entry.data_range().filter(|range| locatable_len.is_some_and(|len| range.end <= len));
        let mut member = Member::new(index, &entry.name, entry.kind.clone(), Some(size), None);
        member.is_stored = data_range.is_some();
        let resume_handle = ResumeHandle::for_tar_member(index, entry, history.clone());
        match (visitor.select_action(&member)?, data_range) {
            (MemberAction::Stop, _) => return Ok(TarEnd::Stopped),
            (MemberAction::Skip, _) => {}
            (MemberAction::Locate, Some(range)) => {
                deliver_range(walker, visitor, &member, range, resume_handle.clone())?;
            }
            _ => {
                walker.limiter.check_additional_bytes(size)?;
                let body =
                    MemberBody { reader: &mut reader, start_offset, resume_handle: resume_handle.clone(), walker };
                if let Some(read_error) = deliver_body(visitor, &member, body)? {
                    return Err(read_error);
                }
            }
        }
        visitor.on_member_processed(resume_handle);
    }
    if let Some(zeros) = reader.find_excess_zeros() {
        return Ok(TarEnd::ExcessZeros(zeros));
    }
    Ok(if reader.has_end_marker() { TarEnd::EndMarker } else { TarEnd::MissingEndMarker { member_count } })
}
