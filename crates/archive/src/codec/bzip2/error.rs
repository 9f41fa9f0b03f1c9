//! The failures of the block decoder. They have no file offset, which the stream decoder adds.

use super::buffer::MAX_RLE_LEN;
use crate::codec::error::Corruption;

/// The reason that a block cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlockError {
    #[error("block extends past the end of the input")]
    Truncated,
    #[error(transparent)]
    InvalidSymbols(#[from] SymbolError),
    #[error("block's symbol map is empty: expected 1 to 256 byte values, got 0")]
    EmptySymbolMap,
    #[error("origin pointer {origin} is out of range for a block of {block_len} bytes")]
    InvalidOrigin { origin: u32, block_len: u32 },
    #[error("invalid Huffman table count: expected 2 to 6, got {actual}")]
    InvalidTableCount { actual: u32 },
    #[error("Huffman selector {selector} is out of range for {table_count} tables")]
    InvalidSelector { selector: u32, table_count: u32 },
    #[error("invalid Huffman code length: expected 1 to 20, got {actual}")]
    InvalidCodeLength { actual: u32 },
    #[error("block checksum mismatch: expected {expected:#010x}, got {actual:#010x}")]
    ChecksumMismatch { expected: u32, actual: u32 },
}

/// A failure of the symbol decoding loop. It has no fields, so that the loop returns it in a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SymbolError {
    #[error("block has no end-of-block symbol")]
    MissingEndOfBlock,
    #[error("block length exceeds the format's maximum of {MAX_RLE_LEN} bytes")]
    BlockTooLong,
    #[error("block contains a bit sequence that matches no Huffman code")]
    InvalidHuffmanCode,
}

impl From<BlockError> for Corruption {
    fn from(error: BlockError) -> Self {
        match error {
            BlockError::ChecksumMismatch { expected, actual } => {
                Self::ChecksumMismatch { scope: "block", expected, actual }
            }
            _ => Self::from_decoder_error(error),
        }
    }
}
