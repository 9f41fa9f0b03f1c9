//! Archives from real archivers expand to the files that they were created from.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::process::Command;

use s3unpack_core::ErrorKind;

use crate::support::assertions::{assert_files_equal, expand_archive, expand_with_options};
use crate::support::data::{FileMap, build_file_map, generate_csv, generate_random_bytes};
use crate::support::harness::{PASSWORD, WalkOptions};

/// Creates a long non-ASCII path, incompressible data, an empty file, a sparse file and a symlink in `directory`.
/// Returns the regular files.
fn create_input_files(directory: &Path) -> FileMap {
    let long_path = "a long directory/".repeat(8) + "résumé 表.csv";
    let mut files = build_file_map([
        (long_path.as_str(), generate_csv(1, 70_000).repeat(2)),
        ("random.bin", generate_random_bytes(2, 9000)),
        ("empty", Vec::new()),
    ]);
    fs::create_dir_all(directory.join(&long_path).parent().unwrap()).unwrap();
    for (path, content) in &files {
        fs::write(directory.join(path), content).unwrap();
    }
    symlink("empty", directory.join("link")).unwrap();
    let sparse_file = File::create(directory.join("sparse.bin")).unwrap();
    sparse_file.set_len(400_000).unwrap();
    for index in 1..7 {
        sparse_file.write_all_at(b"region", index * 50_000).unwrap();
    }
    files.insert("sparse.bin".into(), fs::read(directory.join("sparse.bin")).unwrap());
    files
}

/// Runs each of the shell `commands`, which must archive the working directory to `$OUT` and may use `$PASSWORD`.
fn assert_round_trip(file_name: &str, commands: &[String]) {
    let root = tempfile::tempdir().unwrap();
    let input_directory = root.path().join("in");
    let archive_path = root.path().join(file_name);
    let expected = create_input_files(&input_directory);
    for command in commands {
        println!("{command}");
        let mut shell = Command::new("sh");
        shell.args(["-c", command]).current_dir(&input_directory).env("LC_ALL", "C.UTF-8");
        let output = shell.env("OUT", &archive_path).env("PASSWORD", PASSWORD).output().unwrap();
        assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
        let archive = fs::read(&archive_path).unwrap();
        fs::remove_file(&archive_path).unwrap();
        assert_files_equal(expand_archive(file_name, &archive), &expected);
        if command.contains("PASSWORD") {
            for password in [None, Some("incorrect".to_owned().into())] {
                let options = WalkOptions::with_config(|config| config.password = password);
                let error = expand_with_options(file_name, &archive, &options).map(drop).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Password);
            }
        }
    }
}

#[test]
#[ignore = "requires zip"]
fn info_zip_archives_expand_to_their_input() {
    let options = ["-0", "-9", "-fz", "-fd", "-Z bzip2", r#"-P "$PASSWORD""#];
    assert_round_trip("a.zip", &options.map(|option| format!(r#"zip -qry {option} "$OUT" ."#)));
    assert_round_trip("a.zip", &[r#"zip -qry - . | cat > "$OUT""#.into()]);
}

#[test]
#[ignore = "requires 7zz"]
fn seven_zip_archives_expand_to_their_input() {
    let zip_methods = [
        "Deflate64",
        "LZMA",
        "LZMA:eos=off",
        "PPMd",
        r#"Deflate -mem=AES256 -p"$PASSWORD""#,
        r#"PPMd -mem=ZipCrypto -p"$PASSWORD""#,
    ];
    assert_round_trip("a.zip", &zip_methods.map(|method| format!(r#"7zz a -snl -mm={method} "$OUT" ."#)));
    let options = [
        "",
        "-ms=off",
        "-mhc=off -m0=Copy",
        "-m0=LZMA",
        "-m0=PPMd",
        "-m0=BZip2",
        "-m0=Deflate64",
        "-mf=BCJ",
        "-mf=BCJ2",
        "-mf=ARM64",
        "-mf=Delta:4",
        r#"-p"$PASSWORD""#,
        r#"-mhe -p"$PASSWORD""#,
    ];
    assert_round_trip("a.7z", &options.map(|option| format!(r#"7zz a -snl {option} "$OUT" ."#)));
}

#[test]
#[ignore = "requires GNU tar"]
fn gnu_tar_archives_expand_to_their_input() {
    let options = ["oldgnu -S", "gnu -G", "ustar", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax -S"];
    assert_round_trip("a.tar", &options.map(|option| format!(r#"tar -cf "$OUT" --format={option} ."#)));
}

#[test]
#[ignore = "requires bsdtar"]
fn bsdtar_archives_expand_to_their_input() {
    let options = ["--format=pax -z", "--format=gnutar -j", "-J", "--zstd", "--lz4", "--format=zip", "--format=7zip"];
    assert_round_trip("export", &options.map(|option| format!(r#"bsdtar -cf - {option} . > "$OUT""#)));
}
