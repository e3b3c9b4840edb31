//! The Zarf components that an init package imports from the release folder.

use std::fmt::Write;

use anyhow::Result;

/// Where the binaries are put while Zarf deploys, below its working directory.
const FOLDER: &str = ".towline-init";

/// A `zarf.yaml` for these binaries, each with its architecture and its file's name.
pub fn components(binaries: &[(&str, String)]) -> Result<String> {
    let mut files = String::new();
    let mut flags = String::new();
    for (architecture, name) in binaries {
        // The one that runs is that of the machine that deploys, which need not be the nodes'.
        let machine = if *architecture == "arm64" {
            "aarch64"
        } else {
            "x86_64"
        };
        writeln!(
            files,
            "      - {{source: {name}, target: {FOLDER}/{machine}, executable: true}}"
        )?;
        write!(flags, " --binary {FOLDER}/{machine}")?;
    }
    let component = |name: &str, description: &str, arguments: &str| {
        format!(
            "  - name: {name}
    description: {description}
    required: true
    files:
{files}    actions:
      onDeploy:
        after:
          - cmd: {FOLDER}/$(uname -m) {arguments}{flags}
        onSuccess:
          - cmd: rm -r {FOLDER}
        onFailure:
          - cmd: rm -rf {FOLDER}
"
        )
    };
    Ok(format!(
        "# Import `towline` as the first component of an init package, and `towline-preload` as the last.
kind: ZarfPackageConfig
metadata:
  name: towline
  version: {}
variables:
  - name: TOWLINE_FLAGS
    description: Further flags for `towline install`, such as --grant-zarf-scc
    default: \"\"
components:
{}{}",
        env!("CARGO_PKG_VERSION"),
        component(
            "towline",
            "Makes 127.0.0.1:<nodePort> reach Zarf's injector and registry on every node",
            "install --preset zarf --airgap $ZARF_VAR_TOWLINE_FLAGS",
        ),
        component(
            "towline-preload",
            "Keeps the registry's own image on every node, so that it can move",
            "preload",
        ),
    ))
}
