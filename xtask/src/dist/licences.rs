//! The licence texts of everything that is compiled into a binary.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use xtask::{cmd, cmd::Run};

use super::sbom::Crates;

/// How the names of such files begin, in capitals.
const NAMES: [&str; 5] = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];

/// Where Debian and Fedora keep the texts for the C library and for libgcc.
const SYSTEM_FILES: [(&str, &str); 6] = [
    ("glibc", "/usr/share/doc/libc6/copyright"),
    ("glibc", "/usr/share/common-licenses/LGPL-2.1"),
    ("glibc", "/usr/share/licenses/glibc/COPYING.LIB"),
    ("libgcc", "/usr/share/doc/libgcc-s1/copyright"),
    ("libgcc", "/usr/share/common-licenses/GPL-3"),
    ("libgcc", "/usr/share/licenses/libgcc/COPYING.RUNTIME"),
];

/// Copies the texts into `folder`, which gets a folder for each crate and library.
pub fn copy(crates: &Crates, folder: &Path) -> Result<()> {
    let mut files: Vec<(PathBuf, PathBuf)> = Vec::new();
    for ((name, version), source) in crates {
        let own = PathBuf::from(format!("{name}-{version}"));
        let texts = xtask::files_in(source)?
            .into_iter()
            .filter(|file| is_licence(file));
        files.extend(texts.map(|file| (source.join(&file), own.join(file))));
    }
    let sysroot = cmd!("rustc", "--print", "sysroot").run()?;
    let rust = Path::new(sysroot.trim()).join("share/doc/rust/COPYRIGHT-library.html");
    let system = SYSTEM_FILES.map(|(name, file)| (name, PathBuf::from(file)));
    for (name, file) in system.into_iter().chain([("rust", rust)]) {
        if let Some(own) = file.file_name().filter(|_| file.exists()) {
            files.push((file.clone(), Path::new(name).join(own)));
        }
    }
    for (from, to) in files {
        fs::create_dir_all(folder.join(&to).with_file_name(""))?;
        fs::write(folder.join(to), fs::read(from)?)?;
    }
    for name in ["glibc", "libgcc", "rust"] {
        if !folder.join(name).exists() {
            eprintln!(
                "warning: this machine has no licence text for {name}; add it before you pass the release on"
            );
        }
    }
    Ok(())
}

fn is_licence(file: &Path) -> bool {
    let name = file
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_uppercase();
    NAMES.iter().any(|start| name.starts_with(start))
}
