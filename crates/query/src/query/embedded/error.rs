//! Converts between [`Error`] and `DataFusionError`.

use datafusion::error::DataFusionError;
use s3unpack_core::{Error, ErrorKind};

use crate::error::QueryError;

/// Wraps `error` so that [`from_datafusion_error`] returns it unchanged.
pub(super) fn to_datafusion_error(error: impl Into<Error>) -> DataFusionError {
    DataFusionError::External(Box::new(error.into()))
}

/// Classifies `error`. `memory_budget` is the size of the memory pool in bytes, which `MemoryExhausted` reports.
pub(super) fn from_datafusion_error(error: DataFusionError, memory_budget: u64) -> Error {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    if let Some(original_error) = causes.find_map(|cause| cause.downcast_ref::<Error>()) {
        return original_error.clone();
    }
    let converted_error = match error.find_root() {
        DataFusionError::ResourcesExhausted(_) => QueryError::MemoryExhausted { budget_bytes: memory_budget }.into(),
        DataFusionError::SQL(cause, _) => Error::new(ErrorKind::Query, cause),
        DataFusionError::ParquetError(cause) => Error::corrupt(cause),
        // DataFusion has no variant for an unknown table.
        DataFusionError::Plan(message) if message.starts_with("table '") => {
            Error::new(ErrorKind::Query, message.replace("datafusion.public.", ""))
                .with_hint("pass --from NAME=LOCATION")
        }
        root_cause => {
            let message = root_cause.message();
            // DataFusion's advice on letter case refers to a setting that the user cannot change.
            let lines: Vec<_> = message.lines().filter(|line| !line.contains("ident_normalization")).collect();
            Error::new(ErrorKind::Query, lines.join(" "))
        }
    };
    converted_error.with_source(error)
}
