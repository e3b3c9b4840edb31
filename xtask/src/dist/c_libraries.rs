//! The C libraries that are linked into a binary, which Cargo knows nothing of.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xtask::{cmd, cmd::Run, sha256, static_build::Variant};

use super::binary::{Binary, c_compiler};

/// A C library, as an SBOM has it.
pub struct Library {
    pub component: Value,
    /// The crate that links it.
    pub user: &'static str,
}

/// The crate that holds AWS-LC's source.
pub fn aws_lc_crate(variant: Variant) -> &'static str {
    match variant {
        Variant::Standard => "aws-lc-sys",
        Variant::Fips => "aws-lc-fips-sys",
    }
}

/// Asks the C compiler for the libraries' versions. `aws_lc` is the folder of [`aws_lc_crate`].
pub fn of(binary: &Binary, aws_lc: &Path) -> Result<[Library; 3]> {
    let compiler = c_compiler(&binary.target)?;
    let include = aws_lc.join("aws-lc/include");
    let macros = cmd!(compiler, "-I", include)
        .words("-E -dM -include features.h -include openssl/base.h -")
        .run()?;
    let value = |name: &str| {
        let start = format!("#define {name} ");
        let found = macros.lines().find_map(|line| line.strip_prefix(&start));
        found
            .map(|value| value.trim_matches('"'))
            .with_context(|| format!("{compiler} does not define {name}"))
    };
    let archived = |name, product, version: String, licence: &str, file: &str| {
        let path = cmd!(compiler, format!("-print-file-name={file}")).run()?;
        let mut component = component(name, product, &version);
        component["licenses"] = json!([{ "expression": licence }]);
        let hash = sha256(&fs::read(path.trim())?);
        component["hashes"] = json!([{ "alg": "SHA-256", "content": hash }]);
        if let Some(purl) = debian_package(Path::new(path.trim())) {
            component["purl"] = purl.into();
        }
        let user = "towline";
        anyhow::Ok(Library { component, user })
    };
    let glibc = [value("__GLIBC__")?, value("__GLIBC_MINOR__")?].join(".");
    let gcc = cmd!(compiler, "-dumpfullversion").run()?.trim().into();
    let name = format!("aws-lc{}", binary.variant.suffix());
    let version = value("AWSLC_VERSION_NUMBER_STRING")?;
    Ok([
        archived("glibc", "gnu:glibc", glibc, "LGPL-2.1-or-later", "libc.a")?,
        archived(
            "libgcc",
            "gnu:gcc",
            gcc,
            "GPL-3.0-or-later WITH GCC-exception-3.1",
            "libgcc_eh.a",
        )?,
        // Its crate has its licences, and a hash that covers its source.
        Library {
            component: component(&name, "amazon:aws_libcrypto", version),
            user: aws_lc_crate(binary.variant),
        },
    ])
}

/// `product` is the vendor and the product by which databases of vulnerabilities know it.
fn component(name: &str, product: &str, version: &str) -> Value {
    json!({
        "type": "library",
        "bom-ref": format!("{name}@{version}"),
        "name": name,
        "version": version,
        "cpe": format!("cpe:2.3:a:{product}:{version}:*:*:*:*:*:*:*"),
    })
}

/// The URL of the Debian package that installed `file`, if one did. Its version tells which fixes the library has.
fn debian_package(file: &Path) -> Option<String> {
    let owner = cmd!("dpkg-query", "--search", file.canonicalize().ok()?)
        .run()
        .ok()?;
    let format = "--showformat=pkg:deb/debian/${Package}@${Version}?upstream=${source:Package}";
    let (package, _) = owner.split_once(": ")?;
    let purl = cmd!("dpkg-query", "--show", format, package).run().ok()?;
    Some(purl.replace('+', "%2B"))
}
