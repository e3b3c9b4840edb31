//! Token services, with real Distribution asking for their tokens.

use std::{fs, thread::sleep, time::Duration};

use aws_lc_rs::{rand::SystemRandom, signature};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};

use crate::{ingress::Clients, support::*};

const SERVICE: &str = "10.99.0.3:8443";
const REALM: &str = "https://10.99.0.3:8443/service/token";
const LOGIN: &str = "ann:hunter2";

/// A registry that wants tokens from `realm`.
struct Guarded {
    rig: Rig,
    secure: Secure,
    _registry: Process,
    /// What a token service answers.
    grant: String,
}

impl Guarded {
    fn new(realm: &str) -> Result<Self> {
        let (rig, mut secure) = (Rig::new()?, Secure::new()?);
        let signer = Pair::authority("Signer")?;
        secure.registry.config["auth"] = json!({ "token": {
            "realm": realm, "service": "registry", "issuer": "core", "rootcertbundle": signer.cert,
        }});
        let token = token(&signer)?;
        Ok(Self {
            _registry: secure.start(&rig)?,
            grant: json!({ "token": token, "access_token": token }).to_string(),
            rig,
            secure,
        })
    }

    /// The token service, with a certificate from `ca`. It takes `delay` over each request.
    fn service(&self, ca: &Pair, delay: Duration) -> Result<Script> {
        let grant = self.grant.clone();
        self.rig.script_with(
            SERVICE,
            Some(&ca.issue(FAR_NAMES)?),
            move |_, request, conn| {
                let mut request = request.clone();
                conn.body(&mut request)?;
                sleep(delay);
                if request.header("authorization").is_some() || request.text().contains("hunter2") {
                    conn.reply("200 OK", &grant)
                } else {
                    conn.reply("401 No", "")
                }
            },
        )
    }

    fn trusted_service(&self) -> Result<Script> {
        self.service(&self.secure.ca, Duration::ZERO)
    }

    fn clients(&self) -> Result<Clients> {
        Ok(Clients::new(&self.secure.image)?.logged_in(LOGIN))
    }
}

/// The realm that clients are told of.
fn advertised() -> Result<String> {
    let answer = ask(ROUTED, "GET /v2/")?.expect(401)?;
    let challenge = answer.header("www-authenticate").context("no challenge")?;
    Ok(challenge.split('"').nth(1).context("no realm")?.into())
}

fn relay_path() -> Result<String> {
    let realm = advertised()?;
    let path = realm.strip_prefix("http://127.0.0.1:31999");
    Ok(path.context("the realm is not relayed")?.into())
}

#[test]
fn a_foreign_token_service_is_relayed_and_its_login_stays_out_of_sight() -> Result<()> {
    let guarded = Guarded::new(REALM)?;
    let service = guarded.trusted_service()?;
    let towline = run(&format!(
        "{} --access-log --log-level debug",
        guarded.secure.flags()
    ))?;
    guarded.clients()?.pull()?;
    let seen = service.seen();
    assert!(
        seen.iter()
            .all(|request| request.target().starts_with("/service/token"))
    );
    assert!(
        seen.iter()
            .all(|request| request.header("host") == Some(SERVICE))
    );
    let relayed = towline.metric(r#"requests_total{route="31999",kind="token",status="200"}"#)?;
    assert_eq!(relayed, seen.len() as u64);
    assert!(
        !towline.log().contains("hunter2")
            && !towline.log().contains(&BASE64_STANDARD.encode(LOGIN))
    );
    assert_eq!(route_status(&towline)?["health"], "healthy");
    Ok(())
}

#[test]
fn an_untrusted_token_service_never_gets_the_password() -> Result<()> {
    let guarded = Guarded::new(REALM)?;
    let stranger = Pair::authority("Stranger")?;
    let service = guarded.service(&stranger, Duration::ZERO)?;
    let clients = guarded.clients()?;
    let towline = run(&guarded.secure.flags())?;
    let ways_out = [
        SERVICE,
        "Stranger",
        "trust.nodeBundle",
        "`proxy`",
        "followRedirects: false",
    ];
    expect_text(&clients.fail()?, &ways_out)?;
    assert!(service.seen().is_empty());
    assert_eq!(route_status(&towline)?["health"], "failing");
    for flags in [guarded.secure.flags(), String::new()] {
        expect_text(
            &crate::support::towline("doctor", &flags)?.fails()?,
            &ways_out,
        )?;
    }
    towline.stop()?;

    // Two of the ways out; the test of a proxy has the third.
    let towline =
        Towline::start(run_command(&guarded.secure.flags())?.env("SSL_CERT_FILE", &stranger.cert))?;
    clients.pull()?;
    let report = crate::support::towline("doctor", &guarded.secure.flags())?
        .env("SSL_CERT_FILE", &stranger.cert)
        .run()?;
    expect_text(
        &report,
        &["the token service https://10.99.0.3:8443 answers 401"],
    )?;
    towline.stop()?;

    let mut route = guarded.secure.route();
    route["followRedirects"] = false.into();
    let _towline = run_route(route)?;
    assert_eq!(advertised()?, REALM);
    clients.pull()
}

#[test]
fn a_client_that_verifies_reaches_a_token_service_under_the_routes_ca() -> Result<()> {
    let guarded = Guarded::new(REALM)?;
    let _service = guarded.trusted_service()?;
    let (certs, state) = (scratch::folder("certs.d")?, scratch::folder("state")?);
    let mut command = run_command(&guarded.secure.flags())?;
    let _towline = Towline::start(
        command
            .arg("--node-trust-dir")
            .arg(&certs)
            .arg("--state-dir")
            .arg(state),
    )?;
    let mut skopeo = clients::containers_tool("skopeo", Some(&certs));
    let inspect = skopeo.words(&format!(
        "inspect --no-tags --creds {LOGIN} docker://{ROUTED}/app:1"
    ));
    expect_text(&inspect.run()?, &[&guarded.secure.image.digest])
}

#[test]
fn a_token_service_behind_the_proxy_is_reached_through_it() -> Result<()> {
    let guarded = Guarded::new(REALM)?;
    let _service = guarded.trusted_service()?;
    let far = &guarded.rig.far;
    far.sh("iptables -A INPUT -i eth0 -p tcp --dport 8443 -j REJECT --reject-with tcp-reset")?;
    let config = scratch::file("proxy.conf", "Port 3128\nListen 10.99.0.4\n")?;
    let _proxy =
        far.run(|| Process::serve(&mut cmd!("tinyproxy", "-d", "-c", config), "10.99.0.4:3128"))?;
    let mut command = run_command(&guarded.secure.flags())?;
    let _towline = Towline::start(
        command
            .env("HTTPS_PROXY", "10.99.0.4:3128")
            .env("NO_PROXY", "10.99.0.2"),
    )?;
    guarded.clients()?.pull()
}

#[test]
fn a_slow_token_service_is_asked_once_and_waited_for() -> Result<()> {
    let guarded = Guarded::new(REALM)?;
    let service = guarded.service(&guarded.secure.ca, Duration::from_secs(3))?;
    let towline = run(&format!("{} --hold-timeout 1s", guarded.secure.flags()))?;
    guarded.clients()?.pull()?;
    assert!(
        service
            .seen()
            .iter()
            .any(|request| request.line.starts_with("POST"))
    );
    assert_eq!(towline.metric("retries_total")?, 0);
    towline.stop()?;

    let _towline = run(&format!("{} --answer-timeout 1s", guarded.secure.flags()))?;
    let answer = ask(ROUTED, &format!("POST {}", relay_path()?))?.expect(503)?;
    expect_error(&answer, &[SERVICE, "answerTimeout"])
}

#[test]
fn only_the_advertised_path_is_relayed_also_by_a_successor() -> Result<()> {
    let guarded = Guarded::new(REALM)?;
    let service = guarded.trusted_service()?;
    let predecessor = run(&guarded.secure.flags())?;
    let path = relay_path()?;
    predecessor.stop()?;

    let _successor = run(&guarded.secure.flags())?;
    ask(
        ROUTED,
        &format!("GET {path}?scope=a\nauthorization: x\ncookie: y"),
    )?
    .expect(200)?;
    let other_hash = path.replace("relay/", "relay/0");
    for forged in [format!("{path}/../admin"), format!("{path}/x"), other_hash] {
        ask(ROUTED, &format!("GET {forged}"))?.expect(404)?;
    }
    ask(ROUTED, &format!("DELETE {path}"))?.expect(405)?;
    let seen = service.seen();
    let targets: Vec<_> = seen.iter().map(Message::target).collect();
    assert_eq!(
        (targets, seen[0].header("cookie")),
        (vec!["/service/token?scope=a"], None)
    );
    Ok(())
}

#[test]
fn the_token_service_never_sees_the_registrys_client_certificate() -> Result<()> {
    let guarded = Guarded::new(REALM)?;
    let Pair { cert, key } = guarded.secure.ca.issue(FAR_NAMES)?;
    let server = format!(
        "server {{ listen {SERVICE} ssl; ssl_certificate {}; ssl_certificate_key {};
         ssl_verify_client optional_no_ca; return 200 'client=$ssl_client_s_dn'; }}",
        cert.display(),
        key.display()
    );
    let _nginx = guarded
        .rig
        .far
        .run(|| xtask::rig::nginx(&server, 1, SERVICE))?;
    let mut route = guarded.secure.route();
    route["tls"]["certFile"] = json!(cert);
    route["tls"]["keyFile"] = json!(key);
    let _towline = run_route(route)?;
    let answer = ask(ROUTED, &format!("POST {}", relay_path()?))?.expect(200)?;
    assert_eq!(answer.text(), "client=");
    Ok(())
}

#[test]
fn a_realm_on_another_loopback_port_is_handed_on() -> Result<()> {
    let realm = "http://127.0.0.1:32000/token";
    let guarded = Guarded::new(realm)?;
    let _service = guarded.trusted_service()?;
    let _towline = run(&format!(
        "{} --route 32000=https://{SERVICE}",
        guarded.secure.flags()
    ))?;
    assert_eq!(advertised()?, realm);
    guarded.clients()?.pull()
}

#[test]
fn the_realm_key_names_a_token_service_that_only_the_cluster_knows() -> Result<()> {
    let guarded = Guarded::new("https://core.harbor.invalid/service/token")?;
    let service = guarded.trusted_service()?;
    let clients = guarded.clients()?;
    let mut route = guarded.secure.route();
    route["holdTimeout"] = "1s".into();
    let towline = run_route(route.clone())?;
    expect_text(
        &clients.fail()?,
        &["cannot resolve core.harbor.invalid", "`realm`"],
    )?;
    towline.stop()?;

    route["realm"] = json!({ "upstream": service.url(), "tls": route["tls"] });
    let _towline = run_route(route)?;
    assert_eq!(relay_path()?, "/.towline/realm/service/token");
    clients.pull()?;
    assert!(
        service
            .seen()
            .iter()
            .all(|request| request.target().starts_with("/service/token"))
    );
    Ok(())
}

/// A token for pulling `app`, as Distribution verifies it.
fn token(signer: &Pair) -> Result<String> {
    let der = |path| -> Result<String> {
        Ok(fs::read_to_string(path)?
            .lines()
            .filter(|line| !line.starts_with('-'))
            .collect())
    };
    let head = json!({ "typ": "JWT", "alg": "ES256", "x5c": [der(&signer.cert)?] });
    let claims = json!({
        "iss": "core", "aud": "registry", "exp": 1_u64 << 33,
        "access": [{ "type": "repository", "name": "app", "actions": ["pull"] }],
    });
    let message = [head, claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let key = BASE64_STANDARD.decode(der(&signer.key)?)?;
    let key =
        signature::EcdsaKeyPair::from_pkcs8(&signature::ECDSA_P256_SHA256_FIXED_SIGNING, &key)?;
    let signature = key.sign(&SystemRandom::new(), message.as_bytes())?;
    Ok(format!(
        "{message}.{}",
        BASE64_URL_SAFE_NO_PAD.encode(signature)
    ))
}

#[test]
fn bench_logs_in_at_the_token_service_once_for_each_pull() -> Result<()> {
    let guarded = Guarded::new(REALM)?;
    let service = guarded.trusted_service()?;
    let _towline = run(&guarded.secure.flags())?;
    let mut bench = towline(
        "bench",
        &format!("app:1 --rounds 1 {}", guarded.secure.flags()),
    )?;
    expect_text(&bench.fails()?, &["the token service wants a login"])?;
    let progress = bench.env("REGISTRY_LOGIN", LOGIN).outcome(&[])?;
    assert_eq!(progress.code, Some(0), "{}", progress.text());
    let seen = service.seen();
    assert_eq!(seen.len(), 1 + progress.stderr.matches("round").count());
    expect_text(
        seen[1].target(),
        &["scope=repository%3Aapp%3Apull", "service=registry"],
    )
}
