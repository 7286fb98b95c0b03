// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The GPU driver: allocations at fixed addresses, and their pins and mappings.

use super::{locks, rdma::Nic, Node, Sim, World};
use nv_peer_mem_logic::peer::{
    failure::{Errno, Failure, Refusal},
    platform::{Gpu, PersistentPin, RevocablePin},
    range::{Pages, PAGE_SIZE},
    revoke::Permit,
    slots::Key,
};
use std::{collections::BTreeMap, sync::Arc};

/// Where the usual allocation starts, and its length in pages.
pub const BASE: u64 = 0x7f00_0000_0000;
pub const PAGES: u64 = 4;

/// What the IOMMU adds to a physical address.
pub const IOVA_OFFSET: u64 = 1 << 40;

/// Each allocation has its own GiB, with a hole after every second page.
pub fn physical(allocation: u64, page: u64) -> u64 {
    (allocation << 30) + (page + page / 2) * PAGE_SIZE
}

#[derive(Clone, Copy)]
struct Allocation {
    /// Never reused.
    id: u64,
    start: u64,
    end: u64,
}

struct Table {
    /// Never reused, unlike `address`.
    id: usize,
    address: usize,
    allocation: u64,
    process: u32,
    /// The callback that has yet to be called.
    callback: Option<Key>,
    persistent: bool,
}

#[derive(Default)]
pub struct Facts {
    pub refuses_persistent: bool,
    /// The process has lost the driver object that it pinned through, as can happen under MPS.
    pub is_detached: bool,
    /// BAR1 has room for a tripwire, and then for no persistent pin.
    pub bar1_is_nearly_full: bool,
    pub pages_pinned: usize,
    /// The calls for a pin, granted or not.
    pub gets: usize,
    allocations: u64,
    live: Vec<Allocation>,
    tables: Vec<Table>,
    tables_made: usize,
    /// For each NIC, the DMA addresses of the pages that are mapped.
    mapped: BTreeMap<Nic, Vec<u64>>,
    /// The NICs that can do DMA, the first allocation, and whether a free must stop that.
    dma: BTreeMap<Nic, (u64, bool)>,
}

impl Facts {
    pub fn pins(&self) -> usize {
        self.tables.len()
    }

    pub fn mappings(&self) -> usize {
        self.mapped.values().map(Vec::len).sum()
    }

    pub fn callback_can_come(&self) -> bool {
        self.tables.iter().any(|table| table.callback.is_some())
    }

    pub fn can_dma(&self, nic: Nic) -> bool {
        self.dma.contains_key(&nic)
    }

    pub(super) fn map(&mut self, nic: Nic, pages: impl IntoIterator<Item = u64>) {
        self.mapped.entry(nic).or_default().extend(pages);
    }

    pub(super) fn unmap(&mut self, nic: Nic, pages: &[u64]) {
        assert!(!self.can_dma(nic), "unmapped before the NIC was fenced");
        let mapped = self.mapped.get_mut(&nic).expect("the NIC was removed");
        mapped.retain(|page| !pages.contains(page));
    }

    pub(super) fn start_dma(&mut self, nic: Nic, pages: &[u64], revocable: bool) {
        assert_eq!(self.mapped[&nic], pages, "the list is not the mapping");
        let allocation_of = |page: &u64| (page - IOVA_OFFSET) >> 30;
        for allocation in pages.iter().map(allocation_of) {
            let pinned = |table: &Table| table.persistent && table.allocation == allocation;
            let alive = self.live.iter().any(|live| live.id == allocation);
            let kept = !revocable && self.tables.iter().any(pinned);
            assert!(alive || kept, "a region went live on freed memory");
        }
        self.dma.insert(nic, (allocation_of(&pages[0]), revocable));
    }

    pub(super) fn stop_dma(&mut self, nic: Nic) {
        self.dma.remove(&nic);
    }

    pub(super) fn remove_nic(&mut self, nic: Nic) {
        let left = self.mapped.remove(&nic).unwrap_or_default();
        assert_eq!(left, [], "a mapping survived release");
    }

    fn has(&self, id: usize) -> bool {
        self.tables.iter().any(|table| table.id == id)
    }

    fn destroy(&mut self, id: usize) {
        assert!(self.has(id), "put twice");
        self.tables.retain(|table| table.id != id);
    }
}

pub struct Pin {
    world: Arc<World>,
    id: usize,
    address: usize,
    physical: Vec<u64>,
}

impl Sim {
    fn pin(&self, pages: Pages, callback: Option<Key>) -> Result<Pin, Refusal> {
        let _driver = self.0.driver_lock.lock();
        let mut facts = self.0.facts();
        facts.gpu.gets += 1;
        facts.driver_call().map_err(Refusal::from_pin)?;
        let gpu = &mut facts.gpu;

        assert_eq!((pages.start() | pages.bytes()) % PAGE_SIZE, 0);
        let holds = |a: &&Allocation| a.start <= pages.start() && pages.end() <= a.end;
        let found = gpu.live.iter().find(holds).filter(|_| !gpu.is_detached);
        let found = *found.ok_or(Refusal::from_pin(Errno::EINVAL))?;
        let (allocation, first) = (found.id, (pages.start() - found.start) / PAGE_SIZE);
        let end = first + pages.count() as u64;
        if callback.is_none() && gpu.refuses_persistent {
            return Err(Refusal::from_pin(Errno::EOPNOTSUPP));
        }

        if callback.is_none() && gpu.bar1_is_nearly_full {
            return Err(Refusal::from_pin(Errno::ENOMEM));
        }

        gpu.pages_pinned += pages.count();
        gpu.tables_made += 1;
        // Like a slab allocator, this reuses an address as soon as it can.
        let is_free = |address: &usize| gpu.tables.iter().all(|t| t.address != *address);
        let (id, address) = (gpu.tables_made, (0..usize::MAX).find(is_free).unwrap());
        gpu.tables.push(Table {
            id,
            address,
            allocation,
            process: locks::process().id,
            callback,
            persistent: callback.is_none(),
        });
        Ok(Pin {
            world: self.0.clone(),
            id,
            address,
            physical: (first..end)
                .map(|page| physical(allocation, page))
                .collect(),
        })
    }
}

impl Gpu for Sim {
    type Persistent = Persistent;
    type Revocable = Pin;

    fn pin_persistent(&self, pages: Pages) -> Result<Persistent, Refusal> {
        Ok(Persistent(self.pin(pages, None)?, None))
    }

    fn pin_revocable(&self, pages: Pages, key: Key) -> Result<Pin, Refusal> {
        assert_ne!(key.0, 0);
        self.pin(pages, Some(key))
    }
}

pub struct Persistent(Pin, Option<(Nic, Vec<u64>)>);

impl PersistentPin<Nic> for Persistent {
    fn map(&mut self, &nic: &Nic) -> Result<(), Failure> {
        let _driver = self.0.world.driver_lock.lock();
        let mut facts = self.0.world.facts();
        facts.driver_call().map_err(Failure::from_map)?;
        let dma: Vec<u64> = self.0.physical.iter().map(|p| p + IOVA_OFFSET).collect();
        facts.gpu.map(nic, dma.clone());
        self.1 = Some((nic, dma));
        Ok(())
    }

    fn addresses(&self) -> &[u64] {
        self.1.as_ref().map_or(&[], |(_, dma)| dma)
    }

    fn unmap(&mut self) {
        if let Some((nic, dma)) = self.1.take() {
            self.0.world.step().gpu.unmap(nic, &dma);
        }
    }
}

impl Drop for Persistent {
    fn drop(&mut self) {
        self.unmap();
        let _driver = self.0.world.driver_lock.lock();
        self.0.world.facts().gpu.destroy(self.0.id);
    }
}

impl RevocablePin for Pin {
    fn copy_addresses(&self, out: &mut [u64], _: Permit) -> Result<(), Failure> {
        let mut facts = self.world.step();
        assert!(facts.gpu.has(self.id), "read a destroyed page table");
        facts.driver_call().map_err(|_| Failure::BAD_TABLE)?;
        out.copy_from_slice(&self.physical);
        Ok(())
    }

    fn put(self, _: Permit) -> Result<(), Errno> {
        let _driver = self.world.driver_lock.lock();
        let mut facts = self.world.facts();
        facts.driver_call()?;
        if facts.gpu.is_detached {
            return Ok(());
        }
        let matches = |t: &&Table| t.address == self.address && t.process == locks::process().id;
        if let Some(found) = facts.gpu.tables.iter().find(matches).map(|t| t.id) {
            assert_eq!(found, self.id, "put destroyed another pin");
            facts.gpu.destroy(found);
        }
        Ok(())
    }
}

impl Node {
    /// `cudaMalloc`, which always returns [`BASE`].
    pub fn allocate(&self) {
        self.allocate_at(BASE, PAGES);
    }

    /// `cuMemMap`. Returns the number by which [`physical`] knows the allocation.
    pub fn allocate_at(&self, start: u64, pages: u64) -> u64 {
        let _driver = self.world.driver_lock.lock();
        let gpu = &mut self.world.facts().gpu;
        gpu.allocations += 1;
        let (id, end) = (gpu.allocations, start + pages * PAGE_SIZE);
        gpu.live.push(Allocation { id, start, end });
        id
    }

    /// `cudaFree`.
    pub fn free(&self) {
        self.free_at(BASE);
    }

    pub fn free_at(&self, start: u64) {
        let _driver = self.world.driver_lock.lock();
        let live = self.world.facts().gpu.live.clone();
        let freed = live.iter().find(|a| a.start == start).map(|a| a.id);
        let next = || {
            let tables = &mut self.world.facts().gpu.tables;
            tables
                .iter_mut()
                .filter(|t| Some(t.allocation) == freed)
                .find_map(|t| Some((t.id, t.callback.take()?)))
        };
        while let Some((id, key)) = next() {
            self.module.memory_freed(key);
            self.world.step().gpu.destroy(id);
        }
        let gpu = &mut self.world.step().gpu;
        gpu.live.retain(|a| Some(a.id) != freed);
        let stale = |&(allocation, revocable): &(u64, bool)| revocable && Some(allocation) == freed;
        assert!(!gpu.dma.values().any(stale), "a NIC can reach freed memory");
    }
}
