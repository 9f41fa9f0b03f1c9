//! Executes the steps of a sequence with the real engine. At most one run is paused at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aws_config::{Region, SdkConfig};
use aws_sdk_s3::config::{Credentials, SharedCredentialsProvider};
use aws_smithy_runtime_api::client::http::{SharedHttpConnector, http_client_fn};
use parking_lot::Mutex;
use s3unpack::{ArchiveReport, Control, Event, Job, Options, Report, Result, Shard, Trigger};
use s3unpack_engine::{Engine, JobConfig};
use s3unpack_store::{Connector, StoreOptions};
use s3unpack_tables::ConversionSink;
use s3unpack_tables::OutputFormat;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::archive::{BUCKET, CSV_LINE_LEN, DEST_PREFIX, SOURCE_PREFIX, Source};
use super::client::{ENDPOINT_URL, InProcessConnector, RequestProgress, RunClient};
use super::report_rules::check_finished_run;
use super::state::{Model, Violation};
use super::state_rules::check_idle_state;
use super::step::{FaultKind, MemberFilter, RunOptions, RunSpec, Step, TriggerSpec};
use crate::support::MIB;

/// With this budget, an output above 5 MiB is a multipart upload.
const MEMORY_BUDGET: u64 = 64 * MIB as u64;
/// The timeout of one sequence. Only a run that hangs reaches it.
const SEQUENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// A run with a delayed request counts as blocked when it has sent no other request for this long.
const IDLE_INTERVAL: Duration = Duration::from_millis(10);

pub struct SequenceResult {
    pub counters: BTreeMap<&'static str, u64>,
    pub trace: Vec<String>,
    violation: Option<Violation>,
}

impl SequenceResult {
    pub fn get_violated_rule(&self) -> Option<&'static str> {
        self.violation.as_ref().map(|violation| violation.rule)
    }
}

/// An engine that executes one run at a time. It is reused, because creating its clients takes longer than a run.
struct EngineSlot {
    engine: Engine,
    connector: InProcessConnector,
}

impl EngineSlot {
    fn new() -> Self {
        let connector = InProcessConnector::default();
        let shared_connector = SharedHttpConnector::new(connector.clone());
        let sdk_config = SdkConfig::builder()
            .credentials_provider(SharedCredentialsProvider::new(Credentials::new("test", "test", None, None, "model")))
            .region(Region::from_static("us-east-1"))
            .http_client(http_client_fn(move |_, _| shared_connector.clone()))
            .build();
        let options = StoreOptions { endpoint_url: Some(ENDPOINT_URL.into()), ..StoreOptions::default() };
        let engine =
            Engine::new(Connector::with_sdk_config(options, sdk_config).unwrap(), Some(MEMORY_BUDGET)).unwrap();
        Self { engine, connector }
    }
}

pub struct Driver {
    runtime: Runtime,
    /// `slots[1]` is used while the run in `slots[0]` is paused.
    slots: [EngineSlot; 2],
}

struct PausedRun {
    task: JoinHandle<()>,
    resume: CancellationToken,
}

struct StepSequence<'a> {
    slots: &'a [EngineSlot; 2],
    model: Arc<Mutex<Model>>,
    rng: fastrand::Rng,
    paused_run: Option<PausedRun>,
}

impl Driver {
    pub fn new() -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { runtime, slots: [EngineSlot::new(), EngineSlot::new()] }
    }

    /// Executes `steps` up to the first violation. `seed` determines the reordering of requests.
    pub fn run_sequence(&self, seed: u64, steps: &[Step]) -> SequenceResult {
        let model = Arc::new(Mutex::new(Model::default()));
        let rng = fastrand::Rng::with_seed(seed);
        let sequence = StepSequence { slots: &self.slots, model: Arc::clone(&model), rng, paused_run: None };
        let result = self.runtime.block_on(async { tokio::time::timeout(SEQUENCE_TIMEOUT, sequence.run(steps)).await });
        let mut model = model.lock();
        let trace = std::mem::take(&mut model.trace);
        assert!(result.is_ok(), "seed {seed} did not end within {SEQUENCE_TIMEOUT:?}:\n{}", trace.join("\n"));
        SequenceResult { counters: model.counters.clone(), trace, violation: model.first_violation.take() }
    }
}

impl StepSequence<'_> {
    async fn run(mut self, steps: &[Step]) {
        for step in steps.iter().chain([&Step::Resume]) {
            match step {
                Step::Run(spec) => self.execute_run(*spec).await,
                Step::Resume => self.resume_paused_run().await,
                _ => execute_client_action(&mut self.model.lock(), step),
            }
            if self.paused_run.as_ref().is_some_and(|run| run.resume.is_cancelled()) {
                self.resume_paused_run().await;
            }
            let mut model = self.model.lock();
            if !model.has_active_run() {
                let result = check_idle_state(&model);
                model.record_result(result);
            }
            if model.first_violation.is_some() {
                break;
            }
        }
        self.resume_paused_run().await;
    }

    async fn resume_paused_run(&mut self) {
        if let Some(run) = self.paused_run.take() {
            run.resume.cancel();
            run.task.await.unwrap();
        }
    }

    async fn execute_run(&mut self, mut spec: RunSpec) {
        if self.paused_run.is_some() {
            spec.fault = spec.fault.filter(|fault| !matches!(fault.kind, FaultKind::Pause | FaultKind::Delay));
        }
        let run_id = self.model.lock().start_run(spec);
        count_run(&mut self.model.lock());
        let client = Arc::new(RunClient {
            model: Arc::clone(&self.model),
            run_id,
            spec,
            stop: CancellationToken::new(),
            blocked: CancellationToken::new(),
            resume: self.paused_run.as_ref().map(|run| run.resume.clone()).unwrap_or_default(),
            progress: Mutex::new(RequestProgress { rng: self.rng.fork(), counted_requests: 0, total_requests: 0 }),
        });
        let slot = &self.slots[usize::from(self.paused_run.is_some())];
        slot.connector.set_run_client(Arc::clone(&client));
        let mut task = tokio::spawn(run_job(slot.engine.clone(), Arc::clone(&client)));
        tokio::select! {
            result = &mut task => result.unwrap(),
            () = client.blocked.cancelled() => {
                wait_until_idle(&client).await;
                self.paused_run = Some(PausedRun { task, resume: client.resume.clone() });
            }
        }
    }
}

async fn wait_until_idle(client: &RunClient) {
    let mut previous_count = 0;
    loop {
        let request_count = client.progress.lock().total_requests;
        if request_count == previous_count {
            return;
        }
        previous_count = request_count;
        tokio::time::sleep(IDLE_INTERVAL).await;
    }
}

fn execute_client_action(model: &mut Model, step: &Step) {
    match *step {
        Step::Upload(source, ref archive) => {
            model.increment_counter(if archive.is_corrupt {
                "step: upload of a corrupt version"
            } else {
                "step: upload"
            });
            model.upload_archive(source, archive);
        }
        Step::Revert(source, index) => {
            let Some(uploads) = model.uploads.get(&source) else { return };
            let version = Arc::clone(&uploads[index % uploads.len()]);
            model.increment_counter("step: revert");
            model.upload_version(source, version);
        }
        Step::DeleteSource(source) => {
            model.increment_counter("step: delete source");
            model.delete_source(source);
        }
        Step::ConsumeOutput(selected_index) => {
            let keys: Vec<_> = model.objects.keys().cloned().collect();
            for (index, key) in keys.iter().enumerate() {
                if selected_index.is_none_or(|selected_index| selected_index % keys.len() == index) {
                    model.increment_counter("step: consume output");
                    model.consume_output(key);
                }
            }
        }
        Step::PutForeignObject { source, layout, output_index, is_equal } => {
            model.increment_counter("step: put foreign object");
            model.put_foreign_object(source, layout, output_index, is_equal);
        }
        Step::Run(_) | Step::Resume => unreachable!("{step:?} is not an action of a client"),
    }
}

/// Increments the counters that describe the latest run.
fn count_run(model: &mut Model) {
    let (run, earlier_runs) = model.runs.split_last().unwrap();
    let spec = run.spec;
    let current_etag = spec.source.and_then(|source| model.current_versions.get(&source)).map(|version| &version.etag);
    let counters = [
        ("run: request", spec.trigger == TriggerSpec::Request),
        ("run: continuation", spec.trigger == TriggerSpec::Continuation),
        ("run: event", spec.is_event()),
        ("run: late event", run.event_etag.is_some() && run.event_etag.as_ref() != current_etag),
        ("run: prefix", spec.source.is_none()),
        ("run: shard", spec.shard_index.is_some()),
        ("run: concurrent", !run.is_isolated),
        ("run: changed options", earlier_runs.last().is_some_and(|earlier| earlier.spec.options != spec.options)),
    ];
    for (name, _) in counters.into_iter().filter(|(_, applies)| *applies) {
        model.increment_counter(name);
    }
}

fn build_job_config(run_options: RunOptions) -> Result<JobConfig> {
    let layout = run_options.layout;
    let mut options = Options::default();
    match run_options.filter {
        MemberFilter::None => {}
        MemberFilter::Include => options.read.include.push(MemberFilter::GLOB.into()),
        MemberFilter::Exclude => options.read.exclude.push(MemberFilter::GLOB.into()),
    }
    options.read.nested = layout.is_nested.into();
    options.write.key_template = layout.key_template.map(String::from);
    options.write.overwrite = run_options.overwrite;
    options.write.prune = run_options.prune;
    options.write.delete_source = run_options.delete_source;
    options.convert.to = layout.is_gzip.then_some(OutputFormat::Gzip);
    options.convert.split_size = layout.split_row_count.map(|row_count| ((row_count + 1) * CSV_LINE_LEN) as u64);
    JobConfig::new(options.read, options.write, Arc::new(ConversionSink::new(options.convert)?))
}

fn build_job(spec: RunSpec, event_etag: Option<String>) -> Job {
    let source_url = spec.source.map_or_else(|| format!("s3://{BUCKET}/{SOURCE_PREFIX}"), Source::to_url);
    let mut job = Job::new(source_url.parse().unwrap(), format!("s3://{BUCKET}/{DEST_PREFIX}").parse().unwrap());
    job.source_prefix = spec.has_source_prefix.then(|| SOURCE_PREFIX.parse().unwrap());
    job.shard = spec.shard_index.map(|index| Shard::new(index, 2).unwrap());
    job.trigger = match spec.trigger {
        TriggerSpec::Request => Trigger::Request,
        TriggerSpec::Continuation => Trigger::Continuation,
        TriggerSpec::EventWithoutEtag | TriggerSpec::Event { .. } => {
            Trigger::Event { etag: event_etag, version_id: None }
        }
    };
    job
}

async fn run_job(engine: Engine, client: Arc<RunClient>) {
    let job = build_job(client.spec, client.model.lock().runs[client.run_id].event_etag.clone());
    let archive_reports: Arc<Mutex<Vec<ArchiveReport>>> = Arc::default();
    let observed_reports = Arc::clone(&archive_reports);
    let observer = move |event: Event<'_>| {
        if let Event::Archive(report) = event {
            observed_reports.lock().push(report.clone());
        }
    };
    let control = Control { stop: client.stop.clone(), observer: Some(Arc::new(observer)), ..Control::default() };
    let result: Result<Report> = match build_job_config(client.spec.options) {
        Ok(config) => engine.expand(&job, &config, &control).await,
        Err(error) => Err(error),
    };
    let mut model = client.model.lock();
    // A killed run is not active, and its report is discarded.
    if model.runs[client.run_id].is_active {
        check_finished_run(&mut model, client.run_id, &result, &archive_reports.lock());
    }
}
