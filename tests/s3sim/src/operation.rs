//! Identifies the S3 operation of a request from its method, query and headers.

use crate::message::Request;

/// An S3 operation, by its name in the S3 API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    /// HeadBucket or CreateBucket.
    Bucket,
    /// GetBucketLocation or GetBucketVersioning.
    GetBucketSetting,
    ListObjects,
    ListMultipartUploads,
    ListParts,
    GetObject,
    HeadObject,
    PutObject,
    CopyObject,
    UploadPart,
    UploadPartCopy,
    CreateMultipartUpload,
    CompleteMultipartUpload,
    AbortMultipartUpload,
    DeleteObject,
    DeleteObjects,
    /// An operation that the simulator does not implement.
    Unknown,
}

impl Operation {
    /// Returns the operation that `request` invokes.
    pub fn from_request(request: &Request) -> Self {
        let has_parameter = |name| request.query.contains_key(name);
        let is_copy = request.get_header("x-amz-copy-source").is_some();
        let is_bucket_request = request.key.is_empty();
        match (request.method.as_str(), is_bucket_request) {
            ("GET", true) if has_parameter("uploads") => Self::ListMultipartUploads,
            ("GET", true) if has_parameter("location") || has_parameter("versioning") => Self::GetBucketSetting,
            ("GET", true) => Self::ListObjects,
            ("POST", true) if has_parameter("delete") => Self::DeleteObjects,
            ("PUT" | "HEAD", true) => Self::Bucket,
            (_, false) if ["tagging", "acl", "attributes"].into_iter().any(has_parameter) => Self::Unknown,
            ("GET", _) if has_parameter("uploadId") => Self::ListParts,
            ("GET", _) => Self::GetObject,
            ("HEAD", _) => Self::HeadObject,
            ("PUT", _) if has_parameter("uploadId") && is_copy => Self::UploadPartCopy,
            ("PUT", _) if has_parameter("uploadId") => Self::UploadPart,
            ("PUT", _) if is_copy => Self::CopyObject,
            ("PUT", _) => Self::PutObject,
            ("POST", _) if has_parameter("uploads") => Self::CreateMultipartUpload,
            ("POST", _) if has_parameter("uploadId") => Self::CompleteMultipartUpload,
            ("DELETE", _) if has_parameter("uploadId") => Self::AbortMultipartUpload,
            ("DELETE", false) => Self::DeleteObject,
            _ => Self::Unknown,
        }
    }

    /// Returns whether the operation can modify objects or multipart uploads.
    pub fn is_write(self) -> bool {
        !matches!(
            self,
            Self::Bucket
                | Self::GetBucketSetting
                | Self::ListObjects
                | Self::ListMultipartUploads
                | Self::ListParts
                | Self::GetObject
                | Self::HeadObject
        )
    }
}
