//! Decodes the bytes of a member's name, and converts the result to a relative path.
//!
//! Decoding never drops a byte, and a cleaned path never resolves outside the directory that it is joined to.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::str::FromStr;

use encoding_rs::Encoding;
use oem_cp::code_table::DECODING_TABLE_CP_MAP;
use s3unpack_core::{Error, Result};

use crate::error::{ArchiveError, truncate_name};

/// A legacy name encoding: a label of the WHATWG Encoding Standard, or a DOS code page such as `cp850`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NameEncoding(Charset);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Charset {
    Whatwg(&'static Encoding),
    DosCodePage(u16),
}

impl NameEncoding {
    /// The encoding that the zip specification prescribes for names that are not marked as UTF-8.
    pub(super) const CP437: Self = Self(Charset::DosCodePage(437));

    fn decode_bytes(self, raw_name: &[u8]) -> Option<String> {
        match self.0 {
            Charset::Whatwg(encoding) => {
                encoding.decode_without_bom_handling_and_without_replacement(raw_name).map(Cow::into_owned)
            }
            Charset::DosCodePage(code_page) => DECODING_TABLE_CP_MAP.get(&code_page)?.decode_string_checked(raw_name),
        }
    }

    /// Returns whether `text`, which is valid UTF-8, is more likely to be bytes in this encoding.
    ///
    /// Byte pairs in the East Asian encodings are often valid UTF-8 too: 目录 in GBK decodes as Ŀ¼. Actual UTF-8 in those
    /// languages has three bytes per character.
    fn is_preferred_over_utf8(self, text: &str) -> bool {
        matches!(self.0, Charset::Whatwg(encoding) if !encoding.is_single_byte())
            && !text.is_ascii()
            && text.chars().all(|character| character.len_utf8() < 3)
    }
}

impl FromStr for NameEncoding {
    type Err = Error;

    fn from_str(label: &str) -> Result<Self> {
        let normalized_label = label.trim().to_ascii_lowercase();
        let code_page =
            normalized_label.trim_start_matches("cp").trim_start_matches("ibm").trim_start_matches('-').parse().ok();
        let whatwg_label = match code_page {
            Some(932) => "shift_jis",
            Some(936) => "gbk",
            Some(949) => "euc-kr",
            Some(950) => "big5",
            _ => &normalized_label,
        };
        [whatwg_label, &whatwg_label.replace('_', "-")]
            .iter()
            .find_map(|label| Encoding::for_label(label.as_bytes()))
            .filter(|encoding| encoding.is_ascii_compatible())
            .map(Charset::Whatwg)
            .or(code_page.filter(|code_page| DECODING_TABLE_CP_MAP.contains_key(code_page)).map(Charset::DosCodePage))
            .map(Self)
            .ok_or_else(|| ArchiveError::UnknownNameEncoding { label: label.into() }.into())
    }
}

impl fmt::Display for NameEncoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Charset::Whatwg(encoding) => f.write_str(encoding.name()),
            Charset::DosCodePage(code_page) => write!(f, "cp{code_page}"),
        }
    }
}

/// Decodes `raw_name` as UTF-8, or else with `encoding`. If `raw_name` is valid in neither encoding, its invalid bytes
/// are percent-encoded.
pub(super) fn decode_name(raw_name: &[u8], encoding: Option<NameEncoding>) -> Cow<'_, str> {
    let decode_legacy = || Some(Cow::Owned(encoding?.decode_bytes(raw_name)?));
    match str::from_utf8(raw_name) {
        Ok(text) if encoding.is_some_and(|encoding| encoding.is_preferred_over_utf8(text)) => {
            decode_legacy().unwrap_or(text.into())
        }
        Ok(text) => text.into(),
        Err(_) => decode_legacy().unwrap_or_else(|| percent_encode_invalid_bytes(raw_name).into()),
    }
}

fn percent_encode_invalid_bytes(raw_name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in raw_name.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            write!(text, "%{byte:02X}").expect("writing to a String cannot fail");
        }
    }
    text
}

/// Splits `name` at slashes, and omits a leading drive letter and all empty and `.` segments.
fn split_segments(name: &str) -> impl Iterator<Item = &str> {
    let is_drive_letter = |segment: &&str| matches!(segment.as_bytes(), [letter, b':'] if letter.is_ascii_alphabetic());
    let mut segments = name.split('/').filter(|segment| !matches!(*segment, "" | ".")).peekable();
    if name.contains('/') {
        segments.next_if(is_drive_letter);
    }
    segments
}

pub(super) fn is_resource_fork(name: &str) -> bool {
    let mut segments = split_segments(name);
    segments.next() == Some("__MACOSX") && segments.next().is_some()
}

/// Removes a leading `/`, a drive letter, and `.` and empty segments from `name`. The result may be empty.
///
/// A name with a `..` segment is an [`ErrorKind::BadName`](s3unpack_core::ErrorKind::BadName) error.
pub fn clean_path(name: &str) -> Result<String> {
    let mut path = String::with_capacity(name.len());
    for segment in split_segments(name) {
        if segment == ".." {
            return Err(ArchiveError::ParentSegmentInName { name: truncate_name(name).into() }.into());
        }
        if !path.is_empty() {
            path.push('/');
        }
        path.push_str(segment);
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use s3unpack_core::ErrorKind;

    use super::*;

    #[test]
    fn clean_path_returns_a_relative_path_and_rejects_parent_segments() {
        let cases = [
            ("/srv//./a.csv", "srv/a.csv"),
            ("C:/d/b.csv", "d/b.csv"),
            ("a:b/c:/d", "a:b/c:/d"),
            ("x:", "x:"),
            ("./", ""),
            ("..d/a..b/ c ", "..d/a..b/ c "),
        ];
        for (name, expected) in cases {
            assert_eq!(clean_path(name).unwrap(), expected);
        }
        for name in ["..", "../a", "a/../b", "C:/../a"] {
            assert_eq!(clean_path(name).unwrap_err().kind(), ErrorKind::BadName);
        }
    }

    #[test]
    fn decode_name_selects_the_encoding_and_escapes_invalid_bytes() {
        let cases: [(&[u8], Option<&str>, &str); 8] = [
            (b"caf\xe9 \xc3\xa9", None, "caf%E9 é"),
            (b"caf\xe9", Some("latin1"), "café"),
            (b"\x9b", Some("CP850"), "ø"),
            (b"\x95\x5c", Some("cp932"), "表"),
            (b"\xc4\xbf\xc2\xbc", Some("gbk"), "目录"),
            ("说明".as_bytes(), Some("gbk"), "说明"),
            ("отчёт".as_bytes(), Some("cp866"), "отчёт"),
            (b"a\xff", Some("euc_kr"), "a%FF"),
        ];
        for (raw_name, label, expected) in cases {
            assert_eq!(decode_name(raw_name, label.map(|label| label.parse().unwrap())), expected);
        }
        for label in ["klingon", "utf-16", "cp1"] {
            assert_eq!(label.parse::<NameEncoding>().unwrap_err().kind(), ErrorKind::Usage);
        }
    }

    #[test]
    fn only_the_top_level_macosx_directory_contains_resource_forks() {
        assert!(is_resource_fork("./__MACOSX/d/._a.csv"));
        assert!(!is_resource_fork("d/__MACOSX/c.csv") && !is_resource_fork("__MACOSX"));
    }
}
