//! A payment server, as a process of its own that works in the site's folder.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, future};

use axum::routing::post;
use axum::{Extension, Router};
use http::StatusCode;
use sqlx::postgres::PgPoolOptions;
use tower_http_idempotency::store::Store;
use tower_http_idempotency::{
    IdempotencyLayer, MemoryStore, PostgresStore, RedisStore, Transaction,
};

use crate::Mode;
use crate::servers::Process;

/// Where effects go outside transactional mode. An append outlives SIGKILL.
pub(crate) const LEDGER: &str = "ledger";

/// The test makes `trap-N` for payment N. The first handler to apply that payment renames it to
/// `caught-N-PORT` and stalls, so that a fault is sure to strike between effect and response.
pub(crate) fn trap(payment: usize) -> String {
    format!("trap-{payment}")
}

pub(crate) fn caught(payment: usize, port: u16) -> String {
    format!("caught-{payment}-{port}")
}

pub(crate) fn spawn(mode: Mode, port: u16, store_url: &str, folder: &Path) -> Process {
    let test = "without_the_layer_payments_are_applied_twice";
    Process::spawn(
        Command::new(env::current_exe().unwrap())
            .args(["--ignored", "--exact", test, "--nocapture"])
            .env("PROOF_SERVER", format!("{mode:?} {port} {store_url}"))
            .current_dir(folder),
    )
}

/// Never returns in a process that [`spawn`] started.
pub(crate) fn serve_if_asked() {
    if let Ok(order) = env::var("PROOF_SERVER") {
        let words: Vec<_> = order.split(' ').collect();
        serve(words[0], words[1].parse().unwrap(), words[2]);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(mode: &str, port: u16, url: &str) -> ! {
    let app = Router::new().route(
        "/",
        post(move |transaction, body| pay(port, transaction, body)),
    );
    let postgres = async || {
        let pool = PgPoolOptions::new().max_connections(20).connect(url).await;
        let store = PostgresStore::new(pool.unwrap());
        store.apply_schema().await.unwrap();
        store
    };
    let app = match mode {
        "NoLayer" => app,
        "Memory" => app.layer(layer(MemoryStore::default())),
        "Redis" => {
            let config = redis::aio::ConnectionManagerConfig::new().set_response_timeout(None);
            let client = redis::Client::open(url).unwrap();
            let connection = client.get_connection_manager_with_config(config).await;
            app.layer(layer(RedisStore::new(connection.unwrap()).await.unwrap()))
        }
        "Postgres" => app.layer(layer(postgres().await)),
        "Transactional" => app.layer(layer(postgres().await.transactional())),
        other => panic!("no such mode: {other}"),
    };
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await;
    axum::serve(listener.unwrap(), app.into_make_service())
        .await
        .unwrap();
    future::pending().await
}

/// The lease is short only so that the test is.
fn layer<St: Store>(store: St) -> IdempotencyLayer<St> {
    let layer = IdempotencyLayer::single_tenant(store);
    layer.require_key(true).lease(Duration::from_secs(3))
}

/// Applies the payment with no check of its own for duplicates.
async fn pay(
    port: u16,
    transaction: Option<Extension<Transaction>>,
    body: String,
) -> Result<(StatusCode, String), StatusCode> {
    let payment = body.parse().unwrap();
    let receipt = format!("{:032x}", rand::random::<u128>());
    let entry = format!("{payment} {receipt}");
    if let Some(Extension(transaction)) = transaction {
        let insert = async {
            let insert = sqlx::query("INSERT INTO ledger VALUES ($1)").bind(entry);
            insert.execute(&mut *transaction.connection().await?).await
        };
        insert
            .await
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    } else {
        let mut ledger = File::options().append(true).open(LEDGER).unwrap();
        ledger.write_all((entry + "\n").as_bytes()).unwrap();
    }

    let caught = caught(payment, port);
    if fs::rename(trap(payment), &caught).is_ok() {
        while Path::new(&caught).exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    Ok((StatusCode::CREATED, receipt))
}
