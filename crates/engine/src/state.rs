//! The state that outlives a run: manifests, checkpoints and the records of prefix jobs and `{time}` keys.
//!
//! Every serialized struct is in `format_v1`. A run keeps its rows in a [`MemberLog`], from which both the checkpoint
//! and the manifest are written.

mod checkpoint;
mod checkpoint_writer;
mod format_v1;
mod io;
mod keys;
mod lease;
mod listing_checkpoint;
mod manifest;
mod member_log;
mod resolved_rows;
mod row_table;
mod version_timestamps;

pub(crate) use checkpoint::LoadedCheckpoint;
pub(crate) use checkpoint_writer::{CheckpointWriter, SaveOutcome};
pub(crate) use format_v1::{
    CheckpointContent, Deferral, EMPTY_TABLE_KIND, FORMAT_VERSION, ManifestHeader, ManifestRow, RowDetail,
    STRIPPED_KIND, UNSUPPORTED_KIND,
};
pub(crate) use io::{build_state_attributes, write_json_line};
pub use keys::STATE_DIRECTORY;
pub(crate) use keys::StateKeys;
pub(crate) use lease::{HEARTBEAT_INTERVAL, MAX_CLOCK_SKEW};
pub(crate) use listing_checkpoint::{ListingCheckpoint, SourceOutcome};
pub(crate) use manifest::Manifest;
pub(crate) use member_log::{LogReservation, MemberLog, MemberOutcome};
pub(crate) use resolved_rows::{ResolvedRows, RowResolution};
pub(crate) use row_table::{RowTable, UnfinishedMember};
pub(crate) use version_timestamps::{assign_version_timestamp, fetch_newer_version_times};
