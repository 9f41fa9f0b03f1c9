//! The content of an object, a part or a message body. Slicing and concatenation share the underlying buffers.

use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use crc32fast::Hasher;

/// Content with its length and CRC-32.
#[derive(Clone, Default)]
pub struct Blob {
    pub len: u64,
    pub crc32: u32,
    /// `None` if the bytes were discarded to save memory.
    pub chunks: Option<Vec<Bytes>>,
}

impl From<Bytes> for Blob {
    fn from(bytes: Bytes) -> Self {
        Self { len: bytes.len() as u64, crc32: crc32fast::hash(&bytes), chunks: Some(vec![bytes]) }
    }
}

impl Blob {
    /// Concatenates `parts`. The CRC-32 is combined from the CRC-32s of `parts`, so it is valid even if their bytes
    /// were discarded.
    pub fn from_parts(parts: &[&Self]) -> Self {
        let mut hasher = Hasher::new();
        for part in parts {
            hasher.combine(&Hasher::new_with_initial_len(part.crc32, part.len));
        }
        let chunks_by_part: Option<Vec<_>> = parts.iter().map(|part| part.chunks.clone()).collect();
        Self {
            len: parts.iter().map(|part| part.len).sum(),
            crc32: hasher.finalize(),
            chunks: chunks_by_part.map(|chunks| chunks.concat()),
        }
    }

    /// Returns the bytes in `range` with a CRC-32 of 0, or `None` if the bytes were discarded.
    pub fn slice(&self, range: Range<u64>) -> Option<Self> {
        let mut chunks = Vec::new();
        let mut chunk_offset = 0;
        for chunk in self.chunks.as_ref()? {
            let to_chunk_index = |offset: u64| offset.saturating_sub(chunk_offset).min(chunk.len() as u64) as usize;
            chunks.push(chunk.slice(to_chunk_index(range.start)..to_chunk_index(range.end)));
            chunk_offset += chunk.len() as u64;
        }
        Some(Self { len: range.end - range.start, crc32: 0, chunks: Some(chunks) })
    }

    /// Computes the CRC-32 that [`Self::slice`] omits.
    pub fn with_computed_crc32(mut self) -> Self {
        let mut hasher = Hasher::new();
        for chunk in self.chunks.iter().flatten() {
            hasher.update(chunk);
        }
        self.crc32 = hasher.finalize();
        self
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.chunks.as_deref().unwrap_or_default().concat()
    }

    /// Returns the ETag in quotes. It is opaque, as with SSE-KMS, so that no client can treat it as an MD5 digest.
    pub fn format_etag(&self) -> String {
        format!("\"{:08x}{:x}\"", self.crc32, self.len)
    }

    /// Returns the CRC-32 as the value of `x-amz-checksum-crc32`.
    pub fn format_crc32(&self) -> String {
        BASE64_STANDARD.encode(self.crc32.to_be_bytes())
    }
}
