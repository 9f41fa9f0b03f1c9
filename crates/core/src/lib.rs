//! The types that every s3unpack crate shares: the error, secrets, and parsers for sizes and paths.

#![warn(missing_docs)]

mod error;
mod secret;
mod template;
mod text;

pub use error::{Error, ErrorKind, Result};
pub use secret::Secret;
pub use template::{TemplateError, TemplateToken, replace_template_fields, tokenize_template};
pub use text::{parse_size, split_extension, truncate_text};
