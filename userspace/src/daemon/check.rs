//! Finds out whether a route's port leads to its listeners, and opens new ones if it does not.
//!
//! Two self-tests tell that. One dials the routed port, as a runtime does. The other dials the
//! listener's port at the unspecified address, which no instance's program redirects.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::takeover::{Probe, ProbeResult};
use crate::{
    problem::Problem,
    redirect::RedirectMethod,
    route::{Mode, Scheme},
    serve::{Frontend, Listener, SelfTestResult, Workers, self_test},
    upstream::{Freshness, Network},
};

/// How many self-tests a bound port gets. Two instances that bind share the port, and the kernel gives
/// each connection to either, so ten tests miss one of them once in a thousand checks.
const TESTS_OF_A_SHARED_PORT: usize = 10;

/// How long a check waits for DNS in direct mode. The next check follows about as soon, and the kernel
/// keeps the old endpoints meanwhile.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// What the checks of all routes share.
#[derive(Clone)]
pub struct CheckContext {
    pub method: RedirectMethod,
    pub workers: Arc<Workers>,
    pub network: Arc<Network>,
}

/// What a route's earlier checks have learnt.
#[derive(Clone, Copy, Default)]
pub struct CheckHistory {
    /// Whether the last check passed and found no other instance, so that one test is enough.
    is_routine: bool,
    /// Some nodes block IPv6 on loopback, so a lack of IPv6 is reported only where it has worked.
    has_had_ipv6: bool,
}

/// One check of one route. It owns all that it needs, so it can run beside the control loop.
pub struct Check {
    pub context: CheckContext,
    pub frontend: Arc<Frontend>,
    /// The addresses of the route's listeners, IPv4 first.
    pub listening: Vec<SocketAddr>,
    pub history: CheckHistory,
    /// Whether the kernel is meant to send the port's connections to the listeners.
    pub is_taken: bool,
    /// For a shared port, if it is time to find out again who should serve it.
    pub probe: Option<Probe>,
}

/// What a check gives back to the control loop.
pub struct CheckResult {
    /// Listeners to take the place of the route's.
    pub opened: Option<Vec<Listener>>,
    pub outcome: CheckOutcome,
    /// Where the kernel is to send connections in direct mode. `None` if that is not known now.
    pub direct: Option<Vec<SocketAddr>>,
    pub history: CheckHistory,
    pub probed: Option<ProbeResult>,
}

/// Whether a route's port leads to towline.
#[derive(Debug, PartialEq)]
pub enum CheckOutcome {
    Works,
    /// The route works over IPv4 alone.
    LostIpv6,
    /// The new listeners receive. The kernel is yet to send connections there.
    Opened,
    Fails(Problem),
    /// Descriptors are too short to tell, so the route stays as it is.
    Unknown,
}

impl Check {
    pub async fn run(mut self) -> CheckResult {
        let mut opened = None;
        let outcome = self
            .judge(&mut opened)
            .await
            .unwrap_or_else(CheckOutcome::Fails);
        self.history.is_routine &= outcome == CheckOutcome::Works;
        let probed = match self.probe.take() {
            Some(probe) => Some(Box::pin(probe.run()).await),
            None => None,
        };
        CheckResult {
            probed,
            opened,
            outcome,
            direct: self.direct_endpoints().await,
            history: self.history,
        }
    }

    async fn judge(&mut self, opened: &mut Option<Vec<Listener>>) -> Result<CheckOutcome, Problem> {
        if !self.listening.is_empty() && self.context.workers.shortage().is_some() {
            return Ok(CheckOutcome::Unknown);
        }
        match self.context.method {
            RedirectMethod::Bind => self.judge_bound(opened).await,
            RedirectMethod::Ebpf {
                redirects_this_process,
            } => self.judge_redirected(redirects_this_process, opened).await,
        }
    }

    async fn judge_bound(
        &mut self,
        opened: &mut Option<Vec<Listener>>,
    ) -> Result<CheckOutcome, Problem> {
        if self.listening.is_empty() {
            *opened = Some(self.listen()?);
        }
        if self.history.is_routine && self.test(self.routed()).await == SelfTestResult::Ours {
            return Ok(CheckOutcome::Works);
        }
        let bound = past_programs(self.routed());
        let test_many = || join_all((0..TESTS_OF_A_SHARED_PORT).map(|_| self.test(bound)));
        let mut results = test_many().await;
        if !results.iter().all(|result| is_towline(*result)) {
            results = test_many().await;
        }
        self.history.is_routine = results.iter().all(|result| *result == SelfTestResult::Ours);
        match results.iter().find(|result| !is_towline(**result)) {
            None => self.judge_routed_port().await,
            Some(SelfTestResult::Unknown) => Ok(CheckOutcome::Unknown),
            Some(SelfTestResult::NoResponse) => Err(self.frozen()),
            Some(_) => Err(Problem::new(
                format!(
                    "{} is bound but receives nothing, because a NAT rule diverts it, as \
                     kube-proxy's iptables mode and OVN do",
                    self.routed()
                ),
                "only --redirect ebpf works there",
            )),
        }
    }

    async fn judge_redirected(
        &mut self,
        redirects_this_process: bool,
        opened: &mut Option<Vec<Listener>>,
    ) -> Result<CheckOutcome, Problem> {
        let reach = self.reach(&self.listening.clone()).await;
        match reach {
            Reach::Unknown => return Ok(CheckOutcome::Unknown),
            Reach::Full => {}
            Reach::Ipv4Alone | Reach::None => {
                let listeners = self.listen()?;
                let addresses: Vec<_> = listeners.iter().map(|one| one.address).collect();
                match (reach, self.reach(&addresses).await) {
                    (_, Reach::Full) | (Reach::None, Reach::Ipv4Alone) => {
                        *opened = Some(listeners);
                        return Ok(CheckOutcome::Opened);
                    }
                    (Reach::Ipv4Alone, _) => return Ok(CheckOutcome::LostIpv6),
                    _ => {
                        let remedy = "look for a firewall rule that diverts loopback ports";
                        return Err(Problem::new(
                            "its private listener receives nothing",
                            remedy,
                        ));
                    }
                }
            }
        }
        if redirects_this_process && self.is_taken {
            self.judge_routed_port().await
        } else {
            Ok(CheckOutcome::Works)
        }
    }

    /// Tests the port that runtimes dial. The route's listener receives, but another program on the
    /// connect hook may take that port's connections first.
    async fn judge_routed_port(&self) -> Result<CheckOutcome, Problem> {
        match self.test_twice(self.routed(), is_towline).await {
            SelfTestResult::NoResponse => Err(self.frozen()),
            SelfTestResult::NoConnection => Err(Problem::new(
                format!(
                    "connections to {} fail, though its listener receives",
                    self.routed()
                ),
                "see the log of any other towline on this node, and other programs on the connect hook",
            )),
            SelfTestResult::Unknown => Ok(CheckOutcome::Unknown),
            SelfTestResult::OtherServer => Err(Problem::new(
                format!(
                    "connections to {} reach a server that is no towline, so its pulls get neither \
                     the route's TLS nor its trust",
                    self.routed()
                ),
                "look for another program on the connect hook with `bpftool cgroup tree`, such as a \
                 CNI's socket load balancer, and attach towline below it with --cgroup",
            )),
            SelfTestResult::Ours | SelfTestResult::AnotherTowline => Ok(CheckOutcome::Works),
        }
    }

    /// Tests over which IP versions these private listeners receive.
    async fn reach(&mut self, listeners: &[SocketAddr]) -> Reach {
        let is_ours = |result| result == SelfTestResult::Ours;
        let Some(&ipv4) = listeners.first() else {
            return Reach::None;
        };
        match self.test_twice(past_programs(ipv4), is_ours).await {
            SelfTestResult::Ours => {}
            SelfTestResult::Unknown => return Reach::Unknown,
            _ => return Reach::None,
        }
        let is_first_opening = self.listening.is_empty();
        if !self.history.has_had_ipv6 && !is_first_opening {
            return Reach::Full;
        }
        let result = match listeners.get(1) {
            Some(&ipv6) => self.test_twice(past_programs(ipv6), is_ours).await,
            None => SelfTestResult::NoConnection,
        };
        self.history.has_had_ipv6 |= is_ours(result);
        if is_ours(result) || is_first_opening {
            Reach::Full
        } else {
            Reach::Ipv4Alone
        }
    }

    fn listen(&self) -> Result<Vec<Listener>, Problem> {
        let CheckContext {
            method,
            workers,
            network,
        } = &self.context;
        let is_routed = |port| network.routed.read().contains(&port);
        let serve = |socket| {
            Listener::serve(socket, self.frontend.clone(), workers.clone())
                .map_err(|error| Problem::caused_by(format!("cannot listen: {error}")))
        };
        method
            .listen(self.routed().port(), is_routed)?
            .into_iter()
            .map(serve)
            .collect()
    }

    async fn direct_endpoints(&self) -> Option<Vec<SocketAddr>> {
        let route_state = &self.frontend.route_state;
        let snapshot = route_state.snapshot();
        if snapshot.policy.mode != Mode::Direct
            || snapshot.registry.backend.origin.scheme != Scheme::Http
        {
            return Some(Vec::new());
        }
        let lookup = snapshot.registry.addresses(Freshness::Urgent);
        let mut found = timeout(LOOKUP_TIMEOUT, lookup)
            .await
            .ok()?
            .unwrap_or_default();
        route_state.narrow_for_direct_mode(&mut found);
        Some(
            found
                .iter()
                .filter_map(|address| address.endpoint)
                .collect(),
        )
    }

    fn routed(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.frontend.route_state.port).into()
    }

    async fn test(&self, address: SocketAddr) -> SelfTestResult {
        let result = self_test(address, &self.frontend).await;
        if !is_towline(result) {
            let route = self.frontend.route_state.port;
            tracing::debug!(route, "a self-test to {address} ended with {result:?}");
        }
        result
    }

    /// Repeats a failed test once, since the node may have been busy or another instance just closing.
    async fn test_twice(
        &self,
        address: SocketAddr,
        is_good: impl Fn(SelfTestResult) -> bool,
    ) -> SelfTestResult {
        let first = self.test(address).await;
        if is_good(first) {
            first
        } else {
            self.test(address).await
        }
    }

    fn frozen(&self) -> Problem {
        Problem::new(
            format!(
                "connections to {} are taken and never answered, as by another towline that is frozen",
                self.routed()
            ),
            "kill that process, or delete its pod with --grace-period 1",
        )
    }
}

/// Over which IP versions a route's private listeners receive.
#[derive(Clone, Copy)]
enum Reach {
    /// Over IPv4, and over IPv6 if that has ever worked.
    Full,
    Ipv4Alone,
    None,
    Unknown,
}

fn is_towline(result: SelfTestResult) -> bool {
    matches!(
        result,
        SelfTestResult::Ours | SelfTestResult::AnotherTowline
    )
}

/// An address that reaches this listener's port without being redirected. No instance's program
/// matches the unspecified address, and the kernel takes that for loopback.
fn past_programs(listener: SocketAddr) -> SocketAddr {
    let unspecified: IpAddr = if listener.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    (unspecified, listener.port()).into()
}
