//! Egress proxies, with the registry out of the node's own reach.

use super::table::{Site, Table, serve};
use crate::support::*;

const IP: &str = "10.99.0.4";

#[test]
fn each_kind_of_proxy() -> Result<()> {
    let (rig, ca, mut table) = (Rig::new()?, Pair::authority("Corp CA")?, Table::default());
    let pair = ca.issue(FAR_NAMES)?;
    let _servers = [
        serve(&rig, "10.99.0.2:5000", Some(&pair), "")?,
        serve(&rig, "10.99.0.2:5001", None, "")?,
        serve(&rig, "10.99.0.3:80", None, "")?,
        rig.far.run(|| proxies::http(IP, ""))?,
        rig.far.run(|| proxies::https(IP, &pair))?,
        rig.far.run(|| proxies::socks(IP))?,
    ];
    rig.far.sh(
        "iptables -A INPUT -i eth0 -p tcp --dport 5000:5001 -j REJECT --reject-with tcp-reset",
    )?;
    let via = |proxy: &str| {
        anyhow::Ok(Site {
            variables: vec![("HTTPS_PROXY", proxy.into())],
            ..Site::new("https://10.99.0.2:5000", &ca)?
        })
    };
    let roots = ca.cert.display().to_string();
    for proxy in [
        "http://ann:hunter-2@10.99.0.4:3128/some/path",
        "ann:hunter%2d2@10.99.0.4:3128",
        "https://ann:hunter-2@10.99.0.4:3129",
        "socks5://ann:hunter-2@10.99.0.4",
    ] {
        table.both_work(proxy, via(proxy)?);
        let plain = Site {
            variables: vec![
                ("HTTP_PROXY", proxy.into()),
                ("SSL_CERT_FILE", roots.clone()),
            ],
            ..Site::new("http://10.99.0.2:5001", &ca)?
        };
        table.both_work(&format!("plain HTTP by {proxy}"), plain);
    }
    let mut unused = via("http://ann:hunter-2@10.99.0.4:3128")?;
    unused
        .variables
        .push(("HTTP_PROXY", "socks4://a:hunter@b:port".into()));
    table.both_work("a variable that is not used", unused);

    for (proxy, says) in [
        (
            "https://ann:hunter-3@10.99.0.4:3129",
            "check the credentials",
        ),
        ("socks5://ann:hunter-3@10.99.0.4", "refused the login"),
        ("socks5://10.99.0.4", "requires a login"),
        (
            "https://ann:hunter-2@10.99.0.3:80",
            "the proxy 10.99.0.3:80 does not speak TLS",
        ),
    ] {
        table.both_fail(proxy, via(proxy)?, &[says]);
    }
    let stranger = Pair::authority("Stranger")?.issue(FAR_NAMES)?;
    let _untrusted = rig.far.run(|| proxies::https("10.99.0.3", &stranger))?;
    table.both_fail(
        "an untrusted proxy",
        via("https://10.99.0.3:3129")?,
        &["the proxy 10.99.0.3:3129", "\"Stranger\""],
    );

    let strict = format!(
        "OPENSSL-LISTEN:3130,fork,cert={},key={},cafile={roots}",
        pair.cert.display(),
        pair.key.display()
    );
    let mut socat = cmd!("socat", strict, "TCP:10.99.0.4:3128");
    let _strict = rig
        .far
        .run(|| Process::serve(&mut socat, "10.99.0.4:3130"))?;
    let mut site = via("https://ann:hunter-2@10.99.0.4:3130")?;
    site.identity = Some(pair);
    table.both_work("a proxy that wants the client certificate", site);

    let windows = rig.script(|_, request, conn| match request.header("user-agent") {
        Some(_) => conn.reply(
            "407 No\nproxy-authenticate: Negotiate\nproxy-authenticate: NTLM",
            "",
        ),
        None => conn.reply("403 Who are you", ""),
    })?;
    table.both_fail(
        "NTLM",
        via(&format!("ann:hunter-2@{}", windows.address))?,
        &["offers only Negotiate and NTLM"],
    );
    table.finish()
}
