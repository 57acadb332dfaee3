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

/// A running checksum of one reading of a body, held against the longest reading before it.
#[derive(Default)]
pub(super) struct Checksum {
    len: u64,
    crc: crc32fast::Hasher,
    ended: bool,
    earlier: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    len: u64,
    crc: u32,
    ended: bool,
}

impl Checksum {
    /// The checksum for the next reading.
    pub(super) fn next(&self) -> Self {
        let this = Reading {
            len: self.len,
            crc: self.crc.clone().finalize(),
            ended: self.ended,
        };
        let longer = self
            .earlier
            .filter(|earlier| earlier.ended || earlier.len > this.len);
        Self {
            earlier: Some(longer.unwrap_or(this)),
            ..Self::default()
        }
    }

    /// Takes the next bytes, and says whether the body is still the same.
    pub(super) fn accepts(&mut self, data: &[u8], is_last: bool) -> bool {
        let start = self.len;
        self.len += data.len() as u64;
        self.ended = is_last;
        let Some(earlier) = self.earlier.filter(|earlier| start <= earlier.len) else {
            self.crc.update(data);
            return true;
        };
        if self.len < earlier.len {
            self.crc.update(data);
            return !is_last;
        }
        let (seen_before, new) = data.split_at((earlier.len - start) as usize);
        self.crc.update(seen_before);
        let same = self.crc.clone().finalize() == earlier.crc;
        self.crc.update(new);
        same && (new.is_empty() || !earlier.ended)
    }
}
