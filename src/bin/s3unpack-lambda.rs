//! The Lambda function's binary, which is packaged as `bootstrap`.

use std::process::ExitCode;

fn main() -> std::io::Result<ExitCode> {
    s3unpack_engine::descriptors::reserve_descriptors();
    Ok(tokio::runtime::Runtime::new()?.block_on(s3unpack::lambda::serve_invocations()))
}
