//! Refines the shared AWS error classification for the responses whose meaning depends on the S3 operation.
//!
//! `NotFound` allows a caller to treat an object as deleted, so only `NoSuchKey` and `NoSuchVersion` produce it.

use std::error::Error as StdError;

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::SdkError;
use aws_smithy_xml::decode::{Document, try_data};
use s3unpack_core::{Error, ErrorKind};

use crate::aws::{ServiceError, classify_connection_error, classify_dispatch_error};
use crate::error::{NO_CONDITIONAL_WRITES_HINT, StoreError};
use crate::{Condition, ObjectVersion};

/// The properties of a request that determine the meaning of its error response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum S3Operation {
    GetObject,
    GetVersion,
    ListObjects,
    /// PutObject or CreateMultipartUpload.
    CreateObject {
        has_acl: bool,
        has_tags: bool,
        is_replacement: bool,
    },
    /// UploadPart or UploadPartCopy.
    UploadPart,
    CompleteUpload {
        is_replacement: bool,
    },
    AbortUpload,
    ListUploads,
    DeleteObject,
    DeleteVersion,
}

impl S3Operation {
    fn is_replacement(self) -> bool {
        matches!(self, Self::CreateObject { is_replacement: true, .. } | Self::CompleteUpload { is_replacement: true })
    }

    fn is_write(self) -> bool {
        matches!(self, Self::CreateObject { .. } | Self::UploadPart | Self::CompleteUpload { .. })
    }

    fn format_required_permissions(self) -> String {
        let mut permissions = vec![match self {
            Self::GetObject => "s3:GetObject",
            Self::GetVersion => "s3:GetObjectVersion",
            Self::ListObjects => "s3:ListBucket",
            Self::CreateObject { .. } | Self::UploadPart | Self::CompleteUpload { .. } => "s3:PutObject",
            Self::AbortUpload => "s3:AbortMultipartUpload",
            Self::ListUploads => "s3:ListBucketMultipartUploads",
            Self::DeleteObject => "s3:DeleteObject",
            Self::DeleteVersion => "s3:DeleteObjectVersion",
        }];
        if let Self::CreateObject { has_acl, has_tags, .. } = self {
            permissions.extend(has_acl.then_some("s3:PutObjectAcl"));
            permissions.extend(has_tags.then_some("s3:PutObjectTagging"));
        }
        // If-Match reads the ETag, which requires read access.
        permissions.extend((self.is_replacement() || self == Self::DeleteObject).then_some("s3:GetObject"));
        permissions.join(" and ")
    }
}

/// The request parameters that an error message names.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RequestParameters<'a> {
    /// The ETag in `If-Match` or `x-amz-copy-source-if-match`.
    pub etag: Option<&'a str>,
    pub version_id: Option<&'a str>,
    pub copy_source_bucket: Option<&'a str>,
}

impl<'a> From<&'a ObjectVersion> for RequestParameters<'a> {
    fn from(version: &'a ObjectVersion) -> Self {
        Self { etag: version.etag.as_deref(), version_id: version.version_id.as_deref(), ..Self::default() }
    }
}

impl<'a> From<&'a Condition> for RequestParameters<'a> {
    fn from(condition: &'a Condition) -> Self {
        match condition {
            Condition::Absent => Self::default(),
            Condition::Matches(etag) => Self { etag: Some(etag), ..Self::default() },
        }
    }
}

/// A failed request, independent of the SDK's per-operation error types.
#[derive(Debug)]
pub(super) enum RequestFailure {
    ErrorResponse {
        response: ServiceError,
        /// The bucket's region, if the request may have failed because it was sent to a different region.
        bucket_region: Option<String>,
    },
    /// The request was not sent, or no complete response arrived.
    NoResponse(Error),
}

impl<E: StdError + Send + Sync + 'static> From<SdkError<E>> for RequestFailure {
    fn from(error: SdkError<E>) -> Self {
        match &error {
            SdkError::ServiceError(context) => Self::from_response(context.raw()),
            _ => Self::NoResponse(classify_dispatch_error(error)),
        }
    }
}

pub(super) fn get_region_header(response: &HttpResponse) -> Option<String> {
    response.headers().get("x-amz-bucket-region").map(str::to_owned)
}

impl RequestFailure {
    /// Parses an error response whose body is in memory. Responses from the cached signer never pass through the SDK's
    /// parser, which also omits `Region`.
    pub fn from_response(http_response: &HttpResponse) -> Self {
        let mut response = ServiceError { status: http_response.status().as_u16(), ..ServiceError::default() };
        let mut bucket_region = get_region_header(http_response);
        let body = str::from_utf8(http_response.body().bytes().unwrap_or_default()).unwrap_or_default();
        let mut document = Document::new(body);
        while let Some(element) = document.next_start_element() {
            let field = match element.local() {
                "Code" => &mut response.code,
                "Message" => &mut response.message,
                "Region" => bucket_region.get_or_insert_default(),
                _ => continue,
            };
            *field = try_data(&mut document.scoped_to(element)).unwrap_or_default().replace(char::is_control, " ");
        }
        let bucket_region =
            bucket_region.filter(|region| !region.is_empty() && matches!(response.status, 301 | 307 | 400));
        Self::ErrorResponse { response, bucket_region }
    }

    pub fn from_connection_error(error: impl StdError + Send + Sync + 'static) -> Self {
        Self::NoResponse(classify_connection_error(error))
    }

    pub fn status(&self) -> Option<u16> {
        match self {
            Self::ErrorResponse { response, .. } => Some(response.status),
            Self::NoResponse(_) => None,
        }
    }

    pub fn is_wrong_region(&self) -> bool {
        let Self::ErrorResponse { response, .. } = self else { return false };
        matches!(response.status, 301 | 307) || response.code == "IllegalLocationConstraintException"
    }

    pub fn classify(
        self,
        operation: S3Operation,
        bucket: &str,
        parameters: RequestParameters<'_>,
        can_refresh_credentials: bool,
    ) -> Error {
        match self {
            Self::ErrorResponse { response, .. } => {
                classify_response(&response, operation, bucket, parameters, can_refresh_credentials)
                    .with_source(response)
            }
            Self::NoResponse(error) => error,
        }
    }
}

fn classify_response(
    response: &ServiceError,
    operation: S3Operation,
    bucket: &str,
    parameters: RequestParameters<'_>,
    can_refresh_credentials: bool,
) -> Error {
    use ErrorKind::*;
    let build_error = |kind| Error::new(kind, response);
    let default_kind = response.classify();
    let is_complete = matches!(operation, S3Operation::CompleteUpload { .. });
    let has_upload_id = is_complete || matches!(operation, S3Operation::UploadPart | S3Operation::AbortUpload);
    let is_listing = matches!(operation, S3Operation::ListObjects | S3Operation::ListUploads);
    match (response.status, response.code.as_str()) {
        _ if default_kind == Throttled => build_error(Throttled),
        // The response to a HEAD has no `SlowDown` code.
        (503, _) => build_error(Throttled),
        (_, "IncompleteBody" | "KMS.KMSInternalException") => build_error(Transient),
        (_, "ExpiredToken" | "TokenRefreshRequired") => {
            build_error(if can_refresh_credentials { Transient } else { Denied })
                .with_hint("renew the credentials and run again")
        }
        // A body was corrupted in transit, so it is sent again. Completing with the same parts would fail again.
        (_, "BadDigest" | "XAmzContentChecksumMismatch") => build_error(if is_complete { Store } else { Transient }),
        (_, "NoSuchUpload" | "InvalidPart") => build_error(UploadLost),
        (_, "NoSuchBucket") => {
            let message = match parameters.copy_source_bucket.filter(|source_bucket| *source_bucket != bucket) {
                Some(source_bucket) => format!("no such bucket {bucket:?} or {source_bucket:?} (NoSuchBucket)"),
                None => format!("no such bucket {bucket:?} (NoSuchBucket)"),
            };
            Error::new(Store, message).with_hint("check the bucket name, and the endpoint if the bucket is not in AWS")
        }
        (_, "InvalidObjectState") => {
            Error::new(Archived, "the object is archived and not restored (InvalidObjectState)")
                .with_hint("restore the object (`aws s3api restore-object`), then run again")
        }
        (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken") => {
            build_error(Denied).with_hint("check the credentials, and that they belong to this endpoint")
        }
        (_, "KeyTooLongError" | "XMinioInvalidObjectName" | "InvalidObjectName") => build_error(BadName),
        (_, "XMinioParentIsObject" | "ExistingObjectIsDirectory" | "ExistingObjectIsFile") => build_error(Conflict),
        (_, "AccessControlListNotSupported") => {
            build_error(Usage).with_hint("this bucket has ACLs disabled: omit --acl")
        }
        (_, "InvalidStorageClass") => build_error(Usage).with_hint("check --storage-class"),
        (_, "InvalidTag") => build_error(Usage).with_hint("check --tag"),
        (_, "XMinioStorageFull") | (507, _) => build_error(Store).with_hint("free storage space, then run again"),
        (_, code) if code.starts_with("KMS.") => build_kms_denied_error(response, operation),
        // A KMS denial has the code `AccessDenied` too. The IAM action in its message selects only the hint.
        _ if default_kind == Denied && response.message.contains("kms:") => build_kms_denied_error(response, operation),
        _ if default_kind == Denied => build_denied_error(response, operation),
        (_, "PreconditionFailed") | (412, _) => {
            let expected_state = match (operation, parameters.etag) {
                (S3Operation::CreateObject { .. } | S3Operation::CompleteUpload { .. }, _)
                    if !operation.is_replacement() =>
                {
                    "expected no object, but the key exists".to_owned()
                }
                (S3Operation::UploadPart, Some(etag)) => {
                    format!("expected ETag {etag}, but the copy source's ETag differs")
                }
                (_, Some(etag)) => format!("expected ETag {etag}, but the object's ETag differs"),
                (_, None) => format!("the request has no If-Match header ({response})"),
            };
            Error::new(Precondition, format!("precondition failed: {expected_state}"))
        }
        (404, _) if operation.is_replacement() => {
            let expected = parameters.etag.unwrap_or_default().to_owned();
            StoreError::ObjectMissing { expected }.into()
        }
        (404, _) if has_upload_id => build_error(UploadLost),
        (404, "NoSuchKey") if !is_listing => Error::new(NotFound, "no such object (NoSuchKey)"),
        (404, "NoSuchVersion") if !is_listing => match parameters.version_id {
            Some(version_id) => Error::new(NotFound, format!("no such version {version_id:?} (NoSuchVersion)")),
            None => build_error(NotFound),
        },
        (404, _) => {
            Error::new(Store, format!("unexpected 404 response that does not indicate a missing object ({response})"))
                .with_hint("check the endpoint URL, and any proxy or gateway in front of the store")
        }
        // After a 409, a PUT can be sent again, but S3 requires a multipart upload to be restarted.
        (_, "ConditionalRequestConflict") | (409, _) => build_error(if is_complete { UploadLost } else { Transient }),
        (400, "InvalidArgument" | "InvalidRequest" | "BadRequest" | "") if operation.is_write() => {
            build_error(default_kind)
                .with_hint("if this is an S3-compatible store without CRC-32 checksums, pass --checksum md5")
        }
        (501, _) if operation.is_write() => build_error(Unsupported).with_hint(format!(
            "the store may not support an output setting such as --sse, CRC-32 checksums (pass --checksum md5), or \
             conditional writes ({NO_CONDITIONAL_WRITES_HINT})"
        )),
        (300..400, _) => build_error(Store).with_hint("pass the bucket's --region or --endpoint-url"),
        _ => build_error(default_kind),
    }
}

fn build_denied_error(response: &ServiceError, operation: S3Operation) -> Error {
    let other_causes = match operation {
        S3Operation::GetObject | S3Operation::GetVersion => {
            "; without s3:ListBucket, a missing key is also denied; a Requester Pays bucket requires --requester-pays"
        }
        S3Operation::CreateObject { .. } => "; the bucket policy may also require --sse, --sse-kms-key-id or --acl",
        _ => "",
    };
    let permissions = operation.format_required_permissions();
    Error::new(ErrorKind::Denied, format!("access denied: the request needs {permissions} ({response})"))
        .with_hint(format!("allow {permissions} for this identity{other_causes}"))
}

fn build_kms_denied_error(response: &ServiceError, operation: S3Operation) -> Error {
    let permissions = if operation.is_write() { "kms:GenerateDataKey and kms:Decrypt" } else { "kms:Decrypt" };
    Error::new(ErrorKind::Denied, format!("cannot use the KMS key: the request needs {permissions} ({response})"))
        .with_hint(format!(
            "the key must be enabled, be in the bucket's region, and allow {permissions} for this identity"
        ))
}

#[cfg(test)]
mod tests {
    use super::S3Operation::*;
    use super::*;

    const PUT: S3Operation = CreateObject { has_acl: false, has_tags: false, is_replacement: false };
    const REPLACING_PUT: S3Operation = CreateObject { has_acl: false, has_tags: false, is_replacement: true };
    const COMPLETE: S3Operation = CompleteUpload { is_replacement: false };
    const REPLACING_COMPLETE: S3Operation = CompleteUpload { is_replacement: true };

    const PARAMETERS: RequestParameters<'_> =
        RequestParameters { etag: Some("e1"), version_id: Some("v1"), copy_source_bucket: None };

    fn build_response(status: u16, code: &str) -> ServiceError {
        ServiceError { status, code: code.into(), ..ServiceError::default() }
    }

    #[test]
    fn error_kind_depends_on_the_operation_status_and_code() {
        use ErrorKind::*;
        let mut messages = Vec::new();
        for (operation, status, code, expected_kind) in [
            (PUT, 503, "SlowDown", Throttled),
            (GetObject, 503, "", Throttled),
            (PUT, 400, "KMS.ThrottlingException", Throttled),
            (COMPLETE, 200, "SlowDown", Throttled),
            (COMPLETE, 200, "InternalError", Transient),
            (COMPLETE, 200, "PreconditionFailed", Precondition),
            (GetObject, 412, "PreconditionFailed", Precondition),
            (UploadPart, 400, "RequestTimeout", Transient),
            (GetObject, 403, "RequestTimeTooSkewed", Transient),
            (UploadPart, 400, "BadDigest", Transient),
            (COMPLETE, 400, "BadDigest", Store),
            (PUT, 409, "ConditionalRequestConflict", Transient),
            (COMPLETE, 409, "ConditionalRequestConflict", UploadLost),
            (COMPLETE, 400, "InvalidPart", UploadLost),
            (REPLACING_COMPLETE, 404, "NoSuchUpload", UploadLost),
            (REPLACING_COMPLETE, 404, "NoSuchKey", Precondition),
            (REPLACING_PUT, 404, "NoSuchKey", Precondition),
            (REPLACING_PUT, 404, "NoSuchBucket", Store),
            (GetObject, 404, "NoSuchKey", NotFound),
            (GetVersion, 404, "NoSuchVersion", NotFound),
            (GetObject, 404, "", Store),
            (ListObjects, 404, "NoSuchKey", Store),
            (GetObject, 403, "InvalidObjectState", Archived),
            (REPLACING_PUT, 403, "AccessDenied", Denied),
            (PUT, 400, "KMS.DisabledException", Denied),
            (PUT, 501, "NotImplemented", Unsupported),
            (PUT, 400, "InvalidRequest", InvalidRequest),
        ] {
            let error = classify_response(&build_response(status, code), operation, "bucket", PARAMETERS, true);
            assert_eq!(error.kind(), expected_kind, "{operation:?} {status} {code}");
            messages.push(format!("{status} {code}: {}", error.to_single_line()));
        }
        insta::assert_snapshot!("s3_errors", messages.join("\n"));
    }

    #[test]
    fn expired_token_is_transient_only_if_credentials_can_be_refreshed() {
        let response = build_response(400, "ExpiredToken");
        assert_eq!(classify_response(&response, PUT, "bucket", PARAMETERS, true).kind(), ErrorKind::Transient);
        assert_eq!(classify_response(&response, PUT, "bucket", PARAMETERS, false).kind(), ErrorKind::Denied);
    }
}
