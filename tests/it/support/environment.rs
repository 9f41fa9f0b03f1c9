//! The environment variables that describe the test servers.

use std::env;

/// Returns the access key and the secret key for the test servers. Both default to a dummy value.
pub fn get_credentials() -> (String, String) {
    let get_key = |variable_name| env::var(variable_name).unwrap_or_else(|_| "local-test-key".into());
    (get_key("S3UNPACK_TEST_ACCESS_KEY"), get_key("S3UNPACK_TEST_SECRET_KEY"))
}

/// Returns a variable that `.ci/services.sh` exports, such as `S3UNPACK_TEST_MOTO` or `S3UNPACK_TEST_PYTHON`.
///
/// # Panics
///
/// Panics if the variable is not set.
pub fn get_service_variable(variable_name: &str) -> String {
    env::var(variable_name).unwrap_or_else(|_| panic!("{variable_name} is not set: see .ci/services.sh"))
}
