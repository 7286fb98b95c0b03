//! Writes an initramfs in the kernel's `newc` format.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

/// An archive being written. Directories are made as needed.
pub struct Initramfs<W> {
    out: W,
    directories: BTreeSet<PathBuf>,
}

impl<W: Write> Initramfs<W> {
    /// Starts an archive with Debian's top-level directories and links.
    pub fn new(out: W) -> Result<Self> {
        let mut this = Self {
            out,
            directories: ["", "/"].map(PathBuf::from).into(),
        };
        for name in ["bin", "sbin", "lib", "lib64"] {
            let (link, target) = (Path::new("/").join(name), format!("/usr/{name}"));
            this.directory(Path::new(&target))?;
            this.entry(&link, libc::S_IFLNK | 0o777, target.as_bytes())?;
            this.directories.insert(link);
        }
        this.directory(Path::new("/run"))?;
        this.entry(Path::new("/tmp"), libc::S_IFDIR | 0o1777, &[])?;
        this.directories.insert("/tmp".into());
        Ok(this)
    }

    /// Adds a file that everyone may read and run.
    pub fn file(&mut self, path: &Path, data: &[u8]) -> Result<()> {
        self.directory(path.parent().unwrap_or(path))?;
        self.entry(path, libc::S_IFREG | 0o755, data)
    }

    /// Ends the archive.
    pub fn finish(mut self) -> Result<()> {
        self.entry(Path::new("TRAILER!!!"), 0, &[])?;
        Ok(self.out.flush()?)
    }

    fn directory(&mut self, path: &Path) -> Result<()> {
        if self.directories.insert(path.to_owned()) {
            self.directory(path.parent().unwrap_or(path))?;
            self.entry(path, libc::S_IFDIR | 0o755, &[])?;
        }
        Ok(())
    }

    fn entry(&mut self, path: &Path, mode: u32, data: &[u8]) -> Result<()> {
        let name = format!("{}\0", path.display());
        let name = name.trim_start_matches('/');
        let (size, name_size) = (u32::try_from(data.len())?, u32::try_from(name.len())?);
        let mut header = String::from("070701");
        // Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
        for field in [0, mode, 0, 0, 1, 0, size, 0, 0, 0, 0, name_size, 0] {
            header += &format!("{field:08x}");
        }
        header += name;
        for part in [header.as_bytes(), data] {
            self.out.write_all(part)?;
            self.out
                .write_all(&[0; 3][..part.len().wrapping_neg() % 4])?;
        }
        Ok(())
    }
}
