//! The layer for an SDK whose body type and service it could not take as they are.

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use tower::{BoxError, Service, ServiceBuilder, util::BoxLayer};

use crate::{body::ResponseBody, layer::RetryLayer};

/// An attempt holds a slot while its body is read. With few, one slow upload would stop all calls.
const BUFFERED_ATTEMPTS: usize = 1024;

impl RetryLayer {
    /// The layer for an SDK that has a request body type of its own, as kube has, or a service that
    /// is not `Clone`.
    ///
    /// Each request body is read into memory, and can be sent again if it fits `replay_limit`.
    /// The service goes behind tower's `Buffer`, so the layer must be applied inside a tokio
    /// runtime. Responses still stream. [`Error::find`](crate::Error::find) gets the layer's error
    /// back from the SDK's.
    pub fn buffered<S, B, R>(&self) -> BoxLayer<S, Request<B>, Response<ResponseBody<R>>, BoxError>
    where
        S: Service<Request<B>, Response = Response<R>> + Send + 'static,
        S::Error: Into<BoxError> + Send + Sync,
        S::Future: Send + 'static,
        B: Body<Data = Bytes> + From<Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
        R: Body + Send + 'static,
        R::Error: Into<BoxError>,
    {
        // The body is read beneath the retries, where the call's time limits cover it.
        let stack = ServiceBuilder::new()
            .map_err(BoxError::from)
            .map_request(boxed::<B>)
            .layer(self.clone())
            .filter_async(collected::<B>)
            .buffer(BUFFERED_ATTEMPTS);
        BoxLayer::new(stack)
    }
}

type BoxedRequest = Request<UnsyncBoxBody<Bytes, BoxError>>;

fn boxed<B>(request: Request<B>) -> BoxedRequest
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    request.map(|body| body.map_err(Into::into).boxed_unsync())
}

async fn collected<B: From<Bytes>>(request: BoxedRequest) -> Result<Request<B>, BoxError> {
    let (head, body) = request.into_parts();
    let bytes = body.collect().await?.to_bytes();
    Ok(Request::from_parts(head, bytes.into()))
}
