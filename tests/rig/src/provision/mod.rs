//! Everything that the rig takes from Debian: roots, kernels and NVIDIA's sources.

pub mod custom_kernel;
pub mod host;
pub mod kernel;
pub mod matrix;
pub mod nvidia;
pub mod root;
