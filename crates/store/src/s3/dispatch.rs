//! Sends GET, HEAD and PUT requests for objects, of which a job sends thousands.
//!
//! The SDK spends several times more CPU on preparing such a request than the kernel spends on sending it. Therefore
//! one request is sent with the SDK, which resolves the credentials, region, endpoint and clock skew, and for a few
//! seconds the following requests reuse those values through a [`CachedSigner`]. Both paths send and return the same
//! headers.

use std::sync::Arc;

use aws_sdk_s3::Client as SdkClient;
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::config::interceptors::{
    BeforeDeserializationInterceptorContextRef, BeforeTransmitInterceptorContextMut,
    BeforeTransmitInterceptorContextRef,
};
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::BoxError;
use aws_sdk_s3::primitives::{ByteStream, SdkBody};
use aws_smithy_runtime_api::client::connection::CaptureSmithyConnection;
use aws_smithy_runtime_api::client::http::HttpConnector;
use aws_smithy_runtime_api::http::Headers;
use parking_lot::Mutex;
use s3unpack_core::{Error, ErrorKind};

use super::cached_signer::CachedSigner;
use super::client::BucketClient;
use super::errors::RequestFailure;
use super::request::{HeaderList, HttpMethod, ObjectRequest, ObjectResponse, insert_headers};

impl BucketClient {
    pub async fn send_object_request(&self, request: &ObjectRequest<'_>) -> Result<ObjectResponse, RequestFailure> {
        let signer = self.cached_signer.read().clone().filter(|signer| signer.is_valid());
        if let Some(signer) = signer {
            let result = self.send_with_cached_signer(&signer, request).await;
            let error_status = result.as_ref().err().and_then(RequestFailure::status);
            // The cause can be the credentials, the clock or the region, which only the SDK can correct.
            if matches!(error_status, Some(300..=403)) {
                *self.cached_signer.write() = None;
            }
            if !matches!(error_status, Some(300..400)) {
                return result;
            }
        }
        Box::pin(self.send_with_sdk(request)).await
    }

    async fn send_with_cached_signer(
        &self,
        signer: &CachedSigner,
        request: &ObjectRequest<'_>,
    ) -> Result<ObjectResponse, RequestFailure> {
        let mut http_request = signer
            .build_request(request)
            .map_err(|error| RequestFailure::NoResponse(Error::from_source(ErrorKind::Usage, error)))?;
        let connection = (!self.capabilities().is_amazon_s3()).then(CaptureSmithyConnection::new);
        if let Some(connection) = &connection {
            http_request.add_extension(connection.clone());
        }
        let mut response: HttpResponse =
            signer.connector.call(http_request).await.map_err(RequestFailure::from_connection_error)?;
        self.capabilities().inspect_response(&response, connection.as_ref());
        let body = response.take_body();
        if response.status().is_success() {
            return Ok(ObjectResponse { headers: std::mem::take(response.headers_mut()), body });
        }
        let error_body = ByteStream::new(body).collect().await.map_err(RequestFailure::from_connection_error)?;
        *response.body_mut() = error_body.into_bytes().into();
        Err(RequestFailure::from_response(&response))
    }

    async fn send_with_sdk(&self, request: &ObjectRequest<'_>) -> Result<ObjectResponse, RequestFailure> {
        let interceptor = HeaderInterceptor::new(request.key, &request.headers);
        let version_id = request.version_id.map(String::from);
        let result = match request.method {
            HttpMethod::Get => {
                let send_get = |client: SdkClient| {
                    let builder = client.get_object().bucket(&self.bucket).key(request.key);
                    builder.set_version_id(version_id.clone()).customize().interceptor(interceptor.clone()).send()
                };
                self.try_send_request(send_get).await.map(|output| output.body.into_inner())
            }
            HttpMethod::Head => {
                let send_head = |client: SdkClient| {
                    let builder = client.head_object().bucket(&self.bucket).key(request.key);
                    builder.set_version_id(version_id.clone()).customize().interceptor(interceptor.clone()).send()
                };
                self.try_send_request(send_head).await.map(|_| SdkBody::empty())
            }
            HttpMethod::Put(body) => {
                let send_put = |client: SdkClient| {
                    let builder = client.put_object().bucket(&self.bucket).key(request.key);
                    builder.body(body.clone().into()).customize().interceptor(interceptor.clone()).send()
                };
                self.try_send_request(send_put).await.map(|_| SdkBody::empty())
            }
        };
        let captured = std::mem::take(&mut *interceptor.0.captured.lock());
        let is_signature_accepted = match &result {
            Ok(_) => true,
            Err(failure) => matches!(failure.status(), Some(404 | 412)),
        };
        if is_signature_accepted {
            *self.cached_signer.write() = captured.signer.map(Arc::new);
        }
        result.map(|body| ObjectResponse { headers: captured.response_headers, body })
    }
}

/// Adds headers to one SDK request, and captures its signing parameters and response headers.
#[derive(Clone, Debug)]
pub(super) struct HeaderInterceptor(Arc<InterceptorState>);

#[derive(Debug)]
struct InterceptorState {
    key: String,
    request_headers: HeaderList,
    captured: Mutex<CapturedValues>,
}

#[derive(Debug, Default)]
struct CapturedValues {
    signer: Option<CachedSigner>,
    response_headers: Headers,
}

impl HeaderInterceptor {
    pub fn new(key: &str, request_headers: &HeaderList) -> Self {
        let request_headers = request_headers.clone();
        Self(Arc::new(InterceptorState { key: key.into(), request_headers, captured: Mutex::default() }))
    }
}

impl Intercept for HeaderInterceptor {
    fn name(&self) -> &'static str {
        "HeaderInterceptor"
    }

    fn modify_before_signing(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        Ok(insert_headers(context.request_mut(), &self.0.request_headers)?)
    }

    fn read_before_transmit(
        &self,
        context: &BeforeTransmitInterceptorContextRef<'_>,
        components: &RuntimeComponents,
        config: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let signer = CachedSigner::from_signed_request(context.request(), &self.0.key, components, config);
        self.0.captured.lock().signer = signer;
        Ok(())
    }

    fn read_after_transmit(
        &self,
        context: &BeforeDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        self.0.captured.lock().response_headers = context.response().headers().clone();
        Ok(())
    }
}
