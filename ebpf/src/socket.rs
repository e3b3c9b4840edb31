// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Access to a hook's context.
//!
//! The verifier allows only word-sized accesses at fixed offsets, and only to the fields of the
//! hook's own address family. Volatile accesses keep LLVM from merging or indexing them.

use aya_ebpf::{
    EbpfContext,
    helpers::{bpf_get_netns_cookie, bpf_get_socket_cookie},
    programs::SockAddrContext,
};
use towline_common::{Address, MAPPED};

const IPPROTO_TCP: u32 = 6;
const IPPROTO_MPTCP: u32 = 262;

/// The socket that an IPv4 hook, or with `V6` an IPv6 hook, runs for.
pub struct Socket<'a, const V6: bool>(pub &'a SockAddrContext);

macro_rules! load {
    ($socket:ident.$($field:tt)+) => {
        // SAFETY: the kernel passes a valid context, and the verifier checks each access.
        unsafe { (&raw const (*$socket.0.sock_addr).$($field)+).read_volatile() }
    };
}

macro_rules! store {
    ($value:expr => $socket:ident.$($field:tt)+) => {{
        let value = $value;
        // SAFETY: as for `load`.
        unsafe { (&raw mut (*$socket.0.sock_addr).$($field)+).write_volatile(value) }
    }};
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "ports travel in the low half of a word"
)]
impl<const V6: bool> Socket<'_, V6> {
    #[inline(always)]
    pub fn address(&self) -> Address {
        let ip = if V6 {
            [
                load!(self.user_ip6[0]),
                load!(self.user_ip6[1]),
                load!(self.user_ip6[2]),
                load!(self.user_ip6[3]),
            ]
        } else {
            [0, 0, MAPPED, load!(self.user_ip4)]
        };
        Address {
            ip,
            port: u16::from_be(load!(self.user_port) as u16).into(),
        }
    }

    #[inline(always)]
    pub fn set_address(&self, Address { ip, port }: Address) {
        if V6 {
            store!(ip[0] => self.user_ip6[0]);
            store!(ip[1] => self.user_ip6[1]);
            store!(ip[2] => self.user_ip6[2]);
            store!(ip[3] => self.user_ip6[3]);
        } else {
            store!(ip[3] => self.user_ip4);
        }
        store!(u32::from((port as u16).to_be()) => self.user_port);
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        matches!(load!(self.protocol), IPPROTO_TCP | IPPROTO_MPTCP)
    }

    #[inline(always)]
    pub fn mark(&self) -> u32 {
        let sk = load!(self.__bindgen_anon_1.sk);
        // SAFETY: these hooks always run on a full socket.
        unsafe { (*sk).mark }
    }

    #[inline(always)]
    pub fn priority(&self) -> u32 {
        let sk = load!(self.__bindgen_anon_1.sk);
        // SAFETY: as for `mark`.
        unsafe { (*sk).priority }
    }

    #[inline(always)]
    pub fn has_ipv4_source(&self) -> bool {
        let sk = load!(self.__bindgen_anon_1.sk);
        // SAFETY: as for `mark`.
        unsafe { (*sk).src_ip4 != 0 }
    }

    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        // SAFETY: the helper takes this hook's context.
        unsafe { bpf_get_socket_cookie(self.0.as_ptr()) }
    }

    #[inline(always)]
    pub fn netns_cookie(&self) -> u64 {
        // SAFETY: the helper takes this hook's context.
        unsafe { bpf_get_netns_cookie(self.0.as_ptr()) }
    }
}
