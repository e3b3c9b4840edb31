//! Layouts of the maps through which the daemon steers the kernel programs.
//!
//! Ports are in host byte order. Addresses are in network byte order, as four words, with IPv4 in
//! its IPv4-mapped form.

#![no_std]

/// The most routes that one instance serves.
pub const MAX_ROUTES: u32 = 4096;

/// The most endpoints per route and address family that direct mode spreads over.
pub const MAX_DIRECT_ENDPOINTS: u32 = 16;

/// The most direct-mode endpoints of all routes together.
pub const MAX_DIRECT_SLOTS: u32 = 16_384;

/// A socket with exactly this `SO_MARK` is never redirected. It has none of the bits that
/// kube-proxy (`0xc000`), Cilium (`0x0f00`) or Calico (`0xffff0000`) act on.
pub const BYPASS_MARK: u32 = 0x74;

/// A socket with this `SO_PRIORITY` goes to the listener even in direct mode, and is not counted.
/// Setting it takes no capability, and no type of service maps to it.
pub const SELF_TEST_PRIORITY: u32 = 5;

/// A socket with this `SO_PRIORITY` is never redirected. The daemon reaches a host port behind one of its own
/// routes with it, since it has dropped the capability that [`BYPASS_MARK`] takes. No type of service maps to it.
pub const BYPASS_PRIORITY: u32 = 3;

/// The third word of an IPv4-mapped address.
pub const MAPPED: u32 = 0xffff_u32.to_be();

/// `::ffff:127.0.0.1`, which also stands for `127.0.0.1`.
pub const LOOPBACK_V4: [u32; 4] = [0, 0, MAPPED, 0x7f00_0001_u32.to_be()];

/// `::1`.
pub const LOOPBACK_V6: [u32; 4] = [0, 0, 0, 1_u32.to_be()];

/// The one entry of `SCOPE`: which network namespace is redirected.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope {
    /// The namespace's cookie. While it is zero nothing is redirected.
    pub netns: u64,
    /// Kernels before 5.14 tell only a program the cookie. The program fills in `netns` when the
    /// socket with this cookie connects.
    pub teacher: u64,
}

/// Key of `ROUTES`: a loopback port in one address family.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteKey {
    pub port: u16,
    /// 4 or 6.
    pub family: u16,
}

/// Value of `ROUTES`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The forwarder's private port on the same loopback address.
    pub listener: u16,
    /// How many slots of `ENDPOINTS` are filled. Zero sends every connection to `listener`.
    pub endpoints: u16,
    /// 1 if the route cannot serve yet, and only keeps other servers off its port. A self-test passes over such an
    /// entry, and so finds any other instance that could serve. Otherwise 0.
    pub is_placeholder: u16,
}

/// Key of `ENDPOINTS`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct EndpointKey {
    pub route: RouteKey,
    pub slot: u32,
}

/// Value of `ENDPOINTS`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub ip: [u32; 4],
    pub port: u32,
}

/// Value of `COUNTS`, per routed port and CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub proxied: u64,
    pub direct: u64,
}

#[cfg(feature = "user")]
#[expect(
    unsafe_code,
    reason = "aya needs a promise that map entries are plain data"
)]
mod pod {
    macro_rules! plain_data {
        ($($name:ident),*) => {$(
            // SAFETY: `repr(C)`, made of integers alone, and without padding.
            unsafe impl aya::Pod for super::$name {}
        )*};
    }
    plain_data!(Scope, RouteKey, Route, EndpointKey, Address, Counts);
}
