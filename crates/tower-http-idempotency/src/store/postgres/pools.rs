//! The user's pool, and a few connections that handlers cannot take.

use std::sync::{Arc, OnceLock};

use sqlx::PgPool;

/// They run only single short statements, so a few serve many handlers.
const RESERVED_CONNECTIONS: u32 = 4;

pub(super) struct Pools {
    /// The user's. Handlers may hold all of it, for any time.
    pub(super) shared: PgPool,
    reserved: OnceLock<PgPool>,
}

impl Pools {
    pub(super) fn new(shared: PgPool) -> Self {
        let reserved = OnceLock::new();
        Self { shared, reserved }
    }

    pub(super) fn is_shared_busy(&self) -> bool {
        let pool = &self.shared;
        pool.num_idle() == 0 && pool.size() >= pool.options().get_max_connections()
    }

    /// A pool that is unlikely to wait for a handler. It opens no more connections than needed.
    pub(super) fn available(&self) -> &PgPool {
        if self.is_shared_busy() {
            self.reserved()
        } else {
            &self.shared
        }
    }

    /// A pool that never waits for a handler. It has the settings and hooks of the user's.
    pub(super) fn reserved(&self) -> &PgPool {
        let target = self.shared.connect_options();
        let reserved = self.reserved.get_or_init(|| {
            let options = self.shared.options().clone().min_connections(0);
            (options.max_connections(RESERVED_CONNECTIONS)).connect_lazy_with((*target).clone())
        });
        // The user may have changed the password or the host since.
        reserved.set_connect_options(Arc::unwrap_or_clone(target));
        reserved
    }
}
