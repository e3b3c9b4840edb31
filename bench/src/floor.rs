//! The least that any TLS-terminating proxy must do: read, decrypt, write. It parses no HTTP.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::fd::AsRawFd,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use rustls::{
    ClientConfig,
    client::UnbufferedClientConnection,
    unbuffered::{ConnectionState, UnbufferedStatus},
};

use crate::{client, origin};

const READ: usize = 512 << 10;
const BATCH: u32 = 448 << 10;

pub fn serve(listen: &str, ca: &Path) -> Result<()> {
    let config = client::tls_config(ca)?;
    for client in TcpListener::bind(listen)?.incoming().flatten() {
        let config = config.clone();
        std::thread::spawn(move || relay(client, config));
    }
    Ok(())
}

/// Relays one request, whose path ends in the size of the answer.
fn relay(mut client: TcpStream, config: Arc<ClientConfig>) -> Result<()> {
    client.set_nodelay(true)?;
    let mut request = vec![0; 1024];
    let len = client.read(&mut request)?;
    request.truncate(len);
    let path = std::str::from_utf8(&request)?
        .split(' ')
        .nth(1)
        .context("no request")?;
    let mut left: usize = path.rsplit('/').next().unwrap_or("").parse()?;

    let mut tcp = TcpStream::connect(origin::ADDRESS)?;
    tcp.set_nodelay(true)?;
    // A silence after the body ends the thread.
    tcp.set_read_timeout(Some(std::time::Duration::from_secs(10)))?;
    let mut tls = UnbufferedClientConnection::new(config, "registry.test".try_into()?)?;
    let (mut input, mut output, mut plain) =
        (vec![0; READ], vec![0; 4096], Vec::with_capacity(READ));
    let (mut start, mut end, mut batching) = (0, 0, false);
    loop {
        let UnbufferedStatus { discard, state } = tls.process_tls_records(&mut input[start..end]);
        start += discard;
        match state? {
            ConnectionState::ReadTraffic(mut traffic) => {
                while let Some(record) = traffic.next_record().transpose()? {
                    start += record.discard;
                    plain.extend_from_slice(record.payload);
                }
            }
            ConnectionState::EncodeTlsData(mut message) => {
                let len = message.encode(&mut output)?;
                tcp.write_all(&output[..len])?;
            }
            ConnectionState::TransmitTlsData(transmit) => transmit.done(),
            ConnectionState::WriteTraffic(mut traffic) if !request.is_empty() => {
                let len = traffic.encrypt(&std::mem::take(&mut request), &mut output)?;
                tcp.write_all(&output[..len])?;
            }
            ConnectionState::WriteTraffic(_) | ConnectionState::BlockedHandshake => {
                client.write_all(&plain)?;
                left = left.saturating_sub(plain.len());
                if !plain.is_empty() && batching != (left > READ) {
                    batching = !batching;
                    set_low_water(&tcp, if batching { BATCH } else { 1 })?;
                }
                plain.clear();
                input.copy_within(start..end, 0);
                (start, end) = (0, end - start);
                let len = tcp.read(&mut input[end..])?;
                ensure!(len > 0, "the origin has gone");
                end += len;
            }
            _ => bail!("the origin has closed"),
        }
    }
}

#[expect(unsafe_code, reason = "SO_RCVLOWAT has no safe wrapper")]
fn set_low_water(tcp: &TcpStream, bytes: u32) -> Result<()> {
    use nix::libc::{SO_RCVLOWAT, SOL_SOCKET, setsockopt};
    // SAFETY: the pointer is to the four bytes that the last argument announces.
    let result = unsafe {
        setsockopt(
            tcp.as_raw_fd(),
            SOL_SOCKET,
            SO_RCVLOWAT,
            (&raw const bytes).cast(),
            4,
        )
    };
    xtask::check!(result == 0)
}
