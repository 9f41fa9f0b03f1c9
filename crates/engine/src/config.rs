//! The validated options of a job.

use std::collections::BTreeMap;
use std::sync::Arc;

use s3unpack_archive::format::{NameEncoding, ReadConfig};
use s3unpack_core::{Error, ErrorKind, Result, Secret};
use s3unpack_store::Connector;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::filter::GlobFilters;
use crate::naming::KeyTemplate;
use crate::options::{ReadOptions, WriteOptions, omit_default_options};
use crate::sink::{Sink, SinkProperties};

/// The validated options of a job. Clones share the options and the cached password.
#[derive(Clone)]
pub struct JobConfig(pub(crate) Arc<ValidatedOptions>);

impl JobConfig {
    /// Validates the options. It does no I/O.
    pub fn new(read: ReadOptions, write: WriteOptions, sink: Arc<dyn Sink>) -> Result<Self> {
        let filters = GlobFilters::new(&read)?;
        let sink_properties = sink.get_properties();
        if write.prune && filters.has_member_filters() && (sink_properties.splits_members || read.nested > 0) {
            let option = if read.nested > 0 { format!("--nested {}", read.nested) } else { "--split-size".to_owned() };
            let message = format!("--prune cannot be combined with both {} and {option}", read.format_member_filters());
            return Err(Error::usage(message).with_hint("omit --prune, or --include and --exclude"));
        }
        let key_template = write.key_template.as_deref().map(KeyTemplate::parse).transpose()?;
        let mut output_options = sink.get_output_options();
        output_options.extend(omit_default_options([
            ("key_template", json!(write.key_template)),
            ("name_encoding", json!(read.name_encoding)),
            ("nested", json!(read.nested)),
            ("strip_components", json!(write.strip_components)),
        ]));
        Ok(Self(Arc::new(ValidatedOptions {
            name_encoding: read.name_encoding.as_deref().map(str::parse).transpose()?,
            uses_time: key_template.as_ref().is_some_and(|template| template.uses_time()),
            uses_milliseconds: key_template.as_ref().is_some_and(KeyTemplate::uses_milliseconds),
            read_config: OnceCell::new(),
            read,
            write,
            sink,
            sink_properties,
            filters,
            key_template,
            output_options,
        })))
    }

    /// Returns the options for reading sources.
    pub fn read_options(&self) -> &ReadOptions {
        &self.0.read
    }
}

pub(crate) struct ValidatedOptions {
    pub read: ReadOptions,
    pub write: WriteOptions,
    pub sink: Arc<dyn Sink>,
    pub sink_properties: SinkProperties,
    pub filters: GlobFilters,
    pub key_template: Option<Arc<KeyTemplate>>,
    /// The key template has a time field.
    pub uses_time: bool,
    /// The key template distinguishes times within one second.
    pub uses_milliseconds: bool,
    /// The options that determine the keys and bytes of outputs. Options with their default value are omitted.
    pub output_options: BTreeMap<String, Value>,
    name_encoding: Option<NameEncoding>,
    read_config: OnceCell<ReadConfig>,
}

impl ValidatedOptions {
    /// Returns whether an output may differ from the member of the outermost archive, in its key or its bytes.
    pub fn transforms_members(&self) -> bool {
        self.read.nested > 0 || self.sink_properties.converts_members
    }

    /// Returns whether one member may become several objects.
    pub fn can_split_members(&self) -> bool {
        self.read.nested > 0 || self.sink_properties.splits_members
    }

    /// Returns the output options and the filters, as a manifest lists them.
    pub fn get_manifest_options(&self) -> BTreeMap<String, Value> {
        let mut options = self.output_options.clone();
        options.extend(omit_default_options([
            ("include", json!(self.read.include)),
            ("exclude", json!(self.read.exclude)),
        ]));
        options
    }

    /// Returns the configuration of the walker. The first call fetches the password.
    pub async fn load_read_config(&self, connector: &Connector) -> Result<&ReadConfig> {
        let load = async || {
            Ok(ReadConfig {
                name_encoding: self.name_encoding,
                password: self.load_password(connector).await?,
                max_members: self.read.max_members,
                max_metadata: self.read.max_metadata,
                max_output: self.read.max_output,
                allow_missing_end_marker: self.read.allow_missing_end_marker,
            })
        };
        self.read_config.get_or_try_init(load).await
    }

    async fn load_password(&self, connector: &Connector) -> Result<Option<Secret>> {
        if let Some(path) = &self.read.password_file {
            let text = tokio::fs::read_to_string(path).await.map_err(|error| {
                Error::from_source(ErrorKind::Usage, error)
                    .with_context(format_args!("--password-file {}", path.display()))
            })?;
            return Ok(Some(text.lines().next().unwrap_or_default().to_owned().into()));
        }
        match &self.read.password_secret {
            Some(name) => Box::pin(connector.read_secret(name)).await.map(Some),
            None => Ok(self.read.password.clone()),
        }
    }
}
