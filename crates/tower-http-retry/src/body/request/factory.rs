use std::{fmt, sync::Arc};

/// A request extension that opens a streamed body again for each retry, so that a file of any size
/// is retried without being held in memory.
///
/// The first attempt sends the request's own body, and `B` must be its type. Each retry is checked
/// against a checksum of what was sent before it. If the file has changed, the body ends in an
/// error before it is complete.
///
/// ```
/// use futures_util::{TryFutureExt, TryStreamExt};
/// use http_body_util::{BodyExt, StreamBody};
/// use tokio_util::io::ReaderStream;
/// use tower_http_retry::BodyFactory;
///
/// let open = || {
///     let file = tokio::fs::File::open("backup.tar").map_ok(ReaderStream::new);
///     StreamBody::new(file.try_flatten_stream().map_ok(http_body::Frame::data)).boxed_unsync()
/// };
/// let request = http::Request::put("https://files.example.com/backup.tar")
///     .extension(BodyFactory::new(open))
///     .body(open())?;
/// # Ok::<(), http::Error>(())
/// ```
pub struct BodyFactory<B>(pub(super) Arc<dyn Fn() -> B + Send + Sync>);

impl<B> BodyFactory<B> {
    /// `open` must yield the same bytes each time.
    pub fn new(open: impl Fn() -> B + Send + Sync + 'static) -> Self {
        Self(Arc::new(open))
    }
}

impl<B> Clone for BodyFactory<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> fmt::Debug for BodyFactory<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyFactory").finish_non_exhaustive()
    }
}
