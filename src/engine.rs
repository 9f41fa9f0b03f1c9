//! The library's entry point: the engine crate's resources, combined with the options of the jobs that use them.

use std::sync::Arc;

use aws_config::SdkConfig;
use s3unpack_core::Result;
use s3unpack_engine::{Control, Inspector, Job, JobConfig, Report};
use s3unpack_store::{Connector, Location};
use s3unpack_tables::ConversionSink;

use crate::options::{ConvertOptions, Options, ReadOptions, WriteOptions};

/// Expands and inspects archives. Clones share one memory budget and one set of clients.
///
/// Its async methods must be called inside a Tokio runtime.
#[derive(Clone)]
pub struct Engine {
    inner: s3unpack_engine::Engine,
    job_config: JobConfig,
    options: Arc<Options>,
}

impl Engine {
    /// Validates `options`. It does no I/O. The AWS configuration is loaded from the environment on first use.
    pub fn new(options: Options) -> Result<Self> {
        let connector = Connector::new(options.store.clone())?;
        Self::with_connector(options, connector)
    }

    /// Like [`Engine::new`], but the credentials, region and endpoint come from `sdk_config` instead of the
    /// environment. A profile, role, region or endpoint in `options.store` takes precedence.
    pub fn with_sdk_config(options: Options, sdk_config: SdkConfig) -> Result<Self> {
        let connector = Connector::with_sdk_config(options.store.clone(), sdk_config)?;
        Self::with_connector(options, connector)
    }

    /// Returns an engine whose jobs use these options, and that shares this engine's memory budget and clients.
    ///
    /// ```
    /// use s3unpack::options::{ConvertOptions, ReadOptions, WriteOptions};
    /// use s3unpack::{Engine, Options};
    ///
    /// let engine = Engine::new(Options::default())?;
    /// let read = ReadOptions { include: vec!["*.csv".into()], ..ReadOptions::default() };
    /// let csv_engine = engine.with_job_options(read, WriteOptions::default(), ConvertOptions::default())?;
    /// # Ok::<(), s3unpack::Error>(())
    /// ```
    pub fn with_job_options(&self, read: ReadOptions, write: WriteOptions, convert: ConvertOptions) -> Result<Self> {
        let options = Options { read, write, convert, ..self.options().clone() };
        Self::from_inner(self.inner.clone(), options)
    }

    fn with_connector(options: Options, connector: Connector) -> Result<Self> {
        let inner = s3unpack_engine::Engine::new(connector, options.resources.memory)?;
        Self::from_inner(inner, options)
    }

    fn from_inner(inner: s3unpack_engine::Engine, options: Options) -> Result<Self> {
        let sink = Arc::new(ConversionSink::new(options.convert.clone())?);
        let job_config = JobConfig::new(options.read.clone(), options.write.clone(), sink)?;
        Ok(Self { inner, job_config, options: Arc::new(options) })
    }

    /// Returns the options that this engine's jobs use.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Expands the job's source into its DEST.
    ///
    /// An error means that the job could not start, or could not list its prefix. Failed archives are in the report.
    pub async fn expand(&self, job: &Job, control: &Control) -> Result<Report> {
        // The large future is boxed, so that it is allocated only while the job runs and not inlined in the caller's.
        Box::pin(self.inner.expand(job, &self.job_config, control)).await
    }

    /// Passes the members of an archive, or of every archive under a prefix, to `inspector`. It writes nothing.
    pub async fn inspect(&self, source: &Location, control: &Control, inspector: Arc<dyn Inspector>) -> Result<Report> {
        Box::pin(self.inner.inspect(source, &self.job_config, control, inspector)).await
    }

    pub(crate) fn inner(&self) -> &s3unpack_engine::Engine {
        &self.inner
    }

    #[cfg(feature = "tables")]
    pub(crate) fn job_config(&self) -> &JobConfig {
        &self.job_config
    }

    /// Returns the configuration for a client of a service other than S3. `region` overrides the default region.
    pub(crate) async fn build_service_config(&self, region: Option<&str>) -> SdkConfig {
        Box::pin(self.inner.connector().build_service_config(region)).await
    }
}
