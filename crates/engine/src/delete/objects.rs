//! Sends the HEAD and DELETE requests for a batch of outputs.

use futures_util::{StreamExt, TryStreamExt, stream};
use s3unpack_core::Result;
use s3unpack_store::{ObjectInfo, ObjectRef};

use crate::run::MAX_CONCURRENT_REQUESTS;
use crate::state::ManifestRow;

/// A row, with its index among the resolved rows.
pub(super) type IndexedRow = (usize, ManifestRow<'static>);

/// Sends a HEAD for the key of each of `rows`, and maps each response with `map_response`, in row order.
pub(super) async fn map_head_responses<T>(
    dest: &ObjectRef,
    rows: &[IndexedRow],
    map_response: impl Fn(&ManifestRow<'_>, Option<ObjectInfo>) -> T + Sync,
) -> Result<Vec<T>> {
    let map_response = &map_response;
    let head_row = |row_index: usize| async move {
        let row = &rows[row_index].1;
        Ok(map_response(row, dest.store.head(&dest.join(&row.key).key).await?))
    };
    stream::iter(0..rows.len()).map(head_row).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await
}

/// Deletes the object of each row whose entry in `etags` is `Some`, conditional on that ETag. Returns, for each row,
/// whether its object was deleted.
pub(super) async fn delete_objects(
    dest: &ObjectRef,
    rows: &[IndexedRow],
    etags: &[Option<String>],
) -> Result<Vec<bool>> {
    let delete_row = |row_index: usize| async move {
        match &etags[row_index] {
            Some(etag) => dest.store.delete_if_match(&dest.join(&rows[row_index].1.key).key, etag).await,
            None => Ok(false),
        }
    };
    stream::iter(0..rows.len()).map(delete_row).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await
}
