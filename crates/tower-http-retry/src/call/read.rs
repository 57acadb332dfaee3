//! Reads as much of a response's body as its verdict needs.

use std::{future::poll_fn, time::Duration};

use http::{Method, Response};
use tokio::time::Instant;

use super::{Answer, Call, Inner, InnerBody, send::Sent};
use crate::{
    body::{Held, ReplayBody, stall_timeout},
    classify::{self, FirstEvent},
    time::{self, When},
};

/// How much of a failed response is read, and for how long. That frees its connection for reuse,
/// and is enough for any error document.
const PEEK_BYTES: usize = 64 << 10;
const PEEK_TIME: Duration = Duration::from_secs(1);
/// How much of an LLM's finished answer is part of its attempt. It covers a full batch of
/// embeddings in base64.
const LLM_ANSWER_BYTES: usize = 64 << 20;

/// How much of a success is part of its attempt, so that a failure to read it is retried.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wanted {
    Nothing,
    FirstEvent,
    UpTo(usize),
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    pub(super) async fn read_and_judge(&mut self, mut sent: Sent, answer: Answer<R>) {
        let received = Instant::now();
        self.extend_for_upload(&mut sent);
        let answer = match answer {
            Answer::Response(response) => self.read(response, &sent, received).await,
            answer => answer.map(Held::unread),
        };
        self.judge(sent, answer, received);
    }

    #[inline]
    pub(super) fn is_success<T>(&self, response: &Response<T>) -> bool {
        classify::is_success(response.status(), response.headers(), self.head.is_grpc())
    }

    #[inline]
    pub(super) fn wanted_of_success<T>(&self, response: &Response<T>) -> Wanted {
        let (settings, headers) = (self.scope.settings(), response.headers());
        let is_open_ended = || response.status().is_informational() || classify::is_stream(headers);
        match settings.buffer_response {
            _ if self.range.is_some() => Wanted::Nothing,
            // A GET subscribes to events, and the first may wait for the caller's next request.
            _ if settings.llm && classify::is_event_stream(headers) => match *self.head.method() {
                Method::GET => Wanted::Nothing,
                _ => Wanted::FirstEvent,
            },
            Some(limit) if !is_open_ended() => Wanted::UpTo(limit),
            None if settings.llm && classify::has_whole_answer(&self.head, headers) => {
                Wanted::UpTo(LLM_ANSWER_BYTES)
            }
            _ => Wanted::Nothing,
        }
    }

    async fn read(&mut self, response: Response<R>, sent: &Sent, now: Instant) -> Answer<Held<R>> {
        let stall = stall_timeout(self.scope.settings(), &response);
        let mut response = response.map(|body| Held::new(body, stall));

        if !self.is_success(&response) {
            let context = self.context(sent, now);
            if classify::wants_body(response.status(), response.headers(), &context) {
                // Whatever comes of this reading, the response stands.
                let end = self.state.end().min(When::after(now, PEEK_TIME));
                let peek = poll_fn(|cx| response.body_mut().poll_read(PEEK_BYTES, |_| false, cx));
                time::timeout_at(end, peek).await;
            }
            return Answer::Response(response);
        }

        let (limit, mut first_event) = match self.wanted_of_success(&response) {
            Wanted::Nothing => return Answer::Response(response),
            Wanted::FirstEvent => (PEEK_BYTES, Some(FirstEvent::default())),
            Wanted::UpTo(limit) => (limit, None),
        };
        let mut is_enough = |read: &[u8]| first_event.as_mut().is_some_and(|e| e.is_whole(read));
        let reading = poll_fn(|cx| response.body_mut().poll_read(limit, &mut is_enough, cx));
        if time::timeout_at(sent.end, reading).await.is_none() {
            return Answer::TimedOut;
        }
        match response.body_mut().take_error() {
            Some(error) => Answer::BodyError(error.into()),
            None => Answer::Response(response),
        }
    }
}
