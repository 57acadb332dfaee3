use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version, request::Parts,
};

use super::Deadline;

/// Room for the headers of most requests, so that the buffer is allocated once.
const USUAL_SIZE: usize = 512;
/// Before each header: its name's length, its value's length, and whether it is sensitive.
const PREFIX: usize = 2 + 8 + 1;

/// A request's head, kept for repeats.
///
/// Nearly all calls succeed at once, so this is built for a cheap copy and not for a cheap read:
/// the headers go into one buffer, and a map is made of them only for a retry.
#[derive(Clone)]
pub(crate) struct Snapshot {
    method: Method,
    uri: Uri,
    version: Version,
    extensions: Extensions,
    headers: Vec<u8>,
}

struct Field<'a> {
    name: &'a [u8],
    value: &'a [u8],
    sensitive: bool,
}

impl Snapshot {
    #[inline]
    pub(crate) fn new(head: &Parts) -> Self {
        let mut headers = Vec::with_capacity(if head.headers.is_empty() {
            0
        } else {
            USUAL_SIZE
        });
        for (name, value) in &head.headers {
            let name = name.as_str().as_bytes();
            let mut prefix = [0; PREFIX];
            // `http` refuses longer names.
            prefix[..2].copy_from_slice(&(name.len() as u16).to_ne_bytes());
            prefix[2..10].copy_from_slice(&(value.len() as u64).to_ne_bytes());
            prefix[10] = value.is_sensitive().into();
            headers.extend_from_slice(&prefix);
            headers.extend_from_slice(name);
            headers.extend_from_slice(value.as_bytes());
        }
        // Each attempt gets a new `Deadline`, so one that stands alone is not worth a clone.
        let has_deadline = head.extensions.get::<Deadline>().is_some();
        let extensions = if head.extensions.len() == usize::from(has_deadline) {
            Extensions::new()
        } else {
            head.extensions.clone()
        };
        Self {
            method: head.method.clone(),
            uri: head.uri.clone(),
            version: head.version,
            extensions,
            headers,
        }
    }

    #[cfg(test)]
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let (mut head, ()) = Request::new(()).into_parts();
        head.method = request.method().clone();
        head.uri = request.uri().clone();
        head.headers = request.headers().clone();
        head.extensions = request.extensions().clone();
        Self::new(&head)
    }

    /// The head again. `None` only for a header that was made without `http`'s checks.
    pub(crate) fn restore(&self) -> Option<Parts> {
        let (mut head, ()) = Request::new(()).into_parts();
        head.headers = HeaderMap::try_with_capacity(self.fields().count()).unwrap_or_default();
        for field in self.fields() {
            let mut value = HeaderValue::from_bytes(field.value).ok()?;
            value.set_sensitive(field.sensitive);
            let name = HeaderName::from_lowercase(field.name).ok()?;
            head.headers.try_append(name, value).ok()?;
        }
        head.method = self.method.clone();
        head.uri = self.uri.clone();
        head.version = self.version;
        head.extensions = self.extensions.clone();
        Some(head)
    }

    pub(crate) fn method(&self) -> &Method {
        &self.method
    }

    pub(crate) fn uri(&self) -> &Uri {
        &self.uri
    }

    pub(crate) fn scheme(&self) -> &str {
        self.uri.scheme_str().unwrap_or_default()
    }

    /// Host and port, without user info.
    pub(crate) fn authority(&self) -> &str {
        let whole = self.uri.authority().map_or("", |whole| whole.as_str());
        whole.rsplit_once('@').map_or(whole, |(_, host)| host)
    }

    pub(crate) fn path(&self) -> &str {
        self.uri.path()
    }

    pub(crate) fn extension<T: Send + Sync + 'static>(&self) -> Option<&T> {
        self.extensions.get()
    }

    /// The first value of a header.
    pub(crate) fn header(&self, name: &HeaderName) -> Option<&[u8]> {
        self.field(name).map(|field| field.value)
    }

    /// Whether the caller marked a header as one to keep out of logs.
    pub(crate) fn is_sensitive(&self, name: &HeaderName) -> bool {
        self.field(name).is_some_and(|field| field.sensitive)
    }

    fn field(&self, name: &HeaderName) -> Option<Field<'_>> {
        self.fields()
            .find(|field| field.name == name.as_str().as_bytes())
    }

    fn fields(&self) -> impl Iterator<Item = Field<'_>> {
        let mut rest = &self.headers[..];
        std::iter::from_fn(move || {
            let ([n0, n1, value_len @ .., sensitive], tail) = rest.split_first_chunk::<PREFIX>()?;
            let (name, tail) = tail.split_at(u16::from_ne_bytes([*n0, *n1]).into());
            let (value, tail) = tail.split_at(u64::from_ne_bytes(*value_len) as usize);
            rest = tail;
            Some(Field {
                name,
                value,
                sensitive: *sensitive != 0,
            })
        })
    }
}
