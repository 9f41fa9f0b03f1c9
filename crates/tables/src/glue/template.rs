//! Maps a member to its table and key: `DEST/database/table/key=value/.../name.parquet`.
//!
//! Each table has its own prefix, because Athena reads every file below a table's location.

use percent_encoding::percent_decode_str;
use s3unpack_core::{Result, TemplateToken, split_extension, tokenize_template};

use crate::error::TableError;
use crate::schema::hive::to_identifier;

/// A parsed `--table`.
#[derive(Clone, Debug)]
pub(crate) struct TableTemplate {
    database: Vec<NamePart>,
    table: Vec<NamePart>,
}

#[derive(Clone, Debug)]
enum NamePart {
    Literal(String),
    /// A segment of the source key: 1 is the first and -1 is the last.
    SourceSegment(isize),
    /// The member's file name without its suffix.
    MemberStem,
    /// The member's innermost directory that is not a `key=value` partition.
    MemberDirectory,
}

/// The table, partition and file name of one member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TableDestination {
    pub database: String,
    pub table: String,
    /// The partition keys and their decoded values, outermost first.
    pub partition: Vec<(String, String)>,
    /// The file name, with the member's original suffix.
    pub file_name: String,
}

impl TableDestination {
    pub fn partition_keys(&self) -> impl Iterator<Item = &str> {
        self.partition.iter().map(|(key, _)| key.as_str())
    }

    /// Returns the table's prefix, relative to DEST.
    pub fn to_table_prefix(&self) -> String {
        format!("{}/{}/", self.database, self.table)
    }

    /// Returns the partition's prefix, relative to the table's. It is empty or ends with `/`.
    pub fn to_partition_prefix(&self) -> String {
        self.partition.iter().map(|(key, value)| format!("{key}={}/", escape_partition_value(value))).collect()
    }

    /// Returns the file's key, relative to DEST, with the member's original suffix.
    pub fn to_key(&self) -> String {
        format!("{}{}{}", self.to_table_prefix(), self.to_partition_prefix(), self.file_name)
    }
}

impl TableTemplate {
    /// Parses `DATABASE.TABLE`, where either name may contain `{1}`, `{-2}`, `{stem}` or `{dir}`.
    pub fn parse(template: &str) -> Result<Self> {
        let create_error = |source| TableError::InvalidTableTemplate { template: template.into(), source };
        let parse_name = |name| {
            let tokens = tokenize_template(name).map_err(|source| create_error(Some(source)))?;
            let parts: Option<Vec<_>> = tokens.into_iter().map(NamePart::from_token).collect();
            parts.filter(|parts| !parts.is_empty()).ok_or_else(|| create_error(None))
        };
        let (database, table) = template.split_once('.').ok_or_else(|| create_error(None))?;
        Ok(Self { database: parse_name(database)?, table: parse_name(table)? })
    }

    /// Returns the placement of the member at `member_path` in the object at `source_key`.
    ///
    /// `root_key` is the key that the member would have without `--table`. Its `key=value` segments become the
    /// partition, and its other segments become the file name.
    pub fn resolve_placement(&self, source_key: &str, member_path: &str, root_key: &str) -> Result<TableDestination> {
        let render_name = |parts: &[NamePart]| {
            parts.iter().map(|part| part.render(source_key, member_path)).collect::<Result<String, _>>()
        };
        let database = render_name(&self.database)?;
        let table = render_name(&self.table)?;
        let (directories, base_name) = root_key.rsplit_once('/').unwrap_or(("", root_key));
        let mut partition: Vec<(String, String)> = Vec::new();
        let mut name_segments = Vec::new();
        for segment in directories.split('/').filter(|segment| !segment.is_empty()) {
            let Some((key, value)) = parse_partition_segment(segment) else {
                name_segments.push(segment);
                continue;
            };
            match partition.iter().find(|(earlier_key, _)| *earlier_key == key) {
                Some((_, earlier_value)) if *earlier_value == value => {}
                Some((_, earlier_value)) => {
                    let error = TableError::ConflictingPartitionValues {
                        path: root_key.into(),
                        key,
                        first_value: earlier_value.clone(),
                        second_value: value,
                    };
                    return Err(error.into());
                }
                None => partition.push((key, value)),
            }
        }
        name_segments.push(base_name);
        // Some query engines do not read subdirectories, and all of them skip a name that starts with `_` or `.`.
        let file_name = name_segments.join("__");
        let file_name = if file_name.starts_with(['_', '.']) { format!("file{file_name}") } else { file_name };
        Ok(TableDestination { database, table, partition, file_name })
    }
}

impl NamePart {
    fn from_token(token: TemplateToken<'_>) -> Option<Self> {
        match token {
            TemplateToken::Literal(text) => {
                let is_valid =
                    text.chars().all(|character| character.is_alphanumeric() || matches!(character, '_' | '-'));
                is_valid.then(|| Self::Literal(text.into()))
            }
            TemplateToken::Field("stem" | "name" | "member") => Some(Self::MemberStem),
            TemplateToken::Field("dir") => Some(Self::MemberDirectory),
            TemplateToken::Field(number) => number.parse().ok().filter(|number| *number != 0).map(Self::SourceSegment),
        }
    }

    fn render(&self, source_key: &str, member_path: &str) -> Result<String, TableError> {
        let mut segments = source_key.split('/').filter(|segment| !segment.is_empty());
        let (field, value) = match *self {
            // Hyphens in literal text are kept, because they may be in the name of an existing database.
            Self::Literal(ref text) => return Ok(text.to_lowercase()),
            Self::SourceSegment(number @ 1..) => (number.to_string(), segments.nth(number.unsigned_abs() - 1)),
            Self::SourceSegment(number) => (number.to_string(), segments.nth_back(number.unsigned_abs() - 1)),
            Self::MemberStem => ("stem".into(), split_extension(member_path).0.rsplit('/').next()),
            Self::MemberDirectory => {
                ("dir".into(), member_path.rsplit('/').skip(1).find(|directory| !directory.contains('=')))
            }
        };
        match to_identifier(value.unwrap_or_default()).trim_start_matches('_') {
            "" => Err(TableError::EmptyTableField {
                field,
                source_key: source_key.into(),
                member_path: member_path.into(),
            }),
            name => Ok(name.to_owned()),
        }
    }
}

/// Parses `key=value` into an identifier and a percent-decoded value. Neither may be empty.
fn parse_partition_segment(segment: &str) -> Option<(String, String)> {
    let (key, value) = segment.split_once('=')?;
    let key = to_identifier(key);
    if key.is_empty() || value.is_empty() {
        return None;
    }
    Some((key, percent_decode_str(value).decode_utf8().unwrap_or(value.into()).into_owned()))
}

/// Percent-encodes the same characters as Hive, so that each partition value has exactly one prefix.
fn escape_partition_value(value: &str) -> String {
    let escape_character = |character: char| {
        let is_reserved = character.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(character);
        if is_reserved { format!("%{:02X}", u32::from(character)) } else { character.into() }
    };
    value.chars().map(escape_character).collect()
}

#[cfg(test)]
mod tests {
    use s3unpack_core::ErrorKind;

    use super::*;

    fn resolve_key(template: &str, source_key: &str, member_path: &str, root_key: &str) -> Result<String> {
        Ok(TableTemplate::parse(template)?.resolve_placement(source_key, member_path, root_key)?.to_key())
    }

    #[test]
    fn fields_are_replaced_with_source_segments_and_member_names() {
        for (template, source_key, member_path, root_key, expected_key) in [
            ("{1}.{-2}", "Shop/eu/Q1 orders/a.csv", "a.csv", "a.csv", "shop/q1_orders/a.csv"),
            ("raw.t_{stem}", "a.zip", "x/Items.csv", "a/x/Items.csv", "raw/t_items/a__x__Items.csv"),
            ("db.{dir}", "a.zip", "x/d=1/_b.csv", "_b.csv", "db/x/file_b.csv"),
        ] {
            assert_eq!(resolve_key(template, source_key, member_path, root_key).unwrap(), expected_key);
        }
    }

    #[test]
    fn missing_source_segment_is_a_bad_name() {
        assert_eq!(resolve_key("db.{3}", "in/a.csv", "a.csv", "a.csv").unwrap_err().kind(), ErrorKind::BadName);
    }

    #[test]
    fn invalid_template_is_a_usage_error() {
        for template in ["orders", "a.", "a.b.c", "a.{0}", "a.{x}", "a.{stem", "a/..b"] {
            assert_eq!(TableTemplate::parse(template).unwrap_err().kind(), ErrorKind::Usage, "{template}");
        }
    }

    #[test]
    fn partition_segments_precede_the_file_name() {
        let template = TableTemplate::parse("d.t").unwrap();
        let placement = template.resolve_placement("", "", "in/Day=1/a/at=12%3a00/day=1/x.csv").unwrap();
        assert_eq!(placement.to_key(), "d/t/day=1/at=12%3A00/in__a__x.csv");
        assert_eq!(placement.partition, [("day".into(), "1".into()), ("at".into(), "12:00".into())]);
    }
}
