//! The run of one keyed request: claim the key, run the handler, store the outcome.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{Either, poll_immediate, select};
use http::{Request, Response, StatusCode};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tower::Service;
use tracing::{Instrument, debug, error, warn};

use crate::body::{self, Body, Content};
use crate::layer::IdempotencyLayer;
use crate::outcome;
use crate::problem::{self, Problem};
use crate::rules::{self, Exit, NoEffect, Verdict};
use crate::store::{Claim, Store, StoreError};
use crate::time::within;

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
                problem::strip(response).map(Body::complete)
            }
            Self::Refuse(problem) => problem.into_response(),
        }
    }
}

pub(crate) struct Run<St> {
    layer: IdempotencyLayer<St>,
    claim: Claim,
    /// `drain` waits while this is held.
    tracked: Option<TaskTrackerToken>,
}

impl<St: Store> Run<St> {
    pub(crate) fn new(layer: IdempotencyLayer<St>, claim: Claim) -> Self {
        let tracked = Some(layer.shared.tasks.token());
        Self {
            layer,
            claim,
            tracked,
        }
    }

    /// Drives the run so that dropping the returned future cannot cut it short.
    ///
    /// The first poll happens here, where nothing can cancel it. A run that has to wait goes on in
    /// a task of its own; one that does not, such as a replay from memory, is spared the task.
    pub(crate) fn start<S, ReqBody, B>(
        self,
        inner: S,
        request: Request<ReqBody>,
    ) -> impl Future<Output = Answer<B, S::Error>>
    where
        S: Service<Request<ReqBody>, Response = Response<B>, Future: Send, Error: Send>,
        S: Send + 'static,
        ReqBody: Send + 'static,
        B: http_body::Body<Data = Bytes, Error: Send> + Send + 'static,
    {
        let mut run = Box::pin(self.drive(inner, request));
        async move {
            if let Some(answer) = poll_immediate(&mut run).await {
                return answer;
            }
            // No answer means that the runtime is shutting down, or that the store panicked.
            let answer = tokio::spawn(run.in_current_span()).await;
            answer.unwrap_or_else(|_| Ok(Problem::OutcomeUnknown.into_response()))
        }
    }

    async fn drive<S, ReqBody, B>(
        mut self,
        mut inner: S,
        mut request: Request<ReqBody>,
    ) -> Answer<B, S::Error>
    where
        S: Service<Request<ReqBody>, Response = Response<B>>,
        B: http_body::Body<Data = Bytes>,
    {
        if let Err(not_run) = self.claim_key().await {
            if let NotRun::Refuse(Problem::StoreUnavailable) = not_run
                && let Ok(permit) = Arc::clone(&self.layer.shared.releases).try_acquire_owned()
            {
                tokio::spawn(self.withdraw(permit).in_current_span());
            }
            return Ok(not_run.into_response());
        }

        self.store().lend(&self.claim, request.extensions_mut());
        let (answer, write) = {
            let handler = pin!(async move { inner.call(request).await });
            self.while_leased(pin!(self.handle(handler))).await
        };

        // Written before the answer leaves, so that an immediate repeat finds it.
        let written = self.write(&write).await;
        let stands = match (&write, &written) {
            (Write::Exit(_), _) | (_, Ok(true)) => true,
            (Write::Outcome(status, _), _) => rules::stands_unstored(*status, St::TRANSACTIONAL),
        };
        if written.is_err() {
            tokio::spawn(async move { self.keep_writing(&write).await }.in_current_span());
        }
        if stands {
            answer
        } else {
            Ok(Problem::NotCommitted.into_response())
        }
    }

    async fn claim_key(&mut self) -> Result<(), NotRun> {
        // Checked once the run is tracked, so that `drain` either waits for it or stops it.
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
    async fn handle<B, E>(
        &self,
        handler: impl Future<Output = Result<Response<B>, E>>,
    ) -> (Answer<B, E>, Write)
    where
        B: http_body::Body<Data = Bytes>,
    {
        let run = async {
            match handler.await.map(problem::strip) {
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

    async fn while_leased<T>(&self, work: impl Future<Output = T> + Unpin) -> T {
        match select(work, pin!(self.renew_lease())).await {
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
    async fn withdraw(mut self, _permit: OwnedSemaphorePermit) {
        let write = self.exit(false);
        if self.write(&write).await.is_err() {
            self.keep_writing(&write).await;
        }
        // The claim may still be on its way, and land after its release. So look once more before
        // it would lapse, but do not keep `drain` waiting for that.
        self.tracked = None;
        sleep(self.claim.lease / 2).await;
        let _ = self.write(&write).await;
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
        within(self.layer.settings.store_timeout, pin!(call))
            .await
            .unwrap_or_else(|| Err(StoreError::unavailable("no answer within `store_timeout`")))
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
