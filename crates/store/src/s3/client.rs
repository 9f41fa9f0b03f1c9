//! The SDK client for one bucket. It makes one attempt per request, and switches to the bucket's region if redirected.
//!
//! The SDK's retries, response timeouts and checksums are disabled, because `Store` and its callers provide them.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_config::{Region, SdkConfig};
use aws_runtime::auth::PayloadSigningOverride;
use aws_sdk_s3::Client as SdkClient;
use aws_sdk_s3::config::endpoint::{DefaultResolver, Endpoint, EndpointFuture, Params, ResolveEndpoint};
use aws_sdk_s3::config::interceptors::{
    BeforeDeserializationInterceptorContextRef, BeforeTransmitInterceptorContextMut,
};
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    ConfigBag, Intercept, RequestChecksumCalculation, ResponseChecksumValidation, RuntimeComponents,
    StalledStreamProtectionConfig,
};
use aws_sdk_s3::error::{BoxError, SdkError};
use aws_smithy_runtime_api::client::connection::CaptureSmithyConnection;
use aws_smithy_runtime_api::http::NonUtf8HeaderHandling;
use parking_lot::RwLock;
use s3unpack_core::{Error, Result};

use super::cached_signer::{CachedSigner, IdentityCapturingAuthScheme};
use super::capabilities::EndpointCapabilities;
use super::errors::{RequestFailure, RequestParameters, S3Operation, get_region_header};
use super::path_locks::PathLocks;
use super::settings::RequestSettings;
use crate::error::StoreError;

/// Allows for three lost SYN packets, which a burst of new connections can cause.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);

/// The credentials and endpoint of a bucket's requests.
pub(crate) struct ConnectionConfig {
    pub sdk_config: SdkConfig,
    /// `None` for AWS.
    pub endpoint: Option<String>,
    pub capabilities: Arc<EndpointCapabilities>,
    pub can_refresh_credentials: bool,
}

pub(super) struct BucketClient {
    pub bucket: String,
    pub connection: ConnectionConfig,
    pub settings: Arc<RequestSettings>,
    pub cached_signer: RwLock<Option<Arc<CachedSigner>>>,
    pub path_locks: PathLocks,
    sdk_client: RwLock<SdkClient>,
}

impl BucketClient {
    pub fn new(bucket: &str, connection: ConnectionConfig, settings: Arc<RequestSettings>) -> Self {
        let interceptor = ClientInterceptor {
            requester_pays: settings.requester_pays,
            capabilities: connection.capabilities.clone(),
        };
        let mut builder = aws_sdk_s3::config::Builder::from(&connection.sdk_config)
            .force_path_style(connection.endpoint.is_some())
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::disabled().into_builder().connect_timeout(CONNECT_TIMEOUT).build())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            .endpoint_resolver(CachingEndpointResolver::default())
            .push_auth_scheme(IdentityCapturingAuthScheme::default())
            .interceptor(interceptor);
        builder.set_endpoint_url(connection.endpoint.clone());
        if connection.sdk_config.credentials_provider().is_none() {
            builder = builder.allow_no_auth();
        }
        Self {
            bucket: bucket.into(),
            connection,
            settings,
            cached_signer: RwLock::default(),
            path_locks: PathLocks::default(),
            sdk_client: RwLock::new(SdkClient::from_conf(builder.build())),
        }
    }

    pub fn capabilities(&self) -> &EndpointCapabilities {
        &self.connection.capabilities
    }

    pub fn is_directory_bucket(&self) -> bool {
        self.bucket.ends_with("--x-s3")
    }

    pub fn format_url(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.bucket)
    }

    /// Like [`Self::try_send_request`], but classifies a failure according to `operation`, and adds the URL of `key`.
    pub async fn send_request<T, E, F>(
        &self,
        operation: S3Operation,
        key: &str,
        send: impl Fn(SdkClient) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: std::error::Error + Send + Sync + 'static,
    {
        self.try_send_request(send)
            .await
            .map_err(|failure| self.classify_failure(failure, operation, key, RequestParameters::default()))
    }

    /// Calls `send`, and calls it once more if the response indicates that the bucket is in another region.
    pub async fn try_send_request<T, E, F>(&self, send: impl Fn(SdkClient) -> F) -> Result<T, RequestFailure>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: std::error::Error + Send + Sync + 'static,
    {
        let mut has_switched_region = false;
        loop {
            let sdk_client = self.sdk_client.read().clone();
            let failure = match send(sdk_client.clone()).await {
                Ok(output) => return Ok(output),
                Err(error) => RequestFailure::from(error),
            };
            if has_switched_region || !Box::pin(self.switch_region(&failure, &sdk_client)).await {
                return Err(failure);
            }
            has_switched_region = true;
        }
    }

    pub fn classify_failure(
        &self,
        failure: RequestFailure,
        operation: S3Operation,
        key: &str,
        parameters: RequestParameters<'_>,
    ) -> Error {
        failure
            .classify(operation, &self.bucket, parameters, self.connection.can_refresh_credentials)
            .with_context(self.format_url(key))
    }

    pub fn build_missing_field_error(&self, key: &str, field: &'static str) -> Error {
        StoreError::MissingResponseField { field }.with_url(self.format_url(key))
    }

    /// If `failed_client` used the wrong region, switches to the bucket's region and returns true.
    async fn switch_region(&self, failure: &RequestFailure, failed_client: &SdkClient) -> bool {
        let region = match failure {
            RequestFailure::ErrorResponse { bucket_region: Some(region), .. } => Some(region.clone()),
            // HeadBucket returns the region even if access is denied.
            _ if failure.is_wrong_region() => match failed_client.head_bucket().bucket(&self.bucket).send().await {
                Ok(output) => output.bucket_region,
                Err(error) => error.raw_response().and_then(get_region_header),
            },
            _ => None,
        };
        let Some(region) = region.map(Region::new).filter(|region| failed_client.config().region() != Some(region))
        else {
            return false;
        };
        let mut sdk_client = self.sdk_client.write();
        if sdk_client.config().region() != Some(&region) {
            tracing::debug!("bucket {} is in {region}", self.bucket);
            let builder = sdk_client.config().to_builder().region(region);
            *sdk_client = SdkClient::from_conf(builder.endpoint_resolver(CachingEndpointResolver::default()).build());
        }
        true
    }
}

/// The SDK evaluates its endpoint rules for each new key, although the result depends only on the bucket.
#[derive(Debug, Default)]
struct CachingEndpointResolver {
    default_resolver: DefaultResolver,
    object_endpoint: OnceLock<Endpoint>,
}

impl ResolveEndpoint for CachingEndpointResolver {
    fn resolve_endpoint<'a>(&'a self, params: &'a Params) -> EndpointFuture<'a> {
        // A directory bucket uses a different auth scheme for copies and bucket-level requests, so those are not
        // cached.
        if params.key().is_none() || params.disable_s3_express_session_auth() == Some(true) {
            return ResolveEndpoint::resolve_endpoint(&self.default_resolver, params);
        }
        match self.object_endpoint.get() {
            Some(endpoint) => EndpointFuture::ready(Ok(endpoint.clone())),
            None => EndpointFuture::new(async {
                let endpoint = ResolveEndpoint::resolve_endpoint(&self.default_resolver, params).await?;
                Ok(self.object_endpoint.get_or_init(|| endpoint).clone())
            }),
        }
    }
}

/// Applies client-wide the settings that the SDK exposes only per request, where each use would allocate a plugin.
#[derive(Debug)]
struct ClientInterceptor {
    requester_pays: bool,
    capabilities: Arc<EndpointCapabilities>,
}

impl Intercept for ClientInterceptor {
    fn name(&self) -> &'static str {
        "ClientInterceptor"
    }

    fn modify_before_signing(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        config: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let request = context.request_mut();
        // The signature covers the body's checksum header, so the body needs no SHA-256.
        if request.method() == "PUT" {
            config.interceptor_state().store_put(PayloadSigningOverride::UnsignedPayload);
        }
        if self.requester_pays {
            request.headers_mut().insert("x-amz-request-payer", "requester");
        }
        Ok(())
    }

    fn read_after_transmit(
        &self,
        context: &BeforeDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        config: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        // S3 returns headers such as Content-Disposition as they were uploaded, which can be Latin-1.
        config.interceptor_state().store_put(NonUtf8HeaderHandling::Skip);
        self.capabilities.inspect_response(context.response(), config.load::<CaptureSmithyConnection>());
        Ok(())
    }
}
