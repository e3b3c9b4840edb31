//! A TLS origin that is faster than any proxy in front of it.
//!
//! Encrypting costs as much as decrypting, so a plain origin would set the pace. For timed streams
//! this one encrypts the whole response beforehand and sends it with `sendfile`.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Barrier, LazyLock},
};

use anyhow::{Context, Result};
use nix::sys::{memfd, sendfile::sendfile};
use parking_lot::Mutex;
use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::{
    Bench,
    contender::{Core, pin},
};

pub const ADDRESS: &str = "10.99.0.3:443";

/// Every body repeats this. Its length is no multiple of a TLS record, so a lost one shows.
pub static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| xtask::noise(1, 262_139));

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

/// AES-128-GCM alone, as Go's servers prefer it, so that all contenders do the same work.
pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "the key exchange is not measured")]
    let all = ring::default_provider();
    Arc::new(CryptoProvider {
        cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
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
    let listener = bench.rig.far.run(|| Ok(TcpListener::bind(ADDRESS)?))?;
    socket2::SockRef::from(&listener).listen(4096)?;
    std::thread::spawn(move || -> Result<()> {
        pin(Core::Load)?;
        for tcp in listener.incoming().flatten() {
            let tls = ServerConnection::new(config.clone())?;
            std::thread::spawn(move || serve(tls, tcp));
        }
        Ok(())
    });
    Ok(())
}

/// Answers `/v2/prepared/blobs/SIZE`, and `/v2/live/.../SIZE`.
fn serve(mut tls: ServerConnection, tcp: TcpStream) -> Result<()> {
    tcp.set_nodelay(true)?;
    tls.set_buffer_limit(None);
    let mut stream = BufReader::new(StreamOwned::new(tls, tcp));
    loop {
        let mut head = String::new();
        while stream.read_line(&mut head)? > 2 {}
        let path = head.split(' ').nth(1).context("the client has gone")?;
        let size: usize = path.rsplit('/').next().unwrap_or("").parse()?;
        let StreamOwned { conn, sock } = stream.get_mut();
        if !path.starts_with("/v2/prepared/") {
            // A thousand stalled streams should not fill the kernel's socket memory from this side.
            socket2::SockRef::from(&*sock).set_tcp_notsent_lowat(64 << 10)?;
            encrypt(conn, size, sock)?;
            continue;
        }
        let spare = FILES.lock().pop();
        let mut file = spare.map_or_else(
            || memfd::memfd_create("response", memfd::MFdFlags::MFD_CLOEXEC).map(File::from),
            Ok,
        )?;
        file.rewind()?;
        encrypt(conn, size, &mut file)?;
        let (end, mut sent) = (i64::try_from(file.stream_position()?)?, 0);
        let start = START.lock().clone();
        start.context("no round has begun")?.wait();
        while let Ok(left @ 1..) = usize::try_from(end - sent) {
            sendfile(&*sock, &file, Some(&mut sent), left)?;
        }
        FILES.lock().push(file);
    }
}

fn encrypt(tls: &mut ServerConnection, size: usize, to: &mut impl Write) -> Result<()> {
    let head = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: application/octet-stream\r\ncontent-length: {size}\r\n\r\n"
    );
    tls.writer().write_all(head.as_bytes())?;
    for start in (0..size).step_by(PATTERN.len()) {
        tls.writer()
            .write_all(&PATTERN[..PATTERN.len().min(size - start)])?;
        while tls.wants_write() {
            tls.write_tls(to)?;
        }
    }
    Ok(())
}
