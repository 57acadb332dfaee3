//! The waits that response headers give.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

use super::{
    dialects::{COUNTERS, Counter, MILLISECOND_HINTS, RATELIMIT_KEYS},
    items,
    time::{self, MILLISECOND, SECOND},
    values,
};

/// No limit resets after 31 years, so a number from here on is a Unix timestamp.
const LEAST_TIMESTAMP: Duration = Duration::from_secs(1_000_000_000);

/// The wait that `Retry-After` or one of its kin states.
pub(super) fn stated(headers: &HeaderMap, clock: SystemTime) -> Option<Duration> {
    let now = server_time(headers, clock);
    // A date has commas of its own, so each line is tried whole as well as in pieces.
    let coarse = values(headers, "retry-after")
        .chain(items(headers, "retry-after"))
        .filter_map(|text| time::duration(text, SECOND).or_else(|| until(text, now)))
        .max();
    let fine = MILLISECOND_HINTS
        .iter()
        .flat_map(|name| items(headers, name))
        .filter_map(|text| time::duration(text, MILLISECOND))
        .max();
    match (fine, coarse) {
        // `Retry-After` is then the same wait, rounded up to a second.
        (Some(fine), Some(coarse)) if coarse.saturating_sub(fine) < SECOND => Some(fine),
        _ => fine.max(coarse),
    }
}

/// The wait, if the rate-limit fields of any response say that nothing remains.
pub(crate) fn exhausted_for(headers: &HeaderMap, clock: SystemTime) -> Option<Duration> {
    Limits::read(headers, clock).reset
}

/// What the rate-limit fields of a response say, taken together.
#[derive(Default)]
pub(super) struct Limits {
    /// Nothing remains of some limit.
    pub(super) exhausted: bool,
    /// The latest reset of the limits of which nothing remains.
    pub(super) reset: Option<Duration>,
    /// The latest reset of the limits that do not say what remains.
    pub(super) uncounted_reset: Option<Duration>,
}

impl Limits {
    pub(super) fn read(headers: &HeaderMap, clock: SystemTime) -> Self {
        let mut limits = Self::default();
        // This runs for successes too, and most have no such field.
        if headers.keys().any(|name| name.as_str().contains("limit")) {
            let now = server_time(headers, clock);
            COUNTERS
                .iter()
                .for_each(|counter| limits.add_counter(counter, headers, now));
            values(headers, "ratelimit").for_each(|line| limits.add_structured(line, now));
        }
        limits
    }

    fn add(&mut self, exhausted: Option<bool>, reset: Option<Duration>) {
        match exhausted {
            Some(true) => {
                self.exhausted = true;
                self.reset = self.reset.max(reset);
            }
            Some(false) => {}
            None => self.uncounted_reset = self.uncounted_reset.max(reset),
        }
    }

    fn add_counter(&mut self, counter: &Counter, headers: &HeaderMap, now: SystemTime) {
        let reset = |wild: &str| {
            counter.resets.iter().find_map(|name| {
                let name = name.replace('*', wild);
                let texts = values(headers, &name).chain(items(headers, &name));
                texts.filter_map(|text| reset_wait(text, now)).max()
            })
        };
        for name in headers.keys() {
            if let Some(wild) = wildcard(counter.remaining, name.as_str())
                && items(headers, name.as_str()).any(is_zero)
            {
                self.add(Some(true), reset(wild));
            }
        }
        if !counter.remaining.contains('*') && !headers.contains_key(counter.remaining) {
            self.add(None, reset(""));
        }
    }

    /// Reads one line of the IETF `RateLimit` field.
    fn add_structured(&mut self, line: &str, now: SystemTime) {
        // Structured fields allow neither capitals in keys nor these spaces, but servers send both.
        let line = line.to_ascii_lowercase().replace([' ', '\t'], "");
        let mut add = |get: &dyn Fn(&str) -> Option<String>| {
            for (remaining, reset) in RATELIMIT_KEYS {
                let reset = get(reset).and_then(|text| reset_wait(&text, now));
                self.add(get(remaining).as_deref().map(is_zero), reset);
            }
        };
        if let Ok(policies) = Parser::new(&line).parse::<List>() {
            for policy in policies.iter().filter_map(item) {
                add(&|key| number(policy.params.get(key)?));
            }
        } else if let Ok(members) = Parser::new(&line).parse::<Dictionary>() {
            add(&|key| number(&item(members.get(key)?)?.bare_item));
        }
    }
}

fn item(entry: &ListEntry) -> Option<&sfv::Item> {
    match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    }
}

fn number(item: &BareItem) -> Option<String> {
    match item {
        BareItem::Integer(number) => Some(number.to_string()),
        BareItem::Decimal(number) => Some(number.to_string()),
        _ => None,
    }
}

/// A negative count is not zero: some servers send `-1` for "no limit".
fn is_zero(count: &str) -> bool {
    count.parse() == Ok(0.0)
}

/// What the `*` of `pattern` stands for in `name`, if they match.
fn wildcard<'a>(pattern: &str, name: &'a str) -> Option<&'a str> {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start)?.strip_suffix(end),
        None => (name == pattern).then_some(""),
    }
}

/// Reads a reset: a delay, a date, or a Unix timestamp in seconds or milliseconds.
fn reset_wait(text: &str, now: SystemTime) -> Option<Duration> {
    let Some(number) = time::duration(text, SECOND) else {
        return until(text, now);
    };
    if number == Duration::MAX {
        return Some(number);
    }
    let timestamp = [number / 1000, number]
        .into_iter()
        .find(|stamp| *stamp >= LEAST_TIMESTAMP);
    Some(timestamp.map_or(number, |stamp| stamp.saturating_sub(time::since_epoch(now))))
}

fn until(date: &str, now: SystemTime) -> Option<Duration> {
    Some(
        time::date(date, now)?
            .duration_since(now)
            .unwrap_or_default(),
    )
}

/// A server's times are measured on its own clock, so that a wrong local one does no harm.
fn server_time(headers: &HeaderMap, clock: SystemTime) -> SystemTime {
    // Of several dates, the earliest gives the longest wait.
    items(headers, "date")
        .filter_map(|text| time::date(text, clock))
        .min()
        .unwrap_or(clock)
}
