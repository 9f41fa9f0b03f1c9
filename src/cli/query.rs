//! `s3unpack query`.

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::time::Instant;

use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_engine::Control;
use s3unpack_query::query::athena::{self, AthenaOptions};
#[cfg(feature = "query")]
use s3unpack_query::query::embedded::{self, EmbeddedOptions};
use s3unpack_query::query::{QueryResult, QuerySummary, Script};
use s3unpack_store::Location;

use super::console::{Console, ConsoleOptions};
use super::shutdown::Shutdown;
use super::sql::InputOptions;
use super::status::ExitStatus;
use super::stdio::{ignore_closed_pipe, print_diagnostic};
use super::table::write_table;
#[cfg(not(feature = "query"))]
use crate::error::FrontendError;
use crate::text::{Escaped, format_count};

const EXAMPLES: &str = "\
Examples:
  s3unpack query --from crimes='s3://drop/2006.zip!*.csv' 'SELECT district, count(*) FROM crimes GROUP BY 1'
  s3unpack query --from orders=s3://lake/orders/ --file report.sql --output results.csv
  s3unpack query --engine athena --database sales --param 2026 'SELECT * FROM orders WHERE year = ?'";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct QueryArgs {
    /// The statements, separated by semicolons. The result is that of the last one that returns rows
    #[arg(required_unless_present = "file", conflicts_with = "file")]
    sql: Option<String>,
    /// Read the statements from this file, or from standard input if it is -
    #[arg(long, short, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The value of the next ? in the SQL: a number if it parses as one, or else text; text:7 is text (repeatable)
    #[arg(long = "param", value_name = "VALUE", allow_hyphen_values = true)]
    parameters: Vec<String>,
    /// Write the CSV to this file or S3 object, which is replaced when the result is complete
    #[arg(long, short, value_name = "LOCATION")]
    output: Option<Location>,
    /// The query engine
    #[arg(long, value_name = "ENGINE", default_value = "embedded", ignore_case = true)]
    engine: QueryEngine,
    #[command(flatten)]
    embedded: EmbeddedOptions,
    #[command(flatten)]
    athena: AthenaOptions,
    #[command(flatten)]
    input: InputOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum QueryEngine {
    /// This process, on the tables that --from defines
    Embedded,
    /// Amazon Athena, on the tables in its catalog
    Athena,
}

// Accepts `--from` without the embedded engine, so that the error names the cargo feature.
#[cfg(not(feature = "query"))]
#[derive(Args)]
struct EmbeddedOptions {
    #[arg(long, hide = true)]
    from: Vec<String>,
}

impl QueryArgs {
    pub async fn run(self) -> Result<ExitStatus> {
        let start_time = Instant::now();
        let script = Script::new(&self.read_sql()?, &self.parameters)?;
        let query_count = script.count_queries();
        if query_count > 1 {
            print_diagnostic(format_args!(
                "warning: {query_count} statements return rows: only the result of the last statement is written"
            ));
        }
        let shutdown = Shutdown::install(None)?;
        let mut console = Console::new(ConsoleOptions::default());
        console.control.stop = shutdown.stop.clone();
        let QueryResult { summary, csv } =
            shutdown.run_until_expired(self.run_script(&script, &console.control)).await?;
        let seconds = start_time.elapsed().as_secs_f64();
        if let Some(csv) = csv {
            let row_count = summary.row_count;
            let printing = tokio::task::spawn_blocking(move || print_csv(csv, row_count));
            let Some(result) = shutdown.stop.run_until_cancelled(printing).await else {
                let message =
                    format!("the query was cancelled before its result of {row_count} rows was fully printed");
                return Err(Error::new(ErrorKind::Stopped, message));
            };
            ignore_closed_pipe(result.map_err(|error| Error::from_source(ErrorKind::Internal, error))?)?;
        }
        print_diagnostic(format_args!("{}, in {seconds:.2} s", format_summary(&summary, query_count > 0)));
        Ok(ExitStatus::Success)
    }

    fn read_sql(&self) -> Result<String> {
        let Some(path) = &self.file else { return Ok(self.sql.clone().unwrap_or_default()) };
        let result =
            if path.as_os_str() == "-" { io::read_to_string(io::stdin()) } else { std::fs::read_to_string(path) };
        result.map_err(|error| {
            Error::from_source(ErrorKind::Usage, error).with_context(format_args!("--file {}", path.display()))
        })
    }

    async fn run_script(&self, script: &Script, control: &Control) -> Result<QueryResult> {
        let engine = self.input.create_engine()?;
        let output = self.output.as_ref();
        match self.engine {
            QueryEngine::Athena if self.embedded.from.is_empty() => {
                athena::run_script(engine.inner(), &self.athena, script, output, &control.stop).await
            }
            QueryEngine::Athena => {
                let table_count = self.embedded.from.len();
                Err(Error::usage(format!(
                    "--engine athena reads only catalog tables, but --from specifies {table_count} others"
                ))
                .with_hint("create a table with s3unpack ddl, or with expand --to parquet --table"))
            }
            QueryEngine::Embedded if self.athena != AthenaOptions::default() => {
                let message = format!("{} can be used only with --engine athena", self.athena.format_options());
                Err(Error::usage(format!("{message}, got --engine embedded")).with_hint("pass --engine athena"))
            }
            #[cfg(feature = "query")]
            QueryEngine::Embedded => {
                let job_config = engine.job_config();
                embedded::run_script(
                    engine.inner(),
                    job_config,
                    &self.embedded,
                    &self.input.tables,
                    script,
                    output,
                    control,
                )
                .await
            }
            #[cfg(not(feature = "query"))]
            QueryEngine::Embedded => {
                Err(FrontendError::MissingFeature { subject: "the embedded engine", feature: "query" }.into())
            }
        }
    }
}

/// Prints `csv` as a table on a terminal, and unchanged otherwise.
fn print_csv(mut csv: impl Read, row_count: u64) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    if stdout.is_terminal() {
        write_table(csv, row_count, &mut stdout)
    } else {
        io::copy(&mut csv, &mut stdout).map(drop)
    }
}

fn format_summary(summary: &QuerySummary, has_result: bool) -> String {
    let mut line = if has_result { format_count(summary.row_count, "row") } else { "done".into() };
    if let Some(output) = &summary.output {
        line += &format!(" written to {}", Escaped(output));
    }
    if let Some(byte_count) = summary.bytes_scanned {
        let query_ids = Escaped(summary.query_ids.join(", "));
        line += &format!(", {} scanned ({byte_count} bytes) by query {query_ids}", ByteSize(byte_count));
    }
    line
}
