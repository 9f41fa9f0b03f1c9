//! The engine's public entry points.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use s3unpack_core::{Error, Result};
use s3unpack_store::{Attributes, Condition, Connector, Location, LocationRole, ObjectInfo, ObjectRef};

use crate::config::JobConfig;
use crate::expand::expand_job;
use crate::inspect::{Inspector, inspect_source};
use crate::job::{Control, Job};
use crate::output::{WriteDecision, write_single_object};
use crate::report::Report;
use crate::resources::EngineResources;

/// Expands and inspects archives. Clones share one memory budget and one set of clients.
///
/// Its async methods must be called inside a Tokio runtime.
#[derive(Clone)]
pub struct Engine {
    resources: Arc<EngineResources>,
}

impl Engine {
    /// Creates an engine with a budget of `memory_budget` bytes, or with the default. It does no I/O.
    pub fn new(connector: Connector, memory_budget: Option<u64>) -> Result<Self> {
        Ok(Self { resources: Arc::new(EngineResources::new(connector, memory_budget)?) })
    }

    /// Returns the memory budget, in bytes.
    pub fn memory_budget(&self) -> u64 {
        self.resources.budget.total_bytes
    }

    /// Returns the factory of the engine's clients and AWS configuration.
    pub fn connector(&self) -> &Connector {
        &self.resources.connector
    }

    /// Returns the store that contains `location`, and the location's key in it.
    pub async fn open(&self, location: &Location, role: LocationRole) -> Result<ObjectRef> {
        self.resources.open_location(location, role).await
    }

    /// Expands the job's source into its DEST.
    ///
    /// An error means that the job could not start, or could not list its prefix. Failed archives are in the report.
    pub async fn expand(&self, job: &Job, config: &JobConfig, control: &Control) -> Result<Report> {
        Box::pin(expand_job(&self.resources, job, &config.0, control)).await
    }

    /// Passes the members of an archive, or of every archive under a prefix, to `inspector`. It writes nothing.
    ///
    /// In the report, members that were read count as unchanged.
    pub async fn inspect(
        &self,
        source: &Location,
        config: &JobConfig,
        control: &Control,
        inspector: Arc<dyn Inspector>,
    ) -> Result<Report> {
        Box::pin(inspect_source(&self.resources, source, &config.0, control, inspector)).await
    }

    /// Atomically replaces the object or file at `location` with the bytes that `fill` writes on a blocking thread. If
    /// `fill` fails, the object is unchanged. Returns the object's size in bytes.
    pub async fn write_object(
        &self,
        location: &Location,
        content_type: &str,
        fill: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    ) -> Result<u64> {
        let object = match location {
            Location::Local(path) => {
                let file_name = path.file_name().and_then(|name| name.to_str()).filter(|_| !path.is_dir());
                let directory = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
                self.open(&Location::Local(directory.into()), LocationRole::Dest)
                    .await?
                    .join(file_name.unwrap_or_default())
            }
            _ => self.open(location, LocationRole::Dest).await?,
        };
        if object.key.is_empty() || object.key.ends_with('/') {
            return Err(Error::usage(format!("expected a file or an object, got directory or prefix {location}")));
        }
        let replace_existing = async |existing: Option<ObjectInfo>| {
            Ok(WriteDecision::Write(existing.map_or(Condition::Absent, |existing| Condition::Matches(existing.etag))))
        };
        let attributes = Attributes { content_type: content_type.into(), ..Attributes::default() };
        let context = self.resources.create_write_context(&object);
        Ok(write_single_object(context, object, attributes, replace_existing, fill).await?.size)
    }
}
