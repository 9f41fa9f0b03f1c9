//! A GET, HEAD or PUT of an object, in a form that both the SDK and the cached signer can send.

use std::borrow::Cow;

use aws_sdk_s3::config::http::HttpRequest;
use aws_sdk_s3::primitives::SdkBody;
use aws_smithy_runtime_api::http::{Headers, HttpError};
use bytes::Bytes;

/// Request headers, with lowercase names.
pub(super) type HeaderList = Vec<(Cow<'static, str>, String)>;

#[derive(Clone, Copy)]
pub(super) enum HttpMethod<'a> {
    Get,
    Head,
    Put(&'a Bytes),
}

pub(super) struct ObjectRequest<'a> {
    pub method: HttpMethod<'a>,
    pub key: &'a str,
    pub version_id: Option<&'a str>,
    pub headers: HeaderList,
}

/// A 2xx response.
pub(super) struct ObjectResponse {
    pub headers: Headers,
    pub body: SdkBody,
}

pub(super) fn insert_headers(request: &mut HttpRequest, headers: &HeaderList) -> Result<(), HttpError> {
    for (name, value) in headers {
        request.headers_mut().try_insert(name.clone(), value.clone())?;
    }
    Ok(())
}
