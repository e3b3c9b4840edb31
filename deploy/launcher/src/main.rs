//! `launcher SHA256 FOLDER TARGET [ARGUMENT]...`
//!
//! Joins the files `chunk-<number>-<sha256>` in `FOLDER`, unpacks them as gzip, checks the result
//! against `SHA256`, writes it to `TARGET` and runs it. It is static and fits in one ConfigMap, so
//! it needs nothing from the image that it runs in.

use std::{
    convert::Infallible,
    fs,
    io::Read,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::{Command, ExitCode},
};

use sha2::{Digest, Sha256};

const REMEDY: &str = "run `towline install --airgap` again to replace the payload";

fn main() -> ExitCode {
    let Err(problem) = launch(&std::env::args().skip(1).collect::<Vec<_>>());
    eprintln!("error: {problem}");
    ExitCode::FAILURE
}

fn launch(arguments: &[String]) -> Result<Infallible, String> {
    let [sha256, folder, target, rest @ ..] = arguments else {
        return Err("usage: launcher SHA256 FOLDER TARGET [ARGUMENT]...".into());
    };
    let binary = unpack(Path::new(folder), sha256).map_err(|problem| format!("{problem}; {REMEDY}"))?;
    // A probe may be running the copy from before a restart.
    let fresh = format!("{target}.new");
    fs::write(&fresh, binary)
        .and_then(|()| fs::set_permissions(&fresh, fs::Permissions::from_mode(0o755)))
        .and_then(|()| fs::rename(&fresh, target))
        .map_err(|error| format!("cannot write {target}: {error}"))?;
    Err(format!("cannot run {target}: {}", Command::new(target).args(rest).exec()))
}

fn unpack(folder: &Path, sha256: &str) -> Result<Vec<u8>, String> {
    let entries = fs::read_dir(folder).map_err(|error| format!("cannot list {}: {error}", folder.display()))?;
    let mut names: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.sort();
    let mut packed = Vec::new();
    for name in &names {
        let Some((number, expected)) = name.strip_prefix("chunk-").and_then(|rest| rest.split_once('-')) else { continue };
        let chunk = fs::read(folder.join(name)).ok().filter(|chunk| is_digest(expected, chunk));
        packed.extend(chunk.ok_or_else(|| format!("chunk {number} of the payload is damaged"))?);
    }
    let mut binary = Vec::new();
    match flate2::read::GzDecoder::new(&*packed).read_to_end(&mut binary) {
        Ok(_) if is_digest(sha256, &binary) => Ok(binary),
        Ok(_) => Err("the payload's SHA-256 is not the expected one".into()),
        Err(_) => Err("a chunk of the payload is missing".into()),
    }
}

fn is_digest(hex: &str, content: &[u8]) -> bool {
    format!("{:x}", Sha256::digest(content)) == hex
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_and_expected_payload_is_unpacked() {
        let folder = tempfile::tempdir().unwrap();
        let (hex, mut packed) = (|bytes: &[u8]| format!("{:x}", Sha256::digest(bytes)), Vec::new());
        flate2::read::GzEncoder::new(&b"binary"[..], flate2::Compression::fast()).read_to_end(&mut packed).unwrap();
        let path = |number, chunk| folder.path().join(format!("chunk-00{number}-{}", hex(chunk)));
        let (unpacked, (first, second)) = (|sum: &str| unpack(folder.path(), sum), packed.split_at(12));

        fs::write(path(0, first), first).unwrap();
        assert_eq!(unpacked(&hex(b"binary")).unwrap_err(), "a chunk of the payload is missing");
        fs::write(path(1, second), first).unwrap();
        assert_eq!(unpacked(&hex(b"binary")).unwrap_err(), "chunk 001 of the payload is damaged");
        fs::write(path(1, second), second).unwrap();
        assert!(unpacked(&hex(b"other")).unwrap_err().contains("SHA-256"));
        assert_eq!(unpacked(&hex(b"binary")).unwrap(), b"binary");
    }
}
