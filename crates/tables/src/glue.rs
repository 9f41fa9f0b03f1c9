//! Implements `--table`: maps each member to a Glue table and partition, and registers its columns there.

pub(crate) mod catalog;
mod columns;
pub(crate) mod template;
