//! A payment server, as a process of its own that works in the site's folder.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, future, process};

use axum::extract::Request;
use axum::middleware::map_request;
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

/// A line for each request that reached a server: its key, then the ID of the process.
pub(crate) const ARRIVALS: &str = "arrivals";

/// A line for each time that a handler started: its payment.
pub(crate) const STARTS: &str = "starts";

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
            let store = RedisStore::connect(redis::Client::open(url).unwrap()).await;
            app.layer(layer(store.unwrap()))
        }
        "Postgres" => app.layer(layer(postgres().await)),
        "Transactional" => app.layer(layer(postgres().await.transactional())),
        other => panic!("no such mode: {other}"),
    };
    let app = app.layer(map_request(async |request: Request| {
        let key = request.headers()["idempotency-key"].to_str().unwrap();
        append(ARRIVALS, format!("{key} {}\n", process::id()));
        request
    }));
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await;
    axum::serve(listener.unwrap(), app.into_make_service())
        .await
        .unwrap();
    future::pending().await
}

/// The times are short only so that the test is.
fn layer<St: Store>(store: St) -> IdempotencyLayer<St> {
    IdempotencyLayer::single_tenant(store)
        .require_key(true)
        .lease(Duration::from_secs(6))
        .max_lease(Duration::from_secs(12))
        .store_timeout(STORE_TIMEOUT)
        .transaction_timeout(Duration::from_secs(10))
}

pub(crate) const STORE_TIMEOUT: Duration = Duration::from_secs(5);

/// Longer than each of the layer's times.
const HANG: Duration = Duration::from_secs(14);

/// Applies the payment, a debit and a credit, with no check of its own for duplicates.
async fn pay(
    port: u16,
    transaction: Option<Extension<Transaction>>,
    body: String,
) -> Result<(StatusCode, String), StatusCode> {
    let payment = body.parse().unwrap();
    append(STARTS, format!("{payment}\n"));
    let receipt = format!("{:032x}", rand::random::<u128>());
    let [debit, credit] = ["debit", "credit"].map(|side| format!("{payment} {side} {receipt}"));
    if let Some(Extension(transaction)) = transaction {
        execute(&transaction, "INSERT INTO ledger VALUES ($1)", &debit).await?;
        if payment % 2000 == 1011 && is_first_time("sleep", payment) {
            execute(&transaction, "SELECT pg_sleep($1::int)", "600").await?;
        }
        misbehave(port, payment).await?;
        execute(&transaction, "INSERT INTO ledger VALUES ($1)", &credit).await?;
    } else {
        // With no transaction, only the handler can keep the two sides together. Its faults come
        // after its effect, where a second run would do harm.
        append(LEDGER, format!("{debit}\n{credit}\n"));
        misbehave(port, payment).await?;
    }
    Ok((StatusCode::CREATED, receipt))
}

/// On their first run, one payment in 50 fails and one in 1,000 hangs.
async fn misbehave(port: u16, payment: usize) -> Result<(), StatusCode> {
    if payment % 50 == 7 && is_first_time("fail", payment) {
        return Err(StatusCode::INTERNAL_SERVER_ERROR);
    }
    if payment % 1000 == 513 && is_first_time("hang", payment) {
        tokio::time::sleep(HANG).await;
    }
    let caught = caught(payment, port);
    if fs::rename(trap(payment), &caught).is_ok() {
        while Path::new(&caught).exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    Ok(())
}

/// In any process.
fn is_first_time(fault: &str, payment: usize) -> bool {
    File::create_new(format!("{fault}-{payment}")).is_ok()
}

async fn execute(
    transaction: &Transaction,
    sql: &'static str,
    value: &str,
) -> Result<(), StatusCode> {
    let execute = async {
        let statement = sqlx::query(sql).bind(value);
        statement
            .execute(&mut *transaction.connection().await?)
            .await
    };
    (execute.await.map(|_| ())).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

fn append(file: &str, lines: String) {
    let mut file = File::options().append(true).open(file).unwrap();
    file.write_all(lines.as_bytes()).unwrap();
}
