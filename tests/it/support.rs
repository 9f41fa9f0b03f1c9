//! Shared code for the integration tests: test buckets, a runner for the binaries, and archive builders.
//!
//! | Variable | Effect |
//! |---|---|
//! | `S3UNPACK_TEST_ENDPOINT` | [`TestBucket::create`] uses the server at this URL instead of the simulator |
//! | `S3UNPACK_TEST_ACCESS_KEY`, `S3UNPACK_TEST_SECRET_KEY` | The credentials for that server |
//! | `S3UNPACK_TEST_BIN`, `S3UNPACK_TEST_LAMBDA_BIN` | The binaries to test instead of those that Cargo built |

mod bucket;
mod command;
mod constants;
mod environment;
mod expand_fixture;
mod files;
pub mod fixtures;
mod lambda_harness;
mod process;
mod queue;
mod remote_bucket;

pub use bucket::TestBucket;
pub use command::TestCommand;
pub use constants::{MIB, STATE_PREFIX};
pub use environment::{get_credentials, get_service_variable};
pub use expand_fixture::{ExpandFixture, match_request};
pub use files::{FileMap, assert_files_equal, build_file_map, exclude_files, merge_files, read_directory};
pub use lambda_harness::{LambdaHarness, build_s3_notification};
pub use process::{ProcessOutput, RunningProcess};
pub use queue::TestQueue;
pub use s3sim::{Fault, FaultHandle, LoggedRequest, MockServer, NetworkConfig, Operation, RequestMatcher, Response};
pub use s3unpack_core::ErrorKind;
