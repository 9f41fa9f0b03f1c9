//! Creates the backend for a location, and the configuration for every other AWS client.
//!
//! Backends and clients share connection pools and credentials. Each configuration is loaded at most once.

use std::collections::HashMap;
use std::sync::Arc;

use aws_config::{Region, SdkConfig};
use parking_lot::Mutex;
use s3unpack_core::{Error, Result, Secret};
use tokio::sync::OnceCell;

use crate::aws::{self, ConfigFactory, IdentityOptions};
use crate::backend::Backend;
use crate::http::{HttpBackend, HttpSession};
use crate::local::LocalBackend;
use crate::location::Location;
use crate::options::{LocationRole, StoreOptions, normalize_endpoint};
use crate::s3::{ConnectionConfig, EndpointCapabilities, RequestSettings, S3Backend};

/// Creates backends and AWS configurations. No AWS configuration is loaded until a caller needs one.
pub struct Connector {
    options: StoreOptions,
    request_settings: Arc<RequestSettings>,
    config_factory: ConfigFactory,
    http_session: OnceCell<Arc<HttpSession>>,
    service_config: OnceCell<SdkConfig>,
    /// Locked while a configuration loads, so that each is loaded once.
    s3_configs: tokio::sync::Mutex<HashMap<IdentityOptions, SdkConfig>>,
    capabilities_by_endpoint: Mutex<HashMap<Option<String>, Arc<EndpointCapabilities>>>,
    s3_backends: Mutex<HashMap<(LocationRole, String), Arc<S3Backend>>>,
}

impl Connector {
    /// Validates `options`, and creates a connector that loads its AWS configuration from the environment.
    pub fn new(options: StoreOptions) -> Result<Self> {
        Self::from_optional_sdk_config(options, None)
    }

    /// Like [`Connector::new`], but uses the credentials, region and endpoint from `sdk_config` instead of the
    /// environment. An explicit profile, role, region or endpoint in `options` overrides `sdk_config`.
    pub fn with_sdk_config(options: StoreOptions, sdk_config: SdkConfig) -> Result<Self> {
        Self::from_optional_sdk_config(options, Some(sdk_config))
    }

    fn from_optional_sdk_config(options: StoreOptions, sdk_config: Option<SdkConfig>) -> Result<Self> {
        options.validate()?;
        // Reports a malformed `--header` before any job starts.
        HttpSession::new(&options.header)?;
        Ok(Self {
            request_settings: Arc::new(RequestSettings::new(&options)?),
            options,
            config_factory: ConfigFactory::new(sdk_config)?,
            http_session: OnceCell::new(),
            service_config: OnceCell::new(),
            s3_configs: Default::default(),
            capabilities_by_endpoint: Default::default(),
            s3_backends: Default::default(),
        })
    }

    /// Returns the backend for `location`, and the location's key in it. Each bucket has one backend per
    /// [`LocationRole`].
    ///
    /// A local DEST, or a local source that is a directory, is the root of its backend and has the key `""`.
    pub async fn open(&self, location: &Location, role: LocationRole) -> Result<(Arc<dyn Backend>, String)> {
        match (location, role) {
            (Location::S3 { bucket, key }, _) => Ok((self.open_bucket(bucket, role).await?, key.clone())),
            (Location::Local(path), _) => {
                let (backend, key) = LocalBackend::open(path, role).await?;
                Ok((Arc::new(backend), key))
            }
            (Location::Http(url), LocationRole::Source) => {
                // The secret is read for each job, because it may have been rotated.
                let session = match self.options.header_secret {
                    Some(_) => self.create_http_session().await?,
                    None => self.http_session.get_or_try_init(|| self.create_http_session()).await?.clone(),
                };
                Ok((Arc::new(HttpBackend::new(session, url.clone())), String::new()))
            }
            (Location::Http(_), LocationRole::Dest) => Err(Error::usage(format!(
                "{location} is not a valid DEST: expected s3://bucket/prefix/ or a directory"
            ))),
        }
    }

    /// Returns the configuration for a service other than S3, with connect, attempt and operation timeouts. Of the
    /// options, only `--profile` and `--region` apply, and `region` overrides the latter.
    pub async fn build_service_config(&self, region: Option<&str>) -> SdkConfig {
        let load_config = || Box::pin(self.config_factory.load_service_config(&self.options));
        let config = self.service_config.get_or_init(load_config).await;
        match region {
            Some(region) => config.to_builder().region(Region::new(region.to_owned())).build(),
            None => config.clone(),
        }
    }

    /// Like [`Connector::build_service_config`], with the longer timeouts and additional attempts that Glue and Athena
    /// need under throttling. Also configure the client with [`aws::build_unlimited_retry_partition`].
    pub async fn build_catalog_config(&self, region: Option<&str>) -> SdkConfig {
        aws::apply_catalog_retry_policy(self.build_service_config(region).await)
    }

    /// Returns the string value of a Secrets Manager secret.
    pub async fn read_secret(&self, name_or_arn: &str) -> Result<Secret> {
        aws::read_secret(&self.build_service_config(None).await, name_or_arn).await
    }

    async fn create_http_session(&self) -> Result<Arc<HttpSession>> {
        let mut headers = self.options.header.clone();
        if let Some(name_or_arn) = &self.options.header_secret {
            headers.push(self.read_secret(name_or_arn).await?);
        }
        HttpSession::new(&headers).map(Arc::new)
    }

    async fn open_bucket(&self, bucket: &str, role: LocationRole) -> Result<Arc<dyn Backend>> {
        let cache_key = (role, bucket.to_owned());
        if let Some(backend) = self.s3_backends.lock().get(&cache_key) {
            return Ok(backend.clone());
        }
        let identity = IdentityOptions::new(&self.options, role);
        let sdk_config = self.get_or_load_s3_config(&identity).await?;
        let endpoint = self.options.get_endpoint(role).or_else(|| aws::get_s3_endpoint(&sdk_config));
        let endpoint = endpoint.as_deref().map(normalize_endpoint).transpose()?;
        let capabilities = self
            .capabilities_by_endpoint
            .lock()
            .entry(endpoint.clone())
            .or_insert_with(|| Arc::new(EndpointCapabilities::new(endpoint.as_deref())))
            .clone();
        let can_refresh_credentials = self.config_factory.can_refresh_credentials(&identity);
        let connection = ConnectionConfig { sdk_config, endpoint, capabilities, can_refresh_credentials };
        let create_backend = || Arc::new(S3Backend::new(bucket, connection, self.request_settings.clone()));
        Ok(self.s3_backends.lock().entry(cache_key).or_insert_with(create_backend).clone())
    }

    async fn get_or_load_s3_config(&self, identity: &IdentityOptions) -> Result<SdkConfig> {
        let mut configs = self.s3_configs.lock().await;
        if !configs.contains_key(identity) {
            configs.insert(identity.clone(), Box::pin(self.config_factory.load_s3_config(identity)).await?);
        }
        Ok(configs[identity].clone())
    }
}
