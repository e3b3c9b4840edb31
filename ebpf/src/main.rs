// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The kernel side: `connect` hooks that send routed loopback ports elsewhere, and `getpeername`
//! hooks that hide the detour. `cargo xtask ebpf` builds it.
//!
//! Every `connect` on the node runs one of these, so the address is compared first, and all but
//! loopback traffic leaves after a few instructions.
//!
//! The logging hooks are separate programs because kernels up to at least 6.1 verify an aya-log
//! statement only with `CAP_PERFMON`.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![expect(
    unsafe_code,
    reason = "contexts, maps and helpers are raw kernel interfaces"
)]
#![expect(
    clippy::needless_pass_by_value,
    reason = "aya fixes the signature of a program"
)]
#![expect(
    clippy::inline_always,
    reason = "each hook may touch only its own family's fields"
)]

mod socket;

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::SkStorage,
    macros::{btf_map, cgroup_sock_addr, map},
    maps::{Array, HashMap, PerCpuHashMap},
    programs::SockAddrContext,
};
use aya_log_ebpf::info;
use socket::Socket;
use towline_common::{
    Address, BYPASS_MARK, BYPASS_PRIORITY, Counts, EndpointKey, LOOPBACK_V4, LOOPBACK_V6, MAPPED,
    MAX_DIRECT_SLOTS, MAX_ROUTES, Route, RouteKey, SELF_TEST_PRIORITY, Scope,
};

/// The verdict that lets a system call go on. towline never gives another.
const PROCEED: i32 = 1;

#[map]
static SCOPE: Array<Scope> = Array::with_max_entries(1, 0);

/// One spare pair of entries is for the self-test.
#[map]
static ROUTES: HashMap<RouteKey, Route> =
    HashMap::with_max_entries(2 * (MAX_ROUTES + 1), BPF_F_NO_PREALLOC);

#[map]
static ENDPOINTS: HashMap<EndpointKey, Address> =
    HashMap::with_max_entries(MAX_DIRECT_SLOTS, BPF_F_NO_PREALLOC);

#[map]
static COUNTS: PerCpuHashMap<u16, Counts> =
    PerCpuHashMap::with_max_entries(MAX_ROUTES + 1, BPF_F_NO_PREALLOC);

#[btf_map]
static DETOURS: SkStorage<Detour> = SkStorage::new();

/// Kept with a redirected socket, and freed with it.
#[repr(C)]
#[derive(Clone, Copy)]
struct Detour {
    dialled: Address,
    reached: Address,
}

/// Returns the detour, if there is one to log.
#[inline(always)]
fn connect<const V6: bool>(ctx: &SockAddrContext) -> Option<Detour> {
    let socket = Socket::<V6>(ctx);
    let dialled = socket.address();
    let family = if same(dialled.ip, LOOPBACK_V4) {
        4
    } else if V6 && same(dialled.ip, LOOPBACK_V6) {
        6
    } else {
        return None;
    };
    let asks_for_bypass = socket.mark() == BYPASS_MARK || socket.priority() == BYPASS_PRIORITY;
    if !socket.is_tcp() || !in_scope(&socket) || asks_for_bypass {
        return None;
    }

    #[expect(clippy::cast_possible_truncation, reason = "a port has 16 bits")]
    let key = RouteKey {
        port: dialled.port as u16,
        family,
    };
    // SAFETY: the entry is copied at once, and RCU keeps a replaced one alive until we return.
    let route = *unsafe { ROUTES.get(key) }?;
    let is_self_test = socket.priority() == SELF_TEST_PRIORITY;
    if is_self_test && route.is_placeholder != 0 {
        return None;
    }
    let endpoint = if is_self_test {
        None
    } else {
        pick_endpoint(key, route)
    };
    let reached = endpoint.unwrap_or(Address {
        ip: dialled.ip,
        port: route.listener.into(),
    });
    // Another instance's program may run next, and would redirect the connection again if our
    // listener's port were one of its routes. It passes over the unspecified address, which the kernel
    // then takes for the socket's own, or for loopback if the socket has none.
    if endpoint.is_none() && !socket.has_ipv4_source() {
        let mapping = if family == 4 { MAPPED } else { 0 };
        socket.set_address(Address {
            ip: [0, 0, mapping, 0],
            port: reached.port,
        });
    } else {
        socket.set_address(reached);
    }

    let detour = Detour { dialled, reached };
    // SAFETY: the storage is null or this socket's own, and the caller holds the socket's lock.
    if let Some(stored) = unsafe { DETOURS.get_or_insert_ptr_mut(ctx, None).as_mut() } {
        *stored = detour;
    }
    if is_self_test {
        return None;
    }
    let counts = COUNTS.get_ptr_mut(key.port);
    // SAFETY: the entry belongs to this CPU.
    if let Some(counts) = counts.and_then(|at| unsafe { at.as_mut() }) {
        counts.direct += u64::from(endpoint.is_some());
        counts.proxied += u64::from(endpoint.is_none());
    }
    Some(detour)
}

/// Whether the socket lives in towline's own network namespace, rather than a pod's.
#[inline(always)]
fn in_scope<const V6: bool>(socket: &Socket<V6>) -> bool {
    // SAFETY: array entries live as long as the map; one socket alone ever leads to a write.
    let Some(scope) = SCOPE.get_ptr_mut(0).and_then(|at| unsafe { at.as_mut() }) else {
        return false;
    };
    let netns = socket.netns_cookie();
    if scope.netns == 0 && scope.teacher == socket.cookie() {
        scope.netns = netns;
    }
    scope.netns == netns
}

#[inline(always)]
fn pick_endpoint(key: RouteKey, route: Route) -> Option<Address> {
    if route.endpoints == 0 {
        return None;
    }
    // SAFETY: the helper takes no arguments.
    let slot = unsafe { aya_ebpf::helpers::bpf_get_prandom_u32() } % u32::from(route.endpoints);
    // SAFETY: as for `ROUTES`.
    unsafe { ENDPOINTS.get(EndpointKey { route: key, slot }) }.copied()
}

#[inline(always)]
fn getpeername<const V6: bool>(ctx: &SockAddrContext) {
    // SAFETY: the storage is null or this socket's own.
    let Some(detour) = (unsafe { DETOURS.get_ptr_mut(ctx).as_ref() }) else {
        return;
    };
    let socket = Socket::<V6>(ctx);
    let peer = socket.address();
    // A socket whose first attempt failed may since have been connected elsewhere.
    if peer.port == detour.reached.port && same(peer.ip, detour.reached.ip) {
        socket.set_address(detour.dialled);
    }
}

/// `==` on arrays would call `memcmp`.
#[inline(always)]
fn same(a: [u32; 4], b: [u32; 4]) -> bool {
    (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
}

#[inline(always)]
fn connect_and_log<const V6: bool>(ctx: &SockAddrContext) {
    if let Some(Detour { dialled, reached }) = connect::<V6>(ctx) {
        info!(
            ctx,
            "redirected a connection from port {} to port {}", dialled.port, reached.port
        );
    }
}

#[cgroup_sock_addr(connect4)]
fn towline_conn4(ctx: SockAddrContext) -> i32 {
    connect::<false>(&ctx);
    PROCEED
}

#[cgroup_sock_addr(connect6)]
fn towline_conn6(ctx: SockAddrContext) -> i32 {
    connect::<true>(&ctx);
    PROCEED
}

#[cgroup_sock_addr(connect4)]
fn towline_log4(ctx: SockAddrContext) -> i32 {
    connect_and_log::<false>(&ctx);
    PROCEED
}

#[cgroup_sock_addr(connect6)]
fn towline_log6(ctx: SockAddrContext) -> i32 {
    connect_and_log::<true>(&ctx);
    PROCEED
}

#[cgroup_sock_addr(getpeername4)]
fn towline_peer4(ctx: SockAddrContext) -> i32 {
    getpeername::<false>(&ctx);
    PROCEED
}

#[cgroup_sock_addr(getpeername6)]
fn towline_peer6(ctx: SockAddrContext) -> i32 {
    getpeername::<true>(&ctx);
    PROCEED
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that could panic never loads.
    loop {}
}

/// The crate also builds for the host, so that workspace-wide lints cover it.
#[cfg(not(target_arch = "bpf"))]
fn main() {}
