//! The interface that all decoders implement, and the resume points that they produce.

use std::io::Read;

use serde::{Deserialize, Serialize};

/// A position in a stream from which another process can continue decoding. Checkpoints store it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResumePoint {
    /// The offset in the compressed stream at which the resumed decoder's input must start.
    pub input: u64,
    /// The offset in the uncompressed stream of the first byte that the resumed decoder returns.
    pub output: u64,
    /// The codec-specific decoder state. Its layout is part of the checkpoint format and must not change.
    pub state: Vec<u8>,
}

/// A reader of decompressed bytes that can produce resume points.
pub trait Decoder: Read {
    /// Requests a resume point near the current position. A decoder that cannot resume ignores the request.
    fn request_resume_point(&mut self) {}

    /// Returns the requested resume point once reads have reached it. It is cheap enough to call after every read.
    fn take_resume_point(&mut self) -> Option<ResumePoint> {
        None
    }
}

impl<D: Decoder + ?Sized> Decoder for Box<D> {
    fn request_resume_point(&mut self) {
        (**self).request_resume_point();
    }

    fn take_resume_point(&mut self) -> Option<ResumePoint> {
        (**self).take_resume_point()
    }
}
