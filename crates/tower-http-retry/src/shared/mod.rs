//! What a layer and all the services made from it have in common.

mod cap;
mod counters;
mod queue;

use std::{
    ops::Deref,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

pub(crate) use cap::{Cap, Lease};
pub use counters::Counters;
pub(crate) use queue::{Place, Queue, Vacancy};

use crate::{StopReason, control::Control, settings::Settings};

/// Calls that may wait for a retry or for the pacer at one time.
const MAX_WAITING: usize = 65_536;
/// Bytes of recorded uploads and failed responses that may be held at one time.
const MAX_HELD_BYTES: usize = 256 << 20;
const LANES: usize = 32;

pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) control: Control,
    pub(crate) queue: Arc<Queue>,
    pub(crate) waiting: Cap,
    pub(crate) held_bytes: Cap,
    retries: AtomicU64,
    give_ups: [AtomicU64; StopReason::ALL.len()],
}

/// One thread's way to the shared state.
///
/// Each call holds a reference count and bumps two counters. On one cache line those writes would
/// make threads take turns, so each thread has a line of its own.
#[repr(align(128))]
pub(crate) struct Lane {
    shared: Arc<Shared>,
    calls: AtomicU64,
    attempts: AtomicU64,
}

impl Deref for Lane {
    type Target = Shared;

    #[inline]
    fn deref(&self) -> &Shared {
        &self.shared
    }
}

impl Lane {
    #[inline]
    pub(crate) fn count_call(&self) {
        self.calls.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(crate) fn count_attempt(&self, number: u32) {
        self.attempts.fetch_add(1, Relaxed);
        if number > 1 {
            self.retries.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn count_give_up(&self, reason: StopReason) {
        self.give_ups[reason as usize].fetch_add(1, Relaxed);
    }
}

#[repr(align(128))]
pub(crate) struct Lanes {
    pub(crate) shared: Arc<Shared>,
    lanes: [OnceLock<Arc<Lane>>; LANES],
}

impl Lanes {
    pub(crate) fn new(settings: Settings) -> Self {
        let shared = Shared {
            control: Control::new(settings.control()),
            queue: Arc::new(Queue::new(settings.max_queued)),
            waiting: Cap::new(MAX_WAITING),
            held_bytes: Cap::new(MAX_HELD_BYTES),
            retries: AtomicU64::new(0),
            give_ups: Default::default(),
            settings,
        };
        Self {
            shared: Arc::new(shared),
            lanes: Default::default(),
        }
    }

    #[inline]
    pub(crate) fn for_this_thread(&self) -> Arc<Lane> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static THREAD: usize = THREADS.fetch_add(1, Relaxed);
        }
        let lane = self.lanes[THREAD.with(|thread| thread % LANES)].get_or_init(|| {
            Arc::new(Lane {
                shared: self.shared.clone(),
                calls: AtomicU64::new(0),
                attempts: AtomicU64::new(0),
            })
        });
        lane.clone()
    }

    pub(crate) fn counters(&self) -> Counters {
        let lanes = || self.lanes.iter().filter_map(OnceLock::get);
        let shared = &self.shared;
        Counters {
            calls: lanes().map(|lane| lane.calls.load(Relaxed)).sum(),
            attempts: lanes().map(|lane| lane.attempts.load(Relaxed)).sum(),
            retries: shared.retries.load(Relaxed),
            queued: shared.queue.len(),
            waiting: shared.waiting.used(),
            held_bytes: shared.held_bytes.used(),
            give_ups: shared.give_ups.each_ref().map(|count| count.load(Relaxed)),
        }
    }
}
