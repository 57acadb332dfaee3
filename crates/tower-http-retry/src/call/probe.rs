//! Learns what the layers beneath did with an attempt, where its answer does not say.
//!
//! A probe is a request extension, and costs allocations. So a service stops attaching one as soon
//! as a response has shown that nothing beneath would react to it.

use std::{
    any::type_name,
    cell::Cell,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Waker},
    time::Duration,
};

use http::{Extensions, Request, request::Parts};
use hyper_util::client::legacy::{
    self,
    connect::{CaptureConnection, capture_connection},
};
use tokio::time::Instant;
use tower_http::follow_redirect::RequestUri;

use crate::time::When;

/// What a service has learned of the stack beneath it.
#[derive(Default)]
pub(crate) struct Probes {
    follows_redirects: OnceLock<bool>,
    ends_in_hyper_util: OnceLock<bool>,
}

/// The probes on one attempt.
pub(super) struct Probe(Option<Box<Attached>>);

struct Attached {
    clones: Option<CloneCount>,
    connection: Option<CaptureConnection>,
    /// Just before the attempt was dropped, its request still existed and had no connection.
    was_connecting: bool,
}

/// Counts its own clones. tower-http's `FollowRedirect` clones a request's extensions once at the
/// start and once for each redirect, and its errors bear no other trace of one.
#[derive(Default)]
struct CloneCount(Arc<AtomicU32>);

impl Clone for CloneCount {
    fn clone(&self) -> Self {
        self.0.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Probes {
    /// For a stack whose type has this name.
    pub(super) fn for_type(name: &str) -> Self {
        let probes = Self::default();
        if name.contains("::follow_redirect::") {
            probes.follows_redirects.get_or_init(|| true);
        }
        probes
    }

    /// For an adapter that reports redirects itself, and passes no extensions to hyper-util.
    #[cfg(feature = "reqwest-middleware")]
    pub(crate) fn none() -> Self {
        Self {
            follows_redirects: false.into(),
            ends_in_hyper_util: false.into(),
        }
    }

    /// Whether no response has shown yet if the stack follows redirects.
    #[inline]
    pub(super) fn may_hide_redirects(&self) -> bool {
        self.follows_redirects.get().is_none()
    }

    /// `E` is the inner service's error type.
    #[inline(always)]
    pub(super) fn attach<E>(
        &self,
        head: &mut Parts,
        count_clones: bool,
        has_attempt_timeout: bool,
    ) -> Probe {
        let is_hyper_util =
            || is_hyper_util::<E>() || self.ends_in_hyper_util.get() != Some(&false);
        let capture = count_clones || has_attempt_timeout && is_hyper_util();
        Probe((count_clones || capture).then(|| attach(head, count_clones, capture)))
    }

    #[inline]
    pub(super) fn learn(&self, probe: &Probe, response: &Extensions) {
        let Some(attached) = &probe.0 else { return };
        self.follows_redirects
            .get_or_init(|| response.get::<RequestUri>().is_some());
        if let Some(connection) = &attached.connection {
            self.ends_in_hyper_util
                .get_or_init(|| connection.connection_metadata().is_some());
        }
    }

    /// Whether an attempt with no response may have failed on a later hop.
    pub(super) fn may_have_redirected(&self, probe: &Probe, failed_to_connect: bool) -> bool {
        let clones = probe.0.as_ref().and_then(|probe| probe.clones.as_ref());
        // A follower can be told to clone no extensions. Its first hop had a connection even so.
        let has_connected =
            |connection: &CaptureConnection| connection.connection_metadata().is_some();
        let is_second_connect = failed_to_connect && probe.connection().is_some_and(has_connected);
        self.follows_redirects.get() == Some(&true)
            || clones.is_some_and(|clones| clones.0.load(Relaxed) > 1 || is_second_connect)
    }
}

fn attach(head: &mut Parts, count_clones: bool, capture: bool) -> Box<Attached> {
    let connection = capture.then(|| {
        // The extension's type is private. Laying the request's extensions over ours lets the
        // user's own capture win.
        let mut ours = Request::new(());
        let connection = capture_connection(&mut ours);
        std::mem::swap(ours.extensions_mut(), &mut head.extensions);
        head.extensions.extend(ours.into_parts().0.extensions);
        connection
    });
    let clones = count_clones.then(CloneCount::default);
    if let Some(CloneCount(count)) = &clones {
        head.extensions.insert(CloneCount(count.clone()));
    }
    Box::new(Attached {
        clones,
        connection: connection.filter(is_waiting_for_connection),
        was_connecting: false,
    })
}

/// Takes out the count of a retry layer above, to which our own clones would look like redirects.
#[inline]
pub(super) fn remove_outer(extensions: &mut Extensions) {
    if !extensions.is_empty() {
        extensions.remove::<CloneCount>();
    }
}

impl Probe {
    fn connection(&self) -> Option<&CaptureConnection> {
        self.0.as_ref()?.connection.as_ref()
    }

    /// Call this just before a timed-out attempt's future is dropped.
    pub(super) fn before_drop(&mut self) {
        let is_connecting = self.connection().is_some_and(is_waiting_for_connection);
        if let Some(attached) = &mut self.0 {
            attached.was_connecting = is_connecting;
        }
    }

    /// Whether a dropped attempt's request went with it, and never had a connection. That shows
    /// nothing unless hyper-util would have captured one, which only its error type `E` can tell.
    pub(super) fn never_connected<E>(&self) -> bool {
        let is_gone = |connection: &CaptureConnection| {
            !is_waiting_for_connection(connection) && connection.connection_metadata().is_none()
        };
        is_hyper_util::<E>()
            && self.0.as_ref().is_some_and(|probe| probe.was_connecting)
            && self.connection().is_some_and(is_gone)
    }

    /// Keeps hyper-util's pool from handing this attempt's connection out again.
    pub(super) fn poison_connection(&self) {
        if let Some(connection) = self.connection()
            && let Some(connected) = &*connection.connection_metadata()
        {
            connected.poison();
        }
    }
}

/// Whether the capture's extension still exists, and has no connection.
fn is_waiting_for_connection(connection: &CaptureConnection) -> bool {
    let mut connection = connection.clone();
    // Once the task has used up its budget, tokio would answer "pending" to anything.
    let waiting = tokio::task::coop::unconstrained(connection.wait_for_connection_metadata());
    pin!(waiting)
        .poll(&mut Context::from_waker(Waker::noop()))
        .is_pending()
}

/// By name, since `E` need not be `'static`.
#[inline(always)]
fn is_hyper_util<E>() -> bool {
    type_name::<E>() == type_name::<legacy::Error>()
}

/// A response extension: an adapter has seen its client follow a redirect.
#[derive(Clone, Copy)]
pub(crate) struct Redirected;

/// Whether a response may answer a later request than ours. A redirect can lead back to the same
/// URI, so any response that came through a follower counts.
pub(super) fn came_through_redirect(response: &Extensions) -> bool {
    response.get::<Redirected>().is_some() || response.get::<RequestUri>().is_some()
}

/// A connection's extension, which hyper-util copies into every response that it carries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConnectTiming {
    pub(crate) started: Instant,
    pub(crate) finished: Instant,
}

/// How long an attempt waited for its connection: zero for one from the pool.
pub(super) fn connect_time(response: &Extensions, sent: Instant) -> Option<Duration> {
    let ConnectTiming { started, finished } = *response.get()?;
    Some(finished.saturating_duration_since(started.max(sent)))
}

thread_local! {
    /// Clients start a connect while the attempt's future is polled, so a connector can read this.
    static END_OF_ATTEMPT: Cell<When> = const { Cell::new(When::Never) };
}

/// Limits the connects that are started on this thread, until it is dropped.
pub(super) struct ConnectLimit(When);

impl ConnectLimit {
    #[inline]
    pub(super) fn new(end_of_attempt: When) -> Self {
        Self(END_OF_ATTEMPT.replace(end_of_attempt))
    }
}

impl Drop for ConnectLimit {
    #[inline]
    fn drop(&mut self) {
        END_OF_ATTEMPT.set(self.0);
    }
}

/// How long a connect that starts now may take. It ends just before its attempt would time out,
/// because a failed connect proves that nothing was sent, and a timeout does not.
pub(crate) fn time_left_to_connect() -> Duration {
    const MARGIN: Duration = Duration::from_millis(10);
    let left = END_OF_ATTEMPT.get().left(Instant::now());
    left - MARGIN.min(left / 10)
}
