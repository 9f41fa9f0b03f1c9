//! The metadata that records which source, version, options and member produced an object.
//!
//! The layout of `s3unpack-stamp` is fixed by format 1. Later values are in `s3unpack-stamp-ext`, which objects
//! written by the first release lack. An absent qualifier matches any value, so those objects are still recognized.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use s3unpack_store::ObjectInfo;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) const SOURCE_FIELD: &str = "s3unpack-source";
pub(crate) const VERSION_FIELD: &str = "s3unpack-version";
pub(crate) const MEMBER_FIELD: &str = "s3unpack-member";
const STAMP_FIELD: &str = "s3unpack-stamp";
const STAMP_EXTENSION_FIELD: &str = "s3unpack-stamp-ext";
const STAMP_FORMAT: u64 = 1;
const PROVISIONAL_FLAG: u64 = 1;
const ENTIRE_SOURCE_FLAG: u64 = 2;
/// Three values of this length and both stamp fields stay within S3's 2 KB of metadata.
const MAX_METADATA_VALUE_LEN: usize = 560;

/// The first 64 bits of the SHA-256 of a text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Fingerprint(pub u64);

impl Fingerprint {
    pub fn from_text(text: &str) -> Self {
        Self(Sha256::digest(text).iter().take(8).fold(0, |bits, byte| (bits << 8) | u64::from(*byte)))
    }
}

impl From<Fingerprint> for String {
    fn from(fingerprint: Fingerprint) -> Self {
        format!("{:016x}", fingerprint.0)
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

/// The hashes that distinguish two sources with the same URL, or two versions with the same ETag. A field is 0 if it
/// does not apply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct OriginQualifiers {
    /// The URL's query, an endpoint that differs from DEST's, or a noncurrent version ID.
    pub source: Fingerprint,
    /// A local file's ctime.
    pub version: Fingerprint,
}

/// One version of one source, expanded with one set of options. Compare origins with [`Self::matches`] and the
/// `is_same_*` methods, because absent `qualifiers` match any value.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// The source's URL.
    pub source: Fingerprint,
    /// The source's ETag.
    pub version: Fingerprint,
    /// The options that determine keys and bytes, which exclude the filters.
    pub options: Fingerprint,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub qualifiers: Option<OriginQualifiers>,
}

impl Origin {
    pub fn is_same_source(&self, other: &Self) -> bool {
        let qualifiers = self.qualifiers.zip(other.qualifiers);
        self.source == other.source && qualifiers.is_none_or(|(left, right)| left.source == right.source)
    }

    pub fn is_same_version(&self, other: &Self) -> bool {
        let qualifiers = self.qualifiers.zip(other.qualifiers);
        self.source == other.source
            && self.version == other.version
            && qualifiers.is_none_or(|(left, right)| left == right)
    }

    /// Returns whether both origins produce the same bytes at the same keys.
    pub fn matches(&self, other: &Self) -> bool {
        self.is_same_version(other) && self.options == other.options
    }
}

/// The values that must match for one run to continue another's work.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunIdentity {
    #[serde(flatten)]
    pub origin: Origin,
    pub filters: Fingerprint,
}

impl RunIdentity {
    pub fn matches(&self, other: &Self) -> bool {
        self.origin.matches(&other.origin) && self.filters == other.filters
    }
}

/// The position of an output in its archive. If several members have the same name, the output with the highest rank is
/// stored at the key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OutputRank {
    /// The index of the member in the outermost archive.
    pub member_index: u64,
    /// The index of the output among those of that member.
    pub output_index: u64,
}

/// The source, member and job that produced one output.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Provenance {
    pub origin: Origin,
    /// The member's path.
    pub member: Fingerprint,
    pub rank: OutputRank,
    /// The ID of the job that wrote the object.
    pub job_id: Fingerprint,
    /// The object was written before the checksum that covers it was verified, so a rollback may delete it.
    pub is_provisional: bool,
    /// The object is the complete, verified content of a single stream, so it proves that the source is expanded.
    pub is_entire_source: bool,
    /// For a split file, the key that its member would have without splitting.
    pub split_group: Option<Fingerprint>,
}

impl Provenance {
    /// Returns `None` for an object that s3unpack did not write, or wrote in an unknown format.
    pub fn from_object(object: &ObjectInfo) -> Option<Self> {
        let stamp = parse_hex_fields(find_metadata(object, STAMP_FIELD)?)?;
        let [STAMP_FORMAT, source, version, options, member, member_index, output_index, job_id] = stamp[..] else {
            return None;
        };
        let mut provenance = Self {
            origin: Origin {
                source: Fingerprint(source),
                version: Fingerprint(version),
                options: Fingerprint(options),
                qualifiers: None,
            },
            member: Fingerprint(member),
            rank: OutputRank { member_index, output_index },
            job_id: Fingerprint(job_id),
            ..Self::default()
        };
        let extension = find_metadata(object, STAMP_EXTENSION_FIELD).and_then(parse_hex_fields);
        if let Some(&[source, version, flags, split_group, ..]) = extension.as_deref() {
            provenance.origin.qualifiers =
                Some(OriginQualifiers { source: Fingerprint(source), version: Fingerprint(version) });
            provenance.is_provisional = (flags & PROVISIONAL_FLAG) != 0;
            provenance.is_entire_source = (flags & ENTIRE_SOURCE_FLAG) != 0;
            provenance.split_group = (split_group != 0).then_some(Fingerprint(split_group));
        }
        Some(provenance)
    }

    pub fn to_metadata(self) -> [(&'static str, String); 2] {
        let Origin { source, version, options, qualifiers } = self.origin;
        let OutputRank { member_index, output_index } = self.rank;
        let stamp = format!(
            "{STAMP_FORMAT:x}.{:x}.{:x}.{:x}.{:x}.{member_index:x}.{output_index:x}.{:x}",
            source.0, version.0, options.0, self.member.0, self.job_id.0
        );
        let qualifiers = qualifiers.unwrap_or_default();
        let flags = (u64::from(self.is_provisional) * PROVISIONAL_FLAG)
            | (u64::from(self.is_entire_source) * ENTIRE_SOURCE_FLAG);
        let split_group = self.split_group.unwrap_or_default();
        let extension = format!("{:x}.{:x}.{flags:x}.{:x}", qualifiers.source.0, qualifiers.version.0, split_group.0);
        [(STAMP_FIELD, stamp), (STAMP_EXTENSION_FIELD, extension)]
    }
}

fn find_metadata<'a>(object: &'a ObjectInfo, field: &str) -> Option<&'a str> {
    object.metadata.iter().find(|(name, _)| name == field).map(|(_, value)| value.as_str())
}

fn parse_hex_fields(text: &str) -> Option<Vec<u64>> {
    text.split('.').map(|field| u64::from_str_radix(field, 16).ok()).collect()
}

/// Percent-encodes `text` as printable ASCII. A value longer than `MAX_METADATA_VALUE_LEN` is truncated at its start,
/// which preserves the file name.
pub(crate) fn encode_metadata_value(text: &str) -> String {
    const ESCAPED_CHARACTERS: &AsciiSet = &CONTROLS.add(b'%').add(b' ').add(b'?');
    let escaped = utf8_percent_encode(text, ESCAPED_CHARACTERS).to_string();
    match escaped.len().checked_sub(MAX_METADATA_VALUE_LEN) {
        Some(excess_len @ 1..) => format!("...{}", &escaped[excess_len..]),
        _ => escaped,
    }
}

/// Returns the value of a metadata `field` that [`encode_metadata_value`] wrote.
pub(crate) fn decode_metadata_value(object: &ObjectInfo, field: &str) -> Option<String> {
    Some(percent_decode_str(find_metadata(object, field)?).decode_utf8_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_metadata(fields: &[(&str, &str)]) -> Option<Provenance> {
        let metadata = fields.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Provenance::from_object(&ObjectInfo { metadata, ..ObjectInfo::default() })
    }

    #[test]
    fn stamp_and_extension_round_trip_unchanged() {
        let fields = [("s3unpack-stamp", "1.a1.b2.c3.d4.5.6.e7"), ("s3unpack-stamp-ext", "f8.9.1.ab")];
        let provenance = parse_metadata(&fields).unwrap();
        assert_eq!(provenance.origin.version, Fingerprint(0xb2));
        assert_eq!(provenance.rank, OutputRank { member_index: 5, output_index: 6 });
        assert!(provenance.is_provisional && !provenance.is_entire_source);
        assert_eq!(provenance.to_metadata(), fields.map(|(name, value)| (name, value.to_owned())));
    }

    #[test]
    fn stamp_of_a_later_format_is_not_recognized() {
        assert!(parse_metadata(&[("s3unpack-stamp", "2.a1.b2.c3.d4.5.6.e7")]).is_none());
    }

    #[test]
    fn origin_without_qualifiers_matches_any_qualifiers() {
        let unqualified = parse_metadata(&[("s3unpack-stamp", "1.a1.b2.c3.d4.5.6.e7")]).unwrap().origin;
        let qualify = |source, version| Origin {
            qualifiers: Some(OriginQualifiers { source: Fingerprint(source), version: Fingerprint(version) }),
            ..unqualified
        };
        assert!(unqualified.matches(&qualify(1, 1)));
        assert!(!qualify(0, 1).is_same_source(&qualify(1, 1)));
        assert!(qualify(1, 0).is_same_source(&qualify(1, 1)));
        assert!(!qualify(1, 0).is_same_version(&qualify(1, 1)));
    }

    #[test]
    fn fingerprint_is_the_start_of_the_sha256() {
        assert_eq!(String::from(Fingerprint::from_text("abc")), "ba7816bf8f01cfea");
    }
}
