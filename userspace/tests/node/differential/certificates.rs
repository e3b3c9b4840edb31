//! Keys, chains, names and the settings of a TLS server.

use std::cell::Cell;

use super::table::{MANIFEST, MEDIA_TYPE, Site, Table, serve};
use crate::support::*;

const NAMES: &str = "-addext subjectAltName=IP:10.99.0.2,DNS:registry.test";
const NO_CA: &str = "-addext basicConstraints=CA:FALSE";
const TLS_1_2: &str = "ssl_protocols TLSv1.2;";
const TLS_1_3: &str = "ssl_protocols TLSv1.3;";
/// OpenSSL would refuse to serve what is weak.
const ANYTHING: &str = "ssl_ciphers DEFAULT:@SECLEVEL=0;";

struct Lab {
    rig: Rig,
    ca: Pair,
    port: Cell<u16>,
}

fn leaf(issuer: &Pair, key: &str, options: &str) -> Result<Pair> {
    issuer.sign(key, "/CN=leaf", &format!("{NO_CA} {NAMES} {options}"))
}

impl Lab {
    fn new() -> Result<Self> {
        Ok(Self {
            rig: Rig::new()?,
            ca: Pair::authority("Corp CA")?,
            port: Cell::new(5000),
        })
    }

    fn site_with(&self, host: &str, ca: &Pair, server: &Pair, directives: &str) -> Result<Site> {
        let port = self.port.replace(self.port.get() + 1);
        let address = format!("10.99.0.2:{port}");
        Ok(Site {
            server: Some(serve(&self.rig, &address, Some(server), directives)?),
            ..Site::new(&format!("https://{host}:{port}"), ca)?
        })
    }

    fn site(&self, ca: &Pair, server: &Pair) -> Result<Site> {
        self.site_with("registry.test", ca, server, ANYTHING)
    }

    /// A registry whose certificate is from this CA, which is the one that is trusted.
    fn under(&self, ca: &Pair) -> Result<Site> {
        self.site(ca, &leaf(ca, "P-256", "")?)
    }

    /// A registry whose certificate is from an intermediate with these options.
    fn chained(&self, root: &Pair, options: &str) -> Result<(Site, Pair)> {
        let intermediate = root.sign("P-256", "/CN=Intermediate", options)?;
        let server = leaf(&intermediate, "P-256", "")?;
        Ok((
            self.site(root, &server.followed_by(&intermediate)?)?,
            server,
        ))
    }

    /// The remedy of serving an ordinary certificate, with ordinary settings.
    fn reissue(&self) -> impl FnOnce(&mut Site) -> Result<()> {
        |site| self.under(&self.ca).map(|fixed| *site = fixed)
    }
}

/// The remedy of adding the registry's own certificate to the CA file.
fn trust_itself(server: &Pair) -> impl FnOnce(&mut Site) -> Result<()> {
    |site| server.pem().map(|pem| site.trusted += &pem)
}

#[test]
fn keys_and_signatures() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    for (ca_key, options) in [
        ("P-521", "-sha256"),
        ("P-521", "-sha384"),
        ("P-521", "-sha512"),
        ("P-384", "-sha512"),
        ("P-256", "-sha512"),
        ("ed25519", ""),
        (
            "rsa:2048",
            "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest",
        ),
    ] {
        let ca = Pair::request_for(ca_key, "/CN=CA", "")?;
        let server = leaf(&ca, "P-256", options)?;
        table.both_work(
            &format!("a CA with {ca_key} {options}"),
            lab.site(&ca, &server)?,
        );
        if options == "-sha512" {
            let impostor = Pair::request_for(ca_key, "/CN=CA", "")?;
            let site = lab.site(&impostor, &server)?;
            table.both_fail(&format!("another CA with {ca_key}"), site, &["another key"]);
        }
    }
    let p521 = leaf(&lab.ca, "P-521", "")?;
    let wants_client = format!(
        "ssl_verify_client on; ssl_client_certificate {};",
        lab.ca.cert.display()
    );
    for version in [TLS_1_2, TLS_1_3] {
        let directives = format!("{version} ssl_ecdh_curve secp521r1; {wants_client}");
        let mut site = lab.site_with("registry.test", &lab.ca, &p521, &directives)?;
        site.identity = Some(p521.clone());
        table.both_work(&format!("P-521 for everything, {version}"), site);
    }

    let sha1 = leaf(&lab.ca, "P-256", "-sha1")?;
    table.both_fail(
        "SHA-1",
        lab.site(&lab.ca, &sha1)?,
        &["signed with SHA-1", "reissue"],
    );
    table.exception(
        "a registry's RSA key under 2048 bits",
        lab.site(&lab.ca, &leaf(&lab.ca, "rsa:1024", "")?)?,
        &["RSA key has only 1024 bits", "reissue"],
        lab.reissue(),
    );
    let weak = Pair::request_for("rsa:1024", "/CN=Weak", "")?;
    let server = leaf(&weak, "P-256", "")?;
    table.exception(
        "a CA's RSA key under 2048 bits",
        lab.site(&weak, &server)?,
        &[
            "\"Weak\", whose RSA key has only 1024 bits",
            "own certificate to caFile",
        ],
        trust_itself(&server),
    );
    table.finish()
}

#[test]
fn what_may_vouch_for_a_registry() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    let root = |options| Pair::request("/CN=Root", options);
    table.both_work("an intermediate", lab.chained(&lab.ca, "")?.0);
    table.both_work(
        "only the intermediate is trusted",
        lab.under(&lab.ca.sign("P-256", "/CN=Below", "")?)?,
    );
    let ancient = root("")?;
    let server = leaf(&ancient, "P-256", "")?;
    table.both_work(
        "a root of version 1",
        lab.site(&ancient.as_version_1(&lab.ca)?, &server)?,
    );
    for (options, says) in [
        (NO_CA, "is no CA"),
        ("-addext keyUsage=digitalSignature", "may not sign"),
        ("-addext extendedKeyUsage=clientAuth", "extended key usage"),
    ] {
        table.both_fail(
            &format!("a root with {options}"),
            lab.under(&root(options)?)?,
            &[says],
        );
        let says = if options == NO_CA { "no CA's" } else { says };
        table.both_fail(
            &format!("an intermediate with {options}"),
            lab.chained(&lab.ca, options)?.0,
            &[says],
        );
    }
    let last = root("-addext basicConstraints=CA:TRUE,pathlen:0")?;
    table.both_work("a path length that is kept", lab.under(&last)?);
    table.both_fail(
        "a path length that is exceeded",
        lab.chained(&last, "")?.0,
        &["path length"],
    );

    let expired = lab.ca.expired(&lab.ca)?;
    let mut site = lab.under(&lab.ca)?;
    site.trusted = expired.pem()?;
    table.both_fail("an expired root", &site, &["\"Corp CA\", which expired on"]);
    site.trusted += &lab.ca.pem()?;
    table.both_work("an expired root beside its renewal", site);

    for (purpose, works) in [
        ("anyExtendedKeyUsage", true),
        ("serverAuth", true),
        ("clientAuth", false),
    ] {
        let server = leaf(
            &lab.ca,
            "P-256",
            &format!("-addext extendedKeyUsage={purpose}"),
        )?;
        for trusted in [&lab.ca, &server] {
            if works {
                table.both_work(purpose, lab.site(trusted, &server)?);
            } else {
                table.both_fail(
                    purpose,
                    lab.site(trusted, &server)?,
                    &["leaves out TLS servers"],
                );
            }
        }
    }
    table.finish()
}

#[test]
fn chains_that_webpki_cannot_take() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    let remedy = "own certificate to caFile";
    let marked = lab.ca.sign("P-256", "/CN=leaf", NAMES)?;
    table.exception(
        "a registry's certificate with `CA:TRUE`, from a CA",
        lab.site(&lab.ca, &marked)?,
        &["CA:TRUE", remedy],
        trust_itself(&marked),
    );
    let namesake = lab.ca.sign("P-256", "/CN=Corp CA", NAMES)?;
    table.both_work(
        "one with its CA's name, trusted itself",
        lab.site(&namesake, &namesake)?,
    );
    // webpki stops at the mark, before it has looked at the signature.
    let forged = Pair::authority("Corp CA")?.sign("P-256", "/CN=leaf", NAMES)?;
    table.both_fail(
        "the same from an impostor",
        lab.site(&lab.ca, &forged)?,
        &["CA:TRUE"],
    );

    let config = "[req]\ndistinguished_name=none\nx509_extensions=ca\n[none]\n[ca]\nbasicConstraints=CA:TRUE\n\
                  nameConstraints=permitted;dirName:allowed\n[allowed]\nCN=leaf\n";
    let options = format!(
        "-config {}",
        scratch::file("openssl.cnf", config)?.display()
    );
    let (site, server) = lab.chained(&lab.ca, &options)?;
    table.exception(
        "a CA with a directoryName constraint",
        site,
        &["directoryName", remedy],
        trust_itself(&server),
    );

    let policies = "-addext certificatePolicies=critical,1.2.3.4";
    let (site, server) = lab.chained(&lab.ca, policies)?;
    table.exception(
        "an intermediate with critical policies",
        site,
        &["critical extension", remedy],
        trust_itself(&server),
    );
    table.exception(
        "a registry's certificate with critical policies",
        lab.site(&lab.ca, &leaf(&lab.ca, "P-256", policies)?)?,
        &["critical extension", "reissue"],
        lab.reissue(),
    );

    let constrained = |domain| {
        lab.chained(
            &lab.ca,
            &format!("-addext nameConstraints=critical,permitted;DNS:{domain}"),
        )
    };
    table.both_work("within a name constraint", constrained("test")?.0);
    table.both_fail(
        "outside a name constraint",
        constrained("other.test")?.0,
        &["name constraints"],
    );
    table.finish()
}

/// Options for a certificate with these lines of OpenSSL's configuration as its extensions.
fn extensions(lines: &str) -> Result<String> {
    let config = format!(
        "[req]\ndistinguished_name=none\nx509_extensions=ca\n[none]\n[ca]\nbasicConstraints=CA:TRUE\n{lines}\n"
    );
    Ok(format!(
        "-config {}",
        scratch::file("openssl.cnf", config)?.display()
    ))
}

#[test]
fn policies() -> Result<()> {
    const REQUIRED: &str = "policyConstraints=requireExplicitPolicy:0";
    let (lab, mut table) = (Lab::new()?, Table::default());
    let chain = |of_ca: &str, of_leaf: &str| {
        let ca = lab.ca.sign(
            "P-256",
            "/CN=Agency",
            &extensions(&of_ca.replace(' ', "\n"))?,
        )?;
        let options = if of_leaf.is_empty() {
            String::new()
        } else {
            format!("-addext certificatePolicies={of_leaf}")
        };
        anyhow::Ok((
            lab.site(&lab.ca, &leaf(&ca, "P-256", &options)?.followed_by(&ca)?)?,
            ca,
        ))
    };
    for (of_ca, of_leaf, works) in [
        ("certificatePolicies=1.2.3", "1.2.3", true),
        ("certificatePolicies=1.2.3", "1.2.4", false),
        ("certificatePolicies=1.2.3", "", false),
        ("", "1.2.3", false),
        ("certificatePolicies=2.5.29.32.0", "1.2.4", true),
        ("certificatePolicies=1.2.3", "2.5.29.32.0", true),
        (
            "certificatePolicies=1.2.3 inhibitAnyPolicy=0",
            "2.5.29.32.0",
            false,
        ),
        (
            "certificatePolicies=1.2.3 policyMappings=1.2.3:1.2.4",
            "1.2.4",
            true,
        ),
        (
            "certificatePolicies=1.2.3 policyMappings=1.2.3:1.2.4",
            "1.2.3",
            false,
        ),
    ] {
        let (name, site) = (
            format!("{of_ca} over {of_leaf}"),
            chain(&format!("{REQUIRED} {of_ca}"), of_leaf)?.0,
        );
        if works {
            table.both_work(&name, site);
        } else {
            table.both_fail(&name, site, &["explicit policy"]);
        }
    }
    table.both_fail(
        "required from the leaf on",
        chain("policyConstraints=requireExplicitPolicy:1", "")?.0,
        &["explicit policy"],
    );
    table.both_work(
        "required only below the leaf",
        chain("policyConstraints=requireExplicitPolicy:2", "")?.0,
    );

    for critical in [
        "policyConstraints=critical,requireExplicitPolicy:0",
        "inhibitAnyPolicy=critical,0",
    ] {
        let (site, ca) = chain(&format!("{critical} certificatePolicies=1.2.3"), "1.2.3")?;
        table.exception(
            "an intermediate with critical `policyConstraints` or `inhibitAnyPolicy`",
            site,
            &["policy constraints", "its CA \"Agency\" to caFile"],
            trust_itself(&ca),
        );
        let root = Pair::request("/CN=Root", &extensions(critical)?)?;
        table.both_work(&format!("a root with {critical}"), lab.under(&root)?);
    }
    let root = Pair::request("/CN=Root", "-addext 1.2.3.4=critical,ASN1:NULL")?;
    table.both_fail(
        "a root with an unknown critical extension",
        lab.under(&root)?,
        &["unknown critical extension 1.2.3.4"],
    );
    table.finish()
}

#[test]
fn unusual_constraints_dates_and_sizes() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    let pin = "own certificate to caFile";
    for (constraint, name) in [
        ("email:corp.test", "email:a@corp.test"),
        ("URI:corp.test", "URI:https://corp.test/a"),
    ] {
        let (unused, _) = lab.chained(
            &lab.ca,
            &format!("-addext nameConstraints=critical,permitted;{constraint}"),
        )?;
        table.both_work(&format!("{constraint}, with no such name"), unused);
        let ca = lab.ca.sign(
            "P-256",
            "/CN=Below",
            &format!("-addext nameConstraints=critical,permitted;{constraint}"),
        )?;
        let server = ca.issue(&format!("DNS:registry.test,{name}"))?;
        table.exception(
            "an email or URI name under a CA that constrains those",
            lab.site(&lab.ca, &server.followed_by(&ca)?)?,
            &["email or URI constraint", pin],
            trust_itself(&server),
        );
    }

    let ordinary = leaf(&lab.ca, "P-256", "")?;
    let ancient = ordinary.valid_since("19600101000000Z", &lab.ca)?;
    table.exception(
        "a `notBefore` before 1970",
        lab.site(&lab.ca, &ancient)?,
        &["before 1970", pin],
        trust_itself(&ancient),
    );

    let long = Pair {
        cert: scratch::file("long.crt", ordinary.pem()? + &lab.ca.pem()?.repeat(200))?,
        ..ordinary
    };
    table.exception(
        "a chain over 64 KiB",
        lab.site(&lab.ca, &long)?,
        &["over 64 KiB", "only its own certificate"],
        lab.reissue(),
    );
    table.finish()
}

#[test]
fn a_client_certificate_is_withheld_from_a_server_that_names_other_cas() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    let (server, stranger) = (
        leaf(&lab.ca, "P-256", "")?,
        Pair::authority("Other")?.issue("")?,
    );
    for version in [TLS_1_2, TLS_1_3] {
        // nginx refuses a certificate that it cannot verify, even where it needs none.
        let directives = format!(
            "{version} ssl_verify_client optional; ssl_client_certificate {};",
            lab.ca.cert.display()
        );
        let mut site = lab.site_with("registry.test", &lab.ca, &server, &directives)?;
        site.identity = Some(stranger.clone());
        table.both_work(version, site);
    }
    table.finish()
}

#[test]
fn names() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    let named = |host, names| lab.site_with(host, &lab.ca, &lab.ca.issue(names)?, "");
    for (host, names) in [
        ("a.corp.test", "DNS:*.corp.test"),
        ("registry.test", "DNS:REGISTRY.Test"),
        (
            "registry.test",
            "DNS:-odd-.test,DNS:a..b,URI:spiffe://a/b,DNS:registry.test",
        ),
        ("10.99.0.2", "IP:10.99.0.2"),
    ] {
        table.both_work(names, named(host, names)?);
    }
    for (host, names, says) in [
        (
            "10.99.0.2",
            "DNS:10.99.0.2",
            "the IP address 10.99.0.2 as a DNS name",
        ),
        ("a.corp.test", "DNS:*.test", "not for the name a.corp.test"),
        ("registry.test", "", "no subject alternative name"),
    ] {
        table.both_fail(says, named(host, names)?, &[says]);
    }
    table.exception(
        "a wildcard for a whole top-level domain",
        named("registry.test", "DNS:*.test")?,
        &["*.test is too wide", "DNS:registry.test"],
        lab.reissue(),
    );
    table.finish()
}

#[test]
fn server_settings() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    let rsa = leaf(&lab.ca, "rsa:2048", "")?;
    let set = |directives: &str| lab.site_with("registry.test", &lab.ca, &rsa, directives);
    table.both_work("TLS 1.2", set(TLS_1_2)?);
    table.both_work(
        "one curve",
        set(&format!("{TLS_1_3} ssl_ecdh_curve prime256v1;"))?,
    );
    for (name, directives, says) in [
        (
            "a server with only ChaCha20",
            format!("{TLS_1_3} ssl_conf_command Ciphersuites TLS_CHACHA20_POLY1305_SHA256;"),
            "ChaCha20",
        ),
        (
            "a server with only X25519",
            "ssl_ecdh_curve X25519;".into(),
            "X25519",
        ),
        (
            "TLS 1.2 without the extended master secret",
            format!("{TLS_1_2} ssl_conf_command Options -ExtendedMasterSecret;"),
            "extended master secret",
        ),
    ] {
        if cfg!(feature = "fips") {
            table.exception(
                name,
                set(&directives)?,
                &[says, "the FIPS build"],
                lab.reissue(),
            );
        } else {
            table.both_work(name, set(&directives)?);
        }
    }
    // skopeo has a short list of ciphers. The manual names this row, since Go's own list has them.
    table.both_fail(
        "a server with only CBC ciphers",
        set(&format!("{TLS_1_2} ssl_ciphers ECDHE-RSA-AES128-SHA;"))?,
        &["only CBC", "AES-GCM"],
    );
    table.both_fail(
        "a server with only TLS 1.1 or older",
        set(&format!("ssl_protocols TLSv1.1; {ANYTHING}"))?,
        &["no TLS newer than 1.1", "enable TLS 1.2"],
    );
    table.finish()
}

#[test]
fn a_go_server_that_takes_only_post_quantum_keys() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    let Pair { cert, key } = leaf(&lab.ca, "P-256", "")?;
    let answer = json!({ "handler": "static_response", "headers": { "Content-Type": [MEDIA_TYPE] }, "body": MANIFEST });
    let server = json!({
        "listen": [REGISTRY],
        "protocols": ["h1"],
        "automatic_https": { "disable": true },
        "tls_connection_policies": [{ "curves": ["x25519mlkem768"] }],
        "routes": [{ "handle": [answer] }],
    });
    let config = json!({
        "admin": { "disabled": true, "config": { "persist": false } },
        "storage": { "module": "file_system", "root": scratch::folder("caddy")? },
        "apps": {
            "http": { "servers": { "registry": server } },
            "tls": { "certificates": { "load_files": [{ "certificate": cert, "key": key }] } },
        },
    });
    let config = scratch::file("caddy.json", config.to_string())?;
    let mut caddy = cmd!(xtask::tools::caddy()?, "run", "--config", config);
    let _caddy = lab.rig.far.run(|| Process::serve(&mut caddy, REGISTRY))?;

    let classical = format!(
        "openssl s_client -groups X25519:P-256:P-384 -servername registry.test -connect {REGISTRY}"
    );
    expect_text(&cmd::words(&classical).fails()?, &["handshake failure"])?;
    table.both_work(
        "X25519MLKEM768",
        Site::new("https://registry.test:5000", &lab.ca)?,
    );
    table.finish()
}

#[test]
fn system_roots() -> Result<()> {
    let (lab, mut table) = (Lab::new()?, Table::default());
    let (good, other) = (lab.ca.pem()?, Pair::authority("Other")?.pem()?);
    let from = |variable, content: &str| {
        let folder = scratch::folder("roots")?;
        std::fs::write(folder.join("ca.crt"), content)?;
        let value = match variable {
            "SSL_CERT_FILE" => format!("{}/ca.crt", folder.display()),
            _ => format!("/nonexistent:{}", folder.display()),
        };
        anyhow::Ok(Site {
            trusted: String::new(),
            variables: vec![(variable, value)],
            ..lab.under(&lab.ca)?
        })
    };
    for variable in ["SSL_CERT_FILE", "SSL_CERT_DIR"] {
        let damaged = other.replacen("MII", "M!", 1);
        table.both_work(variable, from(variable, &format!("{damaged}{good}"))?);
        table.both_fail(variable, from(variable, &other)?, &["unknown issuer"]);
    }
    let cut = &other[..other.match_indices('\n').nth(3).context("too short")?.0];
    table.both_work(
        "after one that is cut off",
        from("SSL_CERT_FILE", &format!("{cut}\n{good}"))?,
    );
    table.finish()
}
