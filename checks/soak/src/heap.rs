//! The system allocator, with a count of what is live.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// Relaxed throughout: neither value guards other memory.
static BYTES: AtomicU64 = AtomicU64::new(0);
static BLOCKS: AtomicU64 = AtomicU64::new(0);

pub fn live_bytes() -> u64 {
    BYTES.load(Relaxed)
}

pub fn live_blocks() -> u64 {
    BLOCKS.load(Relaxed)
}

struct Counting;

// SAFETY: both methods hand their arguments unchanged to `System`, and counting neither allocates
// nor unwinds. The trait's other methods are built on these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.fetch_add(layout.size() as u64, Relaxed);
        BLOCKS.fetch_add(1, Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size() as u64, Relaxed);
        BLOCKS.fetch_sub(1, Relaxed);
        unsafe { System.dealloc(block, layout) }
    }
}
