//! The configuration that the connector creates for AWS clients, and the errors of Secrets Manager.

use aws_sdk_s3::config::{Credentials, Region, SharedCredentialsProvider};
use s3unpack_core::ErrorKind::{Denied, InvalidRequest};
use s3unpack_store::{Connector, LocationRole, SdkConfig, aws};

use super::helpers::*;
use crate::support::{Fault, MockServer, RequestMatcher, Response};

fn create_connector(server: &MockServer, args: &[&str]) -> Connector {
    let credentials = Credentials::new("CALLER", "secret", None, None, "test");
    let sdk_config = SdkConfig::builder()
        .credentials_provider(SharedCredentialsProvider::new(credentials))
        .region(Region::new("eu-west-3"))
        .endpoint_url(server.endpoint())
        .build();
    Connector::with_sdk_config(parse_options(args), sdk_config).unwrap()
}

#[test]
fn caller_config_replaces_the_environment_and_options_override_it() {
    run_in_child_process(async {
        let caller_server = MockServer::start().unwrap();
        let dest_server = MockServer::start().unwrap();
        let args = ["--dest-endpoint-url", &dest_server.endpoint(), "--dest-region", "eu-north-1"];
        let connector = create_connector(&caller_server, &args);
        for (side, server, region) in
            [(LocationRole::Source, &caller_server, "eu-west-3"), (LocationRole::Dest, &dest_server, "eu-north-1")]
        {
            let (backend, key) = connector.open(&"s3://bucket/a".parse().unwrap(), side).await.unwrap();
            assert_eq!(backend.head(&key).await, Ok(None));
            let authorization = &server.get_request_log()[0].headers["authorization"];
            assert!(authorization.contains("=CALLER/") && authorization.contains(region), "{authorization}");
        }
    });
}

#[test]
fn every_service_config_has_connect_attempt_and_operation_timeouts() {
    run_in_child_process(async {
        let server = MockServer::start().unwrap();
        for connector in [Connector::new(parse_options(&[])).unwrap(), create_connector(&server, &[])] {
            for config in [connector.build_service_config(None).await, connector.build_catalog_config(None).await] {
                let timeouts = config.timeout_config().unwrap();
                assert!(timeouts.connect_timeout().is_some());
                assert!(timeouts.operation_attempt_timeout().is_some());
                assert!(timeouts.operation_timeout().is_some());
            }
        }
    });
}

#[test]
fn catalog_client_succeeds_after_nine_throttled_attempts() {
    run_in_child_process(async {
        let server = MockServer::start().unwrap();
        server.inject_fault(RequestMatcher::match_any().with_match_limit(9), Fault::Reject(400, "ThrottlingException"));
        let config = create_connector(&server, &[]).build_catalog_config(None).await;
        // The retry policy is the same in every SDK client, so the test uses an S3 client instead of a Glue client.
        let client_config = aws_sdk_s3::config::Builder::from(&config)
            .retry_config(config.retry_config().unwrap().clone().with_max_backoff(std::time::Duration::ZERO))
            .retry_partition(aws::build_unlimited_retry_partition())
            .build();
        aws_sdk_s3::Client::from_conf(client_config).list_objects_v2().bucket("bucket").send().await.unwrap();
        assert_eq!(server.get_request_log().len(), 10);
    });
}

#[test]
fn rejected_secret_has_the_kind_and_code_of_the_response() {
    run_in_child_process(async {
        let server = MockServer::start().unwrap();
        for (code, expected_kind) in [("AccessDeniedException", Denied), ("ResourceNotFoundException", InvalidRequest)]
        {
            let body = format!(r#"{{"__type": "{code}"}}"#);
            let fault = Fault::from_handler(move |_, _| Response::from_text(400, body.clone()));
            server.inject_fault(RequestMatcher::match_any(), fault);
            let error = create_connector(&server, &[]).read_secret("name").await.unwrap_err();
            assert_eq!(aws::get_error_code(&error), Some(code));
            assert_error::<()>(Err(error), expected_kind, "secretsmanager:GetSecretValue");
        }
    });
}
