//! A client that checks every byte that it gets.

use std::{
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::{Bench, contender::Contender, origin, origin::PATTERN};

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Client {
    stream: Box<dyn Stream>,
    /// How much of the body has come. `None` until its head has.
    received: Option<usize>,
}

pub fn tls_config(ca: &Path) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca)?)?;
    let builder = ClientConfig::builder_with_provider(origin::provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?;
    Ok(Arc::new(
        builder.with_root_certificates(roots).with_no_client_auth(),
    ))
}

impl Client {
    pub fn through(bench: &Bench, contender: &Contender) -> Result<Self> {
        let tcp = TcpStream::connect(&contender.address)?;
        if contender.proxy.is_some() {
            return Self::plain(tcp);
        }
        tcp.set_nodelay(true)?;
        let tls = ClientConnection::new(tls_config(&bench.ca.cert)?, "registry.test".try_into()?)?;
        Ok(Self {
            stream: Box::new(StreamOwned::new(tls, tcp)),
            received: None,
        })
    }

    pub fn plain(tcp: TcpStream) -> Result<Self> {
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(Duration::from_secs(60)))?;
        Ok(Self {
            stream: Box::new(tcp),
            received: None,
        })
    }

    /// `kind` is like `live/blobs`.
    pub fn request(&mut self, kind: &str, size: usize) -> Result<()> {
        self.received = None;
        Ok(self.stream.write_all(
            format!("GET /v2/{kind}/{size} HTTP/1.1\r\nhost: registry.test\r\n\r\n").as_bytes(),
        )?)
    }

    /// Reads once, and returns how much of the body has come by now.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let len = self.stream.read(buffer)?;
        ensure!(len > 0, "the body ended early");
        let mut data = &buffer[..len];
        if self.received.is_none() {
            ensure!(
                data.starts_with(b"HTTP/1.1 200"),
                "{:.200}",
                String::from_utf8_lossy(data)
            );
            data = &data[data
                .windows(4)
                .position(|end| end == b"\r\n\r\n")
                .context("the head came in pieces")?
                + 4..];
        }
        let received = self.received.get_or_insert(0);
        while !data.is_empty() {
            let expected = &PATTERN[*received % PATTERN.len()..];
            let len = expected.len().min(data.len());
            ensure!(
                data[..len] == expected[..len],
                "wrong bytes after {received}"
            );
            (*received, data) = (*received + len, &data[len..]);
        }
        Ok(*received)
    }

    pub fn finish(&mut self, size: usize) -> Result<()> {
        let mut buffer = vec![0; (size + 1024).min(256 << 10)];
        while self.read(&mut buffer)? < size {}
        Ok(())
    }

    pub fn manifest(&mut self) -> Result<()> {
        self.request("live/manifests", 2000)?;
        self.finish(2000)
    }
}
