//! The run of one keyed request: claim the key, run the handler, store the outcome.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use axum::extract::MatchedPath;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::poll_immediate;
use http::request::Parts;
use http::{HeaderValue, Request, Response};
use tokio::time::timeout;
use tower::Service;
use tracing::{Instrument, error, warn};

use crate::body::{self, Body, Content};
use crate::claimant::{Admission, Claimant};
use crate::problem::{self, Problem};
use crate::record::{Codec, KeyedRequest, Outcome};
use crate::rules::{self, BodyVerdict, Disposition, Exit, Handling};
use crate::store::{Digest, EndedEarly, Fingerprint, Store};
use crate::telemetry;

pub(crate) type Answer<B, E> = Result<Response<Body<B>>, E>;

/// What a handler leaves under its key.
enum Ending {
    Outcome(Bytes),
    NoOutcome { may_have_applied: bool },
}

const NO_EFFECT: Ending = Ending::NoOutcome {
    may_have_applied: false,
};
const UNKNOWN: Ending = Ending::NoOutcome {
    may_have_applied: true,
};

/// A keyed request whose body has been read.
pub(crate) struct Run<St> {
    pub(crate) claimant: Claimant<St>,
    /// The digest of the key.
    pub(crate) key: Digest,
    pub(crate) metadata: Vec<u8>,
}

impl<St: Store> Run<St> {
    /// Drives the run so that dropping the returned future cannot cut it short.
    ///
    /// The claim's first poll happens in the caller's task, where nothing can cancel it, so a replay
    /// from memory needs no task. A handler always runs in a task of its own, whatever the store.
    ///
    /// The steps borrow what they need, since an argument of an `async fn` is stored and copied
    /// again at each level.
    pub(crate) fn start<S, ReqBody, B>(
        mut self,
        mut inner: S,
        mut head: Parts,
        content: Content,
    ) -> impl Future<Output = Answer<B, S::Error>>
    where
        S: Service<Request<Body<ReqBody>>, Response = Response<B>, Future: Send, Error: Send>,
        S: Send + 'static,
        ReqBody: http_body::Body<Error: Send> + Send + 'static,
        B: http_body::Body<Data = Bytes, Error: Send> + Send + 'static,
    {
        let settings = Arc::clone(&self.claimant.settings);
        let mut run = Box::pin(async move {
            let (admission, has_waited) = has_waited(pin!(self.claim(&head, &content.data))).await;
            match admission {
                Admission::Run => {}
                Admission::Replay(fingerprint, outcome) => {
                    return Ok(self.replay(&fingerprint, outcome));
                }
                Admission::Refuse(problem) => return Ok(self.refuse(problem)),
                Admission::Unconfirmed => {
                    self.claimant.withdraw();
                    return Ok(self.refuse(Problem::StoreUnavailable));
                }
            }
            if !has_waited {
                pending_once().await;
            }
            (self.claimant.store()).lend(&self.claimant.claim, &mut head.extensions);
            let ended_early = head.extensions.remove::<EndedEarly>();
            let mut request = Some((head, content));
            self.run_handler(&mut inner, &mut request, ended_early)
                .await
        });
        async move {
            if let Some(answer) = poll_immediate(&mut run).await {
                return answer;
            }
            // No answer means that the runtime is shutting down, or that the store panicked.
            let answer = tokio::spawn(run.in_current_span()).await;
            let unknown = || Problem::OutcomeUnknown.into_response(&settings.error_body);
            answer.unwrap_or_else(|_| Ok(unknown()))
        }
    }

    async fn claim(&mut self, head: &Parts, body: &[u8]) -> Admission {
        let (settings, id) = (Arc::clone(&self.claimant.settings), self.claimant.claim.id);
        let request = KeyedRequest {
            id: &id,
            key: &self.key,
            head,
            body,
        };
        let is_same = |stored: &_, own: &_| settings.format.is_same_request(stored, own, request);
        self.claimant.claim(&self.metadata, is_same).await
    }

    fn replay<B: http_body::Body>(
        &self,
        fingerprint: &Fingerprint,
        outcome: Bytes,
    ) -> Response<Body<B>> {
        let mut response = match self
            .codec(fingerprint)
            .and_then(|codec| codec.decode(outcome))
        {
            Some(Outcome::Response(response)) => problem::strip(response),
            Some(Outcome::StatusOnly(status)) => {
                return self.refuse(Problem::ResponseNotStored(status));
            }
            None => return self.refuse(Problem::RecordUnreadable),
        };
        let replayed = HeaderValue::from_static("true");
        if (response
            .headers_mut()
            .try_insert("idempotent-replayed", replayed))
        .is_err()
        {
            return self.refuse(Problem::RecordUnreadable);
        }
        telemetry::replay();
        response.map(Body::complete)
    }

    async fn run_handler<S, ReqBody, B>(
        &self,
        inner: &mut S,
        request: &mut Option<(Parts, Content)>,
        ended_early: Option<EndedEarly>,
    ) -> Answer<B, S::Error>
    where
        S: Service<Request<Body<ReqBody>>, Response = Response<B>>,
        ReqBody: http_body::Body,
        B: http_body::Body<Data = Bytes>,
    {
        let transactional = self.claimant.store().is_transactional();
        let handled = {
            // Nothing that the handler touched is used after a panic.
            let handler = pin!(AssertUnwindSafe(self.handle(inner, request)).catch_unwind());
            self.claimant.while_leased(handler).await
        };
        let (answer, ending) = handled.unwrap_or_else(|_| {
            error!("the handler of a keyed request panicked");
            (Ok(self.refuse(rules::after_panic(transactional))), UNKNOWN)
        });

        // Written before the answer leaves, so that an immediate repeat finds it.
        let is_confirmed = match ending {
            Ending::Outcome(outcome) => {
                telemetry::run("completed");
                self.claimant.complete(outcome).await
            }
            Ending::NoOutcome { may_have_applied } => {
                telemetry::run(match self.claimant.exit(may_have_applied) {
                    Exit::Release => "released",
                    Exit::Lapse => "unknown",
                });
                self.claimant.leave(may_have_applied).await;
                true
            }
        };
        let ended_early = ended_early.is_some_and(|ended| ended.is_set());
        match rules::after_transaction(is_confirmed, ended_early) {
            Some(problem) if transactional => Ok(self.refuse(problem)),
            // Outside a transaction the effect stands, and so does the response.
            _ => answer,
        }
    }

    /// Calls the handler and reads its response.
    async fn handle<S, ReqBody, B>(
        &self,
        inner: &mut S,
        request: &mut Option<(Parts, Content)>,
    ) -> (Answer<B, S::Error>, Ending)
    where
        S: Service<Request<Body<ReqBody>>, Response = Response<B>>,
        ReqBody: http_body::Body,
        B: http_body::Body<Data = Bytes>,
    {
        let (store, settings) = (self.claimant.store(), &self.claimant.settings);
        let polled = Arc::new(AtomicBool::new(false));
        let had_route;
        let (result, has_waited) = {
            let future = pin!({
                let (head, content) = request.take().expect("a run has one request");
                had_route = head.extensions.get::<MatchedPath>().is_some();
                let body = Body::watched(content, Arc::clone(&polled));
                inner.call(Request::from_parts(head, body))
            });
            if store.is_transactional() {
                match timeout(settings.transaction_timeout, has_waited(future)).await {
                    Ok(handled) => handled,
                    Err(_) => return (Ok(self.refuse(Problem::TransactionTimeout)), UNKNOWN),
                }
            } else {
                has_waited(future).await
            }
        };
        let (mut head, body) = match result {
            Ok(response) => problem::strip(response).into_parts(),
            Err(error) => return (Err(error), UNKNOWN),
        };

        let handling = Handling {
            had_route,
            was_ready_at_once: !has_waited,
            read_request_body: polled.load(Ordering::Relaxed),
            has_response_body: !body.is_end_stream() && body.size_hint().exact() != Some(0),
        };
        let disposition = rules::disposition(&head, handling, store.is_transactional(), settings);
        rules::mark_final(&mut head, disposition);
        if disposition == Disposition::RollBack {
            telemetry::rollback(head.status);
        }
        if disposition != Disposition::Store {
            return (
                Ok(Response::from_parts(head, Body::untouched(body))),
                NO_EFFECT,
            );
        }

        let mut body = Box::pin(body);
        let (limit, time) = (settings.max_response_bytes, settings.body_timeout);
        let (content, cut) = body::read(body.as_mut(), limit, time, |_| true).await;
        if store.is_transactional() {
            match rules::judge_body(&head, content.trailers.as_deref(), cut.as_ref()) {
                BodyVerdict::Commit => {}
                BodyVerdict::Failed => {
                    telemetry::rollback(head.status);
                    let response = Response::from_parts(head, Body::complete(content));
                    return (Ok(response), NO_EFFECT);
                }
                BodyVerdict::Incomplete => {
                    warn!(
                        "rolling back: a response body failed, or a gRPC response passed \
                         `max_response_bytes` or `body_timeout`"
                    );
                    return (Ok(self.refuse(Problem::CommitUnconfirmed)), NO_EFFECT);
                }
            }
        }
        let codec = self.codec(&self.claimant.claim.fingerprint);
        let codec = codec.expect("a layer reads the format that it writes");
        let (outcome, body) = if let Some(cut) = cut {
            warn!("a response body was too large, too slow or failed, and is not stored");
            (
                codec.encode_status(head.status),
                Body::resume(content, cut, body),
            )
        } else {
            let outcome =
                codec.encode(head.status, &head.headers, &content, !store.is_in_process());
            (outcome, Body::complete(content))
        };
        (
            Ok(Response::from_parts(head, body)),
            Ending::Outcome(outcome),
        )
    }

    fn codec<'a>(&'a self, fingerprint: &'a Fingerprint) -> Option<Codec<'a>> {
        let Claimant {
            settings, claim, ..
        } = &self.claimant;
        settings
            .format
            .codec(fingerprint, &claim.id, Some(&self.key))
    }

    fn refuse<B: http_body::Body>(&self, problem: Problem) -> Response<Body<B>> {
        problem.into_response(&self.claimant.settings.error_body)
    }
}

/// The future's output, and whether it ever returned `Pending`.
fn has_waited<F: Future + Unpin>(mut future: F) -> impl Future<Output = (F::Output, bool)> {
    let mut has_waited = false;
    poll_fn(move |cx| {
        let poll = future.poll_unpin(cx);
        has_waited |= poll.is_pending();
        poll.map(|output| (output, has_waited))
    })
}

/// Ends the first poll of a run. It asks for no wake-up, since the run is then spawned.
fn pending_once() -> impl Future<Output = ()> {
    let mut is_first = true;
    poll_fn(move |_| match std::mem::take(&mut is_first) {
        true => Poll::Pending,
        false => Poll::Ready(()),
    })
}
