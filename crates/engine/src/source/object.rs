//! One source object, and the rules that skip an object by its name.

use percent_encoding::percent_decode_str;
use s3unpack_archive::format::has_archive_suffix;
use s3unpack_core::split_extension;
use s3unpack_store::{Location, ObjectInfo, ObjectRef};

use super::content::FirstReadSize;
use crate::filter::GlobFilters;
use crate::report::{ArchiveReport, ArchiveStatus, SkipReason};
use crate::state::STATE_DIRECTORY;

/// The suffixes that SFTP clients, browsers and rclone append to a file name until its upload is complete.
const TEMPORARY_SUFFIXES: [&str; 5] = [".part", ".filepart", ".partial", ".tmp", ".crdownload"];
/// Hadoop and Spark write uncommitted copies of their outputs under this directory.
const TEMPORARY_DIRECTORY: &str = "_temporary";

pub(crate) struct SourceObject {
    pub object: ObjectRef,
    pub url: String,
    pub file_name: String,
    /// The directory below the source prefix, or `None` if outputs go directly under DEST.
    pub directory: Option<String>,
    /// The user has named this object, so it is an error if it is missing or is not an archive.
    pub is_named: bool,
    /// The object's entry in a listing, which may be outdated.
    pub listed_info: Option<ObjectInfo>,
}

impl SourceObject {
    /// Creates the object that SOURCE names.
    pub fn from_location(object: ObjectRef, location: &Location) -> Self {
        let file_name = match location {
            Location::Http(url) => {
                let name = url.path().rsplit('/').find(|segment| !segment.is_empty()).or(url.host_str());
                percent_decode_str(name.unwrap_or_default()).decode_utf8_lossy().replace('/', "_")
            }
            _ => object.key.rsplit('/').next().unwrap_or_default().to_owned(),
        };
        Self { url: object.url(), object, file_name, directory: None, is_named: true, listed_info: None }
    }

    /// Creates an object whose key ends in `path`, which is its path below the source prefix.
    pub fn from_path(object: ObjectRef, path: &str, listed_info: Option<ObjectInfo>) -> Self {
        let (directory, file_name) = path.rsplit_once('/').unwrap_or(("", path));
        let directory = Some(directory.into());
        Self { url: object.url(), object, file_name: file_name.into(), directory, is_named: false, listed_info }
    }

    pub fn listed_size(&self) -> Option<u64> {
        self.listed_info.as_ref()?.size
    }

    /// Returns `DetectionOnly` for an object that is probably not an archive: it has no archive suffix, and `is_named`
    /// is false.
    pub fn select_first_read_size(&self) -> FirstReadSize {
        if self.is_named || has_archive_suffix(&self.file_name) {
            FirstReadSize::Large
        } else {
            FirstReadSize::DetectionOnly
        }
    }

    /// Returns why an object under a prefix or from an event is skipped without a request.
    pub fn find_skip_reason(&self) -> Option<SkipReason> {
        let suffix = split_extension(&self.file_name).1;
        let mut directory_names = self.directory.iter().flat_map(|directory| directory.split('/'));
        let is_temporary = TEMPORARY_SUFFIXES.iter().any(|temporary| suffix.eq_ignore_ascii_case(temporary))
            || directory_names.any(|name| name == TEMPORARY_DIRECTORY);
        match self.listed_size() {
            _ if self.is_named => None,
            _ if is_temporary => Some(SkipReason::Temporary),
            Some(0) => Some(SkipReason::Empty),
            _ => None,
        }
    }

    pub fn create_report(&self, status: ArchiveStatus) -> ArchiveReport {
        ArchiveReport { source_size: self.listed_size(), ..ArchiveReport::new(self.url.clone(), status) }
    }

    pub fn create_skip_report(&self, reason: SkipReason) -> ArchiveReport {
        ArchiveReport { skip_reason: Some(reason), ..self.create_report(ArchiveStatus::Skipped) }
    }
}

/// Returns whether `path`, below a source prefix, may be a source. Directory markers and state objects are not.
pub(crate) fn is_candidate_path(path: &str, filters: &GlobFilters) -> bool {
    !path.is_empty()
        && !path.ends_with('/')
        && !path.split('/').any(|segment| segment == STATE_DIRECTORY)
        && filters.is_source_selected(path)
}
