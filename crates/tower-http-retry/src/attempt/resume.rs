//! Hands a finished call to its response body, so that a cut download can go on.

use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, Response};
use tokio::time::Instant;

use super::{Inner, InnerBody, ResponseFuture, call::Call, flights::Flights, history::Last};
use crate::{
    Attempt, ErrorKind, Outcome, Repeatable, ReplayBody, Report, ResponseBody,
    body::{Download, Reopen, Reopening},
    classify::{Class, Finding},
};

/// Gives the body its deadline, and takes the call for it if it could be resumed.
#[inline]
pub(super) fn attach_to_body<S: Inner<B, R>, B: ReplayBody, R: InnerBody>(
    response: &mut Response<ResponseBody<R>>,
    slot: &mut Option<Box<Call<S, B, R>>>,
) {
    let Some(call) = slot else { return };
    response
        .body_mut()
        .set_deadline(call.limits.deadline, call.is_grpc);
    if call.head.method() == Method::GET
        && let Some(download) = Download::of(response.status(), response.headers())
        && !call.is_resume
        && call.upload.is_complete()
        && call.head.extension() != Some(&Repeatable::No)
        && let Some(call) = slot.take()
    {
        response.body_mut().resume_with(download, call);
    }
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Reopen<R> for Call<S, B, R> {
    fn attempts(&self) -> u32 {
        self.attempts
    }

    fn reopen(
        &mut self,
        headers: [(HeaderName, HeaderValue); 2],
        spent: u32,
        made_progress: bool,
    ) -> Option<Reopening<R>> {
        let now = Instant::now();
        let mut head = self.head.restore()?;
        for (name, value) in headers {
            head.headers.try_insert(name, value).ok()?;
        }
        let body = self.upload.next(&self.head)?;
        let mut call = Call::new(self.lane.clone(), self.inner.clone(), &mut head, body, now);
        call.limits = self.limits;
        call.is_resume = true;
        call.attempts = spent;
        call.first_sent = Some(now);

        // The cut counts as a failed attempt, so the rest is a retry like any other: within the
        // attempts, the deadline and the budget. After progress it needs no backoff.
        let cut = Attempt {
            number: spent,
            outcome: Outcome::Error(ErrorKind::Transport),
            elapsed: self
                .first_sent
                .map_or(Duration::ZERO, |at| now.saturating_duration_since(at)),
            connect_time: None,
            wait: None,
        };
        let finding = Finding::perhaps_processed(Class::Transient);
        call.history()
            .record(cut, finding, Last::Error(ErrorKind::Transport, None), now);
        let state = call.decide(if made_progress { 0.0 } else { rand::random() }, now);

        let future = ResponseFuture::at(call, state, Flights::none());
        Some(Box::pin(async move {
            let response = future.await.ok()?;
            let last = response
                .extensions()
                .get::<Report>()?
                .history()
                .last()?
                .number;
            Some((response, last))
        }))
    }
}
