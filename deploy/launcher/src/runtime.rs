//! What the standard library and the C library would provide: the entry point, a heap, `execve`, and the
//! memory functions that the compiler calls. Either library would make the launcher too large.

#![expect(
    unsafe_code,
    reason = "nothing else stands between this program and the kernel"
)]

use alloc::{format, string::String, vec::Vec};
use core::{
    alloc::{GlobalAlloc, Layout},
    arch::{asm, global_asm},
    ffi::{CStr, c_char},
    ptr::{null, null_mut},
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use rustix::mm::{self, MapFlags, ProtFlags};

/// The list of variables that the kernel passed, for `execve`.
static ENVIRONMENT: AtomicPtr<*const c_char> = AtomicPtr::new(null_mut());

// The kernel starts a program with the argument count at the top of the stack.
#[cfg(target_arch = "x86_64")]
global_asm!(".globl _start", "_start:", "mov rdi, rsp", "call {}", sym start);
#[cfg(target_arch = "aarch64")]
global_asm!(".globl _start", "_start:", "mov x0, sp", "bl {}", sym start);

/// `stack` holds the argument count, the arguments, a null, and then the variables.
extern "C" fn start(stack: *mut *const c_char) -> ! {
    // SAFETY: the kernel has laid the stack out like that, and each string ends in NUL.
    let arguments: Vec<String> = unsafe {
        let count = (*stack).addr();
        ENVIRONMENT.store(stack.add(count + 2), Relaxed);
        let word = |index| {
            CStr::from_ptr(*stack.add(index))
                .to_string_lossy()
                .into_owned()
        };
        (1..=count).map(word).collect()
    };
    block_signals();
    fail(&crate::launch(&arguments))
}

/// The kernel discards a signal that process 1 has no handler for, so a pod that is deleted while it starts
/// would run on for its whole grace period. A blocked signal waits, also across `execve`, until towline has
/// its handlers.
fn block_signals() {
    const SIG_BLOCK: usize = 0;
    let all = u64::MAX;
    let arguments = [SIG_BLOCK, (&raw const all) as usize, 0, size_of::<u64>()];
    // SAFETY: the pointer and the size are those of `all`, and no old mask is asked for.
    unsafe { system_call(Call::Sigprocmask, arguments) };
}

/// The system calls that rustix has no stable function for, and `write`, for which it wants a descriptor
/// that only the standard library makes safely.
#[derive(Clone, Copy)]
enum Call {
    Write = if cfg!(target_arch = "x86_64") { 1 } else { 64 },
    Sigprocmask = if cfg!(target_arch = "x86_64") {
        14
    } else {
        135
    },
    Execve = if cfg!(target_arch = "x86_64") {
        59
    } else {
        221
    },
    ExitGroup = if cfg!(target_arch = "x86_64") {
        231
    } else {
        94
    },
}

/// # Safety
///
/// The arguments must be valid for the call.
unsafe fn system_call(call: Call, [first, second, third, fourth]: [usize; 4]) -> isize {
    let result;
    // SAFETY: this is Linux's calling convention, and the caller vouches for the arguments.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!("syscall", inlateout("rax") call as isize => result, in("rdi") first, in("rsi") second, in("rdx") third, in("r10") fourth, lateout("rcx") _, lateout("r11") _);
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!("svc 0", in("x8") call as usize, inlateout("x0") first => result, in("x1") second, in("x2") third, in("x3") fourth);
    }
    result
}

/// Replaces this process. Returns the error number if that fails.
pub fn exec(command: &[String]) -> isize {
    let strings: Vec<_> = command.iter().map(|word| format!("{word}\0")).collect();
    let pointers: Vec<_> = strings
        .iter()
        .map(|word| word.as_ptr())
        .chain([null()])
        .collect();
    let arguments = [
        pointers[0] as usize,
        pointers.as_ptr() as usize,
        ENVIRONMENT.load(Relaxed) as usize,
        0,
    ];
    // SAFETY: the strings end in NUL, and both lists in null.
    -unsafe { system_call(Call::Execve, arguments) }
}

fn fail(problem: &str) -> ! {
    // In pieces, since the heap may be what has failed.
    for piece in ["error: ", problem, "\n"] {
        // SAFETY: the pointer and the length are those of one string.
        unsafe { system_call(Call::Write, [2, piece.as_ptr() as usize, piece.len(), 0]) };
    }
    loop {
        // SAFETY: the call takes no pointer.
        unsafe { system_call(Call::ExitGroup, [1, 0, 0, 0]) };
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    fail("out of memory")
}

// The prebuilt `alloc` refers to unwinding, which never happens here.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}

#[unsafe(export_name = "_Unwind_Resume")]
extern "C" fn resume_unwinding() -> ! {
    fail("cannot unwind")
}

/// Maps pages for each allocation. The launcher makes a few hundred, most of them large.
struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: a mapping is fresh and aligned to a page, which is more than any type here needs.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without an address, no existing mapping is replaced.
        let mapped =
            unsafe { mm::mmap_anonymous(null_mut(), layout.size(), access, MapFlags::PRIVATE) };
        mapped.map_or(null_mut(), <*mut _>::cast)
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller got this mapping from `alloc`.
        let _ = unsafe { mm::munmap(pointer.cast(), layout.size()) };
    }
}

/// The functions of the C library that compiled code calls. Their accesses are volatile, because the
/// optimiser would turn a plain loop back into a call of the same function.
mod memory {
    #[unsafe(no_mangle)]
    unsafe extern "C" fn memmove(to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
        // SAFETY: the caller gives two ranges of this length.
        let copy = |index| unsafe {
            to.add(index)
                .write_volatile(from.add(index).read_volatile());
        };
        if to.cast_const() < from {
            (0..length).for_each(copy);
        } else {
            (0..length).rev().for_each(copy);
        }
        to
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn memcpy(to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
        for index in 0..length {
            // SAFETY: the caller gives two ranges of this length.
            unsafe {
                to.add(index)
                    .write_volatile(from.add(index).read_volatile());
            };
        }
        to
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn memset(to: *mut u8, value: i32, length: usize) -> *mut u8 {
        for index in 0..length {
            // SAFETY: the caller gives a range of this length.
            unsafe { to.add(index).write_volatile(value.to_le_bytes()[0]) };
        }
        to
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn memcmp(one: *const u8, other: *const u8, length: usize) -> i32 {
        // SAFETY: the caller gives two ranges of this length.
        let byte = |start: *const u8, index| i32::from(unsafe { start.add(index).read_volatile() });
        let mut differences = (0..length).map(|index| byte(one, index) - byte(other, index));
        differences.find(|&difference| difference != 0).unwrap_or(0)
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn bcmp(one: *const u8, other: *const u8, length: usize) -> i32 {
        // SAFETY: the two functions ask the same of their caller.
        unsafe { memcmp(one, other, length) }
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn strlen(text: *const u8) -> usize {
        let mut length = 0;
        // SAFETY: the caller gives a string that ends in NUL.
        while unsafe { text.add(length).read_volatile() } != 0 {
            length += 1;
        }
        length
    }
}
