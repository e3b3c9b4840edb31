//! Real clients on one side, real Distribution on the other, and a script before it that adds faults.

use xtask::rig::http::Answer;

use crate::support::*;

/// Where Distribution itself listens, in plain HTTP.
pub const BEHIND: &str = "10.99.0.4:5000";

/// containerd and skopeo. Like a runtime that pulls from loopback, they verify no certificate.
pub struct Clients {
    pub containerd: Containerd,
    digest: String,
    login: Option<&'static str>,
}

impl Clients {
    pub fn new(image: &Image) -> Result<Self> {
        Ok(Self {
            containerd: Containerd::start()?,
            digest: image.digest.clone(),
            login: None,
        })
    }

    pub fn logged_in(self, login: &'static str) -> Self {
        Self {
            login: Some(login),
            ..self
        }
    }

    /// Both pull `app:1` through the routed port, and check what came.
    pub fn pull(&self) -> Result<()> {
        self.each(|pull| pull())
    }

    /// Calls `scenario` for each client, with what makes that one pull.
    pub fn each(
        &self,
        mut scenario: impl FnMut(&(dyn Fn() -> Result<()> + Sync)) -> Result<()>,
    ) -> Result<()> {
        scenario(&|| self.with_containerd("")).context("containerd")?;
        scenario(&|| self.with_skopeo()).context("skopeo")
    }

    /// Expects both to fail, and returns what containerd said.
    pub fn fail(&self) -> Result<String> {
        ensure!(self.with_skopeo().is_err(), "skopeo should fail");
        let error = self
            .with_containerd("")
            .err()
            .context("containerd should fail")?;
        Ok(format!("{error:#}"))
    }

    pub fn with_containerd(&self, flags: &str) -> Result<()> {
        let image = format!("{ROUTED}/app:1");
        let login = self
            .login
            .map(|login| format!("--user {login}"))
            .unwrap_or_default();
        self.containerd
            .pull(&format!("--skip-verify {login} {flags} {image}"))
            .run()?;
        expect_text(&self.containerd.ctr("images ls").run()?, &[&self.digest])?;
        self.containerd.forget(&image)
    }

    fn with_skopeo(&self) -> Result<()> {
        let login = self
            .login
            .map(|login| format!("--src-creds {login}"))
            .unwrap_or_default();
        check!(clients::pull(&format!("{ROUTED}/app:1"), &login)? == self.digest)
    }
}

pub struct Site {
    pub rig: Rig,
    pub ca: Pair,
    pub image: Image,
    pub clients: Clients,
    _registry: Process,
}

impl Site {
    pub fn new() -> Result<Self> {
        let rig = Rig::new()?;
        let Secure {
            ca,
            mut registry,
            image,
        } = Secure::new()?;
        registry.config["http"] = json!({});
        Ok(Self {
            _registry: registry.start(&rig.far, BEHIND)?,
            clients: Clients::new(&image)?,
            rig,
            ca,
            image,
        })
    }

    /// A script at `address`, with a certificate from the route's CA.
    pub fn ingress(&self, address: &str, answer: impl Answer) -> Result<Script> {
        self.rig
            .script_with(address, Some(&self.ca.issue(FAR_NAMES)?), answer)
    }

    /// An ingress that only passes requests on.
    pub fn faithful(&self, address: &str) -> Result<Script> {
        self.ingress(address, |_, request, conn| pass_on(request, conn))
    }

    /// The keys of a route to `upstream`, with `more` of them.
    pub fn route(&self, upstream: &str, mut more: Value) -> Value {
        more["upstream"] = format!("https://{upstream}").into();
        more["tls"]["caFile"] = json!(self.ca.cert);
        more
    }

    /// Runs towline, with the route leading to an ingress that follows this script.
    pub fn behind(&self, more: Value, answer: impl Answer) -> Result<(Towline, Script)> {
        let ingress = self.ingress("10.99.0.2:0", answer)?;
        Ok((run_route(self.route(&ingress.address, more))?, ingress))
    }
}

/// Distribution's answer to `request`, at another `path` if need be.
pub fn distribution(request: &Message, path: &str) -> Result<Message> {
    let method = request.line.split(' ').next().unwrap_or_default();
    let lines = request
        .headers
        .iter()
        .map(|(name, value)| format!("{name}: {value}"));
    let lines: Vec<_> = std::iter::once(format!("{method} {path}"))
        .chain(lines)
        .collect();
    ask(BEHIND, &lines.join("\n"))
}

/// Sends the head of `answer`, and returns its body.
pub fn begin<'a>(answer: &'a Message, conn: &mut Conn) -> Result<&'a [u8]> {
    let status = answer.line.trim_start_matches("HTTP/1.1 ").to_owned();
    let lines = answer
        .headers
        .iter()
        .map(|(name, value)| format!("{name}: {value}"));
    conn.begin(
        &std::iter::once(status)
            .chain(lines)
            .collect::<Vec<_>>()
            .join("\n"),
    )?;
    Ok(&answer.body)
}

pub fn pass_on(request: &Message, conn: &mut Conn) -> Result<()> {
    pass_on_to(request.target(), request, conn)
}

pub fn pass_on_to(path: &str, request: &Message, conn: &mut Conn) -> Result<()> {
    let answer = distribution(request, path)?;
    let body = begin(&answer, conn)?;
    conn.write(body)
}

pub fn is_for(kind: &str, request: &Message) -> bool {
    request.target().contains(&format!("/{kind}/"))
}
