//! The sources of a sequence, and the archives that are uploaded to them.
//!
//! Names and contents come from small sets, so that versions and sources often share members.

use bytes::Bytes;

use crate::support::MIB;
use crate::support::fixtures::{TarBuilder, ZipBuilder, build_tar, compress_gzip_at_level, corrupt_gzip_crc};

pub const BUCKET: &str = "bucket";
pub const SOURCE_PREFIX: &str = "in/";
pub const DEST_PREFIX: &str = "out/";

/// The header and each row of a CSV have this length, so the model can compute split files.
pub const CSV_LINE_LEN: usize = 14;
/// The marker and the row count of each variant. Variants 0 and 1 have equal sizes, and variants 0 and 2 have an equal
/// first split file.
pub const CSV_VARIANTS: [(char, usize); 4] = [('a', 2), ('b', 2), ('a', 3), ('c', 5)];
pub const CSV_PATHS: [&str; 3] = ["k.csv", "q.csv", "dir/m.csv"];
pub const INNER_ARCHIVE_PATH: &str = "i.tar.gz";
pub const INNER_MEMBER_PATHS: [&str; 2] = ["m.csv", "q.csv"];
pub const LARGE_MEMBER_PATH: &str = "large.bin";
/// The last member of a corrupt zip or tar, which contains the corruption.
pub const CORRUPT_MEMBER_PATH: &str = "z.csv";
pub const CORRUPT_MEMBER_VARIANT: usize = 2;

/// A key under [`SOURCE_PREFIX`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Zip,
    SecondZip,
    Tar,
    TarGz,
    /// A single stream, whose only member is `k.csv`.
    Gz,
}

impl Source {
    pub const ALL: [Self; 5] = [Self::Zip, Self::SecondZip, Self::Tar, Self::TarGz, Self::Gz];

    pub fn file_name(self) -> &'static str {
        match self {
            Self::Zip => "a.zip",
            Self::SecondZip => "d.zip",
            Self::Tar => "b.tar",
            Self::TarGz => "c.tar.gz",
            Self::Gz => "k.csv.gz",
        }
    }

    pub fn to_key(self) -> String {
        format!("{SOURCE_PREFIX}{}", self.file_name())
    }

    pub fn to_url(self) -> String {
        format!("s3://{BUCKET}/{}", self.to_key())
    }

    /// Returns the common prefix of the keys of this source's manifest, checkpoint and other state.
    pub fn to_state_prefix(self) -> String {
        format!("{DEST_PREFIX}_s3unpack/{BUCKET}/{}.", self.to_key())
    }

    pub fn to_manifest_key(self) -> String {
        self.to_state_prefix() + "manifest.jsonl"
    }

    /// Returns the source whose file name ends `key_or_url`.
    pub fn from_suffix(key_or_url: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|source| key_or_url.ends_with(source.file_name()))
    }

    pub fn is_tar(self) -> bool {
        matches!(self, Self::Tar | Self::TarGz)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EntryContent {
    /// An index into [`CSV_VARIANTS`].
    Csv(usize),
    /// A hard link to the last preceding entry with this path.
    HardLink(&'static str),
    /// A tar.gz of [`INNER_MEMBER_PATHS`].
    InnerArchive { csv_variant: usize, is_corrupt: bool },
    /// Enough repetitions of this byte for a multipart upload.
    Large(u8),
}

/// One version of a source.
#[derive(Clone, Debug, PartialEq)]
pub struct ArchiveSpec {
    /// The path and the content of each entry.
    pub entries: Vec<(&'static str, EntryContent)>,
    /// A corrupt gzip stream has an incorrect CRC-32. A corrupt zip or tar ends with [`CORRUPT_MEMBER_PATH`], which has
    /// an incorrect CRC-32 or is truncated.
    pub is_corrupt: bool,
}

pub fn build_csv(path: &str, variant: usize) -> Bytes {
    let (marker, row_count) = CSV_VARIANTS[variant];
    let rows: String = (0..row_count).map(|index| format!("{index:06},{marker}{path:_<5.5}\n")).collect();
    format!("number,marker\n{rows}").into()
}

fn encode_gzip(data: &[u8], is_corrupt: bool) -> Vec<u8> {
    // A debug build needs seconds to compress a large member.
    let encoded = compress_gzip_at_level(u32::from(data.len() < MIB), data);
    if is_corrupt { corrupt_gzip_crc(encoded) } else { encoded }
}

impl ArchiveSpec {
    /// Returns the bytes that the entry at `index` expands to without `--nested`.
    pub fn build_entry_bytes(&self, index: usize) -> Bytes {
        let (path, content) = self.entries[index];
        match content {
            EntryContent::Csv(variant) => build_csv(path, variant),
            EntryContent::HardLink(target) => {
                self.build_entry_bytes(self.entries[..index].iter().rposition(|(path, _)| *path == target).unwrap())
            }
            EntryContent::InnerArchive { csv_variant, is_corrupt } => {
                let tar = build_tar(INNER_MEMBER_PATHS.map(|path| (path, build_csv(path, csv_variant))));
                encode_gzip(&tar, is_corrupt).into()
            }
            EntryContent::Large(byte) => vec![byte; 5 * MIB + 4096 + usize::from(byte)].into(),
        }
    }

    pub fn encode(&self, source: Source) -> Vec<u8> {
        match source {
            Source::Zip | Source::SecondZip => self.encode_zip(source == Source::Zip),
            Source::Tar if self.is_corrupt => {
                let content = build_csv(CORRUPT_MEMBER_PATH, CORRUPT_MEMBER_VARIANT);
                let mut tar = self.build_tar_entries().add_file(CORRUPT_MEMBER_PATH, &content).finish();
                // Removes the end marker, the padding and the member's last byte.
                tar.truncate(tar.len() - 1024 - 512 + content.len() - 1);
                tar
            }
            Source::Tar => self.build_tar_entries().finish(),
            Source::TarGz => encode_gzip(&self.build_tar_entries().finish(), self.is_corrupt),
            Source::Gz => encode_gzip(&self.build_entry_bytes(0), self.is_corrupt),
        }
    }

    fn encode_zip(&self, is_deflated: bool) -> Vec<u8> {
        let mut builder = ZipBuilder::default();
        for (index, (path, _)) in self.entries.iter().enumerate() {
            let content = self.build_entry_bytes(index);
            builder = if is_deflated && content.len() < MIB {
                builder.add_deflated(path, content)
            } else {
                builder.add_stored(path, content)
            };
        }
        if self.is_corrupt {
            let content = build_csv(CORRUPT_MEMBER_PATH, CORRUPT_MEMBER_VARIANT);
            builder = builder.add_raw(CORRUPT_MEMBER_PATH, 0, &content, !crc32fast::hash(&content), content.len());
        }
        builder.finish()
    }

    fn build_tar_entries(&self) -> TarBuilder {
        self.entries.iter().enumerate().fold(TarBuilder::default(), |builder, (index, (path, content))| match content {
            EntryContent::HardLink(target) => builder.add_hard_link(path, target),
            _ => builder.add_file(path, self.build_entry_bytes(index)),
        })
    }
}
