//! Response heads and `Location`s that no well-behaved server would send.

use super::table::{MANIFEST, MEDIA_TYPE, Site, Table};
use crate::support::*;

const PATH: &str = "/v2/app/manifests/1";

struct Lab {
    rig: Rig,
    ca: Pair,
    pair: Pair,
}

fn send_manifest(conn: &mut Conn) -> Result<()> {
    conn.reply(&format!("200 OK\ncontent-type: {MEDIA_TYPE}"), MANIFEST)
}

impl Lab {
    fn new() -> Result<Self> {
        let ca = Pair::authority("Corp CA")?;
        Ok(Self {
            rig: Rig::new()?,
            pair: ca.issue(&format!("{FAR_NAMES},DNS:xn--bcher-kva.test"))?,
            ca,
        })
    }

    /// A registry that answers all but the ping by a script.
    fn site(
        &self,
        address: &str,
        answer: impl Fn(&Message, &mut Conn) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Site> {
        let script =
            self.rig.script_with(
                address,
                Some(&self.pair),
                move |_, request, conn| match request.target() {
                    "/v2/" => conn.reply("200 OK", ""),
                    _ => answer(request, conn),
                },
            )?;
        Site::new(&script.url(), &self.ca)
    }

    /// `LENGTH` and `BODY` in the response stand for the manifest's.
    fn answering(&self, response: &str) -> Result<Site> {
        let response = response
            .replace("LENGTH", &MANIFEST.len().to_string())
            .replace("SIZE", &format!("{:x}", MANIFEST.len()))
            .replace("BODY", MANIFEST);
        self.site("10.99.0.2:0", move |_, conn| conn.write(&response))
    }

    /// It redirects to `location`, in which `HOST` is itself, and serves only `expected`.
    fn redirecting(&self, location: &str, expected: &'static str) -> Result<Site> {
        let location = location.to_owned();
        self.site("10.99.0.2:0", move |request, conn| match request.target() {
            PATH => {
                let location = location.replace("HOST", request.header("host").unwrap_or(""));
                conn.reply(&format!("307 There\nlocation: {location}"), "")
            }
            target if target == expected => send_manifest(conn),
            other => conn.reply(&format!("404 Not {other}"), ""),
        })
    }
}

#[test]
fn response_heads() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    let with =
        |lines: &str| format!("HTTP/1.1 200 OK\r\n{lines}content-length: LENGTH\r\n\r\nBODY");
    for (name, response) in [
        ("a folded header", with("x-folded: a,\r\n b,\r\n\tc\r\n")),
        ("a space before the colon", with("content-length : 1\r\n")),
        ("a space in a name", with("x y: z\r\n")),
        ("a value that is not ASCII", with("x-name: Zoë\r\n")),
        ("a thousand headers", with(&"set-cookie: a=b\r\n".repeat(1000))),
        ("the length twice", with("content-length: LENGTH\r\n")),
        ("bare line feeds", with("").replace('\r', "")),
        ("no reason", with("").replace(" OK", "")),
        ("spaces before the status", with("").replace(" 200", "   200")),
        ("a reason that is not ASCII", with("").replace("OK", "Très bien")),
        ("early hints", format!("HTTP/1.1 103 Hints\r\nlink: </a>\r\n\r\n{}", with(""))),
        ("a coding in HTTP/1.0", with("transfer-encoding: chunked\r\n").replace("1.1", "1.0")),
        (
            "chunks with extensions, spaces and a trailer",
            "HTTP/1.1 200 OK\r\ntransfer-encoding: Chunked\r\ncontent-length: 1\r\n\r\n00SIZE;a=b\r\nBODY\r\n0 \r\nx: y\r\n\r\n".into(),
        ),
    ] {
        table.both_work(name, lab.answering(&response)?);
    }
    for (lines, says) in [
        ("content-length: 1\r\n", "Content-Length is not one number"),
        ("transfer-encoding: gzip\r\n", "other than chunked"),
    ] {
        table.both_fail(lines, lab.answering(&with(lines))?, &[says]);
    }
    let large = |size| lab.answering(&with(&format!("x-large: {}\r\n", "x".repeat(size))));
    table.exception(
        "a response head over 64 KiB or 2,000 headers",
        large(70_000)?,
        &["exceeds 64 KiB", "shorter headers"],
        |site| large(60_000).map(|fixed| *site = fixed),
    );
    table.exception(
        "a status line with a control byte, or another version than HTTP/1.0 or 1.1",
        lab.answering(&with("").replace("1.1", "2.0"))?,
        &["is not HTTP/1.0 or 1.1", "have it"],
        |site| lab.answering(&with("")).map(|fixed| *site = fixed),
    );
    table.finish()
}

#[test]
fn locations() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    for (location, expected) in [
        ("https://HOST/a b/é?c=%2b+d#e", "/a%20b/%C3%A9?c=%2b+d"),
        ("HTTPS://HOST/a%2fb//c", "/a%2fb//c"),
        ("//HOST?a", "/?a"),
        ("../blobs/a b", "/v2/app/blobs/a%20b"),
        ("a/../b/./c", "/v2/app/manifests/b/c"),
        ("?signed", "/v2/app/manifests/1?signed"),
        ("/a\n  b", "/a%20b"),
    ] {
        table.both_work(location, lab.redirecting(location, expected)?);
    }
    let chain = |hops: usize| {
        lab.site("10.99.0.2:0", move |request, conn| {
            let hop = request.target()[1..].parse().unwrap_or(0);
            if hop == hops {
                send_manifest(conn)
            } else {
                conn.reply(&format!("302 On\nlocation: /{}", hop + 1), "")
            }
        })
    };
    table.both_work("ten requests in a row", chain(9)?);
    table.both_fail("eleven redirects", chain(11)?, &["more than 10 times"]);

    let plain = lab
        .rig
        .script_at("10.99.0.3:0", |_, _, conn| send_manifest(conn))?;
    table.exception(
        "a redirect from HTTPS to HTTP",
        lab.redirecting(&plain.url(), "")?,
        &["allowHttpRedirects"],
        |site| {
            site.route["allowHttpRedirects"] = true.into();
            Ok(())
        },
    );
    lab.site("10.99.0.2:443", |_, conn| send_manifest(conn))?;
    table.exception(
        "a host in a `Location` that is not ASCII",
        lab.redirecting("https://bücher.test/", "")?,
        &["host in plain ASCII", "see its configuration"],
        |site| {
            lab.redirecting("https://xn--bcher-kva.test/", "")
                .map(|fixed| *site = fixed)
        },
    );
    table.exception(
        "a login in a `Location`",
        lab.redirecting("https://ann:hunter2@HOST/a", "/a")?,
        &["without credentials", "followRedirects: false"],
        |site| {
            site.route["followRedirects"] = false.into();
            Ok(())
        },
    );
    table.finish()
}

#[test]
fn host_is_the_authority_as_written() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    // As a signature would, the path says which `Host` is right.
    let signed =
        |request: &Message, conn: &mut Conn| match (request.target(), request.header("host")) {
            (PATH, Some("registry.test:443")) => {
                conn.reply("307 On\nlocation: https://registry.test/registry.test", "")
            }
            (PATH, Some("registry.test")) => conn.reply(
                "307 On\nlocation: https://registry.test:443/registry.test:443",
                "",
            ),
            (PATH, Some("10.99.0.2:443")) => {
                conn.reply("307 On\nlocation: https://10.99.0.3:443/10.99.0.3:443", "")
            }
            (path, Some(host)) if path[1..] == *host => send_manifest(conn),
            _ => conn.reply("403 Wrong host", ""),
        };
    lab.site("10.99.0.2:443", signed)?;
    lab.site("10.99.0.3:443", signed)?;
    for url in [
        "https://registry.test:443",
        "https://registry.test",
        "https://10.99.0.2:443",
    ] {
        table.both_work(url, Site::new(url, &lab.ca)?);
    }
    table.finish()
}
