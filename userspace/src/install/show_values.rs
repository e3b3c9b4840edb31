//! `towline values`: prints what `install` has stored.

use anyhow::{Result, bail};

use super::{settings::secrets, state::StoredState};
use crate::{
    cluster::api::{Cluster, ConnectOptions, Installer},
    problem::Problem,
    text,
};

/// The stored settings as a file for `--values`, with each secret hidden. The settings that are flags
/// and not values come first, in a comment.
pub async fn stored_values(connection: &ConnectOptions) -> Result<String> {
    let cluster = Cluster::connect_to_installation(connection, Installer::Towline).await?;
    let Some(settings) = StoredState::read(&cluster)
        .await?
        .and_then(|state| state.settings)
    else {
        bail!(Problem::new(
            format!(
                "`towline install` has stored no values in the namespace {}",
                cluster.namespace
            ),
            "the next install that succeeds stores them. For a release of Helm's, use `helm get values`",
        ));
    };
    let yaml = serde_saphyr::to_string(&secrets::hide(settings.values.overrides()))?;
    Ok(match text::one_line(&settings.flags().join(" ")) {
        flags if flags.is_empty() => yaml,
        flags => format!("# Also stored: {flags}\n{yaml}"),
    })
}
