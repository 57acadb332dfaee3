//! The task behind one keyed request: claim the key, run the handler, store the outcome.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use http::request::Parts;
use http::{Response, StatusCode};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, error, warn};

use crate::body::{self, Body, Content};
use crate::layer::IdempotencyLayer;
use crate::outcome;
use crate::problem::Problem;
use crate::rules::{self, Exit, NoEffect, Verdict};
use crate::store::{Claim, Store, StoreError};

pub(crate) type Answer<B, E> = Result<Response<Body<B>>, E>;

/// The last thing that a run writes to the store.
enum Write {
    Outcome(StatusCode, Bytes),
    Exit(Exit),
}

/// The answer to a request whose handler does not run.
enum NotRun {
    Replay(Response<Content>),
    Refuse(Problem),
}

impl NotRun {
    fn into_response<B: http_body::Body>(self) -> Response<Body<B>> {
        match self {
            Self::Replay(response) => {
                debug!("replaying a stored response");
                response.map(Body::complete)
            }
            Self::Refuse(problem) => problem.into_response(),
        }
    }
}

pub(crate) struct Run<St> {
    layer: IdempotencyLayer<St>,
    claim: Claim,
}

impl<St: Store> Run<St> {
    pub(crate) fn new(layer: IdempotencyLayer<St>, claim: Claim) -> Self {
        Self { layer, claim }
    }

    /// Sends exactly one answer to `reply`, and carries on whether or not anyone hears it.
    pub(crate) async fn drive<F, B, E>(
        mut self,
        mut head: Parts,
        handler: impl FnOnce(Parts) -> F,
        reply: oneshot::Sender<Answer<B, E>>,
    ) where
        F: Future<Output = Result<Response<B>, E>>,
        B: http_body::Body<Data = Bytes>,
    {
        if let Err(refusal) = self.claim_key().await {
            // Whatever the inner service reserved must not wait for a store that is down.
            drop((head, handler));
            let in_doubt = matches!(refusal, NotRun::Refuse(Problem::StoreUnavailable));
            let _ = reply.send(Ok(refusal.into_response()));
            if in_doubt {
                // The rare paths are boxed, or they would make every task larger.
                Box::pin(self.withdraw()).await;
            }
            return;
        }

        self.store().lend(&self.claim, &mut head.extensions);
        let (mut answer, write) = self.while_leased(self.handle(head, handler)).await;

        // Written before the answer leaves, so that an immediate repeat finds it.
        let written = self.write(&write).await;
        if let Write::Outcome(status, _) = write
            && !matches!(written, Ok(true))
            && !rules::stands_unstored(status, St::TRANSACTIONAL)
        {
            answer = Ok(Problem::NotCommitted.into_response());
        }
        let _ = reply.send(answer);
        if written.is_err() {
            Box::pin(self.keep_writing(&write)).await;
        }
    }

    async fn claim_key(&mut self) -> Result<(), NotRun> {
        // Checked inside the tracked task, so that `drain` either waits for it or stops it.
        if self.layer.shared.tasks.is_closed() {
            return Err(NotRun::Refuse(Problem::ShuttingDown));
        }
        loop {
            let claimed = self.call("claim", self.store().claim(&self.claim)).await;
            match rules::judge(&self.claim, claimed, &self.layer.settings) {
                Verdict::Run => return Ok(()),
                Verdict::TakeOver(owner) => self.claim.replaces = Some(owner),
                Verdict::Replay(response) => return Err(NotRun::Replay(response)),
                Verdict::Refuse(problem) => return Err(NotRun::Refuse(problem)),
            }
        }
    }

    /// Runs the handler and reads its response.
    async fn handle<F, B, E>(
        &self,
        head: Parts,
        handler: impl FnOnce(Parts) -> F,
    ) -> (Answer<B, E>, Write)
    where
        F: Future<Output = Result<Response<B>, E>>,
        B: http_body::Body<Data = Bytes>,
    {
        let run = async {
            let result = handler(head).await;
            match result {
                Ok(response) if response.extensions().get::<NoEffect>().is_some() => {
                    (Ok(response.map(Body::untouched)), self.exit(false))
                }
                Ok(response) => {
                    let (response, write) = self.record(response).await;
                    (Ok(response), write)
                }
                Err(error) => (Err(error), self.exit(true)),
            }
        };
        // Nothing that the handler touched is used after a panic.
        let caught = AssertUnwindSafe(run).catch_unwind().await;
        caught.unwrap_or_else(|_| {
            error!("the handler of a keyed request panicked");
            let problem = rules::after_panic(St::TRANSACTIONAL);
            (Ok(problem.into_response()), self.exit(true))
        })
    }

    async fn record<B>(&self, response: Response<B>) -> (Response<Body<B>>, Write)
    where
        B: http_body::Body<Data = Bytes>,
    {
        let settings = &self.layer.settings;
        let (mut head, body) = response.into_parts();
        let status = head.status;
        rules::mark_final(status, &mut head.headers);

        let mut body = Box::pin(body);
        let (limit, time) = (settings.max_response_bytes, settings.body_timeout);
        let (stored, body) = match body::read(body.as_mut(), limit, time).await {
            (content, None) => (
                outcome::encode(status, &head.headers, &content),
                Body::complete(content),
            ),
            (content, Some(cut)) => {
                warn!("a response body was too large, too slow or failed, and is not stored");
                let body = Body::resume(content, cut, body);
                (outcome::encode_status(status), body)
            }
        };
        let response = Response::from_parts(head, body);
        (response, Write::Outcome(status, stored))
    }

    async fn while_leased<T>(&self, work: impl Future<Output = T>) -> T {
        // Boxed on first poll, which a handler that answers at once never comes to.
        let renewals = async { Box::pin(self.renew_lease()).await };
        match select(pin!(work), pin!(renewals)).await {
            Either::Left((output, _)) => output,
            Either::Right(((), work)) => work.await,
        }
    }

    async fn renew_lease(&self) {
        let settings = &self.layer.settings;
        let start = Instant::now();
        loop {
            sleep(rules::renewal_interval(settings)).await;
            let held = Instant::now().saturating_duration_since(start);
            let Some(lease) = rules::next_lease(held, settings) else {
                return warn!("a handler has run past `max_lease`, and its lease has lapsed");
            };
            let renewal = self.store().renew(&self.claim, lease);
            if let Ok(false) = self.call("renew", renewal).await {
                return warn!("a running handler has lost its key");
            }
        }
    }

    /// Undoes a claim that failed, but may have reached the store.
    async fn withdraw(self) {
        let Ok(permit) = Arc::clone(&self.layer.shared.releases).try_acquire_owned() else {
            return;
        };
        let write = self.exit(false);
        if self.write(&write).await.is_err() {
            self.keep_writing(&write).await;
        }
        // The claim may still be on its way, and land after its release. So look once more before
        // it would lapse, in a task that `drain` does not wait for.
        tokio::spawn(async move {
            sleep(self.claim.lease / 2).await;
            let _ = self.write(&write).await;
            drop(permit);
        });
    }

    /// Repeats a write that failed, for as long as the record could exist.
    async fn keep_writing(&self, write: &Write) {
        let attempts = async {
            for failures in 0.. {
                sleep(rules::retry_cap(failures).mul_f64(rand::random_range(0.5..=1.0))).await;
                if let Ok(_) | Err(StoreError::Corrupt) = self.write(write).await {
                    break;
                }
            }
        };
        let _ = timeout(self.claim.lease + self.claim.retention, attempts).await;
    }

    /// `Ok(false)` if the key is no longer this run's.
    async fn write(&self, write: &Write) -> Result<bool, StoreError> {
        let (store, claim) = (self.store(), &self.claim);
        match write {
            Write::Outcome(status, stored) => {
                let complete = |stored| self.call("complete", store.complete(claim, stored));
                let mut result = complete(stored.clone()).await;
                if let Err(StoreError::Full) = result {
                    result = complete(outcome::encode_status(*status)).await;
                }
                if let Ok(false) = result {
                    warn!("a response was turned down: its key is lost, or already has an outcome");
                }
                result
            }
            Write::Exit(Exit::Release) => {
                let released = self.call("release", store.release(claim)).await;
                released.map(|()| true)
            }
            Write::Exit(Exit::Lapse) => {
                self.call("renew", store.renew(claim, Duration::ZERO)).await
            }
        }
    }

    async fn call<T>(
        &self,
        operation: &'static str,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        timeout(self.layer.settings.store_timeout, call)
            .await
            .unwrap_or_else(|_| Err(StoreError::unavailable("no answer within `store_timeout`")))
            .inspect_err(|error| warn!(operation, %error, "a call to the idempotency store failed"))
    }

    fn exit(&self, may_have_applied: bool) -> Write {
        let exit = rules::exit(&self.claim, may_have_applied, St::TRANSACTIONAL);
        Write::Exit(exit)
    }

    fn store(&self) -> &St {
        &self.layer.shared.store
    }
}
