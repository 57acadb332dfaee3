use std::time::Duration;

use http::{HeaderMap, request::Parts};
use tokio::time::Instant;

use super::{Deadline, deadline};
use crate::{StopReason, adapters::grpc, settings::Settings, time::When};

/// Long enough for a slow model's answer, short enough that nobody takes a stall for a hang.
const DEFAULT_MAX_ELAPSED: Duration = Duration::from_secs(120);

/// The time limits of one call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Runs from `call` to the end of the response body.
    pub(crate) deadline: When,
    /// Runs from the first send, or the upload's last progress, to the final response head.
    max_elapsed: Duration,
    /// When a layer above stops waiting for the response head.
    inherited: When,
}

impl Limits {
    #[inline(always)]
    pub(crate) fn new(settings: &Settings, head: &Parts, is_grpc: bool, now: Instant) -> Self {
        let mut deadline = settings.deadline.map(|time| When::after(now, time));
        let mut inherited = When::Never;
        if let Some(own) = head.extensions.get::<Deadline>() {
            deadline = least(deadline, own.whole_call);
            inherited = own.head;
        }
        if is_grpc && let Some(timeout) = grpc::timeout(&head.headers) {
            deadline = least(deadline, When::after(now, timeout));
        }
        Self {
            deadline: deadline.unwrap_or(When::Never),
            inherited,
            max_elapsed: settings.max_elapsed.unwrap_or(match deadline {
                Some(_) => Duration::MAX,
                None => DEFAULT_MAX_ELAPSED,
            }),
        }
    }

    /// The limit for a call that has sent nothing yet.
    #[inline]
    pub(crate) fn end_of_queueing(&self) -> When {
        self.deadline.min(self.inherited)
    }

    /// Starts `max_elapsed`. What is left of an inherited limit becomes a part of it, and so starts
    /// again with it when an upload moves on.
    #[inline]
    pub(crate) fn start(&mut self, now: Instant) {
        self.max_elapsed = self.max_elapsed.min(self.inherited.left(now));
    }

    /// The earlier of the two limits, with `max_elapsed` running since `active`.
    #[inline]
    pub(crate) fn end(&self, active: Instant) -> When {
        self.deadline.min(When::after(active, self.max_elapsed))
    }

    /// Which of the two limits `end` stands for.
    pub(crate) fn name_of(&self, end: When) -> StopReason {
        if end == self.deadline {
            StopReason::Deadline
        } else {
            StopReason::MaxElapsed
        }
    }

    /// Tells the layers beneath, and the upstream, how long this attempt has.
    #[inline(always)]
    pub(crate) fn stamp(
        &self,
        head: &mut Parts,
        end: When,
        end_of_attempt: When,
        settings: &Settings,
        is_grpc: bool,
        now: Instant,
    ) {
        let stamp = Deadline {
            at: end,
            whole_call: self.deadline,
            head: end_of_attempt,
        };
        match head.extensions.get_mut() {
            Some(own) => *own = stamp,
            None => drop(head.extensions.insert(stamp)),
        }

        // `max_elapsed` stays off the wire: a server would take it as a limit on a long response.
        if (is_grpc || settings.deadline_header.is_some()) && self.deadline != When::Never {
            write_time_left(
                &mut head.headers,
                self.deadline.left(now),
                settings,
                is_grpc,
            );
        }
    }
}

fn write_time_left(headers: &mut HeaderMap, left: Duration, settings: &Settings, is_grpc: bool) {
    // A header map that is full goes out as the caller made it.
    if let Some(name) = &settings.deadline_header {
        let _ = headers.try_insert(name, deadline::header_value(left));
    }
    if is_grpc {
        grpc::set_timeout(headers, left);
    }
}

fn least<T: Ord + Copy>(known: Option<T>, other: T) -> Option<T> {
    Some(known.map_or(other, |known| known.min(other)))
}
