//! Classifies the bytes between the members of a file: padding, or the magic number of the next member.

/// Returns the number of padding bytes at the start of `data`. Tapes and block devices append zeros, and text editors
/// append whitespace.
pub(super) fn count_padding_bytes(data: &[u8]) -> usize {
    data.iter().take_while(|byte| **byte == 0 || byte.is_ascii_whitespace()).count()
}

/// Returns whether `prefix` and `magic` are equal up to the length of the shorter one. A file that ends inside a magic
/// number is therefore reported as truncated, and not as having trailing data.
pub(super) fn matches_magic(prefix: &[u8], magic: &[u8]) -> bool {
    prefix.iter().zip(magic).all(|(actual, expected)| actual == expected)
}

/// Returns whether `prefix` starts a skippable frame, which zstd and LZ4 define identically.
pub(super) fn is_skippable_frame(prefix: &[u8]) -> bool {
    matches!(prefix, [0x50..=0x5f, remaining @ ..] if matches_magic(remaining, &[0x2a, 0x4d, 0x18]))
}
