use std::{sync::Arc, time::Duration};

use http::request::Parts;
use tokio::time::Instant;

use super::history::History;
use crate::{
    ReplayBody, StopReason,
    adapters::grpc,
    body::Upload,
    decide,
    prepare::{Limits, Snapshot},
    shared::Lane,
    time::When,
};

/// All that a call knows, in whatever state it is.
pub(super) struct Call<S, B, R> {
    pub(super) lane: Arc<Lane>,
    /// The instance that the next attempt goes to.
    pub(super) inner: S,
    pub(super) head: Snapshot,
    pub(super) upload: Upload<B>,
    pub(super) limits: Limits,
    pub(super) is_grpc: bool,
    /// Whether this call fetches the rest of another's response.
    pub(super) is_resume: bool,
    pub(super) started: Instant,
    pub(super) first_sent: Option<Instant>,
    pub(super) attempts: u32,
    /// Made at the first trouble.
    pub(super) history: Option<Box<History<R>>>,
}

impl<S, B: ReplayBody, R> Call<S, B, R> {
    #[inline(always)]
    pub(super) fn new(
        lane: Arc<Lane>,
        inner: S,
        head: &mut Parts,
        body: B,
        now: Instant,
    ) -> Box<Self> {
        let is_grpc = grpc::is_grpc(head);
        let limits = Limits::new(&lane.settings, head, is_grpc, now);
        let upload = Upload::new(body, &head.extensions, &lane.held_bytes);
        let settings = &lane.settings;
        settings
            .key
            .apply(head, upload.is_empty(), &settings.declarations);
        // Allocating first lets the call be built in its box, and not copied there.
        let mut call = Box::write(
            Box::new_uninit(),
            Self {
                head: Snapshot::without_headers(head),
                upload,
                lane,
                inner,
                limits,
                is_grpc,
                is_resume: false,
                started: now,
                first_sent: None,
                attempts: 0,
                history: None,
            },
        );
        call.head.keep_headers(&head.headers);
        call
    }
}

impl<S, B, R> Call<S, B, R> {
    pub(super) fn history(&mut self) -> &mut History<R> {
        self.history
            .get_or_insert_with(|| Box::new(History::new(&self.head, self.started)))
    }

    /// When the call must have its final response head.
    #[inline]
    pub(super) fn end(&self) -> When {
        match self.first_sent {
            Some(sent) => self.limits.end(self.active_since(sent)),
            None => self.limits.end_of_queueing(),
        }
    }

    /// When an attempt that was sent at `sent` must have its response head.
    #[inline]
    pub(super) fn end_of_attempt(&self, sent: Instant) -> When {
        self.end()
            .min(When::after(sent, self.lane.settings.attempt_timeout))
    }

    /// `sent`, or the upload's last progress if that is later.
    #[inline]
    pub(super) fn active_since(&self, sent: Instant) -> Instant {
        self.upload
            .progress()
            .map_or(sent, |progress| progress.max(sent))
    }

    #[inline]
    pub(super) fn is_past_deadline(&self) -> bool {
        let deadline = self.limits.deadline;
        deadline != When::Never && deadline.has_passed(Instant::now())
    }

    /// The limit that has run out, if one has.
    #[inline]
    pub(super) fn out_of_time(&self, now: Instant) -> Option<StopReason> {
        let end = self.end();
        end.has_passed(now).then(|| self.limits.name_of(end))
    }

    /// When the upstream may have forgotten the request's key.
    #[inline]
    pub(super) fn key_expiry(&self) -> When {
        let Some(sent) = self.first_sent else {
            return When::Never;
        };
        let retention = decide::key_retention(&self.head, &self.lane.settings);
        When::after(sent, retention.unwrap_or(Duration::MAX))
    }

    /// Gives up any permit that the inner service holds, or is in line for.
    pub(super) fn release_inner(&mut self)
    where
        S: Clone,
    {
        self.inner = self.inner.clone();
    }
}
