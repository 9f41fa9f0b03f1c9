//! Behaviour that is specific to local directories: symlinks, edits, file names, permissions and staged files.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use s3unpack_core::ErrorKind::{BadName, Conflict, Precondition, UploadLost};
use s3unpack_store::{Condition, ListFrom, LocationRole, Upload};
use tempfile::tempdir;

use super::helpers::*;

fn list_file_names(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        directory.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn reads_create_no_files_and_writes_remove_their_staging_files() {
    let directory = tempdir().unwrap();
    let root = directory.path().join("out");
    let backend = open_backend(&root, LocationRole::Dest, &[]).await;
    assert_eq!((backend.head("a").await, backend.list_uploads("a").await), (Ok(None), Ok(vec![])));
    backend.sync().await.unwrap();
    assert!(!root.exists());

    let etag = put_multipart(&backend, "a", b"1", &Condition::Absent).await.unwrap();
    put_object(&backend, "a", b"2", &Condition::Matches(etag.clone())).await.unwrap();
    assert_error(put_object(&backend, "a", b"3", &Condition::Matches(etag)).await, Precondition, "");
    create_object(&backend, "x/y/z", b"").await.unwrap();
    backend.delete("x/y/z", &ANY_VERSION).await.unwrap();
    backend.sync().await.unwrap();
    assert_eq!(list_file_names(&root), ["a"]);
}

#[tokio::test]
async fn symlink_or_wrong_file_type_in_dest_is_a_conflict() {
    let root = tempdir().unwrap();
    let outside = tempdir().unwrap();
    let join_root = |name| root.path().join(name);
    fs::write(outside.path().join("existing"), "kept").unwrap();
    symlink(outside.path(), join_root("linked")).unwrap();
    symlink(outside.path().join("existing"), join_root("link")).unwrap();
    symlink(outside.path().join("new"), join_root("dangling")).unwrap();
    fs::create_dir(join_root("directory")).unwrap();
    fs::write(join_root("file"), "").unwrap();
    let backend = open_backend(root.path(), LocationRole::Dest, &[]).await;
    for (key, expected_text) in [
        ("linked/existing", "symlink"),
        ("linked/deep/new", "symlink"),
        ("link", "symlink"),
        ("dangling", "symlink"),
        ("directory", "is a directory"),
        ("file/a", "expected a directory"),
    ] {
        assert_error(backend.head(key).await, Conflict, expected_text);
        assert_error(backend.delete(key, &ANY_VERSION).await, Conflict, expected_text);
        for condition in [Condition::Absent, Condition::Matches("x".into())] {
            assert_error(put_object(&backend, key, b"data", &condition).await, Conflict, expected_text);
            assert_error(put_multipart(&backend, key, b"data", &condition).await, Conflict, expected_text);
        }
    }
    assert_eq!(list_keys(&backend, "", ListFrom::Start, 9).await, (vec!["file".into()], None));
    assert_eq!(list_keys(&backend, "linked/", ListFrom::Start, 9).await, (vec![], None));
    symlink(outside.path(), join_root("_s3unpack")).unwrap();
    assert_error(backend.create_upload("a", &build_attributes()).await, Conflict, "symlink");
    assert_eq!(list_file_names(outside.path()), ["existing"]);
    assert_eq!(fs::read(outside.path().join("existing")).unwrap(), b"kept");
}

#[tokio::test]
async fn symlink_in_the_dest_root_is_resolved() {
    let directory = tempdir().unwrap();
    let real_path = directory.path().canonicalize().unwrap().join("real");
    fs::create_dir(&real_path).unwrap();
    symlink(&real_path, directory.path().join("link")).unwrap();
    let backend = open_backend(directory.path().join("link/out"), LocationRole::Dest, &[]).await;
    create_object(&backend, "a", b"1").await.unwrap();
    assert_eq!(backend.url("a"), real_path.join("out/a").to_str().unwrap());
    assert_eq!(fs::read(backend.url("a")).unwrap(), b"1");
}

#[tokio::test]
async fn key_that_is_not_a_valid_path_is_a_bad_name() {
    let directory = tempdir().unwrap();
    let backend = open_backend(directory.path().join("out"), LocationRole::Dest, &[]).await;
    let long_name = "n".repeat(300);
    for key in ["../a", "/a", "a//b", "a/./b", "a/", "a\0b", &long_name, &format!("{long_name}/a")] {
        assert_error(create_object(&backend, key, b"").await, BadName, "");
    }
    assert_eq!(list_file_names(&directory.path().join("out")), [""; 0]);
    assert_eq!(list_file_names(directory.path()), ["out"]);
}

#[tokio::test]
async fn edited_file_loses_its_user_metadata() {
    let directory = tempdir().unwrap();
    let backend = open_backend(directory.path(), LocationRole::Dest, &[]).await;
    let etag = create_object(&backend, "a", b"data").await.unwrap();
    fs::write(directory.path().join("a"), "edit").unwrap();
    let actual = backend.head("a").await.unwrap().unwrap();
    assert_eq!((actual.metadata, actual.crc32), (vec![], None));
    assert_ne!(actual.etag, etag);
}

#[tokio::test]
async fn read_fails_if_the_file_is_rewritten() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a");
    fs::write(&path, "first").unwrap();
    let download = open_backend(&path, LocationRole::Source, &[]).await.get("a", 0..5, &ANY_VERSION).await.unwrap();
    fs::write(&path, "second").unwrap();
    assert_error(collect_body(download).await, Precondition, path.to_str().unwrap());
}

#[tokio::test]
async fn upload_from_before_a_reboot_is_verified_on_completion() {
    let directory = tempdir().unwrap();
    let open_dest = async || open_backend(directory.path(), LocationRole::Dest, &[]).await;
    for (key, is_corrupt) in [("valid", false), ("corrupt", true)] {
        let (upload, mut part) = start_upload(&open_dest().await, key, b"data").await;
        part.etag = "from-another-boot".into();
        if is_corrupt {
            fs::write(directory.path().join("_s3unpack/uploads").join(&upload.id), [0; 4]).unwrap();
        }
        let result = complete_upload(&open_dest().await, &upload, &part, &Condition::Absent).await;
        assert_eq!(result.map_err(|error| error.kind()).err(), is_corrupt.then_some(UploadLost));
    }
    assert_eq!(list_file_names(directory.path()), ["_s3unpack", "valid"]);
    assert_eq!(open_dest().await.head("valid").await.unwrap().unwrap().metadata.len(), 2);
}

#[tokio::test]
async fn replacement_removes_the_staged_file_of_a_killed_process() {
    let directory = tempdir().unwrap();
    let backend = open_backend(directory.path(), LocationRole::Dest, &[]).await;
    let etag = create_object(&backend, "a", b"old").await.unwrap();
    let (upload, _) = start_upload(&backend, "a", b"half written").await;
    let uploads_directory = directory.path().join("_s3unpack/uploads");
    let orphan_name = format!("{}-whole", upload.id.split_once('-').unwrap().0);
    fs::rename(uploads_directory.join(&upload.id), uploads_directory.join(orphan_name)).unwrap();
    put_object(&backend, "a", b"new", &Condition::Matches(etag)).await.unwrap();
    assert_eq!(
        (read_object(&backend, "a").await, list_file_names(directory.path())),
        (b"new".to_vec(), vec!["a".to_owned()])
    );
}

#[tokio::test]
async fn upload_id_with_path_segments_is_rejected() {
    let directory = tempdir().unwrap();
    let backend = open_backend(directory.path(), LocationRole::Dest, &[]).await;
    create_object(&backend, "existing", b"kept").await.unwrap();
    start_upload(&backend, "a", b"").await;
    let upload = Upload { key: "a".into(), id: "../../existing".into() };
    assert_error(upload_part(&backend, &upload, 1, 0, b"data").await, UploadLost, "");
    backend.abort_upload(&upload).await.unwrap();
    assert_eq!(read_object(&backend, "existing").await, b"kept");
}

#[tokio::test]
async fn source_listing_follows_symlinks_except_cycles() {
    let root = tempdir().unwrap();
    let outside = tempdir().unwrap();
    fs::create_dir(root.path().join("d")).unwrap();
    fs::write(root.path().join("d/a"), "").unwrap();
    fs::write(outside.path().join("b"), "linked").unwrap();
    symlink("..", root.path().join("d/up")).unwrap();
    symlink(outside.path(), root.path().join("elsewhere")).unwrap();
    symlink(root.path(), outside.path().join("back")).unwrap();
    let backend = open_backend(root.path(), LocationRole::Source, &[]).await;
    assert_eq!(list_keys(&backend, "", ListFrom::Start, 1).await, (vec!["d/a".into(), "elsewhere/b".into()], None));
    assert_eq!(read_object(&backend, "elsewhere/b").await, b"linked");
    assert_eq!(Path::new(&backend.resolve_url("elsewhere/b")), outside.path().canonicalize().unwrap().join("b"));
    assert_eq!((backend.head("").await, backend.head("d").await), (Ok(None), Ok(None)));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn unlistable_source_entries_are_reported_after_the_last_page() {
    use std::os::unix::ffi::OsStrExt;

    let directory = tempdir().unwrap();
    fs::write(directory.path().join(std::ffi::OsStr::from_bytes(b"a\xff.zip")), "").unwrap();
    symlink("nowhere", directory.path().join("b.zip")).unwrap();
    fs::write(directory.path().join("c.zip"), "").unwrap();
    let (keys, error) =
        list_keys(&open_backend(directory.path(), LocationRole::Source, &[]).await, "", ListFrom::Start, 9).await;
    assert_eq!(keys, ["c.zip"]);
    assert!(assert_error(error.map_or(Ok(()), Err), BadName, "not UTF-8").starts_with("2 entries"));
}

#[tokio::test]
async fn new_backend_resumes_a_listing_in_key_order_from_any_token() {
    let directory = tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut keys = std::collections::BTreeSet::new();
    for _ in 0..150 {
        let directory_path: String = (0..rng.usize(0..4)).map(|_| ["a/", "a-/", "a0/"][rng.usize(0..3)]).collect();
        let key = format!("{directory_path}{}", ["a.", "a1", "a--", "b"][rng.usize(0..4)]);
        fs::create_dir_all(directory.path().join(directory_path)).unwrap();
        fs::write(directory.path().join(&key), "").unwrap();
        keys.insert(key);
    }
    let mut actual = Vec::new();
    let mut from = Some(ListFrom::Start);
    while let Some(start) = from {
        let page = open_backend(directory.path(), LocationRole::Source, &[])
            .await
            .list("", &start, rng.u32(1..5))
            .await
            .unwrap();
        actual.extend(page.objects.into_iter().map(|(key, _)| key));
        from = page.token.map(ListFrom::Token);
    }
    assert_eq!(actual, Vec::from_iter(keys));
}

#[tokio::test]
async fn symlinked_directory_is_listed_in_key_order() {
    let root = tempdir().unwrap();
    let outside = tempdir().unwrap();
    fs::write(outside.path().join("b"), "").unwrap();
    symlink(outside.path(), root.path().join("a")).unwrap();
    for name in ["a.zip", "a0"] {
        fs::write(root.path().join(name), "").unwrap();
    }
    let backend = open_backend(root.path(), LocationRole::Source, &[]).await;
    assert_eq!(list_keys(&backend, "", ListFrom::Start, 1).await.0, ["a.zip", "a/b", "a0"]);
    assert_eq!(list_keys(&backend, "", ListFrom::After("a.zip".into()), 9).await.0, ["a/b", "a0"]);
}

#[tokio::test]
async fn listing_error_is_counted_once_when_a_new_backend_resumes() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("b"), "").unwrap();
    fs::write(directory.path().join("d"), "").unwrap();
    for name in ["a", "c", "e"] {
        symlink("missing", directory.path().join(name)).unwrap();
    }
    let mut from = ListFrom::Start;
    let error = loop {
        match open_backend(directory.path(), LocationRole::Source, &[]).await.list("", &from, 1).await {
            Ok(page) => from = ListFrom::Token(page.token.unwrap()),
            Err(error) => break error,
        }
    };
    assert!(error.to_string().starts_with("3 entries"), "{error}");
}

#[tokio::test]
async fn rewrite_with_a_preserved_mtime_changes_the_revision_and_fails_the_read() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a");
    fs::write(&path, "first").unwrap();
    let backend = open_backend(&path, LocationRole::Source, &[]).await;
    let download = backend.get("a", 0..5, &ANY_VERSION).await.unwrap();
    // The ctime advances in ticks of several milliseconds.
    while backend.head("a").await.unwrap().unwrap().revision == download.info.revision {
        fs::write(&path, "other").unwrap();
        fs::File::open(&path).unwrap().set_modified(download.info.modified.unwrap()).unwrap();
    }
    assert_eq!(backend.head("a").await.unwrap().unwrap().etag, download.info.etag);
    assert_error(collect_body(download).await, Precondition, "changed");
}

#[tokio::test]
async fn read_continues_after_the_link_count_changes() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a");
    fs::write(&path, "data").unwrap();
    let download = open_backend(&path, LocationRole::Source, &[]).await.get("a", 0..4, &ANY_VERSION).await.unwrap();
    fs::remove_file(&path).unwrap();
    assert_eq!(collect_body(download).await.unwrap(), b"data");
}

#[tokio::test]
async fn replaced_file_keeps_its_mode_and_its_staged_file_is_no_more_accessible() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a");
    let get_mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o7777;
    let backend = open_backend(directory.path(), LocationRole::Dest, &[]).await;
    let mut etag = create_object(&backend, "a", b"0").await.unwrap();
    for mode in [0o600, 0o640, 0o444, 0o777] {
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        etag = put_object(&backend, "a", b"1", &Condition::Matches(etag)).await.unwrap();
        assert_eq!(get_mode(&path), mode);

        let (upload, part) = start_upload(&backend, "a", b"2").await;
        assert_eq!(get_mode(&directory.path().join("_s3unpack/uploads").join(&upload.id)), mode | 0o600);
        etag = complete_upload(&backend, &upload, &part, &Condition::Matches(etag)).await.unwrap();
        assert_eq!(get_mode(&path), mode);
        assert_eq!(backend.head("a").await.unwrap().unwrap().metadata.len(), 2);
    }
}
