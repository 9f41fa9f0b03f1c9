//! Reads a manifest or a shard's report: JSON Lines with a header, then one row for each output, in key order.

use s3unpack_core::Result;
use s3unpack_store::{ObjectInfo, ObjectRef, ObjectVersion};

use super::format_v1::{ManifestHeader, ManifestRow};
use super::io::{build_corrupt_state_error, fetch_object, parse_document};

/// The length of the first read, which covers a typical header and the rows of a small archive. It is small because
/// hundreds of waiting sources can each buffer this many bytes outside the memory budget.
const FIRST_READ_LEN: u64 = 16 << 10;
/// The length of the second read, which covers a header with the maximum number of warnings or with many filters.
const MAX_HEADER_LEN: u64 = 256 << 10;

/// A stored manifest whose header has been read.
pub(crate) struct Manifest {
    pub info: ObjectInfo,
    pub header: ManifestHeader,
    object: ObjectRef,
    first_bytes: Vec<u8>,
}

impl Manifest {
    pub async fn load(object: ObjectRef) -> Result<Option<Self>> {
        let mut response = fetch_object(&object, FIRST_READ_LEN).await?;
        if response.as_ref().is_some_and(|(first_bytes, _)| !first_bytes.contains(&b'\n')) {
            response = fetch_object(&object, MAX_HEADER_LEN).await?;
        }
        let Some((first_bytes, info)) = response else { return Ok(None) };
        let header = parse_document(&object, first_bytes.split(|byte| *byte == b'\n').next().unwrap_or_default())?;
        Ok(Some(Self { info, header, object, first_bytes }))
    }

    /// Passes each row to `consume_row`. Fails with `Precondition` or `NotFound` if the manifest has been replaced.
    pub async fn read_rows(&self, mut consume_row: impl FnMut(ManifestRow<'_>) -> Result<()> + Send) -> Result<()> {
        let mut line = Vec::new();
        let mut line_count = 0;
        let mut consume_chunk = |chunk: &[u8]| {
            for fragment in chunk.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(fragment);
                if !fragment.ends_with(b"\n") {
                    continue;
                }
                if line_count > 0 {
                    let row: ManifestRow<'_> = serde_json::from_slice(&line)
                        .map_err(|error| build_corrupt_state_error(&self.object, error))?;
                    consume_row(row.migrate(&self.header.identity))?;
                }
                line_count += 1;
                line.clear();
            }
            Ok(())
        };
        consume_chunk(&self.first_bytes)?;
        let remaining_range = self.first_bytes.len() as u64..self.info.size.unwrap_or(0);
        if !remaining_range.is_empty() {
            let version = ObjectVersion { etag: Some(self.info.etag.clone()), version_id: None };
            self.object.store.read(&self.object.key, remaining_range, &version, &mut consume_chunk).await?;
        }
        let expected_line_count = self.header.row_count + 1;
        if line_count != expected_line_count {
            let cause = format!("expected {expected_line_count} lines, read {line_count}");
            return Err(build_corrupt_state_error(&self.object, cause));
        }
        Ok(())
    }
}
