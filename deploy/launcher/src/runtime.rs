//! What the standard library would provide, taken from the C library.

#![expect(unsafe_code, reason = "these are calls into C, and its call into us")]

use alloc::{format, string::String, vec::Vec};

/// Replaces this process. Returns the error number if that fails.
pub fn exec(command: &[String]) -> i32 {
    let strings: Vec<_> = command.iter().map(|word| format!("{word}\0")).collect();
    let pointers: Vec<_> = strings
        .iter()
        .map(|word| word.as_ptr().cast())
        .chain([core::ptr::null()])
        .collect();
    // SAFETY: the strings end in NUL and their list in null; `errno` is this thread's.
    unsafe {
        libc::execv(pointers[0], pointers.as_ptr());
        *libc::__errno_location()
    }
}

pub fn wait() -> ! {
    loop {
        // SAFETY: the function has no preconditions.
        unsafe { libc::pause() };
    }
}

pub fn fail(problem: &str) -> ! {
    let line = format!("error: {problem}\n");
    // SAFETY: the pointer and length are those of one string.
    unsafe {
        libc::write(2, line.as_ptr().cast(), line.len());
        libc::_exit(1)
    }
}

/// Tests and lints unwind, and so keep the standard library.
#[cfg(panic = "abort")]
mod bare {
    use core::{
        alloc::{GlobalAlloc, Layout},
        ffi::{CStr, c_char, c_int},
    };

    #[unsafe(no_mangle)]
    extern "C" fn main(count: c_int, words: *const *const c_char) -> c_int {
        let word = |index| {
            // SAFETY: the C library passes `count` strings that end in NUL.
            unsafe { CStr::from_ptr(*words.add(index)) }
                .to_string_lossy()
                .into_owned()
        };
        super::fail(&crate::launch(
            &(0..count.unsigned_abs() as usize)
                .map(word)
                .collect::<alloc::vec::Vec<_>>(),
        ))
    }

    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo) -> ! {
        super::fail("out of memory")
    }

    // The C library and the prebuilt `alloc` refer to unwinding, which never happens here. It is
    // linked whole, since GNU ld would pass it over before it has seen the C library.
    #[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
    unsafe extern "C" {}

    #[unsafe(no_mangle)]
    extern "C" fn rust_eh_personality() {}

    struct Heap;

    #[global_allocator]
    static HEAP: Heap = Heap;

    // SAFETY: `memalign` honours the layout or returns null, and `free` takes what it returned.
    unsafe impl GlobalAlloc for Heap {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            // SAFETY: a layout's alignment is a power of two.
            unsafe { libc::memalign(layout.align(), layout.size()).cast() }
        }

        unsafe fn dealloc(&self, pointer: *mut u8, _: Layout) {
            // SAFETY: the caller got the pointer from `alloc`.
            unsafe { libc::free(pointer.cast()) }
        }
    }
}
