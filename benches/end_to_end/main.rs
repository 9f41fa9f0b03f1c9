//! Runs `run.py` on the release binary. For its options, run `cargo bench --bench end_to_end -- --help`.

use std::process::{Command, exit};

fn main() {
    // `cargo test --all-targets` also runs this target, with a debug binary and without `--bench`.
    if !std::env::args().any(|arg| arg == "--bench") {
        return;
    }
    let status = Command::new("python3")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/end_to_end/run.py"))
        .args(["--bin", env!("CARGO_BIN_EXE_s3unpack")])
        .args(std::env::args().skip(1).filter(|arg| arg != "--bench"))
        .status()
        .expect("failed to start python3, which the benchmark requires");
    exit(status.code().unwrap_or(1));
}
