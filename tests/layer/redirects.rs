//! A redirect follower beneath the layer, whose type is hidden.

use http::{Request, Response};
use tower::{BoxError, Layer, util::BoxCloneService};
use tower_http::{follow_redirect::FollowRedirect, timeout::TimeoutLayer};
use tower_http_retry::{Failure, Retry, RetryBuilder, RetryLayer, Verdict};

use crate::mock::*;

type Erased = BoxCloneService<Request<Body>, Response<Body>, BoxError>;

/// The POST is applied and redirected, and the GET after it gets `second_hop`.
fn redirecting(layer: RetryBuilder, to: &'static str, second_hop: Reply) -> (Mock, Retry<Erased>) {
    let mock = Mock::from_fn(move |_, head| match head.method.as_str() {
        "POST" => status(303).header("location", to),
        _ => second_hop.clone(),
    });
    let hidden = BoxCloneService::new(FollowRedirect::new(mock.clone()));
    (mock, layer.build().layer(hidden))
}

#[tokio::test(start_paused = true)]
async fn no_failure_of_a_later_hop_repeats_a_post() {
    let trusting = RetryLayer::builder().retry_if(|_| Verdict::retry().not_processed());
    for layer in [RetryLayer::builder(), trusting] {
        for to in ["/receipt", "/things", "http://other.test/receipt"] {
            for second_hop in [status(429), status(404), refused()] {
                let (mock, client) = redirecting(layer.clone(), to, second_hop);
                // The first call finds the service new, and the second finds what that one learned.
                for calls in 1..=2 {
                    let answer = client.clone().oneshot(post()).await;
                    assert_eq!(report(&answer).failure(), Some(Failure::OutcomeUnknown));
                    assert_eq!(mock.count(), 2 * calls);
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_box_with_no_follower_in_it_still_repeats_what_was_not_sent() {
    let mock = Mock::from_fn(|index, _| {
        if index % 2 == 0 {
            refused()
        } else {
            status(201)
        }
    });
    let client = RetryLayer::new().layer(Erased::new(mock));
    for _ in 0..2 {
        assert_eq!(client.clone().oneshot(post()).await.unwrap().status(), 201);
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_that_no_server_sent_does_not_hide_the_follower() {
    let mock = Mock::from_fn(|index, head| match head.method.as_str() {
        _ if index == 0 => stall(),
        "POST" => status(303).header("location", "/receipt"),
        _ => refused(),
    });
    let timeout = TimeoutLayer::with_status_code(http::StatusCode::GATEWAY_TIMEOUT, secs(1));
    let hidden = Erased::new(timeout.layer(FollowRedirect::new(mock.clone())));
    let client = RetryLayer::new().layer(hidden);
    assert_eq!(client.clone().oneshot(post()).await.unwrap().status(), 504);
    assert!(report(&client.oneshot(post()).await).may_have_applied());
    assert_eq!(mock.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_declaration_holds_only_while_the_redirects_stay_on_its_origin() {
    for (to, attempts) in [("/receipt", 4), ("http://other.test/receipt", 1)] {
        let declared = RetryLayer::builder().origin_deduplicates("http://api.test", secs(60));
        let (_, client) = redirecting(declared, to, status(502));
        assert_eq!(report(&client.oneshot(post()).await).attempts(), attempts);
    }
}
