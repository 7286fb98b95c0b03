// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! GPUDirect RDMA peer-memory client for NVIDIA GPUs, for kernels without Rust support.
//!
//! It uses only `core` and the C shim, and imports no GPL-only symbol.

#![no_std]

mod linux;
#[path = "portable/memory.rs"]
mod memory;
#[allow(unreachable_pub, reason = "also built as a library, for its tests")]
mod peer;

use core::{ffi::c_int, panic::PanicInfo, ptr::NonNull};
use linux::{bindings as c, Flavour, Linux, Module};
use peer::{failure::NoMemory, platform::Level, text::Line};

static mut MODULE: Option<Module> = None;

/// # Safety
///
/// Only the module's init function calls this.
#[no_mangle]
unsafe extern "C" fn nvpm_load() -> c_int {
    // SAFETY: The kernel calls this once, and after a success it calls `nvpm_unload`.
    match unsafe { Module::load() } {
        Ok(module) => {
            // SAFETY: Only `nvpm_unload` uses it too, and that runs later.
            unsafe { (&raw mut MODULE).write(Some(module)) };
            0
        }
        Err(errno) => errno.status(),
    }
}

/// # Safety
///
/// Only the module's exit function calls this.
#[no_mangle]
unsafe extern "C" fn nvpm_unload() {
    // SAFETY: Only `nvpm_load` uses it too, and that has returned.
    unsafe { MODULE = None };
}

impl Flavour for Linux {
    const NAME: &'static str = "portable";

    fn print(level: Level, line: &Line) {
        let text = line.as_bytes();
        // SAFETY: `text` is readable.
        unsafe { c::nvpm_log(level == Level::Error, text.as_ptr(), text.len()) };
    }

    fn leak<T>(value: T) -> Result<NonNull<T>, NoMemory> {
        let memory = memory::allocate(1)?;
        // SAFETY: There is room for one `T`.
        unsafe { memory.write(value) };
        Ok(memory)
    }

    unsafe fn free<T>(value: NonNull<T>) {
        // SAFETY: By the caller's promise we own one initialised `T` from `allocate`.
        unsafe { memory::free(value, 1) };
    }
}

/// Required by the language. No code calls it, which a test checks in the linked module.
#[panic_handler]
fn panic(_: &PanicInfo<'_>) -> ! {
    loop {
        // SAFETY: There is no precondition.
        unsafe { c::nvpm_bug() };
    }
}
