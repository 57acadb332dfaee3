//! Has an attempt's outcome classified, tells the other calls of it, and records it.

use std::time::{Duration, SystemTime};

use http::{Response, StatusCode};
use tokio::time::Instant;
use tower::BoxError;

use super::{call::Call, flights::Sent, history::Last};
use crate::{
    Attempt, Error, ErrorKind, Outcome, Report, Seen,
    adapters::{self, Redirected},
    body::Held,
    classify::{self, Class, Finding, Reply},
    control::Signal,
    decide,
    hooks::HeadOrError,
};

/// What a tonic server answers when the `grpc-timeout` runs out.
const GRPC_CANCELLED: u8 = 1;

impl<S, B, R> Call<S, B, R> {
    #[inline]
    fn outcome<T>(&self, response: &Response<T>) -> Outcome {
        let is_grpc = self.is_grpc && response.status() == StatusCode::OK;
        let code = is_grpc
            .then(|| classify::grpc_status(response.headers()))
            .flatten();
        code.map_or(Outcome::Status(response.status()), Outcome::Grpc)
    }

    #[inline]
    pub(super) fn looks_good<T>(&self, response: &Response<T>) -> bool {
        classify::is_success(response.status(), response.headers(), self.is_grpc)
    }

    pub(super) fn reply<'a>(&self, response: &'a Response<Held<R>>, now: Instant) -> Reply<'a> {
        Reply {
            status: response.status(),
            headers: response.headers(),
            body: response.body().read(),
            has_key: decide::key(&self.head, &self.lane.settings).is_some(),
            after_perhaps_processed: self
                .history
                .as_ref()
                .is_some_and(|past| past.may_have_applied),
            deduplicated: decide::key_retention(&self.head, &self.lane.settings).is_some(),
            grpc: self.is_grpc,
            patience: self.end().left(now),
            clock: SystemTime::now(),
        }
    }

    pub(super) fn judge_response(
        &mut self,
        mut sent: Sent,
        response: Response<Held<R>>,
        received: Instant,
        now: Instant,
    ) {
        let outcome = self.outcome(&response);
        if outcome == Outcome::Grpc(GRPC_CANCELLED) && self.limits.deadline.has_passed(now) {
            return self.judge_timeout(sent, now);
        }
        let body = classify::decoded(response.headers(), response.body().read());
        let mut finding = if self.looks_good(&response) {
            Finding::perhaps_processed(Class::Success)
        } else {
            classify::response(&Reply {
                body: &body,
                ..self.reply(&response, received)
            })
        };
        if let Some(beneath) = response.extensions().get() {
            finding.processed = self.may_have_applied_beneath(beneath);
        }
        if response.extensions().get::<Redirected>().is_some() || adapters::hides_redirects::<S>() {
            finding.processed = true;
            finding.invited = false;
        }

        let elapsed = received.saturating_duration_since(sent.at);
        let headers = response.headers();
        let signal = match finding.class {
            Class::Success => Signal::Success {
                took: elapsed,
                headers,
            },
            _ => signal(finding, None),
        };
        self.observe(&mut sent, signal, now);
        self.overrule(&mut finding, Ok((response.status(), headers)), &body);

        let attempt = Attempt {
            number: sent.number,
            outcome,
            elapsed,
            connect_time: adapters::connect_time(response.extensions(), sent.at),
            wait: None,
        };
        let answered_in = received.saturating_duration_since(self.active_since(sent.at));
        let history = self.history();
        history.answered_in(answered_in);
        history.record(attempt, finding, Last::Response(response), received);
    }

    pub(super) fn judge_error(&mut self, sent: Sent, error: BoxError, now: Instant) {
        let (kind, mut finding) = if self.upload.has_failed() {
            (
                ErrorKind::RequestBody,
                Finding::perhaps_processed(Class::Permanent),
            )
        } else if let Some(beneath) = Error::find(&*error) {
            let finding = Finding {
                processed: self.may_have_applied_beneath(beneath.report()),
                ..Finding::unprocessed(Class::Permanent)
            };
            (beneath.kind(), finding)
        } else {
            let (cause, mut finding) = classify::error(&*error);
            finding.processed |= self.upload.is_empty() && classify::is_go_away(&*error);
            let elapsed = now.saturating_duration_since(sent.at);
            finding.processed |= elapsed >= self.lane.settings.trust_refused_stream
                && classify::is_refused_stream(&*error);
            (ErrorKind::of_cause(cause), finding)
        };
        finding.processed |= adapters::hides_redirects::<S>();
        self.judge_failure(sent, kind, Some(error), finding, now);
    }

    /// A report under another key is about a side call, which may have come after ours had run.
    fn may_have_applied_beneath(&self, beneath: &Report) -> bool {
        let ours = decide::key(&self.head, &self.lane.settings);
        let is_ours = ours.is_none() || ours == beneath.idempotency_key().map(str::as_bytes);
        beneath.may_have_applied() || !is_ours
    }

    pub(super) fn judge_timeout(&mut self, sent: Sent, now: Instant) {
        let finding = Finding::perhaps_processed(Class::Transient);
        self.judge_failure(sent, ErrorKind::AttemptTimeout, None, finding, now);
    }

    pub(super) fn judge_failure(
        &mut self,
        mut sent: Sent,
        kind: ErrorKind,
        source: Option<BoxError>,
        mut finding: Finding,
        now: Instant,
    ) {
        // A layer beneath that enforces our deadline may be the first to notice that it has passed.
        let kind = match self.out_of_time(now) {
            Some(reason) if kind.is_timeout() => ErrorKind::of_stop(reason),
            _ => kind,
        };
        let elapsed = now.saturating_duration_since(sent.at);
        let timeout = kind.is_timeout().then_some(elapsed);
        self.observe(&mut sent, signal(finding, timeout), now);
        let timed_out = std::io::Error::from(std::io::ErrorKind::TimedOut);
        let error = source
            .as_deref()
            .map_or(&timed_out as _, |source| source as _);
        self.overrule(&mut finding, Err(error), &[]);
        let attempt = Attempt {
            number: sent.number,
            outcome: Outcome::Error(kind),
            elapsed,
            connect_time: (kind == ErrorKind::Connect).then_some(elapsed),
            wait: None,
        };
        self.history()
            .record(attempt, finding, Last::Error(kind, source), now);
    }

    /// Lets the user's closure have the last word on whether another attempt is worth it.
    fn overrule(&self, finding: &mut Finding, outcome: HeadOrError<'_>, body: &[u8]) {
        let Some(judge) = &self.lane.settings.retry_if else {
            return;
        };
        let worth_retrying = decide::is_worth_retrying(finding.class);
        match (judge.0)(&Seen {
            worth_retrying,
            outcome,
            body,
        }) {
            true if !worth_retrying => finding.class = Class::Transient,
            false if worth_retrying => finding.class = Class::Permanent,
            _ => {}
        }
    }

    #[inline]
    pub(super) fn observe(&self, sent: &mut Sent, signal: Signal<'_>, now: Instant) {
        if let Some(ticket) = sent.ticket.take() {
            self.lane.control.observe(&self.head, ticket, signal, now);
        }
    }
}

/// What a failure tells the other calls to its origin.
fn signal(finding: Finding, timeout: Option<Duration>) -> Signal<'static> {
    match finding.class {
        Class::Transient => Signal::Failure { timeout },
        Class::RateLimited => Signal::RateLimited { hint: finding.hint },
        Class::OutOfQuota => Signal::OutOfQuota { hint: finding.hint },
        Class::Success | Class::InProgress | Class::KeyReused | Class::Permanent => Signal::Neutral,
    }
}
