//! A generated gRPC client over a `Channel`, with the layer in between.
//!
//! `cargo run --example tonic_client --features tonic` needs no set-up, and no `protoc`.

pub(crate) mod shop;

use std::time::Duration;

use shop::{Item, Shop, StockClient};
use tonic::{Code, Request, Status};
use tower::{BoxError, Layer};
use tower_http_retry::{Repeatable, Report, RetryLayer};

pub(crate) fn tea() -> Request<Item> {
    Request::new(Item { name: "tea".into() })
}

#[tokio::main]
pub(crate) async fn main() -> Result<(), BoxError> {
    let failures = vec![Status::unavailable("restarting"); 2];
    let (shop, channel) = Shop {
        failures,
        ..Shop::default()
    }
    .serve()?;
    let mut client = StockClient::new(RetryLayer::new().layer(channel));

    println!("Reserve meets UNAVAILABLE. It may have run, so it is not repeated.");
    let status = client.reserve(tea()).await.err().ok_or("no error")?;
    println!("   {:?}: {}\n", status.code(), status.message());
    assert_eq!(status.code(), Code::Unavailable);

    println!("Watch meets it too. The caller marks it repeatable, and gives it 2 s.");
    let mut request = tea();
    request.extensions_mut().insert(Repeatable::Yes);
    request.set_timeout(Duration::from_secs(2));
    let response = client.watch(request).await?;
    let report: &Report = response.extensions().get().ok_or("no report")?;
    println!("   {report}");
    assert_eq!(report.attempts(), 2);
    for (_, call) in &shop.calls.lock().unwrap()[1..] {
        let timeout = call.metadata().get("grpc-timeout").ok_or("no timeout")?;
        println!("   the server saw grpc-timeout: {}", timeout.to_str()?);
    }

    println!("\nThe deadline covers the stream as well.");
    let mut levels = response.into_inner();
    let level = levels.message().await?.ok_or("no level")?;
    println!("   in stock: {}", level.count);
    let status = levels.message().await.err().ok_or("no error")?;
    println!("   {:?}: {}", status.code(), status.message());
    assert_eq!(status.code(), Code::DeadlineExceeded);
    Ok(())
}
