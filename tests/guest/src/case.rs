//! Named test cases. Each runs as a process of its own: `guest GROUP/CASE [ARGUMENT...]`.

use anyhow::{Context, Result};

/// A function that the host can run in a guest. It passes by returning `Ok`.
pub struct Case {
    /// `GROUP/CASE`.
    pub name: &'static str,
    pub run: fn() -> Result<()>,
}

/// Makes a list of cases from functions: `cases!("verbs": first, second)`.
#[macro_export]
macro_rules! cases {
    ($group:literal: $($function:ident),+ $(,)?) => {
        &[$($crate::Case { name: concat!($group, "/", stringify!($function)), run: $function }),+]
    };
}

/// The running case's argument number `index`, from 0.
pub fn argument(index: usize) -> Result<String> {
    std::env::args()
        .nth(index + 2)
        .with_context(|| format!("this case needs {} arguments", index + 1))
}
