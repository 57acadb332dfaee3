use std::time::Duration;

use http::{HeaderMap, HeaderValue, header::AsHeaderName};
use tokio::time::Instant;

use crate::time::{HORIZON, When};

/// A request extension: the moment by which the whole call must be over.
///
/// It covers queueing, every attempt and wait, and reading the response body. If the layer has a
/// [`deadline`](crate::RetryBuilder::deadline) too, the earlier one wins. Each attempt of a
/// call with a deadline, a `max_elapsed` or an attempt timeout carries one for the layers beneath.
///
/// ```
/// use std::time::Duration;
/// use tower_http_retry::Deadline;
///
/// let request = http::Request::get("https://api.example.com/")
///     .extension(Deadline::after(Duration::from_secs(5)))
///     .body(String::new())?;
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline {
    /// What [`remaining`](Self::remaining) counts down to.
    pub(crate) at: When,
    /// What binds the response body too. The `max_elapsed` of a layer above does not.
    pub(crate) whole_call: When,
    /// When a layer above will drop this attempt, if it has no response head by then.
    pub(crate) head: When,
}

impl Deadline {
    /// The deadline that falls `time` from now. `Duration::MAX` never comes.
    pub fn after(time: Duration) -> Self {
        Self::at(When::after(Instant::now(), time))
    }

    pub(crate) fn at(at: When) -> Self {
        Self {
            at,
            whole_call: at,
            head: When::Never,
        }
    }

    /// The time left, or zero once the deadline has passed. It is at most 30 years, so it can be
    /// added to an `Instant`.
    pub fn remaining(&self) -> Duration {
        self.at.left(Instant::now()).min(HORIZON)
    }

    /// Reads the header that [`deadline_header`](crate::RetryBuilder::deadline_header) writes:
    /// the whole milliseconds that the caller will still wait.
    ///
    /// Of several values the shortest wins, and an unreadable one counts for nothing. Give the
    /// layer a [`deadline`](crate::RetryBuilder::deadline) of its own, and an untrusted caller can
    /// only shorten the time.
    pub fn from_header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<Self> {
        let millis = headers
            .get_all(name)
            .iter()
            .filter_map(|value| value.to_str().ok())
            .flat_map(|list| list.split(','))
            .filter_map(|item| item.trim().parse().ok())
            .min()?;
        Some(Self::after(Duration::from_millis(millis)))
    }

    /// Never zero, which some proxies read as "no limit".
    pub(crate) fn header_value(left: Duration) -> HeaderValue {
        let millis = u64::try_from(left.as_millis()).unwrap_or(u64::MAX);
        millis.max(1).into()
    }
}
