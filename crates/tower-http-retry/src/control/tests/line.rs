use tokio::sync::oneshot::{self, Receiver};

use crate::control::{
    Callers::{self, Pool, Service, Unknown},
    Cause::{self, Fault, Throttled, Timeout},
    Denial, Gate, Options,
    line::{FailedAttempt, Line, Member},
    queue::{PermitResult, Waiter},
};

fn line(callers: Callers) -> Line {
    let mut line = Line::new(Options::default(), 1, 0.0);
    line.options.callers = callers;
    line
}

/// A line at second 3, after ten calls have failed. Unless they are a service's, it has a pace.
fn stalled(callers: Callers, cause: Cause) -> Line {
    let mut line = line(callers);
    line.fail_calls(10, cause, 0.0);
    line.advance(1, 3.0);
    line
}

impl Line {
    /// An attempt that does not ask for its turn fails. Says whether that counts against the call.
    fn fail(&mut self, member: &mut Member, cause: Cause, hint: f64) -> bool {
        let failure = FailedAttempt {
            attempt: Some(self.history.on_send(true, 1.0, self.now)),
            cause,
            hint,
            has_unseen_siblings: false,
        };
        self.on_failure(member, failure)
    }

    /// So many new calls fail, and stay. Says whether the last failure counted.
    fn fail_calls(&mut self, calls: usize, cause: Cause, hint: f64) -> bool {
        let members: Vec<_> = (0..calls).map(|_| self.join(true)).collect();
        let fail = |_, mut member| self.fail(&mut member, cause, hint);
        members.into_iter().fold(true, fail)
    }

    fn succeed(&mut self, member: &Member, took: f64) {
        let attempt = self.history.on_send(true, 1.0, self.now);
        self.on_success(member, Some(attempt), took);
    }

    /// A new call asks for an attempt, and waits in line if it must.
    fn ask(&mut self, is_first: bool, answer_by: f64) -> Receiver<PermitResult> {
        let (mut member, (reply, receiver)) = (self.join(true), oneshot::channel());
        let request = self.request(&mut member, is_first, 999.0, answer_by);
        match self.admit(request, false) {
            Some(decision) => reply.send(decision).unwrap(),
            None => self.queue.push(Waiter { request, reply }),
        }
        receiver
    }

    /// Dispatches on time until `end`.
    fn run_until(&mut self, end: f64) {
        while self.now < end {
            let wait = self.dispatch().unwrap_or(end);
            self.advance(1, end.min(self.now + wait));
        }
    }
}

/// When the attempt was sent. `None` while it waits.
fn sent(mut receiver: Receiver<PermitResult>) -> Option<Result<f64, Denial>> {
    Some(receiver.try_recv().ok()?.map(|attempt| attempt.at))
}

#[test]
fn a_pool_gets_a_pace_when_every_attempt_fails() {
    for (callers, cause, hint, now, least_calls) in [
        (Unknown, Fault, 0.0, 3.0, Some(10)),
        (Unknown, Throttled, 0.0, 3.0, Some(5)),
        (Unknown, Throttled, 5.0, 3.0, Some(2)),
        (Unknown, Fault, 0.0, 1.0, None),
        (Pool, Fault, 5.0, 3.0, Some(6)),
        (Pool, Fault, 0.0, 1.0, Some(20)),
        (Service, Fault, 0.0, 3.0, None),
    ] {
        let found = (1..30).find(|&calls| {
            let mut line = line(callers);
            line.fail_calls(calls, cause, hint);
            line.advance(1, now);
            line.gate() == Gate::Pacer
        });
        assert_eq!(found, least_calls, "{callers:?} {cause:?} {hint} {now}");
    }
}

#[test]
fn a_pool_gets_a_pace_when_over_twelve_percent_are_throttled() {
    for (cause, one_in) in [(Throttled, 7), (Throttled, 10), (Fault, 7)] {
        let mut line = line(Pool);
        for _ in 0..20 {
            let mut member = line.join(true);
            (1..one_in).for_each(|_| line.succeed(&member, 0.1));
            line.fail(&mut member, cause, 0.0);
            line.succeed(&member, 0.1);
        }
        assert_eq!(line.pace.is_some(), (cause, one_in) == (Throttled, 7));
    }
}

#[test]
fn a_pool_gets_a_pace_when_its_retries_stand_waiting_unless_for_timeouts() {
    for (cause, retries, is_paced) in [(Fault, 21, true), (Fault, 20, false), (Timeout, 21, false)]
    {
        let mut line = line(Unknown);
        line.fail_calls(2, cause, 0.0);
        (0..retries).for_each(|_| _ = line.ask(false, 99.0));
        line.advance(1, 3.0);
        assert_eq!(line.status().is_some_and(|it| it.is_paced), is_paced);
    }
}

#[test]
fn growth_ends_a_pace_unless_the_callers_are_known_to_be_a_pool() {
    for (callers, expected) in [(Unknown, Some(Ok(3.0))), (Pool, None)] {
        let mut line = stalled(callers, Fault);
        let (first, retry) = (line.ask(true, 99.0), line.ask(false, 99.0));
        (0..10).for_each(|_| _ = line.join(true));
        assert_eq!([first, retry].map(sent), [expected, None]);
    }
}

#[test]
fn failures_in_an_outage_and_429s_among_several_calls_use_up_no_attempt() {
    for (callers, calls, cause, counts) in [
        (Unknown, 1, Throttled, true),
        (Unknown, 2, Throttled, false),
        (Unknown, 9, Fault, true),
        (Unknown, 10, Fault, false),
        (Service, 10, Throttled, true),
    ] {
        let found = line(callers).fail_calls(calls, cause, 0.0);
        assert_eq!(found, counts, "{calls} {cause:?}");
    }
}

#[test]
fn calls_that_are_throttled_beside_successes_at_any_pace_end_the_pace() {
    let mut line = stalled(Pool, Throttled);
    let mut members = [(); 3].map(|()| line.join(true));
    for is_futile in [false, false, true] {
        line.succeed(&Member::default(), 0.1);
        let fail = |member| line.fail(member, Throttled, 0.0);
        assert_eq!(members.each_mut().map(fail), [false, false, is_futile]);
        assert_eq!(line.gate() == Gate::Budget, is_futile);
    }
}

#[test]
fn retries_wait_for_tokens_newest_first_and_first_attempts_never_wait() {
    let mut line = line(Unknown);
    (0..20).for_each(|_| assert_eq!(sent(line.ask(false, 99.0)), Some(Ok(0.0))));
    let calls = [false, false, false, true].map(|is_first| line.ask(is_first, 99.0));
    line.run_until(2.5);
    let expected = [None, Some(Ok(2.0)), Some(Ok(1.0)), Some(Ok(0.0))];
    assert_eq!(calls.map(sent), expected);
}

#[test]
fn paced_calls_go_in_the_order_in_which_their_time_runs_out() {
    let mut line = stalled(Pool, Fault);
    let calls = [80.0, 70.0, 90.0].map(|answer_by| line.ask(true, answer_by));
    line.run_until(4.0);
    let [second, first, third] = calls.map(|call| sent(call).unwrap().unwrap());
    assert!(3.0 < first && first < second && second < third);
}

#[test]
fn a_call_that_has_used_half_of_its_time_passes_the_pace_with_a_token() {
    let mut line = stalled(Pool, Fault);
    (0..19).for_each(|_| line.budget.spend());
    let calls = [3.25, 3.25].map(|answer_by| line.ask(true, answer_by));
    line.run_until(3.1);
    assert_eq!(calls.map(sent), [Some(Ok(3.0625)), None]);
}

#[test]
fn once_a_caller_has_given_up_a_call_that_follows_no_other_goes_ahead() {
    let mut line = stalled(Pool, Fault);
    let mut member = line.join(true);
    assert!(!member.goes_ahead);
    line.queue.cancel(member.number);
    for (now, expected) in [(3.001, [false, true]), (3.5, [true, true])] {
        line.leave(&mut member);
        line.advance(1, now);
        assert_eq!([(); 2].map(|()| line.join(true).goes_ahead), expected);
    }
}

#[test]
fn a_retry_with_an_exact_hint_needs_no_token_a_second_after_the_last_failure() {
    for (hint, expected) in [(2.0, 1.0), (1.0, 4.0)] {
        let (mut line, mut member) = (line(Service), Member::default());
        (0..20).for_each(|_| line.budget.spend());
        line.advance(4, 0.0);
        line.fail(&mut member, Throttled, hint);
        let (request, (reply, _)) = (
            line.request(&mut member, false, 99.0, 99.0),
            oneshot::channel(),
        );
        line.queue.push(Waiter { request, reply });
        assert_eq!(line.dispatch(), Some(expected));
    }
}

#[test]
fn an_attempt_leaves_time_for_its_answer() {
    let mut line = line(Unknown);
    line.succeed(&Member::default(), 3.0);
    for (is_first, answer_by, latest) in [(true, 20.0, 10.0), (true, 8.0, 2.0), (false, 8.0, 5.0)] {
        let request = line.request(&mut Member::default(), is_first, 999.0, answer_by);
        assert_eq!(request.latest, latest);
    }
    assert_eq!(sent(line.ask(false, 2.0)), Some(Err(Denial::TooLate)));
    assert_eq!(sent(line.ask(true, 2.0)), Some(Ok(0.0)));
}

#[test]
fn a_hold_is_not_waited_for_if_it_outlasts_the_call() {
    let mut line = line(Pool);
    line.fail_calls(2, Throttled, 30.0);
    line.advance(1, 3.0);
    let calls = [(false, 20.0), (false, 40.0), (true, 20.0)];
    let calls = calls.map(|(is_first, answer_by)| line.ask(is_first, answer_by));
    let expected = [Some(Err(Denial::Throttled)), None, Some(Ok(3.0))];
    assert_eq!(calls.map(sent), expected);
}

#[test]
fn a_backlog_that_grows_for_long_enough_is_a_services_and_loses_its_old_retries() {
    for (cause, proof) in [(Fault, 8), (Throttled, 36), (Timeout, 36)] {
        let mut line = line(Unknown);
        (0..20).for_each(|_| line.budget.spend());
        let mut retry = line.ask(false, 99.0);
        let shed_at = (1..60).find(|&now| {
            line.advance(1, now.into());
            line.fail_calls(150, cause, 0.0);
            matches!(retry.try_recv(), Ok(Err(Denial::Budget)))
        });
        assert_eq!(shed_at, Some(proof), "{cause:?}");
    }
}

#[test]
fn fail_fast_fails_new_calls_after_twenty_seconds_of_faults() {
    for (cause, now) in [(Fault, 19.0), (Fault, 20.0), (Throttled, 20.0)] {
        let mut line = line(Service);
        line.options.fail_fast = true;
        line.fail_calls(10, cause, 0.0);
        line.advance(1, now);
        let calls = [true, true, false].map(|is_first| line.ask(is_first, 99.0));
        let is_denied = calls.map(|call| sent(call) == Some(Err(Denial::Down)));
        assert_eq!(is_denied, [false, (cause, now) == (Fault, 20.0), false]);
    }
}

#[test]
fn a_line_is_over_a_minute_after_its_last_failure_and_that_failures_hint() {
    for (hint, end) in [(0.0, 70.0), (5.0, 75.0), (999.0, 130.0)] {
        let mut line = line(Service);
        line.advance(1, 10.0);
        line.fail_calls(1, Throttled, hint);
        assert!(!line.is_over(end - 1.0) && line.is_over(end + 1.0));
    }
}

#[test]
fn nothing_is_hedged_while_paced_under_load_or_short_of_tokens() {
    let hedges = |mut line: Line| (0..99).filter(|_| line.pay_for_hedge()).count();
    let [faulty, slow] = [Fault, Timeout].map(|cause| stalled(Service, cause));
    assert_eq!([faulty, slow, stalled(Pool, Fault)].map(hedges), [11, 0, 0]);
}
