//! `s3unpack ddl`.

use clap::Args;
use s3unpack_core::Result;
use s3unpack_query::dataset::FileSelection;
use s3unpack_query::ddl::{self, DdlOptions};

use super::console::{Console, ConsoleOptions};
use super::sql::InputOptions;
use super::status::ExitStatus;
use super::stdio::write_stdout;

const EXAMPLES: &str = "\
Examples:
  s3unpack ddl s3://lake/orders/ --name sales.orders
  s3unpack ddl s3://lake/trains/ --dialect snowflake --integration lake";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct DdlArgs {
    /// The prefix that contains the table's files. `PREFIX!*.csv` selects one of several formats
    location: FileSelection,
    #[command(flatten)]
    options: DdlOptions,
    #[command(flatten)]
    input: InputOptions,
}

impl DdlArgs {
    pub async fn run(self) -> Result<ExitStatus> {
        let Self { location, options, input } = self;
        let console = Console::new(ConsoleOptions::default());
        let engine = input.create_engine()?;
        let sql = ddl::generate_ddl(
            engine.inner(),
            engine.job_config(),
            &location,
            &options,
            &input.tables,
            &console.control,
        )
        .await?;
        write_stdout(sql.as_bytes());
        Ok(ExitStatus::Success)
    }
}
