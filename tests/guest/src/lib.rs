//! What runs inside the rig's guests: their init, helpers for tests, and the test cases.

mod case;
pub mod channel;
pub mod init;
pub mod kernel;
pub mod module;
pub mod pattern;
pub mod setup;
pub mod sim;

pub mod cases {
    //! The test cases, one file for each group.

    pub mod faults;
}

pub use case::{argument, Case};

/// Every case that the host can name.
pub const GROUPS: &[&[Case]] = &[
    // One group a line.
    setup::CASES,
    cases::faults::CASES,
];
