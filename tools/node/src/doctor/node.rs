// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! The facts that several checks share, each read once.

use std::io::{self, BufRead, BufReader};
use std::{thread, time::Instant};

use anyhow::{anyhow, Result};
use nv_peer_mem_kmod::RDMA_SYMBOL;

use super::installed::Installed;
use crate::hardware::{field, Gpu, Nic};
use crate::root::malformed;
use crate::Root;

pub const OURS: &str = "nv_peer_mem";
/// The name of NVIDIA's module, and of our companion once loaded.
pub const PEERMEM: &str = "nvidia_peermem";
const DMABUF_SYMBOL: &str = "ib_umem_dmabuf_get";

/// Something that was read, or the reason why not, for each check that asks.
pub struct Fact<T>(io::Result<T>);

impl<T> Fact<T> {
    pub fn get(&self) -> Result<&T> {
        self.0.as_ref().map_err(|error| anyhow!("{error}"))
    }
}

pub struct Node {
    pub root: Root,
    pub pid: Option<u32>,
    pub gpus: Fact<Vec<Gpu>>,
    pub nics: Fact<Vec<Nic>>,
    pub symbols: Fact<Symbols>,
    pub installed: Installed,
    pub virtual_machine: bool,
    /// GPUs sit on NVLink-C2C, and NICs reach their memory through the CPU by design.
    pub grace: bool,
    modules: Fact<Vec<Loaded>>,
}

impl Node {
    pub fn read(root: Root, pid: Option<u32>, deadline: Option<Instant>) -> Self {
        let installed = Installed::start(&root, deadline);
        let (symbols, gpus, nics) = thread::scope(|scope| {
            let symbols = scope.spawn(|| Symbols::read(&root));
            let (gpus, nics) = (Gpu::all(&root), Nic::all(&root));
            (
                symbols.join().expect("reading symbols does not panic"),
                gpus,
                nics,
            )
        });
        let superchip = |gpu: &Gpu| {
            let mut words = gpu.model.iter().flat_map(|model| model.split(' '));
            words.any(|word| ["GH200", "GB200", "GB300"].contains(&word))
        };
        Self {
            grace: root
                .text("/sys/devices/soc0/soc_id")
                .is_ok_and(|id| id == "jep106:036b:0241")
                || gpus.iter().flatten().any(superchip),
            virtual_machine: is_virtual_machine(&root),
            modules: Fact(Loaded::all(&root)),
            gpus: Fact(gpus),
            nics: Fact(nics),
            symbols: Fact(symbols),
            installed,
            pid,
            root,
        }
    }

    pub fn is_loaded(&self, module: &str) -> Result<bool> {
        Ok(self
            .modules
            .get()?
            .iter()
            .any(|loaded| loaded.name == module))
    }

    pub fn module_attribute(&self, module: &str, name: &str) -> io::Result<String> {
        self.root.text(&format!("/sys/module/{module}/{name}"))
    }

    /// Whether `user` imports symbols from `module`.
    pub fn holds(&self, user: &str, module: &str) -> bool {
        let mut modules = self.modules.0.iter().flatten();
        modules.any(|loaded| loaded.name == module && loaded.users.iter().any(|name| name == user))
            || self
                .root
                .list(&format!("/sys/module/{module}/holders"))
                .is_ok_and(|all| all.iter().any(|name| name == user))
    }

    /// Whether the module called `nvidia_peermem` is NVIDIA's and not our companion.
    pub fn nvidias_module_is_loaded(&self) -> Result<bool> {
        // Kernels that cannot unload modules record no holders, but the companion has our version.
        let version = |module| self.module_attribute(module, "version").ok();
        let companion = self.holds(PEERMEM, OURS)
            || !self.holds(PEERMEM, "nvidia")
                && version(OURS).is_some()
                && version(OURS) == version(PEERMEM);
        Ok(self.is_loaded(PEERMEM)? && !companion)
    }

    pub fn has_kernel_argument(&self, wanted: &[&str]) -> bool {
        let line = self.root.text("/proc/cmdline").unwrap_or_default();
        line.split_whitespace()
            .take_while(|word| *word != "--")
            .any(|word| wanted.contains(&word))
    }
}

struct Loaded {
    name: String,
    users: Vec<String>,
}

impl Loaded {
    fn all(root: &Root) -> io::Result<Vec<Self>> {
        let parse = |line: &str| {
            let mut fields = line.split_whitespace();
            let name = fields.next()?.to_owned();
            let users = fields
                .nth(2)
                .unwrap_or_default()
                .split(',')
                .map(str::to_owned)
                .collect();
            Some(Self { name, users })
        };
        match root.text("/proc/modules") {
            Ok(text) => Ok(text.lines().filter_map(parse).collect()),
            // A kernel without loadable modules lacks the file.
            Err(_) => Ok(root
                .list("/sys/module")?
                .iter()
                .filter_map(|name| parse(name))
                .collect()),
        }
    }
}

/// What the running kernel offers, by `/proc/kallsyms`.
#[derive(Default)]
pub struct Symbols {
    /// The module that has the peer-memory API.
    pub peer_api: Option<String>,
    pub dmabuf: bool,
}

impl Symbols {
    fn read(root: &Root) -> io::Result<Self> {
        const PATH: &str = "/proc/kallsyms";
        let mut file = BufReader::with_capacity(1 << 16, root.open(PATH)?);
        if file.fill_buf()?.is_empty() {
            return Err(malformed(PATH, "it is empty, as when a container masks it"));
        }
        let (mut symbols, mut line) = (Self::default(), Vec::new());
        while file.read_until(b'\n', &mut line)? > 0 {
            // `ADDRESS TYPE NAME [MODULE]`. The test on the name's start spares most lines a split.
            if line.get(19..22) == Some(b"ib_") {
                let text = String::from_utf8_lossy(&line);
                let mut fields = text.split_whitespace().skip(2);
                match fields.next() {
                    Some(RDMA_SYMBOL) => {
                        let owner = fields
                            .next()
                            .unwrap_or("the kernel")
                            .trim_matches(['[', ']']);
                        symbols.peer_api = Some(owner.to_owned());
                    }
                    Some(DMABUF_SYMBOL) => symbols.dmabuf = true,
                    _ => {}
                }
            }
            line.clear();
        }
        Ok(symbols)
    }
}

fn is_virtual_machine(root: &Root) -> bool {
    // The first processor is enough, and reading all of a large node's is slow.
    let cpu = root.head("/proc/cpuinfo", 4096).unwrap_or_default();
    let cpu = String::from_utf8_lossy(&cpu);
    let dmi = |name| {
        root.text(&format!("/sys/class/dmi/id/{name}"))
            .unwrap_or_default()
    };
    field(&cpu, "flags").is_some_and(|flags| flags.split(' ').any(|flag| flag == "hypervisor"))
        || dmi("sys_vendor") == "QEMU"
        || dmi("product_name").contains("Virtual")
}
