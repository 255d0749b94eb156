//! The system allocator, with a count that stays off until it is first read.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// Relaxed throughout: neither value guards other memory.
static COUNTING: AtomicBool = AtomicBool::new(false);
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

/// Allocations and reallocations since the first call.
pub(crate) fn count() -> u64 {
    COUNTING.store(true, Relaxed);
    ALLOCATIONS.load(Relaxed)
}

/// What the program has allocated and not freed, by glibc's count.
pub(crate) fn bytes_in_use() -> usize {
    // SAFETY: it takes no arguments, and only reads the allocator's counters under its locks.
    let counts = unsafe { libc::mallinfo2() };
    counts.uordblks + counts.hblkhd
}

/// Timed runs never read the count, so they pay for a branch and not for an atomic addition.
fn record() {
    if COUNTING.load(Relaxed) {
        ALLOCATIONS.fetch_add(1, Relaxed);
    }
}

struct Counting;

// SAFETY: each method hands its arguments unchanged to `System`, whose contract is the one that
// the caller has met, and `record` neither allocates nor unwinds.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record();
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record();
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        record();
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { System.dealloc(block, layout) }
    }
}
