use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// A bound on something that all of a layer's calls draw from. It refuses, and never waits.
#[derive(Clone)]
pub(crate) struct Cap {
    used: Arc<AtomicUsize>,
    limit: usize,
}

impl Cap {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            used: Arc::default(),
            limit,
        }
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn empty_lease(&self) -> Lease {
        Lease {
            cap: self.clone(),
            amount: 0,
        }
    }

    pub(crate) fn lease(&self, amount: usize) -> Option<Lease> {
        let mut lease = self.empty_lease();
        lease.grow(amount).then_some(lease)
    }
}

/// A share of a [`Cap`], given back on drop.
pub(crate) struct Lease {
    cap: Cap,
    amount: usize,
}

impl Lease {
    pub(crate) fn amount(&self) -> usize {
        self.amount
    }

    #[must_use]
    pub(crate) fn grow(&mut self, more: usize) -> bool {
        let Cap { used, limit } = &self.cap;
        let fits = |used: usize| used.checked_add(more).filter(|sum| sum <= limit);
        let granted = used.fetch_update(Relaxed, Relaxed, fits).is_ok();
        if granted {
            self.amount += more;
        }
        granted
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.cap.used.fetch_sub(self.amount, Relaxed);
    }
}
