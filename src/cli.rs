//! The `s3unpack` command. It converts arguments into a job, and the job's report into output and an exit status.

mod cat;
mod console;
#[cfg(feature = "tables")]
mod ddl;
mod expand;
mod inspect;
mod list;
mod output_queue;
mod progress;
#[cfg(feature = "athena")]
mod query;
mod shutdown;
#[cfg(any(feature = "tables", feature = "athena"))]
mod sql;
mod status;
mod stdio;
#[cfg(any(test, feature = "athena"))]
mod table;
mod verify;
mod worker;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use s3unpack_core::{Error, ErrorKind, Result};

#[cfg(feature = "tables")]
use self::ddl::DdlArgs;
use self::output_queue::FlushOutcome;
#[cfg(feature = "athena")]
use self::query::QueryArgs;
use self::status::ExitStatus;
use crate::environment::add_environment_variables;
#[cfg(not(feature = "query"))]
use crate::error::FrontendError;
use crate::redact::{redact_error, redact_message};

const AFTER_HELP: &str = "\
Examples:
  s3unpack expand s3://drop/in/orders.zip s3://lake/orders/
  s3unpack expand s3://drop/in/ s3://lake/raw/ --include '*.csv'
  s3unpack ls s3://drop/in/orders.zip

Every option is also an environment variable: --max-output is S3UNPACK_MAX_OUTPUT.
Exit status: 0 success, 1 failure, 2 usage error, 75 stopped at a checkpoint.";

/// Expands archives in S3 back into S3: streamed, with no disk, in fixed memory, at any size
#[derive(Parser)]
#[command(name = "s3unpack", version, after_help = AFTER_HELP, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[allow(clippy::large_enum_variant, reason = "a process has one value of this type")]
#[derive(Subcommand)]
enum Command {
    /// Expand an archive, or every archive under a prefix
    Expand(expand::ExpandArgs),
    /// List members and their sizes
    #[command(name = "ls")]
    List(list::ListArgs),
    /// Write one member to standard output
    Cat(cat::CatArgs),
    /// Decode every member and verify its checksum, without writing outputs
    Verify(verify::VerifyArgs),
    /// Expand the objects in an SQS queue's messages, until stopped
    Worker(worker::WorkerArgs),
    /// Print the SQL that defines the files under a prefix as a table in Athena or Snowflake
    Ddl(DdlArgs),
    /// Run SQL on files, on members of archives or on Athena, and write the result as CSV
    Query(QueryArgs),
    /// Print a completion script for a shell
    #[command(
        after_help = "Example:\n  s3unpack completions bash > ~/.local/share/bash-completion/completions/s3unpack"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

// A subcommand whose cargo feature is disabled accepts any arguments, so that its error names the feature.
#[cfg(not(all(feature = "tables", feature = "athena")))]
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct IgnoredArgs {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<std::ffi::OsString>,
}

#[cfg(not(feature = "tables"))]
type DdlArgs = IgnoredArgs;
#[cfg(not(feature = "athena"))]
type QueryArgs = IgnoredArgs;

impl Command {
    fn is_json(&self) -> bool {
        match self {
            Self::Expand(args) => args.json,
            Self::List(args) => args.json,
            Self::Verify(args) => args.json,
            Self::Worker(args) => args.json,
            _ => false,
        }
    }

    async fn run(self) -> Result<ExitStatus> {
        match self {
            Self::Expand(args) => args.run().await,
            Self::List(args) => args.run().await,
            Self::Cat(args) => args.run().await,
            Self::Verify(args) => args.run().await,
            Self::Worker(args) => args.run().await,
            #[cfg(feature = "tables")]
            Self::Ddl(args) => args.run().await,
            #[cfg(not(feature = "tables"))]
            Self::Ddl(_) => Err(FrontendError::MissingFeature { subject: "ddl", feature: "tables" }.into()),
            #[cfg(feature = "athena")]
            Self::Query(args) => args.run().await,
            #[cfg(not(feature = "athena"))]
            Self::Query(_) => Err(FrontendError::MissingFeature { subject: "query", feature: "query" }.into()),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "s3unpack", &mut script);
                stdio::write_stdout(&script);
                Ok(ExitStatus::Success)
            }
        }
    }
}

/// Parses this process's arguments and runs the subcommand.
pub fn main() -> ExitCode {
    let matches = add_environment_variables(Cli::command()).try_get_matches();
    let status = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(Cli { command }) => {
            let is_json = command.is_json();
            run_in_runtime(command).and_then(flush_results).unwrap_or_else(|error| report_fatal_error(&error, is_json))
        }
        Err(error) if error.use_stderr() => report_usage_error(&error),
        // `--help` and `--version`.
        Err(output) => output.exit(),
    };
    stdio::flush_all();
    status.into()
}

fn run_in_runtime(command: Command) -> Result<ExitStatus> {
    stdio::init_logging();
    s3unpack_engine::descriptors::reserve_descriptors();
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    #[cfg(feature = "query")]
    if matches!(command, Command::Query(_)) {
        builder.thread_stack_size(s3unpack_query::query::embedded::STACK_SIZE);
    }
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(command.run());
    // Cancels the remaining tasks without joining them, which would only delay the exit.
    runtime.shutdown_background();
    result
}

/// Flushes stdout and returns `status`. `Success` becomes `Stopped` if results were discarded after a stop.
fn flush_results(status: ExitStatus) -> Result<ExitStatus> {
    let is_truncated = stdio::flush_stdout()? == FlushOutcome::Discarded;
    Ok(if is_truncated && status == ExitStatus::Success { ExitStatus::Stopped } else { status })
}

fn report_fatal_error(error: &Error, is_json: bool) -> ExitStatus {
    let error = redact_error(error);
    if is_json {
        console::print_json_error(&error);
    }
    console::print_error(None, &error);
    if error.kind() == ErrorKind::Usage { ExitStatus::UsageError } else { ExitStatus::Failure }
}

/// Prints `error` with its URLs redacted, because clap quotes an invalid value, which may contain a secret.
fn report_usage_error(error: &clap::Error) -> ExitStatus {
    let message = redact_message(&error.to_string());
    if is_json_requested() {
        let cause = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        console::print_json_error(&Error::usage(cause));
    }
    stdio::print_diagnostic(message.trim_end());
    ExitStatus::UsageError
}

/// Returns the value of `--json` for arguments that clap has rejected.
fn is_json_requested() -> bool {
    let json_flag = clap::Arg::new("json").long("json").action(clap::ArgAction::SetTrue);
    let command = add_environment_variables(clap::Command::new("s3unpack").arg(json_flag));
    let arguments = std::env::args_os().filter(|argument| argument == "--json").take(1);
    command.no_binary_name(true).try_get_matches_from(arguments).is_ok_and(|matches| matches.get_flag("json"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::environment::format_arguments;

    #[test]
    fn options_keep_their_names_variables_and_defaults() {
        let command = add_environment_variables(Cli::command());
        let mut names = vec!["expand", "ls", "cat", "verify", "worker", "completions"];
        names.extend(cfg!(feature = "tables").then_some("ddl"));
        names.extend(cfg!(feature = "query").then_some("query"));
        for name in names {
            insta::assert_snapshot!(name, format_arguments(command.find_subcommand(name).unwrap()));
        }
    }
}
