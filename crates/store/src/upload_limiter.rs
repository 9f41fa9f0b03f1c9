//! Limits the request bodies in flight to about one second of upload throughput.
//!
//! A larger window would not increase throughput on a slow network. It would also discard more data on cancellation,
//! because parts that share the bandwidth all complete late. The measured throughput also bounds the stall timeout of
//! an upload that is making progress.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// No throughput is known during this period after the first upload, so only the fixed limits apply.
const WARM_UP_PERIOD: Duration = Duration::from_millis(300);
/// The period over which throughput is averaged.
const RATE_PERIOD: Duration = Duration::from_secs(2);
const MIN_WINDOW_BYTES: u64 = 24 << 20;
/// The lowest throughput that the stall timeout assumes.
const MIN_BYTES_PER_SECOND: f64 = 128e3;

/// Limits the number and total size of the request bodies in flight.
pub struct UploadLimiter {
    max_permits: usize,
    max_bytes: u64,
    state: Mutex<LimiterState>,
    capacity_available: Condvar,
}

struct LimiterState {
    permit_count: usize,
    bytes_in_flight: u64,
    /// The time of the first upload after the last idle period.
    measurement_start: Instant,
    last_release_time: Option<Instant>,
    /// The completion time and size of each upload in the last `RATE_PERIOD`.
    recent_uploads: VecDeque<(Instant, u64)>,
    recent_bytes: u64,
    peak_bytes_per_second: f64,
}

impl LimiterState {
    /// Discards expired samples, and returns the throughput in bytes per second.
    fn measure_rate(&mut self, now: Instant) -> f64 {
        while let Some((_, size)) = self.recent_uploads.pop_front_if(|(time, _)| now - *time > RATE_PERIOD) {
            self.recent_bytes -= size;
        }
        self.recent_bytes as f64 / (now - self.measurement_start).clamp(WARM_UP_PERIOD, RATE_PERIOD).as_secs_f64()
    }

    fn has_capacity_for(&mut self, size: u64, max_bytes: u64) -> bool {
        let now = Instant::now();
        if self.permit_count == 0 && self.last_release_time.is_none_or(|time| now - time > RATE_PERIOD) {
            self.measurement_start = now;
            self.peak_bytes_per_second = 0.0;
        }
        let is_warming_up = now - self.measurement_start < WARM_UP_PERIOD;
        let window_bytes = if is_warming_up { u64::MAX } else { MIN_WINDOW_BYTES.max(self.measure_rate(now) as u64) };
        self.bytes_in_flight == 0 || self.bytes_in_flight + size <= window_bytes.min(max_bytes)
    }
}

impl UploadLimiter {
    /// Creates a limiter for up to `max_permits` bodies of `max_bytes` in total. A body larger than `max_bytes` is
    /// admitted only when no other bytes are in flight.
    pub fn new(max_permits: usize, max_bytes: u64) -> Arc<Self> {
        let state = LimiterState {
            permit_count: 0,
            bytes_in_flight: 0,
            measurement_start: Instant::now(),
            last_release_time: None,
            recent_uploads: VecDeque::new(),
            recent_bytes: 0,
            peak_bytes_per_second: 0.0,
        };
        Arc::new(Self { max_permits, max_bytes, state: Mutex::new(state), capacity_available: Condvar::new() })
    }

    /// Blocks the thread until a body of `size` bytes can be sent.
    pub fn acquire(self: &Arc<Self>, size: u64) -> UploadPermit {
        let mut state = self.state.lock();
        while state.permit_count >= self.max_permits || !state.has_capacity_for(size, self.max_bytes) {
            self.capacity_available.wait(&mut state);
        }
        state.permit_count += 1;
        state.bytes_in_flight += size;
        UploadPermit { limiter: Arc::clone(self), size }
    }

    /// Returns the time that the bodies in flight need at a quarter of the peak throughput.
    pub(crate) fn estimate_drain_time(&self) -> Duration {
        let state = self.state.lock();
        let bytes_per_second = (state.peak_bytes_per_second / 4.0).max(MIN_BYTES_PER_SECOND);
        Duration::from_secs_f64(state.bytes_in_flight as f64 / bytes_per_second)
    }
}

/// Reserves capacity for one request body until it is dropped.
pub struct UploadPermit {
    limiter: Arc<UploadLimiter>,
    size: u64,
}

impl Drop for UploadPermit {
    fn drop(&mut self) {
        let limiter = &self.limiter;
        let mut state = limiter.state.lock();
        let now = Instant::now();
        state.permit_count -= 1;
        state.bytes_in_flight -= self.size;
        state.last_release_time = Some(now);
        state.recent_uploads.push_back((now, self.size));
        state.recent_bytes += self.size;
        state.peak_bytes_per_second = state.measure_rate(now).max(state.peak_bytes_per_second);
        // Waking the decoder threads costs more than sending a small body, so notify only when a quarter of
        // `max_permits` and of `max_bytes` is free.
        let should_notify =
            state.permit_count <= limiter.max_permits / 4 * 3 && state.bytes_in_flight <= limiter.max_bytes / 4 * 3;
        drop(state);
        if should_notify {
            limiter.capacity_available.notify_all();
        }
    }
}
