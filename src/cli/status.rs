//! The exit status of the command.

use std::process::ExitCode;

use s3unpack_engine::Report;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ExitStatus {
    Success = 0,
    Failure = 1,
    UsageError = 2,
    /// `EX_TEMPFAIL` of sysexits.h. Running the same command again resumes the job.
    Stopped = 75,
}

impl From<&Report> for ExitStatus {
    fn from(report: &Report) -> Self {
        match report {
            Report { stopped: true, .. } => Self::Stopped,
            report if report.is_success() => Self::Success,
            _ => Self::Failure,
        }
    }
}

impl From<ExitStatus> for ExitCode {
    fn from(status: ExitStatus) -> Self {
        Self::from(status as u8)
    }
}
