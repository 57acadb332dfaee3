//! What cannot be seen from outside: what a healthy call touches, and what is kept.

use std::{cell::Cell, time::Duration};

use http::HeaderName;

use crate::{
    control::{Cause, Control, Options, Participant, Signal, Target, table::ORIGINS},
    policy::Account,
};

/// A request that counts how often its origin and its path are read.
#[derive(Default)]
struct CountingTarget {
    host: String,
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
        "/"
    }

    fn header(&self, _: &HeaderName) -> Option<&[u8]> {
        None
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
