//! The S3 operations that create and delete objects. Every uploaded body has a checksum that the store verifies.

use aws_sdk_s3::Client as SdkClient;
use aws_sdk_s3::config::interceptors::BeforeDeserializationInterceptorContextMut;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::BoxError;
use aws_sdk_s3::primitives::SdkBody;
use aws_sdk_s3::types::{ChecksumAlgorithm, ChecksumType, CompletedMultipartUpload, CompletedPart};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http_body_util::BodyExt;
use md5::{Digest, Md5};
use percent_encoding::utf8_percent_encode;
use s3unpack_core::Result;

use super::client::BucketClient;
use super::dispatch::HeaderInterceptor;
use super::encoding::{PATH_ENCODE_SET, QUERY_ENCODE_SET, decode_crc32, encode_crc32, quote_etag, unquote_etag};
use super::errors::{RequestParameters, S3Operation};
use super::request::{HeaderList, HttpMethod, ObjectRequest};
use super::settings::{ACL_HEADER, TAGGING_HEADER};
use crate::backend::{Attributes, Condition, CopySource, ObjectVersion, Part, PartPosition, ResponseProgress, Upload};
use crate::error::StoreError;
use crate::range::format_range_header;

impl BucketClient {
    pub async fn put_object(
        &self,
        key: &str,
        body: &Bytes,
        crc32: u32,
        attributes: &Attributes,
        condition: &Condition,
    ) -> Result<String> {
        let mut headers = self.build_object_headers(attributes);
        let optional_headers = [
            ("x-amz-checksum-crc32", self.format_crc32_header(crc32)),
            ("content-md5", self.compute_md5_header(body).await),
            ("if-none-match", self.format_if_none_match(condition)),
            ("if-match", self.format_if_match(condition)),
        ];
        headers.extend(optional_headers.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
        let request = ObjectRequest { method: HttpMethod::Put(body), key, version_id: None, headers };
        let response = self.send_object_request(&request).await.map_err(|failure| {
            let operation = build_create_operation(&request.headers, *condition != Condition::Absent);
            self.classify_failure(failure, operation, key, condition.into())
        })?;
        self.capabilities().record_crc32_echo(response.headers.contains_key("x-amz-checksum-crc32"));
        response.headers.get("etag").map(unquote_etag).ok_or_else(|| self.build_missing_field_error(key, "ETag"))
    }

    pub async fn delete_object(&self, key: &str, version: &ObjectVersion) -> Result<()> {
        // A version id already identifies the content, and If-Match applies only to the current version.
        let etag = version.etag.as_deref().filter(|_| version.version_id.is_none() && self.settings.sends_conditions);
        let operation =
            if version.version_id.is_some() { S3Operation::DeleteVersion } else { S3Operation::DeleteObject };
        let send_delete = |client: SdkClient| {
            let builder = client.delete_object().bucket(&self.bucket).key(key);
            builder.set_version_id(version.version_id.clone()).set_if_match(etag.map(quote_etag)).send()
        };
        let parameters = RequestParameters { etag, ..version.into() };
        let result = self.try_send_request(send_delete).await;
        result.map(drop).map_err(|failure| self.classify_failure(failure, operation, key, parameters))
    }

    pub async fn create_multipart_upload(&self, key: &str, attributes: &Attributes) -> Result<Upload> {
        let headers = self.build_object_headers(attributes);
        let sends_crc32 = self.settings.sends_crc32;
        let send_create = |client: SdkClient| {
            client
                .create_multipart_upload()
                .bucket(&self.bucket)
                .key(key)
                .set_checksum_algorithm(sends_crc32.then_some(ChecksumAlgorithm::Crc32))
                .set_checksum_type(sends_crc32.then_some(ChecksumType::FullObject))
                .customize()
                .interceptor(HeaderInterceptor::new(key, &headers))
                .send()
        };
        let output = self.send_request(build_create_operation(&headers, false), key, send_create).await?;
        let id = output.upload_id.ok_or_else(|| self.build_missing_field_error(key, "UploadId"))?;
        Ok(Upload { key: key.into(), id })
    }

    pub async fn upload_part(&self, upload: &Upload, position: PartPosition, body: Bytes, crc32: u32) -> Result<Part> {
        let md5 = self.compute_md5_header(&body).await;
        let send_part = |client: SdkClient| {
            client
                .upload_part()
                .bucket(&self.bucket)
                .key(&upload.key)
                .upload_id(&upload.id)
                .part_number(position.number as i32)
                .body(body.clone().into())
                .set_checksum_crc32(self.format_crc32_header(crc32))
                .set_content_md5(md5.clone())
                .send()
        };
        let output = self.send_request(S3Operation::UploadPart, &upload.key, send_part).await?;
        self.capabilities().record_crc32_echo(output.checksum_crc32.is_some());
        Ok(Part { size: body.len() as u64, crc32, etag: unquote_etag(output.e_tag().unwrap_or_default()) })
    }

    pub async fn upload_part_copy(&self, upload: &Upload, position: PartPosition, source: &CopySource) -> Result<Part> {
        let source_path = format!("{}/{}", source.origin.bucket, source.origin.key);
        let mut source_header = utf8_percent_encode(&source_path, PATH_ENCODE_SET).to_string();
        if let Some(version_id) = &source.version.version_id {
            source_header += &format!("?versionId={}", utf8_percent_encode(version_id, QUERY_ENCODE_SET));
        }
        let send_copy = |client: SdkClient| {
            client
                .upload_part_copy()
                .bucket(&self.bucket)
                .key(&upload.key)
                .upload_id(&upload.id)
                .part_number(position.number as i32)
                .copy_source(&source_header)
                .copy_source_range(format_range_header(&source.range))
                .set_copy_source_if_match(source.version.etag.as_deref().map(quote_etag))
                .send()
        };
        let output = self.try_send_request(send_copy).await.map_err(|failure| {
            let parameters =
                RequestParameters { copy_source_bucket: Some(&source.origin.bucket), ..(&source.version).into() };
            self.classify_failure(failure, S3Operation::UploadPart, &upload.key, parameters)
        })?;
        let result =
            output.copy_part_result.ok_or_else(|| self.build_missing_field_error(&upload.key, "CopyPartResult"))?;
        let crc32 = result.checksum_crc32().and_then(decode_crc32).ok_or_else(|| {
            StoreError::UnsupportedOperation { operation: "CRC-32 checksums of copied parts" }
                .with_url(self.format_url(&upload.key))
        })?;
        let size = source.range.end - source.range.start;
        Ok(Part { size, crc32, etag: unquote_etag(result.e_tag().unwrap_or_default()) })
    }

    pub async fn complete_multipart_upload(
        &self,
        upload: &Upload,
        parts: &[Part],
        crc32: u32,
        condition: &Condition,
        progress: &ResponseProgress,
    ) -> Result<String> {
        let object_size = parts.iter().map(|part| part.size).sum::<u64>() as i64;
        let sends_crc32 = self.settings.sends_crc32;
        let build_completed_part = |(part, part_number): (&Part, i32)| {
            let builder = CompletedPart::builder().part_number(part_number).e_tag(quote_etag(&part.etag));
            builder.set_checksum_crc32(self.format_crc32_header(part.crc32)).build()
        };
        let send_complete = |client: SdkClient| {
            let completed_parts = parts.iter().zip(1..).map(build_completed_part).collect();
            client
                .complete_multipart_upload()
                .bucket(&self.bucket)
                .key(&upload.key)
                .upload_id(&upload.id)
                .multipart_upload(CompletedMultipartUpload::builder().set_parts(Some(completed_parts)).build())
                .set_checksum_crc32(self.format_crc32_header(crc32))
                .set_checksum_type(sends_crc32.then_some(ChecksumType::FullObject))
                .set_mpu_object_size(sends_crc32.then_some(object_size))
                .set_if_none_match(self.format_if_none_match(condition))
                .set_if_match(self.format_if_match(condition))
                .customize()
                .interceptor(ProgressInterceptor(progress.clone()))
                .send()
        };
        let operation = S3Operation::CompleteUpload { is_replacement: *condition != Condition::Absent };
        let result = self.try_send_request(send_complete).await;
        let output =
            result.map_err(|failure| self.classify_failure(failure, operation, &upload.key, condition.into()))?;
        // S3 sends the 200 status before it assembles the object, so only the ETag in the body proves success.
        output.e_tag().map(unquote_etag).ok_or_else(|| self.build_missing_field_error(&upload.key, "ETag"))
    }

    pub async fn abort_multipart_upload(&self, upload: &Upload) -> Result<()> {
        let send_abort = |client: SdkClient| {
            client.abort_multipart_upload().bucket(&self.bucket).key(&upload.key).upload_id(&upload.id).send()
        };
        self.send_request(S3Operation::AbortUpload, &upload.key, send_abort).await.map(drop)
    }

    /// Returns the headers that set a new object's metadata, encryption, tags and storage class.
    fn build_object_headers(&self, attributes: &Attributes) -> HeaderList {
        let settings = &self.settings;
        let mut headers = HeaderList::with_capacity(16);
        headers.extend_from_slice(if attributes.is_state { &settings.state_headers } else { &settings.output_headers });
        let content_type = Some(attributes.content_type.as_str()).filter(|content_type| !content_type.is_empty());
        headers.push(("content-type".into(), content_type.unwrap_or("application/octet-stream").into()));
        for (name, value) in &attributes.metadata {
            headers.push((["x-amz-meta-", name].concat().into(), value.clone()));
        }
        headers
    }

    fn format_crc32_header(&self, crc32: u32) -> Option<String> {
        self.settings.sends_crc32.then(|| encode_crc32(crc32))
    }

    /// Returns the Content-MD5 of `body`, or `None` if the store is known to verify the CRC-32.
    async fn compute_md5_header(&self, body: &Bytes) -> Option<String> {
        if self.settings.sends_crc32 && self.capabilities().verifies_crc32() {
            return None;
        }
        let mut hasher = Md5::new();
        // MD5 takes 2 ms per MiB, so yield to the other requests on this worker thread.
        for chunk in body.chunks(1 << 20) {
            hasher.update(chunk);
            tokio::task::yield_now().await;
        }
        Some(BASE64_STANDARD.encode(hasher.finalize()))
    }

    fn format_if_none_match(&self, condition: &Condition) -> Option<String> {
        (self.settings.sends_conditions && *condition == Condition::Absent).then(|| "*".into())
    }

    fn format_if_match(&self, condition: &Condition) -> Option<String> {
        match condition {
            Condition::Matches(etag) if self.settings.sends_conditions => Some(quote_etag(etag)),
            _ => None,
        }
    }
}

fn build_create_operation(headers: &HeaderList, is_replacement: bool) -> S3Operation {
    let has_header = |expected_name| headers.iter().any(|(name, _)| name == expected_name);
    S3Operation::CreateObject { has_acl: has_header(ACL_HEADER), has_tags: has_header(TAGGING_HEADER), is_replacement }
}

/// Reports each frame of the response body. While S3 assembles an object, it sends whitespace for up to several
/// minutes.
#[derive(Debug)]
struct ProgressInterceptor(ResponseProgress);

impl Intercept for ProgressInterceptor {
    fn name(&self) -> &'static str {
        "ProgressInterceptor"
    }

    fn modify_before_deserialization(
        &self,
        context: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let progress = self.0.clone();
        progress.record_activity();
        let response = context.response_mut();
        let body = response.take_body().map_frame(move |frame| {
            progress.record_activity();
            frame
        });
        *response.body_mut() = SdkBody::from_body_1_x(body);
        Ok(())
    }
}
