//! Tables of decisions under the default terms: a hold of 20 s, 5 s until a silent endpoint is
//! overtaken, and 250 ms until the next address is dialled.

use super::*;
use crate::{
    forward::{
        fetch::{
            attempts::RetryPolicy,
            simulation::{address, error, header_map, ms},
        },
        protocol::target::Server,
        state::outage::Hold,
    },
    route::Policy,
};

/// Something that happened at a time in milliseconds, to a host.
#[derive(Clone, Copy, Debug)]
enum Fact {
    Connecting(u64, u8),
    Asked(u64, u8),
    Failed(u64, u8, ErrorKind),
    /// With a `Retry-After` in seconds, or zero for none.
    Busy(u64, u8, u64),
    Silent(u8),
    /// The Service's endpoints change to host 9 alone.
    Replaced(u64),
    /// This host redirects to another server, with the same addresses.
    Redirected(u64, u8),
}

use ErrorKind::{Permanent, Unreachable, Unroutable};
use Fact::{Asked, Busy, Connecting, Failed, Redirected, Replaced, Silent};

fn attempts(start: Instant, hold: Hold, hosts: &[u8], facts: &[Fact]) -> Attempts {
    let retry_policy = RetryPolicy::new(&Policy::default(), hold);
    let mut attempts = Attempts::new(
        Server::Registry,
        retry_policy,
        start,
        fastrand::Rng::with_seed(1),
    );
    let addresses: Vec<_> = hosts.iter().copied().map(address).collect();
    attempts.found(addresses.clone());
    for &fact in facts {
        match fact {
            Connecting(at, host) => attempts.connecting(address(host), start + ms(at)),
            Asked(at, host) => drop(attempts.asking(address(host), false, start + ms(at))),
            Failed(at, host, kind) => {
                attempts.failed(
                    address(host),
                    error(kind, &format!("{kind:?}")),
                    start + ms(at),
                );
            }
            Busy(at, host, seconds) => {
                let retry_after = (seconds > 0).then(|| Duration::from_secs(seconds));
                attempts.busy(address(host), retry_after, start + ms(at));
            }
            Silent(host) => attempts.silent(address(host), error(ErrorKind::Interrupted, "silent")),
            Replaced(at) => {
                attempts.found(vec![address(9)]);
                attempts.drop_departed(start + ms(at));
            }
            Redirected(at, host) => {
                attempts.redirected(address(host), Server::Realm, start + ms(at));
                attempts.found(addresses.clone());
            }
        }
    }
    attempts
}

fn decide(hold: Hold, hosts: &[u8], facts: &[Fact], now: u64) -> String {
    let start = Instant::now();
    match next(
        Outcome::NoAnswer,
        &attempts(start, hold, hosts, facts),
        start + ms(now),
    ) {
        Decision::NextAddress(address) => format!("try {}", &address.to_string()[7..8]),
        Decision::WaitUntil(wake) => format!("wait until {}", (wake - start).as_millis()),
        Decision::Fail(error) => format!("fail as {:?}: {}", error.kind, error.problem),
        other => format!("{other:?}"),
    }
}

type Row<'a> = (&'a [u8], &'a [Fact], u64, &'a str);

fn check(hold: Hold, rows: &[Row]) {
    for (hosts, facts, now, expected) in rows {
        assert_eq!(
            decide(hold, hosts, facts, *now),
            *expected,
            "{facts:?} at {now}"
        );
    }
}

#[test]
fn connects_are_staggered() {
    check(
        Hold::Full,
        &[
            (&[1, 2], &[], 0, "try 1"),
            (&[1, 2], &[Connecting(0, 1)], 100, "wait until 250"),
            (&[1, 2], &[Connecting(0, 1)], 250, "try 2"),
            (&[1, 2], &[Failed(5, 1, Unreachable)], 5, "try 2"),
            (&[1], &[Connecting(0, 1)], 19_900, "wait until 20000"),
            // One that starts late still gets time to tell its own cause.
            (&[1], &[Connecting(19_900, 1)], 22_800, "wait until 22900"),
            // One that refuses is tried again while another hangs.
            (
                &[1, 2],
                &[Failed(0, 1, Unreachable), Connecting(0, 2)],
                250,
                "try 1",
            ),
        ],
    );
}

#[test]
fn each_endpoint_is_asked_once_and_a_silent_one_is_overtaken() {
    check(
        Hold::Full,
        &[
            (&[1], &[Asked(0, 1)], 25_000, "wait until 26000"),
            (&[1], &[Asked(0, 1)], 299_500, "wait until 300000"),
            (&[1, 2], &[Asked(0, 1)], 4_500, "wait until 5000"),
            (&[1, 2], &[Asked(0, 1)], 5_000, "try 2"),
            (&[1, 2], &[Asked(0, 1)], 60_000, "try 2"),
            (
                &[1, 2],
                &[Asked(0, 1), Asked(5_000, 2)],
                10_000,
                "wait until 11000",
            ),
            (
                &[1, 2],
                &[Asked(0, 1), Failed(5_000, 2, Unreachable)],
                6_000,
                "try 2",
            ),
            (
                &[1, 2],
                &[Asked(0, 1), Failed(5_000, 2, Unreachable)],
                20_000,
                "wait until 21000",
            ),
            (&[1], &[Silent(1)], 1_000, "fail as Interrupted: silent"),
            // An endpoint that has left holds up nobody, and has one more hold to answer in.
            (&[1], &[Asked(0, 1), Replaced(100)], 100, "try 9"),
            (
                &[1],
                &[Asked(0, 1), Replaced(100), Failed(100, 9, Permanent)],
                20_000,
                "wait until 20100",
            ),
            (&[1], &[Connecting(0, 1), Replaced(100)], 100, "try 9"),
        ],
    );
}

#[test]
fn a_server_that_is_away_is_waited_for_within_the_hold() {
    check(
        Hold::Full,
        &[
            (&[], &[], 1_000, "wait until 1250"),
            (&[], &[], 19_900, "wait until 20000"),
            (&[1], &[Failed(0, 1, Unreachable)], 25, "try 1"),
            (&[1], &[Failed(0, 1, Unroutable)], 25, "try 1"),
            (
                &[1],
                &[Failed(0, 1, Unreachable)],
                20_000,
                "fail as Unreachable: Unreachable",
            ),
            (
                &[1, 2],
                &[Failed(0, 1, Unreachable)],
                20_000,
                "fail as Unreachable: Unreachable",
            ),
            (
                &[1],
                &[Failed(0, 1, Permanent)],
                0,
                "fail as Permanent: Permanent",
            ),
            (
                &[1, 2],
                &[Failed(0, 1, Unroutable), Failed(0, 2, Permanent)],
                0,
                "fail as Permanent: Permanent",
            ),
            (
                &[1, 2],
                &[Failed(0, 1, Permanent), Failed(0, 2, Unreachable)],
                25,
                "try 2",
            ),
            (
                &[1, 2],
                &[Failed(0, 1, Permanent), Failed(0, 2, Unreachable)],
                20_000,
                "fail as Unreachable: Unreachable, and Permanent",
            ),
        ],
    );
}

#[test]
fn a_busy_server_is_waited_out_and_has_the_last_word() {
    check(
        Hold::Full,
        &[
            (&[1, 2], &[Busy(0, 1, 0)], 0, "try 2"),
            (&[1, 2], &[Busy(0, 1, 0)], 500, "try 2"),
            (&[1], &[Busy(0, 1, 0)], 100, "try 1"),
            (&[1], &[Busy(0, 1, 4)], 3_700, "wait until 3950"),
            (&[1], &[Busy(0, 1, 4)], 5_000, "try 1"),
            (&[1], &[Busy(0, 1, 19)], 19_900, "try 1"),
            (&[1], &[Busy(0, 1, 20)], 0, "Deliver"),
            (&[1, 2], &[Busy(0, 1, 20)], 0, "try 2"),
            (&[1], &[Busy(19_950, 1, 0)], 20_000, "Deliver"),
            (
                &[1, 2],
                &[Busy(0, 1, 0), Failed(0, 2, Unreachable)],
                20_000,
                "Deliver",
            ),
        ],
    );
}

#[test]
fn a_request_that_is_not_held_tries_each_address_once() {
    check(
        Hold::OneTry(ms(300)),
        &[
            (&[1, 2], &[Failed(0, 1, Unreachable)], 0, "try 2"),
            (
                &[1],
                &[Failed(0, 1, Unreachable)],
                100,
                "fail as Unreachable: Unreachable",
            ),
            (&[1], &[Busy(0, 1, 0)], 0, "Deliver"),
            (&[1], &[Asked(0, 1)], 25_000, "wait until 26000"),
        ],
    );
}

#[test]
fn after_a_redirect_a_retry_starts_from_the_registry() {
    check(
        Hold::Full,
        &[
            (
                &[1, 2],
                &[Redirected(0, 1), Failed(0, 1, Unreachable)],
                100,
                "try 2",
            ),
            (
                &[1],
                &[Redirected(0, 1), Failed(0, 1, Unreachable)],
                100,
                "StartOver",
            ),
            (
                &[1, 2],
                &[
                    Redirected(0, 1),
                    Failed(0, 1, Unreachable),
                    Connecting(0, 2),
                ],
                250,
                "try 1",
            ),
            // What the registry's addresses did says nothing of the next server's.
            (
                &[1, 2],
                &[Failed(0, 1, Permanent), Redirected(0, 2)],
                0,
                "try 1",
            ),
            // The time for which the registry thought about its redirect is not the hold's.
            (
                &[1],
                &[
                    Asked(0, 1),
                    Redirected(25_000, 1),
                    Failed(25_000, 1, Unreachable),
                ],
                44_000,
                "StartOver",
            ),
        ],
    );
}

#[test]
fn only_so_many_silent_endpoints_are_asked() {
    let hosts: Vec<u8> = (1..=17).collect();
    let facts: Vec<_> = (1..=16).map(|host| Asked(0, host)).collect();
    assert_eq!(
        decide(Hold::Full, &hosts, &facts, 9_000),
        "wait until 10000"
    );
    assert_eq!(decide(Hold::Full, &hosts, &facts[1..], 9_000), "try 1");
}

#[test]
fn an_answer_is_delivered_unless_it_says_not_now() {
    let now = Instant::now();
    for (is_mid_body, waited_out) in [
        (false, &[429, 502, 503, 504][..]),
        (true, &[429, 500, 502, 503, 504]),
    ] {
        let mut attempts = attempts(now, Hold::Full, &[1], &[Busy(0, 1, 0)]);
        attempts.retry_policy.is_mid_body = is_mid_body;
        for code in 200..=505 {
            let outcome = Outcome::Answered(StatusCode::from_u16(code).unwrap());
            let is_delivered = next(outcome, &attempts, now) == Decision::Deliver;
            assert_eq!(is_delivered, !waited_out.contains(&code), "{code}");
        }
    }
}

#[test]
fn ten_redirects_are_followed() {
    let now = Instant::now();
    let target = Target::new(Server::Registry, "/");
    let after = |count| {
        let attempts = attempts(now, Hold::Full, &[1], &vec![Redirected(0, 1); count]);
        next(
            Outcome::Redirected(address(1), target.clone()),
            &attempts,
            now,
        )
    };
    assert_eq!(after(9), Decision::Follow(address(1), target.clone()));
    assert!(matches!(after(10), Decision::Fail(error) if error.kind == Permanent));
}

#[test]
fn the_first_to_connect_ends_the_race_and_blames_only_those_with_a_head_start() {
    let start = Instant::now();
    let facts = [Connecting(0, 1), Connecting(250, 2), Connecting(500, 3)];
    let mut attempts = attempts(start, Hold::Full, &[1, 2, 3], &facts);
    assert_eq!(
        attempts.asking(address(2), false, start + ms(600)),
        [address(1)]
    );
    assert_eq!(
        [1, 2, 3].map(|host| attempts.is_running(address(host))),
        [false, true, false]
    );
    assert!(!attempts.has_setbacks());
    attempts.failed(address(2), error(Unreachable, "reset"), start + ms(700));
    assert!(attempts.has_setbacks() && !attempts.is_running(address(2)));
}

#[test]
fn retry_after_is_read_as_seconds_or_as_a_date_on_the_servers_clock() {
    let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:30 GMT").unwrap();
    for (headers, seconds) in [
        ("retry-after: 7", Some(7)),
        ("retry-after: Sun, 06 Nov 1994 08:49:37 GMT", Some(7)),
        (
            "retry-after: Sun, 06 Nov 1994 09:00:07 GMT\ndate: Sun, 06 Nov 1994 09:00:00 GMT",
            Some(7),
        ),
        ("retry-after: Sun, 06 Nov 1994 08:00:00 GMT", None),
        ("retry-after: -1", None),
        ("", None),
    ] {
        assert_eq!(
            retry_after(&header_map(headers), now),
            seconds.map(Duration::from_secs),
            "{headers}"
        );
    }
}
