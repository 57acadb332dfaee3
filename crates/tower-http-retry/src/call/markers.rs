//! Learns what the layers beneath did with an attempt, where its answer does not say.
//!
//! It does so by markers: request extensions that those layers react to. They cost allocations, so
//! a service stops attaching one as soon as a response has shown that nothing would react to it.

use std::{
    any::type_name,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Waker},
};

use http::{Extensions, Request, Uri, request::Parts};
use hyper_util::client::legacy::{
    self,
    connect::{CaptureConnection, capture_connection},
};
use tower_http::follow_redirect::RequestUri;

use crate::{classify::Redirect, policy::Origin};

/// What a service has learned of the stack beneath it.
#[derive(Default)]
pub(crate) struct InnerStack {
    /// Never unset: one response through a follower outweighs any number from a cache above it.
    follows_redirects: AtomicBool,
    /// Whether a response has come without a trace of a follower.
    seems_direct: AtomicBool,
    ends_in_hyper_util: OnceLock<bool>,
}

/// The markers on one attempt.
pub(super) struct Markers(Option<Box<Attached>>);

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

impl InnerStack {
    /// For a stack whose type has this name.
    pub(super) fn for_type(name: &str) -> Self {
        Self {
            follows_redirects: name.contains("::follow_redirect::").into(),
            ..Self::default()
        }
    }

    /// For an adapter that reports redirects itself, and passes no extensions to hyper-util.
    #[cfg(feature = "reqwest-middleware")]
    pub(crate) fn none() -> Self {
        Self {
            follows_redirects: false.into(),
            seems_direct: true.into(),
            ends_in_hyper_util: false.into(),
        }
    }

    /// Whether no response has shown yet if the stack follows redirects.
    #[inline]
    pub(super) fn may_hide_redirects(&self) -> bool {
        !self.seems_direct.load(Relaxed) && !self.follows_redirects.load(Relaxed)
    }

    /// `E` is the inner service's error type.
    #[inline(always)]
    pub(super) fn attach<E>(
        &self,
        head: &mut Parts,
        count_clones: bool,
        has_attempt_timeout: bool,
    ) -> Markers {
        let is_hyper_util =
            || is_hyper_util::<E>() || self.ends_in_hyper_util.get() != Some(&false);
        let capture = count_clones || has_attempt_timeout && is_hyper_util();
        Markers((count_clones || capture).then(|| attach(head, count_clones, capture)))
    }

    #[inline]
    pub(super) fn learn(&self, markers: &Markers, response: &Extensions) {
        if !response.is_empty() && response.get::<RequestUri>().is_some() {
            self.follows_redirects.store(true, Relaxed);
        }
        let Some(attached) = &markers.0 else { return };
        // A timeout between us and a follower makes a response of its own, but leaves a clone.
        let is_uncloned = |clones: &CloneCount| clones.0.load(Relaxed) == 0;
        if attached.clones.as_ref().is_some_and(is_uncloned) {
            self.seems_direct.store(true, Relaxed);
        }
        if let Some(connection) = &attached.connection {
            self.ends_in_hyper_util
                .get_or_init(|| connection.connection_metadata().is_some());
        }
    }

    /// Whether an attempt with no response may have failed on a later hop.
    pub(super) fn redirect_before_error(
        &self,
        markers: &Markers,
        failed_to_connect: bool,
    ) -> Redirect {
        let clones = markers
            .0
            .as_ref()
            .and_then(|markers| markers.clones.as_ref());
        // A follower can be told to clone no extensions. Its first hop had a connection even so.
        let has_connected =
            |connection: &CaptureConnection| connection.connection_metadata().is_some();
        let is_second_connect =
            failed_to_connect && markers.connection().is_some_and(has_connected);
        let is_possible = self.follows_redirects.load(Relaxed)
            || clones.is_some_and(|clones| clones.0.load(Relaxed) > 1 || is_second_connect);
        if is_possible {
            Redirect::Perhaps
        } else {
            Redirect::None
        }
    }
}

fn attach(head: &mut Parts, count_clones: bool, capture: bool) -> Box<Attached> {
    let own_extensions = head.extensions.len();
    let connection = capture.then(|| {
        // The extension's type is private. Laying the request's extensions over ours lets the
        // user's own capture win.
        let mut ours = Request::new(());
        let connection = capture_connection(&mut ours);
        std::mem::swap(ours.extensions_mut(), &mut head.extensions);
        head.extensions.extend(ours.into_parts().0.extensions);
        connection
    });
    let connection = connection.filter(|_| head.extensions.len() > own_extensions);
    let clones = count_clones.then(CloneCount::default);
    if let Some(CloneCount(count)) = &clones {
        head.extensions.insert(CloneCount(count.clone()));
    }
    Box::new(Attached {
        clones,
        connection,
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

impl Markers {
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
            && self
                .0
                .as_ref()
                .is_some_and(|markers| markers.was_connecting)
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

/// Whether a response to a request for `uri` may answer a later request. A redirect can lead back
/// to the same URI, so any response that came through a follower may.
pub(super) fn redirect_of(response: &Extensions, uri: &Uri) -> Redirect {
    let through_follower = response.get().map(|RequestUri(last)| {
        match Origin::of(last).is_none_or(|origin| origin.matches(uri)) {
            true => Redirect::Perhaps,
            false => Redirect::ToOtherOrigin,
        }
    });
    let seen_by_adapter = response.get::<Redirect>().copied();
    through_follower
        .max(seen_by_adapter)
        .unwrap_or(Redirect::None)
}
