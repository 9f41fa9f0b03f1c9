//! A stateful property test of the engine.
//!
//! A seed determines a sequence of uploads, runs, faults and actions of other clients. The real engine executes the
//! runs against the simulator. A model of the bucket checks every write when it is executed, every report when its run
//! ends, and the complete state after every step.
//!
//! | variable | effect |
//! |---|---|
//! | `S3UNPACK_MODEL_SEEDS` | The seeds, as `START..END` or one number. The default is `0..100` |
//! | `S3UNPACK_MODEL_SHRINK` | If set, the first failing sequence of each rule is reduced to fewer steps |
//!
//! A seed fixes the steps, but not the order of a run's concurrent requests, so a failure may need several attempts to
//! recur. Its report therefore includes the requests. `--nocapture` shows how often each step and outcome occurred.

mod archive;
mod client;
mod driver;
mod generator;
mod outputs;
mod report_rules;
mod state;
mod state_rules;
mod step;
mod write_rules;

use std::collections::BTreeMap;
use std::env;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use driver::{Driver, SequenceResult};
use generator::generate_steps;
use parking_lot::Mutex;
use step::Step;

const DEFAULT_SEEDS: Range<u64> = 0..100;
/// Exceeds the core count of a small machine, because a run sleeps while it waits for a lease or a retry.
const THREAD_COUNT: usize = 4;
const MAX_PRINTED_SEEDS: usize = 10;

/// The counters that the default seeds must increment. Otherwise the rules that depend on them are not tested.
const REQUIRED_COUNTERS: [&str; 34] = [
    "step: upload",
    "step: upload of a corrupt version",
    "step: revert",
    "step: delete source",
    "step: consume output",
    "step: put foreign object",
    "run: request",
    "run: continuation",
    "run: event",
    "run: late event",
    "run: prefix",
    "run: shard",
    "run: concurrent",
    "run: changed options",
    "fault: kill",
    "fault: stop",
    "fault: lost response",
    "fault: access denied",
    "fault: pause",
    "fault: delay",
    "outcome: success",
    "outcome: conflict",
    "outcome: corrupt",
    "outcome: source changed",
    "outcome: stopped",
    "outcome: resumed from a checkpoint",
    "outcome: waited for a lease",
    "outcome: output replaced",
    "outcome: output pruned",
    "outcome: output rolled back",
    "outcome: surplus split file deleted",
    "outcome: consumed output not restored",
    "outcome: source deleted",
    "outcome: multipart upload",
];

struct FailedSequence {
    seed: u64,
    steps: Vec<Step>,
    result: SequenceResult,
}

#[derive(Default)]
struct RunSummary {
    counters: BTreeMap<&'static str, u64>,
    failures_by_rule: BTreeMap<&'static str, Vec<FailedSequence>>,
}

fn parse_seed_range(text: &str) -> Range<u64> {
    let parse_seed = |seed: &str| seed.parse::<u64>().expect("S3UNPACK_MODEL_SEEDS must be START..END or a number");
    match text.split_once("..") {
        Some((start, end)) => parse_seed(start)..parse_seed(end),
        None => parse_seed(text)..parse_seed(text) + 1,
    }
}

fn run_sequences(seeds: Range<u64>) -> RunSummary {
    let next_seed = AtomicU64::new(seeds.start);
    let summary = Mutex::new(RunSummary::default());
    let run_worker = || {
        let driver = Driver::new();
        while let Some(seed) = Some(next_seed.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed)) {
            let steps = generate_steps(seed);
            let result = driver.run_sequence(seed, &steps);
            let mut summary = summary.lock();
            for (name, count) in &result.counters {
                *summary.counters.entry(name).or_default() += count;
            }
            if let Some(rule) = result.get_violated_rule() {
                summary.failures_by_rule.entry(rule).or_default().push(FailedSequence { seed, steps, result });
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..THREAD_COUNT {
            scope.spawn(run_worker);
        }
    });
    summary.into_inner()
}

/// Removes each step without which the sequence still violates the same rule.
fn shrink_sequence(failure: &mut FailedSequence) {
    let driver = Driver::new();
    for index in (0..failure.steps.len()).rev() {
        let mut steps = failure.steps.clone();
        steps.remove(index);
        let result = driver.run_sequence(failure.seed, &steps);
        if result.get_violated_rule() == failure.result.get_violated_rule() {
            failure.steps = steps;
            failure.result = result;
        }
    }
}

#[test]
fn random_sequences_preserve_the_invariants() {
    let seeds = env::var("S3UNPACK_MODEL_SEEDS").map_or(DEFAULT_SEEDS, |text| parse_seed_range(&text));
    let mut summary = run_sequences(seeds.clone());
    for (name, count) in &summary.counters {
        println!("{count:>8}  {name}");
    }
    for (rule, failures) in &mut summary.failures_by_rule {
        failures.sort_by_key(|failure| failure.result.trace.len());
        if env::var_os("S3UNPACK_MODEL_SHRINK").is_some() {
            shrink_sequence(&mut failures[0]);
        }
        let failed_seeds: Vec<_> = failures.iter().take(MAX_PRINTED_SEEDS).map(|failure| failure.seed).collect();
        println!("\n=== {} sequences violate \"{rule}\", among them the seeds {failed_seeds:?}", failures.len());
        println!("{}", failures[0].result.trace.join("\n"));
    }
    let violated_rules: Vec<_> = summary.failures_by_rule.keys().collect();
    assert!(violated_rules.is_empty(), "the seeds {seeds:?} violate {violated_rules:#?}");
    if seeds == DEFAULT_SEEDS {
        let missing: Vec<_> = REQUIRED_COUNTERS.iter().filter(|name| !summary.counters.contains_key(*name)).collect();
        assert!(missing.is_empty(), "the default seeds never reach {missing:?}");
    }
}
