//! Maps member paths to keys, by the default layout or by `--key-template`.
//!
//! Every key is under DEST and outside the state prefix.

use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use chrono::format::{Item, StrftimeItems};
use chrono::{DateTime, Utc};
use s3unpack_archive::format::get_archive_stem;
use s3unpack_core::{Error, ErrorKind, Result, TemplateToken, split_extension, tokenize_template};

use crate::error::EngineError;
use crate::state::STATE_DIRECTORY;

/// S3's limit on the length of a key, in bytes.
pub const MAX_KEY_LEN: usize = 1024;

/// A parsed `--key-template`.
pub(crate) struct KeyTemplate(Vec<KeyPart>);

enum KeyPart {
    Literal(String),
    SourceDirectory,
    ArchiveStem,
    Time(Vec<Item<'static>>),
    MemberPath,
    MemberDirectory,
    MemberName,
    MemberStem,
    MemberExtension,
}

impl KeyTemplate {
    pub fn parse(text: &str) -> Result<Arc<Self>> {
        let parse_and_validate = || {
            let tokens = tokenize_template(text).map_err(|error| Error::from_source(ErrorKind::Usage, error))?;
            let parts = tokens.into_iter().map(|token| match token {
                TemplateToken::Literal(text) => Ok(KeyPart::Literal(text.into())),
                TemplateToken::Field(name) => parse_field(name),
            });
            let template = Arc::new(Self(parts.collect::<Result<_>>()?));
            let namer = KeyNamer::new(None, "a", SystemTime::now(), 0, Some(&template));
            namer.build_key("a/a.a", false).map_err(Error::usage)?;
            Ok(template)
        };
        parse_and_validate().map_err(|error: Error| error.with_context("--key-template"))
    }

    pub fn uses_time(&self) -> bool {
        self.0.iter().any(|part| matches!(part, KeyPart::Time(_)))
    }

    /// Returns whether two timestamps within the same second produce different keys.
    pub fn uses_milliseconds(self: &Arc<Self>) -> bool {
        let describe = |time| KeyNamer::new(None, "a", time, 0, Some(self)).describe_layout();
        self.uses_time()
            && describe(SystemTime::UNIX_EPOCH) != describe(SystemTime::UNIX_EPOCH + Duration::from_millis(1))
    }
}

fn parse_field(name: &str) -> Result<KeyPart> {
    let time_format = match name {
        "folder" => return Ok(KeyPart::SourceDirectory),
        "archive" => return Ok(KeyPart::ArchiveStem),
        "path" => return Ok(KeyPart::MemberPath),
        "dir" => return Ok(KeyPart::MemberDirectory),
        "name" => return Ok(KeyPart::MemberName),
        "stem" => return Ok(KeyPart::MemberStem),
        "ext" => return Ok(KeyPart::MemberExtension),
        "date" => "%Y-%m-%d",
        "time" => "%H%M%S%3f",
        _ => name.strip_prefix("date:").ok_or_else(|| {
            Error::usage(format!("unknown field {{{name}}}"))
                .with_hint("use {folder} {archive} {path} {dir} {name} {stem} {ext} {date} {time} {date:FORMAT}")
        })?,
    };
    let items = StrftimeItems::new(time_format).parse_to_owned();
    items.map(KeyPart::Time).map_err(|error| {
        Error::usage(format!("invalid date format {time_format:?}: expected a strftime format")).with_source(error)
    })
}

/// Computes the keys of one source's members, relative to DEST.
#[derive(Clone)]
pub(crate) struct KeyNamer {
    /// The source's directory below the source prefix, or `None` if outputs go directly under DEST.
    source_directory: Option<String>,
    archive_stem: String,
    time: DateTime<Utc>,
    strip_count: usize,
    template: Option<Arc<KeyTemplate>>,
}

impl KeyNamer {
    pub fn new(
        source_directory: Option<&str>,
        file_name: &str,
        time: SystemTime,
        strip_count: usize,
        template: Option<&Arc<KeyTemplate>>,
    ) -> Self {
        Self {
            source_directory: source_directory.map(str::to_owned),
            archive_stem: get_archive_stem(file_name).into(),
            time: time.into(),
            strip_count,
            template: template.cloned(),
        }
    }

    /// Returns whether two member paths can map to one key.
    pub fn may_collide(&self) -> bool {
        self.strip_count > 0 || self.template.is_some()
    }

    /// Returns text that differs between any two layouts of this source's keys. It is hashed into the provenance, so
    /// it must not change between releases.
    pub fn describe_layout(&self) -> String {
        format!("{} {}", self.strip_count, self.render_key("{dir}/{stem}.{ext}", false))
    }

    /// Returns a prefix that contains every key of this source. It is empty or ends in `/`.
    pub fn get_common_prefix(&self, is_only_member: bool) -> String {
        let namer = Self { strip_count: 0, ..self.clone() };
        let [Ok(Some(first_key)), Ok(Some(second_key))] =
            ["a/a.a", "b"].map(|path| namer.build_key(path, is_only_member))
        else {
            return String::new();
        };
        let common_len = first_key.bytes().zip(second_key.bytes()).take_while(|(left, right)| left == right).count();
        let prefix_len =
            first_key.as_bytes()[..common_len].iter().rposition(|byte| *byte == b'/').map_or(0, |index| index + 1);
        first_key[..prefix_len].into()
    }

    /// Returns `None` if `--strip-components` removes all of `path`. `is_only_member` is true for a single stream.
    pub fn build_key(&self, path: &str, is_only_member: bool) -> Result<Option<String>> {
        let strip_count = if is_only_member { 0 } else { self.strip_count };
        let Some(path) = path.splitn(strip_count.saturating_add(1), '/').nth(strip_count) else { return Ok(None) };
        let rendered_key = self.render_key(path, is_only_member);
        let reject_key = |reason| Err(EngineError::InvalidKey { key: rendered_key.clone(), reason }.into());
        let mut key = String::with_capacity(rendered_key.len());
        for segment in rendered_key.split('/').filter(|segment| !matches!(*segment, "" | ".")) {
            if segment == ".." {
                return reject_key("a path segment is ..");
            }
            if segment.eq_ignore_ascii_case(STATE_DIRECTORY) {
                return reject_key("the segment _s3unpack is reserved for state objects");
            }
            key.extend([if key.is_empty() { "" } else { "/" }, segment]);
        }
        if key.is_empty() { reject_key("every path segment is empty") } else { Ok(Some(key)) }
    }

    fn render_key(&self, path: &str, is_only_member: bool) -> String {
        let Some(template) = &self.template else {
            return match &self.source_directory {
                None => path.into(),
                Some(directory) if is_only_member => format!("{directory}/{path}"),
                Some(directory) => format!("{directory}/{}/{path}", self.archive_stem),
            };
        };
        let (member_directory, member_name) = path.rsplit_once('/').unwrap_or(("", path));
        let (stem, extension) = split_extension(member_name);
        let mut key = String::new();
        for part in &template.0 {
            match part {
                KeyPart::Literal(text) => key += text,
                KeyPart::SourceDirectory => key += self.source_directory.as_deref().unwrap_or(""),
                KeyPart::ArchiveStem => key += &self.archive_stem,
                KeyPart::Time(items) => drop(write!(key, "{}", self.time.format_with_items(items.iter()))),
                KeyPart::MemberPath => key += path,
                KeyPart::MemberDirectory => key += member_directory,
                KeyPart::MemberName => key += member_name,
                KeyPart::MemberStem => key += stem,
                // For a name without an extension, `{stem}.{ext}` renders as `README`, not `README.`.
                KeyPart::MemberExtension if extension.is_empty() => {
                    key.truncate(key.strip_suffix('.').unwrap_or(&key).len())
                }
                KeyPart::MemberExtension => key += &extension[1..],
            }
        }
        key
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_namer(directory: Option<&str>, template: Option<&str>, strip_count: usize) -> KeyNamer {
        let template = template.map(|text| KeyTemplate::parse(text).unwrap());
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(1_767_323_045_006);
        KeyNamer::new(directory, "a.tar.gz", time, strip_count, template.as_ref())
    }

    #[test]
    fn keys_follow_the_layout_and_the_template() {
        let cases = [
            (None, None, 0, "x/y.csv", Some("x/y.csv")),
            (Some("2026"), None, 0, "x/y.csv", Some("2026/a/x/y.csv")),
            (Some(""), None, 1, "x/y.csv", Some("a/y.csv")),
            (None, None, 2, "x/y.csv", None),
            (Some("f"), Some("{ext}/{folder}/{archive}-{name}"), 0, "x/y.csv", Some("csv/f/a-y.csv")),
            (None, Some("{folder}/{dir}/{stem}_{date}T{time}.{ext}"), 0, "y.csv", Some("y_2026-01-02T030405006.csv")),
            (None, Some("{date:%Y/%m}/{stem}.{ext}"), 0, "x/.env", Some("2026/01/.env")),
        ];
        for (directory, template, strip_count, path, expected) in cases {
            let namer = create_namer(directory, template, strip_count);
            assert_eq!(namer.build_key(path, false).unwrap().as_deref(), expected);
            assert!(expected.is_none_or(|key| key.starts_with(&namer.get_common_prefix(false))));
        }
    }

    #[test]
    fn common_prefix_ends_before_the_first_member_field() {
        assert_eq!(create_namer(Some("2026"), None, 0).get_common_prefix(false), "2026/a/");
        assert_eq!(create_namer(None, Some("{date}/x-{name}"), 0).get_common_prefix(false), "2026-01-02/");
        assert_eq!(create_namer(None, Some("{dir}/x/{name}"), 0).get_common_prefix(false), "");
    }

    #[test]
    fn key_outside_dest_or_in_the_state_prefix_is_rejected() {
        let cases =
            [(Some("../up"), None, 0, "a"), (None, None, 1, "x/_S3unpack/a"), (None, Some("{stem}/a"), 0, "...x")];
        for (directory, template, strip_count, path) in cases {
            let error = create_namer(directory, template, strip_count).build_key(path, false).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BadName, "{path}");
        }
    }

    #[test]
    fn invalid_template_is_a_usage_error() {
        for text in ["{nmae}", "{path", "{date:%Q}", "../{path}"] {
            assert_eq!(KeyTemplate::parse(text).err().map(|error| error.kind()), Some(ErrorKind::Usage), "{text}");
        }
    }

    #[test]
    fn only_a_template_with_fractional_seconds_uses_milliseconds() {
        assert!(KeyTemplate::parse("{time}/{name}").unwrap().uses_milliseconds());
        assert!(!KeyTemplate::parse("{date:%H%M%S}/{name}").unwrap().uses_milliseconds());
    }
}
