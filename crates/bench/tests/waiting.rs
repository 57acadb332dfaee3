//! Waiting for the budget and the pacer is cancel-safe, on real threads too.

use std::{
    convert::Infallible,
    future::ready,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Request, Response, StatusCode};
use tokio::{task::JoinSet, time::sleep};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use tower_http_retry::{Backoff, RetryLayer};

type Client = BoxCloneSyncService<Request<String>, StatusCode, BoxError>;

/// Refuses the first attempt of each call while it is ill, and notes the calls that it serves.
#[derive(Default)]
struct Upstream {
    refused: Vec<usize>,
    served: Vec<usize>,
    is_well: bool,
}

fn client(layer: &RetryLayer, failure: StatusCode) -> (Client, Arc<Mutex<Upstream>>) {
    let upstream = Arc::new(Mutex::new(Upstream::default()));
    let shared = Arc::clone(&upstream);
    let stack = ServiceBuilder::new()
        .layer(layer.clone())
        .concurrency_limit(2)
        .service_fn(move |request: Request<String>| {
            let number = request.body().parse().unwrap();
            let mut upstream = shared.lock().unwrap();
            let mut response = Response::builder();
            if upstream.is_well || upstream.refused.contains(&number) {
                upstream.served.push(number);
            } else {
                upstream.refused.push(number);
                response = response.status(failure).header("retry-after", 1);
            }
            ready(Ok::<_, Infallible>(response.body(String::new()).unwrap()))
        });
    let stack = stack
        .map_response(|response| response.status())
        .map_err(BoxError::from);
    (Client::new(stack), upstream)
}

fn call(client: &Client, number: usize) -> impl Future<Output = StatusCode> + use<> {
    let request = Request::get("http://a/").body(number.to_string()).unwrap();
    let response = client.clone().oneshot(request);
    async { response.await.unwrap() }
}

fn layer() -> RetryLayer {
    RetryLayer::builder()
        .backoff(Backoff::fixed(Duration::from_secs(2)))
        .build()
}

/// Drops every other call at some point of its wait. The rest must still get their turns.
async fn survives_cancellation(failure: StatusCode) {
    let layer = layer();
    let (client, upstream) = client(&layer, failure);
    let (mut kept, mut dropped) = (JoinSet::new(), JoinSet::new());
    for number in 0..1000 {
        kept.spawn(call(&client, 2 * number));
        let patience = Duration::from_millis(500 + 2 * number as u64);
        dropped.spawn(tokio::time::timeout(
            patience,
            call(&client, 2 * number + 1),
        ));
    }
    while upstream.lock().unwrap().refused.len() < 6 {
        sleep(Duration::from_millis(50)).await;
    }
    upstream.lock().unwrap().is_well = true;
    assert!(kept.join_all().await.iter().all(StatusCode::is_success));
    dropped.join_all().await;
    assert_eq!(layer.counters().waiting, 0);
    assert_eq!(call(&client, 9999).await, StatusCode::OK);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn the_budget_survives_cancellation() {
    survives_cancellation(StatusCode::SERVICE_UNAVAILABLE).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn the_pacer_survives_cancellation() {
    survives_cancellation(StatusCode::TOO_MANY_REQUESTS).await;
}
