//! Generates the SQL that defines the files under a prefix as a table in Athena or Snowflake.
//!
//! The SQL describes the files without converting them. If the warehouse would misread or skip a file, the result is an
//! error whose hint names a conversion that makes the file readable.

mod athena;
mod description;
mod quoting;
mod snowflake;
mod target;
mod text_file;

use s3unpack_core::Result;
use s3unpack_engine::{Control, Engine, JobConfig};
use s3unpack_store::Location;
use s3unpack_tables::TableOptions;

use self::description::DatasetDescription;
use self::target::TargetTable;
use crate::dataset::{Dataset, FileSelection};
use crate::error::QueryError;

/// The options of `ddl`.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
pub struct DdlOptions {
    /// The SQL dialect to generate
    #[cfg_attr(feature = "clap", arg(long, value_name = "DIALECT", default_value = "athena", ignore_case = true))]
    pub dialect: SqlDialect,
    /// The table name, optionally qualified by a database and schema [default: the last segment of the prefix]
    #[cfg_attr(feature = "clap", arg(long, value_name = "[DB.]NAME"))]
    pub name: Option<String>,
    /// The S3 prefix of the files, if LOCATION is a local copy of them
    #[cfg_attr(feature = "clap", arg(long, value_name = "S3_PREFIX"))]
    pub url: Option<Location>,
    /// The Snowflake storage integration for the bucket
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME", default_value = "s3unpack"))]
    pub integration: String,
}

/// The warehouse that the SQL is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum SqlDialect {
    /// An external table
    Athena,
    /// A stage, a file format, a table and a pipe, and for JSON a view
    Snowflake,
}

/// Reads the files of `selection` and returns their DDL. CSV and JSON files are read completely. Of Parquet files, only
/// the footers are read.
pub async fn generate_ddl(
    engine: &Engine,
    job_config: &JobConfig,
    selection: &FileSelection,
    options: &DdlOptions,
    table_options: &TableOptions,
    control: &Control,
) -> Result<String> {
    let target = TargetTable::new(options.url.as_ref().unwrap_or(&selection.location), options.name.as_deref())?;
    if let Some(options) =
        table_options.format_options(|name| ["--encoding", "--decimal-mark", "--date-format"].contains(&name))
    {
        return Err(QueryError::ConversionOptionsNotSupported { options }.into());
    }
    let flatten = options.dialect == SqlDialect::Snowflake;
    let table_options = TableOptions { flatten, standard_formats_only: true, ..table_options.clone() };
    let dataset = Dataset::discover(engine, job_config, selection, &table_options, control).await?;
    let description = DatasetDescription::from_dataset(dataset).await?;
    Ok(match options.dialect {
        SqlDialect::Athena => athena::generate_ddl(&target, &description)?,
        SqlDialect::Snowflake => snowflake::generate_ddl(&target, &description, &options.integration)?,
    })
}
