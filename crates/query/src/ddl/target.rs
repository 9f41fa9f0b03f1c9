//! The name and S3 location of the table that the DDL creates.

use s3unpack_store::Location;
use s3unpack_tables::schema::hive;

use crate::ddl::quoting::is_unsafe_character;
use crate::error::QueryError;

pub(super) struct TargetTable {
    /// The S3 URL of the files' prefix, ending with `/`.
    pub url: String,
    /// The database and schema, if `--name` includes them.
    qualifiers: Vec<String>,
    name: String,
}

impl TargetTable {
    /// `qualified_name` defaults to the last segment of `location`, converted to an identifier.
    pub fn new(location: &Location, qualified_name: Option<&str>) -> Result<Self, QueryError> {
        let Location::S3 { bucket, key } = location else {
            return Err(QueryError::TableNotInS3 { location: location.to_string() });
        };
        let default_name = hive::to_identifier(key.rsplit('/').find(|segment| !segment.is_empty()).unwrap_or(bucket));
        let qualified_name = qualified_name.unwrap_or(&default_name);
        let mut parts: Vec<_> = qualified_name.split('.').map(String::from).collect();
        if parts.iter().any(|part| part.is_empty()) {
            return Err(QueryError::EmptyTableNamePart { name: qualified_name.into() });
        }
        if let Some(character) = qualified_name.chars().find(|character| is_unsafe_character(*character)) {
            return Err(QueryError::InvalidTableName { name: qualified_name.into(), character });
        }
        let name = parts.pop().unwrap_or_default();
        let url = location.to_string();
        Ok(Self { url: format!("{}/", url.strip_suffix('/').unwrap_or(&url)), qualifiers: parts, name })
    }

    /// Returns the qualified name of the table with `suffix` appended, as for its view or stage.
    pub fn format_name(&self, suffix: &str, quote_name: impl Fn(&str) -> String) -> String {
        let name = format!("{}{suffix}", self.name);
        self.qualifiers.iter().chain([&name]).map(|part| quote_name(part)).collect::<Vec<_>>().join(".")
    }
}
