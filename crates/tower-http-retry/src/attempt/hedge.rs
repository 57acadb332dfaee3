//! When a call gets a second copy, and the sending of it.

use std::task::{Context, Poll};

use http::Request;
use tokio::time::Instant;

use super::{Inner, InnerBody, call::Call, flights::Sent};
use crate::{
    ReplayBody,
    decide::{self, Grounds},
    time::When,
};

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    /// When the attempt that went out at `sent` is due for a hedge.
    #[inline]
    pub(super) fn hedge_at(&self, sent: Instant, now: Instant) -> When {
        let settings = &self.lane.settings;
        // An upstream that deduplicates would answer the twin with a 409.
        let may_hedge = settings.hedge.is_some()
            && self.attempts == 1
            && settings.max_attempts > 1
            && Grounds::of(&self.head, settings) == Grounds::Idempotent
            && decide::key_retention(&self.head, settings).is_none();
        let after = may_hedge.then(|| self.lane.control.hedge_after(&self.head, now));
        after
            .flatten()
            .map_or(When::Never, |after| When::after(sent, after))
    }

    /// Sends a second copy, but only if it can go at once.
    pub(super) fn send_hedge(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Option<(S::Future, Sent)> {
        let can_go =
            self.upload.is_complete() && matches!(self.inner.poll_ready(cx), Poll::Ready(Ok(())));
        let ticket = can_go
            .then(|| self.lane.control.pay_for_hedge(&self.head, now))
            .flatten();
        let hedge = ticket.and_then(|ticket| {
            let (mut head, body) = (self.head.restore()?, self.upload.next(&self.head)?);
            let (sent, _) = self.stamp(&mut head, Some(ticket), now);
            Some((self.inner.call(Request::from_parts(head, body)), sent))
        });
        self.release_inner();
        hedge
    }
}
