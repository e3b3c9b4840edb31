//! HTTP/1.1 by hand, so that tests see and send exact bytes.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::Pair;

/// A request or a response.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// Such as `GET /v2/ HTTP/1.1` or `HTTP/1.1 200 OK`.
    pub line: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Message {
    pub fn status(&self) -> u16 {
        self.target().parse().unwrap_or(0)
    }

    pub fn target(&self) -> &str {
        self.line.split(' ').nth(1).unwrap_or("")
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers
            .iter()
            .filter(|(n, _)| n == name)
            .map(|(_, value)| value.as_str())
            .collect()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.all(name).first().copied()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Fails unless the status is this.
    pub fn expect(self, status: u16) -> Result<Self> {
        ensure!(
            self.status() == status,
            "expected {status}, got {} {:.300}",
            self.line,
            self.text()
        );
        Ok(self)
    }

    /// The bounds of a request's `Range`, in an object of `total` bytes.
    pub fn range(&self, total: usize) -> Option<std::ops::Range<usize>> {
        let (first, last) = self
            .header("range")?
            .strip_prefix("bytes=")?
            .split_once('-')?;
        Some(
            first.parse().ok()?
                ..last
                    .parse()
                    .map_or(total, |last: usize| total.min(last + 1)),
        )
    }
}

pub trait Stream: Read + Write + Send {
    fn tcp(&self) -> &TcpStream;
}

impl Stream for TcpStream {
    fn tcp(&self) -> &TcpStream {
        self
    }
}

impl Stream for StreamOwned<ServerConnection, TcpStream> {
    fn tcp(&self) -> &TcpStream {
        &self.sock
    }
}

pub struct Conn(pub BufReader<Box<dyn Stream>>);

impl Conn {
    pub fn open(address: &str) -> Result<Self> {
        Self::new(TcpStream::connect_timeout(
            &address.parse()?,
            Duration::from_secs(5),
        )?)
    }

    fn new(stream: impl Stream + 'static) -> Result<Self> {
        stream
            .tcp()
            .set_read_timeout(Some(Duration::from_secs(40)))?;
        stream.tcp().set_nodelay(true)?;
        Ok(Self(BufReader::new(Box::new(stream))))
    }

    pub fn tcp(&self) -> &TcpStream {
        self.0.get_ref().tcp()
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.0.get_mut().write_all(bytes.as_ref())?;
        Ok(self.0.get_mut().flush()?)
    }

    /// Sends a head. `request` is like `GET /v2/`, with headers on further lines.
    pub fn send(&mut self, request: &str) -> Result<()> {
        let (line, headers) = request.split_once('\n').unwrap_or((request, ""));
        let host = format!("host: {}", self.tcp().peer_addr()?);
        let host = (!headers
            .to_lowercase()
            .lines()
            .any(|h| h.starts_with("host:")))
        .then_some(host.as_str());
        let lines: Vec<_> = host.into_iter().chain(headers.lines()).collect();
        self.write(format!("{line} HTTP/1.1\r\n{}\r\n\r\n", lines.join("\r\n")))
    }

    pub fn head(&mut self) -> Result<Message> {
        let mut message = Message {
            line: self.line()?,
            ..Message::default()
        };
        while let Some((name, value)) = self.line()?.split_once(':') {
            message
                .headers
                .push((name.to_lowercase(), value.trim().to_owned()));
        }
        Ok(message)
    }

    /// Reads the body of `message`. If that fails, the message has the part that came.
    pub fn body(&mut self, message: &mut Message) -> Result<()> {
        if message.header("transfer-encoding").is_some() {
            while let size @ 1.. = u64::from_str_radix(&self.line()?, 16)? {
                self.exactly(size, &mut message.body)?;
                self.line()?;
            }
            self.line().map(drop)
        } else if let Some(length) = message.header("content-length") {
            self.exactly(length.parse()?, &mut message.body)
        } else {
            Ok(())
        }
    }

    pub fn receive(&mut self) -> Result<Message> {
        let mut message = self.head()?;
        self.body(&mut message)?;
        Ok(message)
    }

    pub fn ask(&mut self, request: &str) -> Result<Message> {
        self.send(request)?;
        if request.starts_with("HEAD") {
            self.head()
        } else {
            self.receive()
        }
    }

    /// Sends a response. `head` is like `200 OK`, with headers on further lines.
    pub fn reply(&mut self, head: &str, body: impl AsRef<[u8]>) -> Result<()> {
        self.begin(&format!("{head}\ncontent-length: {}", body.as_ref().len()))?;
        self.write(body)
    }

    /// Like [`Conn::reply`], for the head alone.
    pub fn begin(&mut self, head: &str) -> Result<()> {
        self.write(format!("HTTP/1.1 {}\r\n\r\n", head.replace('\n', "\r\n")))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(line
            .strip_suffix("\r\n")
            .ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?
            .to_owned())
    }

    fn exactly(&mut self, size: u64, into: &mut Vec<u8>) -> Result<()> {
        let read = self.0.by_ref().take(size).read_to_end(into)?;
        ensure!(
            read as u64 == size,
            io::Error::from(io::ErrorKind::UnexpectedEof)
        );
        Ok(())
    }
}

/// One request on a fresh connection.
pub fn ask(address: &str, request: &str) -> Result<Message> {
    Conn::open(address)
        .and_then(|mut conn| conn.ask(request))
        .with_context(|| format!("{address}: {request:.80}"))
}

/// A script: it gets each request's number and head. An error from it closes the connection.
pub trait Answer: Fn(usize, &Message, &mut Conn) -> Result<()> + Send + Sync + 'static {}

impl<F: Fn(usize, &Message, &mut Conn) -> Result<()> + Send + Sync + 'static> Answer for F {}

/// A server that follows a script, for the faults that a real registry will not produce.
pub struct Script {
    pub address: String,
    scheme: &'static str,
    seen: Arc<Mutex<Vec<Message>>>,
}

impl Script {
    pub fn serve(listener: TcpListener, answer: impl Answer) -> Result<Self> {
        Self::serve_with(listener, None, answer)
    }

    /// The same, over TLS if there is a certificate.
    pub fn serve_with(
        listener: TcpListener,
        pair: Option<&Pair>,
        answer: impl Answer,
    ) -> Result<Self> {
        let tls: Option<Arc<ServerConfig>> = pair.map(Pair::server_config).transpose()?;
        let script = Self {
            address: listener.local_addr()?.to_string(),
            scheme: if tls.is_some() { "https" } else { "http" },
            seen: Arc::default(),
        };
        let (seen, answer) = (script.seen.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for tcp in listener.incoming().flatten() {
                let (seen, answer, tls) = (seen.clone(), answer.clone(), tls.clone());
                std::thread::spawn(move || -> Result<()> {
                    let mut conn = match tls {
                        Some(tls) => Conn::new(StreamOwned::new(ServerConnection::new(tls)?, tcp))?,
                        None => Conn::new(tcp)?,
                    };
                    loop {
                        let request = conn.head()?;
                        let mut seen = seen.lock();
                        let number = seen.len();
                        seen.push(request.clone());
                        drop(seen);
                        answer(number, &request, &mut conn)?;
                    }
                });
            }
        });
        Ok(script)
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    /// The heads of all requests so far.
    pub fn seen(&self) -> Vec<Message> {
        self.seen.lock().clone()
    }
}
