//! Both halves surviving a lost response: the client repeats a POST, and the server charges once.
//!
//! `cargo run --example payments` needs no set-up. It exits non-zero if the outcome is wrong.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::{Router, routing::post};
use bytes::Bytes;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::io::{self, AsyncReadExt};
use tokio::net::{TcpListener, TcpStream};
use tower::{BoxError, ServiceBuilder};
use tower_http_idempotency::{IdempotencyLayer, MemoryStore};
use tower_http_retry::{Report, RetryLayer};

static CHARGES: AtomicU32 = AtomicU32::new(0);

async fn charge(amount: String) -> (StatusCode, String) {
    let number = CHARGES.fetch_add(1, Ordering::SeqCst) + 1;
    println!("server:  charged {amount}");
    (StatusCode::CREATED, format!("receipt {number}"))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let app = Router::new()
        .route("/payments", post(charge))
        .layer(IdempotencyLayer::single_tenant(MemoryStore::default()));
    let server = TcpListener::bind("127.0.0.1:0").await?;
    let network = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/payments", network.local_addr()?);
    tokio::spawn(lose_the_first_response(network, server.local_addr()?));
    tokio::spawn(axum::serve(server, app).into_future());

    // The layer adds the key itself. Without this declaration it would not repeat the POST.
    let client = ServiceBuilder::new()
        .layer(RetryLayer::builder().upstream_deduplicates(true).build())
        .service(Client::builder(TokioExecutor::new()).build_http());
    let request = Request::post(url).body(Full::<Bytes>::from("19.99 EUR"))?;
    let (head, body) = client.oneshot(request).await?.into_parts();

    let receipt = body.collect().await?.to_bytes();
    let attempts = head.extensions.get().map_or(1, Report::attempts);
    let replayed = head.headers.contains_key("idempotent-replayed");
    let charges = CHARGES.load(Ordering::SeqCst);
    println!(
        "client:  {} with {receipt:?} after {attempts} attempts",
        head.status
    );
    println!("result:  {charges} charge; response replayed: {replayed}");

    assert_eq!((attempts, charges, replayed), (2, 1, true));
    assert_eq!(receipt, "receipt 1");
    Ok(())
}

/// A relay that hangs up on its first client as soon as the server starts to answer.
async fn lose_the_first_response(listener: TcpListener, server: SocketAddr) -> io::Result<()> {
    {
        let (mut client, _) = listener.accept().await?;
        let (mut answer, mut upstream) = TcpStream::connect(server).await?.into_split();
        tokio::select! {
            _ = io::copy(&mut client, &mut upstream) => {}
            _ = answer.read_u8() => println!("network: lost the response"),
        }
    }
    let (mut client, _) = listener.accept().await?;
    io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await?;
    Ok(())
}
