//! The start of a call: its settings, its limits and its key.

use http::request::Parts;
use tokio::time::Instant;

use super::{Call, Inner, InnerBody, Scope, ServiceShared, markers};
use crate::{
    body::{ReplayBody, Upload},
    control::Participant,
    decide::{State, TimeLimits},
    policy::Policy,
    report::metrics,
    request::{Snapshot, grpc},
};

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    #[inline(always)]
    pub(super) fn new(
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
        markers::remove_outer(&mut head.extensions);
        let policy = head.extensions.get::<Policy>();
        let scope = Scope {
            own_settings: policy.map(|policy| Box::new(policy.over(shard.layer.settings.clone()))),
            shard,
        };
        let (settings, layer) = (scope.settings(), scope.layer());

        let is_grpc = grpc::is_grpc(head);
        let limits = TimeLimits::new(settings, head, is_grpc, now);
        let upload = Upload::new(body, head, settings.replay_limit, &layer.memory);
        settings.add_key(head, upload.is_empty());
        layer.counts.add_call(scope.shard.index);

        let service_id = scope.shard.service_id;
        // Allocating first lets the call be built in its box, and not copied there.
        let mut call = Box::write(
            Box::new_uninit(),
            Self {
                may_hide_redirects: scope.shard.stack.may_hide_redirects(),
                scope,
                inner,
                upload,
                state: State::new(limits, now),
                participant: Participant::default(),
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
