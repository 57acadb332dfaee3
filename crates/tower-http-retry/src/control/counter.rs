//! Counts the calls that are in no line, so that a call can tell whether it is alone.
//!
//! Each thread counts in its own cache line, so healthy calls do not contend.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SHARDS: usize = 16;

#[derive(Debug, Default)]
#[repr(align(128))]
struct CounterShard {
    entered: AtomicUsize,
    left: AtomicUsize,
}

#[derive(Debug, Default)]
pub(super) struct CallCounter([CounterShard; SHARDS]);

impl CallCounter {
    #[inline]
    pub(super) fn enter(&self) {
        self.shard().entered.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn leave(&self) {
        self.shard().left.fetch_add(1, Relaxed);
    }

    pub(super) fn entered(&self) -> usize {
        self.0
            .iter()
            .map(|shard| shard.entered.load(Relaxed))
            .fold(0, usize::wrapping_add)
    }

    /// Whether fewer calls have left by now than had `entered` at some earlier time.
    pub(super) fn has_any_of(&self, entered: usize) -> bool {
        let left = self
            .0
            .iter()
            .map(|shard| shard.left.load(Relaxed))
            .fold(0, usize::wrapping_add);
        entered.wrapping_sub(left).cast_signed() > 0
    }

    #[inline]
    fn shard(&self) -> &CounterShard {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed) % SHARDS);
        &self.0[INDEX.with(|index| *index)]
    }
}
