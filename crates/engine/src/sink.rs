//! The extension point that maps each member to its output objects.
//!
//! The engine is independent of output formats. For each member it requests a [`Route`] from the job's
//! [`MemberRouter`], and it passes the member's bytes and a [`MemberOutputs`] to the [`Conversion`]. The engine manages
//! keys, provenance, uploads, checkpoints and rollback, so every guarantee applies to every sink.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use s3unpack_archive::codec::Resources;
use s3unpack_core::Result;
use s3unpack_store::{Cancellation, Connector, Location, ObjectRef};
use serde_json::Value;
use tokio::runtime::Handle;

/// An output format, with its options. Any number of jobs can share one sink.
pub trait Sink: Send + Sync {
    /// Returns the options that determine the keys and bytes of outputs, by name. They are hashed into each output's
    /// provenance, so omit those at their defaults: adding an option then does not make existing outputs outdated.
    fn get_output_options(&self) -> BTreeMap<String, Value>;

    /// Returns the transformations that the sink may apply to a member.
    fn get_properties(&self) -> SinkProperties;

    /// Validates a job's source and DEST, and creates the router for that job. It does no I/O.
    fn create_router(&self, context: SinkContext) -> Result<Box<dyn MemberRouter>>;
}

/// The transformations that a sink may apply to a member.
#[derive(Clone, Copy, Debug, Default)]
pub struct SinkProperties {
    /// An output's key or bytes may differ from the member's.
    pub converts_members: bool,
    /// A member may become several objects.
    pub splits_members: bool,
    /// An output may be in another directory than [`RouteRequest::key`].
    pub relocates_members: bool,
}

/// The job that a router is created for.
#[derive(Clone)]
pub struct SinkContext {
    /// The job's SOURCE.
    pub source: Location,
    /// The job's DEST.
    pub dest: Location,
    /// DEST as a prefix in its store.
    pub dest_prefix: ObjectRef,
    /// Creates the configuration of AWS clients.
    pub connector: Arc<Connector>,
    /// Runs requests for a conversion, which executes on a blocking thread.
    pub runtime: Handle,
}

/// Routes the members of one job.
pub trait MemberRouter: Send + Sync {
    /// Returns whether a source object that is not an archive is converted as a single member. `is_named` is true if
    /// the object is SOURCE itself, and false if it is under a prefix or from an event.
    fn accepts_non_archive(&self, file_name: &str, is_named: bool) -> bool;

    /// Returns the route for the member in `request`. This method must be deterministic and free of side effects,
    /// because the engine may call it several times for one member. An error fails the member.
    fn route_member(&self, request: &RouteRequest<'_>) -> Result<Route>;
}

/// A member to route.
#[derive(Clone, Copy, Debug)]
pub struct RouteRequest<'a> {
    /// The member's path in the archive.
    pub member_path: &'a str,
    /// The key that the member would have without a conversion, relative to DEST.
    pub key: &'a str,
    /// The source object's complete key, or its file name if it is a URL.
    pub source_key: &'a str,
    /// Computes the key that is independent of how the job named the source: `key` if there is a key template, and
    /// otherwise the default layout below the root of the source's bucket.
    pub root_key: RootKey<'a>,
    /// The source is one compressed stream or one non-archive object, so this is its only member.
    pub is_only_member: bool,
    /// The source object is SOURCE itself, rather than under a prefix or from an event.
    pub is_named: bool,
}

/// Computes [`RouteRequest::root_key`] on demand.
#[derive(Clone, Copy)]
pub struct RootKey<'a>(pub &'a dyn Fn() -> Result<String>);

impl std::fmt::Debug for RootKey<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RootKey")
    }
}

/// The outputs to write for a member.
pub enum Route {
    /// One object with the member's bytes, at [`RouteRequest::key`].
    Verbatim,
    /// The objects that the conversion writes.
    Convert(Box<dyn Conversion>),
    /// No object, because the sink cannot represent the member. Its source is then never deleted.
    Unsupported {
        /// The warning for the user.
        warning: String,
    },
}

/// The conversion of one member.
pub trait Conversion {
    /// Returns the key of an output, relative to DEST. `output_index` counts from 0.
    fn get_output_key(&self, output_index: u64) -> String;

    /// Returns the key that the member's one output would have if it were not split, or `None` if it is not split.
    /// Outputs of a member that share this key replace each other when the number of split files changes.
    fn get_unsplit_key(&self) -> Option<String>;

    /// Returns whether the only output is the member as one gzip file. The engine then wraps a zip member's deflate
    /// stream in a gzip header, and does not call [`Self::write_member`].
    fn is_gzip_of_member(&self) -> bool;

    /// Reads `input` and writes the outputs. It must not finish the last output before `input` returns `Ok(0)`, which
    /// is when the member's checksum has been verified.
    ///
    /// `deferred_state` is the value of an earlier [`ConversionOutcome::Deferred`] for this member.
    fn write_member(
        &self,
        input: &mut dyn Read,
        deferred_state: Option<&Value>,
        resources: &dyn Resources,
        outputs: &mut dyn MemberOutputs,
    ) -> Result<ConversionOutcome>;
}

/// How a conversion ended.
#[derive(Debug, PartialEq)]
pub enum ConversionOutcome {
    /// Every output is finished.
    Written,
    /// The member has no records, so it has no output.
    Empty,
    /// The member was read to its end and must be converted again. The value is stored in checkpoints.
    Deferred(Value),
}

/// The outputs of one member, written one at a time.
pub trait MemberOutputs {
    /// Appends `bytes` to the current output, and starts a new output if none is open.
    fn write(&mut self, bytes: &[u8]) -> Result<()>;

    /// Publishes the current output. An output that is never finished is never visible.
    fn finish_output(&mut self) -> Result<()>;

    /// Reports a warning, which the manifest records and which prevents `--delete-source`.
    fn warn(&self, message: &str);

    /// Returns the cancellation that a conversion must apply to its requests.
    fn cancellation(&self) -> &Cancellation;
}

/// The sink that writes each member unchanged.
#[derive(Clone, Copy, Debug, Default)]
pub struct VerbatimSink;

impl Sink for VerbatimSink {
    fn get_output_options(&self) -> BTreeMap<String, Value> {
        BTreeMap::new()
    }

    fn get_properties(&self) -> SinkProperties {
        SinkProperties::default()
    }

    fn create_router(&self, _: SinkContext) -> Result<Box<dyn MemberRouter>> {
        Ok(Box::new(Self))
    }
}

impl MemberRouter for VerbatimSink {
    fn accepts_non_archive(&self, _: &str, _: bool) -> bool {
        false
    }

    fn route_member(&self, _: &RouteRequest<'_>) -> Result<Route> {
        Ok(Route::Verbatim)
    }
}
