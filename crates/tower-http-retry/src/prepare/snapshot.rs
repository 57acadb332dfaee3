use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version, request::Parts,
};

use super::{
    Deadline,
    fields::{Field, Fields},
};

/// A request's head, kept for repeats.
///
/// Nearly all calls succeed at once, so this is built for a cheap copy and not for a cheap read:
/// the headers go into one buffer, and a map is made of them only for a retry.
pub(crate) struct Snapshot {
    method: Method,
    uri: Uri,
    version: Version,
    extensions: Extensions,
    headers: Fields,
}

impl Snapshot {
    /// All but the headers, which follow once the snapshot is in its place.
    #[inline(always)]
    pub(crate) fn without_headers(head: &Parts) -> Self {
        // Each attempt gets a new `Deadline`, so one that stands alone is not worth a clone.
        let extensions = match head.extensions.len() {
            0 => Extensions::new(),
            1 if head.extensions.get::<Deadline>().is_some() => Extensions::new(),
            _ => head.extensions.clone(),
        };
        Self {
            method: head.method.clone(),
            uri: head.uri.clone(),
            version: head.version,
            extensions,
            headers: Fields::new(),
        }
    }

    #[inline]
    pub(crate) fn keep_headers(&mut self, headers: &HeaderMap) {
        self.headers.fill(headers);
    }

    #[cfg(test)]
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let (mut head, ()) = Request::new(()).into_parts();
        head.method = request.method().clone();
        head.uri = request.uri().clone();
        head.headers = request.headers().clone();
        head.extensions = request.extensions().clone();
        let mut snapshot = Self::without_headers(&head);
        snapshot.keep_headers(&head.headers);
        snapshot
    }

    /// The head again. `None` only for a header that was made without `http`'s checks.
    pub(crate) fn restore(&self) -> Option<Parts> {
        let (mut head, ()) = Request::new(()).into_parts();
        head.headers =
            HeaderMap::try_with_capacity(self.headers.iter().count()).unwrap_or_default();
        for field in self.headers.iter() {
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
        self.headers
            .iter()
            .find(|field| field.name == name.as_str().as_bytes())
    }
}
