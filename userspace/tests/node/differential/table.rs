//! Tries a row both ways.

use xtask::rig::process::with_mounts;

use crate::support::*;

pub const MANIFEST: &str = r#"{"schemaVersion":2,"manifests":[]}"#;
pub const MEDIA_TYPE: &str = "application/vnd.oci.image.index.v1+json";

const HOSTS: &str = "10.99.0.2 registry.test a.corp.test xn--bcher-kva.test\n";
const MANUAL: &str = concat!(
    include_str!("../../../../docs/tls-compatibility.md"),
    include_str!("../../../../docs/security.md")
);

/// What the clients are told of a registry.
#[derive(Default)]
pub struct Site {
    /// With its scheme.
    pub url: String,
    /// The content of the CA file.
    pub trusted: String,
    pub identity: Option<Pair>,
    pub variables: Vec<(&'static str, String)>,
    /// Further keys of the route.
    pub route: Value,
    #[expect(dead_code, reason = "it runs for as long as the site is kept")]
    pub server: Option<Process>,
}

impl Site {
    pub fn new(url: &str, ca: &Pair) -> Result<Self> {
        Ok(Self {
            url: url.into(),
            trusted: ca.pem()?,
            ..Self::default()
        })
    }

    /// skopeo's options for this trust, and the route's `tls` for the same files.
    fn trust(&self) -> Result<(String, Value)> {
        let folder = scratch::folder("trust")?;
        let mut tls = json!({});
        if !self.trusted.is_empty() {
            std::fs::write(folder.join("ca.crt"), &self.trusted)?;
            tls["caFile"] = json!(folder.join("ca.crt"));
        }
        if let Some(Pair { cert, key }) = &self.identity {
            std::fs::copy(cert, folder.join("client.cert"))?;
            std::fs::copy(key, folder.join("client.key"))?;
            (tls["certFile"], tls["keyFile"]) = (json!(cert), json!(key));
        }
        Ok((format!("--cert-dir {}", folder.display()), tls))
    }

    fn pull(&self, host: &str, options: &str) -> Result<()> {
        let hosts = scratch::file("hosts", HOSTS)?;
        let mounts = format!(
            "mount -t tmpfs lib /var/lib; mount --bind {} /etc/hosts",
            hosts.display()
        );
        let manifest =
            clients::without_proxy(&mut with_mounts(&mounts, xtask::tools::current_skopeo()?))
                .words(&format!("inspect --raw {options} docker://{host}/app:1"))
                .envs(self.variables.clone())
                .run()?;
        check!(manifest == MANIFEST, "it got {manifest}")
    }

    fn directly(&self) -> Result<()> {
        match self.url.split_once("://").context("no scheme")? {
            ("https", host) => self.pull(host, &self.trust()?.0),
            (_, host) => self.pull(host, "--tls-verify=false"),
        }
    }

    /// The error is what towline answers.
    fn through_towline(&self) -> Result<Result<(), String>> {
        let mut route = self.route.clone();
        route["upstream"] = self.url.as_str().into();
        if self.url.starts_with("https") {
            route["tls"] = self.trust()?.1;
        }
        // Were a refusal held, the client would give up first.
        let flags = format!(
            "run --redirect bind --hold-timeout 1h {}",
            config_flag(route)?
        );
        let _towline = Towline::start(with_hosts(HOSTS, &flags)?.envs(self.variables.clone()))?;
        let answer = ask(ROUTED, "GET /v2/app/manifests/1")?;
        if answer.status() == 502 {
            let json: Value = serde_json::from_slice(&answer.body)?;
            return Ok(Err(json["errors"][0]["message"]
                .as_str()
                .context("no OCI error")?
                .into()));
        }
        Ok(self
            .pull(ROUTED, "--tls-verify=false")
            .map_err(|error| format!("{error:#}")))
    }

    fn expect_pull(&self) -> Result<()> {
        self.through_towline()?.map_err(anyhow::Error::msg)
    }

    fn expect_refusal(&self, parts: &[&str]) -> Result<()> {
        let Err(message) = self.through_towline()? else {
            bail!("it works through towline");
        };
        let words = message.split(|c: char| !c.is_alphanumeric());
        let is_rust_name = |word: &str| {
            let humps = word
                .as_bytes()
                .windows(2)
                .filter(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase());
            word.starts_with(char::is_uppercase)
                && !["ChaCha20", "KiB"].contains(&word)
                && humps.count() > 0
        };
        ensure!(
            !words.into_iter().any(is_rust_name),
            "debug text in: {message}"
        );
        ensure!(!message.contains("hunter"), "a password in: {message}");
        expect_text(&message, parts)
    }
}

/// Collects the rows that fail, so that one run shows them all.
#[derive(Default)]
pub struct Table(Vec<String>);

impl Table {
    pub fn both_work(&mut self, name: &str, site: impl std::borrow::Borrow<Site>) {
        let site = site.borrow();
        self.note(
            name,
            site.directly()
                .context("directly")
                .and_then(|()| site.expect_pull()),
        );
    }

    pub fn both_fail(&mut self, name: &str, site: impl std::borrow::Borrow<Site>, says: &[&str]) {
        let site = site.borrow();
        match site.directly() {
            Ok(()) => self.0.push(format!("{name}: it works directly")),
            Err(_) => self.note(name, site.expect_refusal(says)),
        }
    }

    /// `name` is the row's first cell in the manual.
    pub fn exception(
        &mut self,
        name: &str,
        mut site: Site,
        says: &[&str],
        remedy: impl FnOnce(&mut Site) -> Result<()>,
    ) {
        let outcome = (|| {
            ensure!(
                MANUAL.contains(&format!("\n| {name} |")),
                "the manual does not list it"
            );
            site.directly().context("directly")?;
            site.expect_refusal(says)?;
            remedy(&mut site)?;
            site.expect_pull().context("after the remedy")
        })();
        self.note(name, outcome);
    }

    fn note(&mut self, name: &str, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.0.push(format!("{name}: {error:#}"));
        }
    }

    pub fn finish(self) -> Result<()> {
        check!(self.0.is_empty(), "{}", self.0.join("\n\n"))
    }
}

/// nginx, which serves the manifest. `directives` go into its `server` block.
pub fn serve(rig: &Rig, address: &str, pair: Option<&Pair>, directives: &str) -> Result<Process> {
    let listen = match pair {
        Some(Pair { cert, key }) => format!(
            "listen {address} ssl; ssl_certificate {}; ssl_certificate_key {};",
            cert.display(),
            key.display()
        ),
        None => format!("listen {address};"),
    };
    let server = format!(
        "server {{ {listen} {directives} default_type {MEDIA_TYPE}; return 200 '{MANIFEST}'; }}"
    );
    rig.far.run(|| xtask::rig::nginx(&server, 1, address))
}
