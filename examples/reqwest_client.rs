//! reqwest's request builder and response, with the layer in between.
//!
//! `cargo run --example reqwest_client` needs no set-up.

use std::time::Duration;

use fake_upstream::{FakeUpstream, Step};
use http::Extensions;
use reqwest::{Client, redirect::Policy};
use serde_json::{Value, json};
use tower::{BoxError, ServiceBuilder};
use tower_http_retry::{Deadline, Failure, Report, ReqwestService, RetryLayer};

#[tokio::main]
pub(crate) async fn main() -> Result<(), BoxError> {
    let transport = ReqwestService::new(Client::builder().no_proxy(), Policy::default())?;
    let http = transport.client().clone();
    let retry = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .service(transport);

    println!("A GET meets a 502, and is sent again.");
    let upstream = FakeUpstream::start([Step::status(502), Step::ok().body(r#"{"stock":3}"#)]);
    let response = retry.send(http.get(upstream.url("/items/7"))).await?;
    let report: &Report = response.extensions().get().ok_or("no report")?;
    println!("   {}: {report}", response.url());
    let item: Value = response.json().await?;
    println!("   {item}\n");
    assert_eq!(item["stock"], 3);

    println!("A POST with a 5 s deadline is processed, but its response is lost.");
    let upstream = FakeUpstream::start(Step::status(201).lose_response());
    let order = http
        .post(upstream.url("/orders"))
        .json(&json!({ "item": 7 }));
    let mut extensions = Extensions::new();
    extensions.insert(Deadline::after(Duration::from_secs(5)));
    let error = retry
        .send_with(order, extensions)
        .await
        .err()
        .ok_or("no error")?;
    let orders = upstream.ledger().effects().len();
    println!("   {error}\n   orders in the upstream's ledger: {orders}");
    assert_eq!(error.report().failure(), Some(Failure::OutcomeUnknown));
    assert_eq!(orders, 1);
    Ok(())
}
