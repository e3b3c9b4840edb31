//! Writes OCI images, with no daemon.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

use crate::sha256;

/// An image in a folder, in the OCI layout.
pub struct Image {
    pub folder: PathBuf,
    /// The manifest's digest.
    pub digest: String,
    /// Each layer's digest and size.
    pub layers: Vec<(String, u64)>,
    /// The manifest as an index lists it.
    descriptor: Value,
}

pub struct Builder {
    folder: PathBuf,
    architecture: String,
    layers: Vec<Value>,
    diff_ids: Vec<String>,
}

impl Builder {
    pub fn new(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder.join("blobs/sha256"))?;
        Ok(Self {
            folder: folder.to_owned(),
            architecture: architecture().into(),
            layers: Vec::new(),
            diff_ids: Vec::new(),
        })
    }

    #[must_use]
    pub fn architecture(self, name: &str) -> Self {
        Self {
            architecture: name.into(),
            ..self
        }
    }

    /// Adds a layer of executable files, owned by root and without dates.
    pub fn files(self, files: &[(&str, &[u8])], level: Compression) -> Result<Self> {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, content) in files {
            archive.append_data(&mut header(content.len() as u64, 0o755), path, *content)?;
        }
        self.layer(&archive.into_inner()?, level)
    }

    /// Adds a layer with a folder's content.
    pub fn tree(self, root: &Path) -> Result<Self> {
        let mut archive = tar::Builder::new(Vec::new());
        archive.follow_symlinks(false);
        archive.append_dir_all(".", root)?;
        self.layer(&archive.into_inner()?, Compression::none())
    }

    fn layer(mut self, archive: &[u8], level: Compression) -> Result<Self> {
        let mut gzip = GzEncoder::new(Vec::new(), level);
        gzip.write_all(archive)?;
        self.diff_ids.push(format!("sha256:{}", sha256(archive)));
        self.layers
            .push(self.blob("layer.v1.tar+gzip", &gzip.finish()?)?);
        Ok(self)
    }

    /// `name` is what a runtime calls the image after importing it.
    pub fn finish(self, name: &str, config: &Value) -> Result<Image> {
        let rootfs = json!({ "type": "layers", "diff_ids": self.diff_ids });
        let config = json!({ "architecture": self.architecture, "os": "linux", "config": config, "rootfs": rootfs });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self.blob("config.v1+json", config.to_string().as_bytes())?,
            "layers": self.layers,
        });
        let mut descriptor = self.blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        self.publish(name, descriptor.clone())?;
        descriptor["platform"] = json!({ "os": "linux", "architecture": self.architecture });

        let digest = |blob: &Value| blob["digest"].as_str().unwrap_or_default().to_owned();
        let layers = self
            .layers
            .iter()
            .map(|blob| (digest(blob), blob["size"].as_u64().unwrap_or(0)))
            .collect();
        Ok(Image {
            folder: self.folder,
            digest: digest(&descriptor),
            layers,
            descriptor,
        })
    }

    /// Makes `entry` the one thing that the layout names.
    fn publish(&self, name: &str, mut entry: Value) -> Result<()> {
        entry["annotations"] =
            json!({ "io.containerd.image.name": name, "org.opencontainers.image.ref.name": name });
        let index = json!({ "schemaVersion": 2, "manifests": [entry] });
        fs::write(self.folder.join("index.json"), index.to_string())?;
        Ok(fs::write(
            self.folder.join("oci-layout"),
            r#"{"imageLayoutVersion":"1.0.0"}"#,
        )?)
    }

    fn blob(&self, kind: &str, content: &[u8]) -> Result<Value> {
        let hash = sha256(content);
        fs::write(self.folder.join("blobs/sha256").join(&hash), content)?;
        let kind = format!("application/vnd.oci.image.{kind}");
        Ok(json!({ "mediaType": kind, "digest": format!("sha256:{hash}"), "size": content.len() }))
    }
}

impl Image {
    /// An image with a layer of random bytes for each of `sizes`.
    pub fn random(folder: &Path, seed: u64, sizes: &[usize]) -> Result<Self> {
        let mut builder = Builder::new(folder)?;
        for (index, &size) in (0..).zip(sizes) {
            let content = crate::noise(seed * 1000 + index, size);
            builder =
                builder.files(&[(&format!("data-{index}"), &content)], Compression::none())?;
        }
        builder.finish("random", &json!({}))
    }

    /// An index of two architectures. This machine's image, which it returns, is like [`Image::random`].
    pub fn random_index(folder: &Path, sizes: &[usize]) -> Result<Self> {
        let other = Builder::new(folder)?
            .architecture("s390x")
            .files(&[("other", b"")], Compression::none())?;
        let both = [
            other.finish("other", &json!({}))?,
            Self::random(folder, 1, sizes)?,
        ];
        Self::write_index("random", &both)?;
        let [_, own] = both;
        Ok(own)
    }

    /// Makes images that share a folder into one of several architectures. Returns its digest.
    pub fn write_index(name: &str, images: &[Self]) -> Result<String> {
        let builder = Builder::new(&images[0].folder)?;
        let manifests: Vec<_> = images.iter().map(|image| &image.descriptor).collect();
        let index = json!({ "schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": manifests });
        let entry = builder.blob("index.v1+json", index.to_string().as_bytes())?;
        builder.publish(name, entry.clone())?;
        Ok(entry["digest"].as_str().unwrap_or_default().into())
    }

    pub fn size(&self) -> u64 {
        self.layers.iter().map(|(_, size)| size).sum()
    }

    /// As skopeo's argument.
    pub fn source(&self) -> String {
        format!("oci:{}", self.folder.display())
    }

    /// Packs it into a reproducible archive, for `ctr images import` or `podman load`.
    pub fn archive(&self, to: &Path) -> Result<()> {
        let blobs = fs::read_dir(self.folder.join("blobs/sha256"))?;
        let mut names: Vec<PathBuf> = blobs
            .flatten()
            .map(|blob| Path::new("blobs/sha256").join(blob.file_name()))
            .collect();
        names.extend(["index.json", "oci-layout"].map(PathBuf::from));
        names.sort();
        let mut archive = tar::Builder::new(File::create(to)?);
        for name in names {
            let file = File::open(self.folder.join(&name))?;
            archive.append_data(&mut header(file.metadata()?.len(), 0o644), name, file)?;
        }
        Ok(archive.finish()?)
    }
}

/// A tar entry that belongs to root and has no date, so that an archive is reproducible.
pub fn header(size: u64, mode: u32) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

/// This machine's architecture, as OCI, Kubernetes and Debian call it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
