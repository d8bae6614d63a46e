//! Copies into memory that this core will not read again, such as a buffer for the disk.
//!
//! An ordinary copy first fetches each line that it overwrites, and pushes the log's tail out of the cache.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

/// Below this, waiting for the stores to finish costs more than they save.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
const BYTES_MIN: usize = 8 << 10;

/// As `copy_from_slice`, and as visible to others when it returns.
pub(super) fn copy(source: &[u8], target: &mut [u8]) {
    // SAFETY: the two types have one layout, and `initialise` writes only initialised bytes.
    let target = unsafe { &mut *(std::ptr::from_mut(target) as *mut [MaybeUninit<u8>]) };
    initialise(source, target);
}

/// [`copy`], into memory that may be new.
pub(super) fn initialise(source: &[u8], target: &mut [MaybeUninit<u8>]) {
    assert_eq!(source.len(), target.len());
    #[cfg(target_arch = "x86_64")]
    if source.len() >= BYTES_MIN && is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX, and the lengths are equal.
        return unsafe { past_the_cache(source, target) };
    }
    target.write_copy_of_slice(source);
}

/// # Safety
///
/// The processor must have AVX, and `source` must be as long as `target`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn past_the_cache(source: &[u8], target: &mut [MaybeUninit<u8>]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    #[repr(C, align(64))]
    struct Lines([__m256i; 8]);

    // SAFETY: neither type asks anything of its bytes.
    let (head, middle, tail) = unsafe { target.align_to_mut::<MaybeUninit<Lines>>() };
    head.write_copy_of_slice(&source[..head.len()]);
    tail.write_copy_of_slice(&source[source.len() - tail.len()..]);
    let mut from = source[head.len()..].as_ptr().cast::<__m256i>();
    for lines in middle {
        let to = lines.as_mut_ptr().cast::<__m256i>();
        macro_rules! stream {
            ($($word:literal)*) => {$(
                _mm256_stream_si256(to.add($word), _mm256_loadu_si256(from.add($word)));
            )*};
        }
        // SAFETY: `to` is eight aligned words, and `source` has as many bytes at `from`. Nothing touches
        // the words before the fence below.
        unsafe {
            stream!(0 1 2 3 4 5 6 7);
            from = from.add(8);
        }
    }
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_is_copied_exactly_and_nothing_beside_it() {
        let source: Vec<u8> = (0..BYTES_MIN + 260)
            .map(|at| (at % 251 + 1) as u8)
            .collect();
        for start in 0..64 {
            for bytes in [0, BYTES_MIN - 1, BYTES_MIN, BYTES_MIN + 63, BYTES_MIN + 259] {
                let mut target = vec![0; source.len() + 64];
                let mut expected = target.clone();
                copy(&source[1..][..bytes], &mut target[start..][..bytes]);
                expected[start..][..bytes].copy_from_slice(&source[1..][..bytes]);
                assert!(target == expected, "{bytes} bytes at {start}");
            }
        }
    }
}
