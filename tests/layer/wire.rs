//! hyper-util's client against a real server, on HTTP/1 and HTTP/2, judged by the server's ledger.

use std::time::Duration;

use fake_upstream::{FakeUpstream, Script, Step};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tower::{Layer, ServiceBuilder};
use tower_http_retry::{
    ConnectTimerLayer, Error, ErrorKind, Failure, Outcome, ResponseBody, RetryBuilder, StopReason,
    Verified,
};

use crate::mock::{Body, BuilderExt, fixed, millis, report, secs};

type Answer = Result<Response<ResponseBody<Incoming>>, Error>;

/// Whether to speak HTTP/2.
const BOTH: [bool; 2] = [false, true];

fn quick() -> RetryBuilder {
    fixed(millis(20))
}

async fn send(builder: RetryBuilder, http2: bool, request: Request<Body>) -> Answer {
    let connector = ConnectTimerLayer::new().layer(HttpConnector::new());
    let hyper = Client::builder(TokioExecutor::new())
        .http2_only(http2)
        .build(connector);
    let client = ServiceBuilder::new()
        .layer(builder.build())
        .concurrency_limit(1)
        .timeout(secs(60));
    let client = client.service(hyper);
    tokio::spawn(async move { client.oneshot(request).await })
        .await
        .unwrap()
}

fn pay(upstream: &FakeUpstream) -> Request<Body> {
    Request::post(upstream.url("/pay"))
        .body("12 EUR".into())
        .unwrap()
}

/// Arrivals and effects.
fn tally(upstream: &FakeUpstream) -> (usize, usize) {
    let ledger = upstream.ledger();
    (ledger.arrivals().len(), ledger.effects().len())
}

fn lost() -> Script {
    Script::new([Step::status(201).lose_response(), Step::status(201)])
}

#[tokio::test]
async fn a_post_rides_out_refused_connections() {
    for http2 in BOTH {
        let upstream =
            FakeUpstream::start([Step::refuse_connections(Duration::MAX), Step::status(201)]);
        let error = send(quick(), http2, pay(&upstream)).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.report().attempts()),
            (ErrorKind::Connect, 4)
        );
        assert!(!error.report().may_have_applied());

        let layer = quick().max_attempts(1000).retry_budget(false);
        let (answer, ()) = tokio::join!(send(layer, http2, pay(&upstream)), async {
            tokio::time::sleep(millis(50)).await;
            upstream.accept_connections();
        });
        assert_eq!(
            (answer.unwrap().status().as_u16(), tally(&upstream)),
            (201, (1, 1))
        );
    }
}

#[tokio::test]
async fn a_stalled_get_is_retried_after_the_attempt_timeout() {
    for http2 in BOTH {
        let upstream = FakeUpstream::start([Step::stall(), Step::ok()]);
        let layer = quick().attempt_timeout(millis(2000)).max_attempts(50);
        let answer = send(layer, http2, Request::get(upstream.url("/")).empty()).await;
        assert_eq!(
            report(&answer).history()[0].outcome,
            Outcome::Error(ErrorKind::AttemptTimeout)
        );
        assert_eq!(answer.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_hint_is_obeyed_and_the_same_request_goes_out_on_the_same_connection() {
    for http2 in BOTH {
        let busy = Step::status(429).header("retry-after", "0.3").body("busy");
        let upstream = FakeUpstream::start([busy, Step::status(201)]);
        let answer = send(quick(), http2, pay(&upstream)).await;

        let ledger = upstream.ledger();
        let [first, second] = ledger.arrivals() else {
            panic!("{ledger:?}")
        };
        assert!(second.time - first.time >= millis(300));
        assert_eq!(
            (&first.headers, &first.body),
            (&second.headers, &second.body)
        );
        assert_eq!(
            (second.header("content-length"), ledger.connections()),
            (Some("6"), 1)
        );

        let history = report(&answer).history();
        assert!(history[0].connect_time > Some(Duration::ZERO));
        assert_eq!(history[1].connect_time, Some(Duration::ZERO));
    }
}

#[tokio::test]
async fn bad_input_gets_one_attempt() {
    for http2 in BOTH {
        let upstream = FakeUpstream::start(Step::status(422));
        let answer = send(quick(), http2, pay(&upstream)).await;
        assert_eq!(
            (report(&answer).failure(), tally(&upstream)),
            (Some(Failure::Permanent), (1, 0))
        );

        for url in [
            upstream.url("/").replace("http", "ftp"),
            "/no/host".to_owned(),
        ] {
            let error = send(quick(), http2, Request::post(&url).empty())
                .await
                .unwrap_err();
            assert_eq!(
                (error.report().attempts(), error.report().may_have_applied()),
                (1, false),
                "{url}"
            );
            assert_eq!(error.report().failure(), Some(Failure::Permanent));
        }
    }
}

#[tokio::test]
async fn a_lost_response_takes_effect_once_without_a_declaration() {
    for http2 in BOTH {
        let upstream = FakeUpstream::start(lost());
        let error = send(quick(), http2, pay(&upstream)).await.unwrap_err();
        assert_eq!(
            (error.kind(), tally(&upstream)),
            (ErrorKind::Transport, (1, 1))
        );
        assert_eq!(error.report().failure(), Some(Failure::OutcomeUnknown));
    }
}

#[tokio::test]
async fn a_lost_response_takes_effect_once_with_a_declaration() {
    for http2 in BOTH {
        let upstream = FakeUpstream::start(lost().honour_keys("idempotency-key"));
        let answer = send(quick().upstream_deduplicates(true), http2, pay(&upstream)).await;
        assert_eq!(
            (answer.unwrap().status().as_u16(), tally(&upstream)),
            (201, (2, 1))
        );
    }
}

#[tokio::test]
async fn a_lost_response_takes_effect_once_with_verify() {
    for http2 in BOTH {
        let upstream = std::sync::Arc::new(FakeUpstream::start(lost()));
        let asked = upstream.clone();
        let layer = quick().verify(move |head| {
            let key = head.headers().get("idempotency-key");
            let ledger = asked.ledger();
            let found = ledger
                .effects()
                .iter()
                .any(|effect| effect.headers.get("idempotency-key") == key);
            async move {
                if found {
                    Verified::Applied(Response::default())
                } else {
                    Verified::Unknown
                }
            }
        });
        let answer = send(layer, http2, pay(&upstream)).await;
        assert_eq!(
            (report(&answer).stop_reason(), tally(&upstream)),
            (StopReason::Verified, (1, 1))
        );
    }
}

#[tokio::test]
async fn a_conditional_put_never_collides_with_itself() {
    for http2 in BOTH {
        let upstream = FakeUpstream::start([Step::status(201).lose_response(), Step::status(412)]);
        let create = Request::put(upstream.url("/doc"))
            .header("if-none-match", "*")
            .empty();
        assert_eq!(
            send(quick(), http2, create).await.unwrap_err().kind(),
            ErrorKind::Transport
        );
        assert_eq!(tally(&upstream), (1, 1));
    }
}

#[tokio::test]
async fn an_http2_refusal_repeats_a_post_with_the_same_key_and_body() {
    for refusal in [Step::refuse_stream(), Step::go_away()] {
        let upstream = FakeUpstream::start([refusal, Step::status(201)]);
        assert_eq!(
            send(quick().trust_refused_stream(secs(60)), true, pay(&upstream))
                .await
                .unwrap()
                .status(),
            201
        );
        let ledger = upstream.ledger();
        let [first, second] = ledger.arrivals() else {
            panic!("{ledger:?}")
        };
        assert_eq!(
            first.header("idempotency-key"),
            second.header("idempotency-key")
        );
        assert_eq!(
            (&second.body[..], ledger.effects().len()),
            (&b"12 EUR"[..], 1)
        );
    }
}

/// HAProxy sends `REFUSED_STREAM` when its backend dies in mid-request.
#[tokio::test]
async fn a_refused_stream_that_comes_late_or_is_not_trusted_proves_nothing() {
    let distrustful = quick().trust_refused_stream(Duration::ZERO);
    for (layer, delay) in [(quick(), millis(1100)), (distrustful, Duration::ZERO)] {
        let upstream = FakeUpstream::start([Step::refuse_stream().delay(delay), Step::status(201)]);
        let answer = send(layer, true, pay(&upstream)).await;
        assert_eq!(report(&answer).failure(), Some(Failure::OutcomeUnknown));
    }
}

#[tokio::test]
async fn an_http2_stream_that_may_have_run_is_not_repeated() {
    let done = Step::status(201);
    for fault in [
        done.clone().lose_response_in_go_away(),
        done.clone().lose_response().only_stream(),
    ] {
        let upstream = FakeUpstream::start([fault, done.clone()]);
        assert!(
            send(quick(), true, pay(&upstream))
                .await
                .unwrap_err()
                .report()
                .may_have_applied()
        );
        assert_eq!(tally(&upstream), (1, 1));
    }
}

/// hyper can report a GOAWAY for a request whose head still goes out, and a head may be all of it.
#[tokio::test]
async fn a_go_away_proves_nothing_of_a_post_without_a_body() {
    let upstream = FakeUpstream::start([Step::go_away(), Step::status(201)]);
    let answer = send(quick(), true, Request::post(upstream.url("/")).empty()).await;
    assert_eq!(report(&answer).stop_reason(), StopReason::NotRepeatable);
}
