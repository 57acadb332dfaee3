//! A reqwest client that retries, with `.send()` as it always was.
//!
//! `cargo run --example reqwest_client --features reqwest` needs no set-up.

use std::time::Duration;

use fake_upstream::{FakeUpstream, Step};
use reqwest::{Client, redirect};
use serde_json::{Value, json};
use tower::BoxError;
use tower_http_retry::{Deadline, Error, Failure, Report, RetryLayer};

#[tokio::main]
pub(crate) async fn main() -> Result<(), BoxError> {
    let builder = Client::builder().no_proxy();
    let client = RetryLayer::new().reqwest_client(builder, redirect::Policy::default())?;

    println!("A GET meets a 502, and is sent again.");
    let upstream = FakeUpstream::start([Step::status(502), Step::ok().body(r#"{"stock":3}"#)]);
    let response = client.get(upstream.url("/items/7")).send().await?;
    let report: &Report = response.extensions().get().ok_or("no report")?;
    println!("   {}: {report}", response.url());
    let item: Value = response.json().await?;
    println!("   {item}\n");
    assert_eq!(item["stock"], 3);

    println!("A POST with a 5 s deadline is processed, but its response is lost.");
    let upstream = FakeUpstream::start(Step::status(201).lose_response());
    let order = client
        .post(upstream.url("/orders"))
        .json(&json!({ "item": 7 }))
        .with_extension(Deadline::after(Duration::from_secs(5)));
    let error = order.send().await.err().ok_or("no error")?;
    let orders = upstream.ledger().effects().len();
    println!("   {error}\n   orders in the upstream's ledger: {orders}");
    let report = Error::find(&error).ok_or("not the layer's error")?.report();
    assert_eq!(report.failure(), Some(Failure::OutcomeUnknown));
    assert_eq!(orders, 1);
    Ok(())
}
