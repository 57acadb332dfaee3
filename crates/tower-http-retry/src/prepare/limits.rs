use std::time::Duration;

use http::{HeaderMap, request::Parts};
use tokio::time::Instant;

use super::{Deadline, deadline};
use crate::{StopReason, adapters::grpc, settings::Settings, time::When};

/// Long enough for a slow model's answer, short enough that nobody takes a stall for a hang.
const DEFAULT_MAX_ELAPSED: Duration = Duration::from_secs(120);

/// The two clocks of one call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Runs from `call` to the end of the response body.
    pub(crate) deadline: When,
    /// Runs from the first send, or the upload's last progress, to the final response head.
    pub(crate) max_elapsed: Duration,
}

impl Limits {
    #[inline(always)]
    pub(crate) fn new(settings: &Settings, head: &Parts, is_grpc: bool, now: Instant) -> Self {
        let mut deadline = settings.deadline.map(|time| When::after(now, time));
        let mut max_elapsed = settings.max_elapsed;
        match head.extensions.get::<Deadline>() {
            Some(own) if own.binds_body => deadline = least(deadline, own.at),
            Some(inherited) => max_elapsed = least(max_elapsed, inherited.at.left(now)),
            None => {}
        }
        if is_grpc && let Some(timeout) = grpc::timeout(&head.headers) {
            deadline = least(deadline, When::after(now, timeout));
        }
        Self {
            deadline: deadline.unwrap_or(When::Never),
            max_elapsed: max_elapsed.unwrap_or(match deadline {
                Some(_) => Duration::MAX,
                None => DEFAULT_MAX_ELAPSED,
            }),
        }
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
        settings: &Settings,
        is_grpc: bool,
        now: Instant,
    ) {
        let stamp = Deadline {
            at: end,
            binds_body: end == self.deadline && end != When::Never,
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
