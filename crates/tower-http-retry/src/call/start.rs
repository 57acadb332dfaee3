//! The start of a call: its settings, its limits and its key.

use std::pin::Pin;

use http::{Request, Response, request::Parts};
use tokio::time::Instant;

use super::{Call, Inner, InnerBody, Place, Scope, ServiceShared, probe};
use crate::{
    body::{ReplayBody, ResponseBody, Upload},
    decide::{Limits, State},
    policy::Policy,
    report::{Error, metrics},
    request::{Snapshot, grpc},
};

pub(crate) type CallFuture<'a, R> =
    Pin<Box<dyn Future<Output = Result<Response<ResponseBody<R>>, Error>> + Send + 'a>>;

/// How the inner service stood when the call was made.
pub(crate) enum Readiness {
    Ready,
    /// The call has to wait for it, and holds this place in a queue until its first attempt.
    Queued(Option<Place>),
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    /// Starts a call. If nothing holds it back, the first attempt is handed to `inner` right here,
    /// as tower's layers do. `on_response` is given the call that brought a response.
    #[inline(always)]
    pub(crate) fn start<'a>(
        service: &ServiceShared,
        inner: S,
        readiness: Readiness,
        request: Request<B>,
        on_response: impl FnOnce(Box<Self>, &mut Response<ResponseBody<R>>) + Send + 'a,
    ) -> CallFuture<'a, R>
    where
        S: 'a,
    {
        let now = Instant::now();
        let (mut head, body) = request.into_parts();
        let mut call = Self::new(service, inner, &mut head, body, now);
        let first = match readiness {
            Readiness::Ready => call
                .admit_at_once(now)
                .and_then(|permit| call.send(head, permit, now).ok()),
            Readiness::Queued(place) => {
                call.place = place;
                None
            }
        };
        Box::pin(async move {
            let result = call.run(first).await;
            let mut result = result.or_else(|reason| call.finish(reason));
            if let Ok(response) = &mut result {
                on_response(call, response);
            }
            result
        })
    }

    #[inline(always)]
    fn new(
        service: &ServiceShared,
        inner: S,
        head: &mut Parts,
        body: B,
        now: Instant,
    ) -> Box<Self> {
        let shard = service.shard();
        for on_request in &shard.layer.hooks.on_request {
            on_request(head);
        }
        probe::remove_outer(&mut head.extensions);
        let policy = head.extensions.get::<Policy>();
        let scope = Scope {
            own_settings: policy.map(|policy| Box::new(policy.over(shard.layer.settings.clone()))),
            shard,
        };
        let (settings, layer) = (scope.settings(), scope.layer());

        let is_grpc = grpc::is_grpc(head);
        let limits = Limits::new(settings, head, is_grpc, now);
        let upload = Upload::new(body, head, settings.replay_limit, &layer.memory);
        settings.add_key(head, upload.is_empty());
        layer.counts.add_call(scope.shard.index);

        let (service_id, probes) = (scope.shard.service_id, &scope.shard.probes);
        // Allocating first lets the call be built in its box, and not copied there.
        let mut call = Box::write(
            Box::new_uninit(),
            Self {
                may_hide_redirects: probes.may_hide_redirects(),
                scope,
                inner,
                upload,
                state: State::new(limits, now),
                last: None,
                place: None,
                waiting: None,
                request_id: None,
                range: None,
                has_ended: false,
                head: Snapshot::without_headers(head, is_grpc, service_id),
            },
        );
        call.head.keep_headers(&head.headers);
        metrics::call_started(&call.head);
        call
    }
}
