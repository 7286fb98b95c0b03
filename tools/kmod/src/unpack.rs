// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Reads a module file into memory, whatever its compression.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{bail, ensure, Context, Result};
use ruzstd::decoding::StreamingDecoder;

/// The largest module that is read, in bytes after unpacking.
pub const SIZE_LIMIT: u64 = 1 << 30;

const TOO_LARGE: &str = "larger than the limit of 1 GiB for an unpacked module";

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let metadata = match (fs::metadata(path), fs::read_link(path)) {
        (Err(error), Ok(target)) if error.kind() == io::ErrorKind::NotFound => {
            bail!("dangling link to {target:?}")
        }
        (metadata, _) => metadata?,
    };
    // Opening a FIFO would block.
    ensure!(metadata.is_file(), "not a regular file");
    ensure!(metadata.len() <= SIZE_LIMIT, TOO_LARGE);
    unpack(BufReader::with_capacity(1 << 16, File::open(path)?))
}

/// Tells the compression by content, since file names lie.
pub(crate) fn unpack(mut input: impl BufRead) -> Result<Vec<u8>> {
    match input.fill_buf()? {
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            drain(lzma_rust2::XzReader::new(input, true), "xz")
        }
        [0x1f, 0x8b, ..] => drain(flate2::bufread::MultiGzDecoder::new(input), "gzip"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            let mut stream = StreamingDecoder::new(input)
                .ok()
                .context("truncated or corrupt zstd data")?;
            let image = drain(&mut stream, "zstd")?;
            let stored = stream.decoder.get_checksum_from_data();
            ensure!(
                stored.is_none() || stored == stream.decoder.get_calculated_checksum(),
                "truncated or corrupt zstd data: wrong checksum"
            );
            Ok(image)
        }
        _ => drain(input, "file"),
    }
}

fn drain(mut stream: impl Read, format: &str) -> Result<Vec<u8>> {
    let mut image = Vec::new();
    let mut fill = |image: &mut Vec<u8>, bytes| {
        (&mut stream)
            .take(bytes)
            .read_to_end(image)
            .with_context(|| format!("truncated or corrupt {format} data"))
    };
    fill(&mut image, 4)?;
    ensure!(
        image == b"\x7fELF",
        "not an ELF file, so not a kernel module"
    );
    fill(&mut image, SIZE_LIMIT - 4)?;
    ensure!(fill(&mut Vec::new(), 1)? == 0, TOO_LARGE);
    Ok(image)
}
