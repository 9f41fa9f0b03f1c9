//! The binary of the command-line interface.

use std::process::ExitCode;

fn main() -> ExitCode {
    s3unpack::cli::main()
}
