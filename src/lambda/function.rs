//! The configuration and clients that all invocations of a process share.

use s3unpack_core::Result;

use super::batch::BatchSubmitter;
use super::continuation::ContinuationInvoker;
use super::locations::LocationPolicy;
#[cfg(feature = "athena")]
use super::query::ConfiguredQuery;
use super::settings::LambdaSettings;
use crate::engine::Engine;
use crate::events::EventRouter;
use crate::notification::NotifyingEngine;

pub(super) struct LambdaFunction {
    pub router: EventRouter,
    pub location_policy: LocationPolicy,
    pub engine: NotifyingEngine,
    pub invoker: ContinuationInvoker,
    pub batch_submitter: Option<BatchSubmitter>,
    pub should_query_after_archive: bool,
    #[cfg(feature = "athena")]
    pub query: Option<ConfiguredQuery>,
}

impl LambdaFunction {
    /// Creates the function from `settings`. Does no I/O.
    pub fn new(settings: LambdaSettings) -> Result<Self> {
        let location_policy = LocationPolicy::new(&settings.engine.store, settings.header_origin.as_ref());
        let engine = Engine::new(settings.engine)?;
        Ok(Self {
            router: EventRouter::new(engine.clone(), settings.dest, settings.source_prefix)?,
            location_policy,
            engine: NotifyingEngine::new(engine.clone(), &settings.notification),
            batch_submitter: BatchSubmitter::new(engine.clone(), settings.batch),
            should_query_after_archive: settings.query_after_archive,
            #[cfg(feature = "athena")]
            query: settings.sql.map(|sql| ConfiguredQuery::new(engine.clone(), sql, settings.query)),
            invoker: ContinuationInvoker::new(engine, settings.max_continuations),
        })
    }
}
