//! Copies into memory that this core will not read again, such as a buffer for the disk.
//!
//! An ordinary copy first fetches each line that it overwrites, and pushes the log's tail out of the cache.

#![allow(unsafe_code)]

/// Below this, waiting for the stores to finish costs more than they save.
const BYTES_MIN: usize = 8 << 10;

/// As `copy_from_slice`, and as visible to others when it returns.
pub(super) fn copy(source: &[u8], target: &mut [u8]) {
    assert_eq!(source.len(), target.len());
    if source.len() < BYTES_MIN {
        target.copy_from_slice(source);
    } else {
        past_the_cache(source, target);
    }
}

#[cfg(target_arch = "x86_64")]
fn past_the_cache(source: &[u8], target: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    #[repr(C, align(64))]
    struct Line([__m128i; 4]);

    // SAFETY: any bytes are a valid `Line`, and any `Line` is valid bytes.
    let (head, lines, tail) = unsafe { target.align_to_mut::<Line>() };
    let (before, rest) = source.split_at(head.len());
    let (middle, after) = rest.split_at(rest.len() - tail.len());
    head.copy_from_slice(before);
    tail.copy_from_slice(after);
    for (line, bytes) in lines.iter_mut().zip(middle.as_chunks::<64>().0) {
        for (word, bytes) in line.0.iter_mut().zip(bytes.as_chunks::<16>().0) {
            // SAFETY: every x86-64 processor has SSE2. `bytes` are as many as a word, which is aligned.
            // Nothing touches the word before the fence below.
            unsafe { _mm_stream_si128(word, _mm_loadu_si128(bytes.as_ptr().cast())) };
        }
    }
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() };
}

#[cfg(not(target_arch = "x86_64"))]
fn past_the_cache(source: &[u8], target: &mut [u8]) {
    target.copy_from_slice(source);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_is_copied_exactly_and_nothing_beside_it() {
        let source: Vec<u8> = (0..BYTES_MIN + 130)
            .map(|at| (at % 251 + 1) as u8)
            .collect();
        for start in 0..64 {
            for bytes in [0, BYTES_MIN - 1, BYTES_MIN, BYTES_MIN + 63, BYTES_MIN + 129] {
                let mut target = vec![0; source.len() + 64];
                let mut expected = target.clone();
                copy(&source[1..][..bytes], &mut target[start..][..bytes]);
                expected[start..][..bytes].copy_from_slice(&source[1..][..bytes]);
                assert!(target == expected, "{bytes} bytes at {start}");
            }
        }
    }
}
