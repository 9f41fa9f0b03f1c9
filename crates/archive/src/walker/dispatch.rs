//! The entry point of a walk, which selects the implementation for the source's format.

use s3unpack_core::Result;

use super::buffer::buffer_archive;
use super::context::Walker;
use super::directory::Directory;
use super::duplicates::find_duplicates;
use super::member::ContainerInfo;
use super::readers::ProgressReader;
use super::resume::Cursor;
use super::sequential::{walk_compressed_stream, walk_non_archive, walk_uncompressed_tar};
use super::sevenz::SevenZDirectory;
use super::source::WalkSource;
use super::visitor::Visitor;
use super::zip::ZipDirectory;
use crate::format::Format;

impl Walker<'_> {
    /// Passes every member of `source` to `visitor`.
    ///
    /// If `format` is `None`, the source is not an archive, and is itself the only member. A tar or a single-member
    /// source resumes at `cursor`. A zip or 7z ignores `cursor`.
    pub fn walk_source(
        &self,
        source: &dyn WalkSource,
        file_name: &str,
        format: Option<Format>,
        cursor: Option<&Cursor>,
        visitor: &dyn Visitor,
    ) -> Result<()> {
        let open_at = |start_offset| -> Result<_> {
            visitor.on_source_consumed(start_offset);
            Ok(ProgressReader::new(source.open_range(start_offset..u64::MAX)?, visitor))
        };
        match format {
            Some(Format::Zip | Format::SevenZ) if !source.has_random_access() => {
                let buffered_source = buffer_archive(self, &mut source.open_range(0..u64::MAX)?, source.size())?;
                self.walk_source(&buffered_source, file_name, format, None, visitor)
            }
            Some(Format::Zip) => self.walk_directory(&ZipDirectory::open(self, source)?, visitor),
            Some(Format::SevenZ) => self.walk_directory(&SevenZDirectory::open(self, source, file_name)?, visitor),
            Some(Format::Tar) => {
                let input = open_at(cursor.map_or(0, Cursor::get_stream_offset))?;
                let locatable_len = source.size().filter(|_| source.has_random_access());
                walk_uncompressed_tar(self, input, cursor, locatable_len, visitor)
            }
            Some(Format::Stream(codec)) => {
                let mut input = open_at(cursor.and_then(Cursor::get_resume_point).map_or(0, |point| point.input))?;
                walk_compressed_stream(self, codec, &mut input, file_name, cursor, visitor)
            }
            None => walk_non_archive(self, source, file_name, cursor, visitor),
        }
    }

    /// Checks the limits and resolves duplicate paths before `visitor` receives the first member.
    fn walk_directory(&self, directory: &dyn Directory, visitor: &dyn Visitor) -> Result<()> {
        self.limiter.add_members(directory.member_count() as u64)?;
        let mut declared_bytes = 0_u64;
        let renames = find_duplicates(self, directory, |member| {
            if visitor.is_selected(member) {
                declared_bytes = declared_bytes.saturating_add(member.size.unwrap_or(0));
            }
            self.limiter.check_output_size(declared_bytes)
        })?;
        visitor.on_container(&ContainerInfo::for_directory(directory.label()))?;
        for warning in directory.warnings() {
            visitor.warn(warning);
        }
        directory.visit_members(self, &|member| renames.apply_to(member), visitor)
    }
}
