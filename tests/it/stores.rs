//! Tests of the store backends through the library API: the requests that they send, their effects and their errors.

mod aws_clients;
mod compatible;
mod contract;
mod helpers;
mod http;
mod identities;
mod local;
mod s3;
