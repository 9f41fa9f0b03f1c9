//! The URL of an SQS queue, and the client for its region.

use std::str::FromStr;

use s3unpack_core::{Error, Result};
use url::Url;

use crate::engine::Engine;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct QueueUrl(Url);

impl QueueUrl {
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    /// Creates a client for the queue's region. The SDK selects the endpoint by the client's region, not by the URL.
    pub async fn create_client(&self, engine: &Engine) -> aws_sdk_sqs::Client {
        aws_sdk_sqs::Client::new(&engine.build_service_config(self.get_region()).await)
    }

    fn get_region(&self) -> Option<&str> {
        let (region, domain) = self.0.host_str()?.strip_prefix("sqs.")?.split_once('.')?;
        domain.starts_with("amazonaws.").then_some(region)
    }
}

impl FromStr for QueueUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self).ok_or_else(|| Error::usage("expected a queue URL, such as https://sqs.REGION.amazonaws.com/..."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn region_is_parsed_only_from_an_aws_host() {
        let parse_url = |url: &str| url.parse::<QueueUrl>().unwrap();
        assert_eq!(parse_url("https://sqs.eu-west-1.amazonaws.com/1/q").get_region(), Some("eu-west-1"));
        assert_eq!(parse_url("http://127.0.0.1:5000/1/q").get_region(), None);
    }

    #[test]
    fn queue_arn_is_rejected() {
        assert!("arn:aws:sqs:eu-west-1:1:q".parse::<QueueUrl>().is_err());
    }
}
