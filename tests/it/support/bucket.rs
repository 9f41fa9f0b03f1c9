//! A bucket that belongs to one test, on the simulator or on an S3-compatible server.
//!
//! Its methods bypass the simulator's injected faults and request log, so setup and assertions do not affect either.

use s3sim::{FieldMap, MockServer};

use super::command::TestCommand;
use super::constants::STATE_PREFIX;
use super::files::FileMap;
use super::remote_bucket::RemoteBucket;

/// A bucket that is initially empty.
pub struct TestBucket {
    /// The bucket name.
    pub name: String,
    backend: BucketBackend,
}

enum BucketBackend {
    Simulator(MockServer),
    Remote(Box<RemoteBucket>),
}

impl TestBucket {
    /// Creates a bucket on the server at `S3UNPACK_TEST_ENDPOINT` if that is set, and otherwise on a new simulator.
    pub fn create() -> Self {
        std::env::var("S3UNPACK_TEST_ENDPOINT").map_or_else(|_| Self::create_simulated(), Self::create_at_endpoint)
    }

    /// Creates a bucket with a random name on the loopback server at `endpoint`, such as moto.
    pub fn create_at_endpoint(endpoint: String) -> Self {
        let name = format!("test-{:016x}", fastrand::u64(..));
        Self { backend: BucketBackend::Remote(Box::new(RemoteBucket::create(endpoint, &name))), name }
    }

    /// Creates a bucket named `bucket` on a new simulator, for tests that inject faults or count requests.
    pub fn create_simulated() -> Self {
        Self { name: "bucket".into(), backend: BucketBackend::Simulator(MockServer::start().unwrap()) }
    }

    /// Returns the bucket's simulator. Panics if the bucket is on another server.
    #[track_caller]
    pub fn server(&self) -> &MockServer {
        let BucketBackend::Simulator(server) = &self.backend else {
            panic!("bucket {} is not on a simulator: use TestBucket::create_simulated", self.name)
        };
        server
    }

    /// Returns the server's URL.
    pub fn endpoint(&self) -> String {
        match &self.backend {
            BucketBackend::Simulator(server) => server.endpoint(),
            BucketBackend::Remote(remote) => remote.endpoint.clone(),
        }
    }

    /// Formats the `s3://` URL of `key`.
    pub fn format_url(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.name)
    }

    /// Builds an `s3unpack` command whose endpoint is this bucket's server.
    pub fn build_command(&self) -> TestCommand {
        TestCommand::from_s3unpack_binary().with_endpoint(&self.endpoint())
    }

    /// Builds an `s3unpack expand` command from `source_key`, which may be a prefix, to `dest_prefix` in this bucket.
    pub fn build_expand_command(&self, source_key: &str, dest_prefix: &str) -> TestCommand {
        self.build_command().args(["expand", &self.format_url(source_key), &self.format_url(dest_prefix)])
    }

    /// Writes an object with no metadata and no checksum.
    pub fn put_object(&self, key: &str, data: impl AsRef<[u8]>) {
        match &self.backend {
            BucketBackend::Simulator(server) => server.put_object(&self.name, key, data.as_ref().to_vec()),
            BucketBackend::Remote(remote) => remote.put_object(key, data.as_ref().to_vec()),
        }
    }

    /// Returns the body of the object at `key`, or `None` if there is no such object.
    pub fn get_object(&self, key: &str) -> Option<Vec<u8>> {
        self.get_object_with_headers(key).map(|(data, _)| data)
    }

    /// Returns the `content-type`, `content-encoding`, `cache-control` and `x-amz-meta-*` headers of `key`.
    #[track_caller]
    pub fn get_headers(&self, key: &str) -> FieldMap {
        let Some((_, headers)) = self.get_object_with_headers(key) else {
            panic!("{} does not exist", self.format_url(key))
        };
        headers
    }

    fn get_object_with_headers(&self, key: &str) -> Option<(Vec<u8>, FieldMap)> {
        match &self.backend {
            BucketBackend::Simulator(server) => {
                server.get_object(&self.name, key).map(|object| (object.to_bytes(), object.headers))
            }
            BucketBackend::Remote(remote) => remote.get_object(key),
        }
    }

    /// Deletes the object at `key`.
    pub fn delete_object(&self, key: &str) {
        match &self.backend {
            BucketBackend::Simulator(server) => server.delete_object(&self.name, key),
            BucketBackend::Remote(remote) => remote.delete_object(key),
        }
    }

    /// Returns the full keys that start with `prefix`, in sorted order, including those of state objects.
    pub fn list_keys(&self, prefix: &str) -> Vec<String> {
        match &self.backend {
            BucketBackend::Simulator(server) => server.list_keys(&self.name, prefix),
            BucketBackend::Remote(remote) => remote.list_keys(prefix),
        }
    }

    /// Reads the objects under `prefix`, except those under its [`STATE_PREFIX`], with keys relative to `prefix`.
    pub fn read_outputs(&self, prefix: &str) -> FileMap {
        let keys = self.list_keys(prefix).into_iter().filter(|key| !key[prefix.len()..].starts_with(STATE_PREFIX));
        keys.filter_map(|key| Some((key[prefix.len()..].to_owned(), self.get_object(&key)?))).collect()
    }

    /// Returns the key of each open multipart upload.
    pub fn list_open_uploads(&self) -> Vec<String> {
        match &self.backend {
            BucketBackend::Simulator(server) => server.list_open_uploads(),
            BucketBackend::Remote(remote) => remote.list_open_uploads(),
        }
    }
}
