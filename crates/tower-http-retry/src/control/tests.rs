//! The parts alone, with time passed in by hand.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Wake, Waker},
};

use http::{HeaderMap, Request};

use super::{table::CAPACITY, *};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const FAILURE: Signal<'static> = Signal::Failure { timeout: None };
const DEFAULTS: Options = Options {
    budget: true,
    pacer: true,
    fail_fast: false,
    hedge: None,
    callers: Callers::Unknown,
};

/// A control and its clock.
struct Rig {
    control: Control,
    now: Instant,
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

fn get(url: &str) -> Snapshot {
    Snapshot::of(&Request::get(url).body(()).unwrap())
}

fn get_as(header: &str, value: &str) -> Snapshot {
    Snapshot::of(
        &Request::get("http://a/x")
            .header(header, value)
            .body(())
            .unwrap(),
    )
}

fn limited(seconds: u32) -> Signal<'static> {
    Signal::RateLimited {
        hint: Some(SECOND * seconds),
    }
}

impl Rig {
    fn new(options: Options) -> Self {
        Self {
            control: Control::new(options),
            now: Instant::now(),
        }
    }

    fn ask(&self, purpose: Purpose) -> Ask {
        let attempts = (purpose != Purpose::First).into();
        Ask {
            purpose,
            latest: self.now + SECOND * 120,
            last: false,
            attempts,
        }
    }

    fn admit(&self, head: &Snapshot, purpose: Purpose) -> Admission {
        self.control.admit(head, self.ask(purpose), self.now)
    }

    #[track_caller]
    fn go(&self, head: &Snapshot, purpose: Purpose) -> Ticket {
        match self.admit(head, purpose) {
            Admission::Go(ticket) => ticket,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn wait(&self, head: &Snapshot, purpose: Purpose) -> Waiter {
        match self.admit(head, purpose) {
            Admission::Wait(waiter) => waiter,
            other => panic!("{other:?}"),
        }
    }

    fn refusal(&self, head: &Snapshot) -> Option<Refusal> {
        match self.admit(head, Purpose::First) {
            Admission::Refuse(refusal) => Some(refusal),
            _ => None,
        }
    }

    fn tell(&self, head: &Snapshot, signal: Signal<'_>) {
        self.control.observe(
            head,
            Ticket::new(Purpose::First, self.now),
            signal,
            self.now,
        );
    }

    fn succeed(&self, head: &Snapshot, ticket: Ticket, took: Duration) {
        let headers = &HeaderMap::new();
        self.control
            .observe(head, ticket, Signal::Success { took, headers }, self.now);
    }

    fn poll(&self, waiter: &mut Waiter) -> (Turn, Arc<Woken>) {
        let woken = Arc::new(Woken::default());
        let waker = Waker::from(Arc::clone(&woken));
        (
            waiter.poll(&mut Context::from_waker(&waker), self.now),
            woken,
        )
    }

    /// Takes every token there is, and returns the tickets.
    fn drain(&self, head: &Snapshot) -> Vec<Ticket> {
        let take = || match self.admit(head, Purpose::Retry) {
            Admission::Go(ticket) => Some(ticket),
            _ => None,
        };
        std::iter::from_fn(take).collect()
    }

    fn engage(&self, head: &Snapshot, hint: u32) {
        (0..6).for_each(|_| self.tell(head, limited(hint)));
        assert!(self.control.paces(head, self.now));
    }

    /// Waits at the front of the pacer's line, and goes.
    fn pass(&mut self, head: &Snapshot) -> Ticket {
        let mut waiter = match self.admit(head, Purpose::RateLimitRetry) {
            Admission::Wait(waiter) => waiter,
            Admission::Go(ticket) => return ticket,
            other => panic!("{other:?}"),
        };
        loop {
            match self.poll(&mut waiter).0 {
                Turn::Pending { wake_at } => self.now = wake_at,
                Turn::Go(ticket) => return ticket,
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn healthy_calls_leave_no_state() {
    let (rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    rig.succeed(&head, rig.go(&head, Purpose::First), MS);
    assert!(rig.control.queues.budgets.is_empty() && rig.control.queues.pacers.is_empty());
}

#[test]
fn an_empty_budget_delays_only_retries_to_its_origin() {
    let (rig, head) = (Rig::new(DEFAULTS), get("https://api.example/"));
    assert_eq!(rig.drain(&head).len(), 20);
    rig.go(&head, Purpose::First);
    rig.go(&head, Purpose::RateLimitRetry);
    rig.wait(&get("HTTPS://user@API.Example:443/other"), Purpose::Retry);
    for other in [
        "http://api.example/",
        "https://api.example:8443/",
        "https://b.example/",
        "/",
    ] {
        rig.go(&get(other), Purpose::Retry);
    }
}

#[test]
fn each_part_can_be_turned_off() {
    let head = get("http://a/");
    let rig = Rig::new(Options {
        budget: false,
        ..DEFAULTS
    });
    (0..100).for_each(|_| _ = rig.go(&head, Purpose::Retry));

    let rig = Rig::new(Options {
        pacer: false,
        ..DEFAULTS
    });
    (0..100).for_each(|_| rig.tell(&head, limited(5)));
    rig.go(&head, Purpose::First);
    rig.drain(&head);
    assert_eq!(
        rig.wait(&head, Purpose::RateLimitRetry).gate(),
        Gate::Budget
    );
}

#[test]
fn a_lone_call_is_never_delayed() {
    let (rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    rig.tell(&head, limited(1));
    for attempts in 1..500 {
        for purpose in [Purpose::Retry, Purpose::RateLimitRetry] {
            let ask = Ask {
                attempts,
                ..rig.ask(purpose)
            };
            let Admission::Go(ticket) = rig.control.admit(&head, ask, rig.now) else {
                panic!("attempt {attempts} was delayed");
            };
            rig.control.observe(&head, ticket, limited(1), rig.now);
        }
    }
}

#[test]
fn a_retry_that_succeeds_wakes_the_first_in_line() {
    let (rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    let ticket = rig.drain(&head).pop().unwrap();
    let [mut first, mut second] = [(); 2].map(|()| rig.wait(&head, Purpose::Retry));
    let (woken, not_woken) = (rig.poll(&mut first).1, rig.poll(&mut second).1);
    rig.succeed(&head, ticket, MS);
    assert!(woken.0.load(Relaxed) && !not_woken.0.load(Relaxed));
    assert!(matches!(rig.poll(&mut second).0, Turn::Pending { .. }));
    assert!(matches!(rig.poll(&mut first).0, Turn::Go(_)));
}

#[test]
fn a_dropped_waiter_passes_its_turn_on() {
    let (mut rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    rig.drain(&head);
    let [first, mut second] = [(); 2].map(|()| rig.wait(&head, Purpose::Retry));
    let woken = rig.poll(&mut second).1;
    rig.now += SECOND / 2;
    drop(first);
    assert!(woken.0.load(Relaxed));
    assert!(matches!(rig.poll(&mut second).0, Turn::Go(_)));
}

#[test]
fn a_waiter_that_is_never_polled_is_passed() {
    let (mut rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    let start = rig.now;
    rig.drain(&head);
    let [_asleep, mut second] = [(); 2].map(|()| rig.wait(&head, Purpose::Retry));
    while let Turn::Pending { wake_at } = rig.poll(&mut second).0 {
        rig.now = wake_at;
    }
    assert_eq!(rig.now, start + SECOND * 2);
}

#[test]
fn a_long_shortage_ends_the_waiting_until_a_retry_succeeds() {
    let (mut rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    let refuses = |rig: &Rig| {
        rig.control
            .refuses_retry(&head, rig.ask(Purpose::Retry), rig.now)
    };
    let mut tickets = rig.drain(&head);
    for _ in 0..20 {
        assert_eq!(refuses(&rig), None);
        rig.now += SECOND;
        rig.drain(&head);
    }
    assert_eq!(refuses(&rig), Some(budget::SPENT));
    rig.succeed(&head, tickets.pop().unwrap(), MS);
    rig.drain(&head);
    assert_eq!(refuses(&rig), None);
}

#[test]
fn successes_near_a_timeout_earn_less() {
    for (timeout, took, earned) in [
        (1000, 20, 13),
        (1000, 950, 1),
        (1000, 3000, 13),
        (20, 20, 13),
    ] {
        let (rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
        let tickets = rig.drain(&head);
        rig.tell(
            &head,
            Signal::Failure {
                timeout: Some(MS * timeout),
            },
        );
        for ticket in tickets.into_iter().take(10) {
            rig.succeed(&head, ticket, MS * took);
        }
        assert_eq!(rig.drain(&head).len(), earned, "{took} ms of {timeout} ms");
    }
}

#[test]
fn six_refusals_hold_their_route_for_the_hint() {
    let rig = Rig::new(DEFAULTS);
    for n in 0..6 {
        let head = get(&format!("http://a/v1/bad/{n}?q"));
        rig.go(&head, Purpose::First);
        rig.tell(&head, limited(20));
    }
    let mut waiter = rig.wait(&get("http://a/v1/bad/99"), Purpose::First);
    assert!(
        matches!(rig.poll(&mut waiter).0, Turn::Pending { wake_at } if wake_at == rig.now + SECOND * 20)
    );
    for bystander in [
        "http://a/v1/good/1",
        "http://a/v1/badge",
        "http://b/v1/bad/1",
    ] {
        rig.go(&get(bystander), Purpose::First);
    }
}

#[test]
fn a_hold_is_for_one_credential() {
    for header in ["Authorization", "X-Api-Key"] {
        let rig = Rig::new(DEFAULTS);
        rig.engage(&get_as(header, "s3cr3t"), 20);
        rig.go(&get_as(header, "other"), Purpose::First);
        rig.go(&get("http://a/x"), Purpose::First);
    }
}

#[test]
fn another_route_joins_a_hold_only_on_its_own_refusals() {
    let (rig, other) = (Rig::new(DEFAULTS), get("http://a/v1/other"));
    rig.engage(&get("http://a/v1/bad"), 20);
    for _ in 0..50 {
        rig.tell(&other, limited(1));
        (0..9).for_each(|_| rig.succeed(&other, rig.go(&other, Purpose::First), MS));
    }
    rig.engage(&other, 20);
    rig.wait(&other, Purpose::First);
}

#[test]
fn requests_that_aws_signs_one_by_one_share_an_account() {
    let signed = |account: &str, signature: u32| {
        let value = format!("AWS4-HMAC-SHA256 Credential={account}/s3, Signature={signature}");
        get_as("authorization", &value)
    };
    let rig = Rig::new(DEFAULTS);
    (0..6).for_each(|n| rig.tell(&signed("a", n), limited(20)));
    rig.wait(&signed("a", 6), Purpose::First);
    rig.go(&signed("b", 6), Purpose::First);
}

#[test]
fn refusals_that_are_far_apart_start_no_pacing() {
    let (mut rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    for _ in 0..100 {
        rig.tell(&head, limited(15));
        rig.now += SECOND * 15;
        assert!(!rig.control.paces(&head, rig.now));
    }
}

#[test]
fn a_hold_that_is_too_long_sends_first_attempts_and_refuses_retries() {
    let (rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    rig.engage(&head, 600);
    rig.go(&head, Purpose::First);
    let refusal = rig
        .control
        .refuses_retry(&head, rig.ask(Purpose::RateLimitRetry), rig.now);
    assert_eq!(
        refusal,
        Some(Refusal {
            reason: Reason::Paced,
            retry_after: Some(SECOND * 600)
        })
    );
}

#[test]
fn the_largest_hint_overflows_nothing() {
    let (rig, head) = (
        Rig::new(Options {
            fail_fast: true,
            ..DEFAULTS
        }),
        get("http://a/"),
    );
    let hint = Some(Duration::MAX);
    (0..9).for_each(|_| rig.tell(&head, Signal::RateLimited { hint }));
    rig.go(&head, Purpose::First);
    rig.tell(&head, Signal::OutOfQuota { hint });
    assert!(rig.refusal(&head).is_some());
}

#[test]
fn retries_leave_a_hold_ahead_of_first_attempts() {
    let (mut rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    rig.engage(&head, 1);
    let mut first = rig.wait(&head, Purpose::First);
    let mut retry = rig.wait(&head, Purpose::RateLimitRetry);
    rig.now += SECOND;
    assert!(matches!(rig.poll(&mut first).0, Turn::Pending { .. }));
    assert!(matches!(rig.poll(&mut retry).0, Turn::Go(_)));
}

#[test]
fn a_success_that_says_nothing_is_left_starts_a_hold() {
    for (reset, holds) in [(30, true), (3600, false)] {
        let (mut rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
        rig.engage(&head, 60);
        let ticket = rig.pass(&head);
        let mut headers = HeaderMap::new();
        headers.insert("ratelimit-remaining", 0.into());
        headers.insert("ratelimit-reset", reset.into());
        let (start, headers) = (rig.now, &headers);
        rig.control
            .observe(&head, ticket, Signal::Success { took: MS, headers }, start);
        rig.pass(&head);
        assert_eq!(rig.now >= start + SECOND * 30, holds);
    }
}

#[test]
fn the_pace_runs_free_once_the_limit_is_gone_and_is_then_forgotten() {
    let (mut rig, head) = (Rig::new(DEFAULTS), get("http://a/"));
    rig.engage(&head, 1);
    let start = rig.now;
    for _ in 0..5000 {
        let ticket = rig.pass(&head);
        rig.succeed(&head, ticket, MS);
    }
    assert!(rig.now < start + SECOND * 4);
    rig.now += SECOND * 31;
    rig.go(&get("http://other/"), Purpose::First);
    assert!(rig.control.queues.pacers.is_empty());
}

#[test]
fn fail_fast_waits_out_a_blip_then_probes_once_a_second() {
    let (mut rig, head) = (
        Rig::new(Options {
            fail_fast: true,
            ..DEFAULTS
        }),
        get("http://a/x"),
    );
    for _ in 0..=20 {
        rig.now += SECOND;
        assert_eq!(rig.refusal(&head), None);
        rig.tell(&head, FAILURE);
    }
    let probe = rig.go(&head, Purpose::First);
    assert_eq!(rig.refusal(&head).unwrap().reason, Reason::Down);
    assert_eq!(rig.refusal(&get("http://a/y")), None);
    rig.succeed(&head, probe, MS);
    assert_eq!(rig.refusal(&head), None);
}

#[test]
fn one_failure_does_not_add_a_route_to_an_outage() {
    let mut rig = Rig::new(Options {
        fail_fast: true,
        ..DEFAULTS
    });
    let (down, well) = (get("http://a/v1/down"), get("http://a/v1/well"));
    for _ in 0..=20 {
        rig.now += SECOND;
        rig.tell(&down, FAILURE);
    }
    rig.tell(&well, FAILURE);
    (0..3).for_each(|_| assert_eq!(rig.refusal(&well), None));
}

#[test]
fn an_exhausted_quota_fails_only_its_credential_and_route() {
    let mut rig = Rig::new(Options {
        fail_fast: true,
        ..DEFAULTS
    });
    let head = get("http://a/x");
    rig.tell(
        &head,
        Signal::OutOfQuota {
            hint: Some(SECOND * 3600),
        },
    );
    let expected = Refusal {
        reason: Reason::OutOfQuota,
        retry_after: Some(SECOND * 3600),
    };
    assert_eq!(rig.refusal(&head), Some(expected));
    assert_eq!(rig.refusal(&get("http://a/y")), None);
    assert_eq!(rig.refusal(&get_as("authorization", "other")), None);
    rig.now += SECOND * 5;
    rig.go(&head, Purpose::First);
    assert!(rig.refusal(&head).is_some());
}

#[test]
fn hedges_wait_for_the_95th_percentile_and_leave_tokens_to_retries() {
    let (rig, head) = (
        Rig::new(Options {
            hedge: Some(Hedge::default()),
            ..DEFAULTS
        }),
        get("http://a/"),
    );
    assert_eq!(rig.control.hedge_after(&head, rig.now), None);
    for took in 1..=100 {
        rig.succeed(&head, rig.go(&head, Purpose::First), MS * took);
    }
    assert_eq!(rig.control.hedge_after(&head, rig.now), Some(MS * 96));
    let hedges = std::iter::from_fn(|| rig.control.pay_for_hedge(&head, rig.now));
    assert_eq!((hedges.count(), rig.drain(&head).len()), (10, 10));
}

#[test]
fn past_the_cap_calls_are_sent_but_not_retried() {
    let mut rig = Rig::new(DEFAULTS);
    for n in 0..CAPACITY {
        let head = get(&format!("http://host{n}/"));
        rig.go(&head, Purpose::Retry);
        rig.tell(&head, limited(86_400));
    }
    let head = get("http://one-more/");
    rig.tell(&head, limited(1));
    rig.go(&head, Purpose::First);
    for purpose in [Purpose::Retry, Purpose::RateLimitRetry] {
        assert_eq!(
            rig.control.refuses_retry(&head, rig.ask(purpose), rig.now),
            Some(budget::SPENT)
        );
    }
    for _ in 0..200 {
        rig.now += SECOND;
        rig.succeed(&head, rig.go(&head, Purpose::First), MS);
    }
    assert!(rig.control.queues.budgets.is_empty() && rig.control.queues.pacers.is_empty());
}
