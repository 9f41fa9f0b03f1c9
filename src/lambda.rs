//! The Lambda function. One engine serves all invocations of the process.
//!
//! An event is acknowledged only if its jobs are finished, or a continuation or a Batch job has been accepted for them.

mod batch;
mod continuation;
mod function;
mod handler;
mod invocation;
mod locations;
#[cfg(feature = "athena")]
mod query;
mod settings;
mod telemetry;
mod work_item;

use std::process::ExitCode;

use lambda_runtime::{LambdaEvent, service_fn};
use s3unpack_core::Error;
use serde_json::json;
use serde_json::value::RawValue;
use tracing::Instrument;

use self::function::LambdaFunction;
use self::handler::{build_diagnostic, handle_event};
use self::settings::LambdaSettings;
use crate::redact::redact_error;

/// Handles invocations until Lambda ends the process.
pub async fn serve_invocations() -> ExitCode {
    telemetry::init_logging();
    let Ok(runtime_api) = std::env::var("AWS_LAMBDA_RUNTIME_API") else {
        eprintln!("error: AWS_LAMBDA_RUNTIME_API is not set\nhint: outside AWS Lambda, run s3unpack");
        return ExitCode::from(2);
    };
    match LambdaSettings::from_environment().and_then(LambdaFunction::new) {
        Ok(function) => {
            let handler = |event: LambdaEvent<Box<RawValue>>| {
                let span = tracing::error_span!("invocation", request_id = event.context.request_id);
                handle_event(&function, event.payload, event.context).instrument(span)
            };
            if let Err(error) = lambda_runtime::Runtime::new(service_fn(handler)).run().await {
                tracing::error!("the connection to the Lambda Runtime API failed: {error}");
            }
        }
        Err(error) => report_init_error(&runtime_api, redact_error(&error)).await,
    }
    ExitCode::FAILURE
}

/// Sends `error` to the Runtime API, so that the caller receives the name of the invalid setting instead of only an
/// exit status. lambda_runtime has no function for this request.
async fn report_init_error(runtime_api: &str, error: Error) {
    telemetry::log_failure(&error);
    let url = format!("http://{runtime_api}/2018-06-01/runtime/init/error");
    let body = json!(build_diagnostic(&error.into())).to_string();
    let request = async { reqwest::Client::builder().no_proxy().build()?.post(url).body(body).send().await };
    if let Err(error) = request.await {
        tracing::error!("could not send the initialization error to the Lambda Runtime API: {error}");
    }
}
