//! Runs a sink's conversion for one member, and provides its [`MemberOutputs`].

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use s3unpack_archive::walker::{Member, MemberBody, OutputLimiter};
use s3unpack_core::Result;
use s3unpack_store::Cancellation;

use super::member_task::MemberTask;
use super::write_policy::OutputKind;
use crate::output::ObjectWriter;
use crate::provenance::Fingerprint;
use crate::report::Outcome;
use crate::sink::{Conversion, ConversionOutcome, MemberOutputs};
use crate::state::{EMPTY_TABLE_KIND, ManifestRow, RowDetail};

/// Converts `member`. `converted_bytes` counts the output of all conversions of the source, because a conversion can
/// write far more than it reads, as when a long header is repeated in each split file.
pub(super) fn convert_member(
    task: &MemberTask,
    member: &Member,
    conversion: &dyn Conversion,
    body: MemberBody<'_>,
    converted_bytes: &AtomicU64,
) -> Result<()> {
    let split_group = conversion.get_unsplit_key().map(|key| Fingerprint::from_text(&key));
    let is_entire_member = split_group.is_none() && task.is_outer_member(member);
    let mut outputs = ConversionOutputs {
        task,
        member,
        conversion,
        kind: if is_entire_member { OutputKind::Converted } else { OutputKind::ConvertedPart },
        split_group,
        limiter: body.walker.limiter,
        converted_bytes,
        finished_count: 0,
        open_writer: None,
    };
    let deferred_state = task.find_conversion_state(&member.path);
    match conversion.write_member(body.reader, deferred_state.as_ref(), &*body.walker.resources, &mut outputs)? {
        ConversionOutcome::Written => {}
        ConversionOutcome::Empty => {
            let row = ManifestRow::new(member.index, member.path.as_str(), Outcome::Skipped);
            task.add_row(row.with_detail(RowDetail::Kind(EMPTY_TABLE_KIND.into())));
        }
        ConversionOutcome::Deferred(state) => task.defer_conversion(&member.path, state),
    }
    Ok(())
}

struct ConversionOutputs<'a> {
    task: &'a MemberTask,
    member: &'a Member,
    conversion: &'a dyn Conversion,
    kind: OutputKind,
    split_group: Option<Fingerprint>,
    limiter: &'a OutputLimiter,
    converted_bytes: &'a AtomicU64,
    finished_count: u64,
    open_writer: Option<ObjectWriter<'a>>,
}

impl<'a> ConversionOutputs<'a> {
    fn open_output(&mut self) -> &mut ObjectWriter<'a> {
        self.open_writer.get_or_insert_with(|| {
            let key = self.conversion.get_output_key(self.finished_count);
            self.task.create_output(self.member, key, self.kind, self.split_group)
        })
    }
}

impl MemberOutputs for ConversionOutputs<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let byte_count = bytes.len() as u64;
        self.limiter
            .check_output_size(self.converted_bytes.fetch_add(byte_count, Relaxed).saturating_add(byte_count))?;
        Ok(self.open_output().write_all(bytes)?)
    }

    fn finish_output(&mut self) -> Result<()> {
        self.open_output();
        if let Some(writer) = self.open_writer.take() {
            writer.finish();
        }
        self.finished_count += 1;
        self.task.run.context.log.reserve_memory()
    }

    fn warn(&self, message: &str) {
        self.task.run.context.record_warning(message);
    }

    fn cancellation(&self) -> &Cancellation {
        self.task.run.context.cancellation()
    }
}
