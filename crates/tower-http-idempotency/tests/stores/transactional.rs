//! The handler's writes and the record commit together, or not at all.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::Request;
use axum::response::IntoResponse;
use http::StatusCode;
use tokio::sync::{Notify, mpsc};
use tower_http_idempotency::{IdempotencyLayer, NoEffect, Transaction, TransactionalStore};

use crate::servers::Postgres;
use crate::support::{App, post};

async fn start() -> (Postgres, IdempotencyLayer<TransactionalStore>) {
    let table = "CREATE TABLE effects (run int8, CHECK (run > 0), UNIQUE (run) INITIALLY DEFERRED)";
    let (postgres, store) = crate::postgres::start_with(table).await;
    (
        postgres,
        IdempotencyLayer::single_tenant(store.transactional()),
    )
}

fn transaction(request: Request) -> Transaction {
    request.extensions().get().cloned().unwrap()
}

async fn write(transaction: &Transaction, run: usize) -> sqlx::Result<()> {
    let insert = sqlx::query("INSERT INTO effects VALUES ($1)").bind(run as i64);
    insert
        .execute(&mut *transaction.connection().await?)
        .await?;
    Ok(())
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn only_the_run_that_commits_leaves_an_effect() {
    let (postgres, layer) = start().await;
    let app = App::new(layer, async |run, request| {
        let transaction = transaction(request);
        write(&transaction, run).await.unwrap();
        match run {
            1 => panic!("a bug in the handler"),
            2 => return (Extension(NoEffect), "no effect").into_response(),
            // A failed statement, which the handler ignores, and then reports.
            3 | 4 => drop(write(&transaction, 0).await.unwrap_err()),
            // A constraint that fails only at the commit.
            5 => write(&transaction, run).await.unwrap(),
            _ => {}
        }
        let status = if run == 4 {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::CREATED
        };
        (status, format!("run {run}")).into_response()
    });

    app.post("k")
        .await
        .assert_problem(500, "commit-unconfirmed");
    app.post("k").await.assert_fresh("no effect");
    app.post("k")
        .await
        .assert_problem(500, "commit-unconfirmed");
    app.post("k").await.assert_fresh("run 4");
    app.post("k")
        .await
        .assert_problem(500, "commit-unconfirmed");
    app.post("k").await.assert_fresh("run 6");
    app.post("k").await.assert_replay("run 6");
    assert_eq!(postgres.sql("SELECT run FROM effects"), "6");
}

/// A handler that writes, hands out its transaction, and answers when told to.
fn paused(
    layer: IdempotencyLayer<TransactionalStore>,
) -> (App, mpsc::Receiver<Transaction>, Arc<Notify>) {
    let (started, starts) = mpsc::channel(1);
    let resume = Arc::new(Notify::new());
    let resumed = Arc::clone(&resume);
    let app = App::new(layer, move |run, request| {
        let (started, resumed) = (started.clone(), Arc::clone(&resumed));
        async move {
            let transaction = transaction(request);
            write(&transaction, run).await.unwrap();
            if run == 1 {
                started.send(transaction).await.unwrap();
                resumed.notified().await;
            }
            format!("run {run}")
        }
    });
    (app, starts, resume)
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_slow_handler_keeps_its_transaction_and_a_duplicate_does_not_wait() {
    let (postgres, layer) = start().await;
    // The run outlasts even the expiry that its row began with.
    let layer = layer.retention(Duration::from_millis(1));
    let (app, mut starts, resume) = paused(layer.lease(Duration::from_secs(6)));
    let first = app.start(post("k"));
    let kept = starts.recv().await.unwrap();
    tokio::time::sleep(Duration::from_secs(7)).await;
    app.post("k").await.assert_problem(409, "in-progress");

    resume.notify_one();
    first.await.unwrap().assert_fresh("run 1");
    assert!(write(&kept, 9).await.is_err());
    assert_eq!(postgres.sql("SELECT run FROM effects"), "1");
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn a_transaction_that_goes_silent_is_rolled_back_and_cannot_commit_later() {
    let (postgres, layer) = start().await;
    let (app, mut starts, resume) = paused(layer.max_lease(Duration::from_secs(3)));
    let first = app.start(post("k"));
    starts.recv().await.unwrap();
    crate::eventually("the lapse", async || app.post("k").await.status == 200).await;

    resume.notify_one();
    first
        .await
        .unwrap()
        .assert_problem(500, "commit-unconfirmed");
    app.post("k").await.assert_replay("run 2");
    assert_eq!(postgres.sql("SELECT run FROM effects"), "2");
}
