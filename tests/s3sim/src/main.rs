//! Runs the simulator for the benchmarks: prints its endpoint, and serves requests until standard input is closed.

use std::io;

fn main() -> io::Result<()> {
    let server = s3sim::MockServer::start_for_benchmarks()?;
    println!("{}", server.endpoint());
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
