//! The multipart uploads of a run, and of the runs whose checkpoint it continues.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use s3unpack_store::Upload;

#[derive(Default)]
pub(crate) struct UploadRegistry {
    open_uploads: Mutex<Vec<Upload>>,
    /// The keys, relative to DEST, for which this run may have started an upload.
    multipart_keys: Mutex<HashSet<String>>,
    /// An upload may exist whose ID is not in `open_uploads`.
    pub may_have_unlisted_uploads: AtomicBool,
}

impl UploadRegistry {
    pub fn add_upload(&self, upload: &Upload) {
        let mut open_uploads = self.open_uploads.lock();
        if !open_uploads.contains(upload) {
            open_uploads.push(upload.clone());
        }
    }

    pub fn remove_upload(&self, upload: &Upload) {
        self.open_uploads.lock().retain(|open_upload| open_upload != upload);
    }

    pub fn list_open_uploads(&self) -> Vec<Upload> {
        self.open_uploads.lock().clone()
    }

    pub fn add_multipart_key(&self, key: &str) {
        self.multipart_keys.lock().insert(key.into());
    }

    pub fn list_multipart_keys(&self) -> HashSet<String> {
        self.multipart_keys.lock().clone()
    }

    /// Returns whether an upload may have to be aborted.
    pub fn may_have_open_uploads(&self) -> bool {
        self.may_have_unlisted_uploads.load(Relaxed) || !self.open_uploads.lock().is_empty()
    }
}
