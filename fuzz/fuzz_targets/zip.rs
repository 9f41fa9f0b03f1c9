//! Walks arbitrary bytes as a zip.
#![no_main]

use s3unpack_archive::format::Format;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| s3unpack_fuzz::check_archive(Format::Zip, bytes));
