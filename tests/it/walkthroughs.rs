//! Runs the commands of the walkthroughs in `docs/query.md`, and compares their output with the page.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::json;

use crate::support::fixtures::build_zip;
use crate::support::*;

const QUERY_PAGE: &str = include_str!("../../docs/query.md");

/// Runs the first `console` block below `heading`, in `working_directory`.
fn run_walkthrough(heading: &str, bucket: &TestBucket, working_directory: &Path) {
    let (_, section) = QUERY_PAGE.split_once(heading).unwrap();
    let (block, _) = section.split_once("```console").unwrap().1.split_once("\n```").unwrap();
    let block = block.replace("https://api.example.com", &bucket.endpoint());
    let s3unpack = TestCommand::from_s3unpack_binary().into_command();
    for step in block.split("\n$ ").skip(1) {
        let lines: Vec<_> = step.lines().collect();
        // The continuation lines of a command are indented.
        let command_line_count = 1 + lines[1..].iter().take_while(|line| line.starts_with(' ')).count();
        let (command_lines, expected_lines) = lines.split_at(command_line_count);
        let script = format!("s3unpack() {{ \"$BINARY\" \"$@\"; }}\n{}", command_lines.join("\n"));
        let shell = TestCommand::new("sh").with_endpoint(&bucket.endpoint()).env("BINARY", s3unpack.get_program());
        let stdout = shell.current_dir(working_directory).args(["-c", &script]).assert_success().get_stdout_text();
        assert_eq!(stdout.lines().collect::<Vec<_>>(), expected_lines, "{script}");
    }
}

#[test]
fn zip_to_csv_walkthrough_prints_the_documented_output() {
    let bucket = TestBucket::create_simulated();
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("examples")).unwrap();
    std::fs::write(directory.path().join("examples/orders.zip"), include_bytes!("../../examples/orders.zip")).unwrap();
    run_walkthrough("### From a zip to results.csv", &bucket, directory.path());
    assert!(bucket.server().get_object("lake", "orders/2026-03.parquet").is_some());
    assert!(directory.path().join("results.csv").is_file());
}

#[test]
fn date_range_walkthrough_prints_the_documented_output() {
    let reports = "reported,district,offence\n1/1/06 0:00,3,Burglary\n1/2/06 9:15,3,Fraud\n1/19/06 23:59,5,Vandalism\n\
        1/20/06 0:00,2,Petty theft\n1/21/06 1:00,3,\"Burglary, vehicle\"\n1/21/06 23:30,5,Vandalism\n\
        1/22/06 0:00,1,Fraud\n11/21/06 1:00,2,Arson\n";
    let bucket = TestBucket::create_simulated();
    let directory = tempfile::tempdir().unwrap();
    bucket.server().put_object("drop", "2006.zip", build_zip([("README.txt", "Reports"), ("reports.csv", reports)]));
    run_walkthrough("### Crime reports in a range of dates", &bucket, directory.path());
}

#[test]
fn api_polling_walkthrough_prints_the_documented_output() {
    let bucket = TestBucket::create_simulated();
    let directory = tempfile::tempdir().unwrap();
    let positions = [("2026-03-01T08:00:00Z", 60.17183), ("2026-03-01T08:05:00Z", 60.19861)];
    let poll_count = AtomicUsize::new(0);
    let api_handler = Fault::from_handler(move |_, _| {
        let (time, latitude) = positions[poll_count.fetch_add(1, Relaxed)];
        let trains = json!([
            {"train": 45, "seen": time, "location": {"lat": latitude, "lon": 24.94142}},
            {"train": 107, "seen": time, "location": {"lat": 61.49852, "lon": 23.77349}},
        ]);
        Response::from_text(200, trains.to_string()).with_header("content-type", "application/json")
    });
    let matcher = RequestMatcher::match_any().with_predicate(|_, request| request.bucket == "v1");
    bucket.server().inject_fault(matcher.without_match_limit(), api_handler);
    run_walkthrough("### Train positions from an API", &bucket, directory.path());
    assert_eq!(bucket.server().list_keys("lake", "trains/").len(), 2);
}
