//! The S3 operations that read objects and listings.

use std::ops::Range;
use std::time::SystemTime;

use aws_sdk_s3::Client as SdkClient;
use aws_sdk_s3::primitives::{ByteStream, DateTime, DateTimeFormat};
use aws_sdk_s3::types::EncodingType;
use aws_smithy_runtime_api::http::Headers;
use futures_util::{StreamExt, stream};
use s3unpack_core::{Error, ErrorKind, Result};

use super::client::BucketClient;
use super::encoding::{decode_crc32, decode_listed_key, quote_etag, unquote_etag};
use super::errors::{RequestFailure, RequestParameters, S3Operation};
use super::request::{HeaderList, HttpMethod, ObjectRequest, ObjectResponse};
use crate::aws::classify_connection_error;
use crate::backend::{Download, ListFrom, ListPage, ObjectInfo, ObjectVersion, Upload};
use crate::error::StoreError;
use crate::range::{ContentRange, format_range_header};

const MAX_PAGE_SIZE: u32 = 1000;

impl BucketClient {
    pub async fn get_object(&self, key: &str, range: Range<u64>, version: &ObjectVersion) -> Result<Download> {
        let version_id = version.version_id.as_deref();
        let download = match self.send_range_request(key, &range, version).await {
            Ok(response) => self.build_download(key, &range, response)?,
            // Every range of an empty object is unsatisfiable, and the 416 response has no metadata.
            Err(failure) if failure.status() == Some(416) => {
                let info = Box::pin(self.head_object(key, version_id)).await?;
                let Some(info) = info.filter(|info| info.size.is_some_and(|size| size <= range.start)) else {
                    let message = format!(
                        "the object changed between the 416 response for range {range:?} and the following HEAD"
                    );
                    return Err(Error::new(ErrorKind::Transient, message).with_context(self.format_url(key)));
                };
                Download { info, is_ranged: true, body: stream::empty().boxed() }
            }
            Err(failure) => {
                return Err(self.classify_failure(failure, get_read_operation(version_id), key, version.into()));
            }
        };
        // Some stores ignore If-Match.
        StoreError::check_etag(version.etag.as_deref(), &download.info.etag)
            .map_err(|error| error.with_url(self.format_url(key)))?;
        Ok(download)
    }

    async fn send_range_request(
        &self,
        key: &str,
        range: &Range<u64>,
        version: &ObjectVersion,
    ) -> Result<ObjectResponse, RequestFailure> {
        let mut headers = vec![("range".into(), format_range_header(range))];
        headers.extend(version.etag.as_deref().map(|etag| ("if-match".into(), quote_etag(etag))));
        let version_id = version.version_id.as_deref();
        self.send_object_request(&ObjectRequest { method: HttpMethod::Get, key, version_id, headers }).await
    }

    fn build_download(&self, key: &str, range: &Range<u64>, response: ObjectResponse) -> Result<Download> {
        let url = self.format_url(key);
        let mut info = parse_object_info(&response.headers);
        let is_ranged = match response.headers.get("content-range") {
            Some(header) => {
                info.size = ContentRange::parse(header, range).map_err(|error| error.with_url(&url))?.object_size;
                true
            }
            None => range.start == 0 && info.size.is_some_and(|size| size <= range.end),
        };
        let chunks = stream::try_unfold(ByteStream::new(response.body), async |mut body| {
            body.try_next().await.map(|chunk| chunk.map(|chunk| (chunk, body)))
        });
        let body =
            chunks.map(move |result| result.map_err(|error| classify_connection_error(error).with_context(&url)));
        Ok(Download { info, is_ranged, body: body.boxed() })
    }

    pub async fn head_object(&self, key: &str, version_id: Option<&str>) -> Result<Option<ObjectInfo>> {
        let mut headers = HeaderList::new();
        if self.settings.sends_crc32 {
            headers.push(("x-amz-checksum-mode".into(), "ENABLED".into()));
        }
        match self.send_object_request(&ObjectRequest { method: HttpMethod::Head, key, version_id, headers }).await {
            Ok(ObjectResponse { headers, .. }) => {
                let is_full_object = headers.get("x-amz-checksum-type") != Some("COMPOSITE");
                let crc32 = headers.get("x-amz-checksum-crc32").filter(|_| is_full_object).and_then(decode_crc32);
                Ok(Some(ObjectInfo { crc32, metadata: parse_user_metadata(&headers), ..parse_object_info(&headers) }))
            }
            Err(failure) if failure.status() == Some(404) => Ok(None),
            Err(failure) => {
                let failure = Box::pin(self.fetch_error_details(failure, key, version_id)).await;
                let parameters = RequestParameters { version_id, ..RequestParameters::default() };
                Err(self.classify_failure(failure, get_read_operation(version_id), key, parameters))
            }
        }
    }

    /// Repeats a rejected HEAD as a GET, whose response has an error code. The code distinguishes expired or invalid
    /// credentials from a missing permission or an overlong key, and makes the SDK discard expired credentials.
    async fn fetch_error_details(
        &self,
        head_failure: RequestFailure,
        key: &str,
        version_id: Option<&str>,
    ) -> RequestFailure {
        let Some(head_status @ (400 | 403)) = head_failure.status() else { return head_failure };
        let version = ObjectVersion { etag: None, version_id: version_id.map(Into::into) };
        match self.send_range_request(key, &(0..1), &version).await {
            Err(get_failure) if !matches!(get_failure.status(), Some(404 | 416)) => get_failure,
            // The clock skew or the credentials may have been corrected between the two requests.
            _ => {
                let message = format!("HEAD was rejected with status {head_status}, but GET was accepted");
                RequestFailure::NoResponse(Error::new(ErrorKind::Transient, message))
            }
        }
    }

    pub async fn list_objects(&self, prefix: &str, from: &ListFrom, limit: u32) -> Result<ListPage> {
        let send_list = |client: SdkClient| {
            let builder = client
                .list_objects_v2()
                .bucket(&self.bucket)
                .prefix(prefix)
                .max_keys(limit.min(MAX_PAGE_SIZE) as i32)
                // XML cannot represent the control characters that a key can contain.
                .encoding_type(EncodingType::Url);
            match from {
                ListFrom::Start => builder.send(),
                ListFrom::After(key) => builder.start_after(key).send(),
                ListFrom::Token(token) => builder.continuation_token(token).send(),
            }
        };
        let output = self.send_request(S3Operation::ListObjects, prefix, send_list).await?;
        // The SDK parses an empty body as an empty listing.
        if output.is_truncated.is_none() && output.key_count.is_none() {
            return Err(self.build_missing_field_error(prefix, "ListBucketResult"));
        }
        let token =
            output.next_continuation_token.filter(|token| !token.is_empty() && output.is_truncated != Some(false));
        if output.is_truncated == Some(true) && token.is_none() {
            return Err(Error::unsupported("the listing has IsTruncated=true, but no NextContinuationToken")
                .with_context(self.format_url(prefix)));
        }
        let is_url_encoded = output.encoding_type.is_some();
        let objects = output.contents.into_iter().flatten().map(|object| {
            let info = build_object_info(object.size, object.e_tag(), None, object.last_modified);
            let key = object.key.unwrap_or_default();
            (if is_url_encoded { decode_listed_key(&key) } else { key }, info)
        });
        Ok(ListPage { objects: objects.collect(), token })
    }

    pub async fn list_multipart_uploads(&self, key: &str) -> Result<Vec<(Upload, SystemTime)>> {
        // A directory bucket accepts only prefixes that end in a slash.
        let prefix = if self.is_directory_bucket() { &key[..key.rfind('/').map_or(0, |index| index + 1)] } else { key };
        let mut uploads = Vec::new();
        let mut key_marker = None;
        let mut upload_id_marker = None;
        loop {
            let send_list = |client: SdkClient| {
                client
                    .list_multipart_uploads()
                    .bucket(&self.bucket)
                    .prefix(prefix)
                    .set_key_marker(key_marker.clone())
                    .set_upload_id_marker(upload_id_marker.clone())
                    .encoding_type(EncodingType::Url)
                    .send()
            };
            let output = self.send_request(S3Operation::ListUploads, key, send_list).await?;
            // SeaweedFS declares URL encoding here without applying it, and omits the start times.
            let matches_key = |listed_key: &str| listed_key == key || decode_listed_key(listed_key) == key;
            for upload in output.uploads().iter().filter(|upload| upload.key().is_some_and(matches_key)) {
                let id = upload.upload_id().unwrap_or_default().to_owned();
                let start_time = upload.initiated.and_then(truncate_to_seconds).unwrap_or_else(SystemTime::now);
                uploads.push((Upload { key: key.into(), id }, start_time));
            }
            let next_key_marker = output.next_key_marker().map(decode_listed_key);
            let has_advanced = next_key_marker != key_marker || output.next_upload_id_marker != upload_id_marker;
            if output.is_truncated != Some(true) || !has_advanced {
                return Ok(uploads);
            }
            key_marker = next_key_marker;
            upload_id_marker = output.next_upload_id_marker;
        }
    }
}

fn get_read_operation(version_id: Option<&str>) -> S3Operation {
    if version_id.is_some() { S3Operation::GetVersion } else { S3Operation::GetObject }
}

fn parse_object_info(headers: &Headers) -> ObjectInfo {
    let size = headers.get("content-length").and_then(|text| text.parse().ok());
    let modified =
        headers.get("last-modified").and_then(|text| DateTime::from_str(text, DateTimeFormat::HttpDate).ok());
    build_object_info(size, headers.get("etag"), headers.get("x-amz-version-id"), modified)
}

fn parse_user_metadata(headers: &Headers) -> Vec<(String, String)> {
    let parse_entry = |(name, value): (&str, &[u8])| {
        Some((name.strip_prefix("x-amz-meta-")?.into(), String::from_utf8_lossy(value).into()))
    };
    let mut metadata: Vec<_> = headers.iter_bytes().filter_map(parse_entry).collect();
    metadata.sort_unstable();
    metadata
}

fn build_object_info(
    size: Option<i64>,
    etag: Option<&str>,
    version_id: Option<&str>,
    modified: Option<DateTime>,
) -> ObjectInfo {
    ObjectInfo {
        size: size.and_then(|size| size.try_into().ok()),
        etag: unquote_etag(etag.unwrap_or_default()),
        // Every write while versioning is suspended is assigned the version id "null", so that id does not identify the
        // content.
        version_id: version_id.filter(|id| *id != "null").map(Into::into),
        modified: modified.and_then(truncate_to_seconds),
        ..ObjectInfo::default()
    }
}

/// Last-Modified has no fractional seconds, so they are dropped to make a listing agree with a GET or HEAD.
fn truncate_to_seconds(time: DateTime) -> Option<SystemTime> {
    DateTime::from_secs(time.secs()).try_into().ok()
}
