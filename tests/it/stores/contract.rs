//! The behaviour that all writable backends share. The S3 tests use `S3UNPACK_TEST_ENDPOINT` if it is set.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use s3unpack_core::Error;
use s3unpack_core::ErrorKind::{NotFound, Precondition, Transient, UploadLost};
use s3unpack_store::{Condition, ListFrom, LocationRole, ResponseProgress};

use super::helpers::*;
use crate::support::fixtures::random_bytes;
use crate::support::{MIB, TestBucket};

/// Declares a local and an S3 test for each function.
macro_rules! declare_contract_tests {
    ($($test_name:ident),* $(,)?) => {
        mod local {
            use super::*;
            $(#[tokio::test(flavor = "multi_thread")]
            async fn $test_name() {
                let directory = tempfile::tempdir().unwrap();
                super::$test_name(open_backend(directory.path().join("not/yet"), LocationRole::Dest, &[]).await).await;
            })*
        }
        mod s3 {
            use super::*;
            $(#[test]
            fn $test_name() {
                run_in_child_process(async {
                    let bucket = TestBucket::create();
                    super::$test_name(open_bucket(&bucket, LocationRole::Dest, &[]).await).await;
                });
            })*
        }
    };
}

declare_contract_tests![
    head_get_and_list_return_the_same_metadata,
    range_is_clamped_to_the_object_size,
    get_with_an_outdated_etag_fails,
    write_succeeds_only_if_its_condition_holds,
    exactly_one_concurrent_conditional_write_succeeds,
    delete_with_another_etag_keeps_the_object,
    keys_with_special_characters_round_trip,
    paginated_listing_returns_each_key_once,
    reordered_and_repeated_parts_produce_the_correct_object,
    aborted_upload_is_removed_and_creates_no_object,
];

async fn head_get_and_list_return_the_same_metadata(backend: SharedBackend) {
    assert_eq!(backend.head("d/a.csv").await.unwrap(), None);
    assert_error(backend.get("d/a.csv", 0..1, &ANY_VERSION).await, NotFound, "d/a.csv");
    let etag = create_object(&backend, "d/a.csv", b"hello").await.unwrap();
    assert!(!etag.is_empty() && !etag.contains('"'));

    let head = backend.head("d/a.csv").await.unwrap().unwrap();
    let metadata: Vec<_> =
        build_attributes().metadata.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    assert_eq!(head.metadata, metadata);
    assert!(head.crc32.is_none_or(|crc32| crc32 == crc32fast::hash(b"hello")));
    assert!(head.modified.unwrap() > SystemTime::now() - Duration::from_secs(600));
    let list_info = backend.list("d/", &ListFrom::Start, 10).await.unwrap().objects.remove(0).1;
    let get_info = backend.get("d/a.csv", 1..2, &ANY_VERSION).await.unwrap().info;
    for info in [&head, &list_info, &get_info] {
        assert_eq!((info.size, &info.etag, info.modified), (Some(5), &etag, head.modified));
        assert_eq!(info.revision, head.revision);
        assert_eq!(info.revision.is_some(), backend.capabilities().is_local);
    }
}

async fn range_is_clamped_to_the_object_size(backend: SharedBackend) {
    let data = random_bytes(1, 3 * MIB + 7);
    create_object(&backend, "a", &data).await.unwrap();
    for range in [0..1, 5..2 * MIB + 9, 3 * MIB..9 * MIB, data.len()..9 * MIB] {
        let actual = read_range(&backend, "a", range.start as u64..range.end as u64, &ANY_VERSION).await.unwrap();
        assert!(actual == data[range.start..range.end.min(data.len())], "{range:?}");
    }
    let etag = create_object(&backend, "empty", b"").await.unwrap();
    let download = backend.get("empty", 0..100, &match_etag(&etag)).await.unwrap();
    assert_eq!((download.info.size, &download.info.etag, download.is_ranged), (Some(0), &etag, true));
    assert_eq!(collect_body(download).await.unwrap(), b"");
}

async fn get_with_an_outdated_etag_fails(backend: SharedBackend) {
    let old_etag = create_object(&backend, "a", b"old").await.unwrap();
    let new_etag = put_object(&backend, "a", b"new", &Condition::Matches(old_etag.clone())).await.unwrap();
    assert_error(backend.get("a", 0..3, &match_etag(&old_etag)).await, Precondition, "");
    assert_eq!(read_range(&backend, "a", 0..3, &match_etag(&new_etag)).await.unwrap(), b"new");
}

async fn write_succeeds_only_if_its_condition_holds(backend: SharedBackend) {
    for (key, is_multipart) in [("d/whole", false), ("d/parts", true)] {
        let write_body = async |body: &[u8], condition| match is_multipart {
            true => put_multipart(&backend, key, body, &condition).await,
            false => put_object(&backend, key, body, &condition).await,
        };
        assert_error(write_body(b"0", Condition::Matches("0123".into())).await, Precondition, key);
        assert_eq!(backend.head(key).await.unwrap(), None);
        let first = write_body(b"1", Condition::Absent).await.unwrap();
        assert_error(write_body(b"2", Condition::Absent).await, Precondition, key);
        assert_eq!(read_object(&backend, key).await, b"1");
        let second = write_body(b"3", Condition::Matches(first.clone())).await.unwrap();
        assert_error(write_body(b"4", Condition::Matches(first)).await, Precondition, key);
        assert_eq!(read_object(&backend, key).await, b"3");
        assert_eq!(backend.head(key).await.unwrap().unwrap().etag, second);
    }
}

async fn exactly_one_concurrent_conditional_write_succeeds(backend: SharedBackend) {
    let mut condition = Condition::Absent;
    for round in 0..5_u8 {
        let spawn_writer = |writer: u8| {
            let backend = backend.clone();
            let condition = condition.clone();
            tokio::spawn(async move {
                Ok::<_, Error>((writer, put_object(&backend, "a/b", &[round, writer], &condition).await?))
            })
        };
        let results = join_all((0..8).map(spawn_writer)).await.into_iter().map(|result| result.unwrap());
        let (mut successes, failures): (Vec<_>, Vec<_>) = results.partition(Result::is_ok);
        assert_eq!(successes.len(), 1, "{failures:?}");
        assert!(
            failures.iter().all(|failure| matches!(failure.as_ref().unwrap_err().kind(), Precondition | Transient))
        );
        let (successful_writer, etag) = successes.remove(0).unwrap();
        assert_eq!(read_object(&backend, "a/b").await, [round, successful_writer]);
        condition = Condition::Matches(etag);
    }
}

async fn delete_with_another_etag_keeps_the_object(backend: SharedBackend) {
    let etag = create_object(&backend, "d/a", b"1").await.unwrap();
    assert_error(backend.delete("d/a", &match_etag("0123")).await, Precondition, "d/a");
    assert_eq!(read_object(&backend, "d/a").await, b"1");
    for version in [match_etag(&etag), match_etag(&etag), ANY_VERSION] {
        backend.delete("d/a", &version).await.unwrap();
        assert_eq!(backend.head("d/a").await.unwrap(), None);
    }
}

async fn keys_with_special_characters_round_trip(backend: SharedBackend) {
    let mut keys = ["o/%41", "o/a b", "o/a&<b>?#", "o/a+b", "o/tab\tbell\x07", "o/é/日本"].map(String::from).to_vec();
    for key in &keys {
        create_object(&backend, key, key.as_bytes()).await.unwrap();
        assert_eq!(read_object(&backend, key).await, key.as_bytes());
    }
    let (mut actual, error) = list_keys(&backend, "o/", ListFrom::Start, 2).await;
    actual.sort();
    keys.sort();
    assert_eq!((actual, error), (keys, None));
}

async fn paginated_listing_returns_each_key_once(backend: SharedBackend) {
    assert_eq!(list_keys(&backend, "", ListFrom::Start, 5).await, (vec![], None));
    let keys = ["p/a", "p/b/c", "p/b/d/e", "p/b0", "p/z"];
    for key in keys.iter().chain(&["o", "p0", "q/a"]) {
        create_object(&backend, key, b"").await.unwrap();
    }
    for limit in [1, 2, 5, 1000] {
        assert_eq!(list_keys(&backend, "p/", ListFrom::Start, limit).await.0, keys, "{limit}");
    }
    assert_eq!(list_keys(&backend, "p/", ListFrom::After("p/b/c".into()), 2).await.0, keys[2..]);
    assert_eq!(list_keys(&backend, "none/", ListFrom::Start, 5).await, (vec![], None));
}

async fn reordered_and_repeated_parts_produce_the_correct_object(backend: SharedBackend) {
    let key = "d/big +é";
    let data = random_bytes(2, 5 * MIB + 10);
    let upload = backend.create_upload(key, &build_attributes()).await.unwrap();
    let other_upload = backend.create_upload("d/big +é2", &build_attributes()).await.unwrap();
    upload_part(&backend, &upload, 2, 5 * MIB, b"a longer first try").await.unwrap();
    let second = upload_part(&backend, &upload, 2, 5 * MIB, &data[5 * MIB..]).await.unwrap();
    let first = upload_part(&backend, &upload, 1, 0, &data[..5 * MIB]).await.unwrap();
    assert_eq!(backend.head(key).await.unwrap(), None);
    assert_eq!(list_keys(&backend, "", ListFrom::Start, 9).await, (vec![], None));
    let open_uploads = backend.list_uploads(key).await.unwrap();
    assert_eq!(open_uploads.iter().map(|(upload, _)| upload).collect::<Vec<_>>(), [&upload]);
    assert!(open_uploads[0].1 > SystemTime::now() - Duration::from_secs(600));

    let progress = ResponseProgress::default();
    let etag =
        backend.complete_upload(&upload, &[first, second], crc32fast::hash(&data), &Condition::Absent, &progress).await;
    let head = backend.head(key).await.unwrap().unwrap();
    assert_eq!((head.etag, head.metadata.len()), (etag.unwrap(), 2));
    assert!(read_object(&backend, key).await == data);
    assert_eq!(backend.list_uploads(key).await.unwrap(), []);
    assert_error(upload_part(&backend, &upload, 1, 0, b"late").await, UploadLost, key);
    backend.abort_upload(&other_upload).await.unwrap();
}

async fn aborted_upload_is_removed_and_creates_no_object(backend: SharedBackend) {
    let (upload, part) = start_upload(&backend, "d/a", b"1").await;
    backend.abort_upload(&upload).await.unwrap();
    backend.abort_upload(&upload).await.unwrap();
    assert_eq!(backend.list_uploads("d/a").await.unwrap(), []);
    assert_eq!(list_keys(&backend, "", ListFrom::Start, 9).await, (vec![], None));
    assert_error(complete_upload(&backend, &upload, &part, &Condition::Absent).await, UploadLost, "d/a");
}
