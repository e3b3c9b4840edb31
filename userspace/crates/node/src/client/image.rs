//! The route that an image is pulled through.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use towline_base::{image_name::ImageName, problem::Problem, route::Origin, status::Status};
use towline_proxy::serve;

/// An image, with the route of this node that it is pulled through.
pub(crate) struct RoutedImage {
    pub name: ImageName,
    pub address: SocketAddr,
    /// What precedes `/v2/`, as the daemon has learned it from pulls.
    pub path_prefix: String,
}

impl RoutedImage {
    /// Finds the image's route among the `configured` ports and those of the `daemon`.
    pub(crate) fn new(
        name: &ImageName,
        configured: impl Iterator<Item = u16>,
        daemon: Option<&Status>,
    ) -> Result<Self, Problem> {
        let served = || daemon.iter().flat_map(|status| &status.routes);
        let ports: BTreeSet<_> = configured.chain(served().map(|route| route.port)).collect();
        let port = match (&name.registry, ports.first()) {
            (Some(origin), _) if ports.is_empty() || ports.contains(&origin.port) => origin.port,
            (None, Some(&only)) if ports.len() == 1 => only,
            (Some(origin), _) => {
                let cause = format!("towline has no route on port {}", origin.port);
                return Err(Problem::new(
                    cause,
                    "`towline status --cluster` lists the routes, or on a node `towline status`",
                ));
            }
            (None, _) => {
                return Err(Problem::new(
                    format!(
                        "the image names no port, and there are {} routes",
                        ports.len()
                    ),
                    format!("write 127.0.0.1:PORT/{name}"),
                ));
            }
        };
        let ip = name.registry.as_ref().and_then(Origin::ip);
        let route = served().find(|route| route.port == port);
        Ok(Self {
            name: name.clone(),
            address: (ip.unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST)), port).into(),
            path_prefix: route
                .map(|route| route.path_prefix.clone())
                .unwrap_or_default(),
        })
    }

    /// Fails unless towline itself receives the connections to the image's port.
    pub(crate) async fn require_towline(&self) -> Result<(), Problem> {
        if serve::reaches_towline(self.address).await {
            return Ok(());
        }
        Err(Problem::caused_by(format!(
            "connections to {} do not reach towline, so no login is sent there",
            self.address
        )))
    }

    /// The URL of the repository, to which `/manifests/…` or `/blobs/…` is added.
    pub(crate) fn url(&self) -> String {
        format!(
            "http://{}{}/v2/{}",
            self.address, self.path_prefix, self.name.repository
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_without_a_port_means_the_only_route() {
        let port = |name: &str, ports: &[u16]| {
            let image = RoutedImage::new(&name.parse().unwrap(), ports.iter().copied(), None);
            image.map(|image| image.address.port()).ok()
        };
        assert_eq!(port("a:1", &[7]), Some(7));
        assert_eq!(port("a:1", &[7, 8]), None);
        assert_eq!(port("127.0.0.1:8/a:1", &[7, 8]), Some(8));
        assert_eq!(port("127.0.0.1:9/a:1", &[7, 8]), None);
    }
}
