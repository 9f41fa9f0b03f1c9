//! Maps each member to a [`MemberPlacement`]: outputs at validated keys, a row without an output, or nothing.

use std::collections::HashMap;
use std::time::SystemTime;

use parking_lot::Mutex;
use s3unpack_archive::format::{MemberKind, SpecialFileKind};
use s3unpack_archive::walker::Member;
use s3unpack_core::{Result, truncate_text};

use super::archive_run::ArchiveRun;
use super::job_context::get_relative_key;
use super::member_task::create_failed_row;
use crate::error::EngineError;
use crate::naming::{KeyNamer, MAX_KEY_LEN};
use crate::provenance::Fingerprint;
use crate::report::Outcome;
use crate::sink::{Conversion, RootKey, Route, RouteRequest};
use crate::state::{LogReservation, ManifestRow, RowDetail, STRIPPED_KIND, UNSUPPORTED_KIND};

/// The length to which a key that exceeds [`MAX_KEY_LEN`] is truncated in its error.
const MAX_DISPLAYED_KEY_LEN: usize = 128;
/// The memory of one entry in `key_owners`, including the spare capacity while the map grows.
const KEY_OWNER_SIZE: u64 = 56;

/// The outputs of one member.
pub(super) struct MemberTarget {
    /// The key of the only output, or of the first split file.
    pub first_key: String,
    /// `None` if the member's bytes are written unchanged.
    pub conversion: Option<Box<dyn Conversion>>,
}

pub(super) enum MemberPlacement<'a> {
    Outputs(MemberTarget),
    /// The member has no output, and the row records the reason.
    RowOnly(ManifestRow<'a>),
    /// The member needs neither an output nor a row.
    Ignored,
}

/// Routes the members of one pass.
pub(super) struct PassRouter<'a> {
    run: &'a ArchiveRun,
    /// Maps each hashed key to the identity of its member. Filled only if the options can map two members to the same
    /// key.
    key_owners: Mutex<HashMap<Fingerprint, Fingerprint>>,
    log_reservation: LogReservation,
    /// The source's key relative to DEST, if the source is under DEST.
    source_key: Option<String>,
    /// `--state` relative to DEST, if it is under DEST.
    state_prefix: Option<String>,
}

impl<'a> PassRouter<'a> {
    pub fn new(run: &'a ArchiveRun) -> Self {
        let job = &run.context.job;
        Self {
            run,
            key_owners: Mutex::default(),
            log_reservation: run.context.log.create_log_reservation(),
            source_key: get_relative_key(&job.dest, &run.context.source.object),
            state_prefix: job.options.write.state.as_ref().and_then(|_| get_relative_key(&job.dest, &job.state_prefix)),
        }
    }

    /// Returns the placement of `member`. Repeated calls for the same member return the same result.
    pub fn resolve_member_placement<'m>(&self, member: &'m Member) -> MemberPlacement<'m> {
        let context = &self.run.context;
        let create_row = |outcome| ManifestRow::new(member.index, member.path.as_str(), outcome);
        let skip_as = |kind: &str| {
            MemberPlacement::RowOnly(create_row(Outcome::Skipped).with_detail(RowDetail::Kind(kind.into())))
        };
        let routed = match &member.kind {
            MemberKind::Directory => return MemberPlacement::Ignored,
            // A tar's hard link is resolved through its target's row, so an excluded tar member also needs a row.
            _ if !context.job.options.filters.is_member_selected(&member.path) => {
                let has_directory = self.run.container.get().is_some_and(|container| container.has_directory);
                return if has_directory {
                    MemberPlacement::Ignored
                } else {
                    MemberPlacement::RowOnly(create_row(Outcome::Excluded))
                };
            }
            MemberKind::Special { kind: SpecialFileKind::Duplicate } => {
                return MemberPlacement::RowOnly(create_row(Outcome::Duplicate));
            }
            MemberKind::Special { kind } => return skip_as(kind.as_str()),
            MemberKind::File | MemberKind::HardLink { .. } => self.route_member(member),
        };
        let target = match routed {
            Ok(Some((key, Route::Verbatim))) => MemberTarget { first_key: key, conversion: None },
            Ok(Some((_, Route::Convert(conversion)))) => {
                MemberTarget { first_key: conversion.get_output_key(0), conversion: Some(conversion) }
            }
            Ok(Some((_, Route::Unsupported { warning }))) => {
                context.record_warning(&warning);
                return skip_as(UNSUPPORTED_KIND);
            }
            Ok(None) => {
                let count = context.job.options.write.strip_components;
                context.record_warning(&format!(
                    "members whose path is empty after --strip-components {count} were skipped"
                ));
                return skip_as(STRIPPED_KIND);
            }
            Err(error) => return MemberPlacement::RowOnly(create_failed_row(member.index, &member.path, error)),
        };
        if let Err(error) = self.reserve_key(&target.first_key, member) {
            return MemberPlacement::RowOnly(create_failed_row(member.index, &member.path, error));
        }
        if !context.job.is_dry_run() {
            return MemberPlacement::Outputs(target);
        }
        let unsplit_key = target.conversion.and_then(|conversion| conversion.get_unsplit_key());
        MemberPlacement::RowOnly(ManifestRow {
            key: target.first_key.into(),
            size: member.size.unwrap_or(0),
            split_group: unsplit_key.map(|key| Fingerprint::from_text(&key)),
            ..create_row(Outcome::Planned)
        })
    }

    /// Returns the member's key without a conversion and its route, or `None` if its path is stripped entirely.
    fn route_member(&self, member: &Member) -> Result<Option<(String, Route)>> {
        if let Some(error) = &member.name_error {
            return Err(error.clone());
        }
        let context = &self.run.context;
        let source = &context.source;
        let write_options = &context.job.options.write;
        let is_only_member = self.run.is_single_member();
        let Some(key) = self.run.namer.build_key(&member.path, is_only_member)? else { return Ok(None) };
        let source_key = if source.object.key.is_empty() { &source.file_name } else { &source.object.key };
        let build_root_key = || {
            if write_options.key_template.is_some() {
                return Ok(key.clone());
            }
            let directory = source_key.rsplit_once('/').map_or("", |(directory, _)| directory);
            let namer = KeyNamer::new(
                Some(directory),
                &source.file_name,
                SystemTime::UNIX_EPOCH,
                write_options.strip_components,
                None,
            );
            Ok(namer.build_key(&member.path, is_only_member)?.unwrap_or_else(|| key.clone()))
        };
        let route = context.job.router.route_member(&RouteRequest {
            member_path: &member.path,
            key: &key,
            source_key,
            root_key: RootKey(&build_root_key),
            is_only_member,
            is_named: source.is_named,
        })?;
        Ok(Some((key, route)))
    }

    /// Validates `key`, and records that it belongs to `member`.
    fn reserve_key(&self, key: &str, member: &Member) -> Result<()> {
        let job = &self.run.context.job;
        let reject_key = |reason| Err(EngineError::InvalidKey { key: key.into(), reason }.into());
        let len = job.dest.key.len() + key.len();
        if len > MAX_KEY_LEN {
            let key = truncate_text(key, MAX_DISPLAYED_KEY_LEN).into_owned();
            return Err(EngineError::KeyTooLong { key, len, max_len: MAX_KEY_LEN }.into());
        }
        if self.source_key.as_deref() == Some(key) {
            return reject_key("it equals the source archive's key");
        }
        if self.state_prefix.as_ref().is_some_and(|prefix| key.starts_with(prefix)) {
            return reject_key("the key is under --state");
        }
        if self.run.namer.may_collide() || job.options.sink_properties.converts_members {
            let identity = Fingerprint::from_text(member.identity());
            let mut key_owners = self.key_owners.lock();
            let owner = key_owners.entry(Fingerprint::from_text(key)).or_insert_with(|| {
                self.log_reservation.add_bytes(KEY_OWNER_SIZE);
                identity
            });
            if *owner != identity {
                return Err(EngineError::KeyCollision { key: key.into() }.into());
            }
        }
        Ok(())
    }
}
