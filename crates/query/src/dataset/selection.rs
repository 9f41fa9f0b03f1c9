//! Parses the location and patterns that specify a table, and lists the objects at that location.

use std::fmt;
use std::str::FromStr;

use globset::{Glob, GlobMatcher};
use percent_encoding::percent_decode_str;
use s3unpack_archive::format;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_engine::{Engine, STATE_DIRECTORY};
use s3unpack_store::{ListFrom, Location, LocationRole, ObjectInfo, ObjectReader, ObjectRef};

use crate::error::QueryError;

/// The engine fetches an object of up to this size with its first request.
const MAX_SMALL_OBJECT_SIZE: u64 = 512 << 10;

/// The files of a table: `LOCATION`, a location that contains `*`, or either followed by `!GLOB` to select members and
/// objects by path. `!!` is a literal `!`.
#[derive(Clone, Debug)]
pub struct FileSelection {
    /// An object, a prefix, a file, a directory or a URL.
    pub location: Location,
    /// Selects objects below `location`, including archives.
    object_pattern: Option<GlobMatcher>,
    /// Selects archive members, and objects that are not archives.
    file_pattern: Option<GlobMatcher>,
}

/// An object that is a file of a table, or an archive that may contain such files.
#[derive(Clone)]
pub(crate) struct DatasetObject {
    pub location: Location,
    /// The path below the selection's prefix, or the file name if `is_named`.
    pub path: String,
    /// Whether the selection's location is this object, rather than a prefix of its key.
    pub is_named: bool,
    /// `None` for a URL, because its server may not support range requests.
    pub reader: Option<ObjectReader>,
}

impl FromStr for FileSelection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // A `!` is not the separator if it is doubled, or if it negates a character class as in `[!x]`.
        let is_separator =
            |offset: &usize| !text[..*offset].ends_with(['!', '[']) && !text[offset + 1..].starts_with('!');
        let separator_offset = text.match_indices('!').map(|(offset, _)| offset).find(is_separator);
        let file_pattern = separator_offset.map(|offset| compile_glob(&text[offset + 1..])).transpose()?;
        let location_text = text[..separator_offset.unwrap_or(text.len())].replace("!!", "!");
        let location: Location = location_text.parse()?;
        let Some(wildcard_offset) = location_text.find('*').filter(|_| !matches!(location, Location::Http(_))) else {
            return Ok(Self { location, object_pattern: None, file_pattern });
        };
        let prefix_len = location_text[..wildcard_offset].rfind('/').map_or(0, |offset| offset + 1);
        let (prefix, glob) = location_text.split_at(prefix_len);
        let location = if prefix.is_empty() { "." } else { prefix }.parse()?;
        Ok(Self { location, object_pattern: Some(compile_glob(glob)?), file_pattern })
    }
}

fn compile_glob(pattern: &str) -> Result<GlobMatcher> {
    Glob::new(pattern).map(|glob| glob.compile_matcher()).map_err(|error| Error::from_source(ErrorKind::Usage, error))
}

impl fmt::Display for FileSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.location.fmt(f)?;
        if let Some(pattern) = &self.object_pattern {
            pattern.glob().fmt(f)?;
        }
        if let Some(pattern) = &self.file_pattern {
            write!(f, "!{}", pattern.glob())?;
        }
        Ok(())
    }
}

impl FileSelection {
    pub(super) fn matches_object(&self, path: &str) -> bool {
        !is_hidden(path) && self.object_pattern.as_ref().is_none_or(|pattern| pattern.is_match(path))
    }

    /// The pattern may omit a compression suffix: `*.csv` matches `a.csv.gz`.
    pub(super) fn matches_file(&self, path: &str) -> bool {
        let is_match =
            |pattern: &GlobMatcher| pattern.is_match(path) || pattern.is_match(format::get_stream_name(path));
        !is_hidden(path) && self.file_pattern.as_ref().is_none_or(is_match)
    }

    /// Returns the object at `location` if it exists, and otherwise the objects with `location` as their prefix, sorted
    /// by path.
    pub(super) async fn list_objects(&self, engine: &Engine) -> Result<Vec<DatasetObject>> {
        if let Location::Http(url) = &self.location {
            return Ok(vec![self.create_named_object(&percent_decode_str(url.path()).decode_utf8_lossy(), None)]);
        }
        let object_ref = engine.open(&self.location, LocationRole::Source).await?;
        if !object_ref.key.is_empty() && !object_ref.key.ends_with('/') {
            if let Some(info) = object_ref.store.head(&object_ref.key).await? {
                let reader = ObjectReader::new(object_ref.clone(), info);
                return Ok(vec![self.create_named_object(&object_ref.key, Some(reader))]);
            }
            if matches!(self.location, Location::Local(_)) {
                return Err(self.create_not_found_error());
            }
        }
        let prefix = object_ref.into_prefix();
        let mut objects = Vec::new();
        let mut next_position = Some(ListFrom::Start);
        while let Some(position) = next_position {
            let page = prefix.store.list(&prefix.key, &position, 1000).await?;
            objects.extend(
                page.objects.into_iter().filter_map(|(key, info)| self.create_listed_object(&prefix, &key, info)),
            );
            next_position = page.token.map(ListFrom::Token);
        }
        objects.sort_by(|left, right| left.path.cmp(&right.path));
        if objects.is_empty() { Err(self.create_not_found_error()) } else { Ok(objects) }
    }

    fn create_named_object(&self, key: &str, reader: Option<ObjectReader>) -> DatasetObject {
        let path = key.rsplit('/').next().unwrap_or_default().into();
        DatasetObject { location: self.location.clone(), path, is_named: true, reader }
    }

    /// Returns `None` for a directory marker or a state object.
    fn create_listed_object(&self, prefix: &ObjectRef, key: &str, info: ObjectInfo) -> Option<DatasetObject> {
        let path = key.strip_prefix(&prefix.key)?;
        if path.is_empty() || path.ends_with('/') || path.split('/').any(|segment| segment == STATE_DIRECTORY) {
            return None;
        }
        let location = match &self.location {
            Location::S3 { bucket, .. } => Location::S3 { bucket: bucket.clone(), key: key.into() },
            Location::Local(directory) => Location::Local(directory.join(path)),
            Location::Http(_) => return None,
        };
        let reader = Some(ObjectReader::new(prefix.join(path), info));
        Some(DatasetObject { location, path: path.into(), is_named: false, reader })
    }

    fn create_not_found_error(&self) -> Error {
        let location = self.location.to_string();
        QueryError::LocationNotFound { location, has_file_pattern: self.file_pattern.is_some() }.into()
    }
}

/// Returns whether `path` is s3unpack's state, or an auxiliary file of an editor, macOS or Spark. Such files can have
/// the same suffixes as the data.
fn is_hidden(path: &str) -> bool {
    path.split('/')
        .any(|segment| segment.starts_with('.') || [STATE_DIRECTORY, "__MACOSX", "_temporary"].contains(&segment))
}

impl DatasetObject {
    pub fn is_small(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| reader.size <= MAX_SMALL_OBJECT_SIZE)
    }

    /// Yields, for each directory in `path`, its key and value if it is named `key=value`, and otherwise `None`.
    pub fn parse_partition_segments(&self) -> impl Iterator<Item = Option<(&str, &str)>> {
        let directories = self.path.split_inclusive('/').filter_map(|segment| segment.strip_suffix('/'));
        directories.map(|directory| directory.split_once('=').filter(|(key, _)| !key.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selection_is_split_into_location_and_patterns() {
        let format_pattern =
            |pattern: Option<GlobMatcher>| pattern.map_or(String::new(), |glob| glob.glob().to_string());
        for (text, expected_parts) in [
            ("s3://b/2006.zip![!x]*.csv", ["s3://b/2006.zip", "", "[!x]*.csv"]),
            ("s3://b/in/20*/*.zip!a.csv", ["s3://b/in/", "20*/*.zip", "a.csv"]),
            ("hello!!.csv", ["hello!.csv", "", ""]),
            ("*.csv", [".", "*.csv", ""]),
            ("http://h/a*.csv", ["http://h/a*.csv", "", ""]),
        ] {
            let FileSelection { location, object_pattern, file_pattern } = text.parse().unwrap();
            assert_eq!(
                [location.to_string(), format_pattern(object_pattern), format_pattern(file_pattern)],
                expected_parts
            );
        }
    }
}
