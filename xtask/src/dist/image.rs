//! The image archive.

use std::{fs, path::Path};

use anyhow::Result;
use flate2::Compression;
use serde_json::json;
use xtask::{
    oci::{Builder, Image},
    static_build::{self, Variant},
};

use super::binary::Binary;

/// Writes one image, or an index of one for each architecture, and returns its digest. It imports
/// under the name that the chart has as its default.
pub fn write(variant: Variant, binaries: &[Binary], archive: &Path) -> Result<String> {
    let name = format!("localhost/towline:{}", variant.version());
    let config = json!({
        "Entrypoint": ["/towline"],
        "Cmd": ["run"],
        "User": "65532:65532",
        "Env": ["PATH=/"],
        "Labels": {
            "org.opencontainers.image.title": "towline",
            "org.opencontainers.image.version": variant.version(),
            "org.opencontainers.image.revision": static_build::commit(),
            "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
        },
    });
    let layout = archive.with_extension("layout");
    let mut images = Vec::new();
    for binary in binaries {
        let builder = Builder::new(&layout)?.architecture(binary.architecture);
        let builder = builder.files(&[("towline", &binary.content)], Compression::default())?;
        images.push(builder.finish(&name, &config)?);
    }
    let digest = match &images[..] {
        [only] => only.digest.clone(),
        several => Image::write_index(&name, several)?,
    };
    images[0].archive(archive)?;
    fs::remove_dir_all(layout)?;
    Ok(digest)
}
