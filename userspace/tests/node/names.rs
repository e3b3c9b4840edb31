//! Which URLs mean the registry, and what becomes of those that do not.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{ingress::*, support::*};

fn redirect(conn: &mut Conn, location: &str) -> Result<()> {
    conn.reply(&format!("307 Moved\nlocation: {location}"), "")
}

#[test]
fn a_manifest_is_taken_only_from_a_host_that_is_verified() -> Result<()> {
    let site = Site::new()?;
    let stranger = Pair::authority("Stranger")?.issue(FAR_NAMES)?;
    let untrusted = site
        .rig
        .script_with("10.99.0.3:0", Some(&stranger), |_, request, conn| {
            pass_on(request, conn)
        })?;
    let trusted = site.faithful("10.99.0.3:0")?;
    let redirecting_to = |host: &Script| {
        let url = host.url();
        site.behind(json!({}), move |_, request, conn| {
            if is_for("manifests", request) {
                return redirect(conn, &format!("{url}{}", request.target()));
            }
            pass_on(request, conn)
        })
    };
    let (towline, _) = redirecting_to(&untrusted)?;
    expect_text(&site.clients.fail()?, &[&untrusted.address, "Stranger"])?;
    assert!(untrusted.seen().is_empty());
    towline.stop()?;

    let (_towline, _) = redirecting_to(&trusted)?;
    site.clients.pull()?;
    assert!(!trusted.seen().is_empty());
    ask(
        ROUTED,
        "HEAD /v2/app/manifests/1\naccept: application/vnd.oci.image.manifest.v1+json",
    )?
    .expect(200)
    .map(drop)
}

#[test]
fn a_registry_that_calls_itself_by_the_routes_address_or_its_server_name_is_itself() -> Result<()> {
    let site = Site::new()?;
    let clients = Clients::new(&site.image)?.logged_in("ann:hunter2");
    for (port, realm, content) in [
        (5001, "https://127.0.0.1:31999", "http://127.0.0.1:31999"),
        (
            5002,
            "https://registry.test:5002",
            "https://registry.test:5002",
        ),
    ] {
        let _ingress = site.ingress(&format!("10.99.0.2:{port}"), move |_, request, conn| {
            conn.body(&mut request.clone())?;
            let target = request.target();
            if target.starts_with("/token") {
                conn.reply("200 OK", r#"{"token":"t","access_token":"t"}"#)
            } else if request.header("authorization") != Some("Bearer t") {
                conn.reply(
                    &format!("401 No\nwww-authenticate: Bearer realm=\"{realm}/token\""),
                    "",
                )
            } else if let Some(path) = target.strip_prefix("/content") {
                pass_on_to(path, request, conn)
            } else {
                redirect(conn, &format!("{content}/content{target}"))
            }
        })?;
        let keys = json!({ "tls": { "serverName": "registry.test" } });
        let _towline = run_route(site.route(&format!("10.99.0.2:{port}"), keys))?;
        clients.pull().context(realm)?;
    }
    Ok(())
}

#[test]
fn another_name_on_the_registrys_certificate_gets_no_login() -> Result<()> {
    let site = Site::new()?;
    let other = site.faithful("10.99.0.3:5000")?;
    let _registry = site.ingress(REGISTRY, |_, request, conn| {
        redirect(conn, &format!("https://10.99.0.3:5000{}", request.target()))
    })?;
    let _towline = run_route(site.route(REGISTRY, json!({})))?;
    ask(ROUTED, "GET /v2/\nauthorization: Basic x")?.expect(200)?;
    assert_eq!(other.seen()[0].header("authorization"), None);
    Ok(())
}

#[test]
fn a_registry_under_a_path_prefix_gets_all_that_others_get() -> Result<()> {
    const PREFIX: &str = "/artifactory/api/docker/r";
    let site = Site::new()?;
    let has_cut = AtomicBool::new(false);
    let (towline, _) = site.behind(json!({}), move |_, request, conn| {
        let Some(path) = request.target().strip_prefix(PREFIX) else {
            return conn.reply("404 No", "");
        };
        let answer = distribution(request, path)?;
        let body = begin(&answer, conn)?;
        if body.len() > MIB && !has_cut.swap(true, Relaxed) {
            conn.write(&body[..MIB])?;
            bail!("cut");
        }
        conn.write(body)
    })?;
    let hosts = scratch::folder("hosts.d")?;
    fs::create_dir(hosts.join(ROUTED))?;
    fs::write(
        hosts.join(ROUTED).join("hosts.toml"),
        format!("server = 'http://{ROUTED}{PREFIX}'\n[host]\n"),
    )?;
    site.clients
        .with_containerd(&format!("--hosts-dir {}", hosts.display()))?;

    assert_eq!(towline.metric("resumes_total")?, 1);
    assert_eq!(
        towline.metric(r#"requests_total{route="31999",kind="blob",status="200"}"#)?,
        4
    );
    expect_text(
        &crate::support::towline("doctor", "")?.run()?,
        &[&format!("GET {PREFIX}/v2/ answers HTTP/1.1 200")],
    )
}

#[test]
fn a_registry_that_redirects_into_a_path_prefix_is_pulled_from() -> Result<()> {
    let site = Site::new()?;
    let _servers = site.behind(json!({}), |_, request, conn| {
        match request.target().strip_prefix("/artifactory") {
            Some(path) => pass_on_to(path, request, conn),
            None => redirect(conn, &format!("/artifactory{}", request.target())),
        }
    })?;
    site.clients.pull()
}
