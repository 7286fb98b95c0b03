// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Merges adjacent pages, so that the NIC can use larger ones.

use super::range::PAGE_SIZE;

/// No run crosses a multiple of this. Scatterlist lengths have 32 bits, and older mlx5 drivers
/// compute offsets in an `int`; cutting at aligned addresses costs the NIC no page size.
pub const BOUNDARY: u64 = 1 << 30;

/// Contiguous pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The address of the first.
    pub address: u64,
    /// The length in bytes, at most [`BOUNDARY`].
    pub length: u32,
}

/// The longest runs that give `pages` in the same order.
pub fn merge(mut pages: &[u64]) -> impl Iterator<Item = Run> + Clone + '_ {
    core::iter::from_fn(move || {
        let &address = pages.first()?;
        let room = BOUNDARY.wrapping_sub(address % BOUNDARY);
        // Nothing here wraps: `length` stays within `BOUNDARY`.
        let mut length = 0u64;
        while let Some((&page, rest)) = pages.split_first() {
            if length >= room || page != address.wrapping_add(length) {
                break;
            }
            length = length.wrapping_add(PAGE_SIZE);
            pages = rest;
        }
        Some(Run {
            address,
            length: length as u32,
        })
    })
}
