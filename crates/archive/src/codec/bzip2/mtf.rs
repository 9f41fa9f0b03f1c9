//! Move-to-front (MTF) decoders. A decoder takes an index, moves the byte at that index to the front of the list, and
//! returns the byte.
//!
//! The indexes are unpredictable, so each implementation keeps the head of the list in registers and reorders it
//! without branches.

/// Creates a decoder for any CPU. `list` is the initial list, and the head is its first 16 bytes.
#[inline(always)]
pub fn create_portable_decoder(mut list: [u8; 256]) -> impl FnMut(u8) -> u8 {
    let mut head = u128::from_le_bytes(list.as_chunks().0[0]);
    move |index| {
        let index = usize::from(index);
        if index < 16 {
            let byte = (head >> (8 * index)) as u8;
            let unchanged_mask = !0xff << (8 * index);
            head = (head & unchanged_mask) | ((head << 8) & !unchanged_mask) | u128::from(byte);
        } else {
            let byte = list[index];
            list.copy_within(16..index, 17);
            list[16] = (head >> 120) as u8;
            head = (head << 8) | u128::from(byte);
        }
        head as u8
    }
}

#[cfg(target_arch = "x86_64")]
pub use x86::create_avx2_decoder;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    /// For each index in the 32-byte head, four `pshufb` masks: low half to low half, high to low, low to high, and
    /// high to high. A mask byte of 0x80 produces zero.
    static SHUFFLE_MASKS: [[[u8; 16]; 4]; 32] = {
        let mut masks = [[[0x80; 16]; 4]; 32];
        let mut entry = 0;
        while entry < 32 * 32 {
            let index = entry / 32;
            let destination = entry % 32;
            let source = if destination == 0 { index } else { destination - (destination <= index) as usize };
            masks[index][destination / 16 * 2 + source / 16][destination % 16] = source as u8 % 16;
            entry += 1;
        }
        masks
    };

    /// 256 bytes of 0xff and 256 zeros. The slice that starts at `255 - index` selects the bytes up to `index`.
    static PREFIX_MASKS: [u8; 512] = {
        let mut masks = [0; 512];
        masks.split_at_mut(256).0.copy_from_slice(&[0xff; 256]);
        masks
    };

    /// Creates a decoder that uses AVX2. `list` is the initial list, and the head is its first 32 bytes.
    #[target_feature(enable = "avx2")]
    #[inline]
    pub fn create_avx2_decoder(list: &mut [u8; 256]) -> impl FnMut(u8) -> u8 {
        let mut head_low = load_m128(&list[..16]);
        let mut head_high = load_m128(&list[16..]);
        move |index| {
            if let Some([low_to_low, high_to_low, low_to_high, high_to_high]) = SHUFFLE_MASKS.get(usize::from(index)) {
                let shuffle_head = |low_mask, high_mask| {
                    let from_low = _mm_shuffle_epi8(head_low, load_m128(low_mask));
                    _mm_or_si128(from_low, _mm_shuffle_epi8(head_high, load_m128(high_mask)))
                };
                let new_low = shuffle_head(low_to_low, high_to_low);
                head_high = shuffle_head(low_to_high, high_to_high);
                head_low = new_low;
            } else {
                let byte = _mm_set1_epi8(list[usize::from(index)] as i8);
                let mut previous = _mm256_broadcastsi128_si256(head_high);
                let masks = &PREFIX_MASKS[usize::from(255 - index)..];
                for offset in (32..256).step_by(32) {
                    let current = load_m256(&list[offset..]);
                    let carry = _mm256_permute2x128_si256::<0x21>(previous, current);
                    let shifted = _mm256_alignr_epi8::<15>(current, carry);
                    store_m256(&mut list[offset..], _mm256_blendv_epi8(current, shifted, load_m256(&masks[offset..])));
                    previous = current;
                }
                head_high = _mm_alignr_epi8::<15>(head_high, head_low);
                head_low = _mm_alignr_epi8::<15>(head_low, byte);
            }
            _mm_cvtsi128_si32(head_low) as u8
        }
    }

    // Each of these functions compiles to one move instruction, so the unsafe pointer intrinsics are unnecessary.

    #[target_feature(enable = "avx2")]
    #[inline]
    fn load_m128(bytes: &[u8]) -> __m128i {
        let words = bytes[..16].as_chunks().0;
        _mm_set_epi64x(i64::from_le_bytes(words[1]), i64::from_le_bytes(words[0]))
    }

    #[target_feature(enable = "avx2")]
    #[inline]
    fn load_m256(bytes: &[u8]) -> __m256i {
        _mm256_set_m128i(load_m128(&bytes[16..]), load_m128(bytes))
    }

    #[target_feature(enable = "avx2")]
    #[inline]
    fn store_m256(bytes: &mut [u8], vector: __m256i) {
        let words = bytes[..32].as_chunks_mut().0;
        words[0] = _mm256_extract_epi64::<0>(vector).to_le_bytes();
        words[1] = _mm256_extract_epi64::<1>(vector).to_le_bytes();
        words[2] = _mm256_extract_epi64::<2>(vector).to_le_bytes();
        words[3] = _mm256_extract_epi64::<3>(vector).to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    /// The tests that decode complete files cover only the implementation selected for this CPU, which is usually AVX2.
    #[test]
    fn portable_decoder_matches_a_naive_implementation() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut expected_list = std::array::from_fn(|byte| byte as u8);
        let mut move_to_front = super::create_portable_decoder(expected_list);
        for _ in 0..5000 {
            let index = rng.u8(..) >> rng.u8(..6);
            expected_list[..=index.into()].rotate_right(1);
            assert_eq!(move_to_front(index), expected_list[0]);
        }
    }
}
