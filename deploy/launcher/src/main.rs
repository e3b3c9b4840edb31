//! `launcher SHA256 FOLDER TARGET [ARGUMENT]...`
//!
//! Joins the files `chunk-<number>-<sha256>` in `FOLDER`, inflates them, checks the result against
//! `SHA256`, writes it to `TARGET` and runs it. It is static, so it needs nothing from the image
//! that it runs in. It has to fit a ConfigMap that `kubectl apply` accepts, so it has neither the
//! standard library nor the C library.
//!
//! `launcher wait` does nothing, for ever. That keeps an image on a node without running any of it.

#![cfg_attr(panic = "abort", no_std, no_main)]

extern crate alloc;

// Tests and lints unwind, and so keep the standard library.
#[cfg(panic = "abort")]
mod runtime;

use alloc::{format, string::String, vec::Vec};

#[cfg(panic = "abort")]
use runtime::exec;
use rustix::{
    fs::{self, Mode, OFlags},
    io,
};
use sha2::{Digest, Sha256};

const REMEDY: &str = "run `towline install --airgap` again to replace the payload";

/// Returns only if it fails, with the reason.
fn launch(arguments: &[String]) -> String {
    if matches!(arguments, [_, mode] if mode == "wait") {
        loop {
            rustix::event::pause();
        }
    }
    let [_, sha256, folder, command @ ..] = arguments else {
        return "too few arguments".into();
    };
    let Some(target) = command.first() else {
        return "no target is given".into();
    };
    let chunks = read_chunks(folder).map_err(|error| format!("cannot read {folder}: {error}"));
    let binary = chunks.and_then(|chunks| unpack(chunks, sha256));
    match binary.map(|binary| write(target, &binary)) {
        Err(problem) => format!("{problem}; {REMEDY}"),
        Ok(Err(error)) => format!("cannot write {target}: {error}"),
        Ok(Ok(())) => format!("cannot run {target}: os error {}", exec(command)),
    }
}

/// Each chunk's `<number>-<sha256>` and content.
fn read_chunks(folder: &str) -> io::Result<Vec<(String, Vec<u8>)>> {
    let (folder, mut chunks) = (
        fs::open(folder, OFlags::CLOEXEC, Mode::empty())?,
        Vec::new(),
    );
    for entry in fs::Dir::read_from(&folder)? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_string_lossy().strip_prefix("chunk-") {
            let file = fs::openat(&folder, entry.file_name(), OFlags::CLOEXEC, Mode::empty())?;
            let (mut content, mut buffer) = (Vec::new(), [0; 8192]);
            while let len @ 1.. = io::read(&file, &mut buffer)? {
                content.extend_from_slice(&buffer[..len]);
            }
            chunks.push((name.into(), content));
        }
    }
    Ok(chunks)
}

fn unpack(mut chunks: Vec<(String, Vec<u8>)>, sha256: &str) -> Result<Vec<u8>, String> {
    chunks.sort();
    let mut packed = Vec::new();
    for (name, content) in chunks {
        let (number, expected) = name.split_once('-').unwrap_or((&name, ""));
        if digest(&content) != expected {
            return Err(format!("chunk {number} of the payload is damaged"));
        }
        packed.extend(content);
    }
    match miniz_oxide::inflate::decompress_to_vec(&packed) {
        Ok(binary) if digest(&binary) == sha256 => Ok(binary),
        Ok(_) => Err("the payload's SHA-256 is not the expected one".into()),
        Err(_) => Err("a chunk of the payload is missing".into()),
    }
}

fn digest(content: &[u8]) -> String {
    format!("{:x}", Sha256::digest(content))
}

/// By renaming, since a probe may be running the copy from before a restart.
fn write(target: &str, mut content: &[u8]) -> io::Result<()> {
    let (fresh, flags) = (
        format!("{target}.new"),
        OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC,
    );
    let file = fs::open(&*fresh, flags, Mode::from(0o755))?;
    while !content.is_empty() {
        content = &content[io::write(&file, content)?..];
    }
    fs::rename(&*fresh, target)
}

#[cfg(not(panic = "abort"))]
fn main() -> Result<(), String> {
    Err(launch(&std::env::args().collect::<Vec<_>>()))
}

#[cfg(not(panic = "abort"))]
fn exec(command: &[String]) -> i32 {
    use std::{os::unix::process::CommandExt, process::Command};
    let error = Command::new(&command[0]).args(&command[1..]).exec();
    error.raw_os_error().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_and_expected_payload_is_unpacked() {
        let (packed, sum) = (
            miniz_oxide::deflate::compress_to_vec(b"binary", 6),
            digest(b"binary"),
        );
        let chunk = |number, named: &[u8], content: &[u8]| {
            (format!("00{number}-{}", digest(named)), content.to_vec())
        };
        let (start, end) = packed.split_at(4);
        let (first, second, damaged) = (
            chunk(0, start, start),
            chunk(1, end, end),
            chunk(1, end, start),
        );
        assert_eq!(
            unpack(vec![second.clone(), first.clone()], &sum).unwrap(),
            b"binary"
        );
        assert!(
            unpack(vec![first.clone(), second], "other")
                .unwrap_err()
                .contains("SHA-256")
        );
        assert_eq!(
            unpack(vec![first.clone(), damaged], &sum).unwrap_err(),
            "chunk 001 of the payload is damaged"
        );
        assert_eq!(
            unpack(vec![first], &sum).unwrap_err(),
            "a chunk of the payload is missing"
        );
    }
}
