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

use crate::{contender::Contender, origin};

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Client {
    stream: Box<dyn Stream>,
    /// How much of the body has come. `None` until its head has.
    received: Option<usize>,
}

fn tls_config(ca: &Path) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca)?)?;
    let builder = ClientConfig::builder_with_provider(origin::provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?;
    Ok(Arc::new(
        builder.with_root_certificates(roots).with_no_client_auth(),
    ))
}

impl Client {
    pub fn through(contender: &Contender) -> Result<Self> {
        Self::over(TcpStream::connect(&contender.address)?, contender)
    }

    /// A client on a connection to `contender` that is already made.
    pub fn over(tcp: TcpStream, contender: &Contender) -> Result<Self> {
        let Some(ca) = &contender.ca else {
            return Self::plain(tcp);
        };
        tcp.set_nodelay(true)?;
        let tls = ClientConnection::new(tls_config(ca)?, tcp.peer_addr()?.ip().into())?;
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
        origin::check_pattern(received, data)?;
        Ok(*received)
    }

    pub fn finish(&mut self, size: usize) -> Result<()> {
        let mut buffer = vec![0; (size + 1024).min(256 << 10)];
        while self.read(&mut buffer)? < size {}
        Ok(())
    }

    /// Uploads a body of this size, and waits for the answer.
    pub fn push(&mut self, size: usize) -> Result<()> {
        self.received = None;
        self.stream
            .write_all(upload_head("taken", size).as_bytes())?;
        origin::pattern(size).try_for_each(|piece| self.stream.write_all(piece))?;
        self.finish(0)
    }

    pub fn manifest(&mut self) -> Result<()> {
        self.request("live/manifests", 2000)?;
        self.finish(2000)
    }
}

/// `how` is what the origin is to do with it.
pub fn upload_head(how: &str, size: usize) -> String {
    format!(
        "PUT /v2/{how}/blobs/uploads/{size} HTTP/1.1\r\nhost: registry.test\r\ncontent-length: {size}\r\n\r\n"
    )
}
