//! The end of a call: its report, its events and its result.

use std::{mem, pin::Pin};

use http::Response;
use tokio::time::Instant;

use super::{
    State,
    call::Call,
    flights::Flights,
    history::{History, Last},
};
use crate::{
    Error, ErrorKind, Report, ResponseBody, StopReason,
    body::Held,
    decide::{self, Grounds},
    report::events,
};

impl<S, B, R> Call<S, B, R> {
    pub(super) fn finish(
        &mut self,
        reason: StopReason,
    ) -> Result<Response<ResponseBody<R>>, Error> {
        let (report, last) = self.close(reason);
        if let (Some(hook), Some(_)) = (&self.lane.settings.on_give_up, report.failure()) {
            (hook.0)(&report);
        }
        let (kind, source) = match last {
            Some(Last::Response(response)) => {
                let mut response = response.map(Held::into_body);
                if !report.is_first_try_success() {
                    response.extensions_mut().insert(report);
                }
                return Ok(response);
            }
            // Time that runs out between attempts is the error. The last one is its cause.
            Some(Last::Error(_, source)) if ErrorKind::of_stop(reason).is_timeout() => {
                (ErrorKind::of_stop(reason), source)
            }
            Some(Last::Error(kind, source)) => (kind, source),
            None => (ErrorKind::of_stop(reason), None),
        };
        Err(Error::new(kind, source, report, &self.head, self.is_grpc))
    }

    /// The caller has dropped the call. If anything was sent, the log must say so, with the key.
    pub(super) fn cancel<F>(&mut self, state: &State<R>, flights: Pin<&mut Flights<F>>) {
        if self.attempts == 0 {
            return self.lane.count_give_up(StopReason::Cancelled);
        }
        let now = Instant::now();
        self.abandon(flights, now);
        if let State::Reading {
            reading: Some(reading),
        } = state
        {
            let elapsed = now.saturating_duration_since(reading.sent.at);
            self.history()
                .record_abandoned(reading.sent.number, elapsed);
        }
        self.close(StopReason::Cancelled);
    }

    /// Drops the attempts that are still out.
    #[inline]
    pub(super) fn abandon<F>(&mut self, mut flights: Pin<&mut Flights<F>>, now: Instant) {
        while let Some(sent) = flights.as_mut().drop_oldest() {
            let elapsed = now.saturating_duration_since(sent.at);
            self.history().record_abandoned(sent.number, elapsed);
        }
    }

    fn close(&mut self, reason: StopReason) -> (Report, Option<Last<R>>) {
        let history = self.history.take();
        let mut history = history.map_or_else(|| History::new(&self.head, self.started), |h| *h);
        history.log_failures(&self.head);

        let settings = &self.lane.settings;
        let key = decide::key(&self.head, settings);
        let last = (
            history.attempts.last().map(|attempt| attempt.outcome),
            history.finding,
        );
        let grounds = Grounds::of(&self.head, settings);
        let now = Instant::now();
        // A hint to an attempt's twin still stands.
        let hint_left = Some(history.not_before.left(now)).filter(|left| !left.is_zero());
        let mut report = Report {
            history: mem::take(&mut history.attempts),
            stop_reason: reason,
            failure: decide::failure(reason, last, history.may_have_applied, grounds),
            may_have_applied: history.may_have_applied,
            retry_after: history.finding.hint.max(hint_left),
            elapsed: now.saturating_duration_since(self.started),
            budget_wait: history.budget_wait,
            pacer_wait: history.pacer_wait,
            request_id: history.request_id,
            key: key.map(|key| String::from_utf8_lossy(key).into_owned()),
        };
        if let Some(beneath) = history.last.as_ref().and_then(Last::report) {
            report.absorb(beneath);
        }

        events::call_ended(
            &self.head,
            &report,
            self.head.is_sensitive(&settings.key.header),
        );
        if !reason.is_success() {
            self.lane.count_give_up(reason);
        }
        (report, history.last)
    }
}
