//! `s3unpack cat`. It writes the member that `expand` would store under the same path.

use std::io::{self, Read};
use std::sync::Arc;

use clap::Args;
use parking_lot::Mutex;
use s3unpack_archive::codec::Resources;
use s3unpack_archive::format::{MemberKind, SpecialFileKind, clean_path};
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_engine::{Control, Inspector, Member};
use s3unpack_store::Location;
use tokio_util::sync::CancellationToken;

use super::console::{Console, ConsoleOptions};
use super::inspect::InspectOptions;
use super::status::ExitStatus;
use super::stdio::{ignore_closed_pipe, write_stdout_chunk};

/// A member up to this size is buffered until the end of the archive, because a later tar member may replace it.
const MAX_BUFFERED_SIZE: u64 = 16 << 20;
const COPY_BUFFER_LEN: usize = 512 << 10;
const LIST_HINT: &str = "`s3unpack ls` lists the members";
const EXAMPLES: &str = "\
Examples:
  s3unpack cat s3://drop/in/orders.zip 2026/01.csv | head
  s3unpack cat s3://drop/in/events.json.gz";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct CatArgs {
    /// An archive
    source: Location,
    /// The member's path, as `ls` prints it. Optional if the archive has one member
    member: Option<String>,
    #[command(flatten)]
    options: InspectOptions,
}

impl CatArgs {
    pub async fn run(self) -> Result<ExitStatus> {
        let is_prefix = match &self.source {
            Location::S3 { key, .. } => key.is_empty() || key.ends_with('/'),
            Location::Local(path) => path.is_dir(),
            Location::Http(_) => false,
        };
        if is_prefix {
            let kind = if matches!(self.source, Location::Local(_)) { "directory" } else { "prefix" };
            return Err(Error::usage(format!("SOURCE {} is a {kind}: expected one archive", self.source)));
        }
        let console = Console::new(ConsoleOptions::default());
        let path = match &self.member {
            Some(path) => Some(clean_path(path)?),
            None => self.find_only_member(&console.control).await?,
        };
        match path {
            Some(path) => self.write_member(path, &console.control).await,
            None => Ok(ExitStatus::Failure),
        }
    }

    /// Returns the path of the archive's only file, or `None` if the archive failed, which the observer has reported.
    async fn find_only_member(&self, control: &Control) -> Result<Option<String>> {
        let collector = Arc::new(PathCollector {
            paths: Mutex::default(),
            version_id: self.options.version_id.clone(),
            stop: control.stop.clone(),
        });
        let report = self.options.inspect_source(&self.source, control, collector.clone()).await?;
        let paths = collector.paths.lock();
        match &paths[..] {
            _ if report.failed_archives > 0 => Ok(None),
            [path] => Ok(Some(path.clone())),
            [] => Err(Error::new(ErrorKind::NotFound, format!("{} contains no file: expected 1", self.source))),
            [first, second, ..] => Err(Error::usage(format!(
                "MEMBER is required: expected 1 file in {}, got at least 2 ({first:?} and {second:?})",
                self.source
            ))
            .with_hint(LIST_HINT)),
        }
    }

    /// Writes the member at `path` to stdout. Resolving each hard link requires one more pass over the archive.
    async fn write_member(&self, mut path: String, control: &Control) -> Result<ExitStatus> {
        let mut end_index = u64::MAX;
        loop {
            let writer = Arc::new(MemberWriter {
                path: path.clone(),
                end_index,
                state: Mutex::default(),
                version_id: self.options.version_id.clone(),
            });
            let report = self.options.inspect_source(&self.source, control, writer.clone()).await?;
            let state = std::mem::take(&mut *writer.state.lock());
            let error = match state {
                MatchState::WriteFailed(error) => return ignore_closed_pipe(Err(error)).map(|()| ExitStatus::Success),
                _ if !report.is_success() => return Ok(ExitStatus::from(&report)),
                MatchState::Written => return Ok(ExitStatus::Success),
                MatchState::Buffered(bytes) => {
                    return ignore_closed_pipe(write_stdout_chunk(&bytes)).map(|()| ExitStatus::Success);
                }
                MatchState::HardLink { target, index } => {
                    path = clean_path(&target)?;
                    end_index = index;
                    continue;
                }
                MatchState::NotFound if end_index != u64::MAX => {
                    Error::new(ErrorKind::NotFound, format!("no such member before the hard link at index {end_index}"))
                        .with_hint(LIST_HINT)
                }
                MatchState::NotFound => Error::new(ErrorKind::NotFound, "no such member").with_hint(LIST_HINT),
                MatchState::NotAFile { kind } => Error::unsupported(format!("the member is a {kind}: expected a file")),
                MatchState::ReplacedAfterWrite => Error::new(
                    ErrorKind::Conflict,
                    "the member written to standard output is superseded by a later member with this path",
                ),
            };
            return Err(error.with_context(format_args!("{}: {path}", self.source)));
        }
    }
}

/// Collects the distinct paths of files, and stops the job when it has two.
struct PathCollector {
    paths: Mutex<Vec<String>>,
    version_id: Option<String>,
    stop: CancellationToken,
}

impl Inspector for PathCollector {
    fn should_read(&self, _: &str, member: &Member) -> bool {
        let mut paths = self.paths.lock();
        if member.kind == MemberKind::File && paths.len() < 2 && !paths.contains(&member.path) {
            paths.push(member.path.clone());
        }
        if paths.len() > 1 {
            self.stop.cancel();
        }
        false
    }

    fn read(&self, _: &str, _: &Member, _: &mut dyn Read, _: &dyn Resources) -> Result<()> {
        Ok(())
    }

    fn version_id(&self) -> Option<String> {
        self.version_id.clone()
    }
}

/// The state of the last visited member with the requested path. In a tar, later members replace earlier members.
#[derive(Default)]
enum MatchState {
    #[default]
    NotFound,
    Buffered(Vec<u8>),
    /// The member was too large to buffer, and has been written to stdout.
    Written,
    HardLink {
        target: String,
        index: u64,
    },
    NotAFile {
        kind: &'static str,
    },
    ReplacedAfterWrite,
    WriteFailed(io::Error),
}

struct MemberWriter {
    path: String,
    /// Members from this index on are ignored, because a hard link refers to an earlier member.
    end_index: u64,
    state: Mutex<MatchState>,
    version_id: Option<String>,
}

impl Inspector for MemberWriter {
    fn should_read(&self, _: &str, member: &Member) -> bool {
        if member.path != self.path || member.index >= self.end_index {
            return false;
        }
        let mut state = self.state.lock();
        *state = match (&*state, &member.kind) {
            (_, MemberKind::Special { kind: SpecialFileKind::Duplicate }) => return false,
            (MatchState::ReplacedAfterWrite | MatchState::WriteFailed(_), _) => return false,
            (MatchState::Written, _) => MatchState::ReplacedAfterWrite,
            (_, MemberKind::File) => return true,
            (_, MemberKind::HardLink { target }) => {
                MatchState::HardLink { target: target.clone(), index: member.index }
            }
            (_, MemberKind::Directory) => MatchState::NotAFile { kind: "directory" },
            (_, MemberKind::Special { kind }) => MatchState::NotAFile { kind: kind.as_str() },
        };
        false
    }

    fn read(&self, _: &str, member: &Member, bytes: &mut dyn Read, _: &dyn Resources) -> Result<()> {
        if member.is_size_exact && member.size.is_some_and(|size| size <= MAX_BUFFERED_SIZE) {
            let mut content = Vec::new();
            bytes.read_to_end(&mut content)?;
            *self.state.lock() = MatchState::Buffered(content);
            return Ok(());
        }
        *self.state.lock() = MatchState::Written;
        let mut buffer = vec![0; COPY_BUFFER_LEN];
        loop {
            let read_len = bytes.read(&mut buffer)?;
            if read_len == 0 {
                return Ok(());
            }
            if let Err(error) = write_stdout_chunk(&buffer[..read_len]) {
                let message = format!("the write of {read_len} bytes to standard output failed: {error}");
                *self.state.lock() = MatchState::WriteFailed(error);
                return Err(Error::new(ErrorKind::Stopped, message));
            }
        }
    }

    fn version_id(&self) -> Option<String> {
        self.version_id.clone()
    }
}
