//! Records and restores the buckets in `tests/fixtures/format-N/`, which the release with stored format N wrote.
//!
//! A recording is never modified. To add recordings, run the tests that use them with `S3UNPACK_TEST_RECORD=format-N`
//! and with `S3UNPACK_TEST_BIN` set to that release's binary. Only missing files are recorded.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use s3sim::{FieldMap, OpenUpload};
use serde::{Deserialize, Serialize};

use crate::support::{ExpandFixture, TestBucket};

const RECORDINGS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// The contents of a simulated bucket. The file format is zstd-compressed JSON.
#[derive(Serialize, Deserialize)]
pub struct BucketSnapshot {
    /// The headers and the body of each object, by key.
    objects: BTreeMap<String, (FieldMap, Vec<u8>)>,
    uploads: Vec<UploadSnapshot>,
}

/// An open multipart upload. Its parts must be UTF-8, because a JSON string is much smaller than an array of bytes.
#[derive(Serialize, Deserialize)]
struct UploadSnapshot {
    id: String,
    key: String,
    headers: FieldMap,
    parts: BTreeMap<u32, String>,
}

impl BucketSnapshot {
    pub fn from_bucket(bucket: &TestBucket) -> Self {
        let read_object = |key: String| (key.clone(), (bucket.get_headers(&key), bucket.get_object(&key).unwrap()));
        let convert_upload = |OpenUpload { id, key, headers, parts }| {
            let parts = parts.into_iter().map(|(number, part)| (number, String::from_utf8(part).unwrap())).collect();
            UploadSnapshot { id, key, headers, parts }
        };
        Self {
            objects: bucket.list_keys("").into_iter().map(read_object).collect(),
            uploads: bucket.server().export_uploads().into_iter().map(convert_upload).collect(),
        }
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        serde_json::from_slice(&zstd::decode_all(bytes).unwrap()).unwrap()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        zstd::encode_all(serde_json::to_vec(self).unwrap().as_slice(), 15).unwrap()
    }

    /// Creates the snapshot's objects and open uploads in `bucket`.
    pub fn restore_into(self, bucket: &TestBucket) {
        for (key, (headers, body)) in self.objects {
            bucket.server().put_object_with_headers(&bucket.name, &key, body, headers);
        }
        for UploadSnapshot { id, key, headers, parts } in self.uploads {
            let parts = parts.into_iter().map(|(number, part)| (number, part.into_bytes())).collect();
            bucket.server().import_upload(&bucket.name, OpenUpload { id, key, headers, parts });
        }
    }
}

/// Reads `file_name` from the directory of every stored format.
///
/// If `S3UNPACK_TEST_RECORD` names a directory that lacks the file, `record` is called first to produce it.
pub fn load_recordings(file_name: &str, record: impl FnOnce() -> Vec<u8>) -> Vec<Vec<u8>> {
    if let Ok(format_name) = env::var("S3UNPACK_TEST_RECORD") {
        let path = Path::new(RECORDINGS_DIRECTORY).join(format_name).join(file_name);
        if !path.exists() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, record()).unwrap();
        }
    }
    let mut entries: Vec<_> = fs::read_dir(RECORDINGS_DIRECTORY).unwrap().map(Result::unwrap).collect();
    entries.retain(|entry| entry.file_name().to_string_lossy().starts_with("format-"));
    assert!(entries.iter().any(|entry| entry.file_name() == "format-1"));
    entries.iter().map(|entry| fs::read(entry.path().join(file_name)).unwrap()).collect()
}

/// Returns one fixture for each stored format, whose bucket is restored from the recording `recording_name`.
///
/// `scenario` produces the recorded state in a fixture for `source_name`. It is called only while recording.
pub fn restore_fixtures(
    recording_name: &str,
    source_name: &str,
    scenario: impl FnOnce(&ExpandFixture),
) -> Vec<ExpandFixture> {
    let record = || {
        let fixture = ExpandFixture::with_s3_dest(source_name);
        scenario(&fixture);
        BucketSnapshot::from_bucket(&fixture.bucket).to_bytes()
    };
    let restore = |recording: Vec<u8>| {
        let fixture = ExpandFixture::with_s3_dest(source_name);
        BucketSnapshot::from_bytes(&recording).restore_into(&fixture.bucket);
        fixture
    };
    load_recordings(&format!("{recording_name}.json.zst"), record).into_iter().map(restore).collect()
}
