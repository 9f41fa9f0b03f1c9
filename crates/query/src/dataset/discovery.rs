//! Selects the objects and members that belong to a table. All files of a table have the same format.

use parking_lot::Mutex;
use s3unpack_archive::format;
use s3unpack_core::{Error, Result};
use s3unpack_engine::{Control, Engine, Event, JobConfig};
use s3unpack_tables::reader::TableReader;
use s3unpack_tables::schema::validate_schema_options;
use s3unpack_tables::{InputFormat, TableOptions};

use crate::dataset::file::{DataFile, FileFormat};
use crate::dataset::selection::{DatasetObject, FileSelection};
use crate::error::QueryError;

/// The maximum number of concurrent reads of small objects. Each read needs one round trip and little memory.
pub(crate) const MAX_CONCURRENT_READS: usize = 16;
const MAX_WARNING_COUNT: usize = 10;

/// The objects that a [`FileSelection`] matches.
pub(crate) struct Dataset {
    pub selection: FileSelection,
    pub options: TableOptions,
    /// The objects that may contain rows, sorted by path.
    pub objects: Vec<DatasetObject>,
    /// The paths of the other objects at the location, except s3unpack's state.
    pub excluded_paths: Vec<String>,
    pub(super) engine: Engine,
    pub(super) job_config: JobConfig,
    pub(super) control: Control,
    /// The format and name of the first file that was checked.
    first_file: Mutex<Option<(FileFormat, String)>>,
    emitted_warnings: Mutex<Vec<String>>,
}

impl Dataset {
    /// Lists the objects of `selection` without reading them. Returns `NoDataFiles` if no object can contain rows.
    pub async fn discover(
        engine: &Engine,
        job_config: &JobConfig,
        selection: &FileSelection,
        options: &TableOptions,
        control: &Control,
    ) -> Result<Self> {
        validate_schema_options(options)?;
        let read_options = job_config.read_options();
        for (option, globs) in [
            ("--include", &read_options.include),
            ("--exclude", &read_options.exclude),
            ("--source-glob", &read_options.source_glob),
        ] {
            if let Some(glob) = globs.first() {
                return Err(QueryError::FilterOptionsNotSupported { option, glob: glob.clone() }.into());
            }
        }
        let mut dataset = Self {
            selection: selection.clone(),
            options: options.clone(),
            objects: Vec::new(),
            excluded_paths: Vec::new(),
            engine: engine.clone(),
            job_config: job_config.clone(),
            control: control.clone(),
            first_file: Mutex::default(),
            emitted_warnings: Mutex::default(),
        };
        for object in selection.list_objects(engine).await? {
            let path = &object.path;
            let is_archive = format::has_archive_suffix(path) && dataset.get_object_format(&object).is_none();
            if object.is_named || (selection.matches_object(path) && (is_archive || dataset.accepts_file(path))) {
                dataset.objects.push(object);
            } else {
                dataset.excluded_paths.push(object.path);
            }
        }
        if dataset.objects.is_empty() {
            return Err(dataset.create_no_files_error());
        }
        Ok(dataset)
    }

    /// Returns the format of `object` if its name indicates a single file, compressed or not.
    pub fn get_object_format(&self, object: &DatasetObject) -> Option<FileFormat> {
        let uncompressed_path = format::get_stream_name(&object.path);
        // `--input-format` must not apply to an archive such as `a.tar.gz`, so this check uses the default options.
        let is_archive = uncompressed_path != object.path
            && FileFormat::from_path(&uncompressed_path, &TableOptions::default()).is_none();
        if is_archive { None } else { FileFormat::from_path(&uncompressed_path, &self.options) }
    }

    /// Returns whether the object or member at `path` is a file of the table. Emits a warning if the file is excluded
    /// only because of its suffix.
    pub(super) fn accepts_file(&self, path: &str) -> bool {
        if !self.selection.matches_file(path) {
            return false;
        }
        let has_known_format = FileFormat::from_path(&format::get_stream_name(path), &self.options).is_some();
        let is_success_marker = path.rsplit('/').next().is_some_and(|name| name.starts_with("_SUCCESS"));
        if !has_known_format && !is_success_marker {
            self.emit_warning(&format!("skipped {path}, whose suffix is not a table format (see --input-format)"));
        }
        has_known_format
    }

    pub fn create_no_files_error(&self) -> Error {
        QueryError::NoDataFiles { selection: self.selection.to_string() }.into()
    }

    /// Emits each distinct `message` once, even if the files are read repeatedly, up to `MAX_WARNING_COUNT` messages.
    pub fn emit_warning(&self, message: &str) {
        let mut emitted_warnings = self.emitted_warnings.lock();
        if emitted_warnings.len() > MAX_WARNING_COUNT || emitted_warnings.iter().any(|emitted| emitted == message) {
            return;
        }
        emitted_warnings.push(message.into());
        let message =
            if emitted_warnings.len() > MAX_WARNING_COUNT { "further warnings are not shown" } else { message };
        self.control.emit(Event::Warning { source: &self.selection.to_string(), message });
    }

    /// Fails if `format` differs from that of the first file that was checked.
    pub fn check_file_format(&self, format: FileFormat, file_name: &str) -> Result<()> {
        let mut first_file = self.first_file.lock();
        let (first_format, first_name) = first_file.get_or_insert_with(|| (format, file_name.into()));
        if first_format.family_name() == format.family_name() {
            return Ok(());
        }
        Err(Error::from(QueryError::MixedFormats {
            first_file: first_name.clone(),
            expected_format: first_format.family_name(),
            file: file_name.into(),
            actual_format: format.family_name(),
        }))
    }

    /// Opens a CSV or JSON file, and emits the warnings about its sample.
    pub fn open_text_file<'a, 'f: 'a>(&'a self, file: DataFile<'f>, format: InputFormat) -> Result<TableReader<'a>> {
        let reader = TableReader::open(file.input, format, &self.options, file.resources)?;
        for warning in reader.warnings() {
            self.emit_warning(warning);
        }
        Ok(reader)
    }

    /// Groups the objects, in order, into batches that can be read concurrently: consecutive small objects form one
    /// batch, and each large object is a separate batch.
    pub fn group_objects(&self) -> impl Iterator<Item = &[DatasetObject]> {
        self.objects.chunk_by(|left, right| left.is_small() && right.is_small())
    }
}
