//! The packaged Helm chart. `helm package` would put the time into it.

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};
use xtask::{oci, static_build::Variant};

/// Writes `towline-<version>.tgz`, whose values pin the image to `digest`.
pub fn package(variant: Variant, digest: &str, folder: &Path) -> Result<()> {
    let source = xtask::root().join("deploy/chart");
    let file = File::create(folder.join(format!("towline-{}.tgz", variant.version())))?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for path in xtask::files_in(&source)? {
        let mut text = fs::read_to_string(source.join(&path))?;
        let (old, new) = match path.to_str() {
            Some("Chart.yaml") => (Variant::Standard.version(), variant.version()),
            Some("values.yaml") => (r#"digest: """#.into(), format!("digest: {digest}")),
            _ => Default::default(),
        };
        ensure!(text.contains(&old), "{} lacks {old}", path.display());
        text = text.replace(&old, &new);
        let mut header = oci::header(text.len() as u64, 0o644);
        archive.append_data(
            &mut header,
            Path::new("towline").join(path),
            text.as_bytes(),
        )?;
    }
    archive.into_inner()?.finish()?;
    Ok(())
}
