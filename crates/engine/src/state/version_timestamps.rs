//! Assigns distinct milliseconds for `{time}` to versions of one source that were modified in the same second.
//!
//! S3 reports modification times with a resolution of one second. The first version in a second is assigned millisecond
//! 0, the next version 1, and so on. The assignment is stored by compare-and-swap, so reruns and concurrent runs
//! compute the same keys. A late event also reads the record to determine whether a newer version maps to the same
//! keys.

use std::time::{Duration, SystemTime};

use s3unpack_core::{Error, ErrorKind, Result};

use super::format_v1::{FORMAT_VERSION, VersionTimestamp, VersionTimestampRecord};
use super::io::{fetch_document, put_if_unchanged, serialize_document};
use super::keys::StateKeys;
use crate::error::EngineError;
use crate::provenance::Fingerprint;

const MILLISECONDS_PER_SECOND: u64 = 1000;
/// The maximum number of stored slots. Older slots are dropped, and every slot of the latest second always fits.
const MAX_SLOTS: usize = MILLISECONDS_PER_SECOND as usize;
const MAX_ATTEMPTS: usize = 64;

/// Returns the modification times of the recorded versions that are newer than the version with `etag`, which was
/// modified in `second`. Versions within the same second are ordered by when they were first recorded.
pub(crate) async fn fetch_newer_version_times(keys: &StateKeys, second: u64, etag: &str) -> Result<Vec<SystemTime>> {
    let Some((record, _)) = fetch_document::<VersionTimestampRecord>(&keys.get_timestamps_ref()).await? else {
        return Ok(Vec::new());
    };
    let version = Fingerprint::from_text(etag);
    let version_slot = record.slots.iter().find(|slot| slot.second == second && slot.version == version);
    let version_position = (second, version_slot.map(|slot| slot.millisecond));
    let newer_slots = record.slots.iter().filter(|slot| (slot.second, Some(slot.millisecond)) > version_position);
    Ok(newer_slots.map(|slot| SystemTime::UNIX_EPOCH + Duration::from_secs(slot.second)).collect())
}

/// Returns the time for the version with `etag`, which was modified in `second`. If `is_dry_run`, the slot is not
/// stored.
pub(crate) async fn assign_version_timestamp(
    keys: &StateKeys,
    second: u64,
    etag: &str,
    is_dry_run: bool,
) -> Result<SystemTime> {
    let object = keys.get_timestamps_ref();
    let version = Fingerprint::from_text(etag);
    let to_time =
        |millisecond| SystemTime::UNIX_EPOCH + Duration::from_secs(second) + Duration::from_millis(millisecond);
    for _ in 0..MAX_ATTEMPTS {
        let (record, info) = fetch_document::<VersionTimestampRecord>(&object).await?.unzip();
        let mut slots = record.map(|record| record.slots).unwrap_or_default();
        let same_second = || slots.iter().filter(|slot| slot.second == second);
        if let Some(slot) = same_second().find(|slot| slot.version == version) {
            return Ok(to_time(slot.millisecond));
        }
        let millisecond = same_second().map(|slot| slot.millisecond + 1).max().unwrap_or(0);
        if millisecond == MILLISECONDS_PER_SECOND {
            let message = format!(
                "more than {MILLISECONDS_PER_SECOND} versions of the source have Unix modification time {second}"
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        slots.push(VersionTimestamp { second, version, millisecond });
        slots.drain(..slots.len().saturating_sub(MAX_SLOTS));
        let json = serialize_document(&VersionTimestampRecord { format: FORMAT_VERSION, slots })?;
        if is_dry_run || put_if_unchanged(&object, &json, info.map(|info| info.etag).as_deref()).await?.is_some() {
            return Ok(to_time(millisecond));
        }
    }
    Err(EngineError::ContendedKey { url: object.url(), attempt_count: MAX_ATTEMPTS }.into())
}
