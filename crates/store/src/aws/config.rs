//! Loads the `SdkConfig` for an identity: its credentials, region and endpoint.
//!
//! Every configuration has timeouts, including those of the STS, SSO and sign-in clients inside its credentials
//! provider.

use std::time::Duration;

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_s3::config::{SharedCredentialsProvider, SharedHttpClient};
use aws_types::os_shim_internal::{Env, Fs};
use aws_types::service_config::ServiceConfigKey;
use s3unpack_core::{Error, Result};

use super::timeouts::build_timeout_config;
use super::transport::build_http_client;
use crate::error_chain::format_error_chain;
use crate::options::{LocationRole, StoreOptions};

/// The region of the first S3 request if none is configured. S3's response names the bucket's actual region, which is
/// faster than querying the instance metadata service, especially where that service is unreachable.
const DEFAULT_REGION: Region = Region::from_static("us-east-1");

/// The options that select an S3 configuration. A source and a DEST with equal options share credentials.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct IdentityOptions {
    profile: Option<String>,
    region: Option<String>,
    role_arn: Option<String>,
    external_id: Option<String>,
    is_anonymous: bool,
}

impl IdentityOptions {
    pub fn new(options: &StoreOptions, role: LocationRole) -> Self {
        let external_id =
            role.select_option(&options.external_id, &options.source_external_id, &options.dest_external_id);
        Self {
            profile: role.select_option(&options.profile, &options.source_profile, &options.dest_profile),
            region: role.select_option(&options.region, &options.source_region, &options.dest_region),
            role_arn: role.select_option(&options.role_arn, &options.source_role_arn, &options.dest_role_arn),
            external_id: external_id.map(|id| id.expose().to_owned()),
            is_anonymous: options.no_sign_request && role == LocationRole::Source,
        }
    }
}

/// Creates the configuration of every AWS client.
pub(crate) struct ConfigFactory {
    http_client: SharedHttpClient,
    /// The `SdkConfig` that a library caller passed. It replaces the configuration from the environment.
    caller_config: Option<SdkConfig>,
}

impl ConfigFactory {
    pub fn new(caller_config: Option<SdkConfig>) -> Result<Self> {
        Ok(Self { http_client: build_http_client()?, caller_config })
    }

    /// Returns whether expired credentials can be refreshed. Access keys from environment variables cannot be
    /// refreshed.
    pub fn can_refresh_credentials(&self, identity: &IdentityOptions) -> bool {
        self.caller_config.is_some()
            || identity.profile.is_some()
            || identity.role_arn.is_some()
            || std::env::var_os("AWS_ACCESS_KEY_ID").is_none()
    }

    pub async fn load_s3_config(&self, identity: &IdentityOptions) -> Result<SdkConfig> {
        let profile = identity.profile.as_deref();
        if let Some(profile) = profile {
            require_profile(profile).await?;
        }
        let region = self.resolve_region(identity.region.as_deref(), profile).await.unwrap_or(DEFAULT_REGION);
        let config = self.load_config(profile, Some(region)).await;
        let credentials_provider = match &identity.role_arn {
            _ if identity.is_anonymous => None,
            None => return Ok(config),
            Some(role_arn) => {
                let mut builder = AssumeRoleProvider::builder(role_arn).session_name("s3unpack").configure(&config);
                if let Some(external_id) = &identity.external_id {
                    builder = builder.external_id(external_id);
                }
                Some(SharedCredentialsProvider::new(builder.build().await))
            }
        };
        let mut builder = config.into_builder();
        builder.set_credentials_provider(credentials_provider);
        Ok(builder.build())
    }

    /// Loads the configuration for services other than S3. They do not redirect to the correct region, so there is no
    /// default region, and the SDK queries the instance metadata service if none is configured.
    pub async fn load_service_config(&self, options: &StoreOptions) -> SdkConfig {
        let profile = options.profile.as_deref();
        self.load_config(profile, self.resolve_region(options.region.as_deref(), profile).await).await
    }

    async fn load_config(&self, profile: Option<&str>, region: Option<Region>) -> SdkConfig {
        let profile_credentials = match profile {
            Some(profile) => Some(self.build_profile_credentials(profile, region.clone()).await),
            None => None,
        };
        if let Some(config) = &self.caller_config {
            // A configuration from `SdkConfig::builder` can lack components that clients require.
            let mut builder = config
                .to_builder()
                .region(region)
                .timeout_config(build_timeout_config(Duration::ZERO))
                .behavior_version(config.behavior_version().unwrap_or_else(get_behavior_version))
                .http_client(config.http_client().unwrap_or_else(|| self.http_client.clone()))
                .time_source(config.time_source().unwrap_or_default());
            builder.set_credentials_provider(profile_credentials.or_else(|| config.credentials_provider()));
            return builder.build();
        }
        let mut loader = aws_config::defaults(get_behavior_version())
            .http_client(self.http_client.clone())
            .timeout_config(build_timeout_config(Duration::ZERO));
        if let Some(region) = region {
            loader = loader.region(region);
        }
        if let Some((profile, credentials)) = profile.zip(profile_credentials) {
            loader = loader.profile_name(profile).credentials_provider(credentials);
        }
        loader.load().await
    }

    /// As in the AWS CLI, an explicit profile takes precedence over keys in the environment. The SDK's default chain
    /// has the opposite order.
    async fn build_profile_credentials(&self, profile: &str, region: Option<Region>) -> SharedCredentialsProvider {
        let provider_config = ProviderConfig::without_region()
            .with_region(region.or(Some(DEFAULT_REGION)))
            .with_behavior_version(Some(get_behavior_version()))
            .with_timeout_config(build_timeout_config(Duration::ZERO))
            .with_http_client(self.http_client.clone());
        let profile_provider =
            ProfileFileCredentialsProvider::builder().configure(&provider_config).profile_name(profile).build();
        let default_chain =
            DefaultCredentialsChain::builder().configure(provider_config).profile_name(profile).region(DEFAULT_REGION);
        let chain = CredentialsProviderChain::first_try("Profile", profile_provider);
        SharedCredentialsProvider::new(chain.or_else("Default", default_chain.build().await))
    }

    /// Returns `region_option`, or else the region of the caller's configuration, the environment or `profile`.
    async fn resolve_region(&self, region_option: Option<&str>, profile: Option<&str>) -> Option<Region> {
        let explicit_region = region_option.map(|region| Region::new(region.to_owned()));
        if let Some(config) = &self.caller_config {
            return explicit_region.or_else(|| config.region().cloned());
        }
        let mut profile_provider = ProfileFileRegionProvider::builder();
        if let Some(profile) = profile {
            profile_provider = profile_provider.profile_name(profile);
        }
        RegionProviderChain::first_try(explicit_region)
            .or_else(EnvironmentVariableRegionProvider::new())
            .or_else(profile_provider.build())
            .region()
            .await
    }
}

/// Returns the S3 endpoint that the caller, the environment or the profile configured.
pub(crate) fn get_s3_endpoint(config: &SdkConfig) -> Option<String> {
    let shared_endpoint = config.endpoint_url().map(str::to_owned);
    // As in the SDK, an endpoint that is set in code takes precedence over the environment.
    if config.get_origin("endpoint_url").is_client_config() {
        return shared_endpoint;
    }
    let key = ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL").profile("endpoint_url").build();
    let s3_endpoint = config.service_config().zip(key.ok()).and_then(|(settings, key)| settings.load_config(key));
    s3_endpoint.or(shared_endpoint)
}

/// Pinned, so that an SDK upgrade does not change defaults such as retries.
fn get_behavior_version() -> BehaviorVersion {
    BehaviorVersion::v2026_12_14()
}

/// Fails if the profile does not exist. The SDK would silently fall back to other credentials.
async fn require_profile(name: &str) -> Result<()> {
    let profiles = aws_config::profile::load(&Fs::real(), &Env::real(), &Default::default(), None)
        .await
        .map_err(|error| Error::usage(format_error_chain(&error)).with_source(error))?;
    match profiles.get_profile(name) {
        Some(_) => Ok(()),
        None => Err(Error::usage(format!("there is no AWS profile named {name:?}"))
            .with_hint("`aws configure list-profiles` lists the profiles in ~/.aws/config and ~/.aws/credentials")),
    }
}
