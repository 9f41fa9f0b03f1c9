//! An adaptive limit on concurrent requests, which is adjusted according to the fraction of responses that report
//! throttling.

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

const MIN_LIMIT: usize = 2;
/// The minimum number of responses from which the throttled fraction is estimated.
const MIN_SAMPLE_SIZE: usize = 32;
/// While S3 repartitions a prefix it throttles a few requests at any rate, so lowering the limit for this fraction
/// would only reduce throughput.
const MAX_THROTTLED_FRACTION: f64 = 0.1;

pub(crate) struct Throttle {
    semaphore: Semaphore,
    state: Mutex<ThrottleState>,
}

struct ThrottleState {
    max_limit: usize,
    limit: usize,
    /// The number of permits that exceed `limit` after a decrease. They are discarded instead of being reissued.
    excess_permit_count: usize,
    /// Incremented by each decrease, so that responses to earlier requests do not cause a second decrease.
    generation: u64,
    response_count: usize,
    throttled_count: usize,
}

impl ThrottleState {
    /// Records one response, and returns the number of permits to add.
    fn record_response(&mut self, is_throttled: bool) -> usize {
        self.response_count += 1;
        self.throttled_count += usize::from(is_throttled);
        if self.response_count < self.limit.max(MIN_SAMPLE_SIZE) {
            return 0;
        }
        let throttled_fraction = self.throttled_count as f64 / self.response_count as f64;
        self.response_count = 0;
        self.throttled_count = 0;
        if throttled_fraction > MAX_THROTTLED_FRACTION {
            let new_limit = ((self.limit as f64 * (1.0 - throttled_fraction).max(0.25)) as usize).max(MIN_LIMIT);
            self.excess_permit_count += self.limit - new_limit;
            self.limit = new_limit;
            self.generation += 1;
            return 0;
        }
        let increase = (self.limit / 16).max(1).min(self.max_limit - self.limit);
        self.limit += increase;
        increase
    }
}

impl Throttle {
    pub fn new(max_limit: usize) -> Self {
        let max_limit = max_limit.max(MIN_LIMIT);
        let state = ThrottleState {
            max_limit,
            limit: max_limit,
            excess_permit_count: 0,
            generation: 0,
            response_count: 0,
            throttled_count: 0,
        };
        Self { semaphore: Semaphore::new(max_limit), state: Mutex::new(state) }
    }

    pub async fn acquire_permit(&self) -> ThrottlePermit<'_> {
        loop {
            let permit = self.semaphore.acquire().await.expect("the semaphore is never closed");
            let mut state = self.state.lock();
            if state.excess_permit_count == 0 {
                return ThrottlePermit { throttle: self, generation: state.generation, _permit: permit };
            }
            state.excess_permit_count -= 1;
            permit.forget();
        }
    }
}

/// Permits one request in flight.
pub(crate) struct ThrottlePermit<'a> {
    throttle: &'a Throttle,
    generation: u64,
    _permit: SemaphorePermit<'a>,
}

impl ThrottlePermit<'_> {
    /// Releases the permit and records whether its request was throttled.
    pub fn release(self, is_throttled: bool) {
        let mut state = self.throttle.state.lock();
        if state.generation == self.generation {
            self.throttle.semaphore.add_permits(state.record_response(is_throttled));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the limit after 200 rounds, in each of which the store throttles `count_throttled(limit)` requests.
    fn simulate_final_limit(count_throttled: impl Fn(usize) -> usize) -> usize {
        let mut state = Throttle::new(256).state.into_inner();
        for _ in 0..200 {
            let request_count = state.limit;
            for index in 0..request_count {
                state.record_response(index < count_throttled(request_count));
            }
        }
        state.limit
    }

    #[test]
    fn limit_converges_to_the_concurrency_that_the_store_accepts() {
        assert!((35..=50).contains(&simulate_final_limit(|request_count| request_count.saturating_sub(40))));
    }

    #[test]
    fn five_percent_throttling_does_not_lower_the_limit() {
        assert_eq!(simulate_final_limit(|request_count| request_count / 20), 256);
    }
}
