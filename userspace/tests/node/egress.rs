//! Through a real corporate proxy.

use crate::support::*;

const PROXY: &str = "10.99.0.4:3128";

/// tinyproxy, with the registry out of the node's own reach.
fn behind_proxy(rig: &Rig, extra: &str) -> Result<Process> {
    rig.far
        .sh("iptables -A INPUT -i eth0 -p tcp --dport 5000 -j REJECT --reject-with tcp-reset")?;
    rig.far.run(|| proxies::http("10.99.0.4", extra))
}

fn run_with(flags: &str, variables: &[(&str, &str)]) -> Result<Towline> {
    Towline::start(
        run_command(&format!("--hold-timeout 2s {flags}"))?.envs(variables.iter().copied()),
    )
}

#[test]
fn tls_is_tunnelled_unless_no_proxy_or_the_route_says_otherwise() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let (_registry, _proxy) = (secure.start(&rig)?, behind_proxy(&rig, "")?);
    let url = format!("http://ann:hunter%2D2@{PROXY}");
    let with_override = |proxy: &str| {
        let mut route = secure.route();
        route["proxy"] = proxy.into();
        config_flag(route)
    };
    for (flags, variables, proxied) in [
        (secure.flags(), &[("HTTPS_PROXY", url.as_str())][..], true),
        (
            secure.flags(),
            &[("https_proxy", &url), ("no_proxy", "10.99.0.2:443")],
            true,
        ),
        (
            secure.flags(),
            &[("HTTPS_PROXY", &url), ("NO_PROXY", ".svc,10.99.0.0/24")],
            false,
        ),
        (secure.flags(), &[("HTTP_PROXY", &url)], false),
        (with_override(&url)?, &[("NO_PROXY", "*")], true),
        (with_override("none")?, &[("HTTPS_PROXY", &url)], false),
    ] {
        let _towline = run_with(&flags, variables)?;
        let outcome = if proxied {
            secure.pull("")
        } else {
            expect_failure(503, &["refused the connection"])
        };
        outcome.with_context(|| format!("{flags} {variables:?}"))?;
    }
    Ok(())
}

#[test]
fn blobs_go_both_ways_through_tls_inside_tls_and_through_socks() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let pair = secure.ca.issue(FAR_NAMES)?;
    let _servers = [
        secure.start(&rig)?,
        behind_proxy(&rig, "")?,
        rig.far.run(|| proxies::https("10.99.0.4", &pair))?,
        rig.far.run(|| proxies::socks("10.99.0.4"))?,
    ];
    for (scheme, port) in [("https", 3129), ("socks5h", 1080)] {
        let url = format!("{scheme}://{}@10.99.0.4:{port}", proxies::LOGIN);
        let _towline = run_with(&secure.flags(), &[("HTTPS_PROXY", &url)])?;
        secure.pull("")?;
        clients::push(&secure.image, &format!("{ROUTED}/{scheme}:1")).run()?;
    }
    Ok(())
}

#[test]
fn a_variable_that_no_route_uses_is_a_warning_until_a_redirect_needs_it() -> Result<()> {
    let rig = Rig::new()?;
    let script = rig.script(|_, _, conn| conn.reply("307 On\nlocation: https://10.99.0.3/", ""))?;
    let towline = run_with(
        &format!("--route 31999={}", script.url()),
        &[
            ("HTTPS_PROXY", "socks4://ann:hunter2@proxy"),
            ("SSL_CERT_FILE", "/nonexistent"),
        ],
    )?;
    towline.await_log(&[
        "HTTPS_PROXY: of SOCKS, only version 5",
        "/nonexistent: cannot read it",
    ])?;
    expect_failure(502, &["HTTPS_PROXY", "fix or unset it"])
}

#[test]
fn plain_http_is_handed_to_the_proxy() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    secure.registry.config["http"] = json!({});
    let (_registry, _proxy) = (secure.start(&rig)?, behind_proxy(&rig, "ConnectPort 443")?);
    let _towline = run_with(
        &format!("--route 31999=http://{REGISTRY}"),
        &[("http_proxy", &format!("ann:hunter-2@{PROXY}"))],
    )?;
    secure.pull("")
}

#[test]
fn the_proxys_refusal_is_explained_without_the_password() -> Result<()> {
    let rig = Rig::new()?;
    let _proxy = behind_proxy(&rig, "ConnectPort 443")?;
    for (password, remedy) in [
        ("hunter-3", "check the credentials"),
        ("hunter-2", "allow that host and port"),
    ] {
        let url = format!("http://ann:{password}@{PROXY}");
        let towline = run_with(
            &format!("--route 31999=https://{REGISTRY}"),
            &[("HTTPS_PROXY", &url)],
        )?;
        expect_failure(502, &[PROXY, remedy])?;
        assert!(!(towline.log() + &towline.admin("/status")?).contains("hunter"));
    }
    Ok(())
}

#[test]
fn a_bad_proxy_url_is_an_error_at_start() -> Result<()> {
    let _rig = Rig::new()?;
    let outcome = run_command("--route 1=https://a")?
        .env("https_proxy", "http://ann:hunter2@proxy:port")
        .outcome(&[])?;
    assert_eq!(
        (outcome.code, outcome.stderr.contains("hunter2")),
        (Some(2), false)
    );
    expect_text(&outcome.stderr, &["https_proxy", "port"])
}

#[test]
fn kubectls_proxy_settings_work_for_the_api_server() -> Result<()> {
    let rig = Rig::new()?;
    let proxy = rig.script(|_, _, conn| conn.reply("403 No", ""))?;
    let cluster = json!([{ "name": "c", "cluster": { "server": "https://10.99.0.3:6443" } }]);
    let config = json!({ "clusters": cluster, "contexts": [{ "name": "c", "context": { "cluster": "c" } }], "current-context": "c" });
    let mut command = towline("uninstall", "--kubeconfig")?;
    command
        .arg(scratch::file("kubeconfig", config.to_string())?)
        .env("NO_PROXY", "a.example,,");
    let error = command
        .env("HTTPS_PROXY", format!("ann:hunter2@{}", proxy.address))
        .fails()?;
    assert!(
        error.contains("cannot use the API server") && !error.contains("hunter2"),
        "{error}"
    );
    assert_eq!(proxy.seen()[0].line, "CONNECT 10.99.0.3:6443 HTTP/1.1");
    assert!(proxy.seen()[0].header("user-agent").is_some());
    Ok(())
}
