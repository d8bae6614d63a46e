//! Reads a property as a number, accepting what Java's `Long.valueOf` and `Double.valueOf` accept.

use crate::filter::java_trim;

/// The digit zero of each script in the Basic Multilingual Plane. Nine more digits follow each.
const ZEROS: [u32; 37] = [
    0x30, 0x660, 0x6f0, 0x7c0, 0x966, 0x9e6, 0xa66, 0xae6, 0xb66, 0xbe6, 0xc66, 0xce6, 0xd66,
    0xde6, 0xe50, 0xed0, 0xf20, 0x1040, 0x1090, 0x17e0, 0x1810, 0x1946, 0x19d0, 0x1a80, 0x1a90,
    0x1b50, 0x1bb0, 0x1c40, 0x1c50, 0xa620, 0xa8d0, 0xa900, 0xa9d0, 0xa9f0, 0xaa50, 0xabf0, 0xff10,
];

/// A sign and decimal digits of any script, with no space around them.
pub(super) fn parse_long(text: &str) -> Option<i64> {
    let (sign, digits) = split_sign(text);
    if digits.is_empty() {
        return None;
    }
    digits.chars().try_fold(0_i64, |sum, character| {
        let mut distances = ZEROS
            .iter()
            .map_while(|&zero| u32::from(character).checked_sub(zero));
        let digit = distances.find(|&distance| distance < 10)?;
        sum.checked_mul(10)?
            .checked_add(i64::from(sign) * i64::from(digit))
    })
}

/// A decimal or hexadecimal Java literal, `NaN` or `Infinity`. A NaN is always positive.
pub(super) fn parse_double(text: &str) -> Option<f64> {
    let (sign, unsigned) = split_sign(java_trim(text));
    let literal = unsigned
        .strip_suffix(['d', 'D', 'f', 'F'])
        .unwrap_or(unsigned);
    let magnitude = match (unsigned, literal.as_bytes()) {
        ("NaN", _) => return Some(f64::NAN.copysign(1.0)),
        ("Infinity", _) => f64::INFINITY,
        (_, [b'0', b'x' | b'X', ..]) => parse_hexadecimal(&literal[2..])?,
        (_, [b'0'..=b'9' | b'.', ..]) => literal.parse().ok()?,
        _ => return None,
    };
    Some(f64::from(sign) * magnitude)
}

/// Reads the `1.8p3` of `0x1.8p3`.
fn parse_hexadecimal(text: &str) -> Option<f64> {
    let (digits, exponent) = text.split_once(['p', 'P'])?;
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let (sign, exponent) = split_sign(exponent);
    if whole.len() + fraction.len() == 0 || exponent.is_empty() {
        return None;
    }
    let exponent = exponent.chars().try_fold(0_i32, |sum, digit| {
        Some(
            sum.saturating_mul(10)
                .saturating_add(digit.to_digit(10)? as i32),
        )
    })?;
    let mut exponent = i64::from(sign) * i64::from(exponent) - 4 * fraction.len() as i64;
    let mut mantissa = 0_u64;
    for digit in whole.chars().chain(fraction.chars()) {
        let digit = u64::from(digit.to_digit(16)?);
        if mantissa >> 60 == 0 {
            mantissa = mantissa << 4 | digit;
        } else {
            // Digits beyond a double's precision only break a tie in rounding.
            mantissa |= u64::from(digit != 0);
            exponent += 4;
        }
    }
    // Two steps, as the whole power of two may be out of range when the product is not.
    let exponent = exponent.clamp(-2000, 2000) as i32;
    Some(mantissa as f64 * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2))
}

fn split_sign(text: &str) -> (i8, &str) {
    match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    }
}
