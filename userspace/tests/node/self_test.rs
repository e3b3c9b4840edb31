//! A route is checked for as long as it serves.

use crate::support::*;

#[test]
fn a_route_moves_off_a_port_that_a_later_rule_diverts() -> Result<()> {
    let rig = Rig::new()?;
    let (script, stranger) = (
        says(&rig, "far")?,
        std::net::TcpListener::bind("127.0.0.1:80")?,
    );
    let _stranger = Script::serve(stranger, |_, _, conn| conn.reply("200 OK", "stranger"))?;
    let towline = run_for(&script, "")?;
    for (ip, tool, action) in [
        ("127.0.0.1", "iptables -t nat", "DNAT --to 10.99.0.2:9"),
        ("127.0.0.1", "iptables -t nat", "REDIRECT --to-ports 80"),
        ("[::1]", "ip6tables", "REJECT --reject-with tcp-reset"),
    ] {
        let port = eventually(
            5,
            "one listener",
            || match private_ports(&towline, ip)?[..] {
                [port] => Ok(port),
                _ => bail!("there are more"),
            },
        )?;
        rig.node.sh(&format!(
            "{tool} -A OUTPUT -p tcp --dport {port} -j {action}"
        ))?;
        eventually(20, "the move", || {
            check!(!private_ports(&towline, ip)?.contains(&port))
        })?;
        assert_eq!(ask(&format!("{ip}:31999"), "GET /")?.text(), "far");
    }
    towline.await_log(&["stopped receiving", "has moved"])?;
    // No self-test has been counted, or has reached the registry.
    assert_eq!(
        (
            towline.metric("kernel_redirects_total")?,
            script.seen().len()
        ),
        (3, 3)
    );
    await_all_clear(&towline)
}

#[test]
fn a_route_with_no_port_to_move_to_is_failing_until_the_rule_goes() -> Result<()> {
    let rig = Rig::new()?;
    let towline = run_for(&says(&rig, "far")?, "")?;
    ask(ROUTED, "GET /v2/")?.expect(200)?;
    let rule = "OUTPUT -o lo -p tcp --syn -j REJECT --reject-with tcp-reset";
    rig.node.sh(&format!("iptables -A {rule}"))?;
    await_unready(
        &towline,
        &["route 31999", "receives nothing", "firewall rule"],
    )?;
    assert_eq!(route_status(&towline)?["health"], "failing");

    rig.node
        .sh(&format!("iptables -D {rule}; ip6tables -A {rule}"))?;
    await_warning(&towline, &["[::1] no longer receives"])?;
    towline.admin("/readyz")?;
    ask(ROUTED, "GET /v2/")?.expect(200)?;

    // Where IPv6 has never worked, nobody misses it.
    towline.stop()?;
    await_all_clear(&run_for(&says(&rig, "far")?, "")?)
}

#[test]
fn a_route_whose_port_leads_to_another_server_is_failing() -> Result<()> {
    let rig = Rig::new()?;
    let script = says(&rig, "far")?;
    let other = std::net::TcpListener::bind("127.0.0.1:80")?;
    let _other = Script::serve(other, |_, _, conn| {
        conn.reply("200 OK", "this is towline, on port 80")
    })?;
    // A stopped instance whose listener is diverted stands in for a foreign program on the hook.
    let first = run_for(&script, "")?;
    let towline = run_for(&script, "")?;
    first.signal(nix::sys::signal::Signal::SIGSTOP)?;
    let port = private_ports(&first, "127.0.0.1")?[0];
    rig.node.sh(&format!(
        "iptables -t nat -A OUTPUT -p tcp --dport {port} -j REDIRECT --to-ports 80"
    ))?;

    await_unready(
        &towline,
        &["route 31999", "a server that is no towline", "bpftool"],
    )?;
    assert_eq!(route_status(&towline)?["health"], "failing");
    drop(first);
    await_all_clear(&towline)?;
    assert_eq!(ask(ROUTED, "GET /")?.text(), "far");
    Ok(())
}
