//! The library API, used only through the names that `s3unpack` exports.

use std::io::Read;
use std::sync::{Arc, Mutex};

use aws_config::{BehaviorVersion, Region};
use aws_sdk_s3::config::{Credentials, SharedCredentialsProvider};
use s3unpack::options::{
    ChecksumAlgorithm, ConvertOptions, DecimalMark, Encoding, FirstRow, InputFormat, OutputFormat, ReadOptions,
    WriteOptions,
};
use s3unpack::{Control, Engine, Inspector, Job, Member, MemberKind, Options, Resources, Result, SdkConfig};

use crate::support::fixtures::build_zip;
use crate::support::{TestBucket, assert_files_equal, build_file_map, get_credentials};

/// Creates an engine that can reach `bucket` only through its `SdkConfig`.
fn create_engine(bucket: &TestBucket, options: Options) -> Engine {
    let (access_key, secret_key) = get_credentials();
    let sdk_config = SdkConfig::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new("us-east-1"))
        .endpoint_url(bucket.endpoint())
        .credentials_provider(SharedCredentialsProvider::new(Credentials::new(
            access_key, secret_key, None, None, "test",
        )))
        .build();
    Engine::with_sdk_config(options, sdk_config).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn jobs_with_different_options_share_an_engine_with_an_sdk_config() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("a.zip", build_zip([("d/a.json", r#"[{"a":1}]"#), ("d/b.txt", "b")]));
    let mut options = Options::default();
    options.read.include = vec!["*.txt".into()];
    options.store.checksum = ChecksumAlgorithm::Crc32;
    let text_engine = create_engine(&bucket, options);

    let read = ReadOptions { include: vec!["*.json".into()], ..ReadOptions::default() };
    let write = WriteOptions { strip_components: 1, ..WriteOptions::default() };
    let convert = ConvertOptions { to: Some(OutputFormat::Jsonl), ..ConvertOptions::default() };
    let json_engine = text_engine.with_job_options(read, write, convert).unwrap();

    for (engine, dest) in [(&text_engine, "text/"), (&json_engine, "json/")] {
        let job = Job::new(bucket.format_url("a.zip").parse().unwrap(), bucket.format_url(dest).parse().unwrap());
        assert!(engine.expand(&job, &Control::default()).await.unwrap().is_success());
    }
    assert_files_equal(&bucket.read_outputs("text/"), &build_file_map([("d/b.txt", "b")]));
    assert_files_equal(&bucket.read_outputs("json/"), &build_file_map([("a.jsonl", "{\"a\":1}\n")]));
}

#[test]
fn table_options_can_be_set_with_exported_types() {
    let mut options = Options::default();
    options.convert.to = Some(OutputFormat::Jsonl);
    options.convert.input.input_format = Some(InputFormat::Csv);
    options.convert.input.encoding = Encoding::for_label(b"windows-1252");
    options.convert.input.first_row = Some(FirstRow::Data);
    options.convert.input.decimal_mark = Some(DecimalMark::Comma);
    assert!(options.convert.converts_members());
}

#[derive(Default)]
struct TextCollector(Mutex<String>);

impl Inspector for TextCollector {
    fn should_read(&self, _: &str, member: &Member) -> bool {
        member.kind == MemberKind::File
    }

    fn read(&self, _: &str, _: &Member, bytes: &mut dyn Read, _: &dyn Resources) -> Result<()> {
        bytes.read_to_string(&mut self.0.lock().unwrap())?;
        Ok(())
    }

    fn requires_archive_order(&self) -> bool {
        true
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn inspector_reads_members_in_archive_order() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("a.zip", build_zip([("b", "first "), ("a", "second")]));
    let engine = create_engine(&bucket, Options::default());
    let collector = Arc::new(TextCollector::default());
    let source = bucket.format_url("a.zip").parse().unwrap();
    assert!(engine.inspect(&source, &Control::default(), collector.clone()).await.unwrap().is_success());
    assert_eq!(*collector.0.lock().unwrap(), "first second");
}
