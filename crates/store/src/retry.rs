//! The concurrency limits, stall timeouts and retry policy of store requests.
//!
//! Only `Transient` and `Throttled` errors are retried, and no concurrency permit is held during a backoff.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use s3unpack_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep, sleep_until};

use crate::backend::{Backend, ResponseProgress};
use crate::cancellation::Cancellation;
use crate::error::StoreError;
use crate::throttle::{Throttle, ThrottlePermit};
use crate::upload_limiter::UploadLimiter;

/// With exponential backoff up to `MAX_BACKOFF`, this allows about 30 s of transient failures.
const MAX_FAILURES: u32 = 14;
/// With exponential backoff up to `MAX_BACKOFF`, this allows about 90 s of throttling.
const MAX_THROTTLED_ATTEMPTS: u32 = 30;
/// An endpoint that has never responded is more likely misconfigured than overloaded, so it gets fewer attempts.
const MAX_FAILURES_BEFORE_FIRST_RESPONSE: u32 = 8;
const MAX_STALLS: u32 = 5;
const INITIAL_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// Twenty times S3's typical time to first byte. The timeout doubles after each stall of a request.
const STALL_TIMEOUT: Duration = Duration::from_secs(4);
const STALL_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The maximum interval between the keep-alive bytes of a CompleteMultipartUpload response.
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(60);
/// The maximum duration of an attempt that receives keep-alive bytes. S3 documents "several minutes".
const MAX_KEEP_ALIVE_DURATION: Duration = Duration::from_secs(30 * 60);

/// Selects a request's concurrency limit and stall timeout.
#[derive(Clone, Copy)]
pub(crate) enum RequestKind<'a> {
    Read,
    List,
    /// The next chunk of a response body that cannot be resumed.
    StreamChunk,
    Write,
    /// UploadPartCopy. `extra_timeout` is added to `STALL_TIMEOUT` to allow for the server-side copy.
    CopyPart {
        extra_timeout: Duration,
    },
    CreateUpload,
    /// CompleteMultipartUpload. It does not time out while `progress` reports keep-alive bytes.
    CompleteUpload {
        extra_timeout: Duration,
        progress: &'a ResponseProgress,
    },
}

/// Runs the requests of one backend.
#[derive(Clone)]
pub(crate) struct RequestScheduler {
    shared: Arc<SharedState>,
    cancellation: Option<Cancellation>,
    bypasses_throttle: bool,
}

struct SharedState {
    backend: Arc<dyn Backend>,
    upload_limiter: Arc<UploadLimiter>,
    read_throttle: Throttle,
    write_throttle: Throttle,
    /// Limits the requests that create or complete an upload, which must not be queued behind the PUTs of small
    /// members.
    multipart_throttle: Throttle,
    has_responded: AtomicBool,
}

impl RequestScheduler {
    pub fn new(backend: Arc<dyn Backend>, upload_limiter: Arc<UploadLimiter>, max_writes: usize) -> Self {
        let shared = SharedState {
            backend,
            upload_limiter,
            read_throttle: Throttle::new(max_writes / 2),
            write_throttle: Throttle::new(max_writes),
            multipart_throttle: Throttle::new(max_writes / 4),
            has_responded: AtomicBool::new(false),
        };
        Self { shared: Arc::new(shared), cancellation: None, bypasses_throttle: false }
    }

    pub fn with_cancellation(&self, cancellation: &Cancellation) -> Self {
        Self { cancellation: Some(cancellation.clone()), ..self.clone() }
    }

    pub fn with_priority(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), cancellation: None, bypasses_throttle: true }
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.shared.backend
    }

    pub fn upload_limiter(&self) -> &Arc<UploadLimiter> {
        &self.shared.upload_limiter
    }

    /// Calls `send_attempt` until it succeeds, fails permanently or exhausts its attempts.
    pub async fn send_request<T, F: Future<Output = Result<T>>>(
        &self,
        key: &str,
        kind: RequestKind<'_>,
        send_attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut retry_state = RetryState::new(self, key, kind);
        loop {
            let permit = retry_state.start_attempt().await?;
            let result = retry_state.run_with_timeout(send_attempt()).await;
            if let Some(value) = retry_state.finish_attempt(permit, result).await? {
                return Ok(value);
            }
        }
    }

    async fn run_unless_stopped<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        match &self.cancellation {
            Some(cancellation) => cancellation.run_unless_stopped(future).await,
            None => Ok(future.await),
        }
    }

    async fn wait_until_abandoned(&self) {
        match &self.cancellation {
            Some(cancellation) => cancellation.abandon.cancelled().await,
            None => pending().await,
        }
    }
}

/// Counts the failed attempts of one request.
pub(crate) struct RetryState<'a> {
    scheduler: &'a RequestScheduler,
    key: &'a str,
    kind: RequestKind<'a>,
    failure_count: u32,
    throttled_count: u32,
    stall_count: AtomicU32,
}

impl<'a> RetryState<'a> {
    pub fn new(scheduler: &'a RequestScheduler, key: &'a str, kind: RequestKind<'a>) -> Self {
        Self { scheduler, key, kind, failure_count: 0, throttled_count: 0, stall_count: AtomicU32::new(0) }
    }

    /// Waits for a concurrency permit. Returns `None` for a priority request, which needs no permit.
    pub async fn start_attempt(&self) -> Result<Option<ThrottlePermit<'a>>> {
        if self.scheduler.bypasses_throttle {
            return Ok(None);
        }
        let shared = &self.scheduler.shared;
        let throttle = match self.kind {
            RequestKind::Read | RequestKind::List | RequestKind::StreamChunk => &shared.read_throttle,
            RequestKind::Write | RequestKind::CopyPart { .. } => &shared.write_throttle,
            RequestKind::CreateUpload | RequestKind::CompleteUpload { .. } => &shared.multipart_throttle,
        };
        self.scheduler.run_unless_stopped(throttle.acquire_permit()).await.map(Some)
    }

    /// Awaits `future`. Returns `Transient` if it stalls, and `Stopped` if the job's requests are abandoned.
    pub async fn run_with_timeout<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            result = future => result,
            () = self.scheduler.wait_until_abandoned() => Err(Cancellation::build_stopped_error()),
            timeout = self.wait_for_stall() => {
                self.stall_count.fetch_add(1, Relaxed);
                Err(StoreError::Stalled { timeout }.with_url(self.scheduler.backend().url(self.key)))
            }
        }
    }

    /// Resolves, with the elapsed time, once the attempt counts as stalled.
    async fn wait_for_stall(&self) -> Duration {
        let start_time = Instant::now();
        let base_timeout = match self.kind {
            RequestKind::Read | RequestKind::Write | RequestKind::CreateUpload => STALL_TIMEOUT,
            RequestKind::List => 3 * STALL_TIMEOUT,
            RequestKind::StreamChunk => 30 * STALL_TIMEOUT,
            RequestKind::CopyPart { extra_timeout } | RequestKind::CompleteUpload { extra_timeout, .. } => {
                STALL_TIMEOUT + extra_timeout
            }
        };
        let multiplier = 1 << self.stall_count.load(Relaxed);
        sleep_until(start_time + base_timeout * multiplier).await;
        loop {
            // On a slow network a request is delayed by the request bodies in flight, which is not a stall.
            let timeout = (base_timeout + self.scheduler.upload_limiter().estimate_drain_time()) * multiplier;
            if start_time.elapsed() >= timeout && !self.is_receiving_keep_alive(start_time) {
                return start_time.elapsed();
            }
            sleep(STALL_POLL_INTERVAL).await;
        }
    }

    fn is_receiving_keep_alive(&self, start_time: Instant) -> bool {
        let RequestKind::CompleteUpload { progress, .. } = self.kind else { return false };
        // Activity before `start_time` belongs to an earlier attempt.
        let is_recent = |time: Instant| time >= start_time && time.elapsed() < KEEP_ALIVE_TIMEOUT;
        progress.last_activity().is_some_and(is_recent) && start_time.elapsed() < MAX_KEEP_ALIVE_DURATION
    }

    /// Resets the count of transient failures. A read calls this after an attempt that delivered bytes.
    pub fn reset_failure_count(&mut self) {
        self.failure_count = 0;
    }

    /// Returns the request's final result, or waits for the backoff and returns `None` if it must be retried.
    pub async fn finish_attempt<T>(
        &mut self,
        permit: Option<ThrottlePermit<'_>>,
        result: Result<T>,
    ) -> Result<Option<T>> {
        let error_kind = result.as_ref().err().map(Error::kind);
        if let Some(permit) = permit {
            permit.release(error_kind == Some(ErrorKind::Throttled));
        }
        let has_responded = &self.scheduler.shared.has_responded;
        match error_kind {
            Some(ErrorKind::Transient) => self.failure_count += 1,
            Some(ErrorKind::Throttled) => self.throttled_count += 1,
            _ => {
                has_responded.store(true, Relaxed);
                return result.map(Some);
            }
        }
        let max_failures = if has_responded.load(Relaxed) { MAX_FAILURES } else { MAX_FAILURES_BEFORE_FIRST_RESPONSE };
        let attempt_count = self.failure_count + self.throttled_count;
        if self.failure_count >= max_failures
            || self.throttled_count >= MAX_THROTTLED_ATTEMPTS
            || self.stall_count.load(Relaxed) >= MAX_STALLS
        {
            let add_context = |error: Error| error.with_context(format_args!("failed after {attempt_count} attempts"));
            return result.map(Some).map_err(add_context);
        }
        let backoff = (INITIAL_BACKOFF * (1 << (attempt_count - 1).min(16))).min(MAX_BACKOFF);
        let jittered_backoff = backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
        let retry_after = result.err().and_then(|error| error.retry_after()).unwrap_or_default();
        self.scheduler.run_unless_stopped(sleep(jittered_backoff.max(retry_after))).await?;
        Ok(None)
    }
}
