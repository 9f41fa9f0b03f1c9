//! The options for reading tables, which `ddl` and `query` share.

use clap::{Arg, Args};
use s3unpack_core::Result;

use crate::engine::Engine;
use crate::options::{Options, ReadOptions, ResourceOptions, StoreOptions};

/// The options that `--help` hides, because the glob in a table's location selects its files.
const FILTER_OPTIONS: [&str; 3] = ["include", "exclude", "source-glob"];

#[derive(Args)]
#[command(mut_args(hide_filter_option))]
pub(super) struct InputOptions {
    #[cfg(feature = "tables")]
    #[command(flatten)]
    pub tables: crate::options::TableOptions,
    #[command(flatten)]
    read: ReadOptions,
    #[command(flatten)]
    resources: ResourceOptions,
    #[command(flatten)]
    store: StoreOptions,
}

impl InputOptions {
    pub fn create_engine(&self) -> Result<Engine> {
        Engine::new(Options {
            read: self.read.clone(),
            resources: self.resources.clone(),
            store: self.store.clone(),
            ..Options::default()
        })
    }
}

fn hide_filter_option(arg: Arg) -> Arg {
    if FILTER_OPTIONS.contains(&arg.get_long().unwrap_or_default()) { arg.hide(true) } else { arg }
}
