//! What a user would assemble from tower alone.

use std::{
    future::{Ready, ready},
    sync::Arc,
};

use http::{HeaderName, HeaderValue, Method, StatusCode};
use tower::{
    BoxError, Service, ServiceBuilder,
    retry::{
        Policy,
        backoff::{Backoff, ExponentialBackoff, ExponentialBackoffMaker, MakeBackoff},
        budget::{Budget, TpsBudget},
    },
};
use uuid::Uuid;

use crate::workload::{ATTEMPT_TIMEOUT, Answer, Call, DEADLINE, RETRIES, healthy};

/// A total timeout, a key, retries with a budget and backoff, and a timeout for each attempt.
pub(crate) fn equivalent()
-> impl Service<Call, Response = Answer, Error = BoxError, Future: Send> + Clone + Send {
    ServiceBuilder::new()
        .timeout(DEADLINE)
        .map_request(add_key)
        .retry(Budgeted {
            left: RETRIES,
            budget: Arc::default(),
            backoff: ExponentialBackoffMaker::default().make_backoff(),
        })
        .timeout(ATTEMPT_TIMEOUT)
        .service(healthy())
}

/// Retries at once, and does nothing else.
pub(crate) fn minimal()
-> impl Service<Call, Response = Answer, Error = BoxError, Future: Send> + Send {
    ServiceBuilder::new()
        .retry(Counted { left: RETRIES })
        .service(healthy())
}

fn add_key(mut request: Call) -> Call {
    const KEY: HeaderName = HeaderName::from_static("idempotency-key");
    if request.method() == Method::POST {
        let mut buffer = Uuid::encode_buffer();
        let key = Uuid::new_v4().hyphenated().encode_lower(&mut buffer);
        let key = HeaderValue::from_str(key).expect("a UUID is plain text");
        request.headers_mut().insert(KEY, key);
    }
    request
}

fn failed(result: &Result<Answer, BoxError>) -> bool {
    let status = result.as_ref().map(Answer::status);
    !status.is_ok_and(|status| !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS)
}

#[derive(Clone)]
struct Budgeted {
    left: u32,
    budget: Arc<TpsBudget>,
    backoff: ExponentialBackoff,
}

impl Policy<Call, Answer, BoxError> for Budgeted {
    type Future = tokio::time::Sleep;

    fn retry(&mut self, _: &mut Call, got: &mut Result<Answer, BoxError>) -> Option<Self::Future> {
        if !failed(got) {
            self.budget.deposit();
            return None;
        }
        self.left = self.left.checked_sub(1)?;
        self.budget.withdraw().then(|| self.backoff.next_backoff())
    }

    fn clone_request(&mut self, request: &Call) -> Option<Call> {
        Some(request.clone())
    }
}

#[derive(Clone)]
struct Counted {
    left: u32,
}

impl Policy<Call, Answer, BoxError> for Counted {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut Call, got: &mut Result<Answer, BoxError>) -> Option<Self::Future> {
        self.left = self.left.checked_sub(1)?;
        failed(got).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Call) -> Option<Call> {
        Some(request.clone())
    }
}
