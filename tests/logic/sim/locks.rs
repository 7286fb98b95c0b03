// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Mutexes that check the lock order, and the identity of each simulated thread.

use nv_peer_mem_logic::peer::platform::{LockClass, Process};
use std::{
    cell::{Cell, RefCell},
    ops::{Deref, DerefMut},
};

/// Every lock in the system, outermost first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    RdmaCore,
    Pins,
    GpuDriver,
    Inner(LockClass),
}

impl From<LockClass> for Rank {
    fn from(class: LockClass) -> Self {
        match class {
            LockClass::Pins => Self::Pins,
            inner => Self::Inner(inner),
        }
    }
}

pub const OWNER: Process = Process {
    id: 100,
    user: 1000,
    name: *b"job\0\0\0\0\0\0\0\0\0\0\0\0\0",
};

loom::thread_local! {
    static HELD: RefCell<Vec<Rank>> = RefCell::default();
    static TAKEN: RefCell<Vec<Rank>> = RefCell::default();
    static PROCESS: Cell<Process> = Cell::new(OWNER);
}

pub fn held() -> Vec<Rank> {
    HELD.with(|held| held.borrow().clone())
}

/// The locks that this thread takes during `f`.
pub fn taken_by(f: impl FnOnce()) -> Vec<Rank> {
    TAKEN.with(RefCell::take);
    f();
    TAKEN.with(RefCell::take)
}

pub fn process() -> Process {
    PROCESS.with(Cell::get)
}

pub fn as_process<T>(process: Process, f: impl FnOnce() -> T) -> T {
    let before = PROCESS.with(|p| p.replace(process));
    let result = f();
    PROCESS.with(|p| p.set(before));
    result
}

pub fn thread() -> usize {
    HELD.with(|held| held.as_ptr().addr())
}

/// Runs the RDMA core's side of an invalidation, the one place where the order is reversed. A real
/// deadlock there is still found, by `loom`.
pub fn reversed(f: impl FnOnce()) {
    let outer = HELD.with(RefCell::take);
    assert_eq!(outer, [Rank::GpuDriver, Rank::Inner(LockClass::Callback)]);
    f();
    HELD.with(|held| held.replace(outer));
}

pub struct Lock<T>(Rank, loom::sync::Mutex<T>);

pub struct Guard<'a, T>(Rank, loom::sync::MutexGuard<'a, T>);

impl<T> Lock<T> {
    pub fn new(rank: Rank, value: T) -> Self {
        Self(rank, loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        HELD.with(|held| {
            let mut held = held.borrow_mut();
            let ordered = held.iter().all(|&outer| outer < self.0);
            assert!(ordered, "{:?} taken under {held:?}", self.0);
            held.push(self.0);
        });
        TAKEN.with(|taken| taken.borrow_mut().push(self.0));
        Guard(self.0, self.1.lock().unwrap())
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.1
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.1
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        HELD.with(|held| held.borrow_mut().retain(|&rank| rank != self.0));
    }
}
