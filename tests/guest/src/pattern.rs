//! Test data that the guest and the host can both compute.

use anyhow::{bail, Result};
use serde::{Deserialize, Serialize};

/// A seeded stream of bytes in which no two words are equal, so that misplaced data shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pattern(pub u64);

impl Pattern {
    /// The first `len` bytes.
    pub fn bytes(self, len: usize) -> Vec<u8> {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut bytes = Vec::with_capacity(len + 8);
        let mut counter = self.0.rotate_left(40);
        while bytes.len() < len {
            counter = counter.wrapping_add(1);
            let word = counter.wrapping_mul(ODD);
            bytes.extend_from_slice(&(word ^ (word >> 32)).to_le_bytes());
        }
        bytes.truncate(len);
        bytes
    }

    /// Fails with the first offset at which `found` departs from the pattern.
    pub fn check(self, found: &[u8]) -> Result<()> {
        compare(found, &self.bytes(found.len()))
    }
}

/// Fails with the first offset at which the two differ.
pub fn compare(found: &[u8], expected: &[u8]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    match found.iter().zip(expected).position(|(a, b)| a != b) {
        Some(at) => bail!("byte {at} is {:#04x}, not {:#04x}", found[at], expected[at]),
        None => bail!("{} bytes, not {}", found.len(), expected.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn check_finds_a_changed_byte_a_shift_and_another_seed() {
        let mut bytes = Pattern(1).bytes(1 << 17);
        assert!(Pattern(1).check(&bytes).is_ok());
        assert!(Pattern(2).check(&bytes).is_err());
        assert!(Pattern(1).check(&bytes[1 << 16..]).is_err());
        bytes[70_001] ^= 1;
        let error = Pattern(1).check(&bytes).unwrap_err().to_string();
        assert!(error.starts_with("byte 70001 "), "{error}");
    }
}
