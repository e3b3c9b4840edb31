//! A name server with one answer for every name, as slow as a test wants it.

use std::{
    net::{Ipv4Addr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use anyhow::Result;

use super::Net;

const HEADER: usize = 12;
const TYPE_A: [u8; 2] = [0, 1];

pub struct Dns {
    answer: AtomicU32,
    lookups: AtomicUsize,
}

impl Dns {
    pub const ADDRESS: &str = "10.99.0.4";

    pub fn start(far: &Net, answer: Ipv4Addr, delay: Duration) -> Result<Arc<Self>> {
        let socket = Arc::new(far.run(|| Ok(UdpSocket::bind((Self::ADDRESS, 53))?))?);
        let dns = Arc::new(Self {
            answer: answer.to_bits().into(),
            lookups: 0.into(),
        });
        let server = dns.clone();
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((len, client)) = socket.recv_from(&mut query) {
                let Some(reply) = server.reply(&query[..len]) else {
                    continue;
                };
                let socket = socket.clone();
                thread::spawn(move || {
                    thread::sleep(delay);
                    socket.send_to(&reply, client)
                });
            }
        });
        Ok(dns)
    }

    pub fn set(&self, answer: Ipv4Addr) {
        self.answer.store(answer.to_bits(), Relaxed);
    }

    /// How often an IPv4 address has been asked for.
    pub fn lookups(&self) -> usize {
        self.lookups.load(Relaxed)
    }

    /// The question, and for type A one record (RFC 1035, section 4.1).
    fn reply(&self, query: &[u8]) -> Option<Vec<u8>> {
        let name_end = HEADER + query.get(HEADER..)?.iter().position(|&byte| byte == 0)?;
        let mut reply = query.get(..name_end + 5)?.to_vec();
        let has_record = reply[name_end + 1..name_end + 3] == TYPE_A;
        reply[2..HEADER].copy_from_slice(&[0x81, 0x80, 0, 1, 0, has_record.into(), 0, 0, 0, 0]);
        if has_record {
            self.lookups.fetch_add(1, Relaxed);
            reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4]);
            reply.extend(self.answer.load(Relaxed).to_be_bytes());
        }
        Some(reply)
    }
}
