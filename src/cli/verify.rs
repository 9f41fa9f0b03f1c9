//! `s3unpack verify`.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytesize::ByteSize;
use clap::Args;
use s3unpack_archive::codec::Resources;
use s3unpack_archive::walker::discard_bytes;
use s3unpack_core::Result;
use s3unpack_engine::{Inspector, Member};
use s3unpack_store::Location;

use super::console::{Console, ConsoleOptions};
use super::inspect::InspectOptions;
use super::status::ExitStatus;
use crate::text::format_count;

#[derive(Args)]
#[command(after_help = "Example:\n  s3unpack verify s3://drop/in/orders.tar.gz")]
pub(super) struct VerifyArgs {
    /// An archive, or a prefix or directory of archives
    source: Location,
    /// Print each member, each archive and the summary as JSON Lines
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    options: InspectOptions,
}

impl VerifyArgs {
    pub async fn run(self) -> Result<ExitStatus> {
        let console = Console::new(ConsoleOptions { is_json: self.json, shows_progress: true, ..Default::default() });
        let verifier =
            Arc::new(MemberVerifier { decoded_bytes: AtomicU64::new(0), version_id: self.options.version_id.clone() });
        let report = self.options.inspect_source(&self.source, &console.control, verifier.clone()).await?;
        // An inspection counts the members that it has read as unchanged.
        let members = format_count(report.totals.unchanged, "member");
        let decoded_size = ByteSize(verifier.decoded_bytes.load(Relaxed));
        console.print_summary(&report, &format!("{members} read ({decoded_size})"))?;
        Ok(ExitStatus::from(&report))
    }
}

/// Reads every member to its end, where the reader verifies the checksum.
struct MemberVerifier {
    decoded_bytes: AtomicU64,
    version_id: Option<String>,
}

impl Inspector for MemberVerifier {
    fn should_read(&self, _: &str, _: &Member) -> bool {
        true
    }

    fn read(&self, _: &str, _: &Member, bytes: &mut dyn Read, _: &dyn Resources) -> Result<()> {
        self.decoded_bytes.fetch_add(discard_bytes(bytes, u64::MAX)?, Relaxed);
        Ok(())
    }

    fn version_id(&self) -> Option<String> {
        self.version_id.clone()
    }
}
