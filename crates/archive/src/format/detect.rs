//! Detects a file's format, and derives output names from its suffix.
//!
//! [`FORMATS`] is the only list of magic numbers and archive suffixes. The magic number determines the format. The
//! suffix is used only if the first bytes are ambiguous, and a suffix that contradicts the content is an error.

use memchr::memmem;
use s3unpack_core::Result;

use super::tar::header::{starts_with_tar_header, starts_with_zero_block};
use super::zip::spec::{END_RECORD_SIGNATURE, parse_first_local_header, starts_with_local_header};
use crate::codec::{Codec, LZMA_FILE_PREFIX};
use crate::error::ArchiveError;
use crate::io::read_le;

/// The length of the `head` that [`detect_format`] and [`describe_content`] need. A shorter `head` is the entire file.
pub const DETECTION_LEN: usize = 4096;

/// The format of a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A zip, possibly after a self-extractor stub.
    Zip,
    /// An uncompressed tar.
    Tar,
    /// A 7z.
    SevenZ,
    /// A compressed stream, which [may contain a tar](contains_tar).
    Stream(Codec),
}

/// One row of [`FORMATS`].
struct FormatSpec {
    /// `None` if the format is recognized but not supported.
    format: Option<Format>,
    /// The noun phrase for error messages.
    description: &'static str,
    matches_magic: fn(&[u8]) -> bool,
    /// The file name suffixes. The first suffix of a compressed stream is also its label in reports.
    suffixes: &'static [&'static str],
    /// The suffixes that indicate a tar in this format, such as `tgz`.
    tar_suffixes: &'static [&'static str],
}

/// The first row whose magic number matches applies. Tar is first, because it starts with a member name, which can
/// equal any other magic number.
const FORMATS: &[FormatSpec] = &[
    FormatSpec {
        format: Some(Format::Tar),
        description: "a tar",
        matches_magic: starts_with_tar_header,
        suffixes: &[],
        tar_suffixes: &["tar"],
    },
    FormatSpec {
        format: Some(Format::Zip),
        description: "a zip",
        matches_magic: |head| starts_with_local_header(head) || head.starts_with(END_RECORD_SIGNATURE),
        suffixes: &["zip", "zipx"],
        tar_suffixes: &[],
    },
    FormatSpec {
        format: Some(Format::SevenZ),
        description: "a 7z archive",
        matches_magic: |head| head.starts_with(b"7z\xbc\xaf\x27\x1c"),
        suffixes: &["7z"],
        tar_suffixes: &[],
    },
    FormatSpec {
        format: Some(Format::Stream(Codec::Gzip)),
        description: "a gzip stream",
        matches_magic: |head| head.starts_with(b"\x1f\x8b\x08"),
        suffixes: &["gz", "gzip", "bgz"],
        tar_suffixes: &["tgz"],
    },
    FormatSpec {
        format: Some(Format::Stream(Codec::Bzip2)),
        description: "a bzip2 stream",
        // Text can start with `BZh9`, so the magic number of the first block or of the stream's end must follow.
        matches_magic: |head| {
            matches!(
                head,
                [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, 0x59, ..] | [b'B', b'Z', b'h', b'1'..=b'9', 0x17, 0x72, ..]
            )
        },
        suffixes: &["bz2", "bzip2"],
        tar_suffixes: &["tbz", "tbz2", "tb2"],
    },
    FormatSpec {
        format: Some(Format::Stream(Codec::Xz)),
        description: "an xz stream",
        matches_magic: |head| head.starts_with(b"\xfd7zXZ\0"),
        suffixes: &["xz"],
        tar_suffixes: &["txz"],
    },
    FormatSpec {
        format: Some(Format::Stream(Codec::Zstd)),
        description: "a zstd stream",
        matches_magic: |head| strip_skippable_frames(head).starts_with(b"\x28\xb5\x2f\xfd"),
        suffixes: &["zst", "zstd"],
        tar_suffixes: &["tzst"],
    },
    FormatSpec {
        format: Some(Format::Stream(Codec::Lz4)),
        description: "an LZ4 stream",
        matches_magic: |head| {
            matches!(strip_skippable_frames(head), [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..])
        },
        suffixes: &["lz4"],
        tar_suffixes: &["tlz4"],
    },
    FormatSpec {
        format: Some(Format::Stream(Codec::Lzma)),
        description: "an LZMA stream",
        // The format has no magic number, so `detect_format` requires its suffix.
        matches_magic: |_| false,
        suffixes: &["lzma"],
        tar_suffixes: &[],
    },
    FormatSpec {
        format: None,
        description: "a rar archive",
        matches_magic: |head| head.starts_with(b"Rar!\x1a\x07"),
        suffixes: &["rar"],
        tar_suffixes: &[],
    },
    FormatSpec {
        format: None,
        description: "a Unix compress (.Z) stream",
        matches_magic: |head| matches!(head, [0x1f, 0x9d, 0x89..=0x90, ..]),
        suffixes: &[],
        tar_suffixes: &[],
    },
    FormatSpec {
        format: None,
        description: "an lzip stream",
        matches_magic: |head| head.starts_with(b"LZIP\x01"),
        suffixes: &[],
        tar_suffixes: &[],
    },
];

/// Zip-based documents and packages, which are usable only as one file.
const DOCUMENT_SUFFIXES: &[&str] = &[
    "3mf", "aab", "aar", "apk", "appx", "conda", "docm", "docx", "dotm", "dotx", "ear", "egg", "epub", "ipa", "jar",
    "key", "kmz", "msix", "numbers", "nupkg", "odb", "odf", "odg", "odp", "ods", "odt", "otp", "ots", "ott", "oxps",
    "pages", "pbit", "pbix", "potm", "potx", "ppsm", "ppsx", "pptm", "pptx", "pyz", "qgz", "tdsx", "twbx", "usdz",
    "vsdx", "vsix", "war", "whl", "xlam", "xlsb", "xlsm", "xlsx", "xltm", "xltx", "xpi", "xps",
];

/// Zip-based model and tensor files: PyTorch, TorchServe, Keras, NumPy and skops.
const MODEL_SUFFIXES: &[&str] = &["ckpt", "keras", "mar", "npz", "pt", "pt2", "pth", "ptl", "skops", "torchscript"];

/// The magic numbers of PE, ELF and Mach-O executables and of scripts. A self-extracting zip starts with one of them.
const EXECUTABLE_MAGICS: &[&[u8]] = &[b"MZ", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"#!"];

/// Returns the format of the file that starts with `head`, or `None` if it is not an archive.
///
/// A zip-based document or model, or an executable, is a zip only if `is_named_source`: the user named it as SOURCE.
/// Fails if the format is not supported, or if the suffix indicates an archive and the content is not an archive.
pub fn detect_format(file_name: &str, head: &[u8], is_named_source: bool) -> Result<Option<Format>> {
    if is_split_volume(file_name, head) {
        let suffix = file_name.rsplit('.').next().unwrap_or_default();
        return Err(ArchiveError::SplitArchive { reason: format!("its suffix is .{suffix}") }.into());
    }
    if let Some(spec) = find_spec_by_magic(file_name, head) {
        return match spec.format {
            Some(Format::Zip) if !is_named_source && is_zip_based_file(file_name, head) => Ok(None),
            Some(format) => Ok(Some(format)),
            None => Err(ArchiveError::UnsupportedFormat { format: spec.description }.into()),
        };
    }
    // A zip that follows a stub can be detected only by its end record, at the end of the file.
    let may_end_with_zip = head.len() >= DETECTION_LEN || memmem::find(head, END_RECORD_SIGNATURE).is_some();
    if may_end_with_zip && (has_format_suffix(file_name, Format::Zip) || (is_named_source && is_executable(head))) {
        Ok(Some(Format::Zip))
    } else if has_format_suffix(file_name, Format::Tar) && starts_with_zero_block(head) {
        Ok(Some(Format::Tar))
    } else if has_format_suffix(file_name, Format::Stream(Codec::Lzma)) && head.starts_with(LZMA_FILE_PREFIX) {
        Ok(Some(Format::Stream(Codec::Lzma)))
    } else if has_archive_suffix(file_name) {
        Err(ArchiveError::SuffixMismatch { actual: describe_content(head) }.into())
    } else {
        Ok(None)
    }
}

/// Returns whether a compressed stream contains a tar. `decoded_head` is its first 1,024 decoded bytes, or all of them.
///
/// Fails if `file_name` indicates a tar and the content is not a tar.
pub fn contains_tar(file_name: &str, decoded_head: &[u8]) -> Result<bool> {
    if starts_with_tar_header(decoded_head) {
        Ok(true)
    } else if !has_tar_suffix(file_name) {
        Ok(false)
    } else if starts_with_zero_block(decoded_head) {
        Ok(true)
    } else {
        Err(ArchiveError::TarSuffixMismatch { actual: describe_content(decoded_head) }.into())
    }
}

/// Returns a phrase for the apparent type of the file that starts with `head`, for error messages.
pub fn describe_content(head: &[u8]) -> &'static str {
    if let Some(spec) = find_spec_by_magic("", head) {
        return spec.description;
    }
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start().to_ascii_lowercase();
    let contains_tag = |tag: &[u8]| memmem::find(&text, tag).is_some();
    match &text[..] {
        _ if head.is_empty() => "empty",
        [b'<', ..] if contains_tag(b"<html") || contains_tag(b"<!doctype html") || contains_tag(b"<body") => {
            "an HTML page"
        }
        [b'<', ..] if is_text(head) => "an XML document",
        [b'{' | b'[', ..] if is_text(head) => "JSON text",
        _ if text.starts_with(b"version https://git-lfs") => "a Git LFS pointer",
        _ if text.starts_with(b"-----begin pgp") => "a PGP message",
        _ if head.starts_with(b"%PDF-") => "a PDF document",
        _ if head.starts_with(b"PAR1") => "a Parquet file",
        _ if is_text(head) => "text",
        _ if is_executable(head) => "an executable",
        _ if head.iter().all(|&byte| byte == 0) => "a run of zero bytes",
        _ => "binary data of an unknown format",
    }
}

/// Returns whether the last suffix of `file_name` is that of an archive or a compressed stream, in any letter case.
pub fn has_archive_suffix(file_name: &str) -> bool {
    strip_archive_suffix(file_name).is_some()
}

/// Returns whether the last suffix of `file_name` is that of a compressed stream: `.gz`, but not `.tgz` or `.zip`.
fn has_compression_suffix(file_name: &str) -> bool {
    strip_compression_suffix(file_name).is_some()
}

/// Returns whether `file_name` indicates an archive with members: `.zip` or `.tar.gz`, but not `.csv.gz`.
pub fn has_container_suffix(file_name: &str) -> bool {
    if has_compression_suffix(file_name) { has_tar_suffix(file_name) } else { has_archive_suffix(file_name) }
}

/// Returns the name of the directory for an archive's members: `a` for `a.tar.gz` or `a.tgz`, and `c.v2` for
/// `c.v2.ZIP`.
pub fn get_archive_stem(file_name: &str) -> &str {
    let tar_stem = strip_compression_suffix(file_name).and_then(|stem| strip_suffix(stem, &["tar"]));
    tar_stem.or_else(|| strip_archive_suffix(file_name)).filter(|stem| is_valid_stem(stem)).unwrap_or(file_name)
}

/// Returns the name of a compressed stream's output: `B.CSV` for `B.CSV.GZ`. A name with no archive suffix is
/// unchanged.
pub fn get_stream_name(file_name: &str) -> String {
    strip_archive_suffix(file_name).filter(|stem| is_valid_stem(stem)).unwrap_or(file_name).to_owned()
}

/// Returns the canonical suffix of `codec`, such as `gz`.
pub(crate) fn get_codec_suffix(codec: Codec) -> &'static str {
    get_spec(Format::Stream(codec)).suffixes[0]
}

fn get_spec(format: Format) -> &'static FormatSpec {
    FORMATS.iter().find(|spec| spec.format == Some(format)).expect("every format has a row in FORMATS")
}

fn find_spec_by_magic(file_name: &str, head: &[u8]) -> Option<&'static FormatSpec> {
    FORMATS.iter().find(|spec| (spec.matches_magic)(head)).or_else(|| {
        // Zstandard and LZ4 have the same skippable frames. If `head` has no other frame, the suffix of `file_name`
        // determines the codec.
        let starts_with_skippable_frame = strip_skippable_frames(head).len() < head.len();
        let codec = if has_format_suffix(file_name, Format::Stream(Codec::Lz4)) { Codec::Lz4 } else { Codec::Zstd };
        starts_with_skippable_frame.then(|| get_spec(Format::Stream(codec)))
    })
}

fn strip_skippable_frames(mut head: &[u8]) -> &[u8] {
    while let [0x50..=0x5f, 0x2a, 0x4d, 0x18, _, _, _, _, payload @ ..] = head {
        head = payload.get(read_le::<4>(head, 4) as usize..).unwrap_or_default();
    }
    head
}

/// Returns whether the zip that starts with `head` is a document or a model. A file named `*.zip` is neither.
fn is_zip_based_file(file_name: &str, head: &[u8]) -> bool {
    let has_known_suffix =
        [DOCUMENT_SUFFIXES, MODEL_SUFFIXES].iter().any(|list| strip_suffix(file_name, *list).is_some());
    has_known_suffix || (!has_format_suffix(file_name, Format::Zip) && is_pytorch_file(head))
}

/// Recognizes PyTorch files with names such as `pytorch_model.bin` or `model.pth.tar`.
///
/// PyTorch writes all entries below one directory, and aligns their data with an extra field whose ID is `FB`. The
/// first entry from `torch.save` is `data.pkl`.
fn is_pytorch_file(head: &[u8]) -> bool {
    let Some(header) = parse_first_local_header(head) else { return false };
    let Some(slash_index) = memchr::memchr(b'/', header.name) else { return false };
    &header.name[slash_index + 1..] == b"data.pkl" || header.extra_fields.starts_with(b"FB")
}

/// Recognizes `a.z01` from Info-ZIP and WinZip, and `a.7z.001` from 7-Zip.
fn is_split_volume(file_name: &str, head: &[u8]) -> bool {
    let Some((stem, suffix)) = file_name.rsplit_once('.') else { return false };
    match suffix.as_bytes() {
        [b'z' | b'Z', b'0'..=b'9', b'0'..=b'9'] => !is_text(head),
        [b'0', b'0'..=b'9', b'0'..=b'9'] => has_archive_suffix(stem),
        _ => false,
    }
}

fn is_executable(head: &[u8]) -> bool {
    EXECUTABLE_MAGICS.iter().any(|magic| head.starts_with(magic))
}

fn is_text(head: &[u8]) -> bool {
    let has_utf16_bom = matches!(head, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    has_utf16_bom || head.iter().all(|byte| *byte >= b' ' || byte.is_ascii_whitespace())
}

/// Returns `file_name` without its last suffix, if that is one of `suffixes` in any letter case.
fn strip_suffix<'a>(file_name: &'a str, suffixes: impl IntoIterator<Item = &'a &'a str>) -> Option<&'a str> {
    let (stem, actual_suffix) = file_name.rsplit_once('.')?;
    suffixes.into_iter().any(|suffix| suffix.eq_ignore_ascii_case(actual_suffix)).then_some(stem)
}

fn strip_archive_suffix(file_name: &str) -> Option<&str> {
    strip_suffix(file_name, FORMATS.iter().flat_map(|spec| spec.suffixes.iter().chain(spec.tar_suffixes)))
}

fn strip_compression_suffix(file_name: &str) -> Option<&str> {
    let stream_specs = FORMATS.iter().filter(|spec| matches!(spec.format, Some(Format::Stream(_))));
    strip_suffix(file_name, stream_specs.flat_map(|spec| spec.suffixes))
}

fn has_format_suffix(file_name: &str, format: Format) -> bool {
    let spec = get_spec(format);
    strip_suffix(file_name, spec.suffixes.iter().chain(spec.tar_suffixes)).is_some()
}

fn has_tar_suffix(file_name: &str) -> bool {
    let uncompressed_name = strip_compression_suffix(file_name).unwrap_or(file_name);
    strip_suffix(uncompressed_name, FORMATS.iter().flat_map(|spec| spec.tar_suffixes)).is_some()
}

/// Returns whether `stem` ends with a valid key segment. The stems of `.zip` and `...gz` do not, so those names keep
/// their suffixes.
fn is_valid_stem(stem: &str) -> bool {
    !matches!(stem.rsplit('/').next(), Some("" | "." | ".."))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ZIP_HEAD: &[u8] = b"PK\x03\x04\x14\0";

    fn build_local_header(name: &str, extra_fields: &[u8]) -> Vec<u8> {
        let lengths = [name.len() as u16, extra_fields.len() as u16].map(u16::to_le_bytes).concat();
        [ZIP_HEAD, &[0; 20], &lengths, name.as_bytes(), extra_fields].concat()
    }

    #[test]
    fn magic_number_takes_precedence_and_suffix_resolves_ambiguity() {
        let executable = [b"MZ".as_slice(), &[1; DETECTION_LEN]].concat();
        let long_skippable_frame = b"\x50\x2a\x4d\x18\0\0\x01\0";
        let cases: [(&str, &[u8], bool, Option<Format>); 14] = [
            ("a.tar.gz", ZIP_HEAD, false, Some(Format::Zip)),
            ("export", b"\x1f\x8b\x08", false, Some(Format::Stream(Codec::Gzip))),
            ("b.gz", b"BZh91AY&SY", false, Some(Format::Stream(Codec::Bzip2))),
            ("codes.csv", b"BZh9,12\n", false, None),
            ("book.XLSX", ZIP_HEAD, false, None),
            ("book.xlsx", ZIP_HEAD, true, Some(Format::Zip)),
            ("setup.exe", &executable, false, None),
            ("setup.exe", &executable, true, Some(Format::Zip)),
            ("setup.zip", &executable, false, Some(Format::Zip)),
            ("empty.tar", &[0; 1024], false, Some(Format::Tar)),
            ("zeros.bin", &[0; 1024], true, None),
            ("a.zst", b"\x50\x2a\x4d\x18\x01\0\0\0x\x04\x22\x4d\x18", false, Some(Format::Stream(Codec::Lz4))),
            ("a.lz4", long_skippable_frame, false, Some(Format::Stream(Codec::Lz4))),
            ("export", long_skippable_frame, false, Some(Format::Stream(Codec::Zstd))),
        ];
        for (file_name, head, is_named_source, expected) in cases {
            assert_eq!(detect_format(file_name, head, is_named_source).unwrap(), expected, "{file_name}");
        }
    }

    #[test]
    fn model_file_is_an_archive_only_if_named_as_source() {
        let checkpoint = build_local_header("model/data.pkl", b"");
        let script_module = build_local_header("model/data/0", b"FB\x02\0ZZ");
        let cases: [(&str, &[u8]); 8] = [
            ("a.pt", ZIP_HEAD),
            ("a.pth", ZIP_HEAD),
            ("a.CKPT", ZIP_HEAD),
            ("a.keras", ZIP_HEAD),
            ("a.mar", ZIP_HEAD),
            ("pytorch_model.bin", &checkpoint),
            ("model.pth.tar", &checkpoint),
            ("traced", &script_module),
        ];
        for (file_name, head) in cases {
            assert_eq!(detect_format(file_name, head, false).unwrap(), None, "{file_name}");
            assert_eq!(detect_format(file_name, head, true).unwrap(), Some(Format::Zip), "{file_name}");
        }
    }

    #[test]
    fn zip_suffix_or_other_first_entry_is_not_a_model_file() {
        let cases =
            [("a.ZIP", "model/data.pkl"), ("a.bin", "data.pkl"), ("a.bin", "a/b/data.pkl"), ("a.bin", "d/a.csv")];
        for (file_name, entry_name) in cases {
            let format = detect_format(file_name, &build_local_header(entry_name, b""), false).unwrap();
            assert_eq!(format, Some(Format::Zip), "{file_name} with {entry_name}");
        }
    }

    #[test]
    fn detection_error_describes_the_actual_content() {
        let cases: [(&str, &[u8]); 7] = [
            ("export.zip", b"\n<!DOCTYPE html><html>"),
            ("b.csv.gz", b"id,amount\r\n"),
            ("b.csv.gz", b""),
            ("a.tgz", b"<?xml version=\"1.0\"?><Error>"),
            ("a.zip", b"Rar!\x1a\x07\x01\0"),
            ("a.z01", b"PK\x07\x08PK\x03\x04"),
            ("a.7z.002", b"\x01\x02"),
        ];
        let errors = cases.map(|(file_name, head)| detect_format(file_name, head, false).unwrap_err());
        let errors = errors.into_iter().chain(contains_tar("a.tar.gz", b"id,amount\n").err());
        let lines: Vec<_> = errors.map(|error| format!("{:?}: {error}", error.kind())).collect();
        insta::assert_snapshot!(lines.join("\n"), @r"
        Corrupt: the file's suffix indicates an archive, but its content is an HTML page
        Corrupt: the file's suffix indicates an archive, but its content is text
        Corrupt: the file's suffix indicates an archive, but its content is empty
        Corrupt: the file's suffix indicates an archive, but its content is an XML document
        Unsupported: the file is a rar archive, which is not supported
        Unsupported: the file is one volume of a split archive: its suffix is .z01
        Unsupported: the file is one volume of a split archive: its suffix is .002
        Corrupt: the file's suffix indicates a compressed tar, but its decompressed content is text
        ");
    }

    #[test]
    fn zero_blocks_are_an_empty_tar_only_with_a_tar_suffix() {
        assert!(contains_tar("a.TGZ", &[0; 1024]).unwrap());
        assert!(!contains_tar("zeros.gz", &[0; 1024]).unwrap());
    }

    #[test]
    fn suffixes_are_stripped_in_any_letter_case() {
        let stems = [("a.tar.gz", "a"), ("a.tgz", "a"), ("c.v2.ZIP", "c.v2"), ("a", "a"), ("...zip", "...zip")];
        for (file_name, expected) in stems {
            assert_eq!(get_archive_stem(file_name), expected);
        }
        for (file_name, expected) in [("B.CSV.GZ", "B.CSV"), ("b.gz.gz", "b.gz"), ("b.csv", "b.csv"), (".gz", ".gz")] {
            assert_eq!(get_stream_name(file_name), expected);
        }
    }

    #[test]
    fn suffix_predicates_distinguish_streams_from_containers() {
        let cases = [
            ("a.csv", false, false, false),
            ("a.csv.BGZ", true, true, false),
            ("a.tar.zst", true, true, true),
            ("a.tgz", true, false, true),
            ("a.rar", true, false, true),
        ];
        for (file_name, is_archive, is_compressed, is_container) in cases {
            assert_eq!(has_archive_suffix(file_name), is_archive, "{file_name}");
            assert_eq!(has_compression_suffix(file_name), is_compressed, "{file_name}");
            assert_eq!(has_container_suffix(file_name), is_container, "{file_name}");
        }
    }
}
