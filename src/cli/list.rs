//! `s3unpack ls`.

use std::io::Read;
use std::sync::Arc;

use clap::Args;
use s3unpack_archive::codec::Resources;
use s3unpack_archive::format::MemberKind;
use s3unpack_archive::walker::discard_bytes;
use s3unpack_core::Result;
use s3unpack_engine::{Inspector, Member};
use s3unpack_store::Location;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::console::{Console, ConsoleOptions};
use super::inspect::InspectOptions;
use super::output_queue::FlushOutcome;
use super::status::ExitStatus;
use super::stdio::{flush_stdout, print_json, print_result};
use crate::text::Escaped;

const EXAMPLES: &str = "\
Examples:
  s3unpack ls s3://drop/in/orders.zip
  s3unpack ls s3://drop/in/ --include '*.csv' --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct ListArgs {
    /// An archive, or a prefix or directory of archives
    source: Location,
    /// Print JSON Lines
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    options: InspectOptions,
}

impl ListArgs {
    pub async fn run(self) -> Result<ExitStatus> {
        let console = Console::new(ConsoleOptions::default());
        let lister = MemberLister {
            is_json: self.json,
            may_be_prefix: match &self.source {
                Location::S3 { .. } => true,
                Location::Local(path) => path.is_dir(),
                Location::Http(_) => false,
            },
            source_url: self.source.to_string(),
            version_id: self.options.version_id.clone(),
            stop: console.control.stop.clone(),
        };
        let report = self.options.inspect_source(&self.source, &console.control, Arc::new(lister)).await?;
        Ok(if flush_stdout()? == FlushOutcome::PipeClosed { ExitStatus::Success } else { ExitStatus::from(&report) })
    }
}

struct MemberLister {
    is_json: bool,
    may_be_prefix: bool,
    source_url: String,
    version_id: Option<String>,
    /// Cancelled when stdout fails or is closed.
    stop: CancellationToken,
}

impl MemberLister {
    fn print_member(&self, archive_url: &str, member: &Member, size: u64) {
        let (kind, note) = match &member.kind {
            MemberKind::Directory => return,
            MemberKind::File => ("file", String::new()),
            MemberKind::HardLink { target } => ("hard link", format!(" (hard link to {target})")),
            MemberKind::Special { kind } => (kind.as_str(), format!(" ({kind})")),
        };
        let is_printed = if self.is_json {
            let crc32 = member.crc32.map(|crc32| format!("{crc32:08x}"));
            print_json(
                &json!({"source": archive_url, "member": member.path, "kind": kind, "size": size, "crc32": crc32}),
            )
        } else {
            let is_under_prefix = self.may_be_prefix && archive_url != self.source_url;
            let archive_prefix = if is_under_prefix { format!("{archive_url}!") } else { String::new() };
            print_result(format_args!("{size:>12}  {}", Escaped(format_args!("{archive_prefix}{}{note}", member.path))))
        };
        if !is_printed {
            self.stop.cancel();
        }
    }
}

impl Inspector for MemberLister {
    /// A compressed stream declares no size, so it is decoded to count its bytes.
    fn should_read(&self, source: &str, member: &Member) -> bool {
        if let Some(size) = member.size {
            self.print_member(source, member, size);
        }
        member.size.is_none()
    }

    fn read(&self, source: &str, member: &Member, bytes: &mut dyn Read, _: &dyn Resources) -> Result<()> {
        self.print_member(source, member, discard_bytes(bytes, u64::MAX)?);
        Ok(())
    }

    fn version_id(&self) -> Option<String> {
        self.version_id.clone()
    }
}
