//! The layer, and its settings as users see them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use http::request::Parts;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;
use tower::Layer;

use crate::problem::Problem;
use crate::service::Idempotency;
use crate::settings::{Settings, checked};
use crate::store::{Digest, Store};
use crate::{digest, outcome};

/// Past this many, a failed claim is left to lapse, so that an outage cannot pile up tasks.
const MAX_PENDING_RELEASES: usize = 4096;

type Identify = dyn Fn(&Parts) -> Option<Digest> + Send + Sync;

/// Runs a handler once for each idempotency key. The [crate docs](crate) state the contract.
///
/// Clones share the store and the running handlers. Durations past ten years count as ten years,
/// and a setter panics on one under a millisecond.
pub struct IdempotencyLayer<St> {
    pub(crate) shared: Arc<Shared<St>>,
    pub(crate) settings: Arc<Settings>,
}

/// Made in the layer's constructor, because axum calls `Layer::layer` for each connection.
pub(crate) struct Shared<St> {
    pub(crate) store: St,
    identify: Option<Box<Identify>>,
    pub(crate) tasks: TaskTracker,
    pub(crate) releases: Arc<Semaphore>,
}

impl<St: Store> IdempotencyLayer<St> {
    /// Keeps each caller's keys apart from all others'.
    ///
    /// `identify` returns a stable identity, such as an account ID. Do not return a credential
    /// that rotates: a repeat under a new one would run again. A keyed request for which it
    /// returns `None` gets 403.
    ///
    /// ```
    /// use tower_http_idempotency::{IdempotencyLayer, MemoryStore};
    ///
    /// // Put into the request by an authentication layer further out.
    /// #[derive(Clone)]
    /// struct Account(String);
    ///
    /// let layer = IdempotencyLayer::scoped(MemoryStore::default(), |request| {
    ///     request.extensions.get::<Account>().map(|account| account.0.clone())
    /// });
    /// ```
    pub fn scoped<F, I>(store: St, identify: F) -> Self
    where
        F: Fn(&Parts) -> Option<I> + Send + Sync + 'static,
        I: AsRef<[u8]>,
    {
        let identify = move |head: &Parts| Some(digest::of(identify(head)?.as_ref()));
        Self::new(store, Some(Box::new(identify)))
    }

    /// Puts all keys in one scope: any caller who repeats a request gets its stored response.
    ///
    /// Use [`scoped`](Self::scoped) unless all callers may see each other's responses.
    pub fn single_tenant(store: St) -> Self {
        Self::new(store, None)
    }

    fn new(store: St, identify: Option<Box<Identify>>) -> Self {
        Self {
            shared: Arc::new(Shared {
                store,
                identify,
                tasks: TaskTracker::new(),
                releases: Arc::new(Semaphore::new(MAX_PENDING_RELEASES)),
            }),
            settings: Arc::default(),
        }
    }

    /// Answers 400 to a POST or PATCH that has no key. Off by default, so that adding the layer
    /// breaks no client.
    #[must_use]
    pub fn require_key(self, required: bool) -> Self {
        self.with(|settings| settings.require_key = required)
    }

    /// The header that holds the key. The default is `Idempotency-Key`.
    #[must_use]
    pub fn header_name(self, name: HeaderName) -> Self {
        self.with(|settings| settings.header_name = name)
    }

    /// Lets one repeat run the handler again when an earlier run left no outcome.
    ///
    /// Off by default. On, the layer gives **at-least-once**: the earlier run may have had its
    /// effect, or may even still be running.
    #[must_use]
    pub fn rerun_unknown(self, rerun: bool) -> Self {
        self.with(|settings| settings.rerun_unknown = rerun)
    }

    /// How long a key is remembered after its run ends. The default is 24 hours, as at Stripe.
    /// A repeat that comes later runs as new.
    #[must_use]
    #[track_caller]
    pub fn retention(self, retention: Duration) -> Self {
        let retention = checked("retention", retention);
        self.with(|settings| settings.retention = retention)
    }

    /// How long repeats get 409 after the process that runs a key dies. A live one renews it.
    ///
    /// The default is 30 seconds. If a pause of the process or the store outlasts the lease,
    /// repeats are told "outcome unknown" until the handler's response is stored.
    #[must_use]
    #[track_caller]
    pub fn lease(self, lease: Duration) -> Self {
        let lease = checked("lease", lease);
        self.with(|settings| settings.lease = lease)
    }

    /// How long a lease is renewed in all. The default is 1 hour: past that a handler counts as
    /// stuck. It is not cancelled, and may still store its response.
    #[must_use]
    #[track_caller]
    pub fn max_lease(self, max_lease: Duration) -> Self {
        let max_lease = checked("max_lease", max_lease);
        self.with(|settings| settings.max_lease = max_lease)
    }

    /// The largest body of a keyed request; a larger one gets 413. The default is 1 MiB, since the
    /// body is held in memory to be compared.
    #[must_use]
    pub fn max_request_bytes(self, bytes: usize) -> Self {
        self.with(|settings| settings.max_request_bytes = bytes)
    }

    /// The largest response body that is stored. The default is 1 MiB, and the most 256 MiB. A
    /// larger one is sent whole, and a repeat gets a 500 that says the request ran.
    #[must_use]
    pub fn max_response_bytes(self, bytes: usize) -> Self {
        self.with(|settings| settings.max_response_bytes = bytes.min(outcome::MAX_BODY))
    }

    /// How long the layer reads a body. The default is 30 seconds, or 1 MiB at 280 kbit/s. A
    /// slower request gets 408; a slower response is sent on, and not stored.
    #[must_use]
    #[track_caller]
    pub fn body_timeout(self, timeout: Duration) -> Self {
        let timeout = checked("body_timeout", timeout);
        self.with(|settings| settings.body_timeout = timeout)
    }

    /// How long one call to the store may take before the store counts as down. The default is
    /// 5 seconds: far above a healthy call, and well inside the lease.
    #[must_use]
    #[track_caller]
    pub fn store_timeout(self, timeout: Duration) -> Self {
        let timeout = checked("store_timeout", timeout);
        self.with(|settings| settings.store_timeout = timeout)
    }

    /// Waits until every running handler has finished and its outcome is stored. From the first
    /// poll on, new keyed requests get 503.
    ///
    /// A server's own graceful shutdown misses handlers whose clients have left. This waits as
    /// long as a handler runs or the store is down, so give it a timeout.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_http_idempotency::{IdempotencyLayer, MemoryStore};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    /// # let shutdown = async {};
    /// let layer = IdempotencyLayer::single_tenant(MemoryStore::default());
    /// let app = axum::Router::new().layer(layer.clone());
    ///
    /// axum::serve(listener, app).with_graceful_shutdown(shutdown).await?;
    /// tokio::time::timeout(Duration::from_secs(20), layer.drain()).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn drain(&self) {
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.settings));
        self
    }

    /// The caller's scope, or `None` for a single tenant.
    pub(crate) fn scope(&self, head: &Parts) -> Result<Option<Digest>, Problem> {
        let identify = self.shared.identify.as_ref();
        identify
            .map(|identify| identify(head).ok_or(Problem::CallerUnknown))
            .transpose()
    }
}

impl<S, St> Layer<S> for IdempotencyLayer<St> {
    type Service = Idempotency<S, St>;

    fn layer(&self, inner: S) -> Idempotency<S, St> {
        Idempotency::new(inner, self.clone())
    }
}

impl<St> Clone for IdempotencyLayer<St> {
    fn clone(&self) -> Self {
        Self {
            shared: Arc::clone(&self.shared),
            settings: Arc::clone(&self.settings),
        }
    }
}

impl<St> fmt::Debug for IdempotencyLayer<St> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyLayer")
            .field("scoped", &self.shared.identify.is_some())
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
