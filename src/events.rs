//! Converts the events that the Lambda and the worker receive into jobs.
//!
//! `parser` converts JSON into requests, with no I/O. `router` converts requests into jobs.

mod parser;
mod request;
mod router;

pub(crate) use self::parser::{ParsedEvent, deserialize_event, parse_event, parse_message, visit_array};
pub(crate) use self::request::{BatchTask, DirectRequest, Request};
pub(crate) use self::router::EventRouter;
#[cfg(feature = "athena")]
pub(crate) use self::router::contains_location;
