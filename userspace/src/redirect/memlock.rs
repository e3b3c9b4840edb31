//! Before Linux 5.11, maps and programs count as locked memory.
//!
//! The kernel adds up what all of user 0's processes have loaded, charges each map for its full
//! capacity, and compares the sum with our own limit. That is often 64 KiB, and raising it takes
//! `CAP_SYS_RESOURCE`.

use std::{thread::sleep, time::Duration};

use aya::{EbpfLoader, util::KernelVersion};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::problem::Problem;

/// How many routes fit in maps of one page each.
const FEW_ROUTES: u32 = 15;

const REMEDY: &str = "set the chart's raiseMemlock, or LimitMEMLOCK=infinity for the runtime";

/// What to tell the operator of small maps.
pub fn shortage() -> Problem {
    let cause = format!("the locked-memory limit leaves room for {FEW_ROUTES} routes");
    Problem::new(cause, REMEDY)
}

/// Calls `load` for full-sized maps or, where the limit may be why that fails, for small ones.
/// Its second argument says whether they are small.
pub fn within_limit<T>(
    load: impl Fn(&mut EbpfLoader, bool) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let limit = raise();
    let mut outcome = load(&mut EbpfLoader::new(), false);
    let Some(limit) = limit else { return outcome };

    let entries = FEW_ROUTES + 1;
    for _ in 0..5 {
        if outcome.is_ok() {
            break;
        }
        // The kernel takes a moment to release what the last attempt had loaded.
        sleep(Duration::from_millis(200));
        let mut small = EbpfLoader::new();
        small
            .map_max_entries("ROUTES", 2 * entries)
            .map_max_entries("ENDPOINTS", 2 * entries)
            .map_max_entries("COUNTS", entries)
            .map_max_entries("AYA_LOGS", 1);
        outcome = load(&mut small, true);
    }
    outcome.map_err(|error| {
        let kibibytes = limit >> 10;
        let context = format!("this kernel counts eBPF against {kibibytes} KiB of locked memory:");
        let problem = Problem::of(&error).prefixed(context);
        Problem::new(problem.cause, REMEDY).into()
    })
}

/// Lifts the limit as far as we may, and returns what then still applies to eBPF.
fn raise() -> Option<u64> {
    let maximum = getrlimit(Resource::Memlock).maximum;
    let set = |to| {
        setrlimit(
            Resource::Memlock,
            Rlimit {
                current: to,
                maximum: to,
            },
        )
    };
    let _ = set(None).or_else(|_| set(maximum));
    let counts = KernelVersion::current().is_ok_and(|kernel| kernel < KernelVersion::new(5, 11, 0));
    getrlimit(Resource::Memlock).current.filter(|_| counts)
}
