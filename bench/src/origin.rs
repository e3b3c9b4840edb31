//! An origin, with TLS and without, that is faster than any proxy in front of it.
//!
//! Encrypting costs as much as decrypting, so an ordinary origin would set the pace. For timed streams
//! this one prepares the whole response beforehand and sends it with `sendfile`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Barrier, LazyLock},
};

use anyhow::{Context, Result, ensure};
use nix::sys::{memfd, sendfile::sendfile};
use parking_lot::Mutex;
use rustls::{
    ServerConfig, ServerConnection,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::{
    context::Bench,
    cores::{Core, pin},
};

pub const TLS: &str = "10.99.0.3:443";
pub const PLAIN: &str = "10.99.0.3:80";

/// Every body repeats this. Its length is no multiple of a TLS record, so a lost one shows. It starts as a
/// manifest does, since towline looks at that.
static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| [&br#"{"schemaVersion":2,"#[..], &xtask::noise(1, 262_120)].concat());

/// The connections of uploads that are left unread.
static UNREAD: Mutex<Vec<TcpStream>> = Mutex::new(Vec::new());

/// Holds prepared responses back until all of a round's are ready.
static START: Mutex<Option<Arc<Barrier>>> = Mutex::new(None);

/// Memory files, kept so that their pages need not be faulted in again.
static FILES: Mutex<Vec<File>> = Mutex::new(Vec::new());

/// The next `streams` prepared responses start when the caller, too, waits at the barrier.
pub fn expect(streams: usize) -> Arc<Barrier> {
    START
        .lock()
        .insert(Arc::new(Barrier::new(streams + 1)))
        .clone()
}

/// Resets the unread uploads. What their senders have queued would otherwise stay in the kernel, and
/// put later rows under TCP memory pressure.
pub fn reset_unread() {
    UNREAD.lock().clear();
}

/// AES-128-GCM alone, as Go's servers prefer it, so that all contenders do the same work.
pub fn provider() -> Arc<CryptoProvider> {
    let all = aws_lc_rs::default_provider();
    Arc::new(CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..all
    })
}

pub fn start(bench: &Bench) -> Result<()> {
    let (cert, key) = (
        CertificateDer::from_pem_file(&bench.server.cert)?,
        PrivateKeyDer::from_pem_file(&bench.server.key)?,
    );
    let builder = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?;
    let config = Arc::new(
        builder
            .with_no_client_auth()
            .with_single_cert(vec![cert], key)?,
    );
    for (address, config) in [(TLS, Some(config)), (PLAIN, None)] {
        let listener = bench.rig.far.run(|| Ok(TcpListener::bind(address)?))?;
        socket2::SockRef::from(&listener).listen(4096)?;
        std::thread::spawn(move || -> Result<()> {
            pin(Core::Load)?;
            for tcp in listener.incoming().flatten() {
                let tls = config.clone().map(ServerConnection::new).transpose()?;
                std::thread::spawn(move || {
                    serve(&mut BufReader::with_capacity(4096, Link { tcp, tls }))
                });
            }
            Ok(())
        });
    }
    Ok(())
}

struct Link {
    tcp: TcpStream,
    tls: Option<ServerConnection>,
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(tls, &mut self.tcp).read(buffer),
            None => self.tcp.read(buffer),
        }
    }
}

/// A path is `/v2/<how>/…/<size>`. Blobs are `prepared` or `live`, and uploads `taken` or `unread`.
fn serve(stream: &mut BufReader<Link>) -> Result<()> {
    stream.get_ref().tcp.set_nodelay(true)?;
    loop {
        let mut head = String::new();
        while stream.read_line(&mut head)? > 2 {}
        let path = head.split(' ').nth(1).context("the client has gone")?;
        let size: usize = path.rsplit('/').next().unwrap_or("").parse()?;
        let how = path.split('/').nth(2);
        if how == Some("taken") {
            let (mut body, mut buffer) = (stream.take(size as u64), vec![0; 256 << 10]);
            let mut received = 0;
            while let len @ 1.. = body.read(&mut buffer)? {
                check_pattern(&mut received, &buffer[..len])?;
            }
            ensure!(received == size);
        }
        let Link { tcp, tls } = stream.get_mut();
        match how {
            Some("taken") => respond(tls.as_mut(), 0, tcp)?,
            Some("prepared") => send_prepared(tls.as_mut(), size, tcp)?,
            Some("unread") => {
                UNREAD.lock().push(tcp.try_clone()?);
                return Ok(());
            }
            _ => {
                // A thousand stalled streams should not fill the kernel's socket memory from this side.
                socket2::SockRef::from(&*tcp).set_tcp_notsent_lowat(64 << 10)?;
                respond(tls.as_mut(), size, tcp)?;
            }
        }
    }
}

fn send_prepared(tls: Option<&mut ServerConnection>, size: usize, tcp: &TcpStream) -> Result<()> {
    let spare = FILES.lock().pop();
    let create = || memfd::memfd_create("response", memfd::MFdFlags::MFD_CLOEXEC).map(File::from);
    let mut file = spare.map_or_else(create, Ok)?;
    file.rewind()?;
    respond(tls, size, &mut file)?;
    let (end, mut sent) = (i64::try_from(file.stream_position()?)?, 0);
    let start = START.lock().clone();
    start.context("no round has begun")?.wait();
    while let Ok(left @ 1..) = usize::try_from(end - sent) {
        sendfile(tcp, &file, Some(&mut sent), left)?;
    }
    FILES.lock().push(file);
    Ok(())
}

fn respond(tls: Option<&mut ServerConnection>, size: usize, to: &mut impl Write) -> Result<()> {
    let head = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: application/octet-stream\r\ncontent-length: {size}\r\n\r\n"
    );
    let first = [head.as_bytes(), pattern(size).next().unwrap_or_default()].concat();
    let mut pieces = std::iter::once(&first[..]).chain(pattern(size).skip(1));
    let Some(tls) = tls else {
        return Ok(pieces.try_for_each(|piece| to.write_all(piece))?);
    };
    tls.set_buffer_limit(None);
    for piece in pieces {
        tls.writer().write_all(piece)?;
        while tls.wants_write() {
            tls.write_tls(to)?;
        }
    }
    Ok(())
}

/// A body of this size, in pieces.
pub fn pattern<'a>(size: usize) -> impl Iterator<Item = &'a [u8]> {
    (0..size)
        .step_by(PATTERN.len())
        .map(move |start| &PATTERN[..PATTERN.len().min(size - start)])
}

/// Checks the next bytes of a body, of which `received` came before.
pub fn check_pattern(received: &mut usize, mut data: &[u8]) -> Result<()> {
    while !data.is_empty() {
        let expected = &PATTERN[*received % PATTERN.len()..];
        let len = expected.len().min(data.len());
        ensure!(
            data[..len] == expected[..len],
            "wrong bytes after {received}"
        );
        (*received, data) = (*received + len, &data[len..]);
    }
    Ok(())
}
