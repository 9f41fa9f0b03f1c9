//! An SQS queue on moto that belongs to one test.

use std::collections::HashMap;
use std::time::Duration;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_s3::types::{Event, NotificationConfiguration, QueueConfiguration};
use aws_sdk_sqs::config::{Credentials, SharedCredentialsProvider};
use aws_sdk_sqs::types::QueueAttributeName::{
    self, ApproximateNumberOfMessages, ApproximateNumberOfMessagesNotVisible, QueueArn, RedrivePolicy,
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::bucket::TestBucket;
use super::command::TestCommand;
use super::environment::{get_credentials, get_service_variable};

/// The delay before each GetQueueAttributes request. Tests poll with that request, and moto is easily overloaded.
const POLL_DELAY: Duration = Duration::from_millis(100);

/// A queue that is initially empty.
pub struct TestQueue {
    /// The queue URL.
    pub url: String,
    sdk_config: SdkConfig,
    sqs_client: aws_sdk_sqs::Client,
    runtime: Runtime,
}

impl TestQueue {
    /// Creates a standard queue with a random name.
    pub fn create() -> Self {
        Self::with_suffix("")
    }

    /// Creates a queue whose random name ends in `suffix`. The suffix `.fifo` creates a FIFO queue.
    pub fn with_suffix(suffix: &str) -> Self {
        let (access_key, secret_key) = get_credentials();
        let credentials = Credentials::new(access_key, secret_key, None, None, "test");
        let sdk_config = SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new("us-east-1"))
            .endpoint_url(get_service_variable("S3UNPACK_TEST_MOTO"))
            .credentials_provider(SharedCredentialsProvider::new(credentials))
            .build();
        let runtime = Runtime::new().unwrap();
        let sqs_client = aws_sdk_sqs::Client::new(&sdk_config);
        let mut request = sqs_client.create_queue().queue_name(format!("test-{:016x}{suffix}", fastrand::u64(..)));
        if suffix == ".fifo" {
            request = request.attributes(QueueAttributeName::FifoQueue, "true");
        }
        let url = runtime.block_on(request.send()).unwrap().queue_url.unwrap();
        Self { url, sdk_config, sqs_client, runtime }
    }

    /// Sets the SQS and SNS endpoints of `command` to moto.
    pub fn configure_command(command: TestCommand) -> TestCommand {
        let moto_url = get_service_variable("S3UNPACK_TEST_MOTO");
        command.env("AWS_ENDPOINT_URL_SQS", &moto_url).env("AWS_ENDPOINT_URL_SNS", &moto_url)
    }

    /// Creates a dead-letter queue, which receives this queue's messages after two deliveries.
    pub fn create_dead_letter_queue(&self) -> Self {
        let dead_letter_queue = Self::create();
        let policy = json!({"deadLetterTargetArn": dead_letter_queue.get_arn(), "maxReceiveCount": 2}).to_string();
        let request = self.sqs_client.set_queue_attributes().queue_url(&self.url).attributes(RedrivePolicy, policy);
        self.runtime.block_on(request.send()).unwrap();
        dead_letter_queue
    }

    /// Configures `bucket`, which must be on moto, to send its `ObjectCreated` notifications to this queue.
    pub fn subscribe_to_bucket(&self, bucket: &TestBucket) {
        let s3_config = aws_sdk_s3::config::Builder::from(&self.sdk_config).force_path_style(true).build();
        let rule = QueueConfiguration::builder().queue_arn(self.get_arn()).events(Event::S3ObjectCreated);
        let configuration = NotificationConfiguration::builder().queue_configurations(rule.build().unwrap()).build();
        let request = aws_sdk_s3::Client::from_conf(s3_config).put_bucket_notification_configuration();
        self.runtime.block_on(request.bucket(&bucket.name).notification_configuration(configuration).send()).unwrap();
    }

    /// Creates an SNS topic with raw message delivery to this queue, and returns its ARN.
    pub fn create_topic(&self) -> String {
        let sns_client = aws_sdk_sns::Client::new(&self.sdk_config);
        let create_request = sns_client.create_topic().name(self.url.rsplit('/').next().unwrap());
        let topic_arn = self.runtime.block_on(create_request.send()).unwrap().topic_arn.unwrap();
        let subscribe_request = sns_client.subscribe().topic_arn(&topic_arn).protocol("sqs").endpoint(self.get_arn());
        self.runtime.block_on(subscribe_request.attributes("RawMessageDelivery", "true").send()).unwrap();
        topic_arn
    }

    /// Sends one message with `body`.
    pub fn send_message(&self, body: impl ToString) {
        let request = self.sqs_client.send_message().queue_url(&self.url).message_body(body.to_string());
        self.runtime.block_on(request.send()).unwrap();
    }

    /// Receives up to ten visible messages, and parses their bodies as JSON.
    pub fn receive_messages(&self) -> Vec<Value> {
        let request = self.sqs_client.receive_message().queue_url(&self.url).max_number_of_messages(10);
        let response = self.runtime.block_on(request.send()).unwrap();
        response.messages().iter().map(|message| serde_json::from_str(message.body().unwrap()).unwrap()).collect()
    }

    /// Returns the number of visible messages and the number of in-flight messages.
    pub fn get_message_counts(&self) -> [u32; 2] {
        let attributes = self.get_attributes();
        [ApproximateNumberOfMessages, ApproximateNumberOfMessagesNotVisible]
            .map(|name| attributes[&name].parse().unwrap())
    }

    fn get_arn(&self) -> String {
        self.get_attributes()[&QueueArn].clone()
    }

    fn get_attributes(&self) -> HashMap<QueueAttributeName, String> {
        std::thread::sleep(POLL_DELAY);
        let request = self.sqs_client.get_queue_attributes().queue_url(&self.url);
        self.runtime.block_on(request.attribute_names(QueueAttributeName::All).send()).unwrap().attributes.unwrap()
    }
}
