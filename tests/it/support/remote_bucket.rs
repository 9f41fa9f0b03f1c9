//! A bucket on an S3-compatible server, accessed through the AWS SDK so that no product code is involved.

use aws_sdk_s3::Client;
use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region, RequestChecksumCalculation};
use aws_sdk_s3::types::MultipartUpload;
use s3sim::FieldMap;
use tokio::runtime::Runtime;

use super::environment::get_credentials;

pub struct RemoteBucket {
    pub endpoint: String,
    name: String,
    client: Client,
    /// `None` only during `drop`.
    runtime: Option<Runtime>,
}

impl RemoteBucket {
    /// Creates the bucket `name` on the server at `endpoint`.
    pub fn create(endpoint: String, name: &str) -> Self {
        let (access_key, secret_key) = get_credentials();
        let config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .credentials_provider(Credentials::new(access_key, secret_key, None, None, "tests"))
            .region(Region::new("us-east-1"))
            .endpoint_url(&endpoint)
            .force_path_style(true)
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired);
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let client = Client::from_conf(config.build());
        let bucket = Self { endpoint, name: name.into(), client, runtime: Some(runtime) };
        bucket.block_on(bucket.client.create_bucket().bucket(name).send()).unwrap();
        bucket
    }

    /// Runs `future` on a separate thread, because [`Runtime::block_on`] panics on the thread of an async test.
    fn block_on<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        let runtime = self.runtime.as_ref().unwrap();
        std::thread::scope(|scope| scope.spawn(|| runtime.block_on(future)).join().unwrap())
    }

    pub fn put_object(&self, key: &str, data: Vec<u8>) {
        self.block_on(self.client.put_object().bucket(&self.name).key(key).body(data.into()).send()).unwrap();
    }

    /// Returns the body and the headers of the object at `key`, or `None` if there is no such object.
    pub fn get_object(&self, key: &str) -> Option<(Vec<u8>, FieldMap)> {
        let object = match self.block_on(self.client.get_object().bucket(&self.name).key(key).send()) {
            Err(error) if error.as_service_error().is_some_and(|error| error.is_no_such_key()) => return None,
            result => result.unwrap(),
        };
        let metadata = object.metadata.into_iter().flatten().map(|(name, value)| (format!("x-amz-meta-{name}"), value));
        let standard_headers = [
            ("content-type", object.content_type),
            ("content-encoding", object.content_encoding),
            ("cache-control", object.cache_control),
        ];
        let standard_headers = standard_headers.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
        let body = self.block_on(object.body.collect()).unwrap().to_vec();
        Some((body, metadata.chain(standard_headers).collect()))
    }

    pub fn delete_object(&self, key: &str) {
        self.block_on(self.client.delete_object().bucket(&self.name).key(key).send()).unwrap();
    }

    pub fn list_keys(&self, prefix: &str) -> Vec<String> {
        let paginator = self.client.list_objects_v2().bucket(&self.name).prefix(prefix).into_paginator().send();
        let pages = self.block_on(paginator.try_collect()).unwrap();
        pages.iter().flat_map(|page| page.contents()).filter_map(|object| object.key.clone()).collect()
    }

    pub fn list_open_uploads(&self) -> Vec<String> {
        let listing = self.block_on(self.client.list_multipart_uploads().bucket(&self.name).send()).unwrap();
        // Without a prefix, MinIO lists the uploads of every bucket. ListParts succeeds only for those of this bucket.
        let get_key_if_in_bucket = |upload: &MultipartUpload| {
            let request = self.client.list_parts().bucket(&self.name).key(upload.key()?).upload_id(upload.upload_id()?);
            self.block_on(request.send()).ok().and(upload.key.clone())
        };
        listing.uploads().iter().filter_map(get_key_if_in_bucket).collect()
    }
}

impl Drop for RemoteBucket {
    fn drop(&mut self) {
        // Dropping a runtime blocks, which panics inside an async test.
        self.runtime.take().unwrap().shutdown_background();
    }
}
