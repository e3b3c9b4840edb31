//! For whom and for what a route presents its client certificate.

use crate::support::*;

/// nginx, which says whether it was given a certificate. With `verify` as `on`, it refuses a client without one.
fn start(rig: &Rig, verify: &str, redirect: &str, more: &Value) -> Result<(Process, Towline)> {
    let ca = Pair::authority("Corp CA")?;
    let (server, client) = (ca.issue(FAR_NAMES)?, ca.issue("")?);
    let [ca_file, cert, key] = [&ca.cert, &server.cert, &server.key].map(|path| path.display());
    let config = format!(
        "server {{ listen {REGISTRY} ssl; ssl_certificate {cert}; ssl_certificate_key {key}; ssl_verify_client {verify};
           ssl_client_certificate {ca_file}; add_header www-authenticate 'Bearer realm=\"https://{REGISTRY}/service/token\"';
           return 200 $ssl_client_verify; }}"
    );
    let mut route = more.clone();
    route["upstream"] = format!("https://{REGISTRY}").into();
    route["tls"] = json!({ "caFile": ca.cert, "certFile": client.cert, "keyFile": client.key });
    let nginx = rig.far.run(|| xtask::rig::nginx(&config, 1, REGISTRY))?;
    Ok((
        nginx,
        run(&format!("--redirect {redirect} {}", config_flag(route)?))?,
    ))
}

fn get_as(user: u32, url: &str) -> Result<String> {
    let curl =
        format!("setpriv --reuid {user} --clear-groups curl --silent --path-as-is --globoff {url}");
    clients::without_proxy(&mut cmd::words(&curl)).run()
}

#[test]
fn it_is_for_root_and_for_the_registry_api_and_its_token_service() -> Result<()> {
    let rig = Rig::new()?;
    for redirect in ["ebpf", "bind"] {
        let _running = start(&rig, "optional", redirect, &json!({}))?;
        for host in [ROUTED, "[::1]:31999", "[::ffff:127.0.0.1]:31999"] {
            // The requests follow each other, so a connection that was shared among them would show.
            for (user, path, expected) in [
                (0, "/service/token?scope=a", "SUCCESS"),
                (0, "/v2/", "SUCCESS"),
                (1234, "/v2/", "NONE"),
                (1234, "/service/token", "NONE"),
                (0, "/api/v2.0/users", "NONE"),
                (0, "/v2/../api/v2.0/users", "NONE"),
                (0, "/v2/app/tags/list", "SUCCESS"),
            ] {
                assert_eq!(
                    get_as(user, &format!("{host}{path}"))?,
                    expected,
                    "{redirect} {user} {host}{path}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_refusal_names_allow_users_which_lets_more_users_have_it() -> Result<()> {
    let rig = Rig::new()?;
    let ping = |user| get_as(user, &format!("{ROUTED}/v2/"));
    let (nginx, towline) = start(&rig, "on", "ebpf", &json!({ "allowUsers": [1234] }))?;
    assert_eq!(ping(1234)?, "SUCCESS");
    expect_text(
        &ping(1235)?,
        &["answered 400", "add 1235 to the route's `allowUsers`"],
    )?;
    assert_eq!(towline.metric("route_failing")?, 0);
    drop((nginx, towline));

    let _running = start(&rig, "on", "ebpf", &json!({ "allowUsers": "all" }))?;
    check!(ping(1235)? == "SUCCESS")
}
