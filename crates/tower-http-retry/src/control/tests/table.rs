//! What cannot be seen from outside: what a healthy call touches, and which lines are kept.

use std::{cell::Cell, collections::HashSet, sync::Arc, time::Duration};

use http::HeaderName;

use crate::{
    control::{Cause, Control, Options, Participant, Signal, Target, table::ORIGINS},
    policy::Account,
};

/// A request that counts how often its origin and its path are read.
#[derive(Default)]
struct CountingTarget {
    host: String,
    path: String,
    credential: String,
    origin_reads: Cell<u32>,
    path_reads: Cell<u32>,
}

impl Target for CountingTarget {
    fn scheme(&self) -> &str {
        "http"
    }

    fn authority(&self) -> &str {
        self.origin_reads.set(self.origin_reads.get() + 1);
        &self.host
    }

    fn service(&self) -> u64 {
        0
    }

    fn label(&self) -> String {
        self.host.clone()
    }

    fn path(&self) -> &str {
        self.path_reads.set(self.path_reads.get() + 1);
        &self.path
    }

    fn header(&self, name: &HeaderName) -> Option<&[u8]> {
        (name == "authorization").then_some(self.credential.as_bytes())
    }

    fn account(&self) -> Option<&Account> {
        None
    }
}

const SUCCESS: Signal = Signal::Answered {
    took: Duration::ZERO,
};
const FAULT: Signal = Signal::Failed {
    cause: Cause::Fault,
    hint: None,
};

/// Makes a call of one attempt. `None` if its origin was in trouble already.
fn call(control: &Control, host: impl ToString, signal: Signal) -> Option<CountingTarget> {
    let request = CountingTarget {
        host: host.to_string(),
        ..CountingTarget::default()
    };
    let mut participant = Participant::default();
    let permit = participant.pass(control, &request)?;
    participant.observe(control, &request, permit, signal);
    participant.end(control);
    Some(request)
}

#[tokio::test(start_paused = true)]
async fn a_healthy_call_is_not_looked_at() {
    let control = Control::new(Options::default(), |_| {});
    assert_eq!(call(&control, "a", SUCCESS).unwrap().origin_reads.get(), 0);
    // The table's lock is taken only after the path has been read.
    call(&control, "b", FAULT);
    assert_eq!(call(&control, "a", SUCCESS).unwrap().path_reads.get(), 0);
}

#[tokio::test(start_paused = true)]
async fn state_is_capped_and_dropped_after_the_trouble() {
    let control = Control::new(Options::default(), |_| {});
    for host in 0..=ORIGINS {
        call(&control, host, FAULT);
    }
    assert!(call(&control, ORIGINS - 1, SUCCESS).is_none());
    assert!(call(&control, ORIGINS, SUCCESS).is_some());

    tokio::time::advance(Duration::from_secs(62)).await;
    assert!(call(&control, 0, SUCCESS).is_some());
    assert!(control.table.is_empty());
}

/// The lines that are made when these requests fail. Each is a host, a path and a credential.
fn lines(requests: impl IntoIterator<Item = [impl Into<String>; 3]>) -> usize {
    let control = Control::new(Options::default(), |_| {});
    let line = |[host, path, credential]: [String; 3]| {
        let request = CountingTarget {
            host,
            path,
            credential,
            ..CountingTarget::default()
        };
        control.find_or_make_line(&request).unwrap()
    };
    let made = Vec::from_iter(requests.into_iter().map(|it| line(it.map(Into::into))));
    made.iter().map(Arc::as_ptr).collect::<HashSet<_>>().len()
}

#[test]
fn a_line_is_for_one_origin_account_and_route_without_its_ids() {
    for (one, other, expected) in [
        (["a", "/to/1", "k"], ["A:80", "/to/abc2", "k"], 1),
        (["a", "/", "k"], ["a:443", "/", "k"], 2),
        (["a", "/gpt-4o", "k"], ["a", "/gpt-5o", "k"], 2),
        (["a", "/", "k,1"], ["a", "/", "k,2"], 2),
        (["a", "/", "AWS4-k,1"], ["a", "/", "AWS4-k,2"], 1),
        (["a", "/", "AWS4-k,1"], ["a", "/", "AWS4-j,1"], 2),
    ] {
        assert_eq!(lines([one, other]), expected, "{other:?}");
    }
}

#[test]
fn past_four_routes_or_32_accounts_the_rest_share_a_line() {
    let names = (1..50).map(|length| "x".repeat(length)).collect::<Vec<_>>();
    assert_eq!(lines(names.iter().map(|path| ["a", path, "k"])), 4 + 1);
    assert_eq!(lines(names.iter().map(|key| ["a", "/", key])), 32 + 1);
}
