//! What calls know together: the budget, the pace and `fail_fast`. The simulator has the figures.

use std::{
    collections::{HashMap, VecDeque},
    pin::pin,
    sync::Mutex,
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use http::{Request, request::Parts};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tower::{Layer, limit::ConcurrencyLimit};
use tower_http_retry::{Account, Deadline, RetryLayer, StopReason};

use crate::mock::*;

/// A mock whose reply depends on the time since it was made.
fn timed(script: impl Fn(Duration, &Parts) -> Reply + Send + Sync + 'static) -> Mock {
    let made = Instant::now();
    Mock::from_fn(move |_, head| script(Instant::now().saturating_duration_since(made), head))
}

/// Answers `code` until `end`, and then 200.
fn failing_until(end: Duration, code: u16) -> Mock {
    timed(move |now, _| status(if now < end { code } else { 200 }).after(millis(10)))
}

fn out_of_quota() -> Reply {
    status(429).body(r#"{"error":{"type":"insufficient_quota"}}"#)
}

fn is_ok(answer: &Answer) -> bool {
    answer
        .as_ref()
        .is_ok_and(|response| response.status() == 200)
}

/// Makes `calls` calls from each of `workers`, one after another.
async fn pool(layer: &RetryLayer, mock: &Mock, workers: usize, calls: usize) -> Vec<Answer> {
    let worker = async |_| {
        let mut answers = Vec::new();
        for _ in 0..calls {
            answers.push(mock.send(layer, get()).await);
        }
        answers
    };
    join_all((0..workers).map(worker))
        .await
        .into_iter()
        .flatten()
        .collect()
}

/// Starts calls that keep the line for `URL` in trouble for as long as the mock fails them.
async fn crowd(layer: &RetryLayer, mock: &Mock) -> JoinSet<Answer> {
    let mut calls = JoinSet::new();
    for _ in 0..30 {
        calls.spawn(layer.layer(mock.clone()).oneshot(get()));
    }
    sleep(secs(8)).await;
    calls
}

#[tokio::test(start_paused = true)]
async fn a_lone_call_gets_plain_backoff_however_many_failed_before() {
    for code in [429, 503] {
        let (layer, mock) = (fixed(millis(100)).build(), Mock::new([status(code)]));
        for _ in 0..30 {
            let answer = mock.send(&layer, get()).await;
            assert_eq!(
                (report(&answer).attempts(), report(&answer).elapsed()),
                (4, millis(300))
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_is_not_alone_while_an_earlier_one_may_hold_the_only_slot() {
    let layer = RetryLayer::new();
    let (slow, refused) = (
        Mock::new([status(200).after(secs(10))]),
        failing_until(secs(10), 429),
    );
    let (_, answer) = tokio::join!(slow.send(&layer, get()), refused.send(&layer, get()));
    assert!(is_ok(&answer));
}

#[tokio::test(start_paused = true)]
async fn a_call_is_alone_again_once_an_earlier_one_to_another_origin_has_ended() {
    let layer = RetryLayer::new();
    let (slow, refused) = (
        Mock::new([status(200).after(secs(5))]),
        Mock::new([status(429)]),
    );
    let other = request("GET").uri("http://other.test/").empty();
    let (_, answer) = tokio::join!(slow.send(&layer, other), refused.send(&layer, get()));
    assert_eq!(report(&answer).stop_reason(), StopReason::MaxAttempts);
    let later = refused.times().into_iter().filter(|at| *at > secs(5));
    assert!(later.count() <= 4);
}

#[tokio::test(start_paused = true)]
async fn a_max_attempts_that_is_set_counts_failures_in_an_outage_too() {
    let (layer, mock) = (
        RetryLayer::builder().max_attempts(2).build(),
        Mock::new([status(503)]),
    );
    assert!(
        pool(&layer, &mock, 20, 1)
            .await
            .iter()
            .all(|answer| report(answer).attempts() == 2)
    );
}

#[tokio::test(start_paused = true)]
async fn no_call_fails_without_being_sent() {
    for code in [429, 503] {
        let answers = pool(&RetryLayer::new(), &Mock::new([status(code)]), 200, 2).await;
        assert!(answers.iter().all(|answer| answer.is_ok()));
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_comes_back_before_its_hint() {
    let (layer, mock) = (
        RetryLayer::batch().build(),
        timed(|now, _| {
            if now < secs(20) {
                hinted(429, "7")
            } else {
                status(200)
            }
        }),
    );
    let call = async |number: usize| {
        mock.send(&layer, request("GET").header("number", number).empty())
            .await
    };
    assert!(join_all((0..50).map(call)).await.iter().all(is_ok));
    let mut last_sent = HashMap::new();
    for (number, at) in mock.sent("number").into_iter().zip(mock.times()) {
        assert!(
            last_sent
                .insert(number, at)
                .is_none_or(|before| at >= before + secs(7))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_report_says_what_a_call_waited_for() {
    for pacer in [true, false] {
        let layer = RetryLayer::builder().pacer(pacer).build();
        let answers = pool(&layer, &failing_until(secs(10), 503), 40, 1).await;
        assert!(answers.iter().all(is_ok));
        assert!(
            answers
                .iter()
                .any(|answer| !report(answer).budget_wait().is_zero())
        );
        assert_eq!(
            answers
                .iter()
                .any(|answer| !report(answer).pacer_wait().is_zero()),
            pacer
        );
    }
}

#[tokio::test(start_paused = true)]
async fn with_budget_and_pacer_off_every_call_gets_plain_backoff() {
    let layer = fixed(secs(1)).retry_budget(false).pacer(false).build();
    for answer in pool(&layer, &Mock::new([status(429)]), 100, 2).await {
        assert_eq!(
            (report(&answer).attempts(), report(&answer).elapsed()),
            (4, secs(3))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_earlier_outage_does_not_make_a_service_pass_for_a_pool() {
    // Down for 7 s, well until 40 s, and then limited to 50 calls in each second.
    let accepted = Mutex::new((0, 0));
    let mock = timed(move |now, _| {
        let (second, count) = &mut *accepted.lock().unwrap();
        *count = if *second == now.as_secs() {
            *count + 1
        } else {
            1
        };
        *second = now.as_secs();
        match now.as_secs() {
            ..7 => status(503),
            40.. if *count > 50 => status(429),
            _ => status(200).after(millis(500)),
        }
    });
    let (layer, mut calls) = (RetryLayer::new(), JoinSet::new());
    let mut starts = Vec::new();
    for number in 0..5000 {
        let request = request("GET").header("number", number).empty();
        calls.spawn(timeout(secs(5), layer.layer(mock.clone()).oneshot(request)));
        starts.push(Instant::now());
        sleep(millis(16)).await;
    }
    calls.join_all().await;
    let mut first_sent = HashMap::new();
    for (number, at) in mock.sent("number").into_iter().zip(mock.times()) {
        first_sent
            .entry(number.parse::<usize>().unwrap())
            .or_insert(at);
    }
    let is_prompt = |(number, at): &(usize, Duration)| starts[0] + *at < starts[*number] + secs(1);
    assert_eq!(first_sent.into_iter().filter(is_prompt).count(), 5000);
}

#[tokio::test(start_paused = true)]
async fn a_pool_is_paced_if_all_its_calls_are_throttled_again_and_again() {
    // A sliding window of 40 calls a second. Each time it closes, all workers meet it once.
    let accepted = Mutex::new(VecDeque::new());
    let mock = timed(move |now, _| {
        let mut accepted = accepted.lock().unwrap();
        accepted.retain(|at| now < *at + secs(1));
        if accepted.len() >= 40 {
            return hinted(429, "1").after(millis(10));
        }
        accepted.push_back(now);
        status(200).after(millis(50))
    });
    let answers = pool(&RetryLayer::new(), &mock, 12, 400).await;
    assert!(answers.iter().all(is_ok));
    assert!(mock.count() < answers.len() * 115 / 100, "{}", mock.count());
}

#[tokio::test(start_paused = true)]
async fn held_calls_go_in_the_order_they_came() {
    let (layer, mock) = (RetryLayer::batch().build(), failing_until(secs(20), 429));
    let mut calls = crowd(&layer, &mock).await;
    for number in 0..20 {
        calls.spawn(
            layer
                .layer(mock.clone())
                .oneshot(request("GET").header("number", number).empty()),
        );
        sleep(millis(50)).await;
    }
    calls.join_all().await;
    let numbers = mock
        .sent("number")
        .into_iter()
        .filter_map(|text| text.parse().ok());
    assert_eq!(numbers.collect::<Vec<u32>>(), Vec::from_iter(0..20));
}

#[tokio::test(start_paused = true)]
async fn no_call_waits_on_one_that_is_not_polled() {
    let (layer, mock) = (RetryLayer::batch().build(), failing_until(secs(10), 429));
    let _crowd = crowd(&layer, &mock).await;
    // These join the line ahead of the others, and are never polled again.
    let mut forgotten: Vec<_> = (0..10)
        .map(|_| Box::pin(mock.send(&layer, get())))
        .collect();
    assert!(
        forgotten
            .iter_mut()
            .all(|call| call.now_or_never().is_none())
    );
    let answers = timeout(secs(15), pool(&layer, &mock, 5, 20)).await.unwrap();
    assert!(answers.iter().all(is_ok));
}

#[tokio::test(start_paused = true)]
async fn no_call_waits_on_another_services_permits() {
    let (layer, mock) = (RetryLayer::batch().build(), failing_until(secs(10), 429));
    let _crowd = crowd(&layer, &mock).await;
    // The first call passes the pace, and then finds that the second has taken the only permit.
    let busy = layer.layer(ConcurrencyLimit::new(Mock::new([stall()]), 1));
    let mut stuck = JoinSet::new();
    stuck.spawn(busy.clone().oneshot(get()));
    stuck.spawn(busy.oneshot(request("GET").uri("http://other.test/").empty()));
    let answers = timeout(secs(15), pool(&layer, &mock, 5, 20)).await.unwrap();
    assert!(answers.iter().all(is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_held_call_is_sent_in_time_for_its_answer() {
    let layer = RetryLayer::batch().build();
    let slow = Mock::new([status(200).after(secs(3))]);
    let _crowd = crowd(&layer, &Mock::new([status(429)])).await;
    let request = request("GET").extension(Deadline::after(secs(8))).empty();
    assert!(is_ok(&slow.send(&layer, request).await));
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_not_sent_if_successes_take_longer_than_the_time_left() {
    let layer = fixed(secs(3)).build();
    let warm_up = Mock::new([status(503), status(200).after(secs(5))]);
    assert!(is_ok(&warm_up.send(&layer, get()).await));
    let _other = tokio::spawn(layer.layer(Mock::new([stall()])).oneshot(get()));

    let mock = Mock::new([status(429), status(200).after(secs(5))]);
    let request = request("POST").extension(Deadline::after(secs(6))).empty();
    let answer = mock.send(&layer, request).await;
    assert_eq!(
        (mock.count(), report(&answer).may_have_applied()),
        (1, false)
    );
    assert_eq!(report(&answer).stop_reason(), StopReason::WaitTooLong);
}

#[tokio::test(start_paused = true)]
async fn the_presets_for_services_keep_a_failing_call_no_longer_than_their_backoff() {
    for (builder, backoff) in [
        (RetryLayer::interactive(), millis(700)),
        (RetryLayer::proxy(), millis(100)),
    ] {
        for answer in pool(&builder.build(), &Mock::new([status(503)]), 200, 5).await {
            assert!(report(&answer).elapsed() <= backoff + millis(5));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_fails_fast_only_once_an_outage_outlasts_its_time() {
    let layer = RetryLayer::batch().max_elapsed(secs(100)).build();
    let answers = pool(&layer, &failing_until(secs(90), 503), 10, 50).await;
    assert!(answers.iter().all(is_ok));

    let dead = Mock::new([status(503)]);
    let answers = pool(&layer, &dead, 10, 50).await;
    let unsent = answers
        .iter()
        .filter(|answer| report(answer).stop_reason() == StopReason::UpstreamDown);
    assert!(unsent.count() > 450);
    assert!(
        (secs(99)..secs(220)).contains(&dead.elapsed()),
        "{:?}",
        dead.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn any_answer_that_shows_the_origin_to_be_up_ends_an_outage() {
    for code in [200, 404, 429] {
        let layer = RetryLayer::builder()
            .fail_fast(true)
            .max_attempts(1)
            .build();
        let dead = Mock::new([status(503)]);
        while dead.send(&layer, get()).await.is_ok() {
            sleep(millis(100)).await;
        }
        assert!((secs(20)..secs(23)).contains(&dead.elapsed()));
        sleep(secs(1)).await;
        let up = Mock::new([status(code)]);
        pool(&layer, &up, 1, 5).await;
        assert_eq!(up.count(), 5, "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_fails_only_the_calls_of_a_known_account() {
    type Name = fn(&str) -> Request<Body>;
    let rows: [(Name, usize); 3] = [
        (
            |name| request("GET").header("authorization", name).empty(),
            1,
        ),
        (
            |name| request("GET").extension(Account::new(name)).empty(),
            1,
        ),
        // A layer beneath adds the credential, so these may be anyone's calls.
        (|_| get(), 10),
    ];
    for (request, sent) in rows {
        let (layer, spent, fine) = (
            RetryLayer::batch().build(),
            Mock::new([out_of_quota()]),
            Mock::new([status(200)]),
        );
        for _ in 0..10 {
            let answer = spent.send(&layer, request("a")).await;
            assert_eq!(report(&answer).stop_reason(), StopReason::OutOfQuota);
            assert!(is_ok(&fine.send(&layer, request("b")).await));
        }
        assert_eq!(spent.count(), sent);
        sleep(secs(5)).await;
        assert!(is_ok(&fine.send(&layer, request("a")).await));
        assert!(is_ok(&fine.send(&layer, request("a")).await));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_covers_one_origin_account_and_route_with_any_id() {
    let layer = RetryLayer::batch().build();
    let _crowd = crowd(&layer, &Mock::new([status(429)])).await;
    let rows = [
        (
            request("GET").uri("HTTP://API.test:80/things/42?page=2"),
            true,
        ),
        (request("GET").uri("http://other.test/things"), false),
        (request("GET").uri("http://api.test/things/gpt-4o"), false),
        (request("GET").header("x-api-key", "b"), false),
    ];
    for (request, is_held) in rows {
        let mock = Mock::new([status(200)]);
        let call = pin!(mock.send(&layer, request.empty()));
        assert_eq!(call.now_or_never().is_none(), is_held);
    }
}

#[tokio::test(start_paused = true)]
async fn one_origins_trouble_leaves_room_for_anothers() {
    let layer = fixed(millis(1)).build();
    for account in 0..5000 {
        let request = request("GET")
            .uri("http://other.test/")
            .header("authorization", account);
        let _ = Mock::new([status(429), status(200)])
            .send(&layer, request.empty())
            .await;
    }
    assert!(
        pool(&layer, &failing_until(secs(10), 503), 40, 1)
            .await
            .iter()
            .all(is_ok)
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_is_left_after_the_trouble() {
    let layer = RetryLayer::new();
    pool(&layer, &failing_until(secs(10), 429), 40, 1).await;
    sleep(secs(80)).await;
    assert_eq!(
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks(),
        0
    );
    let mock = Mock::new([status(200)]);
    pool(&layer, &mock, 100, 1).await;
    assert_eq!(mock.elapsed(), Duration::ZERO);
}
