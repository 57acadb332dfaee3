//! The deadline, `max_elapsed` and the attempt timeout.

use std::{error::Error as _, io, time::Duration};

use futures_util::future::join_all;
use http::HeaderMap;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_http_retry::{Deadline, ErrorKind, Failure, Outcome, RetryLayer, StopReason};

use crate::mock::*;

#[tokio::test(start_paused = true)]
async fn the_defaults_give_a_stalled_server_ten_minutes() {
    let mock = Mock::new([stall()]);
    let error = mock.send(&RetryLayer::new(), post()).await.unwrap_err();
    assert_eq!(
        (error.kind(), mock.elapsed()),
        (ErrorKind::MaxElapsed, secs(600))
    );
    assert_eq!(error.report().failure(), Some(Failure::OutcomeUnknown));
    assert_eq!(
        error.to_string(),
        "POST http://api.test failed: no response within `max_elapsed` after 1 attempt in 600.0s; \
         stopped because `max_elapsed` passed; the request may have been applied"
    );
}

#[tokio::test(start_paused = true)]
async fn the_earlier_of_two_deadlines_wins() {
    for (on_layer, on_request) in [(3, 200), (200, 3)] {
        let mock = Mock::new([stall()]);
        let layer = RetryLayer::builder().deadline(secs(on_layer)).build();
        let request = request("GET")
            .extension(Deadline::after(secs(on_request)))
            .empty();
        let error = mock.send(&layer, request).await.unwrap_err();
        assert_eq!(
            (error.kind(), mock.elapsed()),
            (ErrorKind::Deadline, secs(3))
        );
        assert_eq!(error.report().stop_reason(), StopReason::Deadline);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_lifts_the_default_max_elapsed_but_not_one_that_is_set() {
    let mock = Mock::new([status(200).after(secs(700))]);
    let patient = RetryLayer::builder().deadline(secs(800));
    assert!(mock.send(&patient.clone().build(), get()).await.is_ok());
    let error = mock
        .send(&patient.max_elapsed(secs(150)).build(), get())
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::MaxElapsed);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_has_passed_sends_nothing() {
    let mock = Mock::new([status(200)]);
    let late = request("POST")
        .extension(Deadline::after(Duration::ZERO))
        .empty();
    let error = mock.send(&RetryLayer::new(), late).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.report().attempts(), mock.count()),
        (ErrorKind::Deadline, 0, 0)
    );
    assert!(!error.report().may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn the_longest_deadline_never_fires() {
    let mock = Mock::new([status(503), stall()]);
    let request = request("GET")
        .extension(Deadline::after(Duration::MAX))
        .empty();
    assert_eq!(
        mock.send(&RetryLayer::new(), request)
            .await
            .unwrap()
            .status(),
        200
    );
    assert_eq!(Deadline::after(Duration::MAX).remaining(), THIRTY_YEARS);
}

#[tokio::test(start_paused = true)]
async fn each_attempt_carries_the_time_left() {
    let mock = Mock::from_fn(|index, head| {
        let left = head.extensions.get::<Deadline>().unwrap().remaining();
        assert_eq!(left, secs(120 - 2 * index as u64));
        status(503)
    });
    let layer = fixed(secs(2)).max_elapsed(secs(120)).build();
    mock.send(&layer, get()).await.unwrap();
    assert_eq!(mock.count(), 4);
}

#[tokio::test(start_paused = true)]
async fn the_deadline_header_is_rewritten_on_each_attempt() {
    let layer = fixed(secs(2))
        .deadline_header("x-left-ms".parse().unwrap())
        .build();
    let mock = Mock::new([status(503), status(200)]);
    let bounded = request("GET")
        .header("x-left-ms", "99999")
        .extension(Deadline::after(secs(5)));
    mock.send(&layer, bounded.empty()).await.unwrap();
    mock.send(&layer, get()).await.unwrap();
    assert_eq!(mock.sent("x-left-ms"), ["5000", "3000", ""]);
}

#[tokio::test(start_paused = true)]
async fn an_inbound_header_becomes_a_deadline() {
    let read = |values: &[&str]| {
        let mut headers = HeaderMap::new();
        for value in values {
            headers.append("x-left-ms", value.parse().unwrap());
        }
        Deadline::from_header(&headers, "x-left-ms").map(|deadline| deadline.remaining())
    };
    assert_eq!(read(&[" 1500 "]), Some(millis(1500)));
    assert_eq!(read(&["900, 700", "800"]), Some(millis(700)));
    assert_eq!(read(&["18446744073709551615"]), Some(THIRTY_YEARS));
    assert_eq!(read(&["-1", "soon", ""]), None);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_timeout_retries_a_get_and_stops_a_post() {
    let layer = fixed(secs(1)).attempt_timeout(secs(2)).build();
    let mock = Mock::new([stall(), status(200)]);
    let answer = mock.send(&layer, get()).await;
    assert_eq!(
        report(&answer).history()[0].outcome,
        Outcome::Error(ErrorKind::AttemptTimeout)
    );
    assert_eq!(mock.times(), [secs(0), secs(3)]);

    let error = Mock::new([stall()]).send(&layer, post()).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.report().attempts()),
        (ErrorKind::AttemptTimeout, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn the_interactive_preset_survives_a_stalled_connection() {
    let mock = Mock::new([stall(), status(200)]);
    assert!(
        mock.send(&RetryLayer::interactive().build(), get())
            .await
            .is_ok()
    );
    let mock = Mock::new([stall()]);
    let error = mock
        .send(&RetryLayer::interactive().build(), get())
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), mock.elapsed()),
        (ErrorKind::Deadline, secs(10))
    );
}

#[tokio::test(start_paused = true)]
async fn max_elapsed_and_the_attempt_timeout_spare_a_batch_that_queues() {
    let client = ServiceBuilder::new()
        .layer(RetryLayer::builder().attempt_timeout(secs(11)).build())
        .concurrency_limit(1)
        .service(Mock::new([status(200).after(secs(10))]));
    let answers = join_all((0..50).map(|_| client.clone().oneshot(get()))).await;
    assert!(answers.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn an_inner_future_that_is_always_busy_cannot_hide_the_deadline() {
    let busy = service_fn(async |_| -> Result<http::Response<Body>, BoxError> {
        loop {
            tokio::task::coop::consume_budget().await;
        }
    });
    let client = RetryLayer::builder().deadline(secs(1)).build().layer(busy);
    let call = tokio::spawn(client.oneshot(get()));
    tokio::task::yield_now().await;
    tokio::time::advance(secs(2)).await;
    assert_eq!(call.await.unwrap().unwrap_err().kind(), ErrorKind::Deadline);
}

#[tokio::test(start_paused = true)]
async fn an_error_keeps_the_inner_error_as_its_source() {
    let error = Mock::new([refused()])
        .send(&fixed(secs(1)).build(), post())
        .await
        .unwrap_err();
    let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(source.kind(), io::ErrorKind::ConnectionRefused);
    assert_eq!(
        error.to_string(),
        "POST http://api.test failed (connection refused): could not connect after 4 attempts in \
         3.0s; stopped because `max_attempts` was reached; the request was not applied"
    );
}

#[tokio::test(start_paused = true)]
async fn a_future_that_is_first_polled_after_its_deadline_sends_nothing() {
    let lazy = service_fn(async |_| -> Result<http::Response<Body>, BoxError> { panic!("sent") });
    let mut client = RetryLayer::builder().deadline(secs(1)).build().layer(lazy);
    let call = client.ready().await.unwrap().call(post());
    tokio::time::sleep(secs(5)).await;
    assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Deadline);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_taken_from_an_attempt_binds_the_next_call() {
    let mock = Mock::new([status(200), stall()]);
    let limited = RetryLayer::builder().max_elapsed(secs(120)).build();
    mock.send(&limited, get()).await.unwrap();
    let deadline = *mock.arrivals()[0]
        .head
        .extensions
        .get::<Deadline>()
        .unwrap();
    let next = || request("GET").extension(deadline).empty();

    tokio::time::sleep(secs(100)).await;
    let error = mock.send(&RetryLayer::new(), next()).await.unwrap_err();
    assert_eq!(
        (error.kind(), mock.elapsed()),
        (ErrorKind::MaxElapsed, secs(120))
    );
    let error = mock.send(&RetryLayer::new(), next()).await.unwrap_err();
    assert_eq!(error.report().attempts(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_long_deadline_from_a_caller_does_not_lengthen_a_proxys_time() {
    let mock = Mock::new([stall()]);
    let patient = request("GET")
        .extension(Deadline::after(secs(86_400)))
        .empty();
    mock.send(&RetryLayer::proxy().build(), patient)
        .await
        .unwrap_err();
    assert_eq!(mock.elapsed(), secs(120));
}

#[tokio::test(start_paused = true)]
async fn a_future_that_is_first_polled_late_still_has_its_time() {
    for (layer, late) in [(RetryLayer::interactive(), 5), (RetryLayer::builder(), 700)] {
        let mut client = layer.build().layer(Mock::new([status(201).after(secs(1))]));
        let call = client.ready().await.unwrap().call(post());
        tokio::time::sleep(secs(late)).await;
        assert_eq!(call.await.unwrap().status(), 201);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_batch_waits_its_turn_above_a_buffer_of_one() {
    let client = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .buffer(1)
        .rate_limit(1, secs(1))
        .service(Mock::new([status(201)]));
    let answers = join_all((0..1000).map(|_| client.clone().oneshot(post()))).await;
    assert!(answers.iter().all(Result::is_ok));
}
