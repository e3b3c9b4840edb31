//! Prometheus metrics. Label values are ports and fixed words, never text from a request.

use std::{
    collections::HashSet,
    fmt::Write,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type ByRoute<M> = Family<[(&'static str, u16); 1], M>;
type Labels = Vec<(&'static str, String)>;

#[derive(Clone, PartialEq, Eq, Hash, Debug, prometheus_client::encoding::EncodeLabelSet)]
struct RequestLabels {
    route: u16,
    kind: &'static str,
    status: u16,
}

pub struct Metrics {
    registry: Registry,
    requests: Family<RequestLabels, Counter>,
    response_bytes: ByRoute<Counter>,
    request_bytes: ByRoute<Counter>,
    first_byte: ByRoute<Histogram>,
    blob_duration: ByRoute<Histogram>,
    in_flight: ByRoute<Gauge>,
    failures: ByRoute<Counter>,
    failing: ByRoute<Gauge>,
    resumes: ByRoute<Counter>,
    retries: ByRoute<Counter>,
    held: ByRoute<Counter>,
    endpoints: ByRoute<Gauge>,
    redirects: Family<Labels, Counter>,
    read_ahead_requests: Family<Labels, Counter>,
    read_ahead_bytes: Family<Labels, Counter>,
    expiry: Family<Labels, Gauge>,
    reloads: Family<[(&'static str, &'static str); 2], Counter>,
    pub refused: Counter,
    pub ready: Gauge,
    pub warnings: Gauge,
}

impl Metrics {
    pub fn new(redirect: &'static str) -> Arc<Self> {
        let mut registry = Registry::with_prefix("towline");
        macro_rules! register {
            ($name:literal, $help:literal) => {
                register!($name, $help, Default::default())
            };
            ($name:literal, $help:literal, $metric:expr) => {
                registered(&mut registry, $name, $help, $metric)
            };
        }
        let build: Family<[(&str, &str); 2], Gauge> = register!(
            "build_info",
            "Always 1; the labels give the version and redirect mode"
        );
        build
            .get_or_create(&[("version", crate::VERSION), ("redirect", redirect)])
            .set(1);
        let metrics = Self {
            requests: register!("requests", "Requests answered, by kind and status"),
            response_bytes: register!("response_bytes", "Body bytes sent to clients"),
            request_bytes: register!("request_bytes", "Body bytes sent to the registry"),
            first_byte: register!(
                "first_byte_seconds",
                "Time from a request to the head of its response",
                ByRoute::<Histogram>::new_with_constructor(|| buckets(0.001))
            ),
            blob_duration: register!(
                "blob_duration_seconds",
                "Time from a blob request to the end of its body",
                ByRoute::<Histogram>::new_with_constructor(|| buckets(0.025))
            ),
            in_flight: register!("requests_in_flight", "Requests being served"),
            failures: register!(
                "failures",
                "Requests that failed or were cut short, by towline or a server"
            ),
            failing: register!(
                "route_failing",
                "Whether `towline status` shows the route as failing"
            ),
            resumes: register!("resumes", "Broken or stalled bodies that were resumed"),
            retries: register!("retries", "Attempts after the first to reach an upstream"),
            held: register!(
                "held_requests",
                "Requests that had to wait for the registry"
            ),
            endpoints: register!("endpoints", "Ready endpoints of a route's Service"),
            redirects: register!(
                "kernel_redirects",
                "Connections that the eBPF program redirected"
            ),
            read_ahead_requests: register!(
                "read_ahead_requests",
                "Requests that were made early, by whether a client used the answer"
            ),
            read_ahead_bytes: register!("read_ahead_bytes", "Body bytes of those requests"),
            expiry: register!(
                "certificate_expiry_timestamp_seconds",
                "When a route's certificate expires; for a CA bundle, the last one in it"
            ),
            reloads: register!("reloads", "Changes to the config file or trust files"),
            refused: register!("refused_connections", "Connections refused at the limit"),
            ready: register!("ready", "Whether this instance is ready"),
            warnings: register!("warnings", "Warnings that `towline status` shows"),
            registry,
        };
        // A series that starts at 1 is invisible to `increase`.
        for kind in ["config", "trust"] {
            for result in ["success", "failure"] {
                metrics
                    .reloads
                    .get_or_create_owned(&[("kind", kind), ("result", result)]);
            }
        }
        Arc::new(metrics)
    }

    pub fn count_reload(&self, kind: &'static str, succeeded: bool) {
        let result = if succeeded { "success" } else { "failure" };
        self.reloads
            .get_or_create(&[("kind", kind), ("result", result)])
            .inc();
    }

    pub fn route(self: &Arc<Self>, port: u16) -> RouteMetrics {
        let route = [("route", port)];
        RouteMetrics {
            port,
            response_bytes: self.response_bytes.get_or_create_owned(&route),
            request_bytes: self.request_bytes.get_or_create_owned(&route),
            first_byte: self.first_byte.get_or_create_owned(&route),
            blob_duration: self.blob_duration.get_or_create_owned(&route),
            in_flight: self.in_flight.get_or_create_owned(&route),
            failures: self.failures.get_or_create_owned(&route),
            failing: self.failing.get_or_create_owned(&route),
            resumes: self.resumes.get_or_create_owned(&route),
            retries: self.retries.get_or_create_owned(&route),
            held: self.held.get_or_create_owned(&route),
            request_series: Mutex::new(Some(HashSet::new())),
            read_ahead: OnceLock::new(),
            all: self.clone(),
        }
    }

    /// The metrics in Prometheus's text format.
    ///
    /// The library writes `OpenMetrics`, where a counter is declared without its `_total`. A reader
    /// of the older format, such as promtool, would take those series for undeclared.
    pub fn encode(&self) -> String {
        let mut open = String::new();
        let _ = prometheus_client::encoding::text::encode_registry(&mut open, &self.registry);
        let counters: HashSet<&str> = open
            .lines()
            .filter_map(|l| l.strip_prefix("# TYPE ")?.strip_suffix(" counter"))
            .collect();
        let mut text = String::with_capacity(open.len());
        for line in open.lines() {
            let _ = match line
                .strip_prefix("# ")
                .map(|rest| rest.splitn(3, ' ').collect::<Vec<_>>())
                .as_deref()
            {
                Some([word, name, rest]) if counters.contains(name) => {
                    writeln!(text, "# {word} {name}_total {rest}")
                }
                _ => writeln!(text, "{line}"),
            };
        }
        text
    }
}

fn registered<M: prometheus_client::registry::Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn buckets(first: f64) -> Histogram {
    Histogram::new(exponential_buckets(first, 4.0, 9))
}

/// One route's series, looked up once so that the data path only adds to them.
pub struct RouteMetrics {
    all: Arc<Metrics>,
    port: u16,
    /// `None` once retired.
    request_series: Mutex<Option<HashSet<RequestLabels>>>,
    read_ahead: OnceLock<Arc<ReadAheadMetrics>>,
    pub response_bytes: Counter,
    pub request_bytes: Counter,
    pub first_byte: Histogram,
    pub blob_duration: Histogram,
    pub in_flight: Gauge,
    pub failures: Counter,
    pub failing: Gauge,
    pub resumes: Counter,
    pub retries: Counter,
    pub held: Counter,
}

/// Counters for what was used, and then for what was wasted.
#[derive(Default)]
pub struct ReadAheadMetrics {
    requests: [Counter; 2],
    bytes: [Counter; 2],
}

const READ_AHEAD_RESULTS: [&str; 2] = ["used", "wasted"];

impl ReadAheadMetrics {
    pub fn count(&self, was_used: bool, bytes: u64) {
        let result = usize::from(!was_used);
        self.requests[result].inc();
        self.bytes[result].inc_by(bytes);
    }
}

impl RouteMetrics {
    /// Its series appear with a route's first read ahead.
    pub fn read_ahead(&self) -> Arc<ReadAheadMetrics> {
        let series = |family: &Family<Labels, Counter>| {
            READ_AHEAD_RESULTS
                .map(|result| family.get_or_create_owned(&self.labels("result", result)))
        };
        let create = || {
            Arc::new(ReadAheadMetrics {
                requests: series(&self.all.read_ahead_requests),
                bytes: series(&self.all.read_ahead_bytes),
            })
        };
        self.read_ahead.get_or_init(create).clone()
    }

    pub fn count_request(&self, kind: &'static str, status: u16) {
        let labels = RequestLabels {
            route: self.port,
            kind,
            status,
        };
        if self
            .all
            .requests
            .get(&labels)
            .map(|counter| counter.inc())
            .is_some()
        {
            return;
        }
        if let Some(series) = &mut *self.request_series.lock() {
            self.all.requests.get_or_create(&labels).inc();
            series.insert(labels);
        }
    }

    pub fn set_endpoints(&self, count: Option<usize>) {
        let route = [("route", self.port)];
        match count.and_then(|count| i64::try_from(count).ok()) {
            Some(count) => _ = self.all.endpoints.get_or_create(&route).set(count),
            None => _ = self.all.endpoints.remove(&route),
        }
    }

    /// Copies in a total that the kernel keeps. `mode` is `proxy` or `direct`.
    pub fn set_redirects(&self, mode: &str, total: u64) {
        let counter = self
            .all
            .redirects
            .get_or_create_owned(&self.labels("mode", mode));
        counter.inc_by(total.saturating_sub(counter.get()));
    }

    /// `role` is `ca`, `client` or `node`.
    pub fn set_expiry(&self, role: &str, time: Option<i64>) {
        match time {
            Some(time) => {
                _ = self
                    .all
                    .expiry
                    .get_or_create(&self.labels("role", role))
                    .set(time);
            }
            None => _ = self.all.expiry.remove(&self.labels("role", role)),
        }
    }

    fn labels(&self, name: &'static str, value: &str) -> Labels {
        vec![("route", self.port.to_string()), (name, value.to_owned())]
    }

    /// Removes the series of a route that is gone, since NodePorts may come and go without end.
    pub fn retire(&self) {
        let (all, route) = (&self.all, [("route", self.port)]);
        let series = self.request_series.lock().take();
        for labels in series.iter().flatten() {
            all.requests.remove(labels);
        }
        let counters = [&all.response_bytes, &all.request_bytes, &all.failures];
        for family in counters
            .into_iter()
            .chain([&all.resumes, &all.retries, &all.held])
        {
            family.remove(&route);
        }
        all.first_byte.remove(&route);
        all.blob_duration.remove(&route);
        all.in_flight.remove(&route);
        all.failing.remove(&route);
        all.endpoints.remove(&route);
        for mode in ["proxy", "direct"] {
            all.redirects.remove(&self.labels("mode", mode));
        }
        // A request that is still in flight must not bring these back.
        self.read_ahead.get_or_init(Arc::default);
        for result in READ_AHEAD_RESULTS {
            all.read_ahead_requests
                .remove(&self.labels("result", result));
            all.read_ahead_bytes.remove(&self.labels("result", result));
        }
        for role in ["ca", "client", "node"] {
            self.set_expiry(role, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retired_route_leaves_no_series() {
        let metrics = Metrics::new("ebpf");
        let route = metrics.route(31999);
        route.count_request("blob", 200);
        route.set_endpoints(Some(2));
        route.read_ahead().count(true, 1);
        route.set_redirects("proxy", 3);
        route.set_expiry("ca", Some(1));
        let text = metrics.encode();
        assert!(
            text.contains("# TYPE towline_requests_total counter\n"),
            "{text}"
        );
        assert!(
            text.contains(r#"towline_requests_total{route="31999",kind="blob",status="200"} 1"#)
        );

        route.retire();
        route.count_request("blob", 404);
        assert!(!metrics.encode().contains("31999"), "{}", metrics.encode());
    }
}
