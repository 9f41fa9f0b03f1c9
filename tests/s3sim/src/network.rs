//! The network between a client and S3: latency, bandwidth limits, request throttling and traffic counters.

use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::operation::Operation;

/// The transfer time that is not throttled after an idle period. It models socket buffers.
const BURST_DURATION: Duration = Duration::from_millis(10);
/// A delay below this duration is accumulated instead of slept, because `sleep` is imprecise.
const MIN_SLEEP_DURATION: Duration = Duration::from_millis(2);

/// The latency and bandwidth of the network. A value of 0 means no delay or no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct NetworkConfig {
    /// The time to the first byte of a read, in milliseconds.
    pub read_ms: f64,
    /// The time to the response to a write, in milliseconds.
    pub write_ms: f64,
    /// The bandwidth of one connection, and of a server-side copy, in MB/s.
    pub connection_mb_s: f64,
    /// The total bandwidth of all connections in each direction, in MB/s.
    pub link_mb_s: f64,
    /// Writes above this rate are rejected with `SlowDown`.
    pub writes_per_s: f64,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Upload,
    Download,
}

#[derive(Default)]
pub struct Network(Mutex<NetworkState>);

#[derive(Default)]
struct NetworkState {
    config: NetworkConfig,
    request_count: u64,
    /// Indexed by [`Direction`].
    transferred_bytes: [u64; 2],
    /// Indexed by [`Direction`].
    busy_until: [Option<Instant>; 2],
    /// The time at which the token bucket for writes is full again.
    write_tokens_refilled_at: Option<Instant>,
}

fn compute_transfer_time(len: u64, mb_per_second: f64) -> Duration {
    Duration::try_from_secs_f64(len as f64 / (mb_per_second * 1e6)).unwrap_or_default()
}

impl NetworkState {
    /// Takes a token from a bucket whose capacity is one second of writes. Returns false if the bucket is empty.
    fn acquire_write_token(&mut self) -> bool {
        let Ok(token_interval) = Duration::try_from_secs_f64(1.0 / self.config.writes_per_s) else { return true };
        let now = Instant::now();
        let refilled_at = self.write_tokens_refilled_at.get_or_insert(now);
        let has_token = *refilled_at <= now + Duration::from_secs(1);
        if has_token {
            *refilled_at = (*refilled_at).max(now) + token_interval;
        }
        has_token
    }
}

impl Network {
    /// Applies `config` and sets the counters to 0.
    pub fn reset(&self, config: NetworkConfig) {
        *self.0.lock() = NetworkState { config, ..NetworkState::default() };
    }

    pub fn get_counters(&self) -> Value {
        let state = self.0.lock();
        let [bytes_in, bytes_out] = state.transferred_bytes;
        json!({"requests": state.request_count, "bytes_in": bytes_in, "bytes_out": bytes_out})
    }

    /// Counts a request and sleeps for its latency. Returns false if the request is throttled.
    pub fn admit_request(&self, operation: Operation) -> bool {
        let mut state = self.0.lock();
        state.request_count += 1;
        let is_admitted = !operation.is_write() || state.acquire_write_token();
        let latency_ms = if operation.is_write() { state.config.write_ms } else { state.config.read_ms };
        drop(state);
        sleep(Duration::from_secs_f64(latency_ms / 1e3));
        is_admitted
    }

    /// Sleeps for the duration of a server-side copy of `len` bytes.
    pub fn wait_for_copy(&self, len: u64) {
        let mb_per_second = self.0.lock().config.connection_mb_s;
        sleep(compute_transfer_time(len, mb_per_second));
    }

    pub fn start_transfer(&self, direction: Direction) -> NetworkTransfer<'_> {
        NetworkTransfer { network: self, direction, busy_until: Instant::now() }
    }
}

/// The transfer of one body, limited by the bandwidth of its connection and by the total bandwidth.
pub struct NetworkTransfer<'a> {
    network: &'a Network,
    direction: Direction,
    busy_until: Instant,
}

impl NetworkTransfer<'_> {
    /// Counts `len` bytes and sleeps until both bandwidth limits allow them.
    pub fn throttle_bytes(&mut self, len: usize) {
        let len = len as u64;
        let now = Instant::now();
        let earliest_start = now - BURST_DURATION;
        let mut state = self.network.0.lock();
        let config = state.config;
        state.transferred_bytes[self.direction as usize] += len;
        self.busy_until = self.busy_until.max(earliest_start) + compute_transfer_time(len, config.connection_mb_s);
        let link_busy_until = state.busy_until[self.direction as usize].get_or_insert(now);
        *link_busy_until = (*link_busy_until).max(earliest_start) + compute_transfer_time(len, config.link_mb_s);
        let delay = self.busy_until.max(*link_busy_until).saturating_duration_since(now);
        drop(state);
        if delay > MIN_SLEEP_DURATION {
            sleep(delay);
        }
    }
}
