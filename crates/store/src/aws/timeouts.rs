//! The timeouts and retry policies of AWS clients. S3 clients do not use them: `Store` times out and retries their
//! requests.

use std::time::Duration;

use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::config::retry::{RetryPartition, TokenBucket};

/// The SDK's default connect timeout, which allows for one retransmitted SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(3100);
/// The timeout is short, so that a Lambda function can report a failed notification or continuation before its
/// deadline.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);
/// The SDK's default number of attempts per call.
const DEFAULT_ATTEMPT_COUNT: u32 = 3;
/// Covers the backoff between `DEFAULT_ATTEMPT_COUNT` attempts.
const MAX_TOTAL_BACKOFF: Duration = Duration::from_secs(5);

/// Glue can throttle for longer than the duration of three attempts (about 2 s).
const CATALOG_ATTEMPT_COUNT: u32 = 10;
const CATALOG_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(30);
/// Covers the backoff between `CATALOG_ATTEMPT_COUNT` throttled attempts, which is at most 111 s.
const CATALOG_OPERATION_TIMEOUT: Duration = Duration::from_secs(180);

/// Returns the timeouts for a call whose response the service delays by up to `server_wait`, such as a long poll.
pub fn build_timeout_config(server_wait: Duration) -> TimeoutConfig {
    let attempt_timeout = server_wait + ATTEMPT_TIMEOUT;
    build_timeouts(attempt_timeout, attempt_timeout * DEFAULT_ATTEMPT_COUNT + MAX_TOTAL_BACKOFF)
}

/// Returns a retry partition without a quota. The SDK's default quota ends all retries of a service after about 100
/// throttled attempts, regardless of a call's `max_attempts`.
pub fn build_unlimited_retry_partition() -> RetryPartition {
    RetryPartition::custom("s3unpack").token_bucket(TokenBucket::unlimited()).build()
}

pub(crate) fn apply_catalog_retry_policy(config: SdkConfig) -> SdkConfig {
    let retry_config = config.retry_config().cloned().unwrap_or_else(RetryConfig::standard);
    let attempt_count = retry_config.max_attempts().max(CATALOG_ATTEMPT_COUNT);
    config
        .into_builder()
        .retry_config(retry_config.with_max_attempts(attempt_count))
        .timeout_config(build_timeouts(CATALOG_ATTEMPT_TIMEOUT, CATALOG_OPERATION_TIMEOUT))
        .build()
}

fn build_timeouts(attempt_timeout: Duration, operation_timeout: Duration) -> TimeoutConfig {
    TimeoutConfig::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .operation_attempt_timeout(attempt_timeout)
        .operation_timeout(operation_timeout)
        .build()
}
