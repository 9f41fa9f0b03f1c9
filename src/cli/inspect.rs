//! The options that `ls`, `cat` and `verify` share. These commands have no state to save, so a signal terminates them
//! immediately.

use std::sync::Arc;

use clap::Args;
use s3unpack_core::Result;
use s3unpack_engine::{Control, Inspector, Report};
use s3unpack_store::Location;

use crate::engine::Engine;
use crate::options::{Options, ReadOptions, ResourceOptions, StoreOptions};

#[derive(Args)]
pub(super) struct InspectOptions {
    /// Read this version of the source object
    #[arg(long, value_name = "ID")]
    pub version_id: Option<String>,
    #[command(flatten)]
    read: ReadOptions,
    #[command(flatten)]
    resources: ResourceOptions,
    #[command(flatten)]
    store: StoreOptions,
}

impl InspectOptions {
    /// Passes the members of `source` to `inspector`.
    pub async fn inspect_source(
        &self,
        source: &Location,
        control: &Control,
        inspector: Arc<dyn Inspector>,
    ) -> Result<Report> {
        let options = Options {
            read: self.read.clone(),
            resources: self.resources.clone(),
            store: self.store.clone(),
            ..Options::default()
        };
        Engine::new(options)?.inspect(source, control, inspector).await
    }
}
